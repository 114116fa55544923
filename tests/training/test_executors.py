import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest import mock

import h5py
import numpy as np
import pytest
from faults.harness import (
    BASE_MODEL_ALONE,
    DEFAULT,
    STAGES,
    PicklingExecutor,
    assert_single_commits,
    force_worker_processes,
    get_reference_model,
    interrupt_after_stage,
    is_same,
    lower_thresholds,
    make_data,
    make_estimator,
    make_wave_data,
    write_data,
)

from streamsvm import StreamSVC, open_source
from streamsvm.execution import backend, source_passes, work_directory
from streamsvm.execution.chunk_store import ChunkStore
from streamsvm.execution.journal import Journal
from streamsvm.execution.shards import FileShard
from streamsvm.io.source import Source
from streamsvm.serving import inference


@contextmanager
def record_row_reading_threads():
    """Yield the threads that read the source and those that read stored rows."""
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
        patch_method(FileShard, "map_rows", shard_threads),
        patch_method(ChunkStore, "read_chunk", shard_threads),
    ):
        yield source_threads, shard_threads


def test_an_executor_needs_no_file_holds_few_tasks_and_commits_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(backend.os, "access", lambda *arguments: False)
    with PicklingExecutor() as executor:
        model = make_estimator(DEFAULT, executor=executor, work_dir=tmp_path).fit(*make_data(DEFAULT))
        assert executor.submit(int).result() == 0  # the user's executor stays open
    assert is_same(model, DEFAULT)
    _, *training_tasks = executor.pickles  # the first is the probe
    assert len(training_tasks) > 5 and 1 < executor.max_pending <= 6
    assert not any(tmp_path.name.encode() in payload for payload in training_tasks)
    with Journal(next(tmp_path.rglob("regions-*"))) as journal:
        assert sorted(record.key for record in journal.records()) == list(range(len(model.regions_)))


def test_with_shared_files_the_coordinator_reads_no_row_and_messages_are_short(tmp_path, monkeypatch):
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 10_000)
    path = write_data(tmp_path / "data.h5", *make_data(DEFAULT))
    with PicklingExecutor() as executor, record_row_reading_threads() as (source_threads, shard_threads):
        model = make_estimator(DEFAULT, executor=executor, work_dir=tmp_path / "run")
        with interrupt_after_stage("partition"):
            model.fit(path)
        model.fit(path)  # which verifies the sorted rows
    assert is_same(model, DEFAULT)
    assert source_threads and shard_threads and threading.current_thread() not in source_threads | shard_threads
    assert max(len(pickle.dumps(future.result())) for future in executor.futures) < 4096
    assert max(map(len, executor.pickles)) < 4096
    assert len(os.listdir(tmp_path / "run")) == 2  # the stored rows and the run


@pytest.mark.parametrize("form", ["arrays", "csv", "external target", "other file on the workers"])
def test_a_source_that_workers_cannot_read_is_read_by_the_coordinator(tmp_path, monkeypatch, form):
    (X, y), path = make_data(), write_data(tmp_path / "data.h5", *make_data())
    np.savetxt(tmp_path / "data.csv", np.column_stack([X, y]), "%.17g", ",", header="a,b,c,y", comments="")
    inputs = {"arrays": (X, y), "csv": (tmp_path / "data.csv",), "external target": (path, y)}.get(form, (path,))
    if form == "other file on the workers":
        monkeypatch.setattr(backend, "get_file_signatures", lambda paths: threading.get_ident())
    get_reference_model()
    with PicklingExecutor() as executor, record_row_reading_threads() as (source_threads, shard_threads):
        model = make_estimator(executor=executor, work_dir=tmp_path / "run").fit(*inputs)
    assert source_threads == {threading.current_thread()} and shard_threads - source_threads
    queries = open_source(dict(zip("abc", X.T, strict=True))) if form == "csv" else X
    np.testing.assert_array_equal(model.predict(queries), get_reference_model().predict(X))


