import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import LOSSES, Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference
from scipy.spatial.distance import cdist

from streamsvm import StreamSVC, StreamSVR
from streamsvm.diagnostics import influence_bound, influence_function, maxbias_bound, tree_error_bound

LIPSCHITZ = [loss for loss in LOSSES if loss.name not in ("squared_error", "expectile")]
BOXES = [{0: (None, 0.5)}, {0: (-0.5, None)}]
FIXED = {"kernel": "rbf", "C": 0.1, "gamma": 0.5, "scaling": None}
X, VALUES = make_sinusoidal_data(Loss("pinball"), 120)
CLASSES = np.sign(VALUES)
AT = make_sinusoidal_data(Loss("pinball"), 200, seed=1)[0]
LEFT, RIGHT = X[:, 0] <= 0.5, X[:, 0] >= -0.5


def make_estimator(loss, **overrides):
    if loss.is_classification:
        return StreamSVC(loss.name, **FIXED | overrides)
    return StreamSVR(loss.name, **{"quantile": loss.level, "epsilon": loss.epsilon or "auto"} | FIXED | overrides)


def compute_outputs(model, points):
    return model.decision_function(points) if isinstance(model, StreamSVC) else model.predict(points)


@pytest.mark.parametrize(("loss", "lipschitz"), list(zip(LIPSCHITZ, [1, 1, 1, 0.7, 0.5, 1], strict=True)), ids=str)
def test_bounds_are_the_theorems_sums(loss, lipschitz):
    model = make_estimator(loss, regions=BOXES).fit(X, CLASSES if loss.is_classification else VALUES)
    lambdas, fractions = 1 / (2 * 0.1 * np.array([LEFT.sum(), RIGHT.sum()])), np.array([0.1, 0.3])
    assert maxbias_bound(model, fractions) == pytest.approx(2 * lipschitz * (fractions / lambdas).sum())
    np.testing.assert_allclose(
        maxbias_bound(model, fractions, AT), 2 * lipschitz * model.region_weights(AT) @ (fractions / lambdas)
    )
    if loss.name == "logistic":
        assert influence_bound(model) == pytest.approx(2 * (1 / lambdas).sum())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    loss=st.sampled_from(LIPSCHITZ),
    kernel=st.sampled_from(["hyperbolic", "rbf", "laplacian", "matern12", "matern32"]),
    C=st.sampled_from([0.002, 0.05, 2.0]),
    gamma=st.sampled_from([0.01, 0.5]),
    count=st.integers(1, 30),
    target=st.sampled_from([-1e7, -3.0, 8.0, 1e7]),
    crowded=st.booleans(),
)
def test_no_contamination_moves_the_model_beyond_the_bound(loss, kernel, C, gamma, count, target, crowded):
    """Replaced rows stay in their boxes, so that λ stays as it is."""
    y, replaced = CLASSES if loss.is_classification else VALUES, np.arange(len(X)) < count
    bad_X, bad_y = X.copy(), np.where(replaced, np.sign(target) if loss.is_classification else target, y)
    if crowded:
        bad_X[replaced] = np.outer(RIGHT * 1.0 - LEFT, [1, 0, 0])[replaced]
    clean, bad = (make_estimator(loss, kernel=kernel, C=C, gamma=gamma, regions=BOXES) for _ in range(2))
    points = np.vstack([AT, bad_X[replaced]])
    change = np.abs(compute_outputs(clean.fit(X, y), points) - compute_outputs(bad.fit(bad_X, bad_y), points))
    fractions = [replaced[LEFT].mean(), replaced[RIGHT].mean()]
    bound = maxbias_bound(clean, fractions, points)
    assert (change <= bound + 1e-3).all()
    assert bound.max() <= maxbias_bound(clean, fractions)


