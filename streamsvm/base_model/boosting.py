"""Gradient boosting with early stopping. The work is bounded by a count, and one fit uses one thread."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import allocate_aligned_zeros, compile_strict
from streamsvm._utils.simd import BYTE_LANES
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.base_model.gradient_sampling import (
    MAX_GRADIENT_CHANNELS,
    count_channels,
    draw_rows,
    fill_channels,
    measure_rows,
)
from streamsvm.base_model.sampling import BinnedSample
from streamsvm.base_model.tree_growth import TreeBuffers, TreeInput, allocate_tree_buffers, grow_boosted_tree
from streamsvm.config import BoostingConfig
from streamsvm.model.base_model import TREE_NODE, BaseModel, make_tree_model
from streamsvm.model.binning import assign_leaves
from streamsvm.svm.link_loss import fill_derivatives
from streamsvm.svm.task import Task

_STATISTICS_ROWS = 2048
_CANDIDATE_POOL_NODES = 1024
_MAX_SPLIT_FRACTION = 0.75  # of a tree's features
_SUM_LANES = 4  # adjacent rows often share a leaf, and one sum would wait for its previous addition


class BoostingPlan(NamedTuple):
    leaf_count: int
    feature_count: int
    bin_count: int  # of a histogram
    max_rounds: int
    learning_rate: float
    round_work: float


def plan_boosting(sample: BinnedSample, output_count: int, config: BoostingConfig) -> BoostingPlan:
    row_count, feature_count = len(sample.bins), min(sample.bins.shape[1], config.max_tree_features)
    bin_count = int(np.sort(sample.binning.bin_counts)[-feature_count:].sum())
    leaf_count = int(np.clip(row_count // config.rows_per_leaf, config.min_leaves, config.max_leaves))
    round_work = (row_count * (feature_count + 16) + leaf_count * bin_count) * (1 + output_count / 4)
    fraction = np.clip(config.max_work / round_work / config.max_rounds, config.min_round_fraction, 1)
    learning_rate = float(config.learning_rate / np.sqrt(fraction))
    return BoostingPlan(
        leaf_count, feature_count, bin_count, int(fraction * config.max_rounds), learning_rate, round_work
    )


def fit_boosted_trees(
    sample: BinnedSample,
    task: Task,
    config: BoostingConfig,
    is_held_out: np.ndarray,
    scores: np.ndarray,
    rng: np.random.Generator,
    round_count: int | None = None,
) -> tuple[BaseModel, np.ndarray]:
    """Return the trees that continue from `scores`, and each feature's gain. Add the trees to `scores`.

    There are `round_count` trees, or as many as lower the held-out rows' loss.
    """
    plan = plan_boosting(sample, len(scores), config)
    booster, trees, gains = _Booster(sample, task, config, plan, is_held_out, scores, rng), list[_Tree](), [0.0]
    best_count = round_count or 0
    while len(trees) < (plan.max_rounds if round_count is None else round_count):
        trees.append(booster.add_tree(max(1 - len(trees) / config.pruned_rounds, 0.0) * config.min_split_gain))
        gains.append(gains[-1] + trees[-1].gain - config.tree_cost * bool(task.class_count))
        if round_count is None and gains[-1] > gains[best_count]:
            best_count = len(trees)
        if len(trees) >= best_count + max(config.early_stopping_rounds, best_count // 4):
            break
    for tree in trees[best_count:]:
        _subtract_tree(sample.rows.bins_by_feature, tree.splits, tree.values, booster.rows.leaves, scores)
    split_gains = np.zeros(sample.bins.shape[1])
    for tree in trees[:best_count]:
        split_gains += np.bincount(tree.splits["feature"], tree.split_gains, len(split_gains))
    return _export_trees(trees[:best_count], sample.binning.edges, len(scores)), split_gains


class _Rows(NamedTuple):
    """Arrays with a last axis of the padded rows."""

    is_held_out: np.ndarray
    held_out_indices: np.ndarray
    scores: np.ndarray
    gradients: np.ndarray
    hessians: np.ndarray
    leaves: np.ndarray


class _Tree(NamedTuple):
    nodes: np.ndarray  # with bins as thresholds, and leaf indices as values
    splits: np.ndarray
    values: np.ndarray  # (outputs, leaves)
    split_gains: np.ndarray
    gain: float  # on the held-out rows


class _Booster:
    def __init__(
        self,
        sample: BinnedSample,
        task: Task,
        config: BoostingConfig,
        plan: BoostingPlan,
        is_held_out: np.ndarray,
        scores: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._sample, self._task, self._config, self._plan, self._rng = sample, task, config, plan, rng
        (output_count, row_count), training = scores.shape, np.flatnonzero(~is_held_out & (sample.rows.weights != 0))
        self._training_count, self._statistics_rows = len(training), training[:: -(-len(training) // _STATISTICS_ROWS)]
        gradients, hessians = allocate_aligned_zeros(2, output_count, row_count)
        leaves = np.empty(row_count, np.uint8)
        self.rows = _Rows(is_held_out.view(np.uint8), np.flatnonzero(is_held_out), scores, gradients, hessians, leaves)
        # A robust loss has little curvature at large residuals, so its splits would ignore the worst-fitted rows.
        self._split_hessians = (
            np.tile(np.abs(sample.rows.weights), (output_count, 1)) if task.loss.is_robust else hessians
        )
        self._channels = (0,) * count_channels(output_count)
        self._sizes, self._factors = np.empty((3, row_count), np.float32), np.empty(output_count, np.float32)
        self._derivatives = allocate_aligned_zeros(row_count, len(self._channels))
        self._indices, self._sums = np.empty(row_count, np.uint32), np.empty((_SUM_LANES, 2, plan.leaf_count, 2))
        self._buffers = allocate_tree_buffers(plan.leaf_count, plan.bin_count, len(self._channels), row_count)
        self._bin_counts = sample.binning.bin_counts
        self._features = self._index_features(np.arange(plan.feature_count))
        self._directions = np.eye(1 + output_count, len(self._channels), dtype=np.float32)
        # Each tree takes a random slice of the following random numbers.
        self._uniforms = rng.random(2 * row_count, np.float32)
        fraction = min(config.split_feature_fraction * sample.bins.shape[1] / plan.feature_count, _MAX_SPLIT_FRACTION)
        self._is_candidate = rng.random((_CANDIDATE_POOL_NODES, plan.feature_count), np.float32) < fraction
        self._is_candidate[~self._is_candidate.any(axis=1)] = True
        self._link_loss = task.make_link_loss()
        self._update_derivatives()

    def _index_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.zeros(len(features) + 1, np.uint64)
        offsets[1:] = self._bin_counts[features].cumsum()
        return features.astype(np.uint64), offsets

    def _update_derivatives(self) -> None:
        (_, y, weights, _, _), rows = self._sample.rows, self.rows
        if self._task.loss.is_robust:
            sampled = self._statistics_rows
            self._link_loss = self._task.make_link_loss(y[:, sampled] - rows.scores[:, sampled])
        fill_derivatives(self._link_loss, y, weights, rows.scores, rows.gradients, rows.hessians)

    def _measure_held_out_slope(self, values: np.ndarray) -> float:
        """A robust loss's gradient is proportional to its width, which changes between rounds."""
        return _sum_held_out_products(self.rows, values) / (self._link_loss.width if self._task.loss.is_robust else 1)

    def _draw_rows(self, added_variance: float, offset: int) -> np.ndarray:
        """Return the rows that choose the splits, and fill their derivatives."""
        factors, directions = self._factors, self._directions
        if len(factors) <= MAX_GRADIENT_CHANNELS:
            directions.reshape(-1)[len(self._channels) + 1 :: len(self._channels) + 1] = factors
        else:  # the expected squared length stays the same
            basis, _ = np.linalg.qr(self._rng.standard_normal((len(factors), MAX_GRADIENT_CHANNELS), np.float32))
            directions[1:, 1:] = basis * factors[:, None] * (len(factors) / MAX_GRADIENT_CHANNELS) ** 0.5
        count, threshold = draw_rows(
            self._sizes, added_variance, self._uniforms[offset % len(self._indices) :], self._indices
        )
        indices = self._indices[:count]
        fill_channels(
            self.rows.gradients, self._sizes, threshold, directions, self._channels, indices, self._derivatives
        )
        return indices

    def add_tree(self, min_gain: float) -> _Tree:
        """Grow a tree and add it to the scores. `min_gain` is relative to a split's gain by chance."""
        sample, config, plan, rows, loss = self._sample, self._config, self._plan, self.rows, self._task.loss
        raise_if_cancelled()
        total_squares, total_hessian = measure_rows(
            rows.gradients, self._split_hessians, rows.is_held_out, self._factors, self._sizes
        )
        offset = self._rng.bit_generator.random_raw()
        indices = self._draw_rows(config.added_variance * total_squares, offset >> 32)
        if plan.feature_count < sample.bins.shape[1]:
            self._features = self._index_features(
                np.sort(self._rng.permutation(sample.bins.shape[1])[: plan.feature_count])
            )
        # Penalties are in units of a typical row, so that they depend on neither the loss nor the weights' scale.
        row_hessian = max(total_hessian / self._training_count, 1e-12)
        tree = TreeInput(
            *(sample.bins, sample.rows.bins_by_feature, self._derivatives, self._channels, indices),
            *self._features,
            sample.signs,
            self._is_candidate[offset % (_CANDIDATE_POOL_NODES - 2 * plan.leaf_count) :],
            config.l2_penalty_rows * row_hessian,
            (config.l2_penalty_rows if loss.is_robust else config.min_leaf_rows) * row_hessian,
            min_gain * total_squares / (self._training_count * row_hessian * len(rows.scores)),
        )
        nodes = np.zeros(2 * plan.leaf_count - 1, TREE_NODE)
        leaf_count = grow_boosted_tree(tree, self._buffers, nodes)
        values, penalty = (
            np.empty((len(rows.scores), leaf_count), np.float32),
            0.0 if loss.is_robust else tree.l2_penalty,
        )
        _add_newton_steps(
            sample.rows.bins_by_feature,
            self._buffers,
            rows,
            penalty,
            plan.learning_rate,
            loss.max_leaf_value,
            self._sums,
            values,
        )
        slope = self._measure_held_out_slope(values)
        self._update_derivatives()
        # The trapezoidal rule gives the change of the loss without a logarithm for each row.
        gain = 0.5 * (slope + self._measure_held_out_slope(values))
        return _Tree(
            nodes[: 2 * leaf_count - 1],
            self._buffers.splits[:leaf_count].copy(),
            values,
            self._buffers.split_gains[:leaf_count].copy(),
            gain,
        )


