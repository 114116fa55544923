"""Boosted trees against an exhaustive search and a plain traversal, and the linear term against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from streamsvm.base_model.boosting import fit_boosted_trees
from streamsvm.base_model.gradient_sampling import draw_rows, fill_channels, measure_rows
from streamsvm.base_model.linear import fit_linear_term
from streamsvm.base_model.sampling import BinnedRows, fit_binning, join_binned_rows
from streamsvm.base_model.tree_growth import TreeInput, allocate_tree_buffers, grow_boosted_tree
from streamsvm.config import BaseModelConfig, BoostingConfig
from streamsvm.model.base_model import TREE_NODE, make_tree_model, sum_base_models
from streamsvm.svm.losses import find_loss
from streamsvm.svm.task import Task

BIN_COUNT, L2_PENALTY, MIN_HESSIAN = 12, 2.0, 6.0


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
    is_candidate, channels = np.ones((2 * leaf_count, 4), bool), (0,) * (1 + output_count)
    arrays = bins, bins.T.copy(), derivatives, channels, rows.copy(), features, offsets, np.zeros(4, int), is_candidate
    buffers = allocate_tree_buffers(leaf_count, 4 * BIN_COUNT, len(channels), len(rows))
    nodes = np.zeros(2 * leaf_count - 1, TREE_NODE)
    assert grow_boosted_tree(TreeInput(*arrays, L2_PENALTY, MIN_HESSIAN, 0.0), buffers, nodes) == leaf_count
    tree = make_tree_model(nodes, np.zeros(1), np.arange(leaf_count, dtype=np.float32)[:, None])
    leaves = np.array([traverse_trees(tree, point)[0] for point in bins])
    actual = [rows[leaves[rows] == leaf] for leaf in range(leaf_count)]
    assert sorted(map(sorted, actual)) == sorted(map(sorted, expected))


def test_drawn_rows_estimate_a_sum_of_derivatives_without_bias_and_with_the_stated_variance():
    rng, row_count = np.random.default_rng(0), 3000
    probabilities = rng.beta(0.2, 0.2, (1, row_count)).astype(np.float32)
    gradients, hessians = (rng.random(row_count) < probabilities) - probabilities, probabilities * (1 - probabilities)
    sizes, indices, sums = np.empty((3, row_count), np.float32), np.empty(row_count, np.uint32), []
    total_squares, _ = measure_rows(gradients, hessians, np.zeros(row_count, np.uint8), np.empty(1, np.float32), sizes)
    for _ in range(400):
        count, size = draw_rows(sizes, 0.4 * total_squares, rng.random(row_count, np.float32), indices)
        derivatives = np.zeros((row_count, 2), np.float32)
        fill_channels(gradients, sizes, size, np.eye(2, dtype=np.float32), (0, 0), indices[:count], derivatives)
        sums.append(derivatives.sum(axis=0))
    assert count < row_count / 3
    np.testing.assert_allclose(np.mean(sums, axis=0), [hessians.sum(), gradients.sum()], atol=1.5)
    assert np.var(sums, axis=0)[1] == pytest.approx(0.4 * np.square(gradients).sum(), rel=0.35)


def make_task(class_count=0):
    return Task(find_loss("squared_error", class_count > 0), class_count, (0.5,))


def bin_rows(points, y):
    binning, count = fit_binning(points), len(y)
    folds, no_keys = (np.arange(count) % 5).astype(np.uint8), np.empty((0, count), np.float32)
    rows = BinnedRows(
        binning.assign_bins(points), y[None].astype(np.float32), np.ones(count, np.float32), folds, no_keys
    )
    return join_binned_rows([rows], binning, np.zeros(points.shape[1], np.int64))


def test_rounding_errors_of_large_sums_give_no_split_above_all_rows():
    rng, row_count, leaf_count = np.random.default_rng(0), 400_000, 64
    bins = rng.integers([BIN_COUNT, 2], size=(row_count, 2), dtype=np.uint8)
    derivatives, rows = np.full((row_count, 2), [1.1, 0.7], np.float32), np.arange(row_count, dtype=np.uint32)
    features, offsets = np.arange(2, dtype=np.uint64), np.array([0, BIN_COUNT, BIN_COUNT + 2], np.uint64)
    is_candidate, nodes = np.ones((2 * leaf_count, 2), bool), np.zeros(2 * leaf_count - 1, TREE_NODE)
    arrays = bins, bins.T.copy(), derivatives, (0, 0), rows, features, offsets, np.zeros(2, int), is_candidate
    buffers = allocate_tree_buffers(leaf_count, BIN_COUNT + 2, 2, row_count)
    splits = buffers.splits[1 : grow_boosted_tree(TreeInput(*arrays, L2_PENALTY, MIN_HESSIAN, 0.0), buffers, nodes)]
    assert (splits["bin"] < bins.max(axis=0)[splits["feature"]]).all()


def make_step_data():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 3)).round(1).astype(np.float32)
    expected = 2.0 * (points[:, 0] > 0) * (points[:, 1] > 0) + 5
    return points, expected + rng.normal(0, 0.1, len(points)), expected


def fit_trees(points, y, round_count=None):
    sample, config = bin_rows(points, y), BoostingConfig(learning_rate=0.2, min_leaves=8, max_leaves=8)
    scores, rng = np.zeros_like(sample.rows.y), np.random.default_rng(0)
    return fit_boosted_trees(sample, make_task(), config, sample.rows.folds == 0, scores, rng, round_count)[0]


def traverse_trees(model, point):
    total = point.clip(*model.bounds.T) @ model.coefficients if len(model.coefficients) else 0.0
    for index in model.roots:
        while (node := model.nodes[index])["child"] != index:
            index = node["child"] + (point[node["feature"]] > node["threshold"])
        total = total + model.values[node["value"]].astype(np.float64)
    return total


def test_exported_trees_match_a_plain_traversal_and_the_true_function():
    points, y, expected = make_step_data()
    model = fit_trees(points, y)
    model.validate_indices(3)
    assert np.abs(model.compute_scores(points)[0] - expected).mean() < 0.03
    thresholds = model.nodes["threshold"][model.nodes["threshold"] < np.inf]
    queries = np.vstack([points[:150], np.resize(thresholds, (150, 3))])  # a point on a threshold lies below it
    expected = np.array([traverse_trees(model, point) for point in queries])
    np.testing.assert_allclose(model.compute_scores(queries).T, expected, rtol=1e-9)
    np.testing.assert_allclose(model.compute_scores(queries[-3:]).T, expected[-3:], rtol=1e-9)  # another code path


def test_sum_of_models_has_the_weighted_sum_of_their_scores():
    points, y, _ = make_step_data()
    first, second = fit_trees(points, y, 4), fit_trees(points, -y, 8)
    second = replace(second, coefficients=np.float32([[1], [-2], [3]]), bounds=np.float32([[-1, 1]] * 3))
    scores = sum_base_models([first, second, first], [0.5, 2.0, 0.0]).compute_scores(points[:50])
    expected = [0.5 * traverse_trees(first, point) + 2 * traverse_trees(second, point) for point in points[:50]]
    np.testing.assert_allclose(scores.T, expected, atol=1e-5)


def test_held_out_targets_change_no_tree():
    points, y, _ = make_step_data()
    perturbed = y + 0.05 * (np.arange(len(y)) % 5 == 0)
    np.testing.assert_array_equal(fit_trees(points, y, 4).values, fit_trees(points, perturbed, 4).values)


def test_boosting_stops_early_on_noise():
    points, noise = make_step_data()[0], np.random.default_rng(1).normal(size=(5, 2000))
    assert np.mean([fit_trees(points, y).compute_scores(points).std() for y in noise]) < 0.1


@pytest.mark.parametrize("class_count", [0, 2])
def test_linear_term_matches_scikit_learn_without_the_held_out_fold(class_count):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(8000, 3)) * [1, 50, 0.1] + [0, 300, 0]).astype(np.float32)
    y = (X - X.mean(axis=0)) @ [1, -0.01, 3] + 0.5 + rng.logistic(size=len(X))
    y, is_training = y > 0 if class_count else y, np.arange(len(X)) % 5 != 2
    sample = bin_rows(X, y * is_training)
    model, _, _ = fit_linear_term(sample, make_task(class_count), sample.rows.folds == 2, BaseModelConfig(), 1e-9)
    reference = LogisticRegression(alpha=0, solver="newton-cholesky") if class_count else LinearRegression()
    reference.fit(X[is_training].astype(float), y[is_training])
    expected = reference.decision_function(X) if class_count else reference.predict(X)
    np.testing.assert_allclose(model.compute_scores(X)[0], expected, atol=0.03)
