import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import h5py
import numpy as np
import pytest
from faults.harness import bits, data, estimator, force_worker_processes, is_same, undisturbed, write_data

from streamsvm import StreamSVC, open_source
from streamsvm.execution import source_passes, task_runner, work_directory
from streamsvm.execution.checkpoints import Stage
from streamsvm.execution.journal import Journal
from streamsvm.execution.shards import FileShard
from streamsvm.io.source import Source
from streamsvm.preprocessing import data_profile
from streamsvm.serving import inference
from streamsvm.training import fitting

ROW_COUNT = 4000


class PicklingExecutor(ThreadPoolExecutor):
    """Gets its tasks as pickles, and runs each twice."""

    def __init__(self, max_submissions=None):
        super().__init__(2)
        self.pickles, self.futures, self.max_pending, self.max_submissions = [], [], 0, max_submissions

    def submit(self, task):
        if len(self.pickles) == self.max_submissions:
            raise BrokenExecutor("no worker is left")
        self.pickles.append(payload := pickle.dumps(task))
        self.futures.append(super().submit(lambda: [pickle.loads(payload)() for _ in range(2)][-1]))
        self.max_pending = max(self.max_pending, sum(not future.done() for future in self.futures))
        return self.futures[-1]


@contextmanager
def record_row_reading_threads():
    """Yield the threads that read the source and those that read a shard file."""
    source_threads, shard_threads = set(), set()

    def patch_method(owner, name, threads):
        original = getattr(owner, name)

        def record_thread(*arguments):
            threads.add(threading.current_thread())
            return original(*arguments)

        return mock.patch.object(owner, name, record_thread)

    with (
        patch_method(Source, "iter_blocks", source_threads),
        patch_method(FileShard, "read_spans", shard_threads),
        patch_method(FileShard, "view", shard_threads),
    ):
        yield source_threads, shard_threads


def test_an_executor_needs_no_file_holds_few_tasks_and_commits_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(task_runner.os, "access", lambda *arguments: False)
    with PicklingExecutor() as executor:
        model = estimator(executor=executor, work_dir=tmp_path).fit(*data(ROW_COUNT))
        assert executor.submit(int).result() == 0  # the user's executor stays open
    assert is_same(model, ROW_COUNT)
    _, *training_tasks = executor.pickles  # the first is the probe
    assert len(training_tasks) > 20 and 1 < executor.max_pending <= 6
    assert not any(tmp_path.name.encode() in payload for payload in training_tasks)
    with Journal(next(tmp_path.rglob("regions-*"))) as journal:
        assert sorted(record.key for record in journal.records()) == list(range(len(model.regions_)))


def test_with_shared_files_the_coordinator_reads_no_row_and_messages_are_short(tmp_path, monkeypatch):
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 10_000)
    path, _ = write_data(tmp_path / "data.h5", *data(ROW_COUNT)), undisturbed(ROW_COUNT)
    for _ in range(2):  # the second fit verifies the sorted rows
        with PicklingExecutor() as executor, record_row_reading_threads() as (source_threads, shard_threads):
            model = estimator(executor=executor, work_dir=tmp_path / "run").fit(path)
        assert is_same(model, ROW_COUNT)
        assert source_threads and shard_threads and threading.current_thread() not in source_threads | shard_threads
        assert max(len(pickle.dumps(future.result())) for future in executor.futures) < 4096
        assert max(map(len, executor.pickles)) < 4096
    assert len(os.listdir(tmp_path / "run")) == 1


