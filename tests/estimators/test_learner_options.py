"""effort, base_model, the log of a fit, and results that depend on neither workers nor rows of weight 0."""

import logging

import numpy as np
import pytest

from streamsvm import StreamSVC, StreamSVR, load


@pytest.fixture(scope="module")
def data():
    """A step, which suits trees, beside an oblique wave, which suits kernels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 5))
    expected_values = 2 * (X[:, 0] > 0) + np.sin(2 * X[:, 1] + X[:, 2]) + (X[:, 3] > 1) - (X[:, 4] > -1)
    return X[:2500], expected_values[:2500] + rng.normal(0, 0.3, 2500), X[2500:], expected_values[2500:]


@pytest.fixture(scope="module")
def regressor(data):
    return StreamSVR(n_jobs=1).fit(*data[:2])


def has_base_model(model):
    return not model._fitted_predictor.model.base_model.is_empty


def test_base_model_is_optional_and_lowers_the_error():
    """Steps in many features suit trees. The metric's warps alone resolve steps in a few."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 12))
    expected = (np.linspace(-1, 1, 12) < X).sum(axis=1) + np.sin(2 * X[:, 1] + X[:, 2])
    y = expected[:2500] + rng.normal(0, 0.3, 2500)
    default, local = (StreamSVR(base_model=choice, n_jobs=1).fit(X[:2500], y) for choice in ("auto", None))
    assert has_base_model(default) and not has_base_model(local)
    assert 0.7 < local.score(X[2500:], expected[2500:]) < default.score(X[2500:], expected[2500:])


def test_base_model_costs_no_accuracy_where_it_adds_nothing(data):
    X = data[0][:2000, :3]
    y = np.sin(X[:, 0] + X[:, 1]) * np.cos(X[:, 2] - X[:, 0])

    def measure_error(base_model, seed):
        model = StreamSVR(base_model=base_model, effort="fast", random_state=seed).fit(X[:1200], y[:1200])
        return np.abs(model.predict(X[1200:]) - y[1200:]).mean()

    error, local_error = (np.mean([measure_error(choice, seed) for seed in range(3)]) for choice in ("auto", None))
    assert error < 1.1 * local_error + 2e-4 * y.std()  # errors of that size depend on the float32 coordinates


def test_more_effort_trains_on_more_overlap_rows_and_trees(data, regressor):
    fast, best = (StreamSVR(effort=effort, n_jobs=1).fit(*data[:2]) for effort in ("fast", "best"))
    assert fast.provenance_["overlap"] < regressor.provenance_["overlap"] <= best.provenance_["overlap"]
    assert len(fast._fitted_predictor.model.base_model.roots) < len(best._fitted_predictor.model.base_model.roots)
    assert 0.9 < fast.score(*data[2:]) < best.score(*data[2:])


def test_model_with_a_base_model_depends_on_neither_workers_nor_storage(data, regressor, tmp_path):
    StreamSVR(n_jobs=2, work_dir=tmp_path / "work").fit(*data[:2]).save(tmp_path / "model.h5")
    model, expected = load(tmp_path / "model.h5"), regressor.predict(data[2])
    assert has_base_model(model)
    np.testing.assert_array_equal(model.predict(data[2]), expected)
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in data[2][:20]], expected[:20])


def test_choices_are_logged_at_level_info(data, caplog, capsys):
    with caplog.at_level(logging.INFO, "streamsvm"):
        StreamSVR(effort="fast", n_jobs=1, verbose=False).fit(*data[:2])
    assert {(record.name, record.levelno) for record in caplog.records} == {("streamsvm", logging.INFO)}
    assert all(text in caplog.text for text in ("kernel=", "2500 distinct rows", "base model"))
    assert capsys.readouterr() == ("", "")


def test_rows_of_weight_zero_need_no_target(data, regressor):
    X, y = np.vstack([data[2][:300], data[0]]), np.append(np.full(300, np.nan), data[1])
    model = StreamSVR(n_jobs=1).fit(X, y, ~np.isnan(y))
    np.testing.assert_allclose(model.predict(data[2]), regressor.predict(data[2]), atol=1e-6)


@pytest.mark.parametrize("option", ["sample_weight", "class_weight"])
def test_class_of_weight_zero_is_never_predicted(data, option):
    X, y = data[0], np.digitize(data[1], [-0.5, 1])
    model = StreamSVC(effort="fast", n_jobs=1, class_weight={1: 0} if option == "class_weight" else None)
    model.fit(X, y, y != 1 if option == "sample_weight" else None)
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.predict_proba(X)[:, 1].mean() < 0.005
    assert model.score(X[y != 1], y[y != 1]) > 0.95
