"""One region's problem, with the base model's offsets in its objective."""

import numpy as np
import pytest
from reference import Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference

from streamsvm import StreamSVR
from streamsvm._utils.rows import RowLayout
from streamsvm.config import SvmConfig
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.losses import find_loss
from streamsvm.svm.problem import Hyperparameters, RegionSolver
from streamsvm.svm.task import Task


@pytest.mark.parametrize("loss", [Loss("squared_error"), Loss("pinball", level=0.3), Loss("logistic")], ids=str)
def test_region_with_offsets_is_the_svm_of_its_scaled_residuals(loss):
    X, y = make_sinusoidal_data(loss, 100)
    offsets, weights = 3 + X[:, 1], np.random.default_rng(0).uniform(0.5, 2, 100)
    rows = np.column_stack([X, y, offsets, weights, np.zeros(100)]).astype(np.float32)
    task, config = Task(find_loss(loss.name, False), 0, (loss.level,)), SvmConfig(c_values=(3.0,), tol=1e-5)
    solver = RegionSolver(task, config, RowLayout(3, 1, 1), np.empty((0, 0), np.float32), 1.0)
    fit = solver.fit_region(rows, Hyperparameters("rbf", 0.5, 3.0, offset_fraction=0.7), KernelCache(1 << 20))
    expansion, gram = fit.expansion, compute_kernel_matrix("rbf", 0.5, X, X)
    kernel = compute_kernel_matrix("rbf", 1, (X - expansion.centre) * expansion.scales, expansion.points.T)
    residuals = (y - 0.7 * offsets - expansion.intercepts) / fit.target_scale
    expected = fit.target_scale * gram @ solve_reference(loss, gram, residuals, 3.0 * weights)
    assert expected.std() > 0.3
    np.testing.assert_allclose(kernel @ expansion.coefficients[0], expected, atol=0.01)


@pytest.mark.parametrize("loss", ["squared_error", "expectile"])
def test_heavy_rows_that_nearly_coincide_do_not_make_the_solver_diverge(loss):
    """Their ridges are below the rounding error of the Gram matrix. The exact fit interpolates them."""
    rng = np.random.default_rng(0)
    X, weights = rng.random((200, 2), np.float32), np.ones(200)
    X[:6], weights[:6] = 0.5 + 1e-3 * X[:6], 1e7
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.05 * rng.normal(size=200) * (weights == 1)
    model = StreamSVR(loss, kernel="rbf", gamma=0.5, C=256, scaling="standard").fit(X, y, weights)
    assert model.regions_["gap"].max() <= 1e-3
    np.testing.assert_allclose(model.predict(X[:6]), y[:6], atol=1e-3)
