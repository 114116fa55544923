"""The combination's weights against scikit-learn's linear models."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

from streamsvm.config import CombinationConfig
from streamsvm.svm.losses import find_loss
from streamsvm.svm.task import Task
from streamsvm.validation.stacking import Stack, Stacker

ROW_COUNT = 25_000  # enough that the prior on a classifier's weights is negligible


def fit_stack(inputs, y, loss, row_weights=None, level=0.5):
    """`inputs` is (predictors, rows, outputs). Return the stack, and its scores of shape (rows, outputs)."""
    row_weights, y = np.ones(len(y)) if row_weights is None else row_weights, y.reshape(1, -1).astype(float)
    task = Task(loss, (int(y.max()) + 1) * loss.is_classification, (level,))
    stacker = Stacker(task, CombinationConfig(), inputs.transpose(0, 2, 1), y, row_weights)
    stack = stacker.fit_stack([Stack(np.eye(len(inputs))[0], np.zeros(inputs.shape[2]))])
    return stack, stacker.compute_scores(stack).T


@pytest.mark.parametrize("is_classification", [False, True])
def test_weights_match_non_negative_least_squares_and_logistic_regression(is_classification):
    rng = np.random.default_rng(0)
    X, row_weights = rng.normal(size=(ROW_COUNT, 3)), rng.uniform(0.5, 1.5, ROW_COUNT)
    y = X @ [0.4, 1.5, -0.3] - 1 + rng.logistic(size=ROW_COUNT)
    y, reference = (y > 0, LogisticRegression(alpha=0)) if is_classification else (y, LinearRegression())
    reference.fit(X[:, :2], y, row_weights)
    stack, _ = fit_stack(X.T[:, :, None], y[:, None], find_loss("squared_error", is_classification), row_weights)
    np.testing.assert_allclose(stack.weights[:2], reference.coef_.ravel(), atol=0.02)
    np.testing.assert_allclose(stack.intercepts, reference.intercept_, atol=0.02)
    assert stack.weights[2] == 0


def test_class_probabilities_sum_to_the_class_counts():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1, ROW_COUNT, 3))
    y = rng.multinomial(1, softmax(2 * inputs[0] + [3, 0, -3], axis=1))
    stack, scores = fit_stack(inputs, y.argmax(axis=1), find_loss("hinge", True))
    np.testing.assert_allclose(softmax(scores, axis=1).sum(axis=0), y.sum(axis=0), rtol=0.03)
    assert stack.weights[0] == pytest.approx(2, abs=0.15)


def test_quantile_has_its_coverage():
    signal, noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT, 1))
    _, scores = fit_stack(signal[None], y := 2 * signal + noise, find_loss("pinball", False), level=0.9)
    assert np.mean(y <= scores) == pytest.approx(0.9, abs=0.015)


def test_separable_classes_get_a_finite_weight():
    inputs = np.random.default_rng(0).normal(size=(1, 200, 1))
    stack, _ = fit_stack(inputs, inputs[0] > 0, find_loss("hinge", True))
    assert 1 < stack.weights[0] < 100


def test_a_predictor_that_varies_by_rounding_errors_alone_gets_no_large_weight():
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2, 1000, 1))
    stack, _ = fit_stack(np.array([signal, 1 + 1e-12 * noise]), signal + noise, find_loss("squared_error", False))
    assert stack.weights.max() < 1.2
