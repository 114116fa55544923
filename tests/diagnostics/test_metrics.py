"""Streamed metrics against scikit-learn's and NumPy's, which see all rows at once."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from streamsvm import StreamSVC, StreamSVR
from streamsvm._utils.metrics import RunningMoments, RunningRoc, RunningSample, compute_probabilities
from streamsvm.diagnostics import evaluate


@pytest.fixture
def labelled_rows(monkeypatch):
    monkeypatch.setattr("streamsvm.serving.streaming.compute_block_row_count", lambda *_: 137)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    return X, X[:, 0] + rng.normal(0, 0.5, len(X)), rng.integers(0, 4, len(X))


def test_moments_are_accurate_with_large_mean():
    rng, moments = np.random.default_rng(0), RunningMoments()
    values, weights = rng.normal(size=1000), rng.random(1000) * (np.arange(1000) >= 100)
    for block in np.split(np.arange(1000), 10):
        moments.add(1e9 + values[block], weights[block])
    assert moments.mean - 1e9 == pytest.approx(np.average(values, weights=weights), abs=1e-6)
    assert moments.variance == pytest.approx(np.cov(values, aweights=weights, ddof=0), rel=1e-6)


def test_roc_with_ties_and_extreme_scores():
    scores, positive = np.array([-1e9, 0, 0, 0, 1, 1, 1e9]), np.array([0, 0, 1, 0, 1, 0, 1], bool)
    roc = RunningRoc()
    roc.add(scores, positive, np.ones(7))
    assert roc.area() == pytest.approx(metrics.roc_auc_score(positive, scores))
    assert 0 < roc.threshold(0.3) <= 1 < roc.threshold(0.2)


def test_sample_is_weighted_and_order_independent():
    sample, indices = RunningSample(2000), np.arange(300_000)
    for block in np.split(indices, 30):
        sample.add((block % 3).astype(float), block, -block)
    sampled, negated = sample.arrays
    assert len(set(sampled)) == 2000
    np.testing.assert_array_equal(negated, -sampled)
    np.testing.assert_allclose(np.bincount(sampled % 3) / 2000, [0, 1 / 3, 2 / 3], atol=0.04)
    assert sampled.mean() == pytest.approx(indices.mean(), rel=0.05)


def test_probabilities_preserve_sign_of_tiny_scores():
    assert compute_probabilities(np.array([[1e-30], [0.0], [-1e-30]])).argmax(axis=1).tolist() == [1, 0, 0]


def test_regression_metrics(labelled_rows):
    X, y, weights = labelled_rows
    model = StreamSVR("pinball", quantile=[0.1, 0.5, 0.9], region_size=200).fit(X[:700], y[:700])
    (low, middle, high), evaluation = model.predict(X).T, evaluate(model, X, y, weights)
    expected = {
        "rows": len(X),
        "r2": metrics.r2_score(y, middle, sample_weight=weights),
        "rmse": metrics.root_mean_squared_error(y, middle, sample_weight=weights),
        "constant_rmse": np.sqrt(np.cov(y, aweights=weights, ddof=0)),
        "predicted_over_actual": (weights @ middle) / (weights @ y),
        "mae": metrics.mean_absolute_error(y, middle, sample_weight=weights),
        "pinball_loss_0.9": metrics.mean_pinball_loss(y, high, alpha=0.9, sample_weight=weights),
        "share_below_0.1": np.average(y <= low, weights=weights),
        "coverage": np.average((low <= y) & (y <= high), weights=weights),
    }
    assert {name: evaluation.metrics()[name] for name in expected} == pytest.approx(expected)
    for region, error in enumerate(evaluation.region_errors.means):
        assert error == pytest.approx(np.average(np.abs(y - middle), weights=weights * (model.apply(X) == region)))


@pytest.mark.parametrize("bin_edges", [[0], [-1, 0, 1]])
def test_classification_metrics(labelled_rows, bin_edges):
    X, values, weights = labelled_rows
    y = np.array(list("abcd"))[np.digitize(values, bin_edges)]
    model = StreamSVC().fit(X[:700], y[:700])
    probabilities, evaluation = model.predict_proba(X), evaluate(model, X, y, weights)
    matches, scored_columns = y[:, None] == model.classes_, slice(1 if len(bin_edges) == 1 else 0, None)
    expected = {
        "rows": len(X),
        "accuracy": metrics.accuracy_score(y, model.predict(X), sample_weight=weights),
        "log_loss": metrics.log_loss(y, probabilities, sample_weight=weights),
        "auc": metrics.roc_auc_score(
            matches[:, scored_columns], probabilities[:, scored_columns], average="micro", sample_weight=weights
        ),
    }
    frequencies = np.average(matches, axis=0, weights=weights)
    expected["constant_accuracy"] = frequencies.max()
    expected["constant_log_loss"] = metrics.log_loss(y, np.tile(frequencies, (len(y), 1)), sample_weight=weights)
    expected["average_precision"] = metrics.average_precision_score(
        matches[:, scored_columns], probabilities[:, scored_columns], average="micro", sample_weight=weights
    )
    if len(bin_edges) == 1:
        expected["predicted_over_actual"] = (weights @ probabilities[:, 1]) / (weights @ matches[:, 1])
    assert evaluation.metrics() == pytest.approx(expected, abs=1e-4)
    confusion = metrics.confusion_matrix(y, model.predict(X), sample_weight=weights)
    np.testing.assert_array_equal(evaluation.confusion[:-1], confusion)


def test_calibration_bins(labelled_rows):
    X, y = labelled_rows[0], labelled_rows[1] > 0
    model = StreamSVC().fit(X[:700], y[:700])
    evaluation = evaluate(model, X, y)
    expected = calibration_curve(y, model.predict_proba(X)[:, 1], n_bins=10, strategy="uniform")
    np.testing.assert_allclose(
        [evaluation.observed_frequencies.means, evaluation.predicted_probabilities.means], expected
    )


def test_unseen_labels(labelled_rows):
    X, y = labelled_rows[0], np.digitize(labelled_rows[1], [-1, 0, 1])
    model = StreamSVC().fit(X[y < 3], y[y < 3])
    assert evaluate(model, X, y).metrics()["accuracy"] == pytest.approx(np.mean(model.predict(X) == y))
    model.fit(X[y < 2], y[y < 2])
    assert "auc" not in evaluate(model, X[y == 1], y[y == 1]).metrics()
    with pytest.raises(ValueError, match="not one of the classes"):
        evaluate(model, X, y)


@pytest.mark.parametrize("from_file", [False, True])
def test_subgroups_match_pandas(labelled_rows, tmp_path, from_file):
    X, y, weights = labelled_rows
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = StreamSVR().fit(frame[:300], y[:300])
    frame["error"] = np.abs(y - model.predict(frame))
    frame["town"] = np.random.default_rng(1).choice(np.array(["x", "y", None]), len(X))
    frame["children"] = pd.array([None if k % 5 == 0 else k % 3 for k in range(len(X))], "Int64")
    frame["id"] = [f"row {k}" for k in range(len(X))]
    frame["y"], frame["weight"] = np.where(weights, y, np.nan), weights
    frame.to_parquet(tmp_path / "rows.parquet")

    def list_subgroups(column):
        rows = tmp_path / "rows.parquet" if from_file else frame
        return evaluate(model, rows, "y", "weight", by=column).subgroups.list_subgroups()

    weighted = frame[weights > 0]
    edges = [-np.inf, *np.sort(weighted["a"])[np.arange(1, 10) * len(weighted) // 10], np.inf]
    for column, keys in {"town": "town", "children": "children", "a": pd.cut(weighted["a"], edges)}.items():
        expected = [
            (len(rows), *np.average(rows[["error", "y"]], axis=0, weights=rows["weight"]))
            for _, rows in weighted.groupby(keys, dropna=False)
        ]
        np.testing.assert_allclose([subgroup[1:4] for subgroup in list_subgroups(column)], expected)
    assert [subgroup.label for subgroup in list_subgroups("town")] == ["x", "y", "(missing)"]
    assert list_subgroups("id")[-1][:2] == ("(other)", len(weighted) - 30)
