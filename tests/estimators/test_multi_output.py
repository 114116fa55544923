"""StreamSVR with a 2-D y."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.kernel_ridge import KernelRidge

from streamsvm import StreamSVR, load, load_predictor
from streamsvm.cli import main

NAMES = ["wave", "opposite", "cost", "slope", "constant"]


def make_rows(seed, row_count):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-2, 2, (row_count, 3)), columns=["a", "b", "c"])
    X["kind"] = rng.choice(list("pqrstuv"), row_count)
    wave = np.sin(2 * X["a"]) + rng.normal(0, 0.05, row_count)
    columns = [wave, 1e9 - 1e3 * wave, 1e-6 * X["b"].clip(lower=0), X["c"] + (X["kind"] == "p"), 0 * wave + 7]
    return X, pd.DataFrame(dict(zip(NAMES, columns, strict=True)))


@pytest.fixture(scope="module")
def fitted():
    X, y = make_rows(0, 1200)
    return StreamSVR(region_size=300).fit(X, y), X, y


@pytest.mark.parametrize("target_count", [2, 6])
def test_one_unscaled_region_is_kernel_ridge(target_count):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(250, 3)), rng.normal(size=(250, target_count)), rng.uniform(0.5, 2, 250)
    model = StreamSVR(scaling=None, kernel="rbf", C=2, gamma=0.5, tol=1e-5).fit(X, y, weights)
    expected = KernelRidge(alpha=1 / 4, kernel="rbf", gamma=0.5).fit(X, y, weights)
    np.testing.assert_allclose(model.predict(X + 0.1), expected.predict(X + 0.1), atol=1e-3)


def test_each_target_has_its_own_centre_scale_and_floor(fitted):
    model, (X_test, y_test) = fitted[0], make_rows(1, 500)
    predictions = model.predict(X_test)
    assert metrics.r2_score(y_test[NAMES[:4]], predictions[:, :4], multioutput="raw_values").min() > 0.95
    np.testing.assert_allclose(predictions[:, 4], 7, atol=1e-6)
    assert predictions[:, 0].min() < -0.9 and predictions[:, 2].min() == 0
    assert model.score(X_test, y_test[NAMES[::-1]]) == pytest.approx(metrics.r2_score(y_test, predictions))
    np.testing.assert_allclose(model.predict_contributions(X_test[:3]).sum(axis=2), predictions[:3], 1e-6, 1e-12)


def test_a_file_and_the_command_line_give_the_same_model(fitted, tmp_path, monkeypatch, capsys):
    def run_command(line):
        return main(line.split())

    model, X, y = fitted
    monkeypatch.chdir(tmp_path)
    pd.concat([y, X], axis=1).to_csv("rows.csv", index=False)
    assert (
        run_command(f"fit rows.csv --regress -o m.h5 --region-size 300 --work-dir w --targets {' '.join(NAMES)}") == 0
    )
    np.testing.assert_array_equal(load_predictor("m.h5").predict(X), model.predict(X))
    assert load("m.h5").score("rows.csv") == pytest.approx(model.score(X, y))
    assert run_command("predict m.h5 rows.csv -o out.csv") == 0
    assert list(pd.read_csv("out.csv")) == [f"prediction_{name}" for name in NAMES]
    assert run_command("evaluate m.h5 rows.csv --json") == 0
    expected = metrics.root_mean_squared_error(y["slope"], model.predict(X)[:, 3])
    assert json.loads(capsys.readouterr().out)["rmse_slope"] == pytest.approx(expected)
    assert run_command("inspect m.h5") == 0


def test_groups_and_validation_rows():
    (X, y), (X_val, y_val) = make_rows(0, 300), make_rows(1, 100)
    y, y_val = (frame[["wave", "slope"]].to_numpy() for frame in (y, y_val))
    model = StreamSVR().fit(X, y, groups=np.arange(300) // 10, X_val=X_val, y_val=y_val)
    assert model.validation_score_ == pytest.approx(metrics.mean_squared_error(y_val, model.predict(X_val)), rel=1e-4)


def test_a_point_with_more_rows_than_a_bucket_predicts_the_means(monkeypatch):
    monkeypatch.setattr("streamsvm.execution.memory_plan._BUCKET_BYTES", 1 << 14)
    y = np.random.default_rng(0).normal([0, 5], size=(3000, 2))
    model = StreamSVR(region_size=50, selection="penalty").fit(np.ones((3000, 1)), y)
    np.testing.assert_allclose(model.predict([[1.0]])[0], y.mean(axis=0), atol=1e-4)


def test_unsupported_uses_are_refused(fitted):
    model, X, y = fitted
    for call, message in [
        (lambda: StreamSVR("pinball", quantile=[0.1, 0.9]).fit(X, y), "Several targets require"),
        (lambda: StreamSVR().fit(X, y.assign(cost=y["cost"].shift())), "'cost' is missing .* row 0"),
        (lambda: StreamSVR().fit(X, ["a", "kind"]), "'kind' holds text"),
        (lambda: StreamSVR().fit(X, ["a", "a"]), "more than once"),
        (lambda: StreamSVR().fit(X, y[1:]), "inconsistent numbers of samples"),
        (lambda: model.score(X, y[NAMES[:2]]), "y has 2 columns, and the model has 5 targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_partial_fit_learns_new_rows_and_removes_a_violated_floor(tmp_path):
    X = np.linspace(0, 4.5, 300)[:, None]
    y = np.column_stack([np.sin(X), np.square(X)])
    model = StreamSVR(work_dir=tmp_path).fit(X[:200], y[:200]).partial_fit(X[200:], y[200:])
    np.testing.assert_allclose(model.predict([[4.0]]), [[np.sin(4), 16]], atol=0.05)


def test_each_target_has_its_own_interval_and_standard_deviation(tmp_path):
    rng = np.random.default_rng(0)
    X, deviations = rng.uniform(-2, 2, (5000, 2)), np.array([0.1, 300])
    y = np.column_stack([np.sin(2 * X[:, 0]), 1e3 * X[:, 1]]) + deviations * rng.normal(size=(5000, 2))
    StreamSVR().fit(X[:1500], y[:1500]).save(tmp_path / "model.h5")
    model, X, y = load_predictor(tmp_path / "model.h5"), X[1500:], y[1500:]
    bounds, (predictions, stds) = model.predict_interval(X), model.predict(X, return_std=True)
    np.testing.assert_allclose(np.mean((bounds[..., 0] <= y) & (y <= bounds[..., 1]), axis=0), 0.9, atol=0.03)
    np.testing.assert_allclose(np.median(stds, axis=0), deviations, rtol=0.15)
    np.testing.assert_array_equal(predictions, model.predict(X))
    model.predict_to(X[:9], tmp_path / "out.parquet", "predict_interval")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "out.parquet"), bounds[:9].reshape(9, 4))
