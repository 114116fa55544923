"""Explaining a model: which region owns a point, and which features matter."""

from typing import Any

import numpy as np

from streamsvm.model.boxes import compute_box_weights
from streamsvm.model.fitted_model import Model
from streamsvm.model.predictor import Predictor
from streamsvm.model.tree_traversal import route_rows


def build_region_table(model: Model) -> np.ndarray:
    """The regions' summaries, with kernels as text and everything in the target's own units."""
    summaries, factor = model.regions.summaries, 1.0 if model.target_names else model.target_scales.factors[0]
    fields = [(name, "U16" if name == "kernel" else summaries.dtype[name]) for name in summaries.dtype.names or ()]
    table = np.empty(len(summaries), [*fields, ("base_model_only", bool)])
    table[[name for name, _ in fields]] = summaries
    table["base_model_only"] = not model.combination.uses_regions and not model.base_model.is_empty
    table["slope"] *= model.combination.compute_slope()
    table["epsilon"] /= factor
    table["target_scale"] /= factor
    table["validation_loss"] /= factor**model.loss.error_degree
    return table


def describe_base_model(model: Model) -> str:
    tree_count, has_linear_term = len(model.base_model.roots), len(model.base_model.coefficients) > 0
    parts = [f"{tree_count:,} tree{'s' * (tree_count > 1)}"] * (tree_count > 0) + ["a linear term"] * has_linear_term
    return " and ".join(parts) or "none"


def compute_base_model_fraction(predictor: Predictor) -> float:
    """Return cov(score without the regions' SVMs, score) / var(score), over the background rows."""
    model, combination = predictor.model, predictor.model.combination
    if model.base_model.is_empty:
        return 0.0
    terms = predictor.compute_terms(model.background.get_rows())
    offsets = combination.offset_fraction * model.loss.link.convert_offsets(terms.base)
    base_scores = terms.scores - combination.compute_gate(terms.supports) * (
        terms.near - combination.compute_near_scores(offsets, terms.base)
    )
    scores, base_scores = (array - array.mean(axis=1, keepdims=True) for array in (terms.scores, base_scores))
    variance = np.square(scores).sum()
    return float((scores * base_scores).sum() / variance) if variance else 0.0


def find_owner_regions(predictor: Predictor, X: np.ndarray) -> np.ndarray:
    (nodes, directions, roots), boxes = predictor.model.regions.forest, predictor.model.regions.boxes
    points, leaves = predictor.model.encoder.encode_rows(X), np.empty((len(roots), len(X)), np.int64)
    for root, out in zip(roots.tolist(), leaves, strict=True):
        route_rows(nodes, directions, root, points, out)
    if len(boxes):
        deepest = compute_box_weights(boxes, points, smooth=True).argmax(axis=1)
        leaves = leaves.reshape(-1, len(boxes), len(points))[:, deepest, np.arange(len(points))]
    return leaves[0] if len(leaves) == 1 else leaves.T


def build_weight_matrix(predictor: Predictor, points: np.ndarray) -> Any:
    from scipy.sparse import csr_array  # workers import this package, and have no use for SciPy

    rows, regions, weights = predictor.blender.compute_coverage(points)
    return csr_array((weights, (rows, regions)), shape=(len(points), len(predictor.model.regions.summaries)))


def compute_importances(predictor: Predictor) -> np.ndarray:
    """Every summary value replaces the feature in equally many rows, and counts by its probability."""
    values, probabilities, _ = background = predictor.model.background
    rows = background.get_rows()
    rows = np.tile(rows, (-(-values.shape[1] // len(rows)), 1))
    changes = np.zeros(len(values))
    for feature in range(len(changes)):
        changed, indices = rows.copy(), np.resize(np.flatnonzero(probabilities[feature]), len(rows))
        # The rows' own values are no baseline: so few rows misstate the frequency of a rare value.
        changed[:, feature] = values[feature, np.searchsorted(probabilities[feature].cumsum(), 0.5)]
        baseline = predictor.compute_scores(changed)
        changed[:, feature] = values[feature, indices]
        weights = probabilities[feature, indices] / np.bincount(indices)[indices]
        differences = predictor.compute_scores(changed) - baseline
        changes[feature] = np.sqrt(weights @ np.square(differences - weights @ differences).sum(axis=1))
    return changes / (changes.sum() or 1.0)


def compute_input_importances(model: Model, importances: np.ndarray) -> np.ndarray:
    """Convert the result of `compute_importances` to a new array with a value for each input column."""
    if (projection := model.schema.projection) is None:
        return importances.copy()
    return projection.distribute_importances(importances, model.schema.input_schema.n_features)


def get_feature_name(model: Model, source: int) -> str:
    return model.schema.names[source] if model.schema.names else f"x{source}"
