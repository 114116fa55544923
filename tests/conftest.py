import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def limit_openmp_threads():
    """The reference models' threads would spin against the other test process."""
    with threadpool_limits(1, "openmp"):
        yield
