import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn

from streamsvm import StreamSVR, load
from streamsvm.estimators.parameters import parse_resources

FORMAT_1 = Path(__file__).parents[1] / "model" / "saved" / "format-1"
QUERIES = np.load(FORMAT_1 / "expected.npz")["queries"]


@pytest.fixture
def model():
    return load(FORMAT_1 / "values.model")


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_pickle_holds_a_model_file_and_names_only_the_estimator_class(model, tmp_path):
    operations = list(pickletools.genops(pickle.dumps(model, protocol=3)))
    assert [value for code, value, _ in operations if code.name == "GLOBAL"] == ["streamsvm.estimators.svm StreamSVR"]
    (data,) = [value for _, value, _ in operations if isinstance(value, bytes)]
    (tmp_path / "model.h5").write_bytes(data)
    np.testing.assert_array_equal(load(tmp_path / "model.h5").predict(QUERIES), model.predict(QUERIES))


def test_pickle_keeps_changed_parameters_and_metadata_requests(model):
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_params(C=7.0).set_fit_request(sample_weight="weights")
        restored = pickle.loads(pickle.dumps(model))
        assert restored.get_metadata_routing().fit.requests["sample_weight"] == "weights"
    assert restored.C == 7.0
    assert restored.provenance_ == model.provenance_


def test_parameter_missing_from_a_pickle_takes_its_default():
    estimator = StreamSVR(C=2.0)
    del estimator.blend
    assert pickle.loads(pickle.dumps(estimator)).get_params() == StreamSVR(C=2.0).get_params()


def test_corrupt_pickled_model_raises(model):
    with pytest.raises(ValueError, match="pickled model is damaged"):
        pickle.loads(pickle.dumps(model).replace(b'"n_features"', b'"n_feetures"'))


def test_released_pickle_opens_in_a_new_process():
    code = f"import pickle; print(pickle.load(open({str(FORMAT_1 / 'values.pickle')!r}, 'rb')).n_features_in_)"
    assert run_python(code) == ["3"]


def test_load_imports_no_training_code():
    code = f"import sys, streamsvm; streamsvm.load({str(FORMAT_1 / 'values.model')!r}); print(*sys.modules)"
    packages = {name.split(".")[1] for name in run_python(code) if name.startswith("streamsvm.")}
    assert "model" in packages
    assert not packages & {"svm", "tuning", "training", "preprocessing", "partitioning", "execution", "diagnostics"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2GB", 2 * 10**9),
        ("2 gb", 2 * 10**9),
        ("1.5G", 15 * 10**8),
        ("512MiB", 2**29),
        ("1GIB ", 2**30),
        ("64kB", 64_000),
        ("4096", 4096),
        ("4096b", 4096),
        ("4096 bytes", 4096),
    ],
)
def test_memory_budget_strings(text, expected):
    assert parse_resources(StreamSVR(memory_budget=text).get_params()).memory_budget == expected
