"""`load_predictor` against the estimator that was saved."""

import doctest
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load_predictor


@pytest.fixture(scope="module")
def saved_classifier(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("serving") / "model.h5"
    X = pd.DataFrame({"age": rng.normal(size=1500), "job": rng.choice(["cook", "clerk"], 1500)})
    y = np.array(["a", "b", "c"])[np.digitize(X["age"] + (X["job"] == "cook"), [0, 1])]
    estimator = StreamSVC(n_jobs=1).fit(X[:300], y[:300])
    estimator.save(path)
    return estimator, path, X


INPUT_FORMS = {
    "pandas": lambda X: X,
    "polars": pl.from_pandas,
    "rows": lambda X: X.to_numpy().tolist(),
    "records": lambda X: X[["job", "age"]].to_dict("records"),
    "columns": lambda X: X.to_dict("list"),
    "array": lambda X: X.to_numpy(),
}


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "predict_contributions"])
def test_results_equal_those_of_the_estimator(saved_classifier, method):
    estimator, path, X = saved_classifier
    predict, expected = getattr(load_predictor(path), method), getattr(estimator, method)(X)
    for convert_input in INPUT_FORMS.values():
        for row_count in 2, len(X):
            np.testing.assert_array_equal(predict(convert_input(X[:row_count])), expected[:row_count])
    for row in X.iloc[0].tolist(), X.iloc[0].to_dict():
        np.testing.assert_array_equal(predict(row), expected[:1])


def test_values_are_never_paths(saved_classifier, tmp_path):
    estimator, path, X = saved_classifier
    X.to_csv(data_path := tmp_path / "rows.csv", index=False)
    assert len(estimator.predict(str(data_path))) == len(X)
    for value in str(data_path), data_path, [data_path]:
        with pytest.raises(TypeError, match="X must be a row"):
            load_predictor(path).predict(value)
    with pytest.raises(ValueError, match="2D array"):
        load_predictor(path).predict([str(data_path)])


def test_method_of_another_task_is_rejected(saved_classifier, tmp_path):
    with pytest.raises(ValueError, match="got 'predict_interval'"):
        load_predictor(saved_classifier[1]).predict_interval([0.5, "cook"])
    StreamSVR().fit([[0], [1]], [0, 1]).save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match="got 'predict_proba'"):
        load_predictor(tmp_path / "model.h5").predict_proba([[0]])


IMPORT_SCRIPT = """
import sys, streamsvm
from streamsvm.cli import main
predictor = streamsvm.load_predictor(sys.argv[1])
predictor.predict_proba({"age": [0.5] * 2000, "job": ["cook"] * 2000})
predictor.predict_contributions([0.5, "cook"])
assert main(["predict", sys.argv[1], "rows.csv", "--method", "predict_contributions", "-o", "out.csv"]) == 0
assert not {"sklearn", "streamsvm.estimators", "streamsvm.training"} & sys.modules.keys()
"""


def test_predictor_and_predict_command_do_not_import_scikit_learn(saved_classifier, tmp_path):
    estimator, path, X = saved_classifier
    X[:5].to_csv(tmp_path / "rows.csv", index=False)
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, path], cwd=tmp_path, check=True)
    written = pd.read_csv(Path(tmp_path, "out.csv"))
    columns = [f"prediction_b_{name}" for name in ("age", "job", "base_value")]
    np.testing.assert_allclose(written[columns].sum(axis=1), estimator.decision_function(X[:5])[:, 1], atol=1e-9)


def test_docstring_example_passes():
    example = doctest.DocTestParser().get_doctest(load_predictor.__doc__, {}, "load_predictor", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0 and results.failed == 0


def test_negative_verbose_is_silent(capfd):
    StreamSVR(n_jobs=1, verbose=-1).fit([[0], [1], [2]], [0, 1, 2])
    assert capfd.readouterr() == ("", "")


def test_log_link_regressor_gives_intervals_and_log_contributions(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    estimator = StreamSVR("poisson", n_jobs=1).fit(X, rng.poisson(np.exp(X[:, 0])))
    estimator.save(tmp_path / "model.h5")
    predictor = load_predictor(tmp_path / "model.h5")
    np.testing.assert_array_equal(predictor.predict_interval(3 * X, 0.8), estimator.predict_interval(3 * X, 0.8))
    np.testing.assert_allclose(np.exp(predictor.predict_contributions(X).sum(axis=1)), estimator.predict(X))


def test_one_class_model_gives_labels_and_score_contributions(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 2))
    estimator = StreamOneClassSVM(n_jobs=1).fit(X)
    estimator.save(tmp_path / "model.h5")
    predictor, scores = load_predictor(tmp_path / "model.h5"), estimator.decision_function(2 * X)
    np.testing.assert_array_equal(predictor.predict(2 * X), np.where(scores < 0, -1, 1))
    np.testing.assert_allclose(predictor.predict_contributions(2 * X).sum(axis=1), scores, atol=1e-10)
