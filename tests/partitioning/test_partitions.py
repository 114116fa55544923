"""Growing, routing, pruning and overlap, on degenerate feature distributions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamsvm._utils.rows import EXTRA_COLUMNS, FOLD, N_FOLDS, TARGET, WEIGHT, deduplicate_and_shuffle_rows
from streamsvm.model.tree import prune_forest
from streamsvm.model.tree_traversal import route_rows
from streamsvm.partitioning.growing import SplitConfig, grow_tree
from streamsvm.partitioning.overlap import Layout, RegionLocator, gather_region_rows
from streamsvm.preprocessing.folds import RowGrouper, assign_folds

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


def build_split_config(rows, voronoi=False, is_classification=False, randomized=False):
    steepness = np.ones(rows.shape[1] - EXTRA_COLUMNS)
    return SplitConfig(
        voronoi=voronoi,
        is_classification=is_classification,
        steepness=steepness,
        randomized=randomized,
    )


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
        grow_tree(rows, max_rows, build_split_config(rows, voronoi, is_classification, randomized), rng),
    )


def find_leaves(tree, rows):
    leaves = np.empty(len(rows), np.int64)
    route_rows(tree.nodes, tree.directions, 0, rows, leaves)
    return leaves


def compute_spans(grown):
    return np.column_stack([np.cumsum(grown.counts) - grown.counts, np.cumsum(grown.counts)])


def gather_all_regions(rows, max_rows, grown, overlap):
    ordered, spans = rows[grown.order], compute_spans(grown)
    centroids = np.array([ordered[start:stop, :-EXTRA_COLUMNS].mean(axis=0) for start, stop in spans])
    locator = RegionLocator(Layout(grown.tree, spans, centroids), max_rows, overlap)
    return [
        gather_region_rows(locator.get_descriptor(region), lambda start, stop: ordered[start:stop])
        for region in range(len(locator))
    ]


@seeded
@given(draw_partition())
def test_only_a_single_point_exceeds_max_rows(partition):
    rows, max_rows, grown = partition
    assert sorted(grown.order) == list(range(len(rows)))
    for start, stop in compute_spans(grown):
        points = rows[grown.order[start:stop], :-EXTRA_COLUMNS]
        assert len(points) > 0
        assert len(points) <= max_rows or (points == points[0]).all()


@seeded
@given(draw_partition())
def test_each_row_is_routed_to_the_leaf_that_holds_it(partition):
    rows, _, grown = partition
    np.testing.assert_array_equal(
        find_leaves(grown.tree, rows[grown.order]), np.repeat(range(len(grown.counts)), grown.counts)
    )


@seeded
@given(draw_partition())
def test_pruning_merges_neighbouring_leaves_up_to_the_new_max_rows(partition):
    rows, max_rows, grown = partition
    coarse, first_leaves = prune_forest(grown.tree, compute_spans(grown), 4 * max_rows)
    leaves = find_leaves(coarse, rows)
    np.testing.assert_array_equal(
        leaves, np.searchsorted(first_leaves, find_leaves(grown.tree, rows), side="right") - 1
    )
    merged = np.diff(first_leaves, append=len(grown.counts)) > 1
    assert (np.bincount(leaves)[merged] <= 4 * max_rows).all()


def test_pruning_to_all_rows_leaves_one_leaf():
    rows = build_rows(*np.random.default_rng(0).normal(size=(2, 500)))
    grown = grow_tree(rows, 20, build_split_config(rows), np.random.default_rng(0))
    assert len(grown.counts) >= 25
    assert len(prune_forest(grown.tree, compute_spans(grown), 500)[0].nodes) == 1


@seeded
@given(draw_partition(), st.sampled_from([0, 0.3, 1, 3]))
def test_a_region_has_owned_rows_first_and_respects_the_overlap_fraction(partition, overlap):
    rows, max_rows, grown = partition
    for region, (region_rows, n_owned, reach) in enumerate(gather_all_regions(rows, max_rows, grown, overlap)):
        owners = find_leaves(grown.tree, region_rows)
        assert n_owned == grown.counts[region]
        np.testing.assert_array_equal(owners == region, np.arange(len(region_rows)) < n_owned)
        assert len(region_rows) - n_owned <= round(overlap * n_owned)
        assert (reach > 0) == (len(region_rows) > n_owned)
        assert len(np.unique(region_rows, axis=0)) == len(region_rows)


def test_overlap_rows_are_the_nearest_and_lie_within_reach():
    rows = build_rows(*np.random.default_rng(0).normal(size=(2, 800)))
    grown = grow_tree(rows, 100, build_split_config(rows), np.random.default_rng(0))
    boundaries = [-np.inf, *np.sort(np.delete(grown.tree.nodes["threshold"], grown.tree.leaves)), np.inf]
    for region, (region_rows, n_owned, reach) in enumerate(gather_all_regions(rows, 100, grown, 0.5)):
        distances = np.maximum(boundaries[region] - rows[:, 0], rows[:, 0] - boundaries[region + 1])
        nearest = np.argsort(distances)[: n_owned + round(0.5 * n_owned)]
        assert sorted(region_rows[:, 0]) == sorted(rows[nearest, 0])
        assert distances[nearest[-1]] < reach < 1.1 * distances[nearest[-1]]


@seeded
@given(draw_partition(), st.sampled_from([0.3, 3]))
def test_distance_bounds_hold_and_change_no_region(partition, overlap):
    rows, max_rows, grown = partition
    ordered, spans = rows[grown.order], compute_spans(grown)
    locator = RegionLocator(Layout(grown.tree, spans, ordered[spans[:, 0], :-EXTRA_COLUMNS].copy()), max_rows, overlap)
    for region in range(min(len(locator), 20)):
        descriptor = locator.get_descriptor(region)
        unbounded = descriptor._replace(distance_bounds=0 * descriptor.distance_bounds)
        actual, expected = (
            gather_region_rows(case, lambda start, stop: ordered[start:stop]) for case in (descriptor, unbounded)
        )
        np.testing.assert_equal(tuple(actual), tuple(expected))


def test_small_cells_still_split_on_an_irrelevant_feature_that_gained_in_an_ancestor():
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    rows = build_rows(X, X[:, 1])
    split_config = SplitConfig(False, False, np.array([1, 1e-6])).mark_relevant_features(rows)
    features = grow_tree(rows, 500, split_config, np.random.default_rng(0)).tree.nodes["feature"]
    assert split_config.is_relevant.tolist() == [True, False] and set(features) == {-1, 1}


@seeded
@given(draw_partition())
def test_deduplicated_rows_are_distinct_keep_their_weight_and_ignore_order(partition):
    rng, rows = np.random.default_rng(0), np.tile(partition[0], (2, 1))
    rows[:, WEIGHT] = rng.integers(0, 4, len(rows))
    totals = {}
    for row in rows[rows[:, WEIGHT] > 0].tolist():
        totals[tuple(row[:WEIGHT])] = totals.get(tuple(row[:WEIGHT]), 0) + row[WEIGHT]
    merged = deduplicate_and_shuffle_rows(rows + 0, seed=1)
    assert sorted((tuple(row[:WEIGHT]), row[WEIGHT]) for row in merged.tolist()) == sorted(totals.items())
    np.testing.assert_array_equal(deduplicate_and_shuffle_rows(rng.permutation(rows), seed=1), merged)


def test_prefix_of_shuffled_rows_is_a_uniform_sample():
    rows = build_rows(np.arange(10_000), np.zeros(10_000))
    assert np.bincount(deduplicate_and_shuffle_rows(rows, seed=0)[:1000, 0].astype(int) // 2000) == pytest.approx(
        [200] * 5, abs=45
    )


def test_duplicates_share_a_fold_and_folds_are_even():
    def compute_folds(X, seed):
        return assign_folds(RowGrouper(np.zeros(3), np.zeros(3), seed).hash_groups(X))

    X = np.random.default_rng(0).integers(0, 40, (5000, 3)).astype(np.float64)
    np.testing.assert_array_equal(compute_folds(X, 3), compute_folds(X[::-1].astype(np.float32), 3)[::-1])
    assert np.bincount(compute_folds(X, 3)) / 5000 == pytest.approx([1 / N_FOLDS] * N_FOLDS, abs=0.02)
    assert np.mean(compute_folds(X, 3) != compute_folds(X, 4)) > 0.7


def test_targets_of_the_first_fold_do_not_move_a_split():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    rows = build_rows(X, X[:, 0] + X[:, 1] + rng.normal(size=3000) > 0)
    rows[:, FOLD] = np.arange(3000) % N_FOLDS
    flipped = rows.copy()
    flipped[::N_FOLDS, TARGET] = X[::N_FOLDS, 2] > 0
    first, second = (
        grow_tree(one, 400, build_split_config(rows, is_classification=True), rng) for one in (rows, flipped)
    )
    assert first.tree.nodes["feature"].tolist() == second.tree.nodes["feature"].tolist()
    np.testing.assert_allclose(first.tree.nodes["threshold"], second.tree.nodes["threshold"], atol=0.05)
