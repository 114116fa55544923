"""StreamOneClassSVM, and gamma="scale", against scikit-learn."""

import doctest
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import OneClassSVM
from sklearn.utils.estimator_checks import parametrize_with_checks

from streamsvm import StreamSVR, load, load_predictor
from streamsvm.cli import main
from streamsvm.estimators import StreamOneClassSVM, one_class


@parametrize_with_checks([StreamOneClassSVM()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_docstring_examples():
    results = doctest.testmod(one_class)
    assert results.attempted > 0 and results.failed == 0


def test_one_region_is_the_one_class_svm_over_its_offset():
    X, X_new = np.random.default_rng(0).normal([0, 3], [1, 2], (2, 300, 2))
    reference = OneClassSVM(nu=0.2, gamma="scale", tol=1e-8).fit(X)
    rho = float(reference.offset_[0])  # libsvm bounds coefficients by 1, so those of f / ρ are bounded by 1 / ρ
    model = StreamOneClassSVM(rho / len(X), kernel="rbf", scaling=None, tol=1e-5).fit(X)
    np.testing.assert_allclose(model.score_samples(X_new), reference.score_samples(X_new) / rho, atol=1e-3)


def test_scores_compare_across_regions():
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(2, 4000, 2))
    model = StreamOneClassSVM(0.1, region_size=250).fit(X)
    assert len(model.regions_) >= 16
    assert np.mean(model.predict(X) == -1) == pytest.approx(0.1, abs=0.001)
    assert np.mean(model.predict(X_new) == -1) == pytest.approx(0.1, abs=0.03)
    angles = np.linspace(0, 2 * np.pi, 60)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    assert model.score_samples(6 * ring).max() < model.score_samples(3 * ring).min()
    assert model.score_samples(3 * ring).max() < model.score_samples(0.5 * ring).min()
    assert np.mean(model.predict(X_new[np.linalg.norm(X_new, axis=1) < 1]) == -1) < 0.01


def test_files_and_saved_models_give_the_same_scores(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=200).round(3), "kind": rng.choice(list("abcdef"), 200)})
    frame.assign(label="normal").to_csv(tmp_path / "rows.csv", index=False)
    expected = StreamOneClassSVM(0.1).fit(frame)
    options = f"--one-class --nu 0.1 --y label --work-dir {tmp_path}/work -q -o {tmp_path}/model.h5"
    for _ in range(2):  # the second run resumes
        assert main(["fit", f"{tmp_path}/rows.csv", *options.split()]) == 0
    path = tmp_path / "model.h5"
    for model in load(path), load_predictor(path), pickle.loads(pickle.dumps(expected)):
        np.testing.assert_array_equal(model.decision_function(frame), expected.decision_function(frame))
        np.testing.assert_array_equal(model.predict(frame), expected.predict(frame))
    options = f"{tmp_path}/rows.csv --method score_samples -q -o {tmp_path}/scores.csv"
    assert main(["predict", str(path), *options.split()]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv")["prediction"], expected.score_samples(frame))


def test_scale_gamma_has_the_meaning_of_scikit_learn():
    X = np.random.default_rng(0).normal([0, 5, -2], [1, 2, 3], (100, 3))
    y = np.sin(X[:, 0])
    model = StreamSVR("squared_error", kernel="rbf", gamma="scale", C=1, scaling=None, tol=1e-6).fit(X, y)
    reference = KernelRidge(alpha=0.5, kernel="rbf", gamma=1 / (3 * X.var())).fit(X, y)
    np.testing.assert_allclose(model.predict(X), reference.predict(X), atol=1e-3)


@pytest.mark.parametrize("level_count", [1, 2, 4, 30])
def test_unseen_category_is_an_outlier(level_count):
    rng = np.random.default_rng(level_count)
    X = pd.DataFrame({"host": rng.integers(level_count, size=900).astype(str), "load": rng.gamma(5, size=900)})
    model = StreamOneClassSVM().fit(X)
    assert np.mean(model.predict(X) == -1) == pytest.approx(0.05, abs=0.01)
    assert (model.predict(X[:100].assign(host="unseen")) == -1).all()


@pytest.mark.parametrize(("constant", "changed"), [(0.0, 0.01), (1e-6, 2e-6), (230.0, 229.0)])
def test_change_in_a_constant_column_is_an_outlier(constant, changed):
    X = pd.DataFrame({"load": np.random.default_rng(0).normal(size=500), "voltage": constant})
    model = StreamOneClassSVM().fit(X)
    assert np.mean(model.predict(X) == -1) == pytest.approx(0.05, abs=0.01)
    assert (model.predict(X.assign(voltage=changed)) == -1).all()


def test_periodic_feature_wraps_around():
    hours = np.random.default_rng(0).uniform(0, 3, (500, 1))
    model = StreamOneClassSVM(periodic_features={0: 24}).fit(hours - 1.5)
    assert model.predict([[23.5], [24.5], [12]]).tolist() == [1, 1, -1]
