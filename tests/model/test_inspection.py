"""Rules, owners and importances, checked against each other and against known functions."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

from streamsvm import StreamSVR


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 3000
    X = pd.DataFrame(
        {
            "time": 1.7e9 + rng.uniform(0, 100, n),
            "size": np.where(rng.random(n) < 0.3, np.nan, rng.normal(0, 1e-4, n)),
            "count": rng.integers(0, 6, n),
            "kind": rng.choice(["a", "b", "c", None], n),
            "town": rng.integers(0, 40, n).astype(str),
            "noise": rng.normal(size=n),
        }
    )
    y = np.sin((X["time"] - 1.7e9) / 15) + (1e4 * X["size"]).fillna(2) + X["count"] / 3 + (X["kind"] == "b")
    return X, y + X["town"].astype(int) % 3


def evaluate_rule(X, rule):
    """Parse a rule's text and evaluate it on the rows of X."""
    is_satisfied = np.ones(len(X), bool)
    for condition in rule.split(" and "):
        if actual := re.fullmatch(r"(\w+) (not in|in) \{(.*)\}", condition):
            levels = ast.literal_eval(f"[{actual[3].replace('missing', repr('?'))}]")
            is_satisfied &= X[actual[1]].fillna("?").isin(levels) == (actual[2] == "in")
        elif actual := re.fullmatch(r"(\w+) is (not )?missing", condition):
            is_satisfied &= X[actual[1]].isna() != bool(actual[2])
        elif actual := re.fullmatch(r"\((.*?([a-z]{2,}).*) or missing\)", condition):
            is_satisfied &= X.eval(actual[1]) | X[actual[2]].isna()
        else:
            is_satisfied &= X.eval(condition.replace("·", "*"))
    return np.asarray(is_satisfied)


@pytest.mark.parametrize(("scaling", "n_partitions"), [("standard", 1), ("standard", 2), ("learned", 1)])
def test_rule_holds_for_exactly_the_rows_its_region_owns(data, scaling, n_partitions):
    X, y = data
    model = StreamSVR(effort="fast", scaling=scaling, region_size=64, n_partitions=n_partitions).fit(X[:2000], y[:2000])
    owners = model.apply(X).reshape(len(X), n_partitions)
    rules = [model.describe_region(region) for region in range(len(model.regions_))]
    for region, rule in enumerate(rules):
        np.testing.assert_array_equal(evaluate_rule(X, rule), (owners == region).any(axis=1), rule)
    assert all(words in " ".join(rules) for words in ("time <=", "is missing", "town in"))


@pytest.mark.parametrize("n_partitions", [1, 2])
def test_training_rows_are_routed_to_the_regions_that_own_them(data, n_partitions):
    """Without the towns, whose effects are out-of-fold in training."""
    X, y = data[0][:2000].drop(columns="town"), data[1][:2000]
    model = StreamSVR(effort="fast", region_size=64, n_partitions=n_partitions).fit(X, y)
    np.testing.assert_array_equal(np.bincount(model.apply(X).ravel()), model.regions_["n_owned"])


@pytest.mark.parametrize("scaling", ["standard", "learned"])
def test_voronoi_rules(data, scaling):
    X, y = data[0][["count", "noise"]], data[1]
    model = StreamSVR(regions="voronoi", region_size=400, scaling=scaling, effort="fast").fit(X, y)
    encoder = model._fitted_predictor.model.encoder
    names = "warped_" + X.columns[encoder.columns["source"]]
    table = X.assign(**dict(zip(names, encoder.encode_rows(X.to_numpy()).T, strict=True)))
    assert len(model.regions_) > 5
    for region in range(len(model.regions_)):
        rule = re.sub(r"warp\((\w+)\)", r"warped_\1", model.describe_region(region))
        np.testing.assert_array_equal(evaluate_rule(table, rule), model.apply(X) == region)


def test_point_satisfies_the_rule_of_its_box(data):
    X, y = data
    model = StreamSVR(regions=[{"count": (0, 3)}, {"count": (2, 5)}], region_size=500).fit(X, y)
    owners = model.apply(X)
    for region in np.unique(owners):
        assert evaluate_rule(X, model.describe_region(region))[owners == region].all()
        assert "count" in model.describe_region(region)


def test_one_region_is_everywhere(data):
    model = StreamSVR(region_size=100).fit(data[0][:100], data[1][:100])
    assert model.describe_region(0) == "everywhere"
    with pytest.raises(IndexError, match="regions 0 to 0"):
        model.describe_region(1)


def test_owners_have_weight(data):
    X, y = data
    model = StreamSVR(region_size=300).fit(X, y)
    weights = model.region_weights(X).toarray()
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    np.testing.assert_allclose(weights[np.arange(len(X)), model.apply(X)], weights.max(axis=1))


def test_importances_follow_the_slopes_of_a_plane():
    X = np.random.default_rng(0).uniform(size=(2000, 4))
    model = StreamSVR().fit(X * [1, 1000, 0.001, 1], X @ [6, 3, 1, 0])
    np.testing.assert_allclose(model.feature_importances_, [0.6, 0.3, 0.1, 0], atol=0.04)


def test_regions_are_described_in_the_targets_units(data):
    X, y = data
    small, large = (
        StreamSVR("epsilon_insensitive", region_size=500, C=[4, 16], effort="fast").fit(X, y * scale).regions_
        for scale in (1, 1024)
    )
    assert small["epsilon"].min() > 0
    for field in "epsilon", "target_scale", "validation_loss":
        np.testing.assert_allclose(large[field], 1024 * small[field])
