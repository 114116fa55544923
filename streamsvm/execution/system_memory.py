"""Available memory under machine, cgroup and Slurm limits, and release of freed memory."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_AMPLE_MEMORY_FRACTION = 0.125


class _CgroupHierarchy(NamedTuple):
    directory: str
    limits: tuple[str, ...]
    usage: str
    file_pages: tuple[str, ...]  # in memory.stat: counted as used, but reclaimable


_HIERARCHIES = {  # by the controller that /proc/self/cgroup names: none in version 2
    "": _CgroupHierarchy("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupHierarchy(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def get_available_memory(root: Path = Path("/")) -> int:
    return max(
        0, min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes(root), *_iter_slurm_available_bytes()])
    )


def _iter_cgroup_available_bytes(root: Path) -> Iterator[int]:
    """A limit may sit on any ancestor of this process's group."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for hierarchy in filter(None, map(_HIERARCHIES.get, controllers.split(","))):
            group_path = Path(group.lstrip("/"))
            for level in (group_path, *group_path.parents):
                yield from _iter_group_available_bytes(root / "sys/fs/cgroup" / hierarchy.directory / level, hierarchy)


def _iter_group_available_bytes(directory: Path, hierarchy: _CgroupHierarchy) -> Iterator[int]:
    with suppress(OSError):  # a container sees only its own part of the hierarchy
        counts = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        used = int((directory / hierarchy.usage).read_text()) - sum(int(counts.get(k, 0)) for k in hierarchy.file_pages)
        for name in hierarchy.limits:
            if (limit := (directory / name).read_text().strip()) != "max":
                yield int(limit) - used


def _iter_slurm_available_bytes() -> Iterator[int]:
    """Some clusters poll a job's memory instead of using a cgroup. Slurm counts in MiB, and 0 means the whole node."""
    names = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
    per_node, per_cpu, cpus = (int(text) if (text := os.environ.get(name, "")).isdigit() else 0 for name in names)
    if limit := per_node or per_cpu * max(cpus, 1):
        yield (limit << 20) - psutil.Process().memory_info().rss


def release_freed_memory(memory_budget: int | None) -> None:
    """glibc keeps freed blocks for later, which would add each stage's peak to the next one's.

    Reusing them saves page faults, so they stay where no budget is set and memory is ample.
    """
    if memory_budget is None and psutil.Process().memory_info().rss < _AMPLE_MEMORY_FRACTION * get_available_memory():
        return
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
