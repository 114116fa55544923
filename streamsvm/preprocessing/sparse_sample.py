"""A random sample of sparse rows whose size is bounded by its non-zeros."""

from typing import Any, NamedTuple

import numpy as np
import xxhash
from scipy.sparse import csr_array, vstack

from streamsvm._utils.progress import create_progress_bar
from streamsvm.io import Source
from streamsvm.preprocessing.data_profile import check_target
from streamsvm.preprocessing.row_encoder import get_target_values

MAX_SAMPLE_VALUES = 1 << 21
_ROW_OVERHEAD_VALUES = 8  # for a row's target, weight and scores


class SparseSample(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray
    priorities: np.ndarray


class SparseProfile(NamedTuple):
    sample: SparseSample  # of rows of positive weight, in random order
    nonzero_count: int
    data_hash: str


def profile_sparse_rows(source: Source, is_classification: bool, seed: int, verbose: Any) -> SparseProfile:
    """Validate, count, hash and sample the rows in one pass.

    Each row gets a random priority, and the sample is the longest prefix in that order within `MAX_SAMPLE_VALUES`.
    So it does not depend on the chunking.
    """
    rng, threshold, first_row, nonzero_count, pending_count = np.random.default_rng(seed), 1.0, 0, 0, 0
    pieces: list[SparseSample] = []
    digests = [xxhash.xxh3_64() for _ in range(5)]
    with create_progress_bar("Sampling sparse rows", source.n_rows, verbose) as bar:
        for chunk in source.iter_sparse_blocks(source.n_rows):
            check_target(source, first_row, chunk, is_classification)
            X: Any = chunk.features
            y = get_target_values(chunk)
            priorities = rng.random(row_count := X.shape[0])
            weights = np.ones(row_count) if chunk.weights is None else chunk.weights
            for digest, array in zip(digests, (np.diff(X.indptr), X.indices, X.data, y, weights), strict=True):
                digest.update(array.data)
            rows = np.flatnonzero((priorities < threshold) & (weights > 0))
            pieces.append(SparseSample(X[rows], y[rows], weights[rows], priorities[rows]))
            pending_count += pieces[-1].X.nnz + _ROW_OVERHEAD_VALUES * len(rows)
            if pending_count > MAX_SAMPLE_VALUES // 4:
                threshold, pending_count = min(threshold, _merge_pieces(pieces)), 0
            first_row, nonzero_count = first_row + row_count, nonzero_count + X.nnz
            bar.update(row_count)
    _merge_pieces(pieces)
    return SparseProfile(pieces[0], nonzero_count, "".join(digest.hexdigest() for digest in digests))


def _merge_pieces(pieces: list[SparseSample]) -> float:
    """Replace `pieces` by one sample within the bound, and return the lowest priority that it leaves out."""
    X = csr_array(vstack([piece.X for piece in pieces], "csr"))
    y, weights, priorities = map(np.concatenate, zip(*(piece[1:] for piece in pieces), strict=True))
    pieces.clear()
    order = np.argsort(priorities, kind="stable")
    count = np.searchsorted(np.cumsum(np.diff(X.indptr)[order] + _ROW_OVERHEAD_VALUES), MAX_SAMPLE_VALUES, "right")
    rows = order[:count]
    pieces.append(SparseSample(X[rows], y[rows], weights[rows], priorities[rows]))
    return float(priorities[order[count]]) if count < len(order) else 1.0
