"""Choosing a cell's split: along the feature that is widest in the metric or that best explains the responses."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_strict, compile_vectorized
from streamsvm._utils.rows import mix_hash, prefetch_row
from streamsvm._utils.sorting import select_value
from streamsvm.model.tree import OBLIQUE

MAX_SPLIT_RESPONSES = 8
_SAMPLE_ROWS = 512
_SCALE_ROWS = 63
_NOISE_GAIN = 6.0  # a χ² of one degree of freedom that noise seldom exceeds
_MIN_LEAF_FRACTION = 0.25  # of max_rows
_FILL_FRACTION = 0.9  # of max_rows, that large cells plan for each leaf: a sample locates a quantile only roughly


class SplitRule(NamedTuple):
    steepness: np.ndarray  # of each feature: the distance in the metric of a unit step
    gain_weight: float = 0.0
    is_voronoi: bool = False
    seed: int = 0  # other than 0, it randomises the features and the positions


class _Buffers(NamedTuple):
    values: np.ndarray
    means: np.ndarray  # these have an entry for each feature
    variances: np.ndarray
    counts: np.ndarray  # of the rows above the mean
    sides: np.ndarray
    sums: np.ndarray  # (responses, features): of the rows above the mean
    responses: np.ndarray  # (responses, rows)


def allocate_split_buffers(row_count: int, feature_count: int, response_count: int) -> _Buffers:
    means, variances, counts, sides = np.empty((4, feature_count), f32)
    sums, responses = (np.empty((response_count, length), f32) for length in (feature_count, _SAMPLE_ROWS))
    return _Buffers(np.empty(row_count, f32), means, variances, counts, sides, sums, responses)


@compile_strict
def _draw_uniform(seed: int, key: int, index: int) -> float:
    return np.float64(mix_hash(mix_hash(mix_hash(u64(seed), u64(key)), u64(index)), u64(1)) >> u64(11)) * 0.5**53


@compile_vectorized
def _bound_responses(responses: np.ndarray, sample: np.ndarray, buffers: _Buffers) -> float:
    """Fill the centred responses, bounded like ranks so that an outlier gains nothing. Return their sum of squares."""
    head, squares = buffers.values[: min(len(sample), _SCALE_ROWS)], 0.0
    for column in range(responses.shape[1]):
        out, total = buffers.responses[column][: len(sample)], f32(0.0)
        for i in range(len(sample)):
            out[i] = responses[u64(sample[i]), column]
        for i in range(len(head)):
            head[i] = out[i]
        middle = select_value(head, len(head) // 2)
        scale = select_value(head, 15 * len(head) // 16) - select_value(head, len(head) // 16) + f32(1e-30)
        for i in range(len(sample)):
            out[i] = (out[i] - middle) * (scale + f32(0.01)) / (abs(out[i] - middle) + scale)
            total += out[i]
        for i in range(len(sample)):
            out[i] -= total / len(sample)
            squares += np.float64(out[i]) ** 2
    return squares


@compile_vectorized
def _measure_features(rows: np.ndarray, sample: np.ndarray, response_count: int, buffers: _Buffers) -> None:
    """Fill the means, the variances, and the counts and response sums above the means."""
    means, variances, counts, sides, origin = (
        buffers.means,
        buffers.variances,
        buffers.counts,
        buffers.sides,
        rows[sample[0]],
    )
    for k in range(len(means)):
        means[k] = variances[k] = counts[k] = 0.0
        for column in range(response_count):
            buffers.sums[column, k] = 0.0
    for i in range(len(sample)):
        prefetch_row(rows, sample, i)
        row = rows[u64(sample[i])]
        for k in range(len(means)):
            means[k] += (row[k] - origin[k]) * f32(1 / len(sample))
    for i in range(len(sample)):
        row = rows[u64(sample[i])]
        for k in range(len(means)):
            deviation = row[k] - origin[k] - means[k]
            sides[k] = f32(1.0) if deviation > 0 else f32(0.0)
            variances[k], counts[k] = variances[k] + deviation * deviation, counts[k] + sides[k]
        for column in range(response_count):
            sums, response = buffers.sums[column], buffers.responses[column, i]
            for k in range(len(means)):
                sums[k] += sides[k] * response


@compile_strict
def _choose_feature(
    rows: np.ndarray,
    responses: np.ndarray,
    sample: np.ndarray,
    min_side_rows: float,
    rule: SplitRule,
    buffers: _Buffers,
) -> int:
    """Return -1 if the sampled rows are one point."""
    count, response_count = len(sample), responses.shape[1] * (len(sample) <= _SAMPLE_ROWS)
    squares = _bound_responses(responses, sample, buffers) if response_count else 0.0
    _measure_features(rows, sample, response_count, buffers)
    widest, best, best_priority = 1e-300, -1, -1.0
    for k in range(len(rule.steepness)):
        widest = max(widest, buffers.variances[k] * rule.steepness[k] ** 2)
    for k in range(len(rule.steepness)):
        above, gain = np.float64(buffers.counts[k]), 0.0
        if 0 < above < count:
            for column in range(response_count):
                gain += (
                    np.float64(buffers.sums[column, k]) ** 2 * count / (above * (count - above) * (squares + 1e-300))
                )
            priority = buffers.variances[k] * rule.steepness[k] ** 2 / widest
            priority += rule.gain_weight * max(gain - _NOISE_GAIN / count, 0.0)
            priority *= 1.0 if min(above, count - above) >= min_side_rows else 1e-9
            priority *= _draw_uniform(rule.seed, sample[0] + count, k) ** 2 if rule.seed else 1.0
            if priority > best_priority:
                best, best_priority = k, priority
    return best


@compile_strict
def _find_threshold(values: np.ndarray, rank: int) -> f32:
    """Return a threshold between two distinct values, as near to `rank` as possible. `values` are reordered."""
    pivot, low, high, below_count, tie_count = select_value(values, rank), f32(-np.inf), f32(np.inf), 0, 0
    for value in values:
        low, high = max(low, value if value < pivot else low), min(high, value if value > pivot else high)
        below_count, tie_count = below_count + (value < pivot), tie_count + (value == pivot)
    if below_count and (below_count + tie_count == len(values) or 2 * (rank - below_count) <= tie_count):
        high = pivot
    else:
        low = pivot
    middle = f32(0.5 * (np.float64(low) + high))
    return middle if middle < high else low


@compile_strict
def _fill_voronoi_direction(
    rows: np.ndarray, sample: np.ndarray, rule: SplitRule, feature: int, buffers: _Buffers, direction: np.ndarray
) -> None:
    """Run 2-means in the metric, from the two sides of a feature's mean. Fill the normal, and each row's projection."""
    means, origin, values = buffers.means, rows[sample[0]], buffers.values
    for k in range(len(direction)):
        direction[k] = k == feature
    for _ in range(4):
        for k in range(len(direction)):
            buffers.sides[k] = 0.0
        for i in range(len(sample)):
            margin = 0.0
            for k in range(len(direction)):
                margin += direction[k] * (rows[sample[i], k] - origin[k] - means[k])
            for k in range(len(direction) * (margin > 0)):
                buffers.sides[k] += rows[sample[i], k] - origin[k] - means[k]
        norm = 1e-300
        for k in range(len(direction)):
            norm += (buffers.sides[k] * rule.steepness[k]) ** 2
        for k in range(len(direction)):
            direction[k] = buffers.sides[k] * rule.steepness[k] ** 2 / np.sqrt(norm)
    for i in range(len(sample)):
        margin = 0.0
        for k in range(len(direction)):
            margin += np.float64(direction[k]) * rows[sample[i], k]
        values[i] = margin


@compile_strict
def find_split(
    rows: np.ndarray,
    responses: np.ndarray,
    order: np.ndarray,
    max_rows: int,
    rule: SplitRule,
    buffers: _Buffers,
    node: Any,
    directions: np.ndarray,
) -> None:
    """Set the node's split, unless the cell is one point. Its position gives both sides whole leaves of equal size."""
    sample, feature = order[:_SAMPLE_ROWS], -1
    for attempt in range(2):
        if feature < 0 and (attempt == 0 or len(order) > len(sample)):
            sample = order if attempt else sample
            min_side_rows = _MIN_LEAF_FRACTION * max_rows * len(sample) / len(order)
            feature = _choose_feature(rows, responses, sample, min_side_rows, rule, buffers)
    for row in order[: len(order) * (feature < 0)]:  # a mean of denormal differences is 0
        for k in range(len(rule.steepness)):
            feature = k if rows[row, k] != rows[order[0], k] else feature
    if feature < 0:
        return
    leaf_count = np.ceil(len(order) / max_rows / (1.0 if len(sample) == len(order) else _FILL_FRACTION))
    fraction = 0.3 + 0.4 * _draw_uniform(rule.seed, sample[0], -1) if rule.seed else leaf_count // 2 / leaf_count
    values, rank = buffers.values[: len(sample)], int(fraction * len(sample))
    if rule.is_voronoi:
        _fill_voronoi_direction(rows, sample, rule, feature, buffers, directions[0])
        threshold, has_below, has_above = _find_threshold(values, rank), False, False
        for value in values:  # by more than the rounding of a projection
            has_below |= value < threshold - 1e-6 * abs(threshold)
            has_above |= value > threshold + 1e-6 * abs(threshold)
        if has_below and has_above:
            node.feature, node.threshold, node.steepness = OBLIQUE, threshold, 1.0
            return
    for i in range(len(sample)):
        values[i] = rows[u64(sample[i]), feature]
    node.feature, node.threshold, node.steepness = feature, _find_threshold(values, rank), rule.steepness[feature]
