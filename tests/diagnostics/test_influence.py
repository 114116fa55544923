"""The influence function against refits. It and the bounds are also checked on the regions of the default learner."""

import numpy as np
import pytest
from reference import Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference
from scipy.spatial.distance import cdist
from scipy.special import expit

from streamsvm import StreamSVC, StreamSVR
from streamsvm.diagnostics import influence_bound, influence_function, maxbias_bound
from streamsvm.svm.problem import RegionSolver

FIXED = {"loss": "logistic", "kernel": "rbf", "C": 2.0, "gamma": 0.5, "scaling": None, "tol": 1e-6}
BOXES = [{0: (None, 0.5)}, {0: (-0.5, None)}]
ROW = np.array([[0.25, 1.0, -0.5]])
AT = np.vstack([ROW, make_sinusoidal_data(Loss("logistic"), 200, seed=1)[0]])
FRACTION = 1e-4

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


def assert_close(actual, expected):
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.02 * np.abs(expected).max())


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
    before, after = (solve_reference(loss, K, targets, 2 * np.append([1 - s] * 100, 100 * s)) for s in (0, FRACTION))
    expected = scale * compute_kernel_matrix("rbf", 0.5, AT / X.std(axis=0), points) @ (after - before) / FRACTION
    assert_close(influence_function(model, X, y, row=ROW, target=4000, at=AT), model.regions_["slope"][0] * expected)


class ReferenceRegion:
    """Fits a model of one region, and solves that region's problem again by Newton's method, with all else fixed."""

    def __init__(self, monkeypatch, model, X, y, weights=None):
        calls, fit_region = [], RegionSolver.fit_region
        monkeypatch.setattr(RegionSolver, "fit_region", lambda *args: calls.append(args) or fit_region(*args))
        self.model = model.set_params(region_size=len(X), n_jobs=1).fit(X, y, weights)
        solver, rows = calls[-1][:2]
        self.predictor, self.fitted = model._fitted_predictor, model._fitted_predictor.model
        (self.summary,), self.is_classifier = self.fitted.regions.summaries, isinstance(model, StreamSVC)
        self.points, self.y = solver.layout.get_features(rows), solver.layout.get_targets(rows)[:, 0].astype(float)
        self.offsets = self.fitted.combination.offset_fraction * solver.layout.get_offsets(rows).sum(axis=1)
        self.fractions = rows[:, -2] / rows[:, -2].sum(dtype=float)
        assert self.summary["kernel"] == b"hyperbolic"

    def compute_kernel(self, first, second):
        metric, smoothing = self.fitted.regions.metric.astype(float), self.fitted.regions.kernel_constants.smoothing
        return np.exp(smoothing - np.hypot(self.summary["gamma"] * cdist(first @ metric, second @ metric), smoothing))

    def predict(self, at, row, target, fraction):
        """Return the model's scores after `fraction` of the weight has moved to `row`."""
        combination, (centre, factor, _) = self.fitted.combination, np.ravel(self.fitted.target_scales)
        scale, intercept = self.summary["target_scale"], self.predictor.blender.read_expansion(0).intercepts[0]
        base = self.predictor.compute_base_scores(np.vstack([row, at]), self.fitted.base_model)[0]
        points = np.vstack([self.points, self.predictor.encode_rows(row)])
        offsets = (np.append(self.offsets, combination.offset_fraction * base[0]) + intercept) / scale
        y = np.append(self.y, (target - centre) * factor) / scale
        costs = self.summary["C"] * self.summary["weight"] * np.append((1 - fraction) * self.fractions, fraction)
        K = self.compute_kernel(points, points)
        alpha = solve_logistic(K, y, offsets, costs, self.is_classifier)
        local = scale * self.compute_kernel(self.predictor.encode_rows(at), points) @ alpha + intercept
        local += combination.offset_fraction * base[1:]
        near = combination.base_weight * base[1:] + combination.region_weight * local + combination.intercepts[0]
        terms = self.predictor.compute_terms(at)
        return (terms.far[0] + np.interp(terms.supports, *combination.gate) * (near - terms.far[0])) / factor + centre


def solve_logistic(K, y, offsets, costs, is_classification):
    """Classes are 0 and 1."""

    def compute_objective(alpha):
        f, loss = K @ alpha, Loss("logistic", is_classification)
        return alpha @ f / 2 + costs @ loss.compute_loss(2.0 * (y > 0) - 1 if is_classification else y, offsets + f)

    alpha = np.zeros(len(y))
    for _ in range(200):
        p = expit(offsets + K @ alpha - (0 if is_classification else y))
        gradient, hessian = (p - (y > 0), p * (1 - p)) if is_classification else (2 * p - 1, 2 * p * (1 - p))
        step = np.linalg.solve(np.eye(len(y)) + (costs * hessian)[:, None] * K, -alpha - costs * gradient)
        if np.abs(K @ step).max() < 1e-9:
            return alpha + step
        while compute_objective(alpha + step) > compute_objective(alpha) * (1 + 1e-12):
            step /= 2
        alpha += step
    raise AssertionError("Newton's method did not converge")


