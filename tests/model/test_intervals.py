"""Prediction intervals, against the known quantiles of the noise."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from streamsvm import StreamSVR, load, load_predictor
from streamsvm.cli import main


def make_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (row_count, 2))
    means, deviations = 2 * np.sin(3 * X[:, 0]) + X[:, 1], np.where(X[:, 1] > 0, 0.4, 0.1)
    return X, rng.normal(means, deviations), means, deviations


@pytest.fixture(scope="module")
def model():
    return StreamSVR().fit(*make_data(2500)[:2])


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_bounds_follow_the_local_noise(model, coverage):
    X, _, means, deviations = make_data(2000, seed=1)
    bounds = model.predict_interval(X, coverage)
    probabilities = np.diff(norm.cdf(bounds, means[:, None], deviations[:, None]))[:, 0]
    assert probabilities.mean() == pytest.approx(coverage, abs=0.03)
    for deviation in 0.1, 0.4:
        expected_width = 2 * deviation * norm.ppf(0.5 + coverage / 2)
        assert np.median(np.diff(bounds)[deviations == deviation]) == pytest.approx(expected_width, rel=0.3)


def test_bounds_widen_in_a_gap_and_beyond_the_range():
    X, y, _, _ = make_data(1500)
    is_kept = np.abs(X[:, 0]) > 0.3
    model = StreamSVR().fit(X[is_kept], y[is_kept])
    inside, gap, outside = np.diff(model.predict_interval([[0.6, -0.5], [0, -0.5], [4, -0.5]]))[:, 0]
    assert gap > 1.5 * inside and outside > 3 * inside


@pytest.mark.parametrize(
    "parameters", [{}, {"loss": "pinball", "quantile": [0.1, 0.5]}, {"scaling": None}, {"loss": "gamma"}], ids=str
)
def test_coverage_on_pure_noise(parameters):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4000, 3)), rng.gamma(2, size=4000)
    lower, upper = StreamSVR(**parameters).fit(X[:1200], y[:1200]).predict_interval(X[1200:]).T
    assert np.mean((lower <= y[1200:]) & (y[1200:] <= upper)) == pytest.approx(0.9, abs=0.035)


def test_every_route_gives_the_same_bounds(model, tmp_path):
    X = 1.5 * make_data(50, seed=2)[0]
    expected = model.predict_interval(X, 0.8)
    model.save(tmp_path / "model.h5")
    np.save(tmp_path / "X.npy", X)
    for restored in (
        load(tmp_path / "model.h5"),
        load_predictor(tmp_path / "model.h5"),
        pickle.loads(pickle.dumps(model)),
    ):
        np.testing.assert_array_equal(restored.predict_interval(X, 0.8), expected)
    np.testing.assert_array_equal(model.predict_interval(X[:1], 0.8), expected[:1])
    options = f"{tmp_path}/X.npy -q --method predict_interval --coverage 0.8 -o {tmp_path}/bounds.csv"
    assert main(["predict", f"{tmp_path}/model.h5", *options.split()]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "bounds.csv")[["prediction_lower", "prediction_upper"]], expected)


def test_unsupported_coverages_are_rejected(model):
    X, y, _, _ = make_data(12)
    with pytest.raises(ValueError, match="between 0 and 1; got 90"):
        model.predict_interval(X, 90)
    with pytest.raises(ValueError, match="requires 19 held-out residuals, and this model has 12"):
        StreamSVR().fit(X, y).predict_interval(X)
    released = load(Path(__file__).parent / "saved" / "format-1" / "trend_regressor.model")
    with pytest.raises(ValueError, match="no held-out residuals"):
        released.predict_interval(np.zeros((1, released.n_features_in_)))


def test_standard_deviation_covers_68_percent_follows_the_noise_and_grows_with_distance(model, tmp_path):
    X, y, _, deviations = make_data(4000, seed=1)
    predictions, stds = model.predict(X, return_std=True)
    np.testing.assert_array_equal(predictions, model.predict(X))
    assert np.mean(np.abs(y - predictions) <= stds) == pytest.approx(0.68, abs=0.03)
    for deviation in 0.1, 0.4:
        assert np.median(stds[deviations == deviation]) == pytest.approx(deviation, rel=0.3)
    _, (inside, near, far) = model.predict([[0.5, -0.5], [2, -0.5], [50, -0.5]], return_std=True)
    assert inside < near <= far == pytest.approx(y.std(), rel=0.5)
    model.save(tmp_path / "model.h5")
    actual = load_predictor(tmp_path / "model.h5").predict(X[0].tolist(), return_std=True)
    np.testing.assert_array_equal(actual, [predictions[:1], stds[:1]])


@pytest.mark.parametrize("level_counts", [[2], [4, 3]], ids=str)
def test_discrete_features_have_the_intervals_of_their_cells(level_counts):
    rng = np.random.default_rng(0)
    X = rng.integers(level_counts, size=(4000, len(level_counts)))
    means, deviations = 5 * X[:, 0], 0.5 + 0.5 * X[:, -1]
    model = StreamSVR().fit(X, rng.normal(means, deviations))
    errors = (model.predict_interval(X) - means[:, None]) / deviations[:, None] - norm.ppf([0.05, 0.95])
    assert np.abs(errors).mean() < 0.15 and model.validation_score_ == pytest.approx(np.mean(deviations**2), rel=0.1)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_log_link_intervals_cover_small_and_large_means(loss):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (9000, 2))
    means = 0.7 * np.exp(2 * X[:, 1])
    y = rng.poisson(means) if loss == "poisson" else rng.gamma(3, means / 3)
    lower, upper = StreamSVR(loss).fit(X[:3000], y[:3000]).predict_interval(X[3000:]).T
    is_covered, is_large = (lower <= y[3000:]) & (y[3000:] <= upper), X[3000:, 1] > 0.5
    assert min(is_covered[is_large].mean(), is_covered[~is_large].mean()) > 0.86
    assert is_covered.mean() < (0.98 if loss == "poisson" else 0.94)  # a count's bounds are not integers


def test_later_validation_rows_give_intervals_as_narrow_as_split_conformal_ones():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.linspace(0, 10, 2600), rng.uniform(-2, 2, 2600)])
    y = 0.3 * X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(0, 0.3, len(X))
    model = StreamSVR().fit(X[:2000], y[:2000], X_val=X[2000::2], y_val=y[2000::2])
    X, y = X[2001::2], y[2001::2]
    lower, upper = model.predict_interval(X).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.05)
    assert np.mean(upper - lower) < 1.3 * np.ptp(np.quantile(y - model.predict(X), [0.05, 0.95]))
