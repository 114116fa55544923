"""The first pass: validate every row, hash the data, count classes and draw a sample by row number."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamsvm.execution.source_passes import SourceReader, count_input_columns
from streamsvm.io import Chunk, Source
from streamsvm.preprocessing.row_encoder import get_target_values

MAX_CLASSES = 2_000
MAX_FEATURES = 10_000
SAMPLE_BYTES = 32 << 20
_MAX_SAMPLE_ROWS = 1 << 18
_MIN_CLASS_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class DataProfile:
    data_hash: str
    chunk_hashes: dict[int, bytes]  # by first row
    sample: Chunk  # in random order, weights included, with none of 0
    weighted_row_count: int  # rows of positive weight
    missing_fractions: np.ndarray  # of each feature
    labels: np.ndarray  # sorted, as the source's blocks give them; empty for regression
    label_weights: np.ndarray
    largest_weight: float
    target_range: tuple[float, float]  # of the rows of positive weight, for regression
    target_minima: np.ndarray  # of each of several targets
    validation_sample: Chunk | None = None  # of `X_val`, in random order

    @property
    def has_missing(self) -> np.ndarray:
        return self.missing_fractions > 0

    def without_sample(self) -> DataProfile:
        return replace(self, sample=Chunk(np.empty((0, 0)), np.empty((0, 0))))


class _ChunkSummary(NamedTuple):
    chunk_hash: bytes
    missing_counts: np.ndarray | int
    weighted_row_count: int
    largest_weight: float
    target_range: tuple[float, float]
    target_minima: np.ndarray
    first_weighted_row: Chunk  # empty if there is none
    labels: np.ndarray
    label_weights: np.ndarray
    label_counts: np.ndarray  # of rows of positive weight


def hash_chunk(chunk: Chunk) -> bytes:
    digest = xxhash.xxh3_128()
    for array in chunk:
        digest.update(b"" if array is None else array.data)
    return digest.digest()


def _combine_hashes(source: Source, target_dtype: np.dtype, chunk_hashes: list[bytes]) -> str:
    """The result depends on the rows and their columns' meaning, and not on what holds them."""
    schema, levels = source.schema, source.target_levels
    description = {
        "n_features": schema.n_features,
        "names": schema.names,
        "categories": sorted(schema.categories.items()),
        "target_levels": None if levels is None else levels.tolist(),
        "target_dtype": target_dtype.str,
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(description, default=str).encode() + b"".join(chunk_hashes))


def _find_sample_range(sampled_rows: np.ndarray, first_row: int, row_count: int) -> slice:
    return slice(*np.searchsorted(sampled_rows, [first_row, first_row + row_count]))


def _summarize_chunk(
    source: Source, is_classification: bool, sampled_rows: np.ndarray, first_row: int, chunk: Chunk
) -> tuple[_ChunkSummary, Chunk]:
    """Return the chunk's summary, and those of the sorted `sampled_rows` that it holds."""
    X, y, weights = chunk.features, get_target_values(chunk), chunk.weights
    missing_counts = _count_missing_values(source, first_row, X)
    check_target(source, first_row, chunk, is_classification)
    values = y if weights is None else y[weights > 0]
    has_range = len(values) and not is_classification
    first_weighted = np.arange(1) if weights is None else np.flatnonzero(weights)[:1]
    sampled = sampled_rows[_find_sample_range(sampled_rows, first_row, len(y))] - first_row
    first_weighted_row, sample = (
        chunk.select_rows(rows)._replace(weights=np.ones(len(rows)) if weights is None else weights[rows])
        for rows in (first_weighted, sampled)
    )
    summary = _ChunkSummary(
        hash_chunk(chunk),
        missing_counts,
        len(values),
        1.0 if weights is None else float(weights.max()),
        (float(values.min()), float(values.max())) if has_range else (np.inf, -np.inf),
        values.min(axis=0, initial=np.inf) if values.ndim > 1 else np.empty(0),
        first_weighted_row,
        *_count_classes(source, y if is_classification else y[:0], weights),
    )
    return summary, sample


