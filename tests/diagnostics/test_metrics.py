"""Streamed metrics against scikit-learn's and NumPy's, which see all rows at once."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from streamsvm import StreamSVC, StreamSVR, open_source
from streamsvm._utils.metrics import (
    RunningGini,
    RunningGroups,
    RunningMoments,
    RunningRoc,
    RunningSample,
    compute_probabilities,
)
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


def test_moments_keep_blocks_whose_weights_cancel():
    values, weights, moments = np.array([1.0, 3, 7, 2, 5, 4]), np.array([1.0, -1, -2, 1, 1, 5]), RunningMoments()
    for block in [0, 1], [2, 3], [4]:  # the first block sums to 0, and so do all three
        moments.add(values[block], weights[block])
    with pytest.raises(ValueError, match="zero or negative"):
        _ = moments.mean
    moments.add(values[5:], weights[5:])
    assert moments.mean == pytest.approx(mean := weights @ values / 5)
    assert moments.variance == pytest.approx(max(weights @ np.square(values - mean) / 5, 0))
    moments.add(np.array([50.0]), np.ones(1))
    assert moments.variance == pytest.approx((weights @ values**2 + 2500) / 6 - moments.mean**2)


def test_groups_without_positive_net_weight_have_no_mean():
    groups = RunningGroups(4)
    groups.add(np.array([0, 0, 1, 1, 1, 2]), np.arange(1.0, 7), np.array([3, -1, 0.1, 0.2, -0.3, -1]))
    np.testing.assert_array_equal(groups.means, [0.5, np.nan, np.nan, np.nan])
    assert groups.find_cancelled_groups().tolist() == [1, 2]


def compute_naive_gini(predictions, y, weights):
    """Over all pairs of rows: the target's mass that is ranked above a row, less that ranked below."""
    return weights @ np.sign(predictions - predictions[:, None]) @ (weights * y) / weights.sum() / (weights @ y)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-30), (1e9, 1), (-1, 1)])
@pytest.mark.parametrize("decimals", [1, 12])
def test_gini_matches_all_pairs(monkeypatch, offset, scale, decimals):
    rng = np.random.default_rng(0)
    rates, weights = rng.lognormal(size=1500).round(decimals), rng.random(1500)
    y, predictions = rng.poisson(rates), offset + scale * rates

    def compute_index(order):
        gini = RunningGini()
        for block in np.split(order, 10):
            gini.add(predictions[block], y[block], weights[block])
        assert len(gini._keys) <= gini._MAX_BINS
        return gini.compute_index()

    expected = compute_naive_gini(predictions, y, weights)
    assert expected > 0.4
    assert compute_index(np.arange(1500)) == pytest.approx(expected, abs=1e-12)
    monkeypatch.setattr(RunningGini, "_MAX_BINS", 256)
    assert compute_index(np.arange(1500)) == pytest.approx(expected, abs=1e-3)
    assert compute_index(np.arange(1500)) == pytest.approx(compute_index(np.argsort(rates)), abs=1e-12)


def test_roc_with_ties_and_extreme_scores():
    scores, positive = np.array([-1e9, 0, 0, 0, 1, 1, 1e9]), np.array([0, 0, 1, 0, 1, 0, 1], bool)
    roc = RunningRoc()
    roc.add(scores, positive, np.ones(7))
    assert roc.area() == pytest.approx(metrics.roc_auc_score(positive, scores))
    assert 0 < roc.threshold(0.3) <= 1 < roc.threshold(0.2)


def test_sample_is_weighted_and_order_independent():
    sample, indices = RunningSample(2000), np.arange(300_000)
    for block in np.split(indices, 30):
        sample.add(np.array([0, 1, 2, -1.0])[block % 4], block, -block)
    sampled, negated = sample.arrays
    assert len(set(sampled)) == 2000
    np.testing.assert_array_equal(negated, -sampled)
    np.testing.assert_allclose(np.bincount(sampled % 4) / 2000, [0, 1 / 3, 2 / 3], atol=0.04)
    assert sampled.mean() == pytest.approx(indices.mean(), rel=0.05)


def test_probabilities_preserve_sign_of_tiny_scores():
    assert compute_probabilities(np.array([[1e-30], [0.0], [-1e-30]])).argmax(axis=1).tolist() == [1, 0, 0]


