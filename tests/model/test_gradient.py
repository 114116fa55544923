"""`predict_gradient` against central differences and a known derivative."""

import numpy as np
import pandas as pd
import pytest
from reference import KERNELS

from streamsvm import StreamSVR, load_predictor

UNITS = np.array([1.0, 20.0, 1e-3])  # of the features, so that the gradients must be in the user's units


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 3))
    X[:, 2] = np.exp(X[:, 2])  # which gets a warp
    y = np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + X[:, 1] + np.log(X[:, 2]) + rng.normal(0, 0.05, row_count)
    return X * UNITS, y


CASES = {
    "default": {"effort": "balanced", "region_size": "auto"},
    **{kernel: {"kernel": kernel, "C": 10, "gamma": 0.5} for kernel in KERNELS},
    "poly of degree 2": {"kernel": "poly", "C": 10, "gamma": 0.5, "degree": 2, "coef0": 0.3},
    "unscaled": {"kernel": "rbf", "C": 10, "gamma": 0.01, "scaling": None},
    "no base model": {"base_model": None},
    "voronoi": {"regions": "voronoi"},
    "boxes": {"regions": [{0: (None, 0.5)}, {0: (-0.5, None), 1: (None, 10)}, {0: (-0.5, None), 1: (-10, None)}]},
    "partitions": {"n_partitions": 2},
    "average": {"blend": "average"},
    "log link": {"loss": "gamma"},
    "quantiles": {"loss": "pinball", "quantile": [0.8, 0.2, 0.5], "C": 10},
    "multi-output": {},
    "periodic": {"periodic_features": {0: np.pi}},
    "coordinates": {"coordinates": (0, 1)},
    "constraint": {"monotonic_cst": [0, 0, 1]},
    "lower bound": {},
}


def compute_central_differences(predict, X, step):
    return np.stack(
        [(predict(X + shift) - predict(X - shift)) / (2 * shift.sum()) for shift in np.diag(step * UNITS)], -1
    )


@pytest.mark.parametrize("case", CASES)
def test_gradient_matches_central_differences_near_and_far_from_the_rows(case):
    X, y = make_rows(600, 0)
    y = {
        "log link": np.exp(y),
        "multi-output": np.column_stack([y, 9 - 50 * X[:, 0] ** 2]),
        "lower bound": y.clip(0),
    }.get(case, y)
    model = StreamSVR(**{"effort": "fast", "region_size": 150} | CASES[case]).fit(X, y)
    queries = np.vstack([make_rows(150, 1)[0], np.geomspace(1.2, 30, 100)[:, None] * make_rows(100, 2)[0]])
    actual, expected = model.predict_gradient(queries), compute_central_differences(model.predict, queries, 1e-6)
    assert actual.shape == expected.shape and np.abs(expected * UNITS).mean() > 0.05
    rounding_errors = 1e-8 * np.abs(model.predict(queries))[..., None]  # a log link extrapolates to large values
    is_close = (
        np.isclose(actual * UNITS, expected * UNITS, 1e-3, 1e-3 + rounding_errors).reshape(len(queries), -1).all(axis=1)
    )
    assert np.count_nonzero(~is_close) <= 1  # a difference may span a tree's step
    np.testing.assert_allclose(model.predict_gradient(queries[7:8]), actual[7:8], rtol=1e-9, atol=1e-9)


def test_gradient_of_a_smooth_function_is_within_one_percent(tmp_path):
    X, queries = (
        np.random.default_rng(0).uniform(-1, 1, (3000, 3)),
        np.random.default_rng(1).uniform(-0.9, 0.9, (300, 3)),
    )
    StreamSVR().fit(X, np.sin(3 * X[:, 0]) * X[:, 1] + np.exp(X[:, 2])).save(tmp_path / "model.h5")
    a, b, c = queries.T
    expected = np.column_stack([3 * np.cos(3 * a) * b, np.sin(3 * a), np.exp(c)])
    actual = load_predictor(tmp_path / "model.h5").predict_gradient(queries)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_categories_and_missing_values_have_no_slope_and_a_time_has_one_per_second():
    rng = np.random.default_rng(0)
    seconds, size = rng.uniform(0, 1000, 500), np.where(rng.random(500) < 0.2, np.nan, rng.random(500))
    X = pd.DataFrame(
        {"time": pd.to_datetime(1.7e9 + seconds, unit="s"), "size": size, "kind": rng.choice(["a", "b"], 500)}
    )
    model = StreamSVR(base_model=None).fit(X, seconds / 500 + np.nan_to_num(size) + (X["kind"] == "a"))
    expected = np.column_stack([np.ones(500), ~np.isnan(size), np.zeros(500)])
    actual = model.predict_gradient(X) * [500, 1, 1]
    assert not actual[expected == 0].any() and np.abs(actual - expected).mean() < 0.02
