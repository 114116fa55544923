"""With scaling=None, one region and the default tol, a model is the minimiser of ½‖f‖² + C·ΣL."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from reference import KERNELS, LOSSES, Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference
from sklearn.exceptions import ConvergenceWarning

from streamsvm import StreamSVC, StreamSVR, load

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

AGREEMENT = 0.01
N_ROWS = 100
NEW = make_sinusoidal_data(LOSSES[0], 300, seed=1)[0]
VALUE_LOSSES = [loss for loss in LOSSES if not loss.is_classification]
LIPSCHITZ_LOSSES = [loss for loss in VALUE_LOSSES if loss.name not in ("squared_error", "expectile")]


def make_exact_model(loss, kernel="rbf", C=3.0, gamma=0.5, **overrides):
    settings = {"kernel": kernel, "C": C, "gamma": gamma, "scaling": None, "region_size": 10_000, **overrides}
    if loss.is_classification:
        return StreamSVC(loss.name, **settings)
    return StreamSVR(loss.name, quantile=loss.level, epsilon=loss.epsilon or "auto", **settings)


def compute_outputs(model, X):
    return model.decision_function(X) if isinstance(model, StreamSVC) else model.predict(X)


def compute_expected(loss, X, y, kernel="rbf", C=3.0, gamma=0.5):
    return compute_kernel_matrix(kernel, gamma, NEW, X) @ solve_reference(
        loss, compute_kernel_matrix(kernel, gamma, X, X), y, C
    )


def assert_agrees(actual, expected, unit=1.0):
    assert expected.std() > 5 * AGREEMENT * unit, "the solution is trivial"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=AGREEMENT * unit)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_every_loss_with_every_kernel(loss, kernel):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    model = make_exact_model(loss, kernel).fit(X, y)
    assert len(model.regions_) == 1
    assert_agrees(compute_outputs(model, NEW), compute_expected(loss, X, y, kernel))


@pytest.mark.parametrize(("degree", "coef0"), [(1, 2.0), (2, 0.0), (4, 0.5)])
@pytest.mark.parametrize("loss", [Loss("squared_error"), Loss("hinge", True)], ids=str)
def test_degree_and_coef0_shape_the_polynomial_kernel(loss, degree, coef0, tmp_path):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    gram, new_gram = (compute_kernel_matrix("poly", 0.3, A, X, coef0=coef0, degree=degree) for A in (X, NEW))
    make_exact_model(loss, "poly", gamma=0.3, degree=degree, coef0=coef0).fit(X, y).save(tmp_path / "model.h5")
    assert_agrees(compute_outputs(load(tmp_path / "model.h5"), NEW), new_gram @ solve_reference(loss, gram, y, 3.0))


@pytest.mark.parametrize(("C", "gamma"), [(0.1, 0.3), (1.0, 5.0), (100.0, 0.02), (100.0, 0.5), (1000.0, 2.0)])
@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_range_of_costs_and_widths(loss, C, gamma):
    X, y = make_sinusoidal_data(loss, N_ROWS, seed=2)
    model = make_exact_model(loss, C=C, gamma=gamma).fit(X, y)
    assert_agrees(compute_outputs(model, NEW), compute_expected(loss, X, y, C=C, gamma=gamma))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_weights_multiply_the_cost(loss):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    weights = np.random.default_rng(0).lognormal(1, 1, N_ROWS) * (np.arange(N_ROWS) >= 10)
    model = make_exact_model(loss).fit(X, y, sample_weight=weights)
    assert_agrees(compute_outputs(model, NEW), compute_expected(loss, X[10:], y[10:], C=3 * weights[10:]))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_duplicate_rows_and_points_with_several_targets(loss):
    X, y = make_sinusoidal_data(loss, 60)
    X, y = np.vstack([X, X[:30], X[:20]]), np.concatenate([y, y[:30], -y[:20]])
    assert_agrees(compute_outputs(make_exact_model(loss).fit(X, y), NEW), compute_expected(loss, X, y))


@pytest.mark.parametrize("loss", LOSSES[:3], ids=str)
def test_each_of_several_classes_against_the_rest(loss):
    X, values = make_sinusoidal_data(Loss("pinball"), N_ROWS)
    labels = np.digitize(values, [-1, 0, 1])
    scores = make_exact_model(loss).fit(X, labels).decision_function(NEW)
    for label in range(4):
        assert_agrees(scores[:, label], compute_expected(loss, X, np.where(labels == label, 1.0, -1.0)))


@pytest.mark.parametrize("name", ["pinball", "expectile"])
def test_several_levels_are_the_single_fits_put_in_order(name):
    X, y = make_sinusoidal_data(Loss(name), N_ROWS)
    model = make_exact_model(Loss(name)).set_params(quantile=[0.9, 0.1, 0.5]).fit(X, y)
    ordered = np.sort([compute_expected(Loss(name, level=level), X, y) for level in (0.1, 0.5, 0.9)], axis=0)
    assert_agrees(model.predict(NEW), ordered[[2, 0, 1]].T)


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (30, 0), (1, 100)])
@pytest.mark.parametrize("loss", VALUE_LOSSES, ids=str)
def test_targets_of_any_scale(loss, scale, shift):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    loss, y = loss._replace(epsilon=loss.epsilon * scale), y * scale + shift
    C = 3.0 * (scale if loss.name in ("pinball", "epsilon_insensitive") else 1) * (1 + shift)
    assert_agrees(
        make_exact_model(loss, C=C).fit(X, y).predict(NEW), compute_expected(loss, X, y, C=C), unit=min(scale, 1)
    )


@pytest.mark.parametrize("loss", LIPSCHITZ_LOSSES, ids=str)
def test_outlier_influence_is_independent_of_its_magnitude(loss):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    y[:2] = 100, -100  # the loss is linear beyond this, and the reference solver still converges
    expected = compute_expected(loss, X, y)
    y[:2] = 1e7, -1e7
    assert_agrees(make_exact_model(loss).fit(X, y).predict(NEW), expected)


def test_outlier_under_the_squared_loss_leaves_far_points_exact():
    loss = Loss("squared_error")
    X, y = make_sinusoidal_data(loss, N_ROWS)
    X[0], y[0] = 50, 1e7
    assert_agrees(make_exact_model(loss).fit(X, y).predict(NEW), compute_expected(loss, X, y))


@pytest.mark.parametrize("kernel", KERNELS[:4])
def test_features_far_from_zero(kernel):
    loss = Loss("pinball")
    X, y = make_sinusoidal_data(loss, N_ROWS)
    assert_agrees(
        make_exact_model(loss, kernel).fit(X + 1e8, y).predict(NEW + 1e8), compute_expected(loss, X, y, kernel)
    )


@pytest.mark.parametrize("C", [1e2, 1e5])
def test_logistic_on_separable_classes(C):
    loss, X = Loss("logistic", True), make_sinusoidal_data(LOSSES[0], N_ROWS)[0]
    y = np.sign(X[:, 0])
    assert_agrees(make_exact_model(loss, C=C).fit(X, y).decision_function(NEW), compute_expected(loss, X, y, C=C))


@pytest.mark.parametrize("name", ["pinball", "logistic"])
def test_non_convergence_emits_one_warning(name):
    X, y = make_sinusoidal_data(Loss(name), 120)
    with pytest.warns(ConvergenceWarning, match="2 of 2 regions stopped above tol") as caught:
        model = make_exact_model(Loss(name), C=1e9, gamma=1e-3, region_size=119).fit(X, y)
    assert len(caught) == 1
    assert (model.regions_["gap"] > model.tol).all()
    assert np.isfinite(model.predict(NEW)).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_on_a_processor_without_wide_vectors(tmp_path):
    """Nehalem has neither AVX nor fused multiply-add."""
    cpu = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    program = (
        "from test_exactness import *\n"
        "for loss, kernel in zip(LOSSES, KERNELS * 2): test_every_loss_with_every_kernel(loss, kernel)"
    )
    paths = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    subprocess.run([sys.executable, "-c", program], env=os.environ | cpu | paths, check=True)
    assert list(tmp_path.rglob("solver._run_coordinate_descent*")), "the solver was not compiled afresh"
