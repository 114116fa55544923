"""ROOT's TTree and RNTuple, through uproot."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.decoding import TextDecoder, build_member_columns, build_record_columns
from streamsvm.io.locations import Location
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import CHUNK_VALUES, Column, RandomAccessTable, RowReader, buffer_reads, format_names
from streamsvm.io.values import TEXT

_TREE_CLASSES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
_TEXT_TYPES = ("char*", "std::string", "TString")
_JAGGED_TYPE = re.compile(r"\[\]|vector|RVec")


class RootTable(RandomAccessTable):
    location: Location

    def __init__(self, location: Location, options: ReadOptions) -> None:
        self.name, self.location = location.name, location
        with self._open_file() as file:
            names = file.keys(filter_classname=_TREE_CLASSES, cycle=False)
        self._tree_name = options.X or (names[0] if len(names) == 1 else "")
        if self._tree_name.strip("/").partition(";")[0] not in names:
            raise ValueError(f"{self.name}: choose a tree with X=, from {format_names(names)}; got X={options.X!r}")
        with self._open_file() as file:
            tree = file[self._tree_name]
            self.n_rows = tree.num_entries
            branches = [(name, branch) for name, branch in tree.iteritems() if not branch.keys()]
            self.columns = tuple(column for name, branch in branches for column in _build_columns(name, branch))

    @contextmanager
    def open_reader(self, fields: Collection[Any]) -> Iterator[RowReader]:
        with self._open_file() as file:
            if (tree := file[self._tree_name]).num_entries != self.n_rows:
                raise OSError("it has changed since it was opened")
            readers = {name: _create_reader(tree, tree[name], CHUNK_VALUES // len(fields)) for name in fields}
            yield lambda start, stop: {name: read_rows(start, stop) for name, read_rows in readers.items()}

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        """uproot gets a file object, because the pages of its default memory map would stay resident."""
        uproot = import_optional("uproot", "Reading ROOT")
        try:
            with self.location.open() as stream, uproot.open(stream, array_cache=None, use_threads=False) as file:
                yield file
        except Exception as error:  # each of uproot's decompressors has its own exception type
            if getattr(error, "errno", None) or isinstance(error, ImportError | MemoryError):
                raise
            raise ValueError(f"{self.name} cannot be read as ROOT: {error}") from error


def _read_branch(branch: Any, start: int, stop: int) -> np.ndarray:
    return branch.array(entry_start=start, entry_stop=stop, library="np")


def _create_reader(tree: Any, branch: Any, min_block_rows: int) -> RowReader:
    """A basket or cluster is decompressed whole, so blocks end where they do."""
    if hasattr(branch, "entry_offsets"):
        offsets = np.array(branch.entry_offsets[:-1])
    else:
        offsets = np.array([cluster.num_first_entry for cluster in tree.cluster_summaries])
    _, indices = np.unique(offsets // max(min_block_rows, 1), return_index=True)
    return buffer_reads(partial(_read_branch, branch), offsets[indices].tolist(), tree.num_entries)


def _build_columns(name: str, branch: Any) -> tuple[Column, ...]:
    if branch.typename in _TEXT_TYPES:
        return (Column(name, TEXT, name, decode=TextDecoder()),)
    if _JAGGED_TYPE.search(branch.typename):
        error = f"is a jagged branch ({branch.typename}), with several values in a row: omit it with exclude="
        return (Column(name, TEXT, name, error=error),)
    try:
        rows = _read_branch(branch, 0, 0)
    except Exception:  # uproot raises various types for a class that it cannot interpret
        return (Column(name, TEXT, name, error=f"holds {branch.typename} objects: omit it with exclude="),)
    if rows.dtype.names:  # a leaf list
        return tuple(column._replace(name=f"{name}.{column.name}") for column in build_record_columns(rows.dtype, name))
    return build_member_columns(name, np.dtype((rows.dtype, rows.shape[1:])), name)
