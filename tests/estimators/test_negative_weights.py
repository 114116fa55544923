"""Negative event weights: the model estimates the ratio of the classes' net densities."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamSVC, StreamSVR, load_predictor, open_source
from streamsvm._utils.rows import WEIGHT, RowLayout
from streamsvm.svm.negative_weights import cancel_negative_weights

SIGNAL, BACKGROUND, SUBTRACTED = (
    multivariate_normal(mean, variance) for mean, variance in [([1, 0], 1), ([0, 0], 1), ([0.6, 0], 0.55)]
)


def make_events(row_count, seed):
    """Return features, labels, weights and the true probability. 15% of the weights are negative.

    The background has rows of both signs from `SUBTRACTED`, which cancel. Ignoring the signs overstates it there.
    """
    rng = np.random.default_rng(seed)
    kinds = rng.choice(4, row_count, p=[0.35, 0.35, 0.15, 0.15])
    draws = np.array([density.rvs(row_count, rng) for density in (SIGNAL, BACKGROUND, SUBTRACTED, SUBTRACTED)])
    X = draws[kinds, np.arange(row_count)]
    return X, kinds == 0, np.where(kinds == 3, -1.0, 1.0), expit(SIGNAL.logpdf(X) - BACKGROUND.logpdf(X))


@pytest.mark.parametrize(
    "parameters", [{}, {"base_model": None}, {"loss": "logistic", "region_size": 500, "effort": "fast"}], ids=str
)
def test_probabilities_are_as_close_to_the_net_ratio_as_lightgbms(parameters):
    errors, (X_test, _, _, expected) = [], make_events(2000, 99)
    reference = LGBMClassifier(n_estimators=40, num_leaves=8, min_child_samples=100, n_jobs=1, verbose=-1)
    for X, y, weights, _ in (make_events(5000, seed) for seed in range(3)):
        models = (model.fit(X, y, weights) for model in (StreamSVC(n_jobs=1, **parameters), reference))
        errors.append([root_mean_squared_error(expected, model.predict_proba(X_test)[:, 1]) for model in models])
    error, reference_error = np.mean(errors, axis=0)
    assert error <= reference_error < 0.08  # absolute weights give 0.17


def test_file_gives_the_model_of_its_arrays_and_scores_use_the_signs(tmp_path):
    X, y, weights, _ = make_events(1500, 0)
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "w": weights}).to_parquet(tmp_path / "events.parquet")
    source = open_source(tmp_path / "events.parquet", sample_weight="w")
    (model := StreamSVC(region_size=300).fit(source)).save(tmp_path / "model.h5")
    scores = StreamSVC(region_size=300).fit(X, y, weights).decision_function(X)
    np.testing.assert_array_equal(load_predictor(tmp_path / "model.h5").decision_function(X), scores)
    assert model.score(source) == pytest.approx(weights @ ((scores > 0) == y) / weights.sum())
    false_rates, _, thresholds = model.roc_curve(source)
    expected = (scores[~y] >= thresholds[:, None]) @ weights[~y] / weights[~y].sum()
    np.testing.assert_allclose(false_rates, expected, atol=1e-9)


def test_cancellation_leaves_positive_weights_and_preserves_local_sums():
    rng = np.random.default_rng(0)
    clusters, labels = rng.integers([3, 2], size=(300, 2)).T
    weights = rng.uniform(0.5, 1.5, 300) * rng.choice([-1, 1], 300, p=[0.2, 0.8])
    rows = np.column_stack([100 * clusters + rng.random(300), labels, weights, 0 * labels]).astype(np.float32)
    kept = cancel_negative_weights(rows, rows[:, :1], RowLayout(1, 1))
    sums = np.bincount((2 * (kept[:, 0] // 100) + kept[:, 1]).astype(int), kept[:, WEIGHT])
    assert kept[:, WEIGHT].min() > 0
    np.testing.assert_allclose(sums, np.bincount(2 * clusters + labels, weights), rtol=1e-5)


def test_rows_that_cancel_exactly_give_finite_scores():
    X, y, _, _ = make_events(400, 0)
    far = X + 20
    model = StreamSVC(region_size=50).fit(np.vstack([X, far, far]), np.tile(y, 3), np.repeat([1, 1, -1], 400))
    assert np.isfinite(model.decision_function(np.vstack([X, far]))).all() and model.score(X, y) > 0.6


@pytest.mark.parametrize("negative_weight", [-1.0, -2.0])
def test_class_without_a_positive_total_and_a_regressor_are_refused(negative_weight):
    X, y = np.arange(200.0)[:, None], np.arange(200) % 2
    weights = np.where(np.arange(200) % 4 == 1, negative_weight, 1)
    with pytest.raises(ValueError, match=r"class 1 has a total sample_weight of -"):
        StreamSVC().fit(X, y, weights)
    with pytest.raises(ValueError, match="negative in row 1"):
        StreamSVR().fit(X, y, weights)
