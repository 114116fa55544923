"""LIBSVM's text format: a target, then index:value for each feature that is not 0."""

import copy
import io
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from streamsvm.io.locations import Location
from streamsvm.io.options import Key, ReadOptions
from streamsvm.io.parsed import DECOMPRESSION_ERRORS, ParsedTable, open_decompressed
from streamsvm.io.sparse import build_sparse_columns, check_sparse_column_count
from streamsvm.io.table import Batch, Column
from streamsvm.io.text_cache import CacheEntry, TextCache
from streamsvm.model.schema import MAX_SPARSE_COLUMNS

_BLOCK_BYTES = 1 << 22
_FLOAT = np.dtype(np.float64)


class LibsvmTable(ParsedTable):
    has_names = False
    extra_columns = (Column("y", _FLOAT, "y"),)
    used_indices: range  # from the lowest index, or 1, to the highest in all files of the source
    index_base = 1

    @property
    def stored_options(self) -> dict[str, Any]:
        return {"zero_based": self.index_base == 0}

    def apply_options(self, options: ReadOptions) -> LibsvmTable:
        """A file cannot show its index base or features after its last nonzero one, so the model supplies both."""
        table, expected_count = copy.copy(self), options.column_count or len(options.feature_names or ())
        table.index_base = self.used_indices.start if options.zero_based is None else int(not options.zero_based)
        if self.used_indices.start < table.index_base:
            raise ValueError(f"{self.name} uses index 0, but indices start at 1 as in training: pass zero_based=True")
        column_count = self.used_indices.stop - table.index_base
        # With an unknown base, padding could shift every feature by one.
        if options.zero_based is not None or not table.index_base:
            column_count = max(column_count, expected_count)
        elif column_count < expected_count:
            table.width_advice = ": pass open_source zero_based= to state whether its indices start at 0"
        table.columns = build_sparse_columns("X", column_count, _FLOAT, self.name)
        return table

    def find_column(self, key: Key) -> Column:
        if isinstance(key, int | np.integer) and len(self.columns) <= key < MAX_SPARSE_COLUMNS:
            return Column(f"x{key}", _FLOAT, "zero")
        return super().find_column(key)

    def _parse_file(self) -> None:
        start, stop = 1, 1
        for X, y in self._iter_parsed_blocks():
            start, stop = min(start, int(X.indices.min(initial=1))), max(stop, int(X.indices.max(initial=0)) + 1)
            check_sparse_column_count(stop - start, self.name)
            self.blocks.append((len(y), self.cache.write_value((X, y))))
        self.used_indices, self.n_rows = range(start, stop), sum(row_count for row_count, _ in self.blocks)

    def _iter_parsed_blocks(self) -> Iterator[tuple[Any, np.ndarray]]:
        from sklearn.datasets import load_svmlight_file

        try:
            with open_decompressed(self.location) as file:
                while lines := file.readlines(_BLOCK_BYTES):
                    yield load_svmlight_file(io.BytesIO(b"".join(lines)), zero_based=True)
        except (ValueError, OverflowError, *DECOMPRESSION_ERRORS) as error:
            raise ValueError(f"{self.name} cannot be read as LIBSVM text: {error}") from error

    def _load_block(self, entry: CacheEntry, fields: Collection[Any]) -> Batch:
        from scipy.sparse import csr_array  # deferred: dense data needs no SciPy

        X, y = self.cache.read_value(entry)
        batch: Batch = {"y": y, "zero": np.zeros_like(y)}
        if "X" in fields:
            batch["X"] = csr_array((X.data, X.indices - self.index_base, X.indptr), (len(y), len(self.columns)))
        return batch


def open_libsvm_tables(locations: Collection[Location], options: ReadOptions) -> list[LibsvmTable]:
    """The files of one source share their features, although each may use only some."""
    cache = TextCache()
    tables = [LibsvmTable(location, cache) for location in locations]
    ranges = [table.used_indices for table in tables]
    for table in tables:
        table.used_indices = range(min(indices.start for indices in ranges), max(indices.stop for indices in ranges))
    return [table.apply_options(options) for table in tables]