def make_offset_data(loss, level_count, copy_count=1):
    """Feature 3 is a category. Feature 4 has a monotonic constraint, so it enters the regions only as an offset."""
    rng, (X, y) = np.random.default_rng(0), make_sinusoidal_data(Loss("logistic"), 450 // copy_count)
    codes, constrained = rng.integers(level_count, size=len(y)), rng.normal(size=len(y))
    X, y = np.column_stack([X, codes, constrained]), y + rng.normal(size=level_count)[codes] + 2 * constrained
    X, y = np.tile(X, (copy_count, 1)), np.tile(np.sign(y) if loss.is_classification else y, copy_count)
    parameters = {"categorical_features": [3], "monotonic_cst": {4: 1}, "effort": "fast"}
    return (StreamSVC if loss.is_classification else StreamSVR)("logistic", **parameters), X, y


@either_task
@pytest.mark.parametrize(("level_count", "copy_count"), [(1, 1), (30, 1), (30, 2)])
def test_with_offsets_and_a_gate_influence_and_bounds_match_a_refit(loss, level_count, copy_count, monkeypatch):
    """Many levels give the training rows out-of-fold effects, which the model's encoder does not reproduce."""
    model, X, y = make_offset_data(loss, level_count, copy_count)
    weights = np.tile(np.random.default_rng(1).uniform(0.5, 2, len(y) // copy_count), copy_count)
    target = -1 if loss.is_classification else -30
    region = ReferenceRegion(monkeypatch, model, X, y, weights)
    row = X[(y > 0).argmax()][None] + [0.1, 0, 0, 0, 0]
    at = np.vstack([row, X[:40], X[:40] * [3, 3, 3, 1, 1], X[:40] + np.array([0, 1e3, 1e3, 0, 0])])
    before = region.predict(at, row, target, 0)
    outputs = model.decision_function(at) if loss.is_classification else model.predict(at)
    np.testing.assert_allclose(outputs, before, atol=0.05 * before.std())
    assert region.offsets.any()

    actual, step = influence_function(model, X, y, weights, row=row, target=target, at=at), 1e-8
    assert_close(actual, (region.predict(at, row, target, step) - before) / step)
    assert (np.abs(actual) <= influence_bound(model, at)).all()
    with pytest.raises(ValueError, match="rows that the model was fitted to"):
        influence_function(model, X, y, 3 * weights, row=row, target=target, at=at)
    for fraction in 1e-6, 0.01, 0.4:
        assert (np.abs(region.predict(at, row, target, fraction) - before) <= maxbias_bound(model, fraction, at)).all()


def test_prediction_clipped_to_zero_has_no_influence():
    X = np.linspace(-2, 2, 200)[:, None]
    model = fit_estimator(Loss("logistic"), X, y := 5.0 * (X[:, 0] > 0), scaling="standard", gamma=2)
    is_clipped = model.predict(X) == 0
    assert is_clipped.any()
    np.testing.assert_array_equal(influence_function(model, X, y, row=[[-1]], target=9, at=X) == 0, is_clipped)


@either_task
def test_on_defaults_influence_is_local_has_the_sign_of_the_residual_and_stays_below_its_bound(loss):
    X, y = make_sinusoidal_data(loss, 1500)
    X = X.round(1)
    model = (StreamSVC if loss.is_classification else StreamSVR)("logistic", region_size=200).fit(X, y)
    actual = influence_function(model, X, y, row=ROW, target=-1 if loss.is_classification else -1e7, at=AT)
    shared = model.region_weights(AT).toarray() @ model.region_weights(ROW).toarray()[0] > 0
    np.testing.assert_array_equal(actual != 0, shared)
    assert actual[0] < 0
    assert not shared.all()
    assert (np.abs(actual[shared]) < influence_bound(model, AT[shared])).all()


def test_negative_weights_are_rejected():
    X, y = make_sinusoidal_data(Loss("logistic", True), 100)
    weights = np.where(np.arange(100) % 10, 1, -0.5)
    model = fit_estimator(Loss("logistic", True), X, y, weights)
    with pytest.raises(ValueError, match="negative sample weights"):
        influence_function(model, X, y, weights, row=ROW, target=1, at=AT)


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
