"""Simulated crashes at every write, sync and rename: killed, unsynced data lost, torn, and unsynced names lost."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from faults.disk import CrashSimulator, restore_state
from faults.harness import bits, data, estimator, is_same, spy_on_region_training, undisturbed

from streamsvm import load
from streamsvm.model.predictor import Predictor
from streamsvm.serving import inference


def fit_in_directory(directory):
    return estimator(work_dir=directory / "runs" / "this").fit(*data())


def simulate_fit_crashes(directory):
    with (
        spy_on_region_training() as training_spy,
        CrashSimulator(directory, lambda: training_spy.call_count).intercept_calls() as disk,
    ):
        fit_in_directory(directory)
    return disk


def test_fit_resumes_from_every_crash(tmp_path):
    n_regions, disk = len(undisturbed().regions_), simulate_fit_crashes(restore_state([], tmp_path / "first"))
    assert disk.calls["pwrite"] > 2 * n_regions and disk.calls["fsync"] > n_regions > 5
    for index, (state, started_count) in enumerate(disk.crash_states.items()):
        with spy_on_region_training() as training_spy:
            model = fit_in_directory(restore_state(state, tmp_path / str(index)))
        assert is_same(model)
        assert training_spy.call_count <= n_regions - started_count + 1  # only the region in progress is lost


def test_fit_resumes_from_every_crash_while_resuming(tmp_path):
    first = simulate_fit_crashes(restore_state([], tmp_path / "first")).crash_states
    n_regions = len(undisturbed().regions_)
    late = [state for state, started_count in first.items() if started_count == n_regions - 1]
    without_shard = [state for state in late if not any(name.suffix == ".rows" and rows for name, rows in state)]
    for index, state in enumerate(
        simulate_fit_crashes(restore_state(without_shard[-1], tmp_path / "second")).crash_states
    ):
        with spy_on_region_training() as training_spy:
            assert is_same(fit_in_directory(restore_state(state, tmp_path / str(index))))
        assert training_spy.call_count <= 2


def test_fit_resumes_from_every_crash_with_a_base_model(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y = np.sin(2 * X[:, 0] * X[:, 1]) + (X[:, 2:] > 0.3).sum(axis=1) + 0.1 * rng.normal(size=len(X))
    fixed = {"region_size": 1000, "overlap": 0.1, "kernel": "rbf", "C": 1, "gamma": 1, "base_model": "auto"}

    def fit_and_predict(directory):
        model = estimator(work_dir=directory, **fixed).fit(X, y)
        assert not model._fitted_predictor.model.base_model.is_empty
        return model.predict(X[:99]).tobytes()

    with CrashSimulator(restore_state([], tmp_path / "first")).intercept_calls() as disk:
        fit_and_predict(tmp_path / "first")
    predictions = {
        fit_and_predict(restore_state(state, tmp_path / str(index))) for index, state in enumerate(disk.crash_states)
    }
    assert predictions == {fit_and_predict(None)}


def test_save_leaves_the_old_model_or_the_new(tmp_path):
    old, new, directory = estimator(random_state=1).fit(*data()), undisturbed(), restore_state([], tmp_path / "first")
    old.save(directory / "model.h5")
    with CrashSimulator(directory).intercept_calls() as disk:
        new.save(directory / "model.h5")
    assert disk.get_durable_state()[Path("model.h5")] == (directory / "model.h5").read_bytes()
    predictions = set()
    for index, state in enumerate(disk.crash_states):
        path = restore_state(state, tmp_path / str(index)) / "model.h5"
        predictions.add(bits(load(path)))
        new.save(path)
        assert os.listdir(path.parent) == ["model.h5"]
    assert predictions == {bits(old), bits(new)}


def test_predict_to_leaves_the_old_file_or_the_new_and_resumes(tmp_path, monkeypatch):
    def read_predictions(path):
        with h5py.File(path) as file:
            return file["prediction"][:].tobytes()

    monkeypatch.setattr(inference, "compute_block_row_count", lambda model: 200)
    model, X, directory = undisturbed(), data()[0], restore_state([], tmp_path / "first")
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
    original, n_writes = os.pwrite, simulate_fit_crashes(restore_state([], tmp_path / "first")).calls["pwrite"]
    for allowed_writes in range(n_writes):
        remaining_writes = iter(range(allowed_writes))

        def pwrite_until_full(descriptor, content, offset, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                original(descriptor, content[: len(content) // 2], offset)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(descriptor, content, offset)

        with (
            mock.patch.object(os, "pwrite", pwrite_until_full),
            pytest.raises(OSError, match=r"needs up to [\d.]+ .B") as caught,
        ):
            fit_in_directory(tmp_path / str(allowed_writes))
        assert caught.value.errno == errno.ENOSPC and str(tmp_path / str(allowed_writes)) in str(caught.value)
        assert is_same(fit_in_directory(tmp_path / str(allowed_writes)))


def test_too_little_disk_space_is_found_before_any_row_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=1000))
    with pytest.raises(OSError, match=r"needed, 1 kB free") as caught:
        fit_in_directory(tmp_path)
    assert str(tmp_path) in str(caught.value) and not list(tmp_path.rglob("*.rows"))


def test_damaged_shards_and_checkpoints_are_rebuilt(tmp_path):
    fit_in_directory(restore_state([], tmp_path / "first"))
    files, rng = sorted((tmp_path / "first").rglob("streamsvm-*/*")), np.random.default_rng(0)
    assert len(files) == 4
    for trial in range(45):
        directory = Path(shutil.copytree(tmp_path / "first", tmp_path / str(trial)))
        path = directory / files[trial % len(files)].relative_to(tmp_path / "first")
        content = bytearray(path.read_bytes())
        offset, truncates = rng.integers(len(content)), trial % 5 == 0
        content[offset] ^= 1 << rng.integers(8)
        path.write_bytes(content[:offset] if truncates else content)
        with spy_on_region_training() as training_spy:
            assert is_same(fit_in_directory(directory))
        if path.name.startswith("regions"):
            assert training_spy.call_count >= 1 if truncates else training_spy.call_count == 1
        else:
            assert training_spy.call_count == 0
        if path.suffix == ".rows":
            assert path.read_bytes() == files[trial % len(files)].read_bytes()
