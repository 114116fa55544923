"""groups, X_val and validation_score_."""

import numpy as np
import pandas as pd
import pytest
from faults.harness import lower_thresholds
from scipy import sparse
from sklearn import config_context, metrics
from sklearn.model_selection import GroupKFold, cross_validate

from streamsvm import StreamSVC, StreamSVR, load, open_source
from streamsvm.cli import main


def make_clustered_rows(seed, group_count=100, group_size=12):
    """`marker` identifies a group, whose effect of variance 1 is unpredictable for a new group."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(group_count), group_size)
    X = pd.DataFrame({"marker": rng.normal(size=group_count)[groups], "x": rng.normal(size=len(groups))})
    return X, X["x"].to_numpy() + rng.normal(size=group_count)[groups] + rng.normal(0, 0.1, len(groups)), groups


def make_rows(seed, row_count):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-2, 2, (row_count, 3)), columns=["a", "b", "c"])
    return X, 50 + 10 * np.sin(2 * X["a"].to_numpy()) + rng.normal(0, 3, row_count)


def test_groups_give_the_error_on_new_groups():
    (X, y, groups), (X_test, y_test, _) = make_clustered_rows(0), make_clustered_rows(1, 1000, 2)
    grouped, ungrouped = StreamSVR().fit(X, y, groups=groups), StreamSVR().fit(X, y)
    error, ungrouped_error = (metrics.mean_squared_error(y_test, m.predict(X_test)) for m in (grouped, ungrouped))
    assert grouped.validation_score_ == pytest.approx(error, rel=0.3)
    assert ungrouped.validation_score_ < 0.5 * ungrouped_error
    assert error < 0.85 * ungrouped_error
    lower, upper = grouped.predict_interval(X_test).T
    assert np.mean((lower <= y_test) & (y_test <= upper)) > 0.8


def test_two_groups_suffice():
    X, y = make_rows(0, 1200)
    assert StreamSVR().fit(X, y, groups=np.arange(1200) < 500).validation_score_ == pytest.approx(9, rel=0.2)


def test_wide_sparse_rows_take_x_val():
    X = sparse.random_array((400, 600), density=0.02, format="csr", rng=0)
    y = X[:, :100].sum(axis=1)
    model = StreamSVR().fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    expected = metrics.mean_squared_error(y[300:], model.predict(X[300:]))
    assert model.validation_score_ == pytest.approx(expected, rel=1e-4)


def test_group_column_of_a_file_equals_the_array(tmp_path):
    X, y, groups = make_clustered_rows(0, 30)
    labels = np.where(y > 0, "high", "low")
    X.assign(label=labels, site=groups).to_parquet(tmp_path / "rows.parquet")
    source = open_source(tmp_path / "rows.parquet", y="label", exclude=["site"])
    expected = StreamSVC().fit(X, labels, groups=groups).predict_proba(X)
    np.testing.assert_array_equal(StreamSVC().fit(source, groups="site").predict_proba(X), expected)
    arguments = f"fit {tmp_path}/rows.parquet --classify --y label --exclude site --groups site -o {tmp_path}/model.h5"
    assert main(arguments.split()) == 0
    np.testing.assert_array_equal(load(tmp_path / "model.h5").predict_proba(X), expected)


def test_groups_are_routed():
    X, y, groups = make_clustered_rows(0, 20)
    with config_context(enable_metadata_routing=True):
        model = StreamSVR().set_fit_request(groups=True)
        result = cross_validate(
            model, X, y, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True, return_indices=True
        )
    rows = result["indices"]["train"][0]
    expected = StreamSVR().fit(X.iloc[rows], y[rows], groups=groups[rows])
    np.testing.assert_array_equal(result["estimator"][0].predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("parameters", "metric", "keywords"),
    [
        ({}, metrics.mean_squared_error, {}),
        ({"loss": "huber"}, metrics.mean_absolute_error, {}),
        ({"loss": "pinball", "quantile": 0.8}, metrics.mean_pinball_loss, {"alpha": 0.8}),
        ({"loss": "tweedie"}, metrics.mean_tweedie_deviance, {"power": 1.5}),
        ({"regions": [{"a": (None, 0.5)}, {"a": (0, None)}], "n_partitions": 2}, metrics.mean_squared_error, {}),
    ],
)
def test_validation_score_is_the_loss_on_x_val(parameters, metric, keywords):
    (X, y), (X_val, y_val), weights = make_rows(0, 300), make_rows(1, 100), np.linspace(1, 3, 100)
    model = StreamSVR(**parameters).fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weights)
    expected = metric(y_val, model.predict(X_val), sample_weight=weights, **keywords)
    assert model.validation_score_ == pytest.approx(expected, rel=1e-4)


def test_validation_labels_may_lack_a_class():
    (X, y), (X_val, y_val) = make_rows(0, 1100), make_rows(1, 200)
    names = np.array(["a", "b", "c"])
    labels, validation_labels = names[np.digitize(y, [42, 52])], names[1 + (y_val > 52)]
    model = StreamSVC().fit(X, labels, X_val=X_val, y_val=validation_labels)
    expected = metrics.log_loss(validation_labels, model.predict_proba(X_val), labels=names)
    assert model.validation_score_ == pytest.approx(expected, rel=1e-4)


def test_validation_score_estimates_the_test_error():
    (X, y), (X_test, y_test) = make_rows(0, 2000), make_rows(1, 4000)
    model = StreamSVR().fit(X, y)
    assert model.validation_score_ == pytest.approx(metrics.mean_squared_error(y_test, model.predict(X_test)), rel=0.12)
    assert np.isnan(StreamSVR(scaling=None, kernel="rbf", C=1, gamma=1).fit(X[:50], y[:50]).validation_score_)


def test_x_val_decides_the_intervals_and_is_not_trained_on(tmp_path):
    (X, y), (X_val, y_val) = make_rows(0, 1200), make_rows(1, 600)
    y_val = y_val + 20 * np.sin(3 * X_val["b"].to_numpy())  # an effect that the training rows lack
    X.assign(y=y).to_parquet(tmp_path / "train.parquet")
    X_val.assign(y=y_val).to_parquet(tmp_path / "validation.parquet")
    StreamSVR(work_dir=tmp_path / "work").fit(X, y, X_val=X_val, y_val=y[:600])
    model = StreamSVR(work_dir=tmp_path / "work").fit(X, y, X_val=X_val, y_val=y_val)
    assert model.regions_["n_owned"].sum() == len(X)
    assert model.validation_score_ > 150
    X_test, y_test = make_rows(2, 2000)
    (lower, upper), y_test = model.predict_interval(X_test).T, y_test + 20 * np.sin(3 * X_test["b"].to_numpy())
    assert np.mean((lower <= y_test) & (y_test <= upper)) == pytest.approx(0.9, abs=0.06)
    arguments = f"fit {tmp_path}/train.parquet --regress --validation {tmp_path}/validation.parquet -o {tmp_path}/m.h5"
    assert main(arguments.split()) == 0
    assert load(tmp_path / "m.h5").validation_score_ == model.validation_score_


def test_invalid_arguments_are_named():
    X, y = make_rows(0, 100)
    for keywords, message in [
        ({"groups": np.zeros(100)}, "groups must have at least two"),
        ({"groups": np.arange(99)}, "inconsistent numbers of samples"),
        ({"groups": "site"}, "no column 'site'"),
        ({"y_val": y > 50}, "require X_val"),
        ({"refit": True}, "refit=True.*X_val is None"),
        ({"X_val": X}, "y_val"),
        ({"X_val": X[:10], "y_val": np.arange(10) % 2}, "X_val has 10 rows"),
        ({"X_val": X[["a"]], "y_val": y > 50}, "X_val.*lacks features"),
        ({"X_val": X, "y_val": np.arange(100) % 3}, "y_val: The label 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            StreamSVC().fit(X, (y > 50).astype(int), **keywords)


@pytest.mark.parametrize("estimator_class", [StreamSVR, StreamSVC])
def test_refit_trains_on_x_val_and_keeps_its_held_out_score(estimator_class):
    (X, y), (X_test, y_test) = make_rows(0, 1500), make_rows(1, 4000)
    y, y_test = (values if estimator_class is StreamSVR else values > 50 for values in (y, y_test))
    is_later, is_tested = X["a"] > 1, X_test["a"] > 1
    is_held_out = is_later | (X.index < 400)
    arguments = {"X": X[~is_held_out], "y": y[~is_held_out], "X_val": X[is_held_out], "y_val": y[is_held_out]}
    plain, refitted = (estimator_class().fit(**arguments, refit=refit) for refit in (False, True))
    assert (plain.provenance_["n_rows"], refitted.provenance_["n_rows"]) == (np.sum(~is_held_out), len(X))
    assert refitted.validation_score_ == pytest.approx(plain.validation_score_, rel=0.2)
    plain_error, error, expected_error = (
        1 - model.score(X_test[is_tested], y_test[is_tested])
        for model in (plain, refitted, estimator_class().fit(X, y))
    )
    assert error < 1.15 * expected_error < plain_error


def test_sampled_base_model_is_validated_on_every_fold_of_the_groups():
    (X, y, groups), (X_test, y_test, _) = make_clustered_rows(0, 500), make_clustered_rows(1, 2000, 2)
    y, y_test = (values + 4 * (frame["x"].to_numpy() % 1 > 0.5) for frame, values in ((X, y), (X_test, y_test)))
    with lower_thresholds():
        model = StreamSVR().fit(X, y, groups=groups)
    error = metrics.mean_squared_error(y_test, model.predict(X_test))
    assert error < 2 and model.validation_score_ == pytest.approx(error, rel=0.25)  # the groups' variance is 1
