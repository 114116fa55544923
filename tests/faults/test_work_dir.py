"""A work directory never gives a stale or mixed model."""

import errno
import os
import threading
from unittest import mock

import h5py
import joblib
import numpy as np
import pytest
from faults.harness import bits, data, estimator, is_same, spy_on_region_training, undisturbed, write_data
from sklearn.model_selection import GridSearchCV

from streamsvm import load
from streamsvm.training import fitting
from streamsvm.tuning.region_training import RegionPlan


def test_other_files_are_untouched(tmp_path):
    others = {name: name.encode() for name in ("stages.journal", "leaves.rows", "mine.scratch", "streamsvm-notes")}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    estimator(work_dir=tmp_path).fit(*data())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == others


def test_changed_data_of_equal_size_and_mtime_gets_a_separate_run(tmp_path):
    X, y = data()
    path, changed = write_data(tmp_path / "data.h5", X, y), np.where(np.arange(len(y)) == 300, 9.0, y)
    estimator(work_dir=tmp_path / "run").fit(path)
    before = path.stat()
    write_data(path, X, changed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    model = estimator(work_dir=tmp_path / "run").fit(path)
    assert bits(model) == bits(estimator().fit(X, changed)) and not is_same(model)
    with spy_on_region_training() as training_spy:
        assert is_same(estimator(work_dir=tmp_path / "run").fit(X, y))
    assert training_spy.call_count == 0


@pytest.mark.parametrize("change", [{"loss": "pinball"}, {"C": 0.1}, {"random_state": 1}, {"overlap": 0.3}])
def test_a_changed_parameter_gets_a_separate_run(tmp_path, change):
    estimator(work_dir=tmp_path).fit(*data())
    model = estimator(work_dir=tmp_path, **change).fit(*data())
    assert bits(model) == bits(estimator(**change).fit(*data())) and not is_same(model)
    assert len(os.listdir(tmp_path)) == 2


def test_a_grid_search_never_gets_another_fold(tmp_path):
    def compute_fold_scores(work_dir):
        search = GridSearchCV(estimator(work_dir=work_dir), {"C": [0.1, 10]}, cv=2, error_score="raise").fit(*data())
        return [search.cv_results_[f"split{fold}_test_score"].tolist() for fold in range(2)]

    assert compute_fold_scores(tmp_path) == compute_fold_scores(tmp_path) == compute_fold_scores(None)


def test_a_moved_file_and_directory_resume_with_other_resources(tmp_path):
    estimator(work_dir=tmp_path / "run").fit(write_data(tmp_path / "data.h5", *data()))
    moved, directory = (
        (tmp_path / "data.h5").rename(tmp_path / "moved.h5"),
        (tmp_path / "run").rename(tmp_path / "other"),
    )
    with spy_on_region_training() as training_spy, mock.patch.object(fitting, "tune_model") as tuning_spy:
        assert is_same(estimator(work_dir=directory, n_jobs=2, memory_budget="3GB").fit(moved))
    assert training_spy.call_count == tuning_spy.call_count == 0


def test_regions_of_another_tuning_result_are_not_mixed_in(tmp_path):
    """Simulates a lost tuning checkpoint, and a processor whose rounding changes the tuning result."""

    def tune_with_other_cost(*arguments, original=fitting.tune_model):
        tuning_result = original(*arguments)
        hyperparameters = tuning_result.plan.hyperparameters._replace(C=0.0123)
        return tuning_result._replace(plan=RegionPlan(hyperparameters))

    with mock.patch.object(fitting, "tune_model", tune_with_other_cost):
        assert not is_same(estimator(work_dir=tmp_path).fit(*data()))
    next(tmp_path.rglob("stages.journal")).unlink()
    with spy_on_region_training() as training_spy:
        assert is_same(estimator(work_dir=tmp_path).fit(*data()))
    assert training_spy.call_count == len(undisturbed().regions_)


def test_a_file_that_changes_between_the_passes_is_refused(tmp_path):
    path = write_data(tmp_path / "data.h5", *data())

    def modify_file_then_preprocess(*arguments, original=fitting.fit_encoding):
        with h5py.File(path, "r+") as file:
            file["X"][17, 1] = 5.0
        return original(*arguments)

    with (
        mock.patch.object(fitting, "fit_encoding", modify_file_then_preprocess),
        pytest.raises(RuntimeError, match=r"data\.h5.* changed"),
    ):
        estimator(work_dir=tmp_path / "run").fit(path)
    assert is_same(estimator(work_dir=tmp_path / "run").fit(*data()))


def test_a_resumed_run_keeps_the_first_encoding(tmp_path):
    def preprocess_with_other_rounding(*arguments, original=fitting.fit_encoding):
        encoding = original(*arguments)
        encoding.row_encoder.features.encoder.columns["centre"] += 1e-3
        return encoding

    estimator(work_dir=tmp_path).fit(*data())
    with mock.patch.object(fitting, "fit_encoding", preprocess_with_other_rounding):
        assert is_same(estimator(work_dir=tmp_path).fit(*data()))


def test_parallel_grid_search_shares_work_dir(tmp_path):
    barrier = threading.Barrier(2, timeout=120)

    def tune_concurrently(*arguments, original=fitting.tune_model):
        barrier.wait()  # both runs hold their locks here
        return original(*arguments)

    search = GridSearchCV(estimator(), {"C": [0.1, 10]}, cv=2, error_score="raise", refit=False)
    expected = search.fit(*data()).cv_results_["mean_test_score"].tolist()
    with joblib.parallel_config("threading"), mock.patch.object(fitting, "tune_model", tune_concurrently):
        search.set_params(n_jobs=2, estimator__work_dir=tmp_path).fit(*data())
    assert search.cv_results_["mean_test_score"].tolist() == expected


def test_file_system_without_fsync_supports_fit_save_and_predict_to(tmp_path):
    def refuse_fsync(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch.object(os, "fsync", refuse_fsync):
        model = estimator(work_dir=tmp_path / "run").fit(*data())
        model.save(tmp_path / "model.h5")
        model.predict_to(data()[0], tmp_path / "out.h5")
    assert is_same(load(tmp_path / "model.h5"))
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["prediction"][:], model.predict(data()[0]))