@pytest.mark.parametrize(("scaling", "scale"), [(None, 1), ("standard", 1), ("standard", 1000)])
@pytest.mark.parametrize("loss", [Loss("pinball"), Loss("huber", epsilon=0.01)], ids=str)
def test_worst_case_reaches_half_the_bound_in_the_targets_units(loss, scaling, scale):
    """Under a flat kernel and a small C, a row that changes sides moves f by 2·C·Lip. The theorem allows twice that."""
    y, loss = VALUES * scale, loss._replace(epsilon=loss.epsilon * scale)
    y[:2] = 50 * scale, -50 * scale
    model = make_estimator(loss, C=1e-4, gamma=1e-6, scaling=scaling).fit(X, y)
    # The coefficient of a far row is at the end of its box, in the units of the predictions.
    fitted = model._fitted_predictor
    largest = np.abs(fitted.blender.read_expansion(0).coefficients).max() / fitted.model.target_scales.factors[0]
    largest *= fitted.model.combination.region_weight
    assert maxbias_bound(model, 1 / len(X)) == pytest.approx(4 * largest, rel=1e-5)
    if scaling is None:
        y[0] = -y[0]
        change = model.predict(AT) - make_estimator(loss, C=1e-4, gamma=1e-6).fit(X, y).predict(AT)
        np.testing.assert_allclose(change, maxbias_bound(model, 1 / len(X), AT) / 2, rtol=0.01)


def test_with_a_base_model_the_bound_covers_the_regions_term():
    """A row beyond the tube has the largest coefficient, and moves the prediction by a quarter of the bound."""
    rows, y = make_sinusoidal_data(Loss("pinball"), 1500)
    model = StreamSVR("pinball", C=1, region_size=1500, effort="fast").fit(rows, y + 3 * (rows[:, 2] > 0))
    predictor, fitted = model._fitted_predictor, model._fitted_predictor.model
    terms = [predictor.compute_region_scores(rows).scores[0], predictor.compute_base_scores(rows, fitted.base_model)[0]]
    slope = np.linalg.lstsq(np.transpose([*terms, np.ones(len(rows))]), model.predict(rows))[0][0]
    assert not fitted.base_model.is_empty and slope > 0
    largest = slope * np.abs(predictor.blender.read_expansion(0).coefficients).max()
    assert maxbias_bound(model, 1 / len(y)) == pytest.approx(4 * largest, rel=1e-4)


def test_a_model_without_svms_has_no_bound():
    """The regions see no feature that has a monotonic constraint, so here they have nothing to fit."""
    model = StreamSVC("logistic", monotonic_cst=[1, 1, 1]).fit(X, CLASSES)
    assert model.regions_["base_model_only"].all()
    for compute_bound in (
        lambda: maxbias_bound(model, 0.1),
        lambda: influence_bound(model, AT),
        lambda: influence_function(model, X, CLASSES, row=X[:1], target=1, at=AT),
        lambda: tree_error_bound(model, X, CLASSES),
    ):
        with pytest.raises(ValueError, match="has no SVM"):
            compute_bound()


def test_a_region_of_negative_net_weight_has_no_bound():
    model = make_estimator(Loss("hinge", True), regions=BOXES).fit(X, CLASSES, np.where(LEFT, -0.1, 9))
    with pytest.raises(ValueError, match="Region 0 has negative sample weights"):
        maxbias_bound(model, 0.1)


def test_several_partitions_share_the_weight():
    model = make_estimator(Loss("pinball"), region_size=40, overlap=0, n_partitions=3).fit(X, VALUES)
    assert maxbias_bound(model, 0.1) == pytest.approx(2 * 0.5 * 0.1 * 2 * 0.1 * len(X))


@pytest.mark.parametrize(
    ("settings", "contamination", "message"),
    [
        ({"loss": "squared_error"}, 0.1, "Lipschitz"),
        ({"kernel": "linear"}, 0.1, "bounded kernel"),
        ({}, 0.5, "below 0.5"),
        ({}, np.nan, "below 0.5"),
        ({}, [0.1, 0.1], "each of the 1 regions"),
    ],
)
def test_maxbias_rejects_what_the_theorem_does_not_cover(settings, contamination, message):
    with pytest.raises(ValueError, match=message):
        maxbias_bound(StreamSVR(**FIXED | {"loss": "epsilon_insensitive"} | settings).fit(X, VALUES), contamination)


def test_constant_region_is_rejected_only_where_it_has_weight():
    model = StreamSVR("epsilon_insensitive", regions=BOXES).fit(X, np.where(LEFT, 1.0, VALUES))
    assert maxbias_bound(model, 0.1, [[1, 0, 0]]) > 0
    for points in (None, [[0, 0, 0]]):
        with pytest.raises(ValueError, match="Region 0 is a constant"):
            maxbias_bound(model, 0.1, points)


