from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

from streamsvm import StreamSVR
from streamsvm.model.kernels import KERNELS
from streamsvm.svm.cholesky import solve_ridge_systems
from streamsvm.svm.gram import KernelCache


def test_solution_matches_a_dense_solve_for_any_cache_size():
    rng = np.random.default_rng(0)
    points, rows = rng.normal(size=(3, 320)).astype(np.float32), np.flatnonzero(rng.random(320) < 0.8)
    ridges, targets = rng.uniform(0.1, 1, len(rows)), rng.normal(size=(5, len(rows)))
    kernel = np.exp(-cdist(points.T, points.T))
    expected = np.linalg.solve(kernel[np.ix_(rows, rows)] + np.diag(ridges), targets.T).T
    large, small = (
        solve_ridge_systems(KernelCache(size).get_gram(KERNELS["matern12"].code, points), rows, ridges, targets)
        for size in (1 << 20, 0)
    )
    np.testing.assert_allclose([solution.alpha[rows] for solution in large], expected, atol=1e-4)
    np.testing.assert_allclose([solution.fitted for solution in large], expected @ kernel[rows], atol=1e-4)
    np.testing.assert_array_equal([solution[:2] for solution in small], [solution[:2] for solution in large])


def test_a_singular_matrix_gives_no_start():
    gram = KernelCache(1 << 20).get_gram(KERNELS["rbf"].code, np.zeros((1, 64), np.float32))
    assert solve_ridge_systems(gram, np.arange(64), np.zeros(64), np.ones((4, 64))) is None


def test_many_targets_share_a_factorization_and_equal_kernel_ridge():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(250, 3)), rng.normal(size=(250, 12))
    with mock.patch("streamsvm.svm.problem.solve_ridge_systems", wraps=solve_ridge_systems) as solve:
        model = StreamSVR(scaling=None, kernel="rbf", C=20, gamma=0.5, tol=1e-5).fit(X, y)
    assert solve.call_count == 1
    expected = KernelRidge(alpha=1 / 40, kernel="rbf", gamma=0.5).fit(X, y)
    np.testing.assert_allclose(model.predict(X + 0.1), expected.predict(X + 0.1), atol=1e-3)
