"""Models and pickles written by released versions. The files are frozen: nothing may write them again."""

import pickle
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from released_cases import ESTIMATORS, METHODS, ROW_COUNT, list_batches, make_arguments, make_queries
from scipy import sparse
from sklearn.base import clone

from streamsvm import StreamSVC, StreamSVR, load, load_predictor
from streamsvm.diagnostics import maxbias_bound
from streamsvm.training import pipeline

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
    assert fitted.base_model.is_empty and np.isneginf(fitted.target_scales.minima).all()
    assert model.feature_importances_.sum() == pytest.approx(1)
    np.testing.assert_array_equal(model.regions_["slope"], fitted.regions.summaries["slope"])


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


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A directory with the `work_dir` of each case of `released_cases`, which also holds its model."""
    with tarfile.open(FORMAT_2 / "work_dirs.tar.xz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("released"))
    return directory


@pytest.mark.parametrize("case", ESTIMATORS)
def test_format_2_gives_the_results_of_its_release_also_after_saving_again(released, case, tmp_path):
    expected, model = np.load(released / "expected.npz"), load(released / case / "model")
    model.save(tmp_path / "resaved.h5")
    pickles = [pickle.loads(path.read_bytes()) for path in (released / case).glob("pickle")]
    assert f"{case} predict" in expected
    for copy in model, load_predictor(tmp_path / "resaved.h5"), *pickles:
        for method in (method for method in METHODS if f"{case} {method}" in expected):
            actual = getattr(copy, method)(make_queries(case))
            if actual.dtype.kind == "U":
                np.testing.assert_array_equal(actual, expected[f"{case} {method}"])
            else:
                np.testing.assert_allclose(actual, expected[f"{case} {method}"], 1e-4, 1e-3, err_msg=method)


@pytest.mark.parametrize("name", ["values", "classes"])
def test_format_1_has_the_contributions_that_release_0_2_gave(released, name):
    expected = np.load(released / "expected.npz")[f"format 1 {name}"]
    np.testing.assert_allclose(open_fixture(f"{name}.model").predict_contributions(np.eye(3)), expected, atol=1e-3)


def concatenate_arguments(batches):
    def concatenate_values(values):
        if isinstance(values[0], pd.DataFrame):
            return pd.concat(values)
        return None if values[0] is None else (sparse.vstack if sparse.issparse(values[0]) else np.concatenate)(values)

    return {name: concatenate_values([batch[name] for batch in batches]) for name in batches[0]}


def measure_error(model, case):
    arguments = make_arguments(case, 2000, 50)
    if case == "one-class":
        return np.mean(model.predict(arguments["X"]) == -1)
    return 1 - model.score(arguments["X"], arguments["y"])


@pytest.mark.parametrize("case", ESTIMATORS)
def test_format_2_model_takes_updates_and_is_then_as_accurate_as_a_fit_on_all_rows(released, case):
    model, updates = load(released / case / "model"), [make_arguments(case, count, count) for count in (50, 10)]
    model.set_params(work_dir=released / case).partial_fit(**updates[0]).save(released / case / "updated")
    model = load(released / case / "updated").set_params(work_dir=released / case).partial_fit(**updates[1])
    expected = clone(ESTIMATORS[case]).fit(**concatenate_arguments(list_batches(case) + updates))
    assert model.provenance_["n_rows"] == ROW_COUNT + 60
    assert model.regions_["weight"].sum() == pytest.approx(expected.regions_["weight"].sum(), rel=0.15)
    assert measure_error(model, case) < 1.25 * measure_error(expected, case) + 0.01


@pytest.mark.parametrize("case", [case for case in ESTIMATORS if case != "sparse"])
def test_rows_of_a_format_2_work_dir_are_recovered(released, case):
    with (
        mock.patch.object(pipeline, "check_new_rows", side_effect=InterruptedError) as check_new_rows,
        pytest.raises(InterruptedError),
    ):
        load(released / case / "model").set_params(work_dir=released / case).partial_fit(**make_arguments(case, 5, 7))
    data, arguments = check_new_rows.call_args.args[0], concatenate_arguments(list_batches(case))
    X, y, weights = map(
        np.concatenate, zip(*(data.read_chunk(one)[:3] for one in data.list_chunks()[:-1]), strict=True)
    )
    frame, expected_y = arguments["X"], np.empty((ROW_COUNT, 0)) if arguments["y"] is None else arguments["y"]
    codes = pd.Categorical(frame["shop"], data.schema.categories[2]).codes
    expected_y = data.classes.searchsorted(expected_y) if case == "classes" else expected_y
    expected = np.column_stack(
        [frame[["a", "b"]], codes, expected_y, arguments.get("sample_weight", np.ones(ROW_COUNT))]
    )
    is_beyond = expected[:, 0] > X[:, 0].max() + 1e-3  # the last knot of a warp, where format 2 clipped the values
    assert np.count_nonzero(is_beyond) <= 1
    expected[is_beyond, 0] = X[:, 0].max()
    actual, expected = (np.nan_to_num(rows, nan=99) for rows in (np.column_stack([X, y, weights]), expected))
    np.testing.assert_allclose(*(rows[np.lexsort(rows.round(3).T[::-1])] for rows in (actual, expected)), 1e-5, 1e-3)


def test_damaged_format_2_rows_are_an_error(released, tmp_path):
    (path,) = shutil.copytree(released / "mixed", tmp_path / "work").rglob("streamsvm-v3-*/leaves.rows")
    path.write_bytes(b"\1\1" + path.read_bytes()[2:])
    with pytest.raises(ValueError, match="lost or damaged"):
        load(released / "mixed" / "model").set_params(work_dir=tmp_path / "work").partial_fit(
            **make_arguments("mixed", 5, 7)
        )
