"""A forest of space partitions, as one flat array of nodes in preorder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict

LEAF, OBLIQUE = -1, -2

NODE = np.dtype(
    [
        ("feature", "<i4"),  # or LEAF, or OBLIQUE
        ("threshold", "<f4"),  # points at or below it go to the next node
        ("steepness", "<f4"),  # turns a margin beyond the split into a distance
        ("reach", "<f4"),  # how far beyond its cell any region below this node has weight
        ("link", "<i4"),  # the other child, or a leaf's index
    ]
)


class Forest(NamedTuple):
    nodes: np.ndarray
    directions: np.ndarray  # a row for each node where there are oblique splits, else no rows
    roots: np.ndarray

    @property
    def leaves(self) -> np.ndarray:
        return np.flatnonzero(self.nodes["feature"] == LEAF)


@compile_strict
def _link_nodes(nodes: np.ndarray, stack: np.ndarray, roots: np.ndarray) -> int:
    depth = n_leaves = n_roots = 0
    for i in range(len(nodes)):
        if i == 0 or nodes[i - 1].feature == LEAF:
            if depth == 0:
                roots[n_roots] = i
                n_roots += 1
            else:
                depth -= 1
                nodes[stack[depth]].link = i
        if nodes[i].feature == LEAF:
            nodes[i].link = n_leaves
            n_leaves += 1
        else:
            stack[depth] = i
            depth += 1
    if depth > 0:
        return 0
    for i in range(len(nodes) - 1, -1, -1):
        if nodes[i].feature != LEAF:
            nodes[i].reach = max(nodes[i + 1].reach, nodes[nodes[i].link].reach)
    return n_roots


def build_forest(nodes: np.ndarray, directions: np.ndarray) -> Forest:
    """Derive every index from the order of the nodes, so that none has to be trusted."""
    nodes, directions = np.array(nodes, NODE), np.array(directions, np.float32, order="C")
    stack, roots = np.empty((2, len(nodes)), np.int64)
    n_roots = _link_nodes(nodes, stack, roots)
    min_feature = OBLIQUE if len(directions) == len(nodes) else LEAF
    if not n_roots:
        raise ValueError(f"nodes, of length {len(nodes)}, is not a sequence of complete trees")
    if nodes["feature"].min() < min_feature or nodes["feature"].max() >= directions.shape[1]:
        raise ValueError(f"nodes has a feature index outside {min_feature} to {directions.shape[1] - 1}")
    return Forest(nodes, directions, roots[:n_roots].copy())


def join_trees(trees: Sequence[Forest]) -> Forest:
    return build_forest(
        np.concatenate([tree.nodes for tree in trees]), np.concatenate([tree.directions for tree in trees])
    )


def graft_subtrees(top: Forest, subtrees: Sequence[Forest]) -> Forest:
    """Put a subtree in place of each leaf."""
    parts, start = [], 0
    for leaf, subtree in zip(top.leaves, subtrees, strict=True):
        parts += [Forest(top.nodes[start:leaf], top.directions[start:leaf], top.roots), subtree]
        start = leaf + 1
    return join_trees(parts)


class Cell(NamedTuple):
    """The splits on the path to one leaf."""

    nodes: np.ndarray
    directions: np.ndarray
    sides: np.ndarray  # -1 where the leaf lies at or below the threshold, else +1


@compile_strict
def trace_path(nodes: np.ndarray, node: int, leaf: int, path: np.ndarray, sides: np.ndarray) -> int:
    """Fill the nodes from `node` to `leaf`, and the side of each as in `Cell`. Return their count."""
    depth = 0
    while node != leaf:
        path[depth], sides[depth] = node, 1.0 if nodes[node].link <= leaf else -1.0
        node = nodes[node].link if sides[depth] > 0 else node + 1
        depth += 1
    return depth


def find_root(forest: Forest, node: int) -> int:
    return int(forest.roots[forest.roots.searchsorted(node, side="right") - 1])


def get_cell(forest: Forest, leaf: int) -> Cell:
    """The cell of the leaf at this position among the nodes."""
    path, sides = np.empty(len(forest.nodes), np.int64), np.empty(len(forest.nodes))
    depth = trace_path(forest.nodes, find_root(forest, leaf), int(leaf), path, sides)
    directions = forest.directions[path[:depth]] if len(forest.directions) else forest.directions
    return Cell(forest.nodes.take(path[:depth]), directions, sides[:depth].copy())
