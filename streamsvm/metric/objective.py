"""The metric's objective: the held-out error of regions on a sample, as a function of its parameters.

A point is z = w(x)·M, for scaled monotone warps w and a matrix M. A region regresses y − b·g on z, where g is the
expected target under a member of the base model. The anchors are the rows that this member held out.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import hash_rows
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.base_model.ensemble import Ensemble
from streamsvm.config import FitConfig
from streamsvm.metric.held_out_error import Neighborhood, allocate_workspace, differentiate_error, predict_anchors
from streamsvm.metric.warps import accumulate_increments, add_knot_gradients, interpolate_positions
from streamsvm.model.encoder import Encoder
from streamsvm.partitioning.growing import grow_tree
from streamsvm.partitioning.overlap import RegionGatherer, RegionShape, build_leaf_layout
from streamsvm.partitioning.splits import MAX_SPLIT_RESPONSES, SplitRule
from streamsvm.preprocessing.encoding import Encoding, encode_features
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.task import Task, estimate_residual_scale
from streamsvm.validation.scheme import HOLDOUT_FOLD

HUBER_SCALES = 2.0  # the residual, over the median one, at which a robust objective turns linear


class Parameters(NamedTuple):
    log_increments: np.ndarray  # of the warps; -inf where a column has fewer segments
    log_scales: np.ndarray
    matrix: np.ndarray
    log_kernel: np.ndarray  # of the ridge and the smoothing
    offset_fraction: np.ndarray  # b, with the shape (1,)

    def compute_increments(self) -> np.ndarray:
        return np.exp(self.log_increments + self.log_scales[:, None])

    def warp_positions(self, positions: np.ndarray) -> np.ndarray:
        warped = np.empty_like(positions)
        interpolate_positions(accumulate_increments(self.compute_increments()), positions, warped)
        return warped


class Batch(NamedTuple):
    rows: np.ndarray  # the training rows, then the anchors
    training_count: int
    member: int


class BatchErrors(NamedTuple):
    """Of the anchors of some batches."""

    loss: float
    base_loss: float  # of the base model alone
    residuals: np.ndarray
    gradients: Parameters | None = None


class MetricObjective:
    """Holds the distinct rows of a sample."""

    def __init__(
        self,
        sample: Sample,
        position_encoder: Encoder,
        encoding: Encoding,
        ensemble: Ensemble | None,
        task: Task,
        config: FitConfig,
    ) -> None:
        self._config, self._is_robust = config, task.loss.is_robust
        sample = sample.select_rows(sample.weights > 0) if sample.weights.min() < 0 else sample
        positions = encode_features(position_encoder, sample)
        keys = (
            hash_rows(positions, positions.shape[1])
            ^ hash_rows(sample.targets, sample.targets.shape[1], 1)
            ^ sample.folds
        )
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        self.weights, self.positions = sample.weights, positions
        if len(first_rows) < len(keys):
            rows = np.sort(first_rows)
            self.weights = np.bincount(inverse, sample.weights)[inverse[rows]].astype(np.float32)
            self.positions, sample = positions[rows], sample.select_rows(rows)
        self.folds, self.targets, self.offsets = (
            sample.folds,
            *self._compute_responses(sample, encoding, ensemble, task),
        )
        fold_count = encoding.targets.scheme.fold_count
        folds = [member.fold for member in ensemble.members] if ensemble else [HOLDOUT_FOLD]
        # Where no member held out a training fold, each fold provides anchors.
        self.held_out = (
            [(fold, k) for k, fold in enumerate(folds)]
            if folds[0] != HOLDOUT_FOLD
            else [(fold, fold % len(folds)) for fold in range(fold_count)]
        )
        present_folds = np.unique(self.folds)
        self.held_out = [pair for pair in self.held_out if pair[0] in present_folds] or self.held_out
        self._mean_offsets = self.offsets.mean(axis=0)
        residuals, self._robust_weights = self.targets - self._mean_offsets, np.ones(len(self.weights), np.float32)
        self.initial_noise = estimate_residual_scale(residuals[: config.sample.statistics_rows])
        if self._is_robust:
            limit = np.float32(HUBER_SCALES * self.initial_noise)
            self._robust_weights = limit / np.maximum(np.abs(residuals[:, 0]), limit)

    def _compute_responses(
        self, sample: Sample, encoding: Encoding, ensemble: Ensemble | None, task: Task
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets, and each member's expectation of them."""
        directions = task.make_directions(self._config.metric.max_responses)
        targets = task.project_targets(sample.targets, directions)
        if ensemble is None:
            return targets, np.broadcast_to(
                np.median(targets, axis=0) if self._is_robust else targets.mean(axis=0), (1, *targets.shape)
            )
        points, offsets = (
            encode_features(encoding.encoder, sample),
            np.empty((len(ensemble.members), *targets.shape), np.float32),
        )
        for member, out in enumerate(offsets):
            out[:] = task.compute_expected_targets(ensemble.compute_member_scores(member, points)).T @ directions
        return targets, offsets

    def compute_held_out_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that a member held out, and their residuals, with a row for each response."""
        rows = [np.flatnonzero(self.folds == fold) for fold, _ in self.held_out]
        offsets = [self.offsets[member, indices] for indices, (_, member) in zip(rows, self.held_out, strict=True)]
        order = np.argsort(indices := np.concatenate(rows))
        return indices[order], (self.targets[indices] - np.concatenate(offsets))[order].T

    def draw_batches(self, parameters: Parameters, count: int, rng: np.random.Generator) -> list[Batch]:
        """Return up to `count` distinct regions under the present metric, each with one fold held out.

        Their overlap shows the metric which rows beyond a split must not count as near.
        """
        config, points = self._config.metric, parameters.warp_positions(self.positions)
        shape = RegionShape(int(config.batch_rows / (1 + config.batch_overlap)), config.batch_overlap)
        shape = RegionShape(config.batch_rows, 0.0) if len(points) <= config.batch_rows else shape
        responses = (self.targets - parameters.offset_fraction * self._mean_offsets)[:, :MAX_SPLIT_RESPONSES].copy()
        rule = SplitRule(compute_steepness(parameters.matrix), self._config.partition.gain_weight)
        tree, order, spans, _ = grow_tree(points, responses, shape.size, rule)
        points = points.take(order, axis=0)
        gatherer, batches = RegionGatherer(build_leaf_layout(tree, spans, points), shape), []
        for index in rng.permutation(len(spans) * len(self.held_out))[:count].tolist():
            fold, member = self.held_out[index % len(self.held_out)]
            rows = order[gatherer.find_rows(index // len(self.held_out), points)[0][: config.batch_rows]]
            if 0 < (anchor_count := np.count_nonzero(is_anchor := self.folds[rows] == fold)) < len(rows):
                batches.append(
                    Batch(np.append(rows[~is_anchor], rows[is_anchor]), len(rows) - int(anchor_count), member)
                )
        return batches

    def compute_errors(
        self, parameters: Parameters, noise: float, batches: list[Batch], has_gradients: bool = False
    ) -> BatchErrors:
        raise_if_cancelled()
        rows, offsets = (
            np.concatenate([batch.rows for batch in batches]),
            np.concatenate([self.offsets[b.member, b.rows] for b in batches]),
        )
        positions, weights, robust_weights = self.positions[rows], self.weights[rows], self._robust_weights[rows]
        warped = parameters.warp_positions(positions)
        warped -= warped[0].copy()
        coordinates, targets = warped @ parameters.matrix, self.targets[rows] - parameters.offset_fraction * offsets
        residuals, by_targets, by_coordinates = (
            np.zeros_like(targets),
            np.zeros_like(targets),
            np.zeros_like(coordinates),
        )
        space = allocate_workspace(self._config.metric.batch_rows, coordinates.shape[1], targets.shape[1])
        (ridge, smoothing), limit = np.exp(parameters.log_kernel).tolist(), HUBER_SCALES * noise * self._is_robust
        start, by_kernel, is_anchor = 0, np.zeros(2, np.float32), np.zeros(len(rows), bool)
        for batch in batches:
            span = slice(start, start := start + len(batch.rows))
            is_anchor[span][batch.training_count :] = True
            neighborhood = Neighborhood(
                coordinates[span], targets[span], weights[span], robust_weights[span], batch.training_count
            )
            predict_anchors(neighborhood, ridge, smoothing, limit, space, residuals[span])
            if has_gradients:
                by_kernel += differentiate_error(neighborhood, smoothing, space, by_coordinates[span], by_targets[span])
        residuals, base_residuals = residuals[is_anchor], (self.targets[rows] - offsets)[is_anchor]
        squares = [np.square(array, dtype=np.float64).sum(axis=1) for array in (residuals, base_residuals)]
        # Unlike the Huber loss, whose gradient is taken, this total is not decided by the largest outliers.
        loss, base_loss = (
            weights[is_anchor] @ (limit**2 * np.log1p(one / limit**2) if limit else one) for one in squares
        )
        if not has_gradients:
            return BatchErrors(loss, base_loss, residuals)
        by_warped, increments = by_coordinates @ parameters.matrix.T, parameters.compute_increments()
        by_knots = np.zeros((len(increments), increments.shape[1] + 2), np.float32)
        add_knot_gradients(positions, by_warped, by_knots)
        by_log_increments = (
            increments * np.cumsum(by_knots[:, :0:-1], axis=1)[:, :0:-1]
        )  # an increment raises all later knots
        by_fraction = -np.vdot(by_targets, offsets)[None]
        gradients = Parameters(
            by_log_increments, by_log_increments.sum(axis=1), warped.T @ by_coordinates, by_kernel, by_fraction
        )
        return BatchErrors(loss, base_loss, residuals, gradients)


def compute_steepness(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.norm(matrix.astype(np.float64), axis=1)
