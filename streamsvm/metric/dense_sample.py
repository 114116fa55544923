"""A sample at the data's full density: all rows of a few cells. A uniform sample would thin out fine structure."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm.config import SampleConfig
from streamsvm.io import Chunk
from streamsvm.model.encoder import Encoder
from streamsvm.model.tree import Forest, build_forest
from streamsvm.model.tree_traversal import route_rows
from streamsvm.partitioning.growing import grow_tree
from streamsvm.partitioning.splits import SplitRule
from streamsvm.preprocessing.encoding import TargetEncoding, encode_features
from streamsvm.preprocessing.sampling import Sample, concatenate_samples, draw_uniforms
from streamsvm.preprocessing.training_data import ChunkReference, TrainingData

_MIN_CELL_ROWS = 8  # of the uniform sample


class Cells(NamedTuple):
    encoder: Encoder  # of the columns that the tree splits on
    tree: Forest
    probabilities: np.ndarray  # with which each cell's rows are sampled

    def locate_rows(self, sample: Sample) -> np.ndarray:
        cells = np.empty(sample.row_count, np.int64)
        route_rows(self.tree.nodes, self.tree.directions, 0, encode_features(self.encoder, sample), cells)
        return cells

    def select_rows(self, sample: Sample, seed: int) -> Sample:
        return sample.select_rows(
            draw_uniforms(sample.indices, seed + 2) < self.probabilities[self.locate_rows(sample)]
        )


def select_cells(
    sample: Sample,
    holdout: Sample | None,
    encoder: Encoder,
    steepness: np.ndarray,
    fraction: float,
    density: float,
    config: SampleConfig,
    seed: int,
) -> Cells:
    """Select about `fraction` of the cells, first those with holdout rows. `sample` has `density` of their rows."""
    cell_rows = min(density * config.dense_cell_rows, fraction * sample.row_count / config.min_cell_count)
    points, max_rows = encode_features(encoder, sample), max(round(cell_rows), _MIN_CELL_ROWS)
    tree, _, spans, _ = grow_tree(points, np.empty((len(points), 0), np.float32), max_rows, SplitRule(steepness))
    nodes, is_split = tree.nodes.copy(), tree.nodes["feature"] >= 0
    columns = np.union1d(nodes["feature"][is_split], [0])
    nodes["feature"][is_split] = columns.searchsorted(nodes["feature"][is_split])
    sizes, probabilities = np.diff(spans)[:, 0], np.zeros(len(spans))
    cells = Cells(
        encoder._replace(columns=encoder.columns[columns]),
        build_forest(nodes, tree.directions[:, : len(columns)]),
        probabilities,
    )
    priorities = np.random.default_rng(seed).random(len(sizes))
    if holdout is not None:
        priorities -= np.isin(np.arange(len(sizes)), cells.locate_rows(holdout))
    order = np.argsort(priorities)
    order = order[sizes[order] <= max_rows]
    remaining_rows = fraction * sizes[order].sum() - np.cumsum(sizes[order]) + sizes[order]
    probabilities[order] = (remaining_rows / sizes[order]).clip(0, 1)
    probabilities[sizes > max_rows] = fraction  # such a cell is one point, which a part of its rows represents
    return cells


def select_dense_cells(
    sample: Sample,
    holdout: Sample | None,
    encoder: Encoder,
    steepness: np.ndarray,
    row_count: int,
    config: SampleConfig,
    seed: int,
) -> Cells:
    """Return cells that hold as many of all `row_count` rows as the uniform `sample` has."""
    fraction = sample.row_count / row_count
    return select_cells(sample, holdout, encoder, steepness, fraction, fraction, config, seed)


def _select_chunk_rows(targets: TargetEncoding, cells: Cells, reference: ChunkReference, chunk: Chunk) -> Sample:
    return cells.select_rows(targets.encode_chunk(chunk, reference.row_indices), targets.scheme.seed)


def draw_dense_sample(data: TrainingData, targets: TargetEncoding, cells: Cells) -> Sample:
    """Return the cells' rows in random order."""
    sample = concatenate_samples(data.map_chunks("Sampling cells", partial(_select_chunk_rows, targets, cells)))
    return sample.select_rows(np.argsort(draw_uniforms(sample.indices, targets.scheme.seed)))
