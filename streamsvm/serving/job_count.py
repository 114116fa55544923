"""The meaning of `n_jobs`."""

from numbers import Integral
from typing import Any


def resolve_job_count(n_jobs: Any) -> int:
    """None is every usable core. Negative numbers count back from that, as in scikit-learn."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or isinstance(n_jobs, bool) or not n_jobs):
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}")
    if n_jobs and int(n_jobs) > 0:
        return int(n_jobs)
    from streamsvm.execution.system_cpus import count_usable_cpus  # deferred: it imports the process pool

    return max(1, count_usable_cpus() + 1 + int(n_jobs or -1))
