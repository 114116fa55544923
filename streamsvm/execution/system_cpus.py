"""The number of CPUs that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import loky

from streamsvm.execution.cgroups import iter_cgroup_directories

_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # by cgroup version


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Return the smallest of the CPU affinity, the cgroup quotas and the Slurm allocation.

    A cluster without task affinity or cgroups states the allocation only in environment variables.
    """
    values = [os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")]
    slurm_counts = [int(value) for value in values if value.isdecimal() and int(value)]
    return min([loky.cpu_count(), *_iter_cgroup_cpu_counts(root), *slurm_counts])


def _iter_cgroup_cpu_counts(root: Path) -> Iterator[int]:
    """loky reads only the root group, and so misses the quota of a systemd unit or a batch job."""
    for version, directory in iter_cgroup_directories("cpu", root):
        with suppress(OSError):  # a container sees only its own part of the hierarchy
            quota, period = " ".join((directory / name).read_text() for name in _QUOTA_FILES[version]).split()
            if quota not in ("max", "-1"):
                yield math.ceil(int(quota) / int(period))
