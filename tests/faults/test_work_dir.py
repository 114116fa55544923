"""A work directory never gives a stale or mixed model."""

import errno
import os
import threading
from unittest import mock

import h5py
import joblib
import numpy as np
import pytest
from faults.harness import (
    BASE_MODEL_ALONE,
    DEFAULT,
    assert_single_commits,
    call_after_stages,
    count_trained_regions,
    get_prediction_bytes,
    interrupt_after_stage,
    is_same,
    make_data,
    make_estimator,
    write_data,
)
from sklearn.model_selection import GridSearchCV

from streamsvm import load
from streamsvm.preprocessing import profile
from streamsvm.training import shared_stages


def test_other_files_are_untouched(tmp_path):
    others = {name: name.encode() for name in ("stages.journal", "leaves.rows", "mine.scratch", "streamsvm-notes")}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    make_estimator(work_dir=tmp_path).fit(*make_data())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == others


def test_changed_data_of_equal_size_and_mtime_gets_a_separate_run(tmp_path):
    X, y = make_data()
    path, changed = write_data(tmp_path / "data.h5", X, y), np.where(np.arange(len(y)) == 300, 9.0, y)
    make_estimator(work_dir=tmp_path / "run").fit(path)
    before = path.stat()
    write_data(path, X, changed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    model = make_estimator(work_dir=tmp_path / "run").fit(path)
    assert get_prediction_bytes(model) == get_prediction_bytes(make_estimator().fit(X, changed)) and not is_same(model)
    with count_trained_regions() as trained:
        model = make_estimator(work_dir=tmp_path / "run").fit(X, y)
    assert is_same(model) and trained.call_count == 0


@pytest.mark.parametrize("change", [{"loss": "pinball"}, {"C": 0.1}, {"random_state": 1}, {"overlap": 0.3}])
def test_a_changed_parameter_gets_a_separate_run(tmp_path, change):
    make_estimator(work_dir=tmp_path).fit(*make_data())
    model = make_estimator(work_dir=tmp_path, **change).fit(*make_data())
    assert get_prediction_bytes(model) == get_prediction_bytes(
        make_estimator(**change).fit(*make_data())
    ) and not is_same(model)
    assert len(list(tmp_path.rglob("stages.journal"))) == 2 and len(list(tmp_path.rglob("*.chunk"))) == 1


def test_a_grid_search_never_gets_another_fold(tmp_path):
    def compute_fold_scores(work_dir):
        search = GridSearchCV(make_estimator(work_dir=work_dir), {"C": [0.1, 10]}, cv=2, error_score="raise").fit(
            *make_data()
        )
        return [search.cv_results_[f"split{fold}_test_score"].tolist() for fold in range(2)]

    assert compute_fold_scores(tmp_path) == compute_fold_scores(tmp_path) == compute_fold_scores(None)


@pytest.mark.parametrize("scenario", [DEFAULT, BASE_MODEL_ALONE])
def test_a_moved_file_and_directory_resume_with_other_resources(tmp_path, scenario):
    make_estimator(scenario, work_dir=tmp_path / "run").fit(write_data(tmp_path / "data.h5", *make_data(scenario)))
    path, directory = (
        (tmp_path / "data.h5").rename(tmp_path / "moved.h5"),
        (tmp_path / "run").rename(tmp_path / "other"),
    )
    assert is_same(make_estimator(scenario, work_dir=directory, n_jobs=2, memory_budget="3GB").fit(path), scenario)
    assert len(list(directory.rglob("stages.journal"))) == 1
    assert_single_commits(directory)


def test_regions_of_another_tuning_result_are_not_mixed_in(tmp_path):
    """Simulates a lost checkpoint, and a processor whose rounding changes the tuning result."""

    def search_with_other_c(*arguments, original=shared_stages.search_hyperparameters):
        tuning = original(*arguments)
        return tuning._replace(hyperparameters=tuning.hyperparameters._replace(C=0.9 * tuning.hyperparameters.C))

    with mock.patch.object(shared_stages, "search_hyperparameters", search_with_other_c):
        other = make_estimator(work_dir=tmp_path).fit(*make_data())
    next(tmp_path.rglob("stages.journal")).unlink()
    with count_trained_regions() as trained:
        model = make_estimator(work_dir=tmp_path).fit(*make_data())
    assert is_same(model) and not is_same(other)
    assert trained.call_count == len(model.regions_)


def test_a_file_that_changes_while_it_is_read_is_refused_and_a_later_change_has_no_effect(tmp_path):
    path = write_data(tmp_path / "data.h5", *make_data())
    with (
        mock.patch.object(profile, "check_targets", lambda *_: os.utime(path, (0, 0))),
        pytest.raises(RuntimeError, match=r"data\.h5.* changed"),
    ):
        make_estimator(work_dir=tmp_path / "run").fit(path)
    with call_after_stages(lambda _: path.write_bytes(b"")):
        model = make_estimator(work_dir=tmp_path / "run").fit(path)
    assert is_same(model)


def test_a_resumed_run_keeps_the_first_encoding(tmp_path):
    def fit_with_other_rounding(*arguments, original=shared_stages.fit_encoder):
        encoder = original(*arguments)
        encoder.columns["centre"] += 1e-3
        return encoder

    with interrupt_after_stage("encoding"):
        make_estimator(work_dir=tmp_path).fit(*make_data())
    with mock.patch.object(shared_stages, "fit_encoder", fit_with_other_rounding):
        model = make_estimator(work_dir=tmp_path).fit(*make_data())
    assert is_same(model)


def test_parallel_grid_search_shares_work_dir(tmp_path):
    barrier = threading.Barrier(2, timeout=120)

    def wait_for_other_run(stage):
        if stage == "search":
            barrier.wait()  # both runs hold their locks here

    search = GridSearchCV(make_estimator(), {"C": [0.1, 10]}, cv=2, error_score="raise", refit=False)
    expected = search.fit(*make_data()).cv_results_["mean_test_score"].tolist()
    with joblib.parallel_config("threading"), call_after_stages(wait_for_other_run):
        search.set_params(n_jobs=2, estimator__work_dir=tmp_path).fit(*make_data())
    assert search.cv_results_["mean_test_score"].tolist() == expected


def test_file_system_without_fsync_supports_fit_save_and_predict_to(tmp_path):
    def refuse_fsync(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch.object(os, "fsync", refuse_fsync):
        model = make_estimator(work_dir=tmp_path / "run").fit(*make_data())
        model.save(tmp_path / "model.h5")
        model.predict_to(make_data()[0], tmp_path / "out.h5")
    assert is_same(load(tmp_path / "model.h5"))
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["prediction"][:], model.predict(make_data()[0]))
