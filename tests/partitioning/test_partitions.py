"""Growing, routing and overlap, on degenerate feature distributions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamsvm._utils.rows import WEIGHT, deduplicate_and_shuffle_rows
from streamsvm.model.tree_traversal import route_rows
from streamsvm.partitioning.growing import grow_tree
from streamsvm.partitioning.overlap import RegionGatherer, RegionShape, build_leaf_layout
from streamsvm.partitioning.splits import SplitRule

TARGET = -3

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

COLUMNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy": lambda rng, n: rng.standard_cauchy(n) ** 3,
    "levels": lambda rng, n: rng.integers(0, 3, n),
    "constant": lambda rng, n: np.full(n, 7.0),
    "spike": lambda rng, n: rng.random(n) < 0.01,
    "adjacent floats": lambda rng, n: 1 + np.finfo(np.float32).eps * rng.integers(0, 4, n),
    "denormal": lambda rng, n: np.finfo(np.float32).smallest_subnormal * rng.integers(-2, 3, n),
}


def build_rows(X, y, weights=1.0):
    return np.column_stack([X, y, np.broadcast_to(weights, len(y)), 0 * y]).astype(np.float32)


def grow_on_rows(rows, max_rows, is_voronoi=False, seed=0):
    rule = SplitRule(np.ones(rows[:, :TARGET].shape[1]), 5.0, is_voronoi, seed)
    return grow_tree(rows, rows[:, TARGET:WEIGHT].copy(), max_rows, rule)


@st.composite
def draw_partition(draw):
    rng, n = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 700))
    kinds = draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=4))
    X = np.column_stack([COLUMNS[kind](rng, n) for kind in kinds])
    voronoi, is_classification, randomized = draw(st.tuples(st.booleans(), st.booleans(), st.booleans()))
    rows = build_rows(
        X, rng.integers(0, 3, n) if is_classification else X[:, 0] + rng.standard_cauchy(n), rng.lognormal(size=n)
    )
    max_rows = draw(st.integers(2, 150))
    return (
        rows,
        max_rows,
        grow_on_rows(rows, max_rows, voronoi, int(randomized)),
    )


def find_leaves(tree, rows):
    leaves = np.empty(len(rows), np.int64)
    route_rows(tree.nodes, tree.directions, 0, rows, leaves)
    return leaves


def gather_all_regions(rows, max_rows, grown, overlap):
    ordered = rows[grown.order]
    gatherer = RegionGatherer(build_leaf_layout(grown.tree, grown.spans, ordered), RegionShape(max_rows, overlap))
    return [gatherer.gather_rows(region, ordered) for region in range(len(grown.spans))]


@seeded
@given(draw_partition())
def test_only_a_single_point_exceeds_max_rows(partition):
    rows, max_rows, grown = partition
    assert sorted(grown.order) == list(range(len(rows)))
    for start, stop in grown.spans:
        points = rows[grown.order[start:stop], :TARGET]
        assert len(points) > 0
        assert len(points) <= max_rows or (points == points[0]).all()


@seeded
@given(draw_partition())
def test_each_row_is_routed_to_the_leaf_that_holds_it(partition):
    rows, _, grown = partition
    np.testing.assert_array_equal(
        find_leaves(grown.tree, rows[grown.order]), np.repeat(range(len(grown.spans)), np.diff(grown.spans)[:, 0])
    )


@seeded
@given(draw_partition(), st.sampled_from([0, 0.3, 1, 3]))
def test_a_region_has_owned_rows_first_and_respects_the_overlap_fraction(partition, overlap):
    rows, max_rows, grown = partition
    for region, (region_rows, n_owned, reach) in enumerate(gather_all_regions(rows, max_rows, grown, overlap)):
        owners = find_leaves(grown.tree, region_rows)
        assert n_owned == np.diff(grown.spans[region])
        np.testing.assert_array_equal(owners == region, np.arange(len(region_rows)) < n_owned)
        assert len(region_rows) - n_owned <= round(overlap * max(n_owned, max_rows / 4))
        assert (reach > 0) == (len(region_rows) > n_owned)
        assert len(np.unique(region_rows, axis=0)) == len(region_rows)


def test_overlap_rows_are_the_nearest_and_lie_within_reach():
    rows = build_rows(*np.random.default_rng(0).normal(size=(2, 800)))
    grown = grow_on_rows(rows, 100)
    boundaries = [-np.inf, *np.sort(np.delete(grown.tree.nodes["threshold"], grown.tree.leaves)), np.inf]
    for region, (region_rows, n_owned, reach) in enumerate(gather_all_regions(rows, 100, grown, 0.5)):
        distances = np.maximum(boundaries[region] - rows[:, 0], rows[:, 0] - boundaries[region + 1])
        nearest = np.argsort(distances)[: n_owned + round(0.5 * n_owned)]
        assert sorted(region_rows[:, 0]) == sorted(rows[nearest, 0])
        assert distances[nearest[-1]] < reach < 1.1 * distances[nearest[-1]]


def test_cells_are_compact_in_the_metric():
    X = np.random.default_rng(0).random((20_000, 2), np.float32)
    grown = grow_tree(X, X[:, :0].copy(), 100, SplitRule(np.array([16.0, 1.0])))
    widths = np.array([np.ptp(X[grown.order[start:stop]], axis=0) for start, stop in grown.spans])
    assert 8 <= np.median(widths[:, 1] / widths[:, 0]) <= 32


@seeded
@given(draw_partition())
def test_growing_from_a_template_only_divides_its_leaves(partition):
    rows, max_rows, grown = partition
    rule = SplitRule(np.ones(rows[:, :TARGET].shape[1]), 5.0, len(grown.tree.directions) > 0)
    finer = grow_tree(rows, np.zeros((len(rows), 1), np.float32), max(max_rows // 2, 1), rule, grown.tree, 0)
    pairs = np.unique([find_leaves(finer.tree, rows), find_leaves(grown.tree, rows)], axis=1)
    assert pairs.shape[1] == len(finer.spans) >= len(grown.spans)


@seeded
@given(draw_partition())
def test_deduplicated_rows_are_distinct_keep_their_weight_and_ignore_order(partition):
    rng, rows = np.random.default_rng(0), np.tile(partition[0], (2, 1))
    rows[:, WEIGHT] = rng.integers(1, 4, len(rows))
    totals = {}
    for row in rows.tolist():
        totals[tuple(row[:WEIGHT])] = totals.get(tuple(row[:WEIGHT]), 0) + row[WEIGHT]
    merged = deduplicate_and_shuffle_rows(rows + 0, seed=1)
    assert sorted((tuple(row[:WEIGHT]), row[WEIGHT]) for row in merged.tolist()) == sorted(totals.items())
    np.testing.assert_array_equal(deduplicate_and_shuffle_rows(rng.permutation(rows), seed=1), merged)


def test_prefix_of_shuffled_rows_is_a_uniform_sample():
    rows = build_rows(np.arange(10_000), np.zeros(10_000))
    assert np.bincount(deduplicate_and_shuffle_rows(rows, seed=0)[:1000, 0].astype(int) // 2000) == pytest.approx(
        [200] * 5, abs=45
    )
