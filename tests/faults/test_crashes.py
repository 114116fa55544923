"""Simulated crashes at every write, sync and rename: killed, unsynced data lost, torn, and unsynced names lost."""

import errno
import os
import pickle
import re
import shutil
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from faults.disk import CrashSimulator, restore_state
from faults.harness import (
    BASE_MODEL_ALONE,
    SMALL_REGIONS,
    count_trained_regions,
    get_prediction_bytes,
    get_reference_model,
    interrupt_after_stage,
    is_same,
    make_data,
    make_estimator,
)

from streamsvm import load
from streamsvm.execution.journal import Journal
from streamsvm.model.predictor import Predictor
from streamsvm.serving import inference


def fit_in_directory(directory, scenario=SMALL_REGIONS):
    return make_estimator(scenario, work_dir=directory / "runs" / "this").fit(*make_data(scenario))


def simulate_fit_crashes(directory, scenario=SMALL_REGIONS):
    with (
        count_trained_regions() as trained,
        CrashSimulator(directory, lambda: trained.call_count).intercept_calls() as disk,
    ):
        fit_in_directory(directory, scenario)
    return disk


def test_fit_resumes_from_every_crash(tmp_path):
    region_count, disk = (
        len(get_reference_model().regions_),
        simulate_fit_crashes(restore_state([], tmp_path / "first")),
    )
    assert disk.calls["pwrite"] > 2 * region_count and disk.calls["fsync"] > region_count > 5
    for index, (state, started_count) in enumerate(disk.crash_states.items()):
        with count_trained_regions() as trained:
            model = fit_in_directory(restore_state(state, tmp_path / str(index)))
        assert is_same(model)
        assert trained.call_count <= region_count - started_count + 1  # only the region in progress is lost


def test_fit_resumes_from_every_crash_while_resuming(tmp_path):
    first = simulate_fit_crashes(restore_state([], tmp_path / "first")).crash_states
    region_count = len(get_reference_model().regions_)
    late = [state for state, started_count in first.items() if started_count == region_count - 1]
    without_shard = [state for state in late if not any(name.suffix == ".rows" and rows for name, rows in state)]
    for index, state in enumerate(
        simulate_fit_crashes(restore_state(without_shard[-1], tmp_path / "second")).crash_states
    ):
        with count_trained_regions() as trained:
            model = fit_in_directory(restore_state(state, tmp_path / str(index)))
        assert is_same(model)
        assert trained.call_count <= 2


def test_fit_resumes_from_every_crash_where_the_base_model_predicts_alone(tmp_path):
    states = simulate_fit_crashes(restore_state([], tmp_path / "first"), BASE_MODEL_ALONE).crash_states
    assert len(states) > 20
    for index, state in enumerate(states):
        assert is_same(
            fit_in_directory(restore_state(state, tmp_path / str(index)), BASE_MODEL_ALONE), BASE_MODEL_ALONE
        )


def test_update_resumes_from_every_crash_and_its_result_survives_a_power_failure(tmp_path):
    directory, (X, y) = restore_state([], tmp_path / "first"), make_data()
    pickled = pickle.dumps(fit_in_directory(directory))

    def update_model(model, directory, rows):
        return model.set_params(work_dir=directory / "runs" / "this").partial_fit(1.01 * X[rows], y[rows])

    with CrashSimulator(directory).intercept_calls() as disk:
        updated = update_model(pickle.loads(pickled), directory, slice(3))
    for index, state in enumerate(disk.crash_states):
        resumed = update_model(pickle.loads(pickled), restore_state(state, tmp_path / str(index)), slice(3))
        assert get_prediction_bytes(resumed) == get_prediction_bytes(updated)
    durable_directory = restore_state(sorted(disk.get_durable_state().items()), tmp_path / "durable")
    assert update_model(updated, durable_directory, slice(3, 6)).provenance_["n_rows"] == len(X) + 6


def test_save_leaves_the_old_model_or_the_new(tmp_path):
    old, new, directory = (
        make_estimator(random_state=1).fit(*make_data()),
        get_reference_model(),
        restore_state([], tmp_path / "first"),
    )
    old.save(directory / "model.h5")
    with CrashSimulator(directory).intercept_calls() as disk:
        new.save(directory / "model.h5")
    assert disk.get_durable_state()[Path("model.h5")] == (directory / "model.h5").read_bytes()
    predictions = set()
    for index, state in enumerate(disk.crash_states):
        path = restore_state(state, tmp_path / str(index)) / "model.h5"
        predictions.add(get_prediction_bytes(load(path)))
        new.save(path)
        assert os.listdir(path.parent) == ["model.h5"]
    assert predictions == {get_prediction_bytes(old), get_prediction_bytes(new)}


