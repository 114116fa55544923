"""Boosted trees against an exhaustive split search and a plain traversal."""

import numpy as np
import pytest

from streamsvm.base_model.boosting import BoostingPlan, fit_boosted_trees
from streamsvm.base_model.gradient_sampling import ADDED_VARIANCE, draw_rows, fill_derivatives, measure_rows
from streamsvm.base_model.sampling import build_binned_sample
from streamsvm.base_model.tree_growth import TreeInput, allocate_tree_buffers, assign_leaves, grow_boosted_tree
from streamsvm.model.base_model import TREE_NODE, sum_base_models
from streamsvm.svm.losses import LinkParameters, find_loss

BIN_COUNT, L2_PENALTY, MIN_HESSIAN = 12, 2.0, 6.0
PARAMETERS = LinkParameters(np.array([0.5], np.float32), None, 1.0)


def find_best_split(bins, derivatives, rows):
    """Return the highest gain over all features and thresholds, and the two sets of rows."""

    def compute_score(subset):
        hessian, *gradients = derivatives[subset].sum(axis=0, dtype=np.float64)
        return np.square(gradients).sum() / (hessian + L2_PENALTY) if hessian >= MIN_HESSIAN else -np.inf

    masks = (column <= threshold for column in bins[rows].T for threshold in range(BIN_COUNT - 1))
    splits = [(rows[mask], rows[~mask]) for mask in masks]
    gains = [compute_score(left) + compute_score(right) - compute_score(rows) for left, right in splits]
    return max(gains), splits[np.argmax(gains)]


@pytest.mark.parametrize("output_count", [1, 7])
def test_tree_has_the_leaves_of_an_exhaustive_best_first_search(output_count):
    rng, leaf_count = np.random.default_rng(0), 9
    bins = rng.integers(BIN_COUNT, size=(400, 4), dtype=np.uint8)
    gradients = np.sin(bins @ rng.normal(0, 0.3, (4, output_count))) + rng.normal(0, 0.2, (400, output_count))
    derivatives = np.column_stack([rng.uniform(0.2, 1, 400), gradients]).astype(np.float32)
    rows = np.flatnonzero(rng.random(400) < 0.8).astype(np.uint32)
    expected = [rows]
    while len(expected) < leaf_count:
        splits = [find_best_split(bins, derivatives, leaf) for leaf in expected]
        best = np.argmax([gain for gain, _ in splits])
        expected[best : best + 1] = splits[best][1]

    features, offsets = np.arange(4, dtype=np.uint64), np.arange(5, dtype=np.uint64) * BIN_COUNT
    gain_noise, channels = np.zeros((2 * leaf_count, 4), np.float32), (0,) * (1 + output_count)
    arrays = bins, bins.T.copy(), derivatives, channels, rows.copy(), features, offsets, gain_noise
    tree = TreeInput(*arrays, 1.0, L2_PENALTY, MIN_HESSIAN, 0.0)
    buffers = allocate_tree_buffers(leaf_count, 4 * BIN_COUNT, len(channels), len(rows))
    assert grow_boosted_tree(tree, buffers, np.zeros(2 * leaf_count - 1, TREE_NODE)) == leaf_count
    assign_leaves(tree.bins_by_feature, buffers.splits, leaves := np.empty(400, np.uint8))
    actual = [rows[leaves[rows] == leaf] for leaf in range(leaf_count)]
    assert sorted(map(sorted, actual)) == sorted(map(sorted, expected))


def test_drawn_rows_estimate_a_sum_of_derivatives_without_bias_and_with_the_stated_variance():
    rng, row_count = np.random.default_rng(0), 3000
    probabilities = rng.beta(0.2, 0.2, (1, row_count)).astype(np.float32)
    gradients, hessians = (rng.random(row_count) < probabilities) - probabilities, probabilities * (1 - probabilities)
    sizes, indices, sums = np.empty((3, row_count), np.float32), np.empty(row_count, np.uint32), []
    total_squares, _ = measure_rows(gradients, hessians, np.empty(1, np.float32), sizes)
    for _ in range(400):
        count, size = draw_rows(sizes, total_squares, rng.random(row_count, np.float32), indices)
        derivatives = np.zeros((row_count, 2), np.float32)
        fill_derivatives(gradients, sizes, size, np.eye(2, dtype=np.float32), (0, 0), indices[:count], derivatives)
        sums.append(derivatives.sum(axis=0))
    assert count < row_count / 3
    np.testing.assert_allclose(np.mean(sums, axis=0), [hessians.sum(), gradients.sum()], atol=1.5)
    assert np.var(sums, axis=0)[1] == pytest.approx(ADDED_VARIANCE * np.square(gradients).sum(), rel=0.35)


def make_binned_sample():
    rng, edges = np.random.default_rng(0), np.linspace(-2, 2, 31, dtype=np.float32)
    points = rng.normal(size=(2000, 3)).astype(np.float32)
    points[:31, 0] = edges
    truth = 2.0 * (points[:, 0] > 0) * (points[:, 1] > 0) + 5
    y = (truth + rng.normal(0, 0.1, len(truth))).astype(np.float32)[:, None]
    bins, folds = np.searchsorted(edges, points).astype(np.uint8), np.arange(len(y), dtype=np.float32) % 5
    bin_edges = np.tile(np.append(edges, np.float32(np.inf)), (3, 1))
    return points, truth, build_binned_sample(bins, bin_edges, y, np.ones(len(y)), folds)


def fit_trees(sample, max_rounds=40):
    plan = BoostingPlan(8, 3, max_rounds, 0.2)
    return fit_boosted_trees(sample, find_loss("squared_error", False), PARAMETERS, plan, 0, 0)


def traverse_trees(model, point):
    total = point @ model.coefficients if len(model.coefficients) else 0.0
    for index in model.roots:
        while (node := model.nodes[index])["child"] != index:
            index = node["child"] + (point[node["feature"]] > node["threshold"])
        total = total + model.values[node["value"]].astype(np.float64)
    return total


def test_exported_trees_match_a_plain_traversal_and_the_true_function():
    points, truth, sample = make_binned_sample()
    model = fit_trees(sample)
    model.validate_indices(3)
    scores = model.compute_scores(points)
    np.testing.assert_allclose(scores[:300], [traverse_trees(model, point) for point in points[:300]], rtol=1e-9)
    assert np.abs(scores[:, 0] - truth).mean() < 0.03
    assert abs(scores[15, 0] - 5) < 0.2  # x0 equals the threshold of the step, and so lies below it


def test_sum_of_models_has_the_weighted_sum_of_their_scores():
    points, _, sample = make_binned_sample()
    first, second = fit_trees(sample, 4), fit_trees(sample._replace(y=-sample.y), 8)
    second = second._replace(coefficients=np.array([[1], [-2], [3]], np.float32))
    scores = sum_base_models([first, second, first], [0.5, 2.0, 0.0], 1).compute_scores(points[:50])
    expected = [0.5 * traverse_trees(first, point) + 2 * traverse_trees(second, point) for point in points[:50]]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_held_out_targets_change_no_tree():
    _, _, sample = make_binned_sample()
    perturbed = sample._replace(y=sample.y + np.float32(0.05) * (sample.folds == 0)[:, None])
    np.testing.assert_array_equal(fit_trees(sample, 4).values, fit_trees(perturbed, 4).values)


def test_boosting_stops_early_on_noise():
    points, _, sample = make_binned_sample()
    noise = np.random.default_rng(1).normal(size=sample.y.shape).astype(np.float32)
    assert fit_trees(sample._replace(y=noise), 300).compute_scores(points).std() < 0.1
