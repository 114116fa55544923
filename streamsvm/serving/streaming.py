"""Predicting a source block by block, on several threads, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from streamsvm._utils.threads import open_thread_map
from streamsvm.io import Chunk, Source
from streamsvm.model.fitted_model import Model

InferenceFunction = Callable[[np.ndarray], np.ndarray]
"""Computes a method's result for encoded points."""

_BLOCK_BYTES = 40 << 20
_MIN_ROWS_FOR_THREADS = 2048


def compute_block_row_count(model: Model) -> int:
    """Return a block size large enough to amortise the evaluation of each region."""
    row_bytes = 8 * model.schema.n_features + 4 * len(model.encoder.columns) + 40 * model.n_outputs + 96
    return max(1, _BLOCK_BYTES // row_bytes)


def create_infinity_error(source: Source, first_row: int, X: np.ndarray) -> ValueError:
    row, column = np.argwhere(np.isinf(X))[0]
    return source.create_infinity_error(first_row + row, column)


def encode_block(model: Model, source: Source, first_row: int, X: np.ndarray) -> np.ndarray:
    points, bad_row = model.encoder.encode(X)
    if bad_row >= 0:
        raise create_infinity_error(source, first_row, X)
    return points


def infer_in_threads(infer: InferenceFunction, points: np.ndarray, n_threads: int) -> np.ndarray:
    if n_threads == 1 or len(points) < _MIN_ROWS_FOR_THREADS:
        return infer(points)
    parts = np.array_split(points, min(n_threads, len(points) // 1024))
    with open_thread_map(len(parts)) as map_in_threads:
        return np.concatenate(list(map_in_threads(infer, parts)))


def iter_inferences(
    model: Model, source: Source, infer: InferenceFunction, n_threads: int
) -> Iterator[tuple[Chunk, np.ndarray]]:
    first_row = 0
    for chunk in source.iter_blocks(compute_block_row_count(model)):
        yield chunk, infer_in_threads(infer, encode_block(model, source, first_row, chunk.features), n_threads)
        first_row += chunk.row_count
