"""The Poisson, gamma and Tweedie losses, against a dense Newton method and scikit-learn's deviances."""

import pickle

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance
from sklearn.metrics.pairwise import rbf_kernel

from streamsvm import StreamSVR, load
from streamsvm.cli import main

LOSS_POWERS = [("poisson", 1.0), ("gamma", 2.0), ("tweedie", 1.3)]


def make_data(power, row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (row_count, 2))
    means, exposures = np.exp(np.sin(3 * X[:, 0]) + X[:, 1]), rng.uniform(0.2, 2, row_count)
    counts = rng.poisson(means * exposures)
    y = counts / exposures if power == 1 else rng.gamma(2, means / 2) if power == 2 else rng.gamma(counts) / exposures
    return X, y, exposures, means


def create_model(loss, power, **parameters):
    return StreamSVR(loss, **({"power": power} if loss == "tweedie" else {}), **parameters)


def solve_dense_newton(kernel_matrix, y, costs, power):
    alpha = np.zeros(len(y))
    for _ in range(200):
        means = np.exp(kernel_matrix @ alpha)
        gradient = costs * (y - means) * means ** (1 - power)
        hessian = costs * ((power - 1) * y + (2 - power) * means) * means ** (1 - power)
        alpha += 0.2 * np.linalg.solve(np.eye(len(y)) + hessian[:, None] * kernel_matrix, gradient - alpha)
    return alpha


@pytest.mark.parametrize(("loss", "power"), LOSS_POWERS)
@pytest.mark.parametrize("cost", [0.1, 30.0])
def test_one_region_equals_the_dense_newton_solution(loss, power, cost):
    X, y, weights, _ = make_data(power, 120)
    X_new = make_data(power, 50, seed=1)[0]
    alpha = solve_dense_newton(rbf_kernel(X, gamma=2.0), y, cost * weights, power)
    model = create_model(loss, power, kernel="rbf", C=cost, gamma=2.0, scaling=None, tol=1e-5).fit(X, y, weights)
    np.testing.assert_allclose(np.log(model.predict(X_new)), rbf_kernel(X_new, X, gamma=2.0) @ alpha, atol=2e-3)
    assert model.regions_["gap"].max() <= 1e-5


@pytest.mark.parametrize(("loss", "power"), LOSS_POWERS)
def test_defaults_recover_the_mean_and_the_total(loss, power):
    X, y, weights, _ = make_data(power, 5000)
    X_new, _, _, means = make_data(power, 1000, seed=1)
    model = create_model(loss, power).fit(X, 1000 * y, weights)
    constant_deviance = mean_tweedie_deviance(means, np.full(len(means), means.mean()), power=power)
    assert mean_tweedie_deviance(means, model.predict(X_new) / 1000, power=power) < 0.03 * constant_deviance
    assert weights @ model.predict(X) == pytest.approx(1000 * weights @ y, rel=0.02)


def test_command_line_and_pickle_keep_the_link_and_the_power(tmp_path):
    X, y, _, _ = make_data(1.3, 200)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    options = f"--y {tmp_path}/y.npy --regress --loss tweedie --power 1.3 -q -o {tmp_path}/model.h5"
    assert main(["fit", f"{tmp_path}/X.npy", *options.split()]) == 0
    restored = pickle.loads(pickle.dumps(load(tmp_path / "model.h5")))
    assert restored.power == 1.3
    np.testing.assert_array_equal(restored.predict(X), StreamSVR("tweedie", power=1.3).fit(X, y).predict(X))


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"loss": "poisson"}, [1, -2, 3], "0 or more; the smallest is -2"),
        ({"loss": "gamma"}, [1, 0, 3], "above 0; the smallest is 0"),
        ({"loss": "tweedie"}, [0, 0, 0], "at least one target above 0"),
        ({"loss": "tweedie", "power": 3}, [1, 2, 3], "power must be a number from 1 to 2"),
        ({"loss": "poisson", "power": 1.2}, [1, 2, 3], "does not apply"),
    ],
)
def test_invalid_targets_and_powers_are_rejected(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        StreamSVR(**parameters).fit([[0], [1], [2]], y)
