"""The defaults on generated tables whose true function is known, each hard for a purely local model."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import r2_score, roc_auc_score, root_mean_squared_error

from streamsvm import StreamSVC, StreamSVR
from streamsvm.datasets import make_thesis_data
from streamsvm.svm.metric import project_region

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_classifier(X, y):
    return StreamSVC(n_jobs=1).fit(X, y)


def fit_regressor(X, y, sample_weight=None):
    return StreamSVR(n_jobs=1).fit(X, y, sample_weight)


def draw_labels(rng, probabilities):
    return rng.random(len(probabilities)) < probabilities


def compute_excess_log_loss(true_probabilities, predicted):
    """The mean Kullback-Leibler divergence of two classes."""
    truth = np.column_stack([1 - true_probabilities, true_probabilities])
    return (truth * np.log(truth / predicted)).sum(axis=1).mean()


def test_noise_categories_do_not_leak_the_target(rng):
    X = pd.DataFrame({"signal": rng.normal(size=8000)} | {name: rng.integers(800, size=8000) for name in "abc"})
    X, probabilities = X.astype(dict.fromkeys("abc", str)), expit(1.2 * X["signal"].to_numpy())
    model = fit_classifier(X[:6000], draw_labels(rng, probabilities[:6000]))
    assert compute_excess_log_loss(probabilities[6000:], model.predict_proba(X[6000:])) < 0.01


def test_levels_of_four_rows_keep_their_effects(rng):
    codes = rng.integers(1000, size=6000)
    X = pd.DataFrame({"size": rng.random(6000), "shop": codes.astype(str)})
    truth = X["size"] + rng.uniform(-2, 2, 1000)[codes]
    model = fit_regressor(X[:4000], truth[:4000] + rng.normal(0, 0.3, 4000))
    assert model.score(X[4000:], truth[4000:]) > 0.85


def test_rare_class_gets_its_fraction_of_the_probability(rng):
    X = rng.normal(size=(12_000, 4))
    probabilities = softmax(np.log([0.8, 0.17, 0.025, 0.005]) + 0.6 * X, axis=1)
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    predicted = fit_classifier(X, y).predict_proba(rng.normal(size=X.shape))
    np.testing.assert_allclose(predicted.mean(axis=0), np.bincount(y) / len(y), rtol=0.2)


def test_probabilities_have_no_floor(rng):
    X = rng.random((12_000, 3))
    model = fit_classifier(X, draw_labels(rng, np.where(X[:, 2] > 0.6, 0.004, 0.2 + 0.6 * X[:, 0])))
    assert 0.001 < model.predict_proba(X[X[:, 2] > 0.65])[:, 1].mean() < 0.012


def test_rare_noisy_class_is_ranked_nearly_as_by_its_true_probability(rng):
    X, X_test = rng.normal(size=(2, 25_000, 8))
    coefficients = np.array([0, 0, 0.9, 0, -0.7, 0, 0, 0.4])
    model = fit_classifier(X, draw_labels(rng, expit(X @ coefficients - 6)))
    assert np.corrcoef(model.decision_function(X_test[:3000]), X_test[:3000] @ coefficients)[0, 1] > 0.85


def test_few_separated_positives_are_ranked_first(rng):
    X, y = rng.normal(size=(60_000, 5)), np.arange(60_000) % 5000 == 17
    X_test, y_test = rng.normal(size=(2000, 5)), np.arange(2000) % 4 == 0
    X[y, 3:] -= 3
    X_test[y_test, 3:] -= 3
    assert roc_auc_score(y_test, fit_classifier(X, y).decision_function(X_test)) > 0.97


def test_near_duplicates_are_not_memorised(rng):
    entities, X_test = rng.normal(size=(2, 1000, 4))
    X = np.tile(entities, (6, 1)) + rng.uniform(-1e-3, 1e-3, (6000, 4))
    model = fit_classifier(X, np.tile(draw_labels(rng, expit(entities[:, 1])), 6))
    assert compute_excess_log_loss(expit(X_test[:, 1]), model.predict_proba(X_test)) < 0.05


@pytest.mark.parametrize("is_binary", [False, True])
def test_effect_in_half_a_percent_of_the_rows_is_learned(rng, is_binary):
    X = rng.random((10_000, 5))
    is_affected = X[:, 4] < 0.005
    X[:, 4] = ~is_affected if is_binary else X[:, 4]
    model = fit_regressor(X, np.cos(4 * X[:, 0]) + X[:, 1] - 4 * is_affected + rng.normal(0, 0.5, len(X)))
    affected, unaffected = (model.predict(np.column_stack([X[:500, :4], np.full(500, value)])) for value in (0, 1))
    assert np.mean(unaffected - affected) == pytest.approx(4, abs=1.2)


def test_repeated_row_does_not_take_over_the_fit(rng):
    X, X_test = np.vstack([rng.normal(size=(4000, 3)), np.zeros((60_000, 3))]), rng.normal(0, 0.6, (1000, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + np.append(rng.normal(0, 0.4, 4000), np.zeros(60_000))
    assert root_mean_squared_error(np.sin(2 * X_test[:, 0]) + X_test[:, 1], fit_regressor(X, y).predict(X_test)) < 0.15


@pytest.mark.parametrize("random_state", [0, 1])
def test_interaction_without_main_effects_is_found_among_noise_features(rng, random_state):
    X = rng.normal(size=(5000, 60))
    y = X[:, 7] * X[:, 41] > 0
    assert StreamSVC(n_jobs=1, random_state=random_state).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:]) > 0.9


@pytest.mark.parametrize("zero_fraction", [0, 0.8])
def test_total_of_skewed_costs_is_predicted_and_no_cost_is_negative(rng, zero_fraction):
    X, X_test = rng.normal(size=(2, 6000, 3))
    y = np.maximum(X[:, 0] + X[:, 2], 0) * rng.lognormal(0, 0.8, 6000) * (rng.random(6000) >= zero_fraction)
    predicted = fit_regressor(X, y).predict(X_test)
    assert predicted.sum() == pytest.approx(y.sum(), rel=0.1)
    assert predicted.min() >= 0


def test_one_outlier_does_not_move_other_predictions(rng):
    X = rng.normal(size=(4000, 2))
    y = (truth := X[:, 0] * X[:, 1]) + rng.normal(0, 0.3, len(X))
    y[np.abs(X).sum(axis=1).argmin()] = -20_000
    with pytest.warns(UserWarning, match="gross outliers"):
        model = fit_regressor(X, y)
    assert np.mean(np.abs(model.predict(X) - truth) > 1) < 0.01


def test_out_of_range_feature_leaves_the_effects_of_the_others(rng):
    X = rng.normal(size=(3000, 3))
    model = fit_regressor(X, np.cos(2 * X[:, 0]) + X[:, 2] + rng.normal(0, 0.2, len(X)))
    X[:, 2] = -50
    assert np.polyfit(np.cos(2 * X[:, 0]), model.predict(X), 1)[0] == pytest.approx(1, abs=0.3)


def test_weak_effects_of_many_features_are_learned(rng):
    X, coefficients = rng.normal(size=(14_000, 30)), rng.choice([-0.04, 0.04], 30)
    model = fit_regressor(X[:12_000], X[:12_000] @ coefficients + rng.normal(size=12_000))
    assert r2_score(X[12_000:] @ coefficients, model.predict(X[12_000:])) > 0.8


def test_heavy_weights_do_not_take_over_the_fit(rng):
    X = rng.normal(size=(12_000, 3))
    truth = np.sin(2 * X[:, 0]) + X[:, 1]
    model = fit_regressor(X[:10_000], truth[:10_000] + rng.normal(size=10_000), rng.lognormal(0, 2.5, 10_000))
    assert root_mean_squared_error(truth[10_000:], model.predict(X[10_000:])) < 0.35


@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_a_region_that_holds_two_distant_clusters_keeps_its_other_features(rng, scale):
    features = np.column_stack([rng.integers(2, size=500), rng.normal(size=(500, 2))]).astype(np.float32)
    projection = project_region(features, np.diag([scale, 0.1, 0.1]).astype(np.float32), 0.0, True)
    assert len(projection.coordinates) == 3
    assert projection.spreads.min() > 0.3 * projection.spreads.max()


@pytest.mark.parametrize(("row_count", "seed"), [(5000, 1), (10_000, 0)])
def test_large_effect_of_a_binary_feature_does_not_hide_the_smooth_effects(row_count, seed):
    X, truth = make_thesis_data(3000, random_state=99, noise=False)
    model = StreamSVR("pinball", base_model=None).fit(*make_thesis_data(row_count, random_state=seed))
    assert root_mean_squared_error(truth, model.predict(X)) < 1.2  # the target's standard deviation is 87


@pytest.mark.parametrize("seed", range(3))
def test_few_rows_of_many_features_give_no_false_confidence(seed):
    """The metric could fit the noise of these rows, which would then look predictable to the calibration."""
    rng = np.random.default_rng(seed)
    X, queries = rng.normal(size=(2, 300, 60))
    probabilities = StreamSVC(verbose=False).fit(X, rng.random(300) < 0.3).predict_proba(queries)[:, 1]
    assert np.abs(probabilities - 0.3).mean() < 0.08


def test_total_of_a_rare_class_holds_where_the_trees_fit_their_rows_closely(rng):
    X = rng.normal(size=(45_000, 12))
    probabilities = expit(0.8 * np.sin(2 * X).sum(axis=1) + X[:, 0] * X[:, 1] - 3.5)
    y = draw_labels(rng, probabilities[:15_000])
    predicted = StreamSVC(effort="fast", n_jobs=1).fit(X[:15_000], y).predict_proba(X[15_000:])[:, 1]
    expected = probabilities[15_000:].mean() * y.mean() / probabilities[:15_000].mean()
    assert predicted.mean() == pytest.approx(expected, rel=0.06)
