"""loss="auto" estimates the mean, unless the target has gross outliers or noise with no mean."""

import numpy as np
import pytest

from streamsvm import StreamSVR, load

ROW_COUNT = 3000


def make_regressor(loss="auto", **parameters):
    return StreamSVR(loss, effort="fast", n_jobs=1, **parameters)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "draw_noise",
    [
        pytest.param(lambda rng: rng.lognormal(0, 2, ROW_COUNT), id="lognormal"),
        pytest.param(lambda rng: rng.pareto(1.5, ROW_COUNT), id="pareto"),
        pytest.param(lambda rng: (rng.random(ROW_COUNT) < 0.05) * rng.lognormal(7, 1.5, ROW_COUNT), id="zero_inflated"),
        pytest.param(lambda rng: rng.standard_t(4, ROW_COUNT), id="student"),
    ],
)
def test_skewed_targets_keep_the_squared_error(draw_noise, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 3))
    assert make_regressor().fit(X, np.exp(0.5 * X[:, 0]) * draw_noise(rng)).loss_ == "squared_error"


@pytest.mark.parametrize(("seed", "scaling"), [(0, "learned"), (1, "learned"), (2, "learned"), (0, "standard")])
@pytest.mark.parametrize("corruption", ["cauchy", "outliers"])
def test_noise_without_a_mean_and_gross_outliers_select_a_robust_loss(corruption, seed, scaling, tmp_path):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 3))
    expected = np.sin(2 * X[:, 0]) + X[:, 1]
    y = expected + 0.2 * (rng.standard_cauchy(ROW_COUNT) if corruption == "cauchy" else rng.normal(size=ROW_COUNT))
    if corruption == "outliers":
        y[:3] = 1e12
    with pytest.warns(UserWarning, match="huber"):
        model = make_regressor(scaling=scaling, region_size=200).fit(X, y)
    assert np.abs(model.predict(X) - expected).mean() < 0.2
    model.save(tmp_path / "model.h5")
    assert (model.loss, model.loss_, load(tmp_path / "model.h5").loss_) == ("auto", "huber", "huber")


@pytest.mark.filterwarnings("error::UserWarning")
def test_explicit_loss_is_never_replaced():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 2)), rng.standard_cauchy(500)
    assert make_regressor("squared_error").fit(X, y).loss_ == "squared_error"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("signal", ["rare effect", "noise-free product"])
def test_large_values_that_the_features_explain_are_not_outliers(signal, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT if signal == "rare effect" else 300, 2))
    is_affected = rng.random(len(X)) < 0.015
    y = X[:, 0] - 5000 * is_affected + rng.normal(size=len(X)) if signal == "rare effect" else X[:, 0] * X[:, 1]
    assert make_regressor().fit(np.column_stack([X, is_affected]), y).loss_ == "squared_error"