@pytest.mark.parametrize("form", ["arrays", "csv", "external target", "other file on the workers"])
def test_a_source_that_workers_cannot_read_is_read_by_the_coordinator(tmp_path, monkeypatch, form):
    (X, y), path = data(), write_data(tmp_path / "data.h5", *data())
    np.savetxt(tmp_path / "data.csv", np.column_stack([X, y]), "%.17g", ",", header="a,b,c,y", comments="")
    inputs = {"arrays": (X, y), "csv": (tmp_path / "data.csv",), "external target": (path, y)}.get(form, (path,))
    if form == "other file on the workers":
        monkeypatch.setattr(task_runner, "_get_file_signatures", lambda paths: threading.get_ident())
    undisturbed()
    with PicklingExecutor() as executor, record_row_reading_threads() as (source_threads, shard_threads):
        model = estimator(executor=executor, work_dir=tmp_path / "run").fit(*inputs)
    assert source_threads == {threading.current_thread()} and not source_threads & shard_threads
    assert model.predict(
        open_source(dict(zip("abc", X.T * 1.1, strict=True))) if form == "csv" else X * 1.1
    ).tobytes() == bits(undisturbed())


def test_processes_profile_and_route_several_files_like_one_array(tmp_path, monkeypatch):
    """Class 2 is too rare for the sample, and chunks cross the files' borders."""
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(data_profile, "_MAX_SAMPLE_ROWS", 300)
    monkeypatch.setattr(fitting, "_MAX_THREAD_PASS_VALUES", 0)
    X, values = data(1500)
    X, y = np.where(X > 2, np.nan, X), np.where(np.arange(len(X)) % 100 == 7, 2, values > 0)
    paths = [
        write_data(tmp_path / f"{start}.h5", X[start : start + 500], y[start : start + 500]) for start in (0, 500, 1000)
    ]
    options = {"region_size": 300, "effort": "fast", "class_weight": "balanced"}
    expected = StreamSVC(n_jobs=1, **options).fit(X, y)
    with force_worker_processes():
        model = StreamSVC(n_jobs=2, memory_budget="2GiB", **options).fit(open_source(paths))
    assert model.predict_proba(X).tobytes() == expected.predict_proba(X).tobytes()
    assert model.provenance_["data_hash"] == expected.provenance_["data_hash"]
    fractions = model._fitted_predictor.model.schema.missing_fractions
    assert fractions == pytest.approx(dict(enumerate(np.isnan(X).mean(axis=0))))


def test_workers_report_the_first_invalid_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 1000)
    path = write_data(tmp_path / "data.h5", *data())
    with h5py.File(path, "r+") as file:
        file["X"][139:, 1] = np.inf
    with PicklingExecutor() as executor, pytest.raises(ValueError, match="infinity in row 139"):
        estimator(executor=executor, work_dir=tmp_path / "run").fit(path)


@pytest.mark.parametrize(("has_work_dir", "max_submissions"), [(False, 3), (True, 0), (True, 4), (True, 9)])
def test_local_workers_finish_for_a_broken_executor(tmp_path, has_work_dir, max_submissions):
    path, work_dir = write_data(tmp_path / "data.h5", *data()), tmp_path / "run" if has_work_dir else None
    with PicklingExecutor(max_submissions) as executor, pytest.warns(UserWarning, match="executor broke"):
        assert is_same(estimator(executor=executor, work_dir=work_dir).fit(path))


def test_a_worker_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(task_runner, "__version__", "0.0.0")
    with PicklingExecutor() as executor, pytest.raises(RuntimeError, match=r"needs 0\.0\.0 on every worker"):
        estimator(executor=executor).fit(*data())


def test_dask_gives_the_same_bits_through_a_killed_worker_a_restart_and_an_interrupt(tmp_path):
    distributed = pytest.importorskip("distributed")
    path, _ = write_data(tmp_path / "data.h5", *data(ROW_COUNT)), undisturbed(ROW_COUNT)
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        original, sizes = work_directory._JournalRecordStore.commit_records, []

        def commit_with_faults(records, payloads):
            original(records, payloads)
            sizes.append(len(payloads))
            if len(sizes) == 6:
                client.restart(wait_for_workers=False)
                cluster.scale(3)  # on a busy machine, Dask gives up on nannies whose workers exit slowly
            if len(sizes) == 12:
                raise KeyboardInterrupt
            if len(sizes) == 18:
                os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)

        with mock.patch.object(work_directory._JournalRecordStore, "commit_records", commit_with_faults):
            with pytest.raises(KeyboardInterrupt):
                estimator(executor=client, work_dir=tmp_path / "run").fit(path)
            model = estimator(executor=client, work_dir=tmp_path / "run").fit(path)
        assert is_same(estimator(executor=client).fit(*data()))  # ships the rows
    assert is_same(model, ROW_COUNT)
    assert len(sizes) > 18
    assert sum(sizes) == len(model.regions_) + len(Stage)  # one commit for each region and each stage


