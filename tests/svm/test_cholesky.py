"""The direct solver of the squared error, against a dense solve."""

import numpy as np
import pytest
from reference import Loss, compute_kernel_matrix, compute_relative_gap
from sklearn.kernel_ridge import KernelRidge

from streamsvm import StreamSVR
from streamsvm.model.kernels import MATERN12, Kernel
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.least_squares import PADDING_RIDGE, solve_least_squares


@pytest.mark.parametrize(("requires_float64", "tolerance"), [(False, 1e-3), (True, 1e-8)])
def test_solution_matches_a_dense_solve_for_any_cache_size(requires_float64, tolerance):
    rng, count = np.random.default_rng(0), 301
    points, is_used = rng.normal(size=(320, 3)).astype(np.float32), np.arange(320) < count
    ridges, targets = np.where(is_used, rng.uniform(0.1, 1, 320), PADDING_RIDGE), rng.normal(size=(5, 320)) * is_used
    gram = compute_kernel_matrix("matern12", 1, points[:count], points[:count])
    expected = np.linalg.solve(gram + np.diag(ridges[:count]), targets[:, :count].T).T
    large, small = (
        solve_least_squares(Kernel(MATERN12), points, targets, ridges, 1e-3, KernelCache(size), requires_float64)
        for size in (1 << 20, 0)
    )
    np.testing.assert_allclose(large.alpha[:, :count], expected, atol=tolerance)
    np.testing.assert_allclose(large.fitted[:, :count], expected @ gram, atol=tolerance)
    np.testing.assert_array_equal(small[:2], large[:2])
    gap = compute_relative_gap(
        Loss("squared_error"), gram, targets[0, :count], 0.5 / ridges[:count], large.alpha[0, :count]
    )
    assert gap <= 1e-3


def test_singular_matrix_gives_the_mean_of_its_equal_points():
    X, y = np.repeat([[0.0], [5.0]], 32, axis=0), np.append(np.linspace(0, 2, 32), np.linspace(3, 5, 32))
    model = StreamSVR("squared_error", scaling=None, kernel="rbf", C=1e9, gamma=1).fit(X, y)
    np.testing.assert_allclose(model.predict([[0], [5]]), [1, 4], atol=1e-3)


def test_many_targets_equal_kernel_ridge():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(250, 3)), rng.normal(size=(250, 12))
    model = StreamSVR(scaling=None, kernel="rbf", C=20, gamma=0.5, tol=1e-5).fit(X, y)
    expected = KernelRidge(alpha=1 / 40, kernel="rbf", gamma=0.5).fit(X, y)
    np.testing.assert_allclose(model.predict(X + 0.1), expected.predict(X + 0.1), atol=1e-3)