def test_regression_metrics(labelled_rows):
    X, y, weights = labelled_rows
    model = StreamSVR("pinball", quantile=[0.1, 0.5, 0.9], region_size=200).fit(X[:700], y[:700])
    (low, middle, high), evaluation = model.predict(X).T, evaluate(model, X, y, weights)
    lower, upper = model.predict_interval(X).T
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
        "interval_coverage_0.9": np.average((lower <= y) & (y <= upper), weights=weights),
        "interval_width_0.9": np.average(upper - lower, weights=weights),
    }
    assert "gini" not in evaluation.metrics()  # the target has negative values
    assert {name: evaluation.metrics()[name] for name in expected} == pytest.approx(expected)
    for region, error in enumerate(evaluation.region_errors.means):
        assert error == pytest.approx(np.average(np.abs(y - middle), weights=weights * (model.apply(X) == region)))


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_deviance_and_gini(labelled_rows, loss, power):
    X, values, weights = labelled_rows
    y = 300 * np.exp(values) * ((values > -1) | (power == 2))
    model = StreamSVR(loss, power=power if loss == "tweedie" else 1.5).fit(X[:300], y[:300])
    predicted, constant = model.predict(X), np.full(len(y), np.average(y, weights=weights))
    expected = {
        "deviance": metrics.mean_tweedie_deviance(y, predicted, sample_weight=weights, power=power),
        "constant_deviance": metrics.mean_tweedie_deviance(y, constant, sample_weight=weights, power=power),
        "gini": compute_naive_gini(predicted, y, weights),
    }
    actual = evaluate(model, X, y, weights).metrics()
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    y[weights.argmin()] = -1
    assert evaluate(model, X, y, weights).metrics() == pytest.approx(actual)
    y[weights.argmax()] = 0 if power == 2 else -1
    assert np.isnan(evaluate(model, X, y, weights).metrics()["deviance"])


def test_intervals_are_optional(labelled_rows):
    X, y, _ = labelled_rows
    model = StreamSVR(scaling=None, kernel="rbf", C=1, gamma=1).fit(X[:100], y[:100])
    assert not any(name.startswith("interval") for name in evaluate(model, X, y).metrics())
    with pytest.raises(ValueError, match="no held-out residuals"):
        evaluate(model, X, y, coverage=0.9)


