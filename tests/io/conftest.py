import numpy as np
import pytest

from streamsvm.io import ModelInputs, convert_to_source


@pytest.fixture
def read_matrix():
    """Read all features of a source, in chunks whose size aligns with no storage chunk."""
    return lambda source, rows=97, start=0: np.concatenate(
        [chunk.features for chunk in source.iter_blocks(rows, start)]
    )


@pytest.fixture
def read_by_schema(read_matrix):
    """Read the features of X as a model with this schema does."""
    return lambda X, schema: read_matrix(convert_to_source(X, need_target=False, model=ModelInputs(schema)))


@pytest.fixture
def read_kept():
    """Read one column as `keep` does."""
    return lambda source, name: [value for (array,) in source.iter_kept_columns([name], 2) for value in array.tolist()]
