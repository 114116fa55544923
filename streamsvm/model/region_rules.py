"""A region's rule, in the user's features."""

import numpy as np

from streamsvm.model.encoder import CYCLE, MISSING, NUMBER, SPHERE, WARPED_NUMBER
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import get_feature_name
from streamsvm.model.tree import OBLIQUE, find_root, get_cell


def describe_region_rule(model: Model, region: int) -> str:
    forest, boxes, region_count = model.regions.forest, model.regions.boxes, len(model.regions.summaries)
    if not 0 <= region < region_count:
        raise IndexError(f"The model has regions 0 to {region_count - 1}; got {region}")
    leaf = forest.leaves[region]
    cell = get_cell(forest, leaf)
    bounds = np.tile([-np.inf, np.inf], (len(model.encoder.columns), 1))
    if len(boxes):
        bounds = boxes[forest.roots.tolist().index(find_root(forest, leaf)) % len(boxes), :, :2].copy()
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


def _describe_condition(model: Model, source: int, bounds: np.ndarray) -> str:
    """What the bounds on a feature's encoded columns say of the feature itself."""
    (indices,), name = np.nonzero(model.encoder.columns["source"] == source), get_feature_name(model, source)
    if source in model.schema.categories:
        return _describe_levels(model, source, indices, bounds)
    indices = indices[np.isfinite(bounds[indices]).any(axis=1)]
    kinds, columns = model.encoder.columns["kind"][indices], model.encoder.columns
    min_flag, max_flag = bounds[indices[kinds == MISSING][0]] if MISSING in kinds else (-np.inf, np.inf)
    if min_flag >= 0:
        return f"{name} is missing"
    conditions = []
    for index in indices[kinds != MISSING].tolist():
        if columns["kind"][index] in (CYCLE, SPHERE):
            conditions.append(_describe_range(_name_coordinate(model, index), bounds[index], 4))
            continue
        digits = 7 + max(0, int(np.log10(1 + abs(columns["centre"][index] * columns["factor"][index]))))
        text = _describe_range(name, model.encoder.decode_values(index, bounds[index]), digits)
        has_missing = (
            source in (model.schema.missing_fractions or ()) or MISSING in columns["kind"][columns["source"] == source]
        )
        missing_value = np.float32(model.encoder.encode_values(index, np.array([np.nan]))[0])
        includes_missing = has_missing and max_flag >= 1 and bounds[index, 0] < missing_value <= bounds[index, 1]
        conditions.append(f"({text} or missing)" if includes_missing else text)
    return " and ".join(conditions) or f"{name} is not missing"


def _describe_range(name: str, bounds: np.ndarray, digits: int) -> str:
    low, high = bounds
    if high == np.inf:
        return f"{name} > {low:.{digits}g}"
    return f"{low:.{digits}g} < " * bool(low > -np.inf) + f"{name} <= {high:.{digits}g}"


def _describe_levels(model: Model, source: int, indices: np.ndarray, bounds: np.ndarray) -> str:
    levels = [*map(repr, model.schema.categories[source]), "missing"]
    codes, is_inside = np.append(np.arange(len(levels) - 1), np.nan), np.ones(len(levels), bool)
    for index in indices.tolist():
        coordinates = model.encoder.encode_values(index, codes).astype(np.float32)
        is_inside &= (bounds[index, 0] < coordinates) & (coordinates <= bounds[index, 1])
    is_negated = 2 * is_inside.sum() > len(levels)
    listed_levels = [level for level, is_listed in zip(levels, is_inside != is_negated, strict=True) if is_listed]
    return f"{get_feature_name(model, source)} {'not in' if is_negated else 'in'} {{{', '.join(listed_levels)}}}"


def _name_coordinate(model: Model, index: int) -> str:
    column = model.encoder.columns[index]
    name, kind = get_feature_name(model, column["source"]), column["kind"]
    if kind in (CYCLE, SPHERE):
        cycle = f"{'sin' if column['origin'] else 'cos'}(2π·{name}/{column['factor']:.9g})"
        return cycle + f"·cos(2π·{get_feature_name(model, column['start'])}/360)" if kind == SPHERE else cycle
    return {NUMBER: name, WARPED_NUMBER: f"warp({name})", MISSING: f"{name} is missing"}.get(kind, f"{name}[{index}]")


def _describe_half_space(model: Model, direction: np.ndarray, threshold: float, side: float) -> str:
    columns = model.encoder.columns
    terms = []
    for k, (weight, column) in enumerate(zip(direction.tolist(), columns, strict=True)):
        name = _name_coordinate(model, k)
        if weight and column["kind"] != NUMBER:
            terms.append(f"{weight:+.6g}·{name}")
        elif weight and column["warped"]:
            inner, times = f"{column['factor']:.6g}·({name} {-column['centre']:+.9g})", column["warped"]
            terms.append(f"{weight:+.6g}·{'asinh(' * times}{inner}{')' * times}")
            threshold += weight * column["origin"]
        elif weight:
            terms.append(f"{weight * column['factor']:+.6g}·{name}")
            threshold += weight * column["factor"] * column["centre"]
    return f"{' '.join(terms)} {'>' if side > 0 else '<='} {threshold:.6g}"
