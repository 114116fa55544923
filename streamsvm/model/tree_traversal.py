"""Forest traversal: to a point's leaf, to the regions that cover it, and to the leaves near it.

A point's distance to a cell is its largest margin on the wrong side of any of the cell's splits, times that
split's steepness. Training and prediction measure it with the same code.
"""

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.tree import LEAF, OBLIQUE

_MAX_BOX_DEPTH = 1e9
KEY_FIELD_MASK = (1 << 20) - 1  # see `find_covering_regions` for the key layout
_ROUTING_BLOCK_ROWS = 32
_BOUNDARY_EPSILON = 1e-20  # a point on a split belongs to one side only


@compile_strict
def compute_margin(nodes: np.ndarray, directions: np.ndarray, node: int, x: np.ndarray) -> float:
    """How far x lies above a node's threshold."""
    if nodes[node].feature != OBLIQUE:
        return np.float64(x[nodes[node].feature]) - nodes[node].threshold
    total = 0.0
    for k in range(directions.shape[1]):
        total += np.float64(directions[node, k]) * x[k]
    return total - nodes[node].threshold


@compile_strict
def _route_by_axis_splits(nodes: np.ndarray, root: int, rows: np.ndarray, leaves: np.ndarray) -> None:
    """The rows of a block descend together, with no branch on their side, so that their loads overlap."""
    for start in range(0, len(rows), _ROUTING_BLOCK_ROWS):
        block, positions = rows[start : start + _ROUTING_BLOCK_ROWS], leaves[start:]
        for i in range(len(block)):
            positions[i] = root
        moved_count = 1
        while moved_count:
            moved_count = 0
            for i in range(len(block)):
                node = nodes[np.uint64(positions[i])]
                is_inner = int(node.feature != LEAF)
                is_above = np.int64(block[i, np.uint64(max(node.feature, 0))] > node.threshold)
                positions[i] += is_inner * (1 + is_above * (node.link - positions[i] - 1))
                moved_count += is_inner
        for i in range(len(block)):
            positions[i] = nodes[positions[i]].link


@compile_strict
def route_rows(nodes: np.ndarray, directions: np.ndarray, root: int, rows: np.ndarray, leaves: np.ndarray) -> None:
    """Compute the index of the leaf that owns each row."""
    if not len(directions):
        _route_by_axis_splits(nodes, root, rows, leaves)
        return
    for i in range(len(rows)):
        node = root
        while nodes[node].feature != LEAF:
            node = nodes[node].link if compute_margin(nodes, directions, node, rows[i]) > 0 else node + 1
        leaves[i] = nodes[node].link


@compile_strict
def _is_redundant(nodes: np.ndarray, path: np.ndarray, sides: np.ndarray, step: int) -> bool:
    """Whether a later split of the cell is parallel to this one, and so tighter."""
    for later in range(step + 1, len(path)):
        if nodes[path[later]].feature == nodes[path[step]].feature != OBLIQUE and sides[later] == sides[step]:
            return True
    return False


