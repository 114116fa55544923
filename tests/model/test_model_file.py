import json
import pickle
from functools import cache
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import xxhash
from faults.harness import (
    BASE_MODEL_ALONE,
    get_prediction_bytes,
    get_reference_model,
    is_same,
    make_data,
    make_estimator,
)

from streamsvm import StreamSVC, StreamSVR, load
from streamsvm.model import model_file, region_buffer, regions
from streamsvm.model.model_file import FORMAT_VERSION, HEADER, write_header, write_model
from streamsvm.model.region_buffer import RegionBuffer
from streamsvm.model.serialization import serialize_model

SAVED = Path(__file__).parent / "saved"
RELEASED_FORMATS = [1, 2]
EXTREMES = [-(2**31), -2, -1, 0, 1, 2, 3, 64, 1000, 2**31 - 1]


@pytest.fixture
def path(tmp_path):
    get_reference_model().save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


@cache
def fit_model_contents(estimator_class):
    """A model of the current format, with a categorical feature, several regions and a base model."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(1500, 2)), rng.integers(3, size=1500)])
    y = np.sin(3 * X[:, 0] * X[:, 1]) + (X[:, 0] > 0) + np.floor(2 * X[:, 1]) % 2 + X[:, 2]
    model = estimator_class(region_size=200, categorical_features=[2], n_jobs=1)
    model.fit(X, np.digitize(y, [1, 3]) if estimator_class is StreamSVC else y)
    contents = serialize_model(model._fitted_predictor.model)
    assert len(contents.arrays["base_roots"]) and len(contents.arrays["checksums"]) > 1
    return contents


def is_rejected(path):
    """False where the file opens and predicts. Any other error fails the test, and a crash ends it."""
    try:
        with np.errstate(all="ignore"):
            model = load(path)
            model.predict(np.random.default_rng(0).integers(3, size=(200, 3)) * [0.7, -0.6, 1])
    except ValueError:
        return True
    return False


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_models_of_every_released_format_keep_their_predictions(version):
    directory = SAVED / f"format-{version}"
    expected, classifier = np.load(directory / "expected.npz"), load(directory / "classes.model")
    assert load(directory / "values.model").predict(expected["queries"]) == pytest.approx(expected["values"], abs=1e-3)
    assert classifier.predict_proba(expected["queries"]) == pytest.approx(expected["shares"], abs=1e-3)
    assert classifier.classes_.tolist() == expected["classes"].tolist()


def test_bit_flips_and_truncations_are_all_detected(path):
    original, rng = path.read_bytes(), np.random.default_rng(0)
    flips = [*range(HEADER.size + 16), *rng.integers(len(original), size=300)]
    damaged = [original[:at] + bytes([original[at] ^ 1 << rng.integers(8)]) + original[at + 1 :] for at in flips]
    for number, content in enumerate(
        damaged + [original[:at] for at in (0, 20, *rng.integers(len(original), size=60))]
    ):
        (copy := path.with_name(f"{number}.h5")).write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|format"):
            get_prediction_bytes(load(copy))


def test_damaged_region_is_rejected_at_first_use_and_the_others_still_predict(path):
    content, X = bytearray(path.read_bytes()), make_data()[0]
    content[HEADER.unpack_from(content)[3] + 100] ^= 1
    path.write_bytes(content)
    model, apart = load(path), get_reference_model().region_weights(X).toarray()[:, 0] == 0
    assert np.array_equal(model.predict(X[apart]), get_reference_model().predict(X[apart]))
    with pytest.raises(ValueError, match="Region 0"):
        model.predict(X)


def test_hand_edited_file_is_rejected(path):
    with h5py.File(path, "r+") as file:
        file["index/starts"][1] += 16
    with pytest.raises(ValueError, match="edited"):
        load(path)


def test_newer_format_names_both_versions(tmp_path):
    with mock.patch.object(model_file, "FORMAT_VERSION", 7):
        get_reference_model().save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match=rf"format 7, .* up to {FORMAT_VERSION}"):
        load(tmp_path / "model.h5")


@pytest.mark.parametrize("estimator_class", [StreamSVR, StreamSVC])
def test_bad_indices_with_valid_checksums_never_crash(tmp_path, estimator_class):
    original, rng, rejections = fit_model_contents(estimator_class), np.random.default_rng(0), []
    starts = original.arrays["starts"]
    for trial in range(150):
        arrays, words = {key: array.copy() for key, array in original.arrays.items()}, original.blobs.words.copy()
        key = rng.choice([key for key, array in arrays.items() if array.size])
        if trial % 3 == 0:
            region = rng.integers(len(starts) - 1)
            words.view(np.int32)[starts[region] + rng.integers(14)] = rng.choice(EXTREMES)
            arrays["checksums"][region] = xxhash.xxh3_64_intdigest(words[starts[region] : starts[region + 1]].data)
        elif trial % 10 == 1:
            arrays[key] = arrays[key][: rng.integers(len(arrays[key]))]
        else:
            fields = arrays[key].reshape(-1).view(np.int32)
            fields[rng.integers(len(fields), size=2)] = rng.choice(EXTREMES, 2)
        write_model(tmp_path / "bad.h5", original._replace(arrays=arrays, blobs=RegionBuffer(words)))
        rejections.append(is_rejected(tmp_path / "bad.h5"))
    assert 40 < sum(rejections) < len(rejections)


def test_bad_description_with_a_valid_checksum_is_an_error(tmp_path):
    original, rejections = fit_model_contents(StreamSVC), []
    for key in original.description:
        for value in (None, -1, "x", [], [[0, 1]], {"dtype": "O", "labels": [1, 2]}, {"dtype": "<i8", "labels": [1]}):
            write_model(tmp_path / "bad.h5", original._replace(description=original.description | {key: value}))
            rejections.append(is_rejected(tmp_path / "bad.h5"))
    assert sum(rejections) > 0.7 * len(rejections)


@pytest.mark.parametrize("kind", ["link", "external", "objects"])
def test_index_array_must_be_plain_and_in_the_file(path, kind):
    *_, offset, n_bytes = HEADER.unpack_from(path.read_bytes())
    (other := path.with_name("other")).write_bytes(bytes(64))
    with h5py.File(path, "r+") as file:
        if kind == "link":
            file["index/extra"] = h5py.ExternalLink(str(other), "X")
        elif kind == "external":
            file.create_dataset("index/extra", (8,), "f8", external=str(other))
        else:
            file["index/extra"] = ["text"]
    with path.open("r+b") as raw:
        write_header(raw, offset, n_bytes)
    with pytest.raises(ValueError, match=r"not a valid model.*index/extra"):
        load(path)


def test_file_is_plain_hdf5(path):
    with h5py.File(path) as file:
        assert json.loads(file["description"][:].tobytes())["n_features"] == 3
        assert file["index/starts"][-1] == len(file["regions"])


def test_saving_over_a_file_in_use_keeps_both_working(path):
    serving, other = load(path), make_estimator(random_state=1).fit(*make_data())
    load(path).save(path)
    assert is_same(load(path))
    other.save(path)
    assert is_same(serving) and get_prediction_bytes(load(path)) == get_prediction_bytes(other)
    path.unlink()
    assert is_same(pickle.loads(pickle.dumps(serving)))


def test_short_compiled_calls_and_released_pages_change_no_prediction(path, monkeypatch):
    for module in (region_buffer, regions):
        monkeypatch.setattr(module, "RESIDENT_BYTES", 1000)
    with mock.patch.object(RegionBuffer, "release", autospec=True, side_effect=RegionBuffer.release) as release:
        assert is_same(load(path))
    assert release.call_count > 3


@pytest.mark.parametrize("operation", ["truncate", "overwrite"])
def test_changing_the_file_does_not_change_a_small_model(path, operation):
    model = load(path)
    path.write_bytes(b"" if operation == "truncate" else b"\x7f" * path.stat().st_size)
    assert is_same(model)


@pytest.mark.parametrize("has_temporary_directory", [True, False])
@pytest.mark.parametrize("operation", ["truncate", "overwrite"])
def test_changing_the_file_of_a_large_model_raises_only_for_unread_regions(
    path, monkeypatch, operation, has_temporary_directory
):
    for module in (region_buffer, regions):
        monkeypatch.setattr(module, "RESIDENT_BYTES", 1000)
    if not has_temporary_directory:
        monkeypatch.setattr("tempfile.tempdir", str(path.with_name("missing")))
    used_model, unused_model, copied_model = load(path), load(path), pickle.loads(pickle.dumps(load(path)))
    assert is_same(used_model)
    path.write_bytes(b"" if operation == "truncate" else b"\x7f" * path.stat().st_size)
    assert is_same(used_model) and is_same(copied_model)
    for use_model in get_prediction_bytes, pickle.dumps:
        with pytest.raises(ValueError, match="overwritten after loading"):
            use_model(unused_model)


def test_model_without_support_vectors_holds_no_training_row_and_is_still_explained(tmp_path):
    X, model = make_data(BASE_MODEL_ALONE)[0], get_reference_model(BASE_MODEL_ALONE)
    model.save(tmp_path / "model.h5")
    content = (tmp_path / "model.h5").read_bytes()
    assert not any(row[:2].tobytes() in content for dtype in (np.float32, np.float64) for row in X.astype(dtype))
    loaded = load(tmp_path / "model.h5")
    assert not np.isin(loaded._fitted_predictor.model.background.get_rows(), X).all(axis=1).any()
    np.testing.assert_allclose(loaded.feature_importances_, 1 / 3, atol=0.08)
    terms = np.floor(X) % 2
    assert np.abs(loaded.predict_contributions(X)[:, :-1] - (terms - terms.mean(axis=0))).mean() < 0.2
