"""The global base model: a sum of decision trees and a linear term, on the link scale."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.simd import BYTE_LANES
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model.binning import MAX_BINS, MAX_LEAVES, SPLIT, assign_leaves, fill_bins

TREE_NODE = np.dtype(
    [
        ("feature", "<u4"),
        ("threshold", "<f4"),  # infinite in a leaf
        ("child", "<u4"),  # points above the threshold go to child + 1; a leaf is its own child
        ("value", "<u4"),  # a leaf's row of `values`
    ]
)
_MIN_BINNED_ROWS = 12  # fewer rows descend the trees faster than a block is assigned
_TREE_VISITS_PER_CALL = 1 << 26  # compiled code then returns to Python, which handles Ctrl-C


class _BinnedTrees(NamedTuple):
    edges: np.ndarray
    starts: np.ndarray  # of each tree's splits, and their end
    splits: np.ndarray
    values: np.ndarray  # (outputs, splits): of the leaf that each split creates


@dataclass(frozen=True, eq=False)
class BaseModel:
    nodes: np.ndarray
    roots: np.ndarray
    values: np.ndarray  # (leaves, outputs)
    coefficients: np.ndarray  # (features, outputs), or no rows
    bounds: np.ndarray  # (features, 2), or no rows: the linear term is constant beyond them

    @property
    def is_empty(self) -> bool:
        return not len(self.roots) and not len(self.coefficients)

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        """Return an array of shape (outputs, points). `points` may have more columns than there are features."""
        scores = np.zeros((self.values.shape[1], len(points)))
        if len(points) < _MIN_BINNED_ROWS or len(self.nodes) == len(self.roots):
            _add_descent_scores(self.nodes, self.roots, self.values, points, scores)
        else:
            trees, step = self._binned_trees, max(BYTE_LANES, _TREE_VISITS_PER_CALL // len(self.roots))
            buffers = np.zeros((len(trees.edges), BYTE_LANES), np.uint8), np.empty(BYTE_LANES, np.uint8)
            for first in range(0, len(points), step):
                raise_if_cancelled()
                _add_binned_scores(trees, points[first : first + step], first, *buffers, scores)
        if len(self.coefficients):
            _add_linear_scores(self.coefficients, self.bounds, points, scores)
        return scores

    @cached_property
    def _binned_trees(self) -> _BinnedTrees:
        is_split = self.nodes["threshold"] < np.inf
        features, thresholds = self.nodes["feature"][is_split], self.nodes["threshold"][is_split]
        keys, inverse = np.unique(features + 1j * thresholds.astype(np.float64), return_inverse=True)
        key_features = keys.real.astype(np.intp)
        key_bins = np.arange(len(keys)) - key_features.searchsorted(key_features)
        if key_bins.max(initial=0) >= MAX_BINS - 1:
            raise ValueError(f"The trees have more than {MAX_BINS - 1} thresholds on one feature")
        edges = np.full((key_features.max(initial=0) + 1, MAX_BINS), np.inf, np.float32)
        edges[key_features, key_bins] = keys.imag
        bins, starts = np.zeros(len(self.nodes), np.uint8), np.zeros(len(self.roots) + 1, np.int64)
        bins[is_split] = key_bins[inverse]
        splits, leaf_nodes = np.zeros(len(self.nodes), SPLIT), np.zeros(len(self.nodes), np.uint32)
        if not _list_splits(self.nodes, self.roots, bins, starts, splits, leaf_nodes):
            raise ValueError(f"A tree has more than {MAX_LEAVES} leaves, or shares nodes")
        values = self.values[self.nodes["value"][leaf_nodes[: starts[-1]]]]
        return _BinnedTrees(edges, starts, splits[: starts[-1]].copy(), np.ascontiguousarray(values.T))

    def name_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays by their names in a model file."""
        return {f"{prefix}_{field.name}": getattr(self, field.name) for field in fields(self)}

    def validate_indices(self, feature_count: int, prefix: str = "base") -> None:
        nodes, indices = self.nodes, np.arange(len(self.nodes))
        is_leaf = (nodes["child"] == indices) & (nodes["threshold"] == np.inf)
        is_split = (nodes["child"] > indices) & (nodes["child"] < len(nodes) - 1) & np.isfinite(nodes["threshold"])
        is_valid = (is_leaf | is_split) & (nodes["feature"] < feature_count) & (nodes["value"] < len(self.values))
        if not is_valid.all():
            raise ValueError(f"{prefix}_nodes[{np.argmin(is_valid)}] has an index that is out of range")
        if (self.roots >= len(nodes)).any():
            raise ValueError(f"{prefix}_roots has the index {self.roots.max()}; expected less than {len(nodes)}")
        if not len(self.bounds) == len(self.coefficients) <= feature_count:
            raise ValueError(
                f"{prefix}_coefficients has {len(self.coefficients)} rows and {prefix}_bounds has {len(self.bounds)}; "
                f"expected equal counts of at most {feature_count}"
            )