def test_tree_bound_is_the_propositions_sum():
    loss, n = Loss("hinge", True), len(X)
    model = make_estimator(loss, C=1.0, region_size=50, overlap=0).fit(X, CLASSES)
    owners, total, n_regions = model.apply(X), 0.0, len(model.regions_)
    for region in range(n_regions):
        rows, y = X[owners == region], CLASSES[owners == region]
        K = compute_kernel_matrix("rbf", 0.5, rows, rows)
        alpha = solve_reference(loss, K, y, 1.0)
        total += alpha @ K @ alpha + np.square(loss.compute_loss(y, K @ alpha)).sum()
    expected = (total * np.log(n) ** 2 + n_regions * np.log(3 * n * n_regions**2) + np.log(1 / 0.01)) / n
    assert n_regions > 2
    assert tree_error_bound(model, X, CLASSES, delta=0.01) == pytest.approx(expected, rel=1e-3)


def test_calibration_does_not_enter_the_tree_bound():
    loss, (rows, y) = Loss("squared_error", True), make_sinusoidal_data(Loss("hinge", True), 400)
    model = make_estimator(loss, C=1.0, scaling="standard").fit(rows, y)
    expansion = model._fitted_predictor.blender.read_expansion(0)
    offset, K = expansion.intercepts[0], compute_kernel_matrix("rbf", 0.5, *[rows / rows.std(0)] * 2)
    alpha = solve_reference(loss, K, y - offset, 1.0)
    total = 2 * (alpha @ K @ alpha + offset**2) + np.square(Loss("hinge").compute_loss(y, offset + K @ alpha)).sum()
    assert model.regions_["slope"][0] > 1.5
    assert tree_error_bound(model, rows, y) == pytest.approx(
        (total * np.log(400) ** 2 + np.log(1200 / 0.05)) / 400, 0.02
    )


def test_tree_bound_is_that_of_the_stored_functions_with_rounded_points():
    rows, y = make_sinusoidal_data(Loss("hinge", True), 600)
    model = StreamSVC(base_model=None, region_size=200, overlap=0).fit(rows, y)
    predictor, owners, total = model._fitted_predictor, model.apply(rows), 0.0
    regions, region_count = predictor.model.regions, len(model.regions_)

    def compute_kernel(first, second):
        return np.exp(
            regions.kernel_constants.smoothing - np.hypot(cdist(first, second), regions.kernel_constants.smoothing)
        )

    for region in range(region_count):
        stored = predictor.blender.read_expansion(region)
        support, (alpha,), (intercept,) = stored.points.T, stored.coefficients, stored.intercepts
        points = (predictor.encode_rows(rows[owners == region]) @ regions.metric - stored.centre) * stored.scales
        slacks = Loss("hinge").compute_loss(y[owners == region], intercept + compute_kernel(points, support) @ alpha)
        total += (1 + (intercept != 0)) * (alpha @ compute_kernel(support, support) @ alpha + intercept**2)
        total += slacks @ slacks
        assert regions.starts[region + 1] - regions.starts[region] < support.size + len(alpha)  # less than float32
    expected = (total * np.log(600) ** 2 + region_count * np.log(3 * 600 * region_count**2) + np.log(20)) / 600
    assert set(model.regions_["kernel"]) == {"hyperbolic"}
    assert tree_error_bound(model, rows, y) == pytest.approx(expected, rel=1e-3)


def test_tree_bound_ranks_signal_before_noise():
    def compute_bound(y):
        return tree_error_bound(StreamSVC("hinge", scaling="standard", C=1, region_size=50, overlap=0).fit(X, y), X, y)

    assert 3 * compute_bound(X[:, 0] > 0) < compute_bound(np.random.default_rng(0).permutation(CLASSES))


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, np.arange(len(X)) % 3, "two classes"),
        ({"overlap": 1}, CLASSES, "overlap=0"),
        ({"regions": "voronoi"}, CLASSES, "tree"),
        ({"regions": BOXES}, CLASSES, "tree"),
        ({"n_partitions": 2}, CLASSES, "n_partitions=1"),
        ({"kernel": "poly"}, CLASSES, "bounded kernel"),
    ],
)
def test_tree_bound_rejects_what_the_proposition_does_not_cover(settings, y, message):
    model = StreamSVC(**FIXED | {"region_size": 50, "overlap": 0} | settings).fit(X, y)
    with pytest.raises(ValueError, match=message):
        tree_error_bound(model, X, y)


def test_tree_bound_needs_all_training_rows():
    with pytest.raises(ValueError, match="120 training rows"):
        tree_error_bound(StreamSVC(**FIXED).fit(X, CLASSES), X[:50], CLASSES[:50])
