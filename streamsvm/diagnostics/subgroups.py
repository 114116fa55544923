"""The error in each subgroup of a column, in constant memory."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.metrics import RunningGroups, RunningSample
from streamsvm.io import Source
from streamsvm.serving.results import RowStream

_BLOCK_ROWS = 1 << 16
_MAX_SAMPLED_VALUES = 50_000
_MAX_LEVELS = 30
_BIN_COUNT = 10


class Subgroup(NamedTuple):
    """Weighted means. `actual` and `predicted` are the target, or the frequency of the second of two classes."""

    label: str
    row_count: int
    error: float
    actual: float
    predicted: float


class SubgroupAssignment:
    """Groups by value, or by decile for a column of many numbers or times. Rows of weight 0 are excluded."""

    def __init__(self, source: Source, column: str | int) -> None:
        self.column_name = source.parts[0].table.find_column(column).name
        sample = RunningSample(_MAX_SAMPLED_VALUES)
        for values in _iter_values(source, column):
            sample.add(~_find_missing(values) * 1.0, values)
        values = _convert_to_sortable(sample.arrays[0] if sample.arrays else np.empty(0))
        levels, counts = np.unique(values, return_counts=True)
        self._is_binned = len(levels) > _MAX_LEVELS and values.dtype.kind in "iufmM"
        if self._is_binned:
            self._keys = np.unique(np.sort(values)[np.arange(1, _BIN_COUNT) * len(values) // _BIN_COUNT])
            edges = _format_edges(self._keys)
            labels = [f"≤ {edges[0]}", *(f"({low}, {high}]" for low, high in pairwise(edges)), f"> {edges[-1]}"]
        else:
            self._keys = np.sort(levels[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]])
            labels = [*map(str, self._keys), "(other)"]
        self.labels = [*labels, "(missing)"]
        self._groups = RowStream(map(self._find_groups, _iter_values(source, column)))

    def _find_groups(self, values: np.ndarray) -> np.ndarray:
        is_present, groups = ~_find_missing(values), np.full(len(values), len(self._keys) + 1)
        values = _convert_to_sortable(values[is_present])
        indices = np.searchsorted(self._keys, values)
        groups[is_present] = (
            indices if self._is_binned else np.where(np.isin(values, self._keys), indices, len(self._keys))
        )
        return groups

    def take_groups(self, weights: np.ndarray) -> np.ndarray:
        """Return the subgroups of the source's next rows, which have these weights."""
        groups = np.zeros(len(weights), np.intp)
        if row_count := np.count_nonzero(weights):
            groups[weights != 0] = self._groups.take_rows(int(row_count))
        return groups


class SubgroupStatistics:
    def __init__(self, assignment: SubgroupAssignment) -> None:
        self.column_name, self._labels = assignment.column_name, assignment.labels
        self._row_counts = np.zeros(len(self._labels), np.int64)
        self._statistics = [RunningGroups(len(self._labels)) for _ in ("error", "actual", "predicted")]

    def add_batch(self, groups: np.ndarray, columns: tuple[np.ndarray, ...], weights: np.ndarray) -> None:
        self._row_counts += np.bincount(groups[weights != 0], minlength=len(self._labels))
        for statistic, values in zip(self._statistics, columns, strict=True):
            statistic.add(groups, values, weights)

    def list_subgroups(self) -> list[Subgroup]:
        """A subgroup whose net weight is not positive has means of NaN."""
        errors, actual, predicted = (statistic.means.tolist() for statistic in self._statistics)
        subgroups = map(Subgroup, self._labels, self._row_counts.tolist(), errors, actual, predicted, strict=True)
        return [subgroup for subgroup in subgroups if subgroup.row_count]


def _iter_values(source: Source, column: str | int) -> Iterator[np.ndarray]:
    """Yield the column's values in the rows of non-zero weight."""
    weights = RowStream(np.asarray(chunk.sample_weight) for chunk in source.iter_chunks())
    for (values,) in source.iter_kept_columns([column], _BLOCK_ROWS):
        yield values[weights.take_rows(len(values)) != 0] if source.has_weights else values


def _find_missing(values: Any) -> np.ndarray:
    data = np.ma.getdata(values)
    is_missing = np.ma.getmaskarray(values) | (data != data)
    return is_missing | (data == np.array(None)) if data.dtype == object else is_missing


def _convert_to_sortable(values: np.ndarray) -> np.ndarray:
    values = np.ma.getdata(values)
    return values.astype(np.dtypes.StringDType()) if values.dtype == object else values


def _format_edges(edges: np.ndarray) -> list[str]:
    """Numbers get the fewest digits, from 4, that keep the edges distinct."""
    if edges.dtype.kind != "f":
        return list(map(str, edges))
    candidates = ([f"{edge:.{digits}g}" for edge in edges] for digits in range(4, 18))
    return next(texts for texts in candidates if len(set(texts)) == len(edges))