def make_tree_model(nodes: np.ndarray, roots: np.ndarray, values: np.ndarray) -> BaseModel:
    return BaseModel(nodes, roots.astype(np.uint32), values, values[:0], np.empty((0, 2), np.float32))


def make_empty_base_model(output_count: int) -> BaseModel:
    return make_tree_model(np.empty(0, TREE_NODE), np.empty(0), np.empty((0, output_count), np.float32))


def make_constant_base_model(scores: np.ndarray) -> BaseModel:
    return make_tree_model(np.array([(0, np.inf, 0, 0)], TREE_NODE), np.zeros(1), scores.astype(np.float32)[None])


def sum_base_models(models: Sequence[BaseModel], weights: Sequence[float]) -> BaseModel:
    """Return one model whose scores are the weighted sum of these models' scores. Linear terms share their bounds."""
    total = make_empty_base_model(models[0].values.shape[1])
    for model, weight in zip(models, np.array(weights, np.float32), strict=True):
        if not weight:
            continue
        nodes, coefficients = model.nodes.copy(), weight * model.coefficients
        nodes["child"] += len(total.nodes)
        nodes["value"] += len(total.values)
        if len(total.coefficients):
            coefficients = total.coefficients + coefficients if len(coefficients) else total.coefficients
        total = BaseModel(
            np.concatenate([total.nodes, nodes]),
            np.concatenate([total.roots, model.roots + len(total.nodes)]),
            np.concatenate([total.values, weight * model.values]),
            coefficients,
            model.bounds if len(model.bounds) else total.bounds,
        )
    return total


@compile_strict
def _list_splits(
    nodes: np.ndarray, roots: np.ndarray, bins: np.ndarray, starts: np.ndarray, splits: np.ndarray, leaves: np.ndarray
) -> bool:
    """Convert each tree to splits, and fill `leaves` with the node of each leaf. Return False if they do not fit."""
    count = 0
    for tree in range(len(roots)):
        first = leaf = count
        if count == len(splits):
            return False
        leaves[count], count = roots[tree], count + 1
        while leaf < count:
            node = nodes[leaves[leaf]]
            if node.threshold == np.inf:
                leaf += 1
                continue
            if count == min(len(splits), first + MAX_LEAVES):
                return False
            splits[count].feature, splits[count].leaf, splits[count].bin = (
                node.feature,
                leaf - first,
                bins[leaves[leaf]],
            )
            leaves[leaf], leaves[count], count = node.child, node.child + 1, count + 1
        starts[tree + 1] = count
    return True


@compile_strict
def _add_descent_scores(
    nodes: np.ndarray, roots: np.ndarray, values: np.ndarray, points: np.ndarray, scores: np.ndarray
) -> None:
    for row in range(len(points)):
        for root in roots:
            node = nodes[root]
            while node.threshold < np.inf:
                node = nodes[node.child + np.uint32(np.float32(points[row, node.feature]) > node.threshold)]
            for output in range(len(scores)):
                scores[output, row] += values[node.value, output]


@compile_strict
def _add_binned_scores(
    trees: _BinnedTrees, points: np.ndarray, first: int, bins: np.ndarray, leaves: np.ndarray, scores: np.ndarray
) -> None:
    for start in range(0, len(points), BYTE_LANES):
        block = points[start : start + BYTE_LANES]
        fill_bins(trees.edges, block, bins)
        for tree in range(len(trees.starts) - 1):
            assign_leaves(bins, 0, trees.splits[trees.starts[tree] : trees.starts[tree + 1]], leaves)
            for output in range(len(scores)):
                values, block_scores = trees.values[output][trees.starts[tree] :], scores[output][first + start :]
                for row in range(len(block)):
                    block_scores[row] += values[leaves[row]]


@compile_strict
def _add_linear_scores(coefficients: np.ndarray, bounds: np.ndarray, points: np.ndarray, scores: np.ndarray) -> None:
    for output in range(len(scores)):
        for row in range(len(points)):
            total = 0.0
            for feature in range(len(coefficients)):
                value = min(max(np.float64(points[row, feature]), bounds[feature, 0]), bounds[feature, 1])
                total += value * coefficients[feature, output]
            scores[output, row] += total
