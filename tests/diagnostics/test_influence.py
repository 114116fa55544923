import numpy as np
import pytest
from reference import Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference

from streamsvm import StreamSVC, StreamSVR
from streamsvm.diagnostics import influence_bound, influence_function
from streamsvm.training import worker

FIXED = {"loss": "logistic", "kernel": "rbf", "C": 2.0, "gamma": 0.5, "scaling": None, "tol": 1e-6}
BOXES = [{0: (None, 0.5)}, {0: (-0.5, None)}]
ROW = np.array([[0.25, 1.0, -0.5]])
AT = np.vstack([ROW, make_sinusoidal_data(Loss("logistic"), 200, seed=1)[0]])
SHARE = 1e-4

either_task = pytest.mark.parametrize("loss", [Loss("logistic"), Loss("logistic", True)], ids=str)


def fit_estimator(loss, X, y, weights=None, **overrides):
    return (StreamSVC if loss.is_classification else StreamSVR)(**FIXED | overrides).fit(X, y, weights)


def compute_refit_derivative(loss, X, y, weights, added):
    """The change for each unit of weight added at ROW, with C lowered so that λ stays as it is."""
    C = FIXED["C"] * weights.sum() / (weights.sum() + added)
    models = (
        fit_estimator(loss, X, y, weights),
        fit_estimator(loss, np.vstack([X, ROW]), np.append(y, -1), np.append(weights, added), C=C),
    )
    before, after = (model.decision_function(AT) if loss.is_classification else model.predict(AT) for model in models)
    return (after - before) / added


def assert_close(actual, truth):
    assert np.abs(truth).max() > 1
    np.testing.assert_allclose(actual, truth, rtol=0, atol=0.02 * np.abs(truth).max())


@either_task
@pytest.mark.parametrize("share_of", ["region", "data"])
def test_influence_matches_refitting_with_a_small_contamination(loss, share_of):
    X, y = make_sinusoidal_data(loss, 100)
    X, y = np.vstack([X, X[:30], X[:20]]), np.concatenate([y, y[:30], -y[:20]])
    weights = np.random.default_rng(0).lognormal(0, 0.5, len(y))
    model = fit_estimator(loss, X, y, weights, regions=BOXES)
    rates = [
        compute_refit_derivative(loss, X[rows], y[rows], weights[rows], 0.02)
        * weights[rows | (share_of == "data")].sum()
        for rows in (X[:, 0] <= 0.5, X[:, 0] >= -0.5)
    ]
    actual = influence_function(model, X, y, weights, row=ROW, target=-1, at=AT, share_of=share_of)
    assert_close(actual, (model.region_weights(AT).toarray() * np.transpose(rates)).sum(axis=1))


def test_with_scaled_features_and_targets_influence_is_in_the_targets_units():
    loss = Loss("logistic")
    X, y = make_sinusoidal_data(loss, 100)
    y = 300 * y + 5000
    model = fit_estimator(loss, X, y, scaling="standard")
    scale, points = model.regions_["target_scale"][0], np.vstack([X, ROW]) / X.std(axis=0)
    targets, K = (np.append(y, 4000) - np.median(y)) / scale, compute_kernel_matrix("rbf", 0.5, points, points)
    before, after = (solve_reference(loss, K, targets, 2 * np.append([1 - s] * 100, 100 * s)) for s in (0, SHARE))
    truth = scale * compute_kernel_matrix("rbf", 0.5, AT / X.std(axis=0), points) @ (after - before) / SHARE
    assert_close(influence_function(model, X, y, row=ROW, target=4000, at=AT), model.regions_["slope"][0] * truth)


