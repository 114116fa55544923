"""The defaults against a reference model over several seeds, on tables whose true function is known.

Errors are measured against the true mean or probability, so they exclude the noise.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.interpolate import RBFInterpolator
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from streamsvm import StreamSVC, StreamSVR
from streamsvm.datasets import make_thesis_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SEEDS = range(3)
BOOSTING = {"n_jobs": 1, "verbose": -1}
CASES = []


class Problem(NamedTuple):
    """Labels are booleans, and `expected` is then the probability of True."""

    X: Any
    y: np.ndarray
    X_test: Any
    expected: np.ndarray
    weights: np.ndarray | None = None


def compare_with(reference, max_ratio=1.0, max_error=np.inf):
    """Register a problem: its error, averaged over the seeds, has both of these bounds."""

    def register_problem(make_problem):
        CASES.append(pytest.param(make_problem, reference, max_ratio, max_error, id=make_problem.__name__))
        return make_problem

    return register_problem


def measure_error(model, problem):
    """Return the RMSE, or for labels the mean Kullback-Leibler divergence."""
    model.fit(problem.X, problem.y, **({} if problem.weights is None else {"sample_weight": problem.weights}))
    if problem.y.dtype != bool:
        return root_mean_squared_error(problem.expected, model.predict(problem.X_test))
    expected = np.column_stack([1 - problem.expected, problem.expected])
    return (expected * np.log(expected / model.predict_proba(problem.X_test).clip(1e-9))).sum(axis=1).mean()


def draw_labels(rng, probabilities):
    return rng.random(len(probabilities)) < probabilities


def split_rows(X, y, expected, count, weights=None):
    return Problem(X[:count], np.asarray(y[:count]), X[count:], np.asarray(expected[count:]), weights)


# A fully grown tree predicts the mean of each cell of discrete features.
@compare_with(DecisionTreeRegressor(), max_ratio=1.15)
def make_one_integer_column(rng):
    X = rng.integers(15, size=(2000, 1))
    expected = rng.normal(0, 3, 15)[X[:, 0]]
    return split_rows(X, expected + rng.normal(0, 0.5, len(X)), expected, 1500)


@compare_with(DecisionTreeClassifier(), max_ratio=1.15)
def make_grid_of_independent_probabilities(rng):
    X = rng.integers([10, 9], size=(7000, 2))
    expected = rng.uniform(0.1, 0.9, (10, 9))[*X.T]
    return split_rows(X, draw_labels(rng, expected), expected, 6000)


@compare_with(make_pipeline(OneHotEncoder(), LogisticRegression()))
def make_label_of_one_category(rng):
    codes = rng.integers(60, size=3000)
    y = (rng.permutation(60) < 25)[codes]
    return split_rows(pd.DataFrame({"machine": codes.astype(str)}), y, np.clip(y, 1e-9, 1 - 1e-9), 2000)


@compare_with(LGBMClassifier(**BOOSTING), max_error=0.01)
def make_noise_categories(rng):
    X = pd.DataFrame({"signal": rng.normal(size=8000)} | {name: rng.integers(800, size=8000) for name in "abc"})
    X, expected = X.astype(dict.fromkeys("abc", "category")), expit(1.2 * X["signal"].to_numpy())
    return split_rows(X, draw_labels(rng, expected), expected, 6000)


@compare_with(LGBMRegressor(**BOOSTING), max_error=0.46)  # an R² of 0.85
def make_levels_of_four_rows(rng):
    codes = rng.integers(1000, size=6000)
    X = pd.DataFrame({"size": rng.random(6000), "shop": pd.Categorical(codes)})
    expected = X["size"] + rng.uniform(-2, 2, 1000)[codes]
    return split_rows(X, expected + rng.normal(0, 0.3, 6000), expected, 4000)


@compare_with(LGBMClassifier(**BOOSTING), max_error=0.05)
def make_near_duplicates(rng):
    entities, X_test = rng.normal(size=(2, 1000, 4))
    X = np.tile(entities, (6, 1)) + rng.uniform(-1e-3, 1e-3, (6000, 4))
    return Problem(X, np.tile(draw_labels(rng, expit(entities[:, 1])), 6), X_test, expit(X_test[:, 1]))


@compare_with(LGBMRegressor(**BOOSTING), max_error=0.15)
def make_one_repeated_row(rng):
    X, X_test = np.vstack([rng.normal(size=(4000, 3)), np.zeros((60_000, 3))]), rng.normal(0, 0.6, (1000, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + np.append(rng.normal(0, 0.4, 4000), np.zeros(60_000))
    return Problem(X, y, X_test, np.sin(2 * X_test[:, 0]) + X_test[:, 1])


@compare_with(LGBMRegressor(**BOOSTING), max_error=0.35)
def make_heavy_weights(rng):
    X = rng.normal(size=(12_000, 3))
    expected = np.sin(2 * X[:, 0]) + X[:, 1]
    return split_rows(X, expected + rng.normal(size=len(X)), expected, 10_000, rng.lognormal(0, 2.5, 10_000))


@compare_with(RidgeCV(), max_ratio=1.25, max_error=0.098)  # an R² of 0.8
def make_weak_effects_of_many_features(rng):
    X = rng.normal(size=(14_000, 30))
    expected = X @ rng.choice([-0.04, 0.04], 30)
    return split_rows(X, expected + rng.normal(size=len(X)), expected, 12_000)


@compare_with(RidgeCV(), max_ratio=1.5)
def make_dense_linear_signal_of_few_rows(rng):
    X = rng.normal(size=(1000, 150))
    expected = X @ rng.choice([-0.1, 0.1], 150)
    return split_rows(X, expected + rng.normal(0, 0.2, len(X)), expected, 500)


@compare_with(LGBMRegressor(**BOOSTING))
def make_sentinel_in_most_rows(rng):
    X = np.column_stack([rng.uniform(0, 0.01, 3000), rng.normal(size=3000)])
    is_unknown = (rng.random(3000) < 0.75) & (np.arange(3000) < 2400)
    expected = np.where(is_unknown, 0, np.sin(900 * X[:, 0])) + 0.5 * X[:, 1]
    X[is_unknown, 0] = -9.99e9
    return split_rows(X, expected + rng.normal(0, 0.2, len(X)), expected, 2400)


@compare_with(LGBMRegressor(**BOOSTING))
def make_queries_with_a_rare_value_of_an_irrelevant_feature(rng):
    X = rng.uniform(-2, 2, (1800, 5))
    X[:, 3], X[20:1200, 4] = (np.arange(1800) < 4) | (np.arange(1800) >= 1200), np.nan
    expected = 3 * np.sin(X[:, 0] * X[:, 1]) + X[:, 2] ** 2
    return split_rows(X, expected + rng.normal(0, 0.5, len(X)), expected, 1200)


@compare_with(LGBMClassifier(**BOOSTING), max_ratio=1.1)
def make_later_rows_of_slowly_varying_features(rng):
    series = np.array([np.convolve(noise, np.ones(60), "valid") / 60**0.5 for noise in rng.normal(size=(5, 7059))]).T
    X, hidden = series[:, :4], series[:, 4]
    return split_rows(X, X[:, 2] - X[:, 3] + 1.7 * hidden > 0, expit(X[:, 2] - X[:, 3]), 4000)


@compare_with(SVR())
def make_gap_in_a_smooth_function(rng):
    X = rng.uniform(-4, 4, (500, 1))
    X, X_test = X[np.abs(X[:, 0]) > 0.8], np.linspace(-0.8, 0.8, 40)[:, None]
    return Problem(X, np.cos(1.2 * X[:, 0]) + rng.normal(0, 0.02, len(X)), X_test, np.cos(1.2 * X_test[:, 0]))


@compare_with(LGBMRegressor(**BOOSTING), max_ratio=0.4)
def make_signal_that_changes_at_every_time_step(rng):
    """The mean of the other sensors at a step has an error near 0.1."""
    steps, sensors = np.divmod(rng.permutation(12_000), 8)
    X, expected = np.column_stack([rng.normal(size=(12_000, 2)), sensors, steps]), rng.normal(size=1500)[steps]
    return split_rows(X, expected + rng.normal(0, 0.25, len(X)), expected, 11_000)


class QuinticSpline:
    def fit(self, X, y):
        self.predict = RBFInterpolator(X, y, kernel="quintic")


@compare_with(QuinticSpline())
def make_noise_free_smooth_function(rng):
    X = rng.random((1500, 3))
    expected = np.exp(X[:, 0] * X[:, 1]) * np.cos(3 * X[:, 2] + X[:, 0])
    return split_rows(X, expected, expected, 1000)


@pytest.mark.parametrize(("make_problem", "reference", "max_ratio", "max_error"), CASES)
def test_error_is_within_that_of_the_reference(make_problem, reference, max_ratio, max_error):
    problems = [make_problem(np.random.default_rng(seed)) for seed in SEEDS]
    model = (StreamSVC if problems[0].y.dtype == bool else StreamSVR)(n_jobs=1)
    error, reference_error = (
        np.mean([measure_error(one, problem) for problem in problems]) for one in (model, reference)
    )
    assert error <= min(max_ratio * reference_error, max_error), f"{error=:.4g}, {reference_error=:.4g}"


@pytest.fixture(params=SEEDS[:2])
def rng(request):
    """For the tests below, whose reference is a closed form."""
    return np.random.default_rng(request.param)


def fit_classifier(X, y):
    return StreamSVC(n_jobs=1).fit(X, y)


def fit_regressor(X, y, sample_weight=None):
    return StreamSVR(n_jobs=1).fit(X, y, sample_weight)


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


@pytest.mark.parametrize("is_binary", [False, True])
def test_effect_in_half_a_percent_of_the_rows_is_learned(rng, is_binary):
    X = rng.random((10_000, 5))
    is_affected = X[:, 4] < 0.005
    X[:, 4] = ~is_affected if is_binary else X[:, 4]
    model = fit_regressor(X, np.cos(4 * X[:, 0]) + X[:, 1] - 4 * is_affected + rng.normal(0, 0.5, len(X)))
    affected, unaffected = (model.predict(np.column_stack([X[:500, :4], np.full(500, value)])) for value in (0, 1))
    assert np.mean(unaffected - affected) == pytest.approx(4, abs=1.2)


def test_interaction_without_main_effects_is_found_among_noise_features(rng):
    X = rng.normal(size=(5000, 60))
    y = X[:, 7] * X[:, 41] > 0
    assert StreamSVC(n_jobs=1).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:]) > 0.9


@pytest.mark.parametrize("zero_fraction", [0, 0.8])
def test_total_of_skewed_costs_is_predicted_and_no_cost_is_negative(rng, zero_fraction):
    X, X_test = rng.normal(size=(2, 6000, 3))
    y = np.maximum(X[:, 0] + X[:, 2], 0) * rng.lognormal(0, 0.8, 6000) * (rng.random(6000) >= zero_fraction)
    predicted = fit_regressor(X, y).predict(X_test)
    assert predicted.sum() == pytest.approx(y.sum(), rel=0.1)
    assert predicted.min() >= 0


def test_one_outlier_does_not_move_other_predictions(rng):
    X = rng.normal(size=(4000, 2))
    y = (expected := X[:, 0] * X[:, 1]) + rng.normal(0, 0.3, len(X))
    y[np.abs(X).sum(axis=1).argmin()] = -20_000
    with pytest.warns(UserWarning, match="gross outliers"):
        model = fit_regressor(X, y)
    assert np.mean(np.abs(model.predict(X) - expected) > 1) < 0.01


def test_out_of_range_feature_leaves_the_effects_of_the_others(rng):
    X = rng.normal(size=(3000, 3))
    model = fit_regressor(X, np.cos(2 * X[:, 0]) + X[:, 2] + rng.normal(0, 0.2, len(X)))
    X[:, 2] = -50
    assert np.polyfit(np.cos(2 * X[:, 0]), model.predict(X), 1)[0] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("row_count", "seed"), [(5000, 1), (10_000, 0)])
def test_large_effect_of_a_binary_feature_does_not_hide_the_smooth_effects(row_count, seed):
    X, expected = make_thesis_data(3000, random_state=99, noise=False)
    model = StreamSVR("pinball", base_model=None).fit(*make_thesis_data(row_count, random_state=seed))
    assert root_mean_squared_error(expected, model.predict(X)) < 1.2  # the target's standard deviation is 87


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


@pytest.mark.parametrize("estimator_class", [StreamSVR, StreamSVC])
def test_weighted_total_includes_the_few_rows_that_hold_most_of_the_weight(rng, estimator_class):
    X, weights = rng.normal(size=(2500, 2)), np.where(np.arange(2500) % 50, 1.0, 100.0)
    y = np.where(weights > 1, 2.0, -2.0) + X[:, 1] + rng.normal(0, 0.5, len(X))
    y = y if estimator_class is StreamSVR else y > 0
    model = estimator_class(n_jobs=1).fit(X, y, weights)
    predicted = model.predict(X) if estimator_class is StreamSVR else model.predict_proba(X)[:, 1]
    assert np.average(predicted - y, weights=weights) == pytest.approx(0, abs=0.1 * np.std(y))


def test_row_that_repeats_often_gets_its_own_target(rng):
    X = rng.uniform(-1, 1, (1500, 2))
    y = X[:, 0] + rng.normal(0, 0.2, len(X))
    model = fit_regressor(np.vstack([X, np.full((15_000, 2), 0.5)]), np.append(y, np.full(15_000, -3.0)))
    assert model.predict([[0.5, 0.5]])[0] == pytest.approx(-3, abs=0.1)
    assert np.median(np.abs(model.predict(X) - X[:, 0])) < 0.1


def test_log_loss_on_fifty_rows_is_below_that_of_a_constant():
    for rng in map(np.random.default_rng, range(8)):
        X = rng.normal(size=(1050, 4))
        y = draw_labels(rng, expit(2.5 * X[:, 3]))
        probabilities = fit_classifier(X[:50], y[:50]).predict_proba(X[50:])
        assert -np.log(np.where(y[50:], probabilities[:, 1], probabilities[:, 0])).mean() < np.log(2)


def test_rare_flags_with_large_effects_have_their_importance(rng):
    X = np.column_stack([rng.random((4000, 4)) < 0.004, rng.normal(size=(4000, 2))])
    y = X @ [-16, 16, -16, 16, 1, 0] + rng.normal(0, 0.1, len(X))
    spreads = X.std(axis=0) * [16, 16, 16, 16, 1, 0]
    np.testing.assert_allclose(fit_regressor(X, y).feature_importances_, spreads / spreads.sum(), atol=0.06)


def test_flags_that_vary_in_one_training_row_do_not_decide_the_predictions(rng):
    X, X_test = rng.normal(size=(2, 200, 2))
    flags = np.eye(200)[:, :20] * 0.7 + 0.1
    y, test_flags = X @ [2, -1] + rng.normal(0, 0.1, 200), rng.permutation(flags)
    predicted = fit_regressor(np.hstack([X, flags]), y).predict(np.hstack([X_test, test_flags]))
    errors = np.abs(predicted - X_test @ [2, -1])
    assert np.median(errors) < 0.1 and errors.max() < np.ptp(y)


def test_long_tail_of_a_feature_is_not_extrapolated(rng):
    X = np.exp(2 * (latent := rng.normal(size=(1000, 1))))
    model = fit_regressor(X, np.tanh(latent[:, 0]) + rng.normal(0, 0.1, len(X)))
    assert np.abs(model.predict(X.max() * np.array([[1], [2], [4]]))).max() < 1.5


def test_linear_kernel_extrapolates(rng):
    X, X_test = rng.random((400, 2)), np.array([[4, 0.5], [0.5, -9]])
    model = StreamSVR(kernel="linear").fit(X, X @ [3, -1] + rng.normal(0, 0.05, len(X)))
    np.testing.assert_allclose(model.predict(X_test), X_test @ [3, -1], atol=0.3)


def test_optimiser_with_default_steps_finds_the_minimum_of_a_surrogate(rng):
    X = rng.uniform(-1, 1, (400, 2))
    model = fit_regressor(X, -np.exp(-np.square(X - [0.3, -0.4]) @ [2, 1]))
    result = minimize(lambda point: model.predict([point])[0], [-0.5, 0.5], bounds=[(-1, 1)] * 2)
    np.testing.assert_allclose([*result.x, result.fun], [0.3, -0.4, -1], atol=0.02)
