"""Models and pickles written by released versions. The files are frozen: nothing may write them again."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from streamsvm import StreamSVC, StreamSVR, load
from streamsvm.diagnostics import maxbias_bound

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


def open_fixture(name, directory=FORMAT_1):
    path = directory / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else load(path)


@pytest.mark.parametrize("suffix", ["model", "pickle"])
def test_format_1_quantiles_and_classes_predict_as_before(suffix):
    expected = np.load(FORMAT_1 / "expected.npz")
    regressor, classifier = open_fixture(f"values.{suffix}"), open_fixture(f"classes.{suffix}")
    assert regressor.predict(expected["queries"]) == pytest.approx(expected["values"], abs=1e-3)
    assert classifier.predict_proba(expected["queries"]) == pytest.approx(expected["shares"], abs=1e-3)
    assert classifier.classes_.tolist() == expected["classes"].tolist()
    assert regressor.get_params()["quantile"] == [0.2, 0.8]


@pytest.mark.parametrize("suffix", ["model", "pickle"])
@pytest.mark.parametrize(("name", "method"), [("trend_regressor", "predict"), ("trend_classifier", "predict_proba")])
def test_format_1_trend_asinh_and_categories_predict_as_before(name, method, suffix, tmp_path):
    expected = np.load(FORMAT_1 / "trend_expected.npz")
    queries = pd.DataFrame(expected["numeric_features"], columns=list("abcde")).assign(kind=expected["kind"])
    model = open_fixture(f"{name}.{suffix}")
    model.save(tmp_path / "resaved.h5")
    for copy in (model, load(tmp_path / "resaved.h5"), pickle.loads(pickle.dumps(model))):
        assert getattr(copy, method)(queries) == pytest.approx(expected[name], abs=1e-3)
        assert copy.feature_names_in_.tolist() == [*"abcde", "kind"]


@pytest.mark.parametrize("suffix", ["model", "pickle"])
@pytest.mark.parametrize("name", ["values", "classes", "trend_regressor", "trend_classifier"])
def test_migrated_model_has_the_present_interface(name, suffix):
    model = open_fixture(f"{name}.{suffix}")
    fitted = model._fitted_predictor.model
    assert model.loss_ == model.loss != "auto"
    assert model.get_params().keys() == (StreamSVR if fitted.classes is None else StreamSVC)().get_params().keys()
    assert fitted.base_model.is_empty and fitted.minimum is None
    assert model.feature_importances_.sum() == pytest.approx(1)
    np.testing.assert_array_equal(model.regions_["slope"], fitted.summaries["slope"])


def test_migrated_model_has_the_bound_of_its_stored_regions():
    model = open_fixture("values.model")
    regions = model.regions_
    expected = 4 * 0.8 * 0.01 * (regions["C"] * regions["weight"] * regions["target_scale"] * regions["slope"]).sum()
    assert maxbias_bound(model, 0.01) == pytest.approx(expected)


@pytest.mark.parametrize("suffix", ["model", "pickle"])
@pytest.mark.parametrize("name", ["values", "classes", "mean", "binary"])
def test_format_2_predicts_as_before(name, suffix):
    expected, model = np.load(FORMAT_2 / "expected.npz"), open_fixture(f"{name}.{suffix}", FORMAT_2)
    predict = model.predict_proba if isinstance(model, StreamSVC) else model.predict
    assert predict(expected["queries"]) == pytest.approx(expected["shares" if name == "classes" else name], abs=1e-3)


def test_unfitted_format_1_pickle_keeps_its_parameters():
    parameters = open_fixture("unfitted.pickle").get_params()
    assert (parameters["loss"], parameters["C"]) == ("huber", 2.0)
