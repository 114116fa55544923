"""Samples of the stored rows. A row's random number follows from its index, so no chunking or worker changes one."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import hash_keys
from streamsvm.config import SampleConfig
from streamsvm.execution.source_passes import concatenate_chunks
from streamsvm.io import Chunk
from streamsvm.preprocessing.training_data import ChunkReference, TrainingData


class Sample(NamedTuple):
    """Rows with their features as the source gives them, and everything else encoded."""

    features: np.ndarray
    targets: np.ndarray  # (rows, targets), of values or class codes; ones for outlier detection
    weights: np.ndarray
    folds: np.ndarray
    indices: np.ndarray  # among the stored rows

    @property
    def row_count(self) -> int:
        return len(self.indices)

    def select_rows(self, rows: np.ndarray | slice) -> Sample:
        return Sample._make(array[rows] for array in self)


def concatenate_samples(samples: Iterable[Sample]) -> Sample:
    return Sample._make(map(np.concatenate, zip(*samples, strict=True)))


def draw_uniforms(row_indices: np.ndarray, seed: int) -> np.ndarray:
    return (hash_keys(row_indices, seed + (1 << 32)) >> 11) * 0.5**53


def count_sample_rows(row_values: int, config: SampleConfig) -> int:
    return min(config.max_rows, config.max_values // row_values)


def _select_rows(fraction: float, seed: int, reference: ChunkReference, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
    (rows,) = np.nonzero(draw_uniforms(reference.row_indices, seed) < fraction)
    return chunk.select_rows(rows) if fraction < 1 else chunk, reference.first_row + rows


def take_sample(
    data: TrainingData, max_rows: int, seed: int, references: list[ChunkReference] | None = None
) -> tuple[Chunk, np.ndarray]:
    """Return about `max_rows` rows in random order, and their indices."""
    references = data.list_chunks() if references is None else references
    fraction = max_rows / sum(reference.stored.row_count for reference in references)
    chunks, indices = zip(*data.map_chunks("Sampling", partial(_select_rows, fraction, seed), references), strict=True)
    chunk, row_indices = concatenate_chunks(list(chunks)), np.concatenate(indices)
    del chunks
    order = np.argsort(draw_uniforms(row_indices, seed))
    return chunk.select_rows(order), row_indices[order]
