"""Gradient boosting with early stopping. The work is bounded by a count, and one fit uses one thread."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import allocate_aligned_zeros, compile_strict
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.base_model.gradient_sampling import (
    ADDED_VARIANCE,
    MAX_GRADIENT_CHANNELS,
    count_channels,
    draw_rows,
    fill_derivatives,
    measure_rows,
)
from streamsvm.base_model.sampling import BinnedSample
from streamsvm.base_model.tree_growth import TreeInput, allocate_tree_buffers, assign_leaves, grow_boosted_tree
from streamsvm.config import Effort
from streamsvm.model.base_model import TREE_NODE, BaseModel, make_empty_base_model
from streamsvm.svm.losses import LinkParameters, Loss

_MAX_TREE_FEATURES = 32
_SPLIT_FEATURE_FRACTION = 0.5  # of all features, as far as the tree has them
_MAX_SPLIT_FRACTION = 0.75
_GAIN_NOISE = 1.5  # in units of the mean gain of a split through noise, so that insignificant splits are random
_L2_PENALTY_ROWS = 5.0
_MIN_LEAF_ROWS = 3.0
_LEAF_COUNT_RANGE = (16, 127)
_ROWS_PER_LEAF = 400
_SIGNIFICANT_GAIN = 12.0  # in the same units as _GAIN_NOISE
_SHARED_HESSIAN_GAIN = 0.5  # outputs share a hessian in the split search, which understates real gains
_DOUBLE_RATE_GAIN = 200.0
_CYCLE = (False, False, True, False)
_STALL_ROUNDS = (
    12  # boosting stops when this many rounds, or the last quarter, gain less than _MIN_GAIN of the validation loss
)
_MIN_GAIN = 2e-4
_STATISTICS_ROWS = 4096
_BLOCK_VALUES = 1 << 15  # NumPy's temporaries stay in the cache
_NOISE_POOL_NODES = 2048
_SUM_LANES = 4  # adjacent rows often share a leaf, and one sum would wait for its previous addition


class BoostingPlan(NamedTuple):
    leaf_count: int
    feature_count: int
    max_rounds: int
    learning_rate: float


def plan_boosting(sample: BinnedSample, output_count: int, effort: Effort) -> BoostingPlan:
    row_count, feature_count = len(sample.bins), min(sample.bins.shape[1], _MAX_TREE_FEATURES)
    bin_count = int(np.sort(sample.bin_counts)[-feature_count:].sum())
    leaf_count = int(np.clip(row_count // _ROWS_PER_LEAF, *_LEAF_COUNT_RANGE))
    round_work = (row_count * (feature_count + 16) + leaf_count * bin_count) * (1 + output_count / 4)
    max_rounds = int(
        np.clip(effort.boosting_work / round_work, effort.max_boosting_rounds / 5, effort.max_boosting_rounds)
    )
    learning_rate = effort.learning_rate * np.sqrt(effort.max_boosting_rounds / max_rounds)
    return BoostingPlan(leaf_count, feature_count, max_rounds, float(learning_rate))


def fit_boosted_trees(
    sample: BinnedSample, loss: Loss, parameters: LinkParameters, plan: BoostingPlan, fold: int, seed: int
) -> BaseModel:
    """Fit without the rows of `fold`, and stop by their loss."""
    is_held_out = sample.folds == fold
    held_out = np.flatnonzero(is_held_out)
    constant = loss.fit_link_constant(sample.y[~is_held_out], sample.weights[~is_held_out], parameters)
    scores = constant.astype(np.float32)[:, None].repeat(len(sample.y), axis=1)  # NumPy is fast along a long last axis
    y, weights = np.asfortranarray(sample.y[held_out]), sample.weights[held_out]
    validation_parameters = parameters._replace(epsilon=1e-6 * parameters.scale)
    trees = [(np.array([(0, np.inf, 0, 0)], TREE_NODE), scores[:, :1].T.copy())]
    grower = _TreeGrower(sample, loss, parameters, plan, ~is_held_out, np.random.default_rng([seed, fold]))

    def compute_validation_loss() -> float:
        return float(weights @ loss.compute_link_losses(y, scores.take(held_out, axis=1).T, validation_parameters))

    losses, pruning_advantage = [compute_validation_loss()], 0.0
    while len(trees) <= plan.max_rounds and not _has_stalled(losses):
        # Noisy data needs trees of significant splits only, and precise data needs the other splits too. Each cycle
        # has one trial of the kind that is not in use, which is compared with the rounds before and after it.
        is_pruned = pruning_advantage >= 0
        for is_trial in _CYCLE:
            trees.append(grower.add_tree(scores, _SIGNIFICANT_GAIN * (is_pruned != is_trial)))
            losses.append(compute_validation_loss())
        before, trial, after = -np.diff(losses[-4:])
        pruning_advantage = 0.5 * pruning_advantage + (0.5 * (before + after) - trial) * (1 if is_pruned else -1)
    return _export_trees(trees[: np.argmin(losses) + 1], sample.bin_edges)


def _has_stalled(losses: list[float]) -> bool:
    window = max(_STALL_ROUNDS, len(losses) // 4)
    return min(losses) >= (1 - _MIN_GAIN) * min(losses[:-window], default=np.inf)


class _TreeGrower:
    def __init__(
        self,
        sample: BinnedSample,
        loss: Loss,
        parameters: LinkParameters,
        plan: BoostingPlan,
        is_training: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._sample, self._loss, self._parameters, self._plan = sample, loss, parameters, plan
        self._rng, self._weights = rng, sample.weights * is_training
        training, (row_count, feature_count) = np.flatnonzero(is_training), sample.bins.shape
        self._training_count, self._statistics_rows = len(training), training[:: -(-len(training) // _STATISTICS_ROWS)]
        output_count = max(sample.y.shape[1], len(parameters.levels))
        self._channels = (0,) * count_channels(output_count)
        self._gradients, self._hessians = np.empty((2, output_count, row_count), np.float32)
        self._sizes, self._factors = np.empty((3, row_count), np.float32), np.empty(output_count, np.float32)
        self._derivatives = allocate_aligned_zeros(row_count, len(self._channels))
        self._indices, self._leaf_indices = np.empty(row_count, np.uint32), np.empty(row_count, np.uint8)
        bin_count = int(np.sort(sample.bin_counts)[-plan.feature_count :].sum())
        self._buffers = allocate_tree_buffers(plan.leaf_count, bin_count, len(self._channels), row_count)
        self._features = self._index_features(np.arange(plan.feature_count))
        self._directions = np.eye(1 + output_count, len(self._channels), dtype=np.float32)
        # Each tree takes a random slice of the following random numbers.
        self._uniforms = rng.random(2 * row_count, np.float32)
        noise = rng.standard_normal((_NOISE_POOL_NODES, plan.feature_count), np.float32)
        split_fraction = min(_SPLIT_FEATURE_FRACTION * feature_count / plan.feature_count, _MAX_SPLIT_FRACTION)
        is_excluded = rng.random(noise.shape, np.float32) > split_fraction
        is_excluded[is_excluded.all(axis=1)] = False
        self._gain_noise = np.where(is_excluded, -1e30, noise)

    def _index_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.zeros(len(features) + 1, np.uint64)
        offsets[1:] = self._sample.bin_counts[features].cumsum()
        return features.astype(np.uint64), offsets

    def _update_derivatives(self, scores: np.ndarray) -> None:
        y, loss = self._sample.y, self._loss
        if loss.is_robust:
            sampled = self._statistics_rows
            self._parameters = loss.update_link_parameters(self._parameters, y[sampled], scores.T[sampled])
        for block in range(0, len(y), block_rows := _BLOCK_VALUES // len(scores)):
            rows = slice(block, block + block_rows)
            gradient, hessian = loss.compute_link_derivatives(y[rows], scores.T[rows], self._parameters)
            np.multiply(gradient.T, self._weights[rows], out=self._gradients[:, rows])
            np.multiply(hessian.T, self._weights[rows], out=self._hessians[:, rows])

    def _draw_rows(self, total_squares: float, offset: int) -> np.ndarray:
        """Return the rows that choose the splits, and fill their derivatives."""
        factors, directions = self._factors, self._directions
        if len(factors) <= MAX_GRADIENT_CHANNELS:
            directions.reshape(-1)[len(self._channels) + 1 :: len(self._channels) + 1] = factors
        else:  # the expected squared length stays the same
            basis, _ = np.linalg.qr(self._rng.standard_normal((len(factors), MAX_GRADIENT_CHANNELS), np.float32))
            directions[1:, 1:] = basis * factors[:, None] * (len(factors) / MAX_GRADIENT_CHANNELS) ** 0.5
        count, size = draw_rows(
            self._sizes, total_squares, self._uniforms[offset % len(self._indices) :], self._indices
        )
        rows = self._indices[:count]
        fill_derivatives(self._gradients, self._sizes, size, directions, self._channels, rows, self._derivatives)
        return rows

    def add_tree(self, scores: np.ndarray, min_gain: float) -> tuple[np.ndarray, np.ndarray]:
        """Grow a tree, add it to `scores` of shape (outputs, rows), and return its nodes and leaf values."""
        sample, plan, rng, gradients = self._sample, self._plan, self._rng, self._gradients
        raise_if_cancelled()
        self._update_derivatives(scores)
        total_squares, total_hessian = measure_rows(gradients, self._hessians, self._factors, self._sizes)
        offset = rng.bit_generator.random_raw()
        rows = self._draw_rows(total_squares, offset >> 32)
        if plan.feature_count < sample.bins.shape[1]:
            self._features = self._index_features(np.sort(rng.permutation(sample.bins.shape[1])[: plan.feature_count]))
        # Penalties are in units of a typical row, so that they depend on neither the loss nor the weights' scale.
        row_hessian = max(total_hessian / self._training_count, 1e-12)
        noise_gain = total_squares / self._training_count / row_hessian / len(scores)
        split_noise = (1 + ADDED_VARIANCE) * noise_gain * (_SHARED_HESSIAN_GAIN if len(scores) > 1 else 1.0)
        tree = TreeInput(
            *(sample.bins, sample.bins_by_feature, self._derivatives, self._channels, rows),
            *self._features,
            self._gain_noise[offset % (_NOISE_POOL_NODES - 2 * plan.leaf_count) :],
            _GAIN_NOISE * split_noise,
            _L2_PENALTY_ROWS * row_hessian,
            _MIN_LEAF_ROWS * row_hessian,
            min_gain * split_noise,
        )
        nodes = np.zeros(2 * plan.leaf_count - 1, TREE_NODE)
        leaf_count = grow_boosted_tree(tree, self._buffers, nodes)
        assign_leaves(sample.bins_by_feature, self._buffers.splits[:leaf_count], self._leaf_indices)
        values, step_rule = (
            np.empty((leaf_count, len(scores)), np.float32),
            (plan.learning_rate, self._loss.max_leaf_value),
        )
        sums = np.empty((_SUM_LANES, leaf_count, 2))
        _add_newton_steps(
            gradients, self._hessians, self._leaf_indices, tree.l2_penalty, noise_gain, *step_rule, sums, values, scores
        )
        return nodes[: 2 * leaf_count - 1], values


@compile_strict
def _add_newton_steps(
    gradients: np.ndarray,
    hessians: np.ndarray,
    leaf_indices: np.ndarray,
    l2_penalty: float,
    noise_gain: float,
    learning_rate: float,
    max_value: float,
    sums: np.ndarray,
    values: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `values` with each leaf's shrunken step, and add them to `scores`."""
    for output in range(len(scores)):
        for lane in range(_SUM_LANES):
            for leaf in range(len(values)):
                sums[lane, leaf, 0] = sums[lane, leaf, 1] = 0.0
        for row in range(len(leaf_indices)):
            own = sums[row & (_SUM_LANES - 1)][leaf_indices[row]]
            own[0], own[1] = own[0] + gradients[output, row], own[1] + hessians[output, row]
        for leaf in range(len(values)):
            gradient = hessian = 0.0
            for lane in range(_SUM_LANES):
                gradient, hessian = gradient + sums[lane, leaf, 0], hessian + sums[lane, leaf, 1]
            step = gradient / (hessian + l2_penalty)
            # Shrinkage guards against noise, which a highly significant leaf does not need as much.
            significance = step * gradient / max(noise_gain, 1e-30)
            rate = learning_rate * (1 + significance / (significance + _DOUBLE_RATE_GAIN))
            values[leaf, output] = min(max(rate * step, -max_value), max_value)
        for row in range(len(leaf_indices)):
            scores[output, row] += values[leaf_indices[row], output]


def _export_trees(trees: list[tuple[np.ndarray, np.ndarray]], bin_edges: np.ndarray) -> BaseModel:
    """Join the trees, and replace each bin by its upper edge."""
    nodes, values = (np.concatenate(arrays) for arrays in zip(*trees, strict=True))
    node_counts, leaf_counts = np.array([(len(tree[0]), len(tree[1])) for tree in trees], np.uint32).T
    roots = np.cumsum(node_counts, dtype=np.uint32) - node_counts
    nodes["child"] += np.repeat(roots, node_counts)
    nodes["value"] += np.repeat(np.cumsum(leaf_counts, dtype=np.uint32) - leaf_counts, node_counts)
    is_split = nodes["threshold"] < np.inf
    nodes["threshold"][is_split] = bin_edges[nodes["feature"][is_split], nodes["threshold"][is_split].astype(np.intp)]
    return make_empty_base_model(values.shape[1])._replace(nodes=nodes, roots=roots, values=values)
