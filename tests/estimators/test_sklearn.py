"""The estimators among scikit-learn's tools."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_validate, learning_curve
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from streamsvm import StreamSVC, StreamSVR, load


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-2, 2, (400, 3)), columns=["a", "b", "noise"])
    y = np.sin(2 * X["a"]) + X["b"]
    return X, y, np.where(y > 0, "high", "low")


@parametrize_with_checks([StreamSVC(), StreamSVR()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("library", ["default", "pandas", "polars"])
def test_pipeline(data, library):
    X, y, _ = data
    pipeline = make_pipeline(StandardScaler(), StreamSVR()).set_output(transform=library).fit(X[:300], y[:300])
    assert pipeline.score(X[300:], y[300:]) > 0.98
    assert hasattr(pipeline[-1], "feature_names_in_") == (library != "default")


def test_grid_search_with_a_work_dir_gives_each_fold_its_own_model(data, tmp_path):
    X, _, labels = data
    grid = {"kernel": ["linear", "rbf"]}
    plain = GridSearchCV(StreamSVC(), grid, cv=2, scoring="neg_log_loss").fit(X, labels)
    kept = GridSearchCV(StreamSVC(work_dir=tmp_path), grid, cv=2, scoring="neg_log_loss").fit(X, labels)
    assert kept.best_params_ == {"kernel": "rbf"}
    assert kept.cv_results_["mean_test_score"].tolist() == plain.cv_results_["mean_test_score"].tolist()


def test_cross_validation_and_calibration(data):
    X, _, labels = data
    probabilities = cross_val_predict(StreamSVC(), X, labels, cv=2, method="predict_proba")
    assert np.mean((probabilities[:, 1] > 0.5) == (labels == "low")) > 0.9
    assert CalibratedClassifierCV(StreamSVC(), cv=2).fit(X, labels).score(X, labels) > 0.9


def test_inspection(data):
    X, y, _ = data
    model = StreamSVR().fit(X, y)
    assert permutation_importance(model, X, y, n_repeats=1, random_state=0).importances_mean.argmin() == 2
    actual = partial_dependence(model, X, ["b"], grid_resolution=5)
    np.testing.assert_allclose(np.diff(actual["average"][0]), np.diff(actual["grid_values"][0]), atol=0.1)


def test_weights_are_routed(data):
    X, y, _ = data
    is_corrupted = np.arange(len(y)) % 4 == 0
    with config_context(enable_metadata_routing=True):
        model = StreamSVR(loss="squared_error").set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        actual = cross_validate(model, X, y + 100 * is_corrupted, cv=2, params={"sample_weight": 1.0 - is_corrupted})
    assert actual["test_score"].min() > 0.95


def test_clones_share_an_executor_and_pickles_drop_it(data):
    X, y, _ = data
    with ThreadPoolExecutor(1) as executor:
        model = clone(StreamSVR(executor=executor, memory_budget="2GB", n_jobs=1))
        assert model.executor is executor
        copy = pickle.loads(pickle.dumps(model.fit(X, y)))
    assert (copy.executor, copy.memory_budget, copy.n_jobs) == (None, None, None)
    assert (model.executor, model.memory_budget) == (executor, "2GB")
    np.testing.assert_array_equal(copy.predict(X), model.predict(X))


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_loaded_model_round_trips_through_joblib_by_value(data, tmp_path, mmap_mode):
    X, _, labels = data
    model = StreamSVC(region_size=100).fit(X, labels)
    model.save(tmp_path / "model.h5")
    joblib.dump(load(tmp_path / "model.h5"), tmp_path / "model.joblib")
    (tmp_path / "model.h5").unlink()
    copy = joblib.load(tmp_path / "model.joblib", mmap_mode=mmap_mode)
    np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(copy.apply(X), model.apply(X))


def test_incremental_learning_curve_and_one_vs_rest_pass_classes(data, tmp_path):
    X, y, labels = data
    model = StreamSVC(effort="fast", work_dir=tmp_path)
    _, _, scores = learning_curve(model, X, labels, train_sizes=[100, 200], cv=2, exploit_incremental_learning=True)
    assert scores.min() > 0.85
    codes, ensemble = np.digitize(y, [-1, 1]), OneVsRestClassifier(model)
    for rows in slice(150), slice(150, 300):
        ensemble.partial_fit(X[rows], codes[rows], classes=[0, 1, 2])
    assert ensemble.score(X[300:], codes[300:]) > 0.85
