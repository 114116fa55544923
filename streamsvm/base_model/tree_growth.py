"""Growing one gradient-boosted tree, best leaf first, from histograms of binned features.

A row of `derivatives` holds a hessian, then negative gradients. A histogram holds their sums up to each bin.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from streamsvm._utils.compiled import (
    allocate_aligned_zeros,
    compile_inlined,
    compile_strict,
    compile_vectorized,
    float_to_bits,
)
from streamsvm._utils.rows import prefetch_row
from streamsvm._utils.simd import convert_to_tuple, load_values, store_vector
from streamsvm.model.binning import SPLIT

LEAF_STATE = np.dtype(
    [
        *((name, "f8") for name in ("gain", "low", "high", "middle")),
        *((name, "i8") for name in ("feature", "bin", "start", "stop", "node", "slot")),
    ]
)
"""A leaf's best split, the bounds that constraints put on its Newton step, its rows, its node and its histogram."""


class TreeInput(NamedTuple):
    bins: np.ndarray  # (rows, features)
    bins_by_feature: np.ndarray  # the transpose
    derivatives: np.ndarray  # (rows, channels)
    channels: tuple[int, ...]  # one entry for each: a tuple's length is a constant in compiled code
    row_indices: np.ndarray
    features: np.ndarray  # that this tree may split on
    bin_offsets: np.ndarray  # where each of those features starts in a histogram, and where the last one ends
    signs: np.ndarray  # of each of all features: the direction of its monotonic constraint, or 0
    is_candidate: np.ndarray  # (nodes, features): whether a node may split on a feature
    l2_penalty: float
    min_hessian: float
    min_gain: float


class TreeBuffers(NamedTuple):
    histograms: np.ndarray  # (leaves, bins * channels)
    gains: np.ndarray  # of each bin, as the bits of a float32
    leaves: np.ndarray
    splits: np.ndarray
    row_indices: np.ndarray  # scratch
    split_gains: np.ndarray  # of each leaf's split


def allocate_tree_buffers(leaf_count: int, bin_count: int, channel_count: int, row_count: int) -> TreeBuffers:
    return TreeBuffers(
        allocate_aligned_zeros(leaf_count, bin_count * channel_count),
        np.empty(bin_count, np.int32),
        np.zeros(leaf_count, LEAF_STATE),
        np.zeros(leaf_count, SPLIT),
        np.empty(row_count, np.uint32),
        np.zeros(leaf_count),
    )


@compile_inlined
def _add_to_bin(tree: TreeInput, histogram: np.ndarray, index: u64, values: Any) -> None:
    index *= u64(len(tree.channels))
    store_vector(histogram, index, load_values(histogram, index, tree.channels) + values)


@compile_inlined
def _read_row(tree: TreeInput, position: int) -> tuple[np.ndarray, Any]:
    prefetch_row(tree.bins, tree.row_indices, position)
    prefetch_row(tree.derivatives, tree.row_indices, position)
    row = tree.row_indices[u64(position)]
    return tree.bins[row], load_values(tree.derivatives[row], 0, tree.channels)


@compile_strict
def _fill_histogram(tree: TreeInput, start: int, stop: int, histogram: np.ndarray) -> None:
    features, offsets, width = tree.features, tree.bin_offsets, u64(len(tree.channels))
    for index in range(offsets[-1] * width):
        histogram[index] = 0.0
    for position in range(start, stop - 2, 3):  # three rows share the reads of each feature's index and offset
        first, first_values = _read_row(tree, position)
        second, second_values = _read_row(tree, position + 1)
        third, third_values = _read_row(tree, position + 2)
        for k in range(len(features)):
            feature, offset = features[k], offsets[k]
            _add_to_bin(tree, histogram, offset + first[feature], first_values)
            _add_to_bin(tree, histogram, offset + second[feature], second_values)
            _add_to_bin(tree, histogram, offset + third[feature], third_values)
    for position in range(stop - (stop - start) % 3, stop):
        bins, values = _read_row(tree, position)
        for k in range(len(features)):
            _add_to_bin(tree, histogram, offsets[k] + bins[features[k]], values)
    for k in range(len(features)):
        total = load_values(histogram, offsets[k] * width, tree.channels)
        for index in range(offsets[k] + u64(1), offsets[k + 1]):
            total = total + load_values(histogram, index * width, tree.channels)
            store_vector(histogram, index * width, total)


@compile_vectorized
def _compute_gains(tree: TreeInput, histogram: np.ndarray, gains: np.ndarray) -> None:
    """The gain of a split after each bin is the rise in the sum of gradient²/hessian."""
    width, penalty, minimum = len(tree.channels), f32(tree.l2_penalty), f32(tree.min_hessian)
    totals = convert_to_tuple(load_values(histogram, (np.int64(tree.bin_offsets[1]) - 1) * width, tree.channels))
    unsplit_score = f32(0.0)
    for channel in range(1, width):
        unsplit_score += totals[channel] ** 2 / (abs(totals[0]) + penalty)
    for index in range(tree.bin_offsets[-1]):
        hessian, left, right = histogram[index * u64(width)], f32(0.0), f32(0.0)
        for channel in range(1, width):
            gradient = histogram[index * u64(width) + u64(channel)]
            left, right = left + gradient**2, right + (totals[channel] - gradient) ** 2
        gain = left / (abs(hessian) + penalty) + right / (abs(totals[0] - hessian) + penalty) - unsplit_score
        gains[index] = float_to_bits(gain if min(hessian, totals[0] - hessian) >= minimum else f32(0.0))