@pytest.mark.parametrize("level_count", [1, 60])
def test_with_a_learned_metric_and_a_base_model_influence_matches_a_refit_of_the_region(level_count, monkeypatch):
    """Many levels give the training rows out-of-fold effects, which the model's encoder does not reproduce."""
    loss, rng, samples = Loss("logistic"), np.random.default_rng(0), []
    X, y = make_sinusoidal_data(loss, 1200)
    codes, weights = rng.integers(level_count, size=len(y)), rng.uniform(0.5, 2, len(y))
    X, y = np.column_stack([X, codes]), y + rng.normal(size=level_count)[codes] + 2 * (X[:, 2] > 0)
    train_region = worker.train_region
    monkeypatch.setattr(worker, "train_region", lambda *args: samples.append(args[0]) or train_region(*args))
    settings = {"scaling": "learned", "regions": [{0: (None, -1)}, {0: (-1, None)}], "region_size": 1200, "n_jobs": 1}
    model = fit_estimator(loss, X, y, weights, categorical_features=[3], effort="fast", **settings)
    predictor, fitted = model._fitted_predictor, model._fitted_predictor.model
    assert not fitted.base_model.is_empty

    at, sample = X[X[:, 0] < -1.1][:40], min(samples, key=lambda sample: len(sample.target))
    summary, expansion = fitted.summaries[0], predictor.read_expansion(0)
    points = np.vstack([sample.features, fitted.encoder.encode(at)[0]])[:, expansion.columns] - expansion.centre
    points, row_count = points.astype(float) @ expansion.scales.T, len(sample.target)
    K = compute_kernel_matrix("rbf", 1.0, points, points[: row_count + 1])
    targets = np.append(sample.target, (-30 - fitted.target_centre) * fitted.target_factor)
    targets = (targets - expansion.intercepts[0]) / summary["target_scale"]
    fractions = sample.weights / sample.weights.sum(dtype=float)
    before, after = (
        solve_reference(loss, K[: row_count + 1], targets, 2 * summary["weight"] * np.append((1 - s) * fractions, s))
        for s in (0, SHARE)
    )
    unit = model.regions_["slope"][0] * model.regions_["target_scale"][0]
    actual = influence_function(model, X, y, weights, row=at[:1], target=-30, at=at)
    assert_close(actual, unit * K[row_count:] @ (after - before) / SHARE)


def test_prediction_clipped_to_zero_has_no_influence():
    X = np.linspace(-2, 2, 200)[:, None]
    model = fit_estimator(Loss("logistic"), X, y := 5.0 * (X[:, 0] > 0), scaling="standard", gamma=2)
    is_clipped = model.predict(X) == 0
    assert is_clipped.any()
    np.testing.assert_array_equal(influence_function(model, X, y, row=[[-1]], target=9, at=X) == 0, is_clipped)


@either_task
def test_on_defaults_influence_is_local_has_the_sign_of_the_residual_and_stays_below_its_bound(loss):
    X, y = make_sinusoidal_data(loss, 3000)
    X = X.round(1)
    model = (StreamSVC if loss.is_classification else StreamSVR)("logistic", region_size=200).fit(X, y)
    actual = influence_function(model, X, y, row=ROW, target=-1 if loss.is_classification else -1e7, at=AT)
    shared = model.region_weights(AT).toarray() @ model.region_weights(ROW).toarray()[0] > 0
    np.testing.assert_array_equal(actual != 0, shared)
    assert actual[0] < 0
    assert not shared.all()
    assert (np.abs(actual[shared]) < influence_bound(model, AT[shared])).all()


def test_other_rows_than_the_training_rows_are_rejected():
    X, y = make_sinusoidal_data(Loss("logistic"), 100)
    model = fit_estimator(Loss("logistic"), X, y)
    for rows in [(X[:90], y[:90]), (X + 1, y), (X, y[::-1]), (X, y, np.full(100, 3))]:
        with pytest.raises(ValueError, match="rows that the model was fitted to"):
            influence_function(model, *rows, row=ROW, target=0, at=AT)


@pytest.mark.parametrize(
    ("settings", "n_classes", "target", "message"),
    [
        ({"loss": "hinge"}, 2, 0, '"logistic" only'),
        ({"kernel": "linear"}, 2, 0, "bounded kernel"),
        ({"class_weight": "balanced"}, 2, 0, "class_weight"),
        ({}, 3, 0, "two classes"),
        ({}, 2, 5, "not one of the classes"),
    ],
)
def test_influence_rejects_what_the_theorem_does_not_cover(settings, n_classes, target, message):
    model = StreamSVC(**FIXED | settings).fit(AT, y := np.arange(len(AT)) % n_classes)
    with pytest.raises(ValueError, match=message):
        influence_function(model, AT, y, row=ROW, target=target, at=AT)