def test_predict_to_leaves_the_old_file_or_the_new_and_resumes(tmp_path, monkeypatch):
    def read_predictions(path):
        with h5py.File(path) as file:
            return file["prediction"][:].tobytes()

    monkeypatch.setattr(inference, "compute_block_row_count", lambda *_: 200)
    model, X, directory = get_reference_model(), make_data()[0], restore_state([], tmp_path / "first")
    model.predict_to(X[:5], directory / "out.h5")
    old, new, n_predicted = read_predictions(directory / "out.h5"), model.predict(X).tobytes(), set()
    with CrashSimulator(directory).intercept_calls() as disk:
        model.predict_to(X, directory / "out.h5")
    for index, state in enumerate(disk.crash_states):
        path = restore_state(state, tmp_path / str(index)) / "out.h5"
        assert read_predictions(path) in (old, new)
        with mock.patch.object(
            Predictor, "compute_scores", autospec=True, side_effect=Predictor.compute_scores
        ) as scores:
            model.predict_to(X, path)
        assert read_predictions(path) == new
        n_predicted.add(sum(len(call.args[1]) == 200 for call in scores.call_args_list))
    assert n_predicted == {0, 1, 2, 3}


def test_full_disk_at_any_write_is_reported_and_the_run_resumes(tmp_path):
    """The disk fills one write later each time, and from the first write again once a record was committed."""
    original, allowed_writes, record_count, failure_count = os.pwrite, 0, 0, 0

    def pwrite_until_full(descriptor, content, offset):
        if patched.call_count > allowed_writes:
            original(descriptor, content[: len(content) // 2], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(descriptor, content, offset)

    while True:
        with mock.patch.object(os, "pwrite", side_effect=pwrite_until_full) as patched:
            try:
                model = fit_in_directory(tmp_path)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC and str(tmp_path) in str(error)
                assert re.search(r"needs up to [\d.]+ .B", str(error))
        previous_count, record_count, failure_count = record_count, count_records(tmp_path), failure_count + 1
        allowed_writes = allowed_writes + 1 if record_count == previous_count else 0
    assert is_same(model) and failure_count > 2 * (len(model.regions_) + 5)


def count_records(directory):
    with ExitStack() as stack:
        return sum(len(stack.enter_context(Journal(path)).records()) for path in directory.rglob("*.journal"))


def test_too_little_disk_space_is_found_before_any_row_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=1000))
    with pytest.raises(OSError, match=r"needed, 1 kB free") as caught:
        fit_in_directory(tmp_path)
    assert str(tmp_path) in str(caught.value) and not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("pattern", "trial_count"), [("*.chunk", 6), ("*.rows", 6), ("stages.*", 6), ("regions-*", 12), ("model-*", 3)]
)
def test_damaged_files_are_rebuilt(tmp_path, pattern, trial_count):
    rng, is_finished = np.random.default_rng(0), pattern != "*.rows"  # a finished run has removed its shard
    with nullcontext() if is_finished else interrupt_after_stage("partition"):
        fit_in_directory(tmp_path / "first")
    for trial in range(trial_count):
        (path,) = Path(shutil.copytree(tmp_path / "first", directory := tmp_path / str(trial))).rglob(pattern)
        content = bytearray(original := path.read_bytes())
        offset, is_truncated = rng.integers(len(content)), trial % 3 == 0
        content[offset] ^= 1 << rng.integers(8)
        path.write_bytes(content[:offset] if is_truncated else content)
        with count_trained_regions() as trained:
            model = fit_in_directory(directory)
        assert is_same(model)
        if pattern == "regions-*":
            assert trained.call_count >= 1 if is_truncated else trained.call_count == 1
        elif is_finished:
            assert trained.call_count == 0
        if pattern == "*.chunk":
            assert path.read_bytes() == original
    assert model.partial_fit(*(array[:2] for array in make_data())).provenance_["n_rows"] == 602