@compile_strict
def _add_newton_steps(
    bins: np.ndarray,
    buffers: TreeBuffers,
    rows: _Rows,
    l2_penalty: float,
    learning_rate: float,
    max_value: float,
    sums: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `values` with each leaf's shrunken step, from all training rows, and add them to the scores."""
    leaves = rows.leaves
    for start in range(0, len(leaves), BYTE_LANES):
        assign_leaves(bins, start, buffers.splits[: values.shape[1]], leaves[start:])
    for output in range(len(values)):
        gradients, hessians, scores, steps = (
            rows.gradients[output],
            rows.hessians[output],
            rows.scores[output],
            values[output],
        )
        for lane in range(_SUM_LANES):
            for leaf in range(len(steps)):
                sums[lane, 0, leaf, 0] = sums[lane, 0, leaf, 1] = sums[lane, 1, leaf, 0] = sums[lane, 1, leaf, 1] = 0.0
        for row in range(len(leaves)):
            pair = sums[row & (_SUM_LANES - 1)][rows.is_held_out[row]][leaves[row]]
            pair[0], pair[1] = pair[0] + gradients[row], pair[1] + hessians[row]
        for leaf in range(len(steps)):
            gradient, hessian = 0.0, l2_penalty + 1e-30
            for lane in range(_SUM_LANES):
                gradient, hessian = gradient + sums[lane, 0, leaf, 0], hessian + sums[lane, 0, leaf, 1]
            step = min(max(gradient / hessian, buffers.leaves[leaf].low), buffers.leaves[leaf].high)
            steps[leaf] = min(max(learning_rate * step, -max_value), max_value)
        for row in range(len(leaves)):
            scores[row] += steps[leaves[row]]


@compile_strict
def _subtract_tree(
    bins: np.ndarray, splits: np.ndarray, values: np.ndarray, leaves: np.ndarray, scores: np.ndarray
) -> None:
    for start in range(0, len(leaves), BYTE_LANES):
        assign_leaves(bins, start, splits, leaves[start:])
    for output in range(len(values)):
        for row in range(len(leaves)):
            scores[output, row] -= values[output, leaves[row]]


@compile_strict
def _sum_held_out_products(rows: _Rows, values: np.ndarray) -> float:
    total = 0.0
    for output in range(len(values)):
        for row in rows.held_out_indices:
            total += rows.gradients[output, np.uint64(row)] * values[output, rows.leaves[np.uint64(row)]]
    return total


def _export_trees(trees: list[_Tree], bin_edges: np.ndarray, output_count: int) -> BaseModel:
    """Join the trees, and replace each bin by its upper edge."""
    nodes = np.concatenate([np.empty(0, TREE_NODE), *(tree.nodes for tree in trees)])
    values = np.concatenate([np.empty((0, output_count), np.float32), *(tree.values.T for tree in trees)])
    node_counts = np.array([len(tree.nodes) for tree in trees], np.uint32)
    leaf_counts = (node_counts + 1) // 2
    roots = np.cumsum(node_counts, dtype=np.uint32) - node_counts
    nodes["child"] += np.repeat(roots, node_counts)
    nodes["value"] += np.repeat(np.cumsum(leaf_counts, dtype=np.uint32) - leaf_counts, node_counts)
    is_split = nodes["threshold"] < np.inf
    nodes["threshold"][is_split] = bin_edges[nodes["feature"][is_split], nodes["threshold"][is_split].astype(np.intp)]
    return make_tree_model(nodes, roots, np.ascontiguousarray(values))