@compile_inlined
def _compute_steps(tree: TreeInput, histogram: np.ndarray, index: int, leaf: Any) -> tuple[float, float]:
    """Return the bounded Newton steps below and above a split, for one output."""
    last = 2 * (np.int64(tree.bin_offsets[1]) - 1)
    hessian, gradient = histogram[2 * index], histogram[2 * index + 1]
    below = gradient / (abs(hessian) + tree.l2_penalty)
    above = (histogram[last + 1] - gradient) / (abs(histogram[last] - hessian) + tree.l2_penalty)
    return min(max(below, leaf.low), leaf.high), min(max(above, leaf.low), leaf.high)


@compile_strict
def _find_split(tree: TreeInput, buffers: TreeBuffers, leaf: Any) -> None:
    gains, offsets = buffers.gains, tree.bin_offsets
    _compute_gains(tree, buffers.histograms[leaf.slot], gains)
    leaf.gain, best = 0.0, 0
    for k in range(len(tree.features)):
        if tree.is_candidate[leaf.node, k]:
            sign, bits = tree.signs[tree.features[k]], np.int32(0)
            for position in range(np.int64(offsets[k]), np.int64(offsets[k + 1]) * abs(sign)):
                below, above = _compute_steps(tree, buffers.histograms[leaf.slot], position, leaf)
                gains[position] *= sign * (above - below) > 0
            # No row is above the last bin, though the rounding errors of large sums can suggest a gain there.
            for index in range(offsets[k], offsets[k + 1] - u64(1)):
                bits = max(bits, gains[index])
            if np.int32(bits).view(f32) > leaf.gain:
                leaf.gain, best = np.int32(bits).view(f32), k
    leaf.feature, leaf.bin = tree.features[best], 0
    while leaf.gain > 0 and gains[offsets[best] + u64(leaf.bin)] != float_to_bits(f32(leaf.gain)):
        leaf.bin += 1
    if tree.signs[leaf.feature]:
        below, above = _compute_steps(tree, buffers.histograms[leaf.slot], np.int64(offsets[best]) + leaf.bin, leaf)
        leaf.middle = 0.5 * (below + above)


@compile_strict
def _partition_indices(tree: TreeInput, leaf: Any, scratch: np.ndarray) -> int:
    """Move the leaf's rows that are at or below its split to the front, and return where the others start."""
    indices, bins, last_bin = tree.row_indices, tree.bins_by_feature[leaf.feature], leaf.bin
    middle, above_count = leaf.start, 0
    for position in range(leaf.start, leaf.stop):
        row = indices[u64(position)]
        is_above = 1 if bins[row] > last_bin else 0
        indices[u64(middle)] = scratch[u64(above_count)] = row
        middle, above_count = middle + 1 - is_above, above_count + is_above
    for position in range(above_count):
        indices[u64(middle + position)] = scratch[position]
    return middle


@compile_strict
def grow_boosted_tree(tree: TreeInput, buffers: TreeBuffers, nodes: np.ndarray) -> int:
    """Fill `nodes`, with bins as thresholds and leaf indices as values, and `buffers.splits`. Return the leaf count."""
    leaves, histograms, count = buffers.leaves, buffers.histograms, 1
    leaves[0].start, leaves[0].stop, leaves[0].node, leaves[0].slot = 0, len(tree.row_indices), 0, 0
    leaves[0].low, leaves[0].high = -np.inf, np.inf
    _fill_histogram(tree, np.int64(0), len(tree.row_indices), histograms[0])
    _find_split(tree, buffers, leaves[0])
    while count < len(leaves):
        best = 0
        for index in range(count):
            if leaves[index].gain > leaves[best].gain:
                best = index
        left, right = leaves[best], leaves[count]
        if left.gain <= tree.min_gain:
            break
        node, split = nodes[left.node], buffers.splits[count]
        node.feature, node.threshold, node.child = left.feature, left.bin, 2 * count - 1
        split.leaf, split.feature, split.bin = best, left.feature, left.bin
        right.low, right.high, buffers.split_gains[count] = left.low, left.high, left.gain
        if tree.signs[left.feature] > 0:
            left.high = right.low = left.middle
        elif tree.signs[left.feature] < 0:
            left.low = right.high = left.middle
        middle = _partition_indices(tree, left, buffers.row_indices)
        right.start, right.stop, right.node = middle, left.stop, 2 * count
        left.stop, left.node = middle, 2 * count - 1
        # The larger child's histogram is the parent's less the smaller child's.
        smaller, larger = (left, right) if middle - left.start < right.stop - middle else (right, left)
        larger.slot, smaller.slot = left.slot, count
        parent, sibling, count = histograms[larger.slot], histograms[count], count + 1
        _fill_histogram(tree, smaller.start, smaller.stop, sibling)
        for position in range(np.int64(tree.bin_offsets[-1]) * len(tree.channels)):
            parent[position] -= sibling[position]
        _find_split(tree, buffers, left)
        _find_split(tree, buffers, right)
    for index in range(count):
        node = nodes[leaves[index].node]
        node.threshold, node.child, node.value = np.inf, leaves[index].node, index
    return count
