"""Expanding glob patterns and directories to files."""

import glob
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

PathLike = str | os.PathLike


def expand_paths(items: Sequence[PathLike]) -> tuple[list[Path], Path]:
    """Return the files in natural order, and the deepest directory that the items have in common."""
    if not items:
        raise ValueError("The list of files is empty")
    files: list[Path] = []
    roots = []
    for item in items:
        if not isinstance(item, PathLike):
            raise TypeError(f"Expected a path, a glob pattern or a list of them, got {type(item).__name__}")
        pattern = Path(item).expanduser()
        if pattern.exists():
            matches = [pattern]
            roots.append(pattern if pattern.is_dir() else pattern.parent)
        else:
            matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=_build_natural_key)
            roots.append(Path(*takewhile(lambda name: not glob.has_magic(name), pattern.parts)))
        if not matches:
            raise FileNotFoundError(f"No such file: {pattern}")
        # "**" matches a directory as well as its files.
        files += dict.fromkeys(
            file for match in matches for file in (_list_dataset(match) if match.is_dir() else [match])
        )
    return files, Path(os.path.commonpath([os.path.abspath(root) for root in roots]))


def _list_dataset(directory: Path) -> list[Path]:
    """List a directory of Parquet files, without the metadata files that Spark and pyarrow ignore."""
    if (directory / "_delta_log").exists() or any(directory.glob("metadata/*.metadata.json")):
        raise ValueError(f"{directory} is a Delta or Iceberg table, whose files include deleted rows: export it first")
    files = [
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not any(name.startswith(("_", ".")) and "=" not in name for name in path.relative_to(directory).parts)
    ]
    for path in files:
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise IsADirectoryError(
                    f"{directory} is a directory, and {path.name} in it is not a Parquet file: "
                    f"name the files with a pattern such as {directory / f'*{path.suffix}'}"
                )
    if not files:
        raise ValueError(f"{directory} is an empty directory")
    return sorted(files, key=_build_natural_key)


def _build_natural_key(path: Path) -> list:
    """Sort part-2 before part-10."""
    return [(int(token), token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", str(path)))]
