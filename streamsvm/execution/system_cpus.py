"""The number of CPUs that this process may use."""

import os

import loky


def count_usable_cpus() -> int:
    """Return the smallest of the CPU affinity, the cgroup quota and the Slurm allocation.

    A cluster without task affinity or cgroups states the allocation only in environment variables.
    """
    values = [os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")]
    return min([loky.cpu_count(), *(int(value) for value in values if value.isdecimal() and int(value))])
