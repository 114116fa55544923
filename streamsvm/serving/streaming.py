"""Predicting a source block by block, on several threads, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from streamsvm._utils.threads import open_thread_map
from streamsvm.io import Chunk, Source
from streamsvm.model.fitted_model import Model

InferenceFunction = Callable[[np.ndarray], np.ndarray]
"""Computes a method's result for rows of features."""

_BLOCK_BYTES = 40 << 20
_MIN_ROWS_FOR_THREADS = 2048


def compute_block_row_count(model: Model, result_bytes: int = 0) -> int:
    """Return a block size large enough to amortise the evaluation of each region."""
    row_bytes = 8 * (model.schema.n_features + 2 * len(model.base_encoder.columns)) + 64 * model.n_outputs + 96
    return max(1, _BLOCK_BYTES // (row_bytes + result_bytes))


def check_finite(source: Source, first_row: int, X: np.ndarray) -> None:
    if (is_infinite := np.isinf(X)).any():
        row, column = np.argwhere(is_infinite)[0]
        raise source.create_infinity_error(first_row + row, column)


def infer_in_threads(infer: InferenceFunction, X: np.ndarray, thread_count: int) -> np.ndarray:
    if thread_count == 1 or len(X) < _MIN_ROWS_FOR_THREADS:
        return infer(X)
    parts = np.array_split(X, min(thread_count, len(X) // 1024))
    with open_thread_map(len(parts)) as map_in_threads:
        return np.concatenate(list(map_in_threads(infer, parts)))


def iter_inferences(
    model: Model, source: Source, infer: InferenceFunction, thread_count: int
) -> Iterator[tuple[Chunk, np.ndarray]]:
    first_row = 0
    for chunk in source.iter_blocks(compute_block_row_count(model)):
        check_finite(source, first_row, chunk.features)
        yield chunk, infer_in_threads(infer, chunk.features, thread_count)
        first_row += chunk.row_count
