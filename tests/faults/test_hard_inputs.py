"""Inputs that real files hold, and that break naive code."""

import multiprocessing
import os
import re
import resource
import warnings
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest
from faults.harness import (
    count_trained_regions,
    get_prediction_bytes,
    get_reference_model,
    is_same,
    lower_thresholds,
    make_data,
    make_estimator,
    make_wave_data,
    run_script,
    write_data,
)
from sklearn.exceptions import ConvergenceWarning

from streamsvm import StreamSVC, StreamSVR, load, open_source
from streamsvm.svm import problem


def compute_test_error(predict):
    X = np.random.default_rng(5).normal(size=(2000, 3))
    return np.abs(predict(X) - np.sin(2 * X[:, 0]) - X[:, 1]).mean()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("X", (41, 2), np.inf, r"column .*2.* infinity in row 41"),
        ("y", 42, np.nan, r"'y' is missing.* row 42"),
        ("y", 43, -np.inf, r"'y' holds infinity in row 43"),
        ("w", 44, -1, r"negative in row 44"),
        ("w", slice(None), 0, r"weight is zero"),
    ],
)
def test_a_bad_value_is_located_before_any_training(tmp_path, name, index, value, message):
    with h5py.File(write_data(tmp_path / "bad.h5", *make_data()), "r+") as file:
        file["w"] = np.ones(len(file["y"]))
        file[name][index] = value
    with count_trained_regions() as trained, pytest.raises(ValueError, match=rf"bad\.h5.*{message}"):
        make_estimator().fit(open_source(tmp_path / "bad.h5", X="X", y="y", sample_weight="w"))
    assert trained.call_count == 0


@pytest.mark.parametrize(
    ("row_count", "y", "message"),
    [
        (0, [], "no rows|0 rows|0 sample"),
        (4, [0, 1, 0], "3"),
        (3, [1, 1, 1], "one class"),
        (3, [0, 1, 0.5], "not an integer in row 2"),
    ],
)
def test_unusable_tables_are_refused_by_name(tmp_path, row_count, y, message):
    with pytest.raises(ValueError, match=r"bad\.h5") as caught:
        StreamSVC().fit(write_data(tmp_path / "bad.h5", np.ones((row_count, 2)), np.array(y)))
    assert re.search(message, str(caught.value).replace(str(tmp_path), ""))


def test_missing_values_train_and_a_new_category_counts_as_missing():
    X, y = make_data()
    frame = pd.DataFrame({"a": np.where(X[:, 2] > 1, np.nan, X[:, 0]), "b": np.where(X[:, 1] > 0, "up", "down")})
    model = make_estimator().fit(frame, y)
    assert model.score(frame, y) > 0.6
    new, missing = (model.predict(frame.assign(b=["up"] + [level] * (len(y) - 1))) for level in ("sideways", None))
    assert np.array_equal(new, missing) and np.isfinite(new).all()


@pytest.mark.parametrize("estimator_class", [StreamSVR, StreamSVC])
@pytest.mark.parametrize("sort_key", ["target", "feature"])
def test_a_sorted_file_is_as_accurate_as_a_shuffled_one(estimator_class, sort_key):
    X, y = make_wave_data(8000)
    y = y if estimator_class is StreamSVR else np.digitize(y, [-1, 0.5])
    orders = np.argsort(y[:3000] if sort_key == "target" else X[:3000, 0], kind="stable"), np.arange(3000)
    with lower_thresholds():
        in_order, shuffled = (1 - estimator_class().fit(X[rows], y[rows]).score(X[3000:], y[3000:]) for rows in orders)
    assert in_order <= 1.15 * shuffled + 0.001 < 0.3


def test_a_constant_target_is_predicted():
    X, _ = make_data()
    assert make_estimator().fit(X, np.full(len(X), 7.25)).predict(X * 3) == pytest.approx(7.25)


def test_targets_of_duplicate_rows_are_recalled_and_not_spread_to_new_rows():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(1500, 3)), (8, 1)), np.tile(rng.normal(size=1500), 8)
    model = StreamSVR(loss="squared_error").fit(X, y + 1e-3 * rng.normal(size=len(y)))
    assert model.score(X, y) > 0.9
    assert model.predict(rng.normal(size=(2000, 3))).std() < 0.35


def test_a_pure_block_and_a_class_of_one_row():
    X = np.random.default_rng(0).random((103_000, 2))
    X[:3000, 0] += 1
    y = np.where(X[:, 0] > 1, 1 + (X[:, 1] > 0.5), 0)
    y[5] = 3
    model = StreamSVC().fit(X, y)
    probabilities = model.predict_proba(X[:9000])
    assert (
        probabilities.shape == (9000, 4)
        and (probabilities > 0).all()
        and np.mean(probabilities.argmax(axis=1) == y[:9000]) > 0.99
    )
    assert (model.regions_["n_support"] == 0).any()


def test_constant_columns_sentinels_and_no_spread():
    def add_degenerate_columns(X):
        return np.column_stack([X, np.ones(len(X)), np.where(np.arange(len(X)) % 50, 0, 99999), X[:, 0] > 0])

    def compute_seed_error(seed):
        model = make_estimator(random_state=seed).fit(add_degenerate_columns(make_data()[0]), make_data()[1])
        return compute_test_error(lambda X: model.predict(add_degenerate_columns(X)))

    assert np.mean([compute_seed_error(seed) for seed in range(6)]) < 1.4 * compute_test_error(
        get_reference_model().predict
    )


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (0.0, 1e-9), (0.0, 1e9)])
def test_offsets_and_units_cost_no_accuracy(offset, unit):
    model = make_estimator().fit(make_data()[0] + offset, make_data()[1] * unit)
    assert compute_test_error(lambda X: model.predict(X + offset) / unit) < 1.5 * compute_test_error(
        get_reference_model().predict
    )


