"""The global base model: a sum of decision trees and a linear term, on the link scale."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict

TREE_NODE = np.dtype(
    [
        ("feature", "<u4"),
        ("threshold", "<f4"),  # infinite in a leaf
        ("child", "<u4"),  # points above the threshold go to child + 1; a leaf is its own child
        ("value", "<u4"),  # a leaf's row of `values`
    ]
)
BLOCK_ROWS = 256  # a block of points stays in the cache while every tree visits it
_LANE_COUNT = 16  # points that descend a tree together, which hides the latency of each step
_NODE_VISITS_PER_CALL = 1 << 24


class BaseModel(NamedTuple):
    nodes: np.ndarray
    roots: np.ndarray
    values: np.ndarray  # (leaves, outputs)
    coefficients: np.ndarray  # (features, outputs), or no rows

    @property
    def is_empty(self) -> bool:
        return not len(self.roots) and not len(self.coefficients)

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        """Return an array of shape (points, outputs). `points` may have more columns than there are features."""
        scores, lanes = np.zeros((len(points), self.values.shape[1])), np.empty(_LANE_COUNT, np.uint32)
        step = max(BLOCK_ROWS, _NODE_VISITS_PER_CALL // max(len(self.roots), 1))  # returns to Python for Ctrl-C
        for start in range(0, len(points), step):
            _add_scores(*self, points[start : start + step], lanes, scores[start : start + step])
        return scores

    def name_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays by their names in a model file."""
        return {f"{prefix}_{name}": array for name, array in self._asdict().items()}

    def validate_indices(self, feature_count: int, prefix: str = "base") -> None:
        nodes, indices = self.nodes, np.arange(len(self.nodes))
        is_leaf = (nodes["child"] == indices) & (nodes["threshold"] == np.inf)
        is_split = (nodes["child"] > indices) & (nodes["child"] < len(nodes) - 1)
        is_valid = (is_leaf | is_split) & (nodes["feature"] < feature_count) & (nodes["value"] < len(self.values))
        if not is_valid.all():
            raise ValueError(f"{prefix}_nodes[{np.argmin(is_valid)}] has an index that is out of range")
        if (self.roots >= len(nodes)).any():
            raise ValueError(f"{prefix}_roots has the index {self.roots.max()}; expected less than {len(nodes)}")
        if len(self.coefficients) not in (0, feature_count):
            raise ValueError(f"{prefix}_coefficients has {len(self.coefficients)} rows; expected 0 or {feature_count}")


def make_empty_base_model(output_count: int) -> BaseModel:
    no_rows = np.empty((0, output_count), np.float32)
    return BaseModel(np.empty(0, TREE_NODE), np.empty(0, np.uint32), no_rows, no_rows)


def make_constant_base_model(scores: np.ndarray) -> BaseModel:
    leaf, values = np.array([(0, np.inf, 0, 0)], TREE_NODE), scores.astype(np.float32)[None]
    return make_empty_base_model(len(scores))._replace(nodes=leaf, roots=np.zeros(1, np.uint32), values=values)


def sum_base_models(models: list[BaseModel], weights: list[float], output_count: int) -> BaseModel:
    """Return one model whose scores are the weighted sum of these models' scores."""
    total = make_empty_base_model(output_count)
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
        )
    return total


@compile_strict
def add_tree_scores(
    nodes: np.ndarray, root: int, values: np.ndarray, points: np.ndarray, lanes: np.ndarray, scores: np.ndarray
) -> None:
    for start in range(0, len(points), len(lanes)):
        lane_count, block = min(len(lanes), len(points) - start), points[start:]
        for lane in range(lane_count):
            lanes[lane] = root
        has_moved = True
        while has_moved:
            has_moved = False
            for lane in range(lane_count):
                node = nodes[lanes[lane]]
                child = np.uint32(node.child + np.uint32(block[lane, node.feature] > node.threshold))
                has_moved |= child != lanes[lane]
                lanes[lane] = child
        for lane in range(lane_count):
            for output in range(values.shape[1]):
                scores[start + lane, output] += values[nodes[lanes[lane]].value, output]


@compile_strict
def _add_scores(
    nodes: np.ndarray,
    roots: np.ndarray,
    values: np.ndarray,
    coefficients: np.ndarray,
    points: np.ndarray,
    lanes: np.ndarray,
    scores: np.ndarray,
) -> None:
    for start in range(0, len(points), BLOCK_ROWS):
        for root in roots:
            add_tree_scores(nodes, root, values, points[start : start + BLOCK_ROWS], lanes, scores[start:])
    for row in range(len(points)):
        for feature in range(len(coefficients)):
            for output in range(coefficients.shape[1]):
                scores[row, output] += np.float64(points[row, feature]) * coefficients[feature, output]
