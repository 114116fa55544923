"""Explaining a model: which region owns a point, a region's rule, and which features matter."""

from typing import Any

import numpy as np

from streamsvm.model.boxes import compute_box_weights
from streamsvm.model.encoder import CATEGORY, MISSING, WARPED_NUMBER
from streamsvm.model.fitted_model import Model
from streamsvm.model.predictor import Predictor
from streamsvm.model.tree import OBLIQUE, find_root, get_cell
from streamsvm.model.tree_traversal import route_rows


def build_region_table(model: Model) -> np.ndarray:
    """The regions' summaries, with kernels as text and everything in the target's own units."""
    dtype = model.summaries.dtype
    fields = [(name, "U16" if name == "kernel" else dtype[name]) for name in dtype.names or ()]
    table = np.empty(len(model.summaries), [*fields, ("base_model_only", bool)])
    table[[name for name, _ in fields]] = model.summaries
    table["base_model_only"] = not uses_regions(model) and not model.base_model.is_empty
    table["slope"] *= model.combination.compute_slope()
    table["epsilon"] /= model.target_factor
    table["target_scale"] /= model.target_factor
    table["validation_loss"] /= model.target_factor**model.loss.error_degree
    return table


def uses_regions(model: Model) -> bool:
    """False where validation gave the regions no weight, so that the base model alone predicts."""
    return bool(model.combination.region_weight or model.combination.log_probability_weight)


def describe_base_model(model: Model) -> str:
    tree_count, has_linear_term = len(model.base_model.roots), len(model.base_model.coefficients) > 0
    parts = [f"{tree_count:,} tree{'s' * (tree_count > 1)}"] * (tree_count > 0) + ["a linear term"] * has_linear_term
    return " and ".join(parts) or "none"


def compute_base_model_share(predictor: Predictor) -> float:
    """Return cov(base model, score) / var(score) over the probes. With the regions' share, it sums to 1."""
    model = predictor.model
    if model.base_model.is_empty:
        return 0.0
    base_scores = model.base_model.compute_scores(model.probes)
    scores = model.combination.combine_scores(predictor.compute_region_scores(model.probes), base_scores)
    scores -= scores.mean(axis=0)
    variance = np.square(scores).sum()
    return float((scores * (base_scores - base_scores.mean(axis=0))).sum() / variance) if variance else 0.0


def find_owner_regions(model: Model, points: np.ndarray) -> np.ndarray:
    nodes, directions, roots = model.forest
    leaves = np.empty((len(roots), len(points)), np.int64)
    for root, out in zip(roots.tolist(), leaves, strict=True):
        route_rows(nodes, directions, root, points, out)
    if n_boxes := len(model.boxes):
        deepest = compute_box_weights(model.boxes, points, smooth=True).argmax(axis=1)
        leaves = leaves.reshape(-1, n_boxes, len(points))[:, deepest, np.arange(len(points))]
    return leaves[0] if len(leaves) == 1 else leaves.T


def build_weight_matrix(predictor: Predictor, points: np.ndarray) -> Any:
    from scipy.sparse import csr_array  # workers import this package, and have no use for SciPy

    rows, regions, weights = predictor.compute_coverage(points)
    return csr_array((weights, (rows, regions)), shape=(len(points), len(predictor.model.summaries)))


def compute_importances(predictor: Predictor) -> np.ndarray:
    model = predictor.model
    baseline, changes = predictor.compute_scores(model.probes), np.zeros(model.schema.n_features)
    for feature in range(len(changes)):
        shuffled, columns = model.probes.copy(), model.encoder.columns["source"] == feature
        shuffled[:, columns] = np.roll(shuffled[:, columns], 1, axis=0)  # the probes are in random order
        changes[feature] = np.abs(predictor.compute_scores(shuffled) - baseline).mean()
    return changes / (changes.sum() or 1.0)


def compute_input_importances(model: Model, importances: np.ndarray) -> np.ndarray:
    """Convert the result of `compute_importances` to a new array with a value for each input column."""
    if (projection := model.schema.projection) is None:
        return importances.copy()
    return projection.distribute_importances(importances, model.schema.input_schema.n_features)