def test_each_target_of_a_multi_output_model_has_its_metrics(labelled_rows):
    X, values, weights = labelled_rows
    y, is_left = pd.DataFrame({"low": values, "high": 50 * np.exp(values + X[:, 1])}), X[:, 0] < 0
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = StreamSVR().fit(frame[:400], y[:400])
    evaluation = evaluate(model, frame.assign(is_left=is_left), y, weights, by="is_left", coverage=0.8)
    actual, predicted, bounds = evaluation.metrics(), model.predict(frame), model.predict_interval(frame, 0.8)
    assert actual["r2"] == pytest.approx(metrics.r2_score(y, predicted, sample_weight=weights))
    assert actual["gini_high"] == pytest.approx(compute_naive_gini(predicted[:, 1], y["high"].to_numpy(), weights))
    for index, name in enumerate(y):
        errors, is_covered = np.abs(y[name] - predicted[:, index]), y[name].between(*bounds[:, index].T)
        assert actual[f"mae_{name}"] == pytest.approx(np.average(errors, weights=weights))
        assert actual[f"interval_coverage_0.8_{name}"] == pytest.approx(np.average(is_covered, weights=weights))
        assert [group.error for group in evaluation.by_target[name].subgroups.list_subgroups()] == pytest.approx(
            [np.average(errors, weights=weights * mask) for mask in (~is_left, is_left)]
        )


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("streamsvm.serving.streaming._BLOCK_BYTES", 1 << 20)
    X, peaks = np.random.default_rng(0).random((80_000, 2)), []
    y = X @ np.arange(1, 9).reshape(2, 4)
    model = StreamSVR(n_jobs=1).fit(X[:60], y[:60])
    for row_count in 20_000, 80_000:
        np.save(tmp_path / "X.npy", X[:row_count])
        np.save(tmp_path / "y.npy", y[:row_count])
        tracemalloc.start()
        evaluation = evaluate(model, open_source(tmp_path / "X.npy", y=tmp_path / "y.npy"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert evaluation.metrics()["rows"] == row_count
    assert peaks[1] < peaks[0] + 8 * 60_000  # less than one float64 for each further row


@pytest.mark.parametrize("bin_edges", [[0], [-1, 0, 1]])
def test_negative_weights_subtract_their_rows(labelled_rows, bin_edges):
    """Rows that are added, with random labels, and then subtracted change no result."""
    X, values, weights = labelled_rows
    rng, y = np.random.default_rng(1), np.digitize(values, bin_edges)
    order = rng.permutation(2500)
    added = np.r_[0:1500, 0:500, 0:500][order]
    signed_y = np.r_[y, np.tile(rng.permutation(y[:500]), 2)][order]
    signed_weights = np.r_[weights, [2] * 500, [-2] * 500][order]
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1].round()})
    model = StreamSVC().fit(frame[:300], y[:300])
    rows, signed_rows = (frame, y, weights), (frame.iloc[added], signed_y, signed_weights)
    expected, actual = evaluate(model, *rows, by="b"), evaluate(model, *signed_rows, by="b")
    assert actual.metrics() == pytest.approx(expected.metrics() | {"rows": 2500})
    assert model.score(*signed_rows) == pytest.approx(
        metrics.accuracy_score(y, model.predict(frame), sample_weight=weights)
    )
    np.testing.assert_allclose(actual.region_errors.means, expected.region_errors.means)
    np.testing.assert_allclose(actual.observed_frequencies.means, expected.observed_frequencies.means)
    errors = [
        {group.label: group.error for group in each.subgroups.list_subgroups() if group.error == group.error}
        for each in (actual, expected)
    ]
    assert errors[0] == pytest.approx(errors[1])


@pytest.mark.filterwarnings("error")
def test_roc_of_net_densities(labelled_rows):
    X, y = labelled_rows[0], labelled_rows[1] > 0
    model = StreamSVC().fit(X[:300], y[:300])
    scores, weights = model.decision_function(X), np.random.default_rng(1).choice([1, -1], len(y), p=[0.7, 0.3])
    weights[np.argsort(-scores)[:2]] = 1, -1
    fpr, tpr, thresholds = model.roc_curve(X, y, weights)
    for rates, is_class in (fpr, ~y), (tpr, y):
        expected = (scores >= thresholds[:, None]) @ (weights * is_class) / (weights @ is_class)
        np.testing.assert_allclose(rates, expected, atol=1e-12)
    assert (np.diff(fpr) < 0).any()
    for rate in 0.01, 0.1, 0.5:
        threshold = model.threshold_for_fpr(rate, X, y, weights)
        assert np.average(scores[~y] >= threshold, weights=weights[~y]) <= rate < fpr[thresholds < threshold].min()
    area = weights[y] @ (scores[y, None] > scores[~y]) @ weights[~y] / weights[y].sum() / weights[~y].sum()
    actual = evaluate(model, X, y, weights).metrics()
    assert actual["auc"] == pytest.approx(area, abs=1e-4)
    assert np.isfinite(list(actual.values())).all()


def test_a_class_needs_a_positive_total_weight(labelled_rows):
    X, y = labelled_rows[0], np.where(labelled_rows[1] > 0, "signal", "noise")
    model, first = StreamSVC().fit(X[:100], y[:100]), np.flatnonzero(y == "signal")[[0, 1, -1]]
    weights = (y == "noise") * 1.0
    assert model.score(X, y, weights) == pytest.approx(np.mean(model.predict(X[y == "noise"]) == "noise"))
    for weights[first] in [0.1, 0.2, -0.3], [1, 1, -3]:
        for function in StreamSVC.score, StreamSVC.roc_curve, evaluate:
            with pytest.raises(ValueError, match=r"class 'signal' .* must be positive"):
                function(model, X, y, weights)
        with pytest.raises(ValueError, match="must be positive"):
            model.threshold_for_fpr(0.1, X, y, weights)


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
        expected["gini"] = 2 * expected["auc"] - 1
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