def test_processes_read_and_route_several_files_like_one_array(tmp_path):
    """Class 2 is too rare for the sample, and chunks cross the files' borders."""
    X, values = make_wave_data(1500)
    X, y = np.where(X > 2, np.nan, X), np.where(np.arange(len(X)) % 100 == 7, 2, values > 0)
    paths = [
        write_data(tmp_path / f"{start}.h5", X[start : start + 500], y[start : start + 500]) for start in (0, 500, 1000)
    ]
    options = {"region_size": 300, "effort": "fast", "class_weight": "balanced"}
    with lower_thresholds(sample_rows=300, base_model_rows=600), force_worker_processes():
        expected = StreamSVC(n_jobs=1, **options).fit(X, y)
        model = StreamSVC(n_jobs=2, memory_budget="2GiB", **options).fit(open_source(paths))
    assert model.predict_proba(X).tobytes() == expected.predict_proba(X).tobytes()
    assert model.provenance_["data_hash"] == expected.provenance_["data_hash"]
    fractions = model._fitted_predictor.model.schema.missing_fractions
    assert fractions == pytest.approx(dict(enumerate(np.isnan(X).mean(axis=0))))


def test_workers_report_the_first_invalid_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 1000)
    path = write_data(tmp_path / "data.h5", *make_data())
    with h5py.File(path, "r+") as file:
        file["X"][139:, 1] = np.inf
    with PicklingExecutor() as executor, pytest.raises(ValueError, match="infinity in row 139"):
        make_estimator(executor=executor, work_dir=tmp_path / "run").fit(path)


@pytest.mark.parametrize(("has_work_dir", "max_submissions"), [(False, 3), (True, 0), (True, 4), (True, 9), (True, 14)])
def test_local_workers_finish_for_a_broken_executor(tmp_path, has_work_dir, max_submissions):
    path, work_dir = write_data(tmp_path / "data.h5", *make_data()), tmp_path / "run" if has_work_dir else None
    with (
        PicklingExecutor(max_submissions) as executor,
        pytest.warns(UserWarning, match="executor raised BrokenExecutor"),
    ):
        assert is_same(make_estimator(executor=executor, work_dir=work_dir).fit(path))


def test_a_worker_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "__version__", "0.0.0")
    with PicklingExecutor() as executor, pytest.raises(RuntimeError, match=r"needs 0\.0\.0 on every worker"):
        make_estimator(executor=executor).fit(*make_data())


def test_dask_gives_the_same_bits_through_a_killed_worker_a_restart_and_an_interrupt(tmp_path):
    distributed = pytest.importorskip("distributed")
    path = write_data(tmp_path / "data.h5", *make_data(DEFAULT))
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        original, sizes = work_directory._JournalRecordStore.commit_records, []

        def commit_with_faults(records, payloads):
            original(records, payloads)
            sizes.append(len(payloads))
            if len(sizes) == 2:
                client.restart(wait_for_workers=False)
                cluster.scale(3)  # on a busy machine, Dask gives up on nannies whose workers exit slowly
            if len(sizes) == 7:
                raise KeyboardInterrupt
            if len(sizes) == 9:
                os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)

        with mock.patch.object(work_directory._JournalRecordStore, "commit_records", commit_with_faults):
            with pytest.raises(KeyboardInterrupt):
                make_estimator(DEFAULT, executor=client, work_dir=tmp_path / "run").fit(path)
            model = make_estimator(DEFAULT, executor=client, work_dir=tmp_path / "run").fit(path)
        assert is_same(make_estimator(executor=client).fit(*make_data()))  # the tasks carry the rows
        alone = make_estimator(BASE_MODEL_ALONE, executor=client, work_dir=tmp_path / "alone")
        assert is_same(alone.fit(*make_data(BASE_MODEL_ALONE)), BASE_MODEL_ALONE)
    assert is_same(model, DEFAULT)
    assert len(sizes) > 9
    assert_single_commits(tmp_path / "run")


@pytest.mark.parametrize("method", ["predict", "predict_contributions"])
@pytest.mark.parametrize("shares_files", [True, False])
def test_predict_to_runs_on_an_executor_that_shares_the_output_directory(tmp_path, monkeypatch, method, shares_files):
    monkeypatch.setattr(inference, "compute_block_row_count", lambda *_: 100)
    monkeypatch.setattr(backend.os, "access", lambda *arguments: shares_files)
    model, X = pickle.loads(pickle.dumps(get_reference_model())), make_data()[0]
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
        make_estimator().fit(*make_data())
    stages = [record.args[0] for record in caplog.records if record.msg.startswith("Stage")]
    assert stages == list(STAGES)


def test_workers_do_not_import_scikit_learn():
    modules = "streamsvm.training.region_stage, streamsvm.training.shared_stages, streamsvm.training.partition_tasks"
    code = f"import sys, {modules}; sys.exit(bool({{'sklearn', 'pandas', 'pyarrow'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