@pytest.mark.parametrize("method", ["predict", "predict_contributions"])
@pytest.mark.parametrize("shares_files", [True, False])
def test_predict_to_runs_on_an_executor_that_shares_the_output_directory(tmp_path, monkeypatch, method, shares_files):
    monkeypatch.setattr(inference, "compute_block_row_count", lambda model: 100)
    monkeypatch.setattr(task_runner.os, "access", lambda *arguments: shares_files)
    model, X = pickle.loads(pickle.dumps(undisturbed())), data()[0]
    with PicklingExecutor() as executor:
        model.set_params(executor=executor).predict_to(X, tmp_path / "out.h5", method)
        assert (len(executor.pickles) > 6) == shares_files
        with pytest.raises(ValueError, match="infinity in row 450"):
            model.predict_to(np.insert(X, 450, np.inf, axis=0), tmp_path / "out.h5", method)
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["prediction"][:], getattr(model, method)(X))
    assert not list(tmp_path.glob("streamsvm-*"))


def test_each_stage_logs_its_wall_and_cpu_time(caplog):
    with caplog.at_level(logging.INFO, "streamsvm"):
        estimator().fit(*data())
    stages = [record.args[0] for record in caplog.records if record.msg.startswith("Stage")]
    assert stages == ["profiling", "encoding", "bucketing", "routing", "splitting", "tuning", "training", "assembly"]


def test_workers_do_not_import_scikit_learn():
    modules = "streamsvm.training.worker, streamsvm.training.partition_tasks"
    code = f"import sys, {modules}; sys.exit(bool({{'sklearn', 'pandas', 'pyarrow'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("feature", ["groups", "several targets", "X_val", "poisson"])
def test_options_give_the_same_bits_from_a_file_in_processes_on_an_executor_and_after_an_interruption(
    tmp_path, feature
):
    (X, y), sites = data(1500), np.arange(1500) % 40
    columns = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": y, "size": np.exp(y), "site": sites}
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.update(columns)
    features, loss = {name: columns[name] for name in "abc"}, "poisson" if feature == "poisson" else "auto"
    validation = {"X_val": {name: values[:200] + 0.1 for name, values in features.items()}, "y_val": y[:200]}
    in_memory, from_file = {
        "groups": ({"y": y, "groups": sites}, {"y": "y", "groups": "site"}),
        "several targets": ({"y": np.column_stack([y, np.exp(y)])}, {"y": ["y", "size"]}),
        "X_val": ({"y": y, **validation}, {"y": "y", **validation}),
        "poisson": ({"y": np.exp(y)}, {"y": "size"}),
    }[feature]

    def fit_file(**resources):
        model = estimator(loss=loss, base_model="auto", **resources).fit(
            open_source(path, columns=list("abc")), **from_file
        )
        return model.predict(features).tobytes()

    expected = estimator(loss=loss, base_model="auto").fit(features, **in_memory).predict(features).tobytes()
    with force_worker_processes():
        assert fit_file(n_jobs=2, memory_budget="1GiB") == expected
    with PicklingExecutor() as executor:
        assert fit_file(executor=executor, work_dir=tmp_path / "shared") == expected
    with mock.patch.object(fitting, "train_regions", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fit_file(work_dir=tmp_path / "resumed")
    with mock.patch.object(fitting, "tune_model", side_effect=AssertionError("the checkpoint was not used")):
        assert fit_file(work_dir=tmp_path / "resumed") == expected
