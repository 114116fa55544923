"""Expanding glob patterns and directories to files."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from streamsvm._utils.atomic_write import ZARR_METADATA_NAMES
from streamsvm.io.locations import Location, parse_location

PathLike = str | os.PathLike


def expand_paths(items: Sequence[PathLike], storage_options: Mapping[str, Any] | None) -> tuple[list[Location], list]:
    """Return the files and Zarr stores in natural order, and the path components that all items share."""
    if not items:
        raise ValueError("The list of files is empty")
    files: list[Location] = []
    roots = []
    for item in items:
        if not isinstance(item, PathLike):
            raise TypeError(f"Expected a path, a glob pattern or a list of them, got {type(item).__name__}")
        pattern = parse_location(item, storage_options)
        if not (matches := sorted(pattern.find_matches(), key=_build_natural_key)):
            raise FileNotFoundError(f"No such file: {pattern.name}")
        components = pattern.absolute_name.split("/")
        roots.append(
            components if matches == [pattern] else [*takewhile(lambda name: not glob.has_magic(name), components)]
        )
        # "**" matches a directory as well as its files.
        files += dict.fromkeys(file for match in matches for file in _list_files(match))
    return files, [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False))]


def _list_files(location: Location) -> list[Location]:
    """List a directory of Parquet files, without the metadata files that Spark and pyarrow ignore."""
    if not location.is_directory() or any(map(location.contains, ZARR_METADATA_NAMES)):
        return [location]
    members = {file: PurePath(file.absolute_name).relative_to(location.absolute_name) for file in location.list_files()}
    if location.contains("_delta_log") or any(path.full_match("metadata/*.metadata.json") for path in members.values()):
        raise ValueError(f"{location.name} is a Delta or Iceberg table, whose files include deleted rows: export it")
    files = [file for file, path in members.items() if not any(map(_is_hidden, path.parts))]
    for file in files:
        if (suffix := members[file].suffix) != ".parquet" and not read_signature(file).startswith(b"PAR1"):
            raise IsADirectoryError(
                f"{location.name} is a directory, and {members[file].name} in it is not a Parquet file: "
                f"name the files with a pattern such as {location.name}/*{suffix}"
            )
    if not files:
        raise ValueError(f"{location.name} is an empty directory")
    return sorted(files, key=_build_natural_key)


def read_signature(location: Location) -> bytes:
    with location.open() as file:
        return file.read(16)


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", ".")) and "=" not in name


def _build_natural_key(location: Location) -> list:
    """Sort part-2 before part-10."""
    tokens = re.split(r"([0-9]+)", location.name)
    return [(int(token), token) if index % 2 else token for index, token in enumerate(tokens)]
