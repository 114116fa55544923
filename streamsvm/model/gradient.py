"""The derivative of a regressor's prediction by its features. Trees are piecewise constant, and so contribute 0."""

import math

import numpy as np

from streamsvm._utils.compiled import compile_strict, compile_vectorized
from streamsvm._utils.simd import VECTOR_LANES, store_vector
from streamsvm.model.base_model import BaseModel
from streamsvm.model.encoder import CYCLE, NUMBER, SPHERE, WARPED_NUMBER, Encoder
from streamsvm.model.kernels import LAPLACIAN, LINEAR, MATERN32, POLY, RBF, Kernel, compute_kernel_values
from streamsvm.model.packing import decode_tables, read_integer, read_layout
from streamsvm.model.predictor import Predictor
from streamsvm.model.region_evaluation import KernelConstants, make_kernel, multiply_vectors, project_point
from streamsvm.model.regions import RegionBlender, RegionScores
from streamsvm.model.tree import OBLIQUE, Forest
from streamsvm.model.tree_traversal import KEY_FIELD_MASK, compute_margin

_BLOCK_VALUES = 1 << 20


def compute_gradients(predictor: Predictor, X: np.ndarray) -> np.ndarray:
    """Return an array of shape (rows, outputs, features), in the units of the target and the features."""
    model = predictor.model
    if model.schema.projection is not None or model.format2_points is not None:
        raise ValueError("predict_gradient requires a model of dense features that streamsvm 0.3 or later fitted")
    step = max(1, _BLOCK_VALUES // ((model.n_outputs + 1) * (len(model.base_encoder.columns) + X.shape[1])))
    return np.concatenate(
        [_differentiate_block(predictor, X[start : start + step]) for start in range(0, len(X), step)]
    )


def _differentiate_block(predictor: Predictor, X: np.ndarray) -> np.ndarray:
    model, combination = predictor.model, predictor.model.combination
    region_scores, by_points = _differentiate_regions(predictor.blender, predictor.encode_rows(X), model.n_outputs)
    terms = predictor.compute_terms(X, region_scores)
    gate = combination.compute_gate(terms.supports)[:, None, None]
    by_supports = (combination.compute_gate_slopes(terms.supports) * (terms.near - terms.far)).T[:, :, None]
    by_points = gate * combination.region_weight * by_points[:, :-1] + by_supports * by_points[:, -1:]
    gradients = _apply_chain_rule(model.encoder, X, by_points)
    base_weight = combination.base_weight + combination.region_weight * combination.offset_fraction
    for weights, base_model in (gate * base_weight, model.base_model), (1 - gate, model.get_far_model()):
        if len(base_model.coefficients) and weights.any():
            by_points = weights * _differentiate_linear_term(base_model, model.base_encoder.encode_rows(X, np.float64))
            gradients += _apply_chain_rule(model.base_encoder, X, by_points)
    means, scales = model.loss.link.compute_means(terms.scores).T, model.target_scales
    factors = (
        (means if model.loss.link.is_multiplicative else 1.0)
        * (scales.decode_values(means) > scales.minima)
        / scales.factors
    )
    gradients *= factors[:, :, None]
    if model.target_names or model.n_outputs == 1:
        return gradients
    order = np.argsort(means, axis=1)[:, np.argsort(np.argsort(model.levels))]  # as in `sort_quantiles`
    return np.take_along_axis(gradients, order[:, :, None], axis=1)


def _differentiate_linear_term(model: BaseModel, points: np.ndarray) -> np.ndarray:
    return ((model.bounds[:, 0] < points) & (points < model.bounds[:, 1]))[:, None] * model.coefficients.T


def _apply_chain_rule(encoder: Encoder, X: np.ndarray, by_points: np.ndarray) -> np.ndarray:
    """A category and a missing value have a derivative of 0."""
    out, by_columns = np.zeros((X.shape[1], *by_points.shape[1::-1])), by_points.T
    for index, (source, kind, centre, factor, _, origin, start, _) in enumerate(encoder.columns.tolist()):
        values, slopes = X[:, source].astype(np.float64), {}
        if kind in (NUMBER, WARPED_NUMBER):
            slopes[source] = np.where(values == values, factor, 0.0)
        if kind == WARPED_NUMBER:
            knots, heights = encoder.get_warp(index)
            slopes[source] *= np.pad(np.diff(heights) / np.diff(knots), 1)[
                knots.searchsorted((values - centre) * factor, "right")
            ]
        elif kind in (CYCLE, SPHERE):
            rate = math.tau / factor
            angles, latitudes = (
                rate * (values % factor) - math.tau * origin,
                rate * X[:, start] if kind == SPHERE else 0.0,
            )
            slopes = {start: -rate * np.cos(angles) * np.sin(latitudes)} if kind == SPHERE else {}
            slopes[source] = -rate * np.sin(angles) * np.cos(latitudes)
        for feature, feature_slopes in slopes.items():
            out[feature] += by_columns[index] * (
                np.nan_to_num(feature_slopes) if kind in (CYCLE, SPHERE) else feature_slopes
            )
    return out.T


def _differentiate_regions(
    blender: RegionBlender, points: np.ndarray, output_count: int
) -> tuple[RegionScores, np.ndarray]:
    """The gradients have the shape (points, outputs and then the support, features)."""
    regions, coordinates = blender.regions, blender.regions.compute_coordinates(points)
    totals, by_points = (
        np.zeros((len(points), output_count + 1)),
        np.zeros((len(points), output_count + 1, points.shape[1])),
    )
    by_coordinates, leaves = np.zeros((*totals.shape, coordinates.shape[1])), regions.forest.leaves
    for start, keys, weights in blender.iter_coverage_batches(points):
        rows, weights, values = (
            start + (keys >> 20 & KEY_FIELD_MASK),
            weights[keys & KEY_FIELD_MASK],
            np.empty((len(keys), output_count + 1)),
        )
        scratch = np.empty(2 * blender.prepare_regions(keys))
        arguments = regions.buffer.words, regions.starts, regions.kernel_constants, keys >> 40, rows, weights
        _add_kernel_gradients(*arguments, coordinates, scratch, values, by_coordinates)
        roots = regions.forest.roots.searchsorted(leaves[keys >> 40], "right") - 1
        groups = (rows - start) * len(regions.forest.roots) + roots
        root_means = (
            np.array([np.bincount(groups, weights * column)[groups] for column in values.T])
            / np.bincount(groups, weights)[groups]
        )
        totals += np.array([np.bincount(rows, weights * column, len(points)) for column in values.T]).T
        if regions.smooth:
            changes = weights[:, None, None] * np.stack([values - root_means.T, values - totals[rows]], axis=1)
            _add_weight_gradients(
                regions.forest, regions.boxes, leaves[keys >> 40], roots, rows, points, changes, by_points
            )
    by_points += by_coordinates @ regions.metric.T.astype(np.float64) if len(regions.metric) else by_coordinates
    return RegionScores(totals[:, :-1].T, totals[:, -1]), by_points


@compile_vectorized
def _fill_kernel_slopes(
    kernel: Kernel, table: np.ndarray, point: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """A kernel value's derivative by a coordinate is its slope times the direction in `_sum_directions`."""
    code, count = kernel.code, len(out)
    for j in range(count):
        out[j] = 0.0
    for k in range(len(point)):
        row, coordinate = table[k * count :], point[k]
        for j in range(count):
            out[j] += row[j] * coordinate if code == POLY else (row[j] - coordinate) ** 2
    if code == LINEAR or code == POLY:
        for j in range(count):
            out[j] = kernel.degree * (out[j] + kernel.constant) ** (kernel.degree - 1) if code == POLY else 1.0
    elif code == RBF or code == LAPLACIAN:
        for j in range(count):
            out[j] = values[j] * (2.0 if code == RBF else 1.0)
    elif code == MATERN32:
        for j in range(count):
            out[j] = 3 * values[j] / (1 + np.sqrt(3 * out[j]))
    else:
        for j in range(count):
            out[j] = values[j] / np.sqrt(out[j] + kernel.constant**2 + 1e-200)


@compile_vectorized
def _sum_directions(code: int, factors: np.ndarray, slopes: np.ndarray, row: np.ndarray, coordinate: float) -> float:
    total = 0.0
    if code == LAPLACIAN:
        for j in range(len(factors)):
            total += factors[j] * slopes[j] * np.sign(row[j] - coordinate)
        return total
    origin = 0.0 if code == LINEAR or code == POLY else coordinate
    for j in range(len(factors)):
        total += factors[j] * slopes[j] * (row[j] - origin)
    return total


@compile_strict
def _add_kernel_gradients(
    all_words: np.ndarray,
    starts: np.ndarray,
    constants: KernelConstants,
    regions: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    coordinates: np.ndarray,
    scratch: np.ndarray,
    out_values: np.ndarray,
    out: np.ndarray,
) -> None:
    """For each pair of a region and a row, fill its scores and support, and add their weighted gradients."""
    for entry in range(len(regions)):
        words = all_words[starts[regions[entry]] : starts[regions[entry] + 1]]
        layout, kernel = read_layout(words), make_kernel(read_integer(words, 0), constants)
        count, dimension_count, output_count = layout.padded_count, layout.dimension_count, layout.output_count
        if entry == 0 or regions[entry] != regions[entry - 1]:
            decode_tables(words, layout, scratch)
        free = scratch[(dimension_count + output_count) * count :]
        values, slopes, point, nearest = free[:count], free[count : 2 * count], free[2 * count :], 0
        project_point(words, layout, coordinates[rows[entry]], point)
        for start in range(0, count, VECTOR_LANES):
            store_vector(values, start, compute_kernel_values(kernel, scratch, count, start, point[:dimension_count]))
        _fill_kernel_slopes(kernel, scratch, point[:dimension_count], values, slopes)
        largest = values[0] if count else 1.0
        for j in range(count):
            if values[j] > largest:
                nearest, largest = j, values[j]
        out_values[entry, output_count] = largest
        for output in range(output_count):
            coefficients = scratch[(dimension_count + output) * count :][:count]
            out_values[entry, output] = multiply_vectors(values, coefficients) + words[layout.intercepts + output]
            for k in range(dimension_count):
                total = _sum_directions(kernel.code, coefficients, slopes, scratch[k * count :], point[k])
                out[rows[entry], output, k] += weights[entry] * words[layout.scales + k] * total
        for k in range(dimension_count * (count > 0)):
            total = _sum_directions(
                kernel.code, weights[entry : entry + 1], slopes[nearest:], scratch[k * count + nearest :], point[k]
            )
            out[rows[entry], output_count, k] += words[layout.scales + k] * total


@compile_strict
def _add_weight_gradients(
    forest: Forest,
    boxes: np.ndarray,
    leaves: np.ndarray,
    roots: np.ndarray,
    rows: np.ndarray,
    points: np.ndarray,
    changes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `changes[:, 0]` times the gradient of each region's log weight, and `[:, 1]` times that of its box's."""
    nodes, directions = forest.nodes, forest.directions
    for entry in range(len(rows)):
        x, gradients, node, leaf = points[rows[entry]], out[rows[entry]], forest.roots[roots[entry]], leaves[entry]
        distance, active, slope = 0.0, -1, 0.0
        while node != leaf:
            is_above = nodes[node].link <= leaf
            steepness = nodes[node].steepness * (-1.0 if is_above else 1.0)
            if steepness * compute_margin(nodes, directions, node, x) > distance:
                distance, active, slope = steepness * compute_margin(nodes, directions, node, x), node, steepness
            node = nodes[node].link if is_above else node + 1
        for k in range(len(x) * (active >= 0)):
            direction = directions[active, k] if nodes[active].feature == OBLIQUE else nodes[active].feature == k
            for output in range(len(gradients) * (direction != 0)):
                gradients[output, k] -= (
                    changes[entry, 0, output] * 2 * slope * direction / (nodes[leaf].reach - distance)
                )
        if len(boxes):
            box, depth, offset = boxes[roots[entry] % len(boxes)], np.inf, 0.0
            for k in range(len(x)):
                for side in range(2):
                    if (x[k] - box[k, side]) * (1 - 2 * side) * box[k, 2] < depth:
                        depth, active, offset = (
                            (x[k] - box[k, side]) * (1 - 2 * side) * box[k, 2],
                            k,
                            x[k] - box[k, side],
                        )
            for output in range(len(gradients) * (0 < depth < np.inf)):
                gradients[output, active] += changes[entry, 1, output] / offset
