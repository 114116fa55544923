"""Reading a source: validate every row, count classes and ranges, and store the rows of non-zero weight."""

import json
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamsvm.config import SampleConfig
from streamsvm.execution.backend import Backend
from streamsvm.execution.chunk_store import ChunkStore, StoredChunk
from streamsvm.execution.source_passes import map_source_chunks
from streamsvm.io import Chunk, Source
from streamsvm.preprocessing.target_checks import check_targets

MAX_CLASSES = 2_000


class Batch(NamedTuple):
    """The stored rows of one call, with the meaning of their codes and their statistics."""

    data_hash: str
    chunks: tuple[StoredChunk, ...]
    categories: str  # JSON: pairs of a feature and its levels
    labels: np.ndarray  # sorted, as the chunks hold them; empty without classes
    classes: np.ndarray  # the user's value of each label
    class_totals: np.ndarray  # of the weights
    row_count: int
    missing_counts: np.ndarray  # of each feature
    target_ranges: np.ndarray  # (2, targets)
    has_groups: bool
    is_sparse: bool = False
    is_holdout: bool = False


class ChunkSummary(NamedTuple):
    stored: StoredChunk | None  # None if every weight is 0
    row_count: int
    missing_counts: Any  # of each feature, or 0
    target_ranges: np.ndarray
    label_totals: dict[Any, float]  # a label whose rows all have a weight of 0 keeps its column
    label_dtype: np.dtype
    has_groups: bool


def read_batch(
    source: Source,
    store: ChunkStore,
    is_classification: bool,
    config: SampleConfig,
    backend: Backend,
    thread_count: int,
    verbose: Any,
    is_sparse: bool = False,
) -> Batch:
    store_chunk = partial(_check_and_store_chunk, source, store, is_classification, config, is_sparse)
    summaries = map_source_chunks(source, store_chunk, backend, thread_count, verbose, is_sparse)
    if not any(summary.stored for summary in summaries):
        raise ValueError(f"{source.name}: every sample weight is zero. At least one must be positive.")
    batch = combine_summaries(summaries, source.schema.input_schema.categories, source.n_features, source.target_levels)
    _check_class_count(source, len(batch.labels))
    description = json.dumps(
        [batch.data_hash, source.schema.names, batch.categories, batch.classes.tolist()], default=str
    )
    return batch._replace(data_hash=xxhash.xxh3_128_hexdigest(description.encode()), is_sparse=is_sparse)


def combine_summaries(
    summaries: list[ChunkSummary], categories: dict[int, tuple], feature_count: int, target_levels: np.ndarray | None
) -> Batch:
    totals = Counter[Any]()
    for summary in summaries:
        totals.update(summary.label_totals)
    labels = np.array(sorted(totals), summaries[0].label_dtype)
    chunks, ranges = (
        [summary.stored for summary in summaries if summary.stored],
        [one.target_ranges for one in summaries],
    )
    return Batch(
        "".join(chunk.digest for chunk in chunks),
        tuple(chunks),
        json.dumps(sorted(categories.items())),
        labels,
        labels if target_levels is None else target_levels[labels],
        np.array([totals[label] for label in labels.tolist()], np.float64),
        sum(summary.row_count for summary in summaries),
        sum((summary.missing_counts for summary in summaries), np.zeros(feature_count, np.int64)),
        np.array([np.min(ranges, axis=0)[0], np.max(ranges, axis=0)[1]]),
        summaries[0].has_groups,
    )


def _check_class_count(source: Source, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise ValueError(f"{source.name}: the target has more than {MAX_CLASSES:,} classes, which is the limit.")


def _check_and_store_chunk(
    source: Source,
    store: ChunkStore,
    is_classification: bool,
    config: SampleConfig,
    is_sparse: bool,
    first_row: int,
    chunk: Chunk,
) -> ChunkSummary:
    has_non_finite = not is_sparse and not np.isfinite(chunk.features).all()  # a sparse reader checks its own rows
    if has_non_finite and len(cells := np.argwhere(np.isinf(chunk.features))):
        raise source.create_infinity_error(first_row + cells[0, 0], cells[0, 1])
    check_targets(source, first_row, chunk, is_classification)
    labels = np.unique(chunk.targets) if is_classification else np.empty(0)
    labels = labels[labels >= 0] if source.target_levels is not None else labels[labels == labels]
    _check_class_count(source, len(labels))
    is_whole_source = chunk.row_count == source.n_rows and not is_sparse
    return store_chunk(store, chunk, labels, has_non_finite, config.max_expanded_rows * is_whole_source)


def store_chunk(
    store: ChunkStore, chunk: Chunk, labels: np.ndarray, may_have_missing: bool, max_expanded_rows: int = 0
) -> ChunkSummary:
    if chunk.weights is not None and not chunk.weights.all():
        chunk = chunk.select_rows(chunk.weights != 0)
    weights, targets = np.ones(chunk.row_count) if chunk.weights is None else chunk.weights, chunk.targets
    values = targets[:0] if len(labels) else targets
    # Weights that cancel get a negative total, unlike a class without rows.
    totals = (
        np.bincount(labels.searchsorted(targets[:, 0]), weights + 1e-9 * weights.clip(max=0), len(labels))
        if len(labels)
        else labels
    )
    is_expanded = 0 < weights.sum() < max_expanded_rows and (weights == np.abs(weights).round()).all()
    return ChunkSummary(
        store.write_chunk(_expand_rows(chunk, weights) if is_expanded else chunk) if chunk.row_count else None,
        chunk.row_count,
        np.count_nonzero(np.isnan(chunk.features), axis=0) if may_have_missing else 0,
        np.array(
            [values.min(axis=0), values.max(axis=0)]
            if len(values)
            else np.outer([np.inf, -np.inf], np.ones(targets.shape[1])),
            np.float64,
        ),
        dict(zip(labels.tolist(), totals.tolist(), strict=True)),
        targets.dtype,
        chunk.groups is not None,
    )


def _expand_rows(chunk: Chunk, counts: np.ndarray) -> Chunk:
    """Repeat and sort a few rows, so that a weight of k gives the same model as k copies, as scikit-learn requires."""
    order = np.lexsort([*chunk.targets.T, *chunk.features.T])
    return chunk._replace(weights=None).select_rows(order.repeat(counts[order].astype(np.intp)))
