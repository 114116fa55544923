"""Building the regions' training rows from a sample, and partitioning them."""

from dataclasses import dataclass

import numpy as np

from streamsvm._utils.rows import FOLD, WEIGHT, RowLayout
from streamsvm.config import FitConfig
from streamsvm.metric.metric import Metric
from streamsvm.model.base_model import BaseModel
from streamsvm.model.encoder import Encoder
from streamsvm.model.tree import Forest
from streamsvm.partitioning.growing import NO_TEMPLATE, GrownTree, grow_tree
from streamsvm.partitioning.splits import MAX_SPLIT_RESPONSES, SplitRule
from streamsvm.preprocessing.encoding import Encoding, TargetEncoding, encode_features
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.problem import Hyperparameters, RegionSolver
from streamsvm.svm.task import Task


def build_training_rows(encoder: Encoder, sample: Sample, task: Task, base_scores: np.ndarray | None) -> np.ndarray:
    """`base_scores` are on the link scale, with a row for each output."""
    layout = RowLayout(len(encoder.columns), task.target_count, 0 if base_scores is None else len(base_scores))
    rows = encode_features(encoder, sample, layout.width - layout.feature_count)
    layout.get_targets(rows)[:], rows[:, WEIGHT], rows[:, FOLD] = sample.targets, sample.weights, sample.folds
    if base_scores is not None:
        layout.get_offsets(rows)[:] = task.loss.link.convert_offsets(base_scores).T
    return rows


@dataclass(frozen=True)
class RowBuilder:
    """Builds the rows of the final regions, whose offsets come from the whole base model."""

    targets: TargetEncoding
    encoder: Encoder
    base_encoder: Encoder
    base_model: BaseModel | None
    task: Task

    def build_rows(self, sample: Sample) -> np.ndarray:
        scores = self.base_model.compute_scores(encode_features(self.base_encoder, sample)) if self.base_model else None
        return build_training_rows(self.encoder, sample, self.task, scores)


def create_solver(metric: Metric, encoding: Encoding, task: Task, config: FitConfig, has_offsets: bool) -> RegionSolver:
    layout = RowLayout(len(metric.encoder.columns), task.target_count, task.output_count * has_offsets)
    return RegionSolver(task, config.svm, layout, metric.matrix, encoding.targets.weight_unit)


def create_partitioner(
    solver: RegionSolver, metric: Metric, hyperparameters: Hyperparameters, config: FitConfig
) -> RowPartitioner:
    rule = SplitRule(metric.steepness, config.partition.gain_weight, config.partition.is_voronoi)
    return RowPartitioner(solver.task, solver.layout, hyperparameters.offset_fraction, rule)


@dataclass(frozen=True)
class RowPartitioner:
    """Grows trees on training rows, with splits that explain what the regions have to fit."""

    task: Task
    layout: RowLayout
    offset_fraction: float
    rule: SplitRule

    def grow_tree(
        self, rows: np.ndarray, max_rows: int, template: Forest | None = None, template_node: int = NO_TEMPLATE
    ) -> GrownTree:
        return grow_tree(rows, self._compute_responses(rows), max_rows, self.rule, template, template_node)

    def _compute_responses(self, rows: np.ndarray) -> np.ndarray:
        task, directions = self.task, self.task.make_directions(MAX_SPLIT_RESPONSES)
        responses = task.project_targets(self.layout.get_targets(rows), directions)
        if self.offset_fraction:
            responses -= self.offset_fraction * task.loss.link.compute_means(self.layout.get_offsets(rows)) @ directions
        return responses
