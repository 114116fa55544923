"""The metric's held-out error and its gradients, against a dense solve and central differences."""

import numpy as np
import pytest
from reference import compute_kernel_matrix

from streamsvm.metric.held_out_error import (
    MIN_RIDGE,
    Neighborhood,
    allocate_workspace,
    differentiate_error,
    predict_anchors,
)

ROW_COUNT, TRAINING_COUNT, STEP = 50, 37, 1e-5


def compute_residuals(points, targets, weights, log_kernel):
    (ridge, smoothing), training, anchors = np.exp(log_kernel), slice(TRAINING_COUNT), slice(TRAINING_COUNT, None)
    kernel = compute_kernel_matrix("hyperbolic", 1, points, points[training], smoothing=smoothing)
    centred = targets - np.average(targets[training], 0, weights[training])
    alpha = np.linalg.solve(kernel[training] + np.diag(ridge / weights[training] + MIN_RIDGE), centred[training])
    return centred[anchors] - kernel[anchors] @ alpha


@pytest.mark.parametrize("response_count", [1, 3])
def test_residuals_and_gradients_match_a_dense_solve_and_central_differences(response_count):
    rng, log_kernel = np.random.default_rng(0), np.log([0.2, 0.3])
    points, weights = rng.normal(size=(ROW_COUNT, 2)), rng.uniform(0.5, 2, ROW_COUNT)
    targets = np.sin(points @ rng.normal(size=(2, response_count)))
    arrays = (array.astype(np.float32) for array in (points, targets, weights, np.ones(ROW_COUNT)))
    batch, space = Neighborhood(*arrays, TRAINING_COUNT), allocate_workspace(ROW_COUNT, 2, response_count)
    residuals, by_targets, by_points = map(np.zeros_like, (batch.targets, batch.targets, batch.coordinates))
    predict_anchors(batch, 0.2, 0.3, 0.0, space, residuals)
    by_kernel = differentiate_error(batch, 0.3, space, by_points, by_targets)
    expected = compute_residuals(points, targets, weights, log_kernel)
    np.testing.assert_allclose(residuals[TRAINING_COUNT:], expected, atol=1e-5)

    def compute_error(vector):
        new_points, new_targets, new_kernel = np.split(vector, [points.size, points.size + targets.size])
        errors = compute_residuals(
            new_points.reshape(points.shape), new_targets.reshape(targets.shape), weights, new_kernel
        )
        return weights[TRAINING_COUNT:] @ np.square(errors).sum(axis=1)

    vector = np.concatenate([points, targets, log_kernel], axis=None)
    expected = [
        (compute_error(vector + step) - compute_error(vector - step)) / (2 * STEP)
        for step in STEP * np.eye(len(vector))
    ]
    actual = np.concatenate([by_points, by_targets, by_kernel], axis=None)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