def test_adjacent_floats_and_negative_zero_are_routed_alike():
    near_one = (np.float32(1).view(np.int32) + np.arange(40, dtype=np.int32)).view(np.float32)
    X = np.concatenate([near_one, np.array([-0.0, 0.0], np.float32)])[:, None]
    model = make_estimator(region_size=2, overlap=0, scaling=None).fit(X, np.arange(len(X)) % 2)
    owners = model.apply(X)
    assert owners[40] == owners[41]
    assert np.bincount(owners, minlength=len(model.regions_)).tolist() == model.regions_["n_rows"].tolist()


@pytest.mark.parametrize("kernel", ["auto", "linear", "poly"])
def test_a_far_query_gets_a_finite_prediction(kernel):
    assert np.isfinite(make_estimator(kernel=kernel).fit(*make_data()).predict([[1e30, -1e30, 0], [1e300] * 3])).all()


def test_a_weight_of_zero_drops_the_row():
    X, y = make_data()
    padded = np.vstack([X[:100] * 50, X]), np.append(y[:100] + 1e3, y), np.arange(700) >= 100
    assert make_estimator().fit(*padded).predict(X) == pytest.approx(get_reference_model().predict(X), abs=1e-6)


def test_survey_weights_cost_no_accuracy():
    # Rounding alone can change the search result on so few rows, so the errors are averaged over several draws.
    draws = np.random.default_rng(0).uniform(0.8, 1.2, (8, 600))
    small, large = (
        np.mean([compute_test_error(make_estimator().fit(*make_data(), weights * unit).predict) for weights in draws])
        for unit in (1, 800)
    )
    assert large < 1.1 * small


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(make_data()[0], columns=["a", "b", "c"])
    model = make_estimator().fit(frame, make_data()[1])
    assert np.array_equal(model.predict(frame[["c", "a", "b"]]), model.predict(frame))
    with pytest.raises(ValueError, match="'b'"):
        model.predict(frame.rename(columns={"b": "d"}))


def test_ten_thousand_regions_need_few_open_files(tmp_path):
    X = np.arange(30_000.0)[:, None]
    y, limits = X[:, 0] // 7000, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        model = StreamSVC(region_size=3, overlap=0, base_model=None, n_jobs=1, work_dir=tmp_path)
        model.fit(X, y).save(tmp_path / "model.h5")
        model = load(tmp_path / "model.h5")
        assert len(model.regions_) >= 10_000 and model.score(X, y) > 0.999
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_missed_tolerance_warns_once_and_shows_the_gap(monkeypatch):
    monkeypatch.setattr(problem, "_FINAL_ROUNDS", 1)
    with pytest.warns(ConvergenceWarning) as caught:
        model = make_estimator(kernel="rbf", C=1e8, gamma=0.1, scaling=None, epsilon=0.0).fit(*make_data())
    assert len(caught) == 1 and 1e-3 < model.regions_["gap"].max() < np.inf


def test_rows_that_were_never_written_are_an_error(tmp_path):
    X, y = make_data()
    with h5py.File(tmp_path / "holes.h5", "w") as file:
        file.create_dataset("X", X.shape, "f8", chunks=(100, 3))[:300] = X[:300]
        file["y"] = y
    layout = h5py.VirtualLayout(X.shape, "f8")
    layout[:] = h5py.VirtualSource(str(tmp_path / "gone.h5"), "X", X.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
        file["y"] = y
    for name, message in (("holes.h5", "written"), ("virtual.h5", r"gone\.h5")):
        with pytest.raises((ValueError, OSError), match=message):
            make_estimator().fit(tmp_path / name)


def test_predict_to_refuses_its_own_input(tmp_path):
    path = write_data(tmp_path / "data.h5", *make_data())
    before = path.read_bytes()
    with pytest.raises(ValueError, match="input itself"):
        get_reference_model().predict_to(path, path)
    assert path.read_bytes() == before


def test_many_threads_and_a_fork_predict_the_same(tmp_path):
    get_reference_model().save(tmp_path / "model.h5")
    model, X = load(tmp_path / "model.h5").set_params(n_jobs=2), make_wave_data(4000)[0]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(get_prediction_bytes, [model] * 32)) == {get_prediction_bytes(get_reference_model())}
    expected = model.predict(X)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(any(model.predict(X) != expected))))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other tests' threads
        child.start()
    child.join(60)
    assert child.exitcode == 0 and is_same(model)


def test_a_read_only_installation_predicts_the_same(tmp_path):
    get_reference_model().save(tmp_path / "model.h5")
    (tmp_path / "file").touch()  # no directory can be made below a file, even by root
    unwritable_cache = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
    }
    code = """
from streamsvm import load
from streamsvm.model.tree_traversal import route_rows
print(get_prediction_bytes(load("model.h5")).hex(), route_rows.stats.cache_path)
"""
    with run_script(tmp_path, code, **unwritable_cache) as child:
        assert child.communicate()[0].split() == [get_prediction_bytes(get_reference_model()).hex(), "None"]