def describe_region_rule(model: Model, region: int) -> str:
    forest = model.forest
    if not 0 <= region < len(model.summaries):
        raise IndexError(f"The model has regions 0 to {len(model.summaries) - 1}; got {region}")
    leaf = forest.leaves[region]
    cell = get_cell(forest, leaf)
    bounds = np.tile([-np.inf, np.inf], (len(model.encoder.columns), 1))
    if len(model.boxes):
        bounds = model.boxes[forest.roots.tolist().index(find_root(forest, leaf)) % len(model.boxes), :, :2].copy()
    oblique = []
    for step, (node, side) in enumerate(zip(cell.nodes, cell.sides, strict=True)):
        k, threshold = node["feature"], float(node["threshold"])
        if k == OBLIQUE:
            oblique.append(_describe_half_space(model, cell.directions[step], threshold, side))
        elif side > 0:
            bounds[k, 0] = max(bounds[k, 0], threshold)
        else:
            bounds[k, 1] = min(bounds[k, 1], threshold)
    sources = dict.fromkeys(model.encoder.columns["source"][np.isfinite(bounds).any(axis=1)].tolist())
    return " and ".join([*(_describe_condition(model, source, bounds) for source in sources), *oblique]) or "everywhere"


def get_feature_name(model: Model, source: int) -> str:
    return model.schema.names[source] if model.schema.names else f"x{source}"


def _describe_condition(model: Model, source: int, bounds: np.ndarray) -> str:
    """What the bounds on a feature's encoded columns say of the feature itself."""
    is_source = model.encoder.columns["source"] == source
    columns, bounds, name = model.encoder.columns[is_source], bounds[is_source], get_feature_name(model, source)
    if columns["kind"][0] == CATEGORY:
        levels = [*map(repr, model.schema.categories[source]), "missing"]
        coordinates = model.encoder.table[columns["start"][:, None] + np.arange(len(levels))].astype(np.float32)
        inside = ((bounds[:, :1] < coordinates) & (coordinates <= bounds[:, 1:])).all(axis=0)
        negated = 2 * inside.sum() > len(levels)
        listed_levels = [level for level, is_inside in zip(levels, inside, strict=True) if is_inside != negated]
        return f"{name} {'not in' if negated else 'in'} {{{', '.join(listed_levels)}}}"
    has_missing_indicator = columns["kind"][-1] == MISSING
    if has_missing_indicator and bounds[1, 0] >= 0:
        return f"{name} is missing"
    if not np.isfinite(bounds[0]).any():
        return f"{name} is not missing"
    low, high = model.encoder.decode_values(int(np.argmax(is_source)), bounds[0])
    digits = 7 + max(0, int(np.log10(1 + abs(columns["centre"][0] * columns["factor"][0]))))
    if high == np.inf:
        text = f"{name} > {low:.{digits}g}"
    else:
        text = f"{low:.{digits}g} < " * bool(low > -np.inf) + f"{name} <= {high:.{digits}g}"
    includes_missing = has_missing_indicator and bounds[1, 1] >= 1 and bounds[0, 0] < 0 <= bounds[0, 1]
    return f"({text} or missing)" if includes_missing else text


def _describe_half_space(model: Model, direction: np.ndarray, threshold: float, side: float) -> str:
    columns = model.encoder.columns
    terms = []
    for k, (weight, column) in enumerate(zip(direction.tolist(), columns, strict=True)):
        name = get_feature_name(model, column["source"]) + ("", " is missing", f"[{k}]", "")[column["kind"]]
        if weight and column["kind"] == WARPED_NUMBER:
            terms.append(f"{weight:+.6g}·warp({name})")
        elif weight and column["warped"]:
            inner, times = f"{column['factor']:.6g}·({name} {-column['centre']:+.9g})", column["warped"]
            terms.append(f"{weight:+.6g}·{'asinh(' * times}{inner}{')' * times}")
            threshold += weight * column["origin"]
        elif weight:
            terms.append(f"{weight * column['factor']:+.6g}·{name}")
            threshold += weight * column["factor"] * column["centre"]
    return f"{' '.join(terms)} {'>' if side > 0 else '<='} {threshold:.6g}"
