"""Growing one partition: split each cell until it holds few enough rows."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.tree import LEAF, NODE, OBLIQUE, Forest, build_forest
from streamsvm.model.tree_traversal import compute_margin
from streamsvm.partitioning.splits import SplitRule, allocate_split_buffers, find_split

NO_TEMPLATE = -1
_SPLITS_PER_CALL = 4096  # compiled code then returns to Python, which handles Ctrl-C


class GrownTree(NamedTuple):
    tree: Forest
    order: np.ndarray  # the rows, leaf by leaf
    spans: np.ndarray  # (leaves, 2): the start and stop of each leaf in `order`
    template_nodes: np.ndarray  # of each leaf, for growing it further


class _Growth(NamedTuple):
    nodes: np.ndarray
    directions: np.ndarray
    cells: np.ndarray  # (nodes, 3): each node's start, stop and template node
    pending: np.ndarray  # a stack of such cells
    order: np.ndarray
    index_buffer: np.ndarray


def grow_tree(
    rows: np.ndarray,
    responses: np.ndarray,
    max_rows: int,
    rule: SplitRule,
    template: Forest | None = None,
    template_node: int = NO_TEMPLATE,
) -> GrownTree:
    """Partition rows that come in random order. Only a leaf that is a single point exceeds `max_rows`.

    Splits prefer features that explain `responses`. Where `template` has a split from `template_node` on, it is reused.
    """
    capacity, feature_count = 2 * len(rows) + 1, len(rule.steepness)  # untouched pages cost no memory
    nodes, directions = np.zeros(capacity, NODE), np.zeros((capacity * rule.is_voronoi, feature_count), np.float32)
    cells, pending = np.empty((2, capacity, 3), np.int64)
    growth = _Growth(nodes, directions, cells, pending, np.arange(len(rows)), np.empty(len(rows), np.int64))
    template = template or Forest(nodes[:0], directions[:0], cells[:0, 0].copy())
    buffers = allocate_split_buffers(len(rows), feature_count, responses.shape[1])
    pending[0], node_count, pending_count = (0, len(rows), template_node), 0, 1
    while pending_count:
        node_count, pending_count = _split_cells(
            rows, responses, max_rows, rule, template, growth, buffers, node_count, pending_count
        )
    tree = build_forest(nodes[:node_count], directions[:node_count])
    leaf_cells = cells[tree.leaves]
    return GrownTree(tree, growth.order, leaf_cells[:, :2].copy(), leaf_cells[:, 2].copy())


@compile_strict
def _split_cells(
    rows: np.ndarray,
    responses: np.ndarray,
    max_rows: int,
    rule: SplitRule,
    template: Forest,
    growth: _Growth,
    buffers: tuple,
    node_count: int,
    pending_count: int,
) -> tuple[int, int]:
    """Append nodes in preorder, and return the new counts."""
    nodes, directions, pending = growth.nodes, growth.directions, growth.pending
    for index in range(node_count, node_count + _SPLITS_PER_CALL):
        if not pending_count:
            return index, 0
        pending_count -= 1
        start, stop, source = pending[pending_count]
        growth.cells[index, 0], growth.cells[index, 1], growth.cells[index, 2] = start, stop, source
        node, order, below_source, above_source = nodes[index], growth.order[start:stop], NO_TEMPLATE, NO_TEMPLATE
        node.feature = LEAF
        if stop - start > max_rows and source != NO_TEMPLATE and template.nodes[source].feature != LEAF:
            nodes[index], below_source, above_source = template.nodes[source], source + 1, template.nodes[source].link
            for feature in range(directions.shape[1] * (node.feature == OBLIQUE)):
                directions[index, feature] = template.directions[source, feature]
        elif stop - start > max_rows:
            find_split(rows, responses, order, max_rows, rule, buffers, node, directions[index : index + 1])
        if node.feature != LEAF:
            middle = start + _partition_indices(nodes, directions, index, rows, order, growth.index_buffer)
            if middle == start or middle == stop:  # a template's split may leave a sample on one side
                node.feature = LEAF
                continue
            above, below = pending[pending_count], pending[pending_count + 1]
            above[0], above[1], above[2] = middle, stop, above_source
            below[0], below[1], below[2] = start, middle, below_source
            pending_count += 2
    return node_count + _SPLITS_PER_CALL, pending_count


@compile_strict
def _partition_indices(
    nodes: np.ndarray, directions: np.ndarray, node: int, rows: np.ndarray, order: np.ndarray, index_buffer: np.ndarray
) -> int:
    """Move the rows at or below the threshold to the front, keeping each side in order."""
    # The sides come first, so that no cache miss waits for the previous row's position.
    if nodes[node].feature == OBLIQUE:
        for index in range(len(order)):
            index_buffer[index] = compute_margin(nodes, directions, node, rows[order[index]]) > 0
    else:
        feature, threshold = np.uint64(nodes[node].feature), nodes[node].threshold
        for index in range(len(order)):
            index_buffer[index] = rows[np.uint64(order[index]), feature] > threshold
    below_count = above_count = 0
    for index in range(len(order)):
        i, is_above = order[index], index_buffer[index]
        order[np.uint64(below_count)] = index_buffer[np.uint64(above_count)] = i
        below_count, above_count = below_count + 1 - is_above, above_count + is_above
    for index in range(above_count):
        order[below_count + index] = index_buffer[index]
    return below_count