def profile_data(reader: SourceReader, is_classification: bool, seed: int) -> DataProfile:
    source = reader.source
    sample_size = min(source.n_rows, _MAX_SAMPLE_ROWS, SAMPLE_BYTES // (8 * count_input_columns(source)))
    summaries, sample = _read_summaries(reader, is_classification, sample_size, seed)
    assert sample.weights is not None
    label_weights, label_counts = Counter[Any](), Counter[Any]()
    for summary in summaries:
        label_weights.update(dict(zip(summary.labels.tolist(), summary.label_weights.tolist(), strict=True)))
        label_counts.update(dict(zip(summary.labels.tolist(), summary.label_counts.tolist(), strict=True)))
    first_row = next((summary.first_weighted_row for summary in summaries if summary.weighted_row_count), None)
    if first_row is None:
        raise ValueError(f"{source.name}: every sample weight is zero. At least one must be positive.")
    if is_classification and len(+label_counts) < 2 and not source.model:  # an update may have one
        raise ValueError(f"{source.name}: the target has only one class, and a classifier needs at least two.")
    target_dtype, labels = get_target_values(sample).dtype, sorted(label_weights)
    if not (has_weight := sample.weights > 0).all():
        sample = sample.select_rows(has_weight)
    if sample_size < source.n_rows and is_classification:
        sample = _add_rare_classes(reader, summaries, sample, +label_counts, sample_size, seed)
    missing_counts = sum((summary.missing_counts for summary in summaries), np.zeros(source.n_features, np.int64))
    chunk_hashes = [summary.chunk_hash for summary in summaries]
    return DataProfile(
        _combine_hashes(source, target_dtype, chunk_hashes),
        dict(zip(reader.first_rows, chunk_hashes, strict=True)),
        sample if sample.row_count else first_row._replace(features=first_row.features.astype(np.float64)),
        sum(summary.weighted_row_count for summary in summaries),
        np.divide(missing_counts, source.n_rows),
        np.array(labels, target_dtype),
        np.array([label_weights[label] for label in labels]),
        max(summary.largest_weight for summary in summaries),
        (min(summary.target_range[0] for summary in summaries), max(summary.target_range[1] for summary in summaries)),
        np.min([summary.target_minima for summary in summaries], axis=0),
    )


def _read_summaries(
    reader: SourceReader, is_classification: bool, sample_size: int, seed: int
) -> tuple[list[_ChunkSummary], Chunk]:
    """Return the summaries in row order, and the sample in random order."""
    source = reader.source
    sampled_rows = np.random.default_rng(seed).choice(source.n_rows, sample_size, replace=False)
    sample_indices = np.argsort(sampled_rows)
    sampled_rows = sampled_rows[sample_indices]
    summaries: dict[int, _ChunkSummary] = {}
    arrays: list[np.ndarray] = []
    labels = set()

    def add_summary(first_row: int, result: tuple[_ChunkSummary, Any]) -> None:
        summaries[first_row], pieces = result
        labels.update(summaries[first_row].labels.tolist())
        if len(labels) > MAX_CLASSES:
            raise ValueError(f"{source.name}: the target has more than {MAX_CLASSES:,} classes, which is the limit.")
        if not arrays:
            arrays.append(np.empty((sample_size, source.n_features)))
            arrays.extend(np.empty((sample_size, *p.shape[1:]), p.dtype) for p in pieces[1:] if p is not None)
        destinations = sample_indices[_find_sample_range(sampled_rows, first_row, reader.first_rows.step)]
        for array, piece in zip(arrays, pieces, strict=False):
            array[destinations] = piece

    source.schema, source.target_levels  # noqa: B018 - inferred once, before the source is copied to workers
    reader.run_pass("Profiling", partial(_summarize_chunk, source, is_classification, sampled_rows), add_summary)
    return [summaries[first_row] for first_row in reader.first_rows], Chunk(*arrays)


def _sample_classes(
    strides: dict[Any, int], preceding_counts: dict[int, dict], first_row: int, chunk: Chunk
) -> dict[Any, tuple]:
    """Take every `strides[label]`-th row of each label, counted from the start of the source."""
    weights, y = chunk.weights, get_target_values(chunk)
    weights, parts = np.ones(len(y)) if weights is None else weights, {}
    candidates = np.flatnonzero(np.isin(y, list(strides)) & (weights > 0))
    for label in np.unique(y[candidates]).tolist():
        first_index = -preceding_counts[first_row].get(label, 0) % strides[label]
        rows = candidates[y[candidates] == label][first_index :: strides[label]]
        selected = chunk.select_rows(rows)._replace(weights=weights[rows] * strides[label])
        parts[label] = tuple(array for array in selected if array is not None)
    return parts


def _add_rare_classes(
    reader: SourceReader, summaries: list[_ChunkSummary], sample: Chunk, counts: Counter, sampled_count: int, seed: int
) -> Chunk:
    """Sample the classes that have too few rows in `sample` again, evenly and more densely, in a second pass."""
    assert sample.weights is not None
    quota = min(_MIN_CLASS_SAMPLE_ROWS, max(sampled_count // (4 * len(counts)), 1))
    sampled = dict(
        zip(*(array.tolist() for array in np.unique(get_target_values(sample), return_counts=True)), strict=True)
    )
    strides = {
        label: -(-count // quota) for label, count in counts.items() if 2 * sampled.get(label, 0) < min(quota, count)
    }
    if not strides:
        return sample
    seen, preceding_counts = Counter[Any](), {}
    for first_row, summary in zip(reader.first_rows, summaries, strict=True):
        chunk_counts = zip(summary.labels.tolist(), summary.label_counts.tolist(), strict=True)
        rare_counts = {label: count for label, count in chunk_counts if label in strides}
        preceding_counts[first_row] = {label: seen[label] for label in rare_counts}
        seen.update(rare_counts)
    results: dict[int, dict] = {}
    reader.run_pass("Sampling", partial(_sample_classes, strides, preceding_counts), results.__setitem__)
    parts = sorted(chain.from_iterable(results[row].items() for row in reader.first_rows), key=lambda item: item[0])
    added = [np.concatenate(arrays) for arrays in zip(*(part for _, part in parts), strict=True)]
    added[2] *= sampled_count / reader.source.n_rows
    # The new rows replace those classes' sampled rows and then random ones, so no copy is needed.
    is_common = ~np.isin(get_target_values(sample), list(strides))
    arrays = [array for array in sample if array is not None]
    if len(added[0]) >= len(is_common):
        return Chunk(*(np.concatenate([old[is_common], new]) for old, new in zip(arrays, added, strict=True)))
    destinations = np.lexsort((np.random.default_rng(seed).random(len(is_common)), is_common))[: len(added[0])]
    for array, new_rows in zip(arrays, added, strict=True):
        array[destinations] = new_rows
    return sample


def _count_missing_values(source: Source, start: int, X: np.ndarray) -> np.ndarray | int:
    """Raise on infinity, and return each column's count of missing values."""
    if np.isfinite(X).all():
        return 0
    if np.isinf(X).any():
        row, column = np.argwhere(np.isinf(X))[0]
        raise source.create_infinity_error(start + row, column)
    return np.count_nonzero(np.isnan(X), axis=0)


def check_target(source: Source, start: int, chunk: Chunk, is_classification: bool) -> None:
    for name, y in zip(source.target_names or [source.target_name], chunk.targets.T, strict=False):
        _check_target_column(source, start, y, chunk.weights, name, is_classification)
    if not source.has_target:
        _check_target_column(source, start, get_target_values(chunk), chunk.weights, None, is_classification)


def _check_target_column(
    source: Source, start: int, y: np.ndarray, weights: np.ndarray | None, name: str | None, is_classification: bool
) -> None:
    def raise_if_any(is_invalid: np.ndarray, problem: str, advice: str, prefix: str = "") -> None:
        if is_invalid.any():
            row = source.row_number(start + int(np.argmax(is_invalid)))
            raise ValueError(f"{prefix}{source.name}: {problem} in row {row}. {advice}")

    target = f"the target {name!r}"
    is_counted = True if weights is None else weights != 0
    if source.target_levels is not None:
        if not is_classification:
            raise ValueError(f"{source.name}: {target} holds text, such as {source.target_levels[0]!s}. Use StreamSVC.")
        raise_if_any((y < 0) & is_counted, f"{target} is missing", "Remove such rows, or give them a weight of 0.")
    elif y.dtype.kind == "f":
        raise_if_any(
            np.isnan(y) & is_counted, f"{target} is missing (NaN)", "Remove such rows, or give them a weight of 0."
        )
        raise_if_any(np.isinf(y), f"{target} holds infinity", "Remove such rows.")
        if is_classification:
            advice = "Use StreamSVR to predict values."
            raise_if_any(
                np.abs(y - np.rint(y)) > 0,
                f"{target} is not a whole number",
                advice,
                "Unknown label type: continuous. ",
            )
    if weights is not None:
        raise_if_any(weights < 0, "sample_weight is negative", "Negative values are not allowed.")
        raise_if_any(~np.isfinite(weights), "sample_weight is NaN or infinity", "Give such rows a weight of 0.")


def _count_classes(
    source: Source, y: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, their weights and their counts. One whose rows all have a weight of 0 keeps its column."""
    labels = np.unique(y)
    labels = labels[labels >= 0] if source.target_levels is not None else labels[labels == labels]
    if not len(labels):
        return labels, np.empty(0), np.empty(0, np.int64)
    codes = np.searchsorted(labels, y).clip(max=len(labels) - 1)
    counts = np.bincount(codes if weights is None else codes[weights > 0], minlength=len(labels))
    return labels, np.bincount(codes, weights, len(labels)).astype(np.float64), counts


def get_classes(source: Source, profile: DataProfile) -> np.ndarray | None:
    if not len(profile.labels):
        return None
    return profile.labels if source.target_levels is None else source.target_levels[profile.labels]
