"""The control groups that can limit this process."""

from collections.abc import Iterator
from pathlib import Path


def iter_cgroup_directories(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the cgroup version and the directory of this process's group, and of each ancestor."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names no controller
            version, mount = (1, controller) if controllers else (2, "")
            group_path = Path(group.lstrip("/"))
            for level in (group_path, *group_path.parents):
                yield version, root / "sys/fs/cgroup" / mount / level
