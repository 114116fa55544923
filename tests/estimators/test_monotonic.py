"""`monotonic_cst` holds exactly, for every input."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lightgbm import LGBMRegressor
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamSVC, StreamSVR, load, load_predictor

SIGNS = [1, -1, 0, 0]
MODELS = {
    "default": StreamSVR(),
    "small regions": StreamSVR(region_size=100, n_partitions=2, effort="fast"),
    "poisson": StreamSVR("poisson", region_size=300, effort="fast"),
    "quantiles": StreamSVR("pinball", quantile=[0.2, 0.7], region_size=300, effort="fast"),
    "multi-output": StreamSVR(region_size=300, effort="fast"),
    "ordered rows": StreamSVR(effort="fast"),
    "classifier": StreamSVC(region_size=300),
    "hinge": StreamSVC("hinge", region_size=300, effort="fast"),
    "logistic": StreamSVC("logistic", region_size=300, effort="fast"),
}


def make_rows(row_count, seed, violation=0.0):
    """With a `violation`, the target falls and rises along the constrained features."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 4))
    means = np.tanh(2 * X[:, 0]) * (1.5 + np.sin(X[:, 2])) - (X[:, 1] > 0) + np.sin(2 * X[:, 2] + X[:, 3])
    means += violation * (np.sin(4 * X[:, 0] + X[:, 3]) + np.cos(3 * X[:, 1]) * X[:, 2])
    return X, means + rng.normal(0, 0.3, row_count), means


@cache
def fit_model(name):
    X, y, _ = make_rows(1200, 0, violation=0.7)
    X[::9, 0] = np.nan
    y = {
        "poisson": np.exp(y / 2).round(),
        "multi-output": np.column_stack([y, y + X[:, 2]]),
        "ordered rows": y + np.sin(np.arange(1200) / 30),
    }.get(name, y)
    model = MODELS[name].set_params(monotonic_cst=SIGNS)
    return model.fit(X, y > 0 if isinstance(model, StreamSVC) else y)


def assert_is_monotonic(predict, rows, values):
    """Replace each constrained feature of each row by the ascending `values`."""
    for feature in np.flatnonzero(SIGNS):
        grid = np.repeat(rows[:, None], len(values), axis=1)
        grid[:, :, feature] = values
        outputs = predict(grid.reshape(-1, 4)).reshape(len(rows), len(values), -1)
        assert (SIGNS[feature] * np.diff(outputs, axis=1)).min() >= 0


NUMBERS = st.floats(-3, 3) | st.floats(allow_nan=False, allow_infinity=False)


@pytest.mark.filterwarnings("ignore:.*counts as missing")
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(arrays(float, (4, 4), elements=NUMBERS | st.just(np.nan)), st.lists(NUMBERS, max_size=8))
def test_no_input_violates_a_constraint(name, rows, values):
    model = fit_model(name)
    predict = model.decision_function if isinstance(model, StreamSVC) else model.predict
    rows = np.vstack([rows, make_rows(20, len(values))[0]])
    assert_is_monotonic(predict, rows, np.sort([*values, *np.linspace(-2.2, 2.2, 60)]))
    assert np.ptp(predict(np.array([[-2, 2, 0, 0], [2, -2, 0, 0]])), axis=0).max() > 1


def test_constrained_model_is_as_accurate_as_constrained_lightgbm():
    errors, reference = [], LGBMRegressor(monotone_constraints=SIGNS, n_jobs=1, verbose=-1)
    for X, y, means in (make_rows(3000, seed) for seed in range(3)):
        models = (model.fit(X[:2000], y[:2000]) for model in (StreamSVR(monotonic_cst=SIGNS), reference))
        errors.append([root_mean_squared_error(means[2000:], model.predict(X[2000:])) for model in models])
    assert np.divide(*np.mean(errors, axis=0)) <= 1


def test_constraint_by_name_holds_after_a_file_fit_an_update_and_loading(tmp_path):
    X, y, _ = make_rows(900, 0, violation=0.7)
    table, constraints = pd.DataFrame(X, columns=list("abcd")).assign(y=y), {"b": -1, "a": 1}
    table[:880].to_parquet(tmp_path / "rows.parquet")
    model = StreamSVR(monotonic_cst=constraints, effort="fast", work_dir=tmp_path).fit(tmp_path / "rows.parquet")
    model.partial_fit(table[880:], "y").save(tmp_path / "model.h5")
    assert load(tmp_path / "model.h5").monotonic_cst == constraints
    assert_is_monotonic(load_predictor(tmp_path / "model.h5").predict, X[:50], np.linspace(-3, 3, 100))


def test_only_feature_may_be_constrained():
    X, y, _ = make_rows(500, 0, violation=1)
    predictions = StreamSVR(monotonic_cst=[1], region_size=100).fit(X[:, :1], y).predict(np.sort(X[:, :1], axis=0))
    assert np.diff(predictions).min() >= 0 and np.ptp(predictions) > 2


@pytest.mark.parametrize(
    ("parameters", "class_count", "message"),
    [
        ({}, 3, "regression or two classes"),
        ({"base_model": None}, 2, "acts through the base model"),
        ({"categorical_features": [0]}, 2, "not a numeric feature"),
        ({"periodic_features": {0: 24}}, 2, "more than once"),
    ],
)
def test_constraints_that_cannot_hold_are_refused(parameters, class_count, message):
    with pytest.raises(ValueError, match=message):
        StreamSVC(monotonic_cst=SIGNS, **parameters).fit(make_rows(60, 0)[0].round(), np.arange(60) % class_count)
