"""Available memory under machine, cgroup and Slurm limits, and release of freed memory."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from streamsvm.execution.cgroups import iter_cgroup_directories

_TRIM_THRESHOLD_FRACTION = 0.125  # of the available memory


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    file_pages: tuple[str, ...]  # in memory.stat: counted as used, but reclaimable


_MEMORY_FILES = {  # by cgroup version
    1: _MemoryFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: _MemoryFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def get_available_memory(root: Path = Path("/")) -> int:
    return max(
        0, min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes(root), *_iter_slurm_available_bytes()])
    )


def _iter_cgroup_available_bytes(root: Path) -> Iterator[int]:
    for version, directory in iter_cgroup_directories("memory", root):
        files = _MEMORY_FILES[version]
        with suppress(OSError):  # a container sees only its own part of the hierarchy
            counts = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            used = int((directory / files.usage).read_text()) - sum(int(counts.get(key, 0)) for key in files.file_pages)
            for name in files.limits:
                if (limit := (directory / name).read_text().strip()) != "max":
                    yield int(limit) - used


def _iter_slurm_available_bytes() -> Iterator[int]:
    """The tasks on a node share its allocation, which some clusters poll instead of using a cgroup.

    Slurm counts in MiB, and 0 means the whole node.
    """
    task_count = _get_slurm_number("STEP_TASKS_PER_NODE") or _get_slurm_number("NTASKS_PER_NODE")
    if not task_count and _get_slurm_number("NTASKS"):  # otherwise TASKS_PER_NODE is the CPU count
        task_count = _get_slurm_number("TASKS_PER_NODE")
    task_count = max(task_count, 1)
    cpu_count = _get_slurm_number("CPUS_PER_TASK") or max(_get_slurm_number("CPUS_ON_NODE") // task_count, 1)
    if limit := _get_slurm_number("MEM_PER_NODE") // task_count or _get_slurm_number("MEM_PER_CPU") * cpu_count:
        yield (limit << 20) - psutil.Process().memory_info().rss


def _get_slurm_number(name: str) -> int:
    """Return 0 if SLURM_`name` is unset, and the largest count of a list by node such as "2(x3),1"."""
    return max(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(f"SLURM_{name}", ""))), default=0)


def release_freed_memory(memory_budget: int | None) -> None:
    """glibc keeps freed blocks for later, which would add each stage's peak to the next one's.

    Reusing them saves page faults, so they stay where no budget is set and the process uses little of the memory.
    """
    if memory_budget is None and psutil.Process().memory_info().rss < _TRIM_THRESHOLD_FRACTION * get_available_memory():
        return
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