@compile_strict
def compute_cell_distances(
    nodes: np.ndarray, directions: np.ndarray, path: np.ndarray, sides: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """`path` and `sides` are the results of `trace_path`."""
    for i in range(len(rows)):
        out[i] = 0.0
    for step in range(len(path)):
        if _is_redundant(nodes, path, sides, step):
            continue
        node, side = path[step], sides[step]
        feature, threshold, steepness = np.uint64(nodes[node].feature), nodes[node].threshold, nodes[node].steepness
        if nodes[node].feature == OBLIQUE:
            for i in range(len(rows)):
                margin = compute_margin(nodes, directions, node, rows[i])
                out[i] = max(out[i], (_BOUNDARY_EPSILON - side * margin) * steepness)
        else:  # the same margin, with the node read once
            for i in range(len(rows)):
                out[i] = max(
                    out[i], (_BOUNDARY_EPSILON - side * (np.float64(rows[i, feature]) - threshold)) * steepness
                )


@compile_strict
def find_nearby_leaves(
    nodes: np.ndarray, directions: np.ndarray, root: int, x: np.ndarray, frontier: np.ndarray, out: np.ndarray
) -> int:
    """Fill `out` with the leaves nearest to x, nearest first, and count them. `frontier` is (nodes, 2) scratch."""
    frontier[0, 0], frontier[0, 1] = root, 0.0
    size, leaf_count = 1, 0
    while size > 0 and leaf_count < len(out):
        nearest = 0
        for entry in range(1, size):
            if frontier[entry, 1] < frontier[nearest, 1]:
                nearest = entry
        node, distance = np.int64(frontier[nearest, 0]), frontier[nearest, 1]
        size -= 1
        frontier[nearest, 0], frontier[nearest, 1] = frontier[size, 0], frontier[size, 1]
        while nodes[node].feature != LEAF:
            margin = compute_margin(nodes, directions, node, x)
            split_distance = (abs(margin) + _BOUNDARY_EPSILON) * nodes[node].steepness
            frontier[size, 0] = node + 1 if margin > 0 else nodes[node].link
            frontier[size, 1], size = distance + split_distance**2, size + 1
            node = nodes[node].link if margin > 0 else node + 1
        out[leaf_count] = nodes[node].link
        leaf_count += 1
    return leaf_count


@compile_strict
def fill_point_box_weights(boxes: np.ndarray, x: np.ndarray, smooth: bool, box_weights: np.ndarray) -> None:
    """Unnormalised weights of the user's boxes at x. A point in none of them belongs to the nearest.

    `boxes` is (boxes, features, 3): low, high and the steepness of the faces.
    """
    nearest = np.inf
    for b in range(len(boxes)):
        signed_distance = -_MAX_BOX_DEPTH
        for k in range(boxes.shape[1]):
            signed_distance = max(signed_distance, max(boxes[b, k, 0] - x[k], x[k] - boxes[b, k, 1]) * boxes[b, k, 2])
        box_weights[b] = signed_distance
        nearest = min(nearest, signed_distance)
    for b in range(len(boxes)):
        if smooth and nearest < 0:
            box_weights[b] = max(-box_weights[b], 0.0)
        else:
            box_weights[b] = 1.0 if box_weights[b] <= max(nearest, 0.0) else 0.0


@compile_strict
def find_covering_regions(
    nodes: np.ndarray,
    directions: np.ndarray,
    roots: np.ndarray,
    boxes: np.ndarray,
    smooth: bool,
    points: np.ndarray,
    scratch: np.ndarray,
    keys: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, int]:
    """List the regions that cover each point, with weights that sum to 1. Returns the points and entries done.

    An entry's key holds its region, point and position in `weights`, in fields of 23, 20 and 20 bits from the top.
    The traversal stops before a point whose entries do not fit.
    """
    box_weights, stack = scratch[: len(boxes)], scratch[len(boxes) :]
    count = 0
    for i in range(len(points)):
        x, first, total_box_weight = points[i], count, 0.0
        fill_point_box_weights(boxes, x, smooth, box_weights)
        for r in range(len(roots)):
            box_weight = box_weights[r % len(boxes)] if len(boxes) else 1.0
            if box_weight == 0:
                continue
            stack[0], stack[1] = roots[r], 0.0
            top, start, total = 2, count, 0.0
            while top > 0:
                top -= 2
                node, distance = np.int64(stack[top]), stack[top + 1]
                while distance == 0 or distance < nodes[node].reach:
                    if nodes[node].feature == LEAF:
                        if count == len(keys):
                            return i, first
                        proximity = 1 - distance / nodes[node].reach if smooth and distance > 0 else 1.0
                        keys[count] = (np.int64(nodes[node].link) << 40) | (i << 20) | count
                        weights[count] = proximity * proximity
                        total += weights[count]
                        count += 1
                        break
                    margin = compute_margin(nodes, directions, node, x)
                    stack[top] = node + 1 if margin > 0 else nodes[node].link
                    stack[top + 1] = max(distance, (abs(margin) + _BOUNDARY_EPSILON) * nodes[node].steepness)
                    top += 2
                    node = nodes[node].link if margin > 0 else node + 1
            for entry in range(start, count):
                weights[entry] *= box_weight / total
            total_box_weight += box_weight
        for entry in range(first, count):
            weights[entry] /= total_box_weight
    return len(points), count
