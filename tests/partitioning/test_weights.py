"""The weights of the composed predictor, for every kind of region."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from streamsvm import StreamSVR
from streamsvm.model.tree import OBLIQUE, get_cell

REGION_SIZE = 60
FIXED = {"loss": "squared_error", "kernel": "rbf", "C": 5, "gamma": 1, "scaling": None, "n_jobs": 1}
BOXES = [{0: (None, 0.4)}, {0: (-0.4, None), 1: (None, 0.3)}, {0: (-0.4, None), 1: (-0.3, None)}]
KINDS = list(product(["tree", "voronoi", "boxes"], ["smooth", "average"], [0, 1], [1, 3]))
X = np.random.default_rng(0).normal(size=(500, 2)).round(2)
Y = np.sin(2 * X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(0, 0.3, 500)
QUERY_POINTS = np.vstack([X, np.random.default_rng(2).normal(0, 2, (1500, 2))])

parametrize_region_kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind)))


@cache
def fit_cached_model(regions, blend, overlap, n_partitions):
    shape = {"blend": blend, "overlap": overlap, "n_partitions": n_partitions, "region_size": REGION_SIZE}
    return StreamSVR(regions=BOXES if regions == "boxes" else regions, **shape, **FIXED).fit(X, Y)


def compute_distances_beyond_reach(model, points):
    """How far each point lies outside each region, one split at a time."""
    forest, points = (
        model._fitted_predictor.model.regions.forest,
        model._fitted_predictor.model.encoder.encode_rows(points, np.float64),
    )
    columns = []
    for leaf in forest.leaves:
        cell, distances = get_cell(forest, leaf), np.zeros(len(points))
        for k, (split, side) in enumerate(zip(cell.nodes, cell.sides, strict=True)):
            projection = points @ cell.directions[k] if split["feature"] == OBLIQUE else points[:, split["feature"]]
            distances = np.maximum(distances, side * (split["threshold"] - projection) * split["steepness"])
        columns.append(distances - forest.nodes["reach"][leaf])
    return np.column_stack(columns)


@parametrize_region_kinds
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(arrays(float, (20, 2), elements=st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([0.4, -0.3])))
def test_weights_are_non_negative_and_sum_to_one_everywhere(kind, points):
    weights = fit_cached_model(*kind).region_weights(np.vstack([points, QUERY_POINTS[::10]]))
    assert (weights.data >= 0).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-12)


@parametrize_region_kinds
def test_weights_vanish_outside_their_region(kind):
    model = fit_cached_model(*kind)
    weights, outside = model.region_weights(QUERY_POINTS).toarray(), compute_distances_beyond_reach(model, QUERY_POINTS)
    assert not weights[outside > 1e-9].any()
    if kind[0] != "boxes":
        assert weights[outside < -1e-9].all()


@pytest.mark.parametrize("blend", ["smooth", "average"])
def test_the_users_boxes_have_weight_inside_themselves_only(blend):
    model = StreamSVR(regions=BOXES, blend=blend, region_size=len(X), **FIXED).fit(X, Y)
    points = QUERY_POINTS[len(X) :]
    (x, y), weights = points.T, model.region_weights(points).toarray()
    inside = np.column_stack([x < 0.4, (x > -0.4) & (y < 0.3), (x > -0.4) & (y > -0.3)])
    np.testing.assert_array_equal(weights > 0, inside)
    if blend == "average":
        np.testing.assert_allclose(weights, inside / inside.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("blend", ["smooth", "average"])
def test_the_predictor_is_the_weighted_sum_of_one_svm_for_each_box(blend):
    model = StreamSVR(regions=[{0: (None, 0.405)}, {0: (-0.405, None)}], blend=blend, region_size=len(X), **FIXED)
    single_region_model = StreamSVR(region_size=len(X), **FIXED)
    parts = [
        single_region_model.fit(X[rows], Y[rows]).predict(QUERY_POINTS) for rows in (X[:, 0] < 0.405, X[:, 0] > -0.405)
    ]
    weights = model.fit(X, Y).region_weights(QUERY_POINTS).toarray()
    np.testing.assert_allclose(model.predict(QUERY_POINTS), (weights * np.transpose(parts)).sum(axis=1), atol=0.01)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] != "boxes"], ids=str)
def test_fit_and_predict_route_alike_within_region_size(kind):
    model, (_, _, overlap, n_partitions) = fit_cached_model(*kind), kind
    owners, regions = model.apply(X).reshape(len(X), n_partitions), model.regions_
    np.testing.assert_array_equal(np.bincount(owners.ravel()), regions["n_owned"])
    assert regions["n_owned"].max() <= REGION_SIZE
    assert (regions["n_rows"] <= (1 + overlap) * regions["n_owned"]).all()
    weights = model.region_weights(X).toarray()
    owner_weights = np.take_along_axis(weights, owners, axis=1)
    assert owner_weights.all()
    if overlap == 0:
        np.testing.assert_allclose(owner_weights, 1 / n_partitions)
    if n_partitions > 1:
        assert len(np.unique(owners, axis=0)) > 1.5 * len(np.unique(owners[:, 0])), "the partitions are alike"


@pytest.mark.parametrize("regions", ["tree", "voronoi", "boxes"])
def test_smooth_weights_are_continuous_and_average_weights_are_not(regions):
    line = np.linspace([-1.5, -1.2], [1.5, 1.7], 20_000)
    smooth, average = (
        fit_cached_model(regions, blend, 1, 1).region_weights(line).toarray() for blend in ("smooth", "average")
    )
    assert np.abs(np.diff(smooth, axis=0)).max() < 0.02
    assert np.abs(np.diff(average, axis=0)).max() > 0.1


@pytest.mark.parametrize("regions", ["tree", "voronoi"])
def test_adjacent_floats_are_separated(regions):
    points = np.array([1, np.nextafter(np.float32(1), np.float32(2))], np.float32)[:, None]
    model = StreamSVR("pinball", regions=regions, region_size=20, overlap=0)
    model.fit(np.repeat(points, 15, axis=0), np.append(np.arange(15), 100 + np.arange(15)))
    assert len(set(model.apply(points))) == 2
    np.testing.assert_allclose(model.predict(points), [7, 107], atol=0.5)  # the quantile of 15 integers


def test_negative_zero_is_zero():
    points = np.resize([0.0, -0.0, -0.0, 1.0, -1.0], 50)[:, None]
    model = StreamSVR(region_size=2, **FIXED).fit(points, np.ones(50))
    assert model.regions_["n_owned"].sum() == 3
    assert model.apply([[0.0]]) == model.apply([[-0.0]])


@pytest.mark.parametrize("n_features", [1, 3])
def test_overlap_does_not_smooth_a_discontinuity(n_features):
    def compute_true_target(points):
        return np.sin(3 * points[:, 0]) + 10 * (points[:, 0] > 0.4)

    errors = []
    for rng in map(np.random.default_rng, range(3)):
        points, near = rng.random((3000, n_features)), rng.random((400, n_features))
        near[:, 0] = 0.4 + rng.uniform(0.003, 0.03, 400) * rng.choice([-1, 1], 400)
        y = compute_true_target(points) + rng.normal(0, 0.5, 3000)
        model = StreamSVR("pinball", region_size=500, overlap=1).fit(points, y)
        assert (model.regions_["n_rows"] > model.regions_["n_owned"]).any()
        errors.append(np.abs(model.predict(near) - compute_true_target(near)).mean())
    assert np.mean(errors) < 0.15
