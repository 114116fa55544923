"""Real signals, sent to real processes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from faults import harness
from faults.harness import (
    data,
    estimator,
    force_worker_processes,
    is_running,
    is_same,
    list_worker_processes,
    run_script,
    spy_on_region_training,
    undisturbed,
    wait_until,
    write_data,
)

from streamsvm.execution import task_runner, work_directory
from streamsvm.training import training_stage

ROW_COUNT = 4000
STOP_TIMEOUT_SECONDS = 10  # against a hang: benchmarks/kills.py times the stop

KILL_AFTER_CALLS_SCRIPT = """
from streamsvm.execution import work_directory
from streamsvm.training import partition_stage
from streamsvm.training import fitting
from streamsvm.preprocessing import data_profile
original, calls = {function}, iter(range({calls} - 1))
def call_then_kill(*arguments):
    result = original(*arguments)
    if next(calls, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
{function} = call_then_kill
with force_worker_processes():
    estimator(work_dir="run", n_jobs={n_jobs}, memory_budget="{budget}GiB").fit("data.h5")
"""
STAGES = [
    ("data_profile.check_target", 1),
    ("partition_stage.build_bucket_segments", 1),
    ("partition_stage.graft_leaves", 1),
    ("fitting.tune_model", 1),
    ("work_directory._JournalRecordStore.commit_records", 12),
]
BLOCKING_STUBS = """
from streamsvm.svm.losses import base
from streamsvm.training import training_stage
def print_and_solve(*arguments, original=base.solve_dual):
    print("solving")
    return original(*arguments)
def print_and_block(*arguments, **options):
    print("solving", flush=True)
    time.sleep(600)
"""
PROCESS_POOL_SCRIPT = """
training_stage.train_batch_to_file = print_and_block
with force_worker_processes():
    estimator(n_jobs=2, work_dir={work_dir!r}).fit(*data())
"""
LARGE_REGION_SCRIPT = """
base.solve_dual = print_and_solve
X = np.random.default_rng(0).normal(size=(60_000, 20))
fixed = dict(scaling=None, kernel="rbf", C=1e6, gamma=0.01, epsilon=0.0, overlap=0, memory_budget="1GiB")
estimator(n_jobs={n_jobs}, region_size=40_000, **fixed).fit(X, X[::-1, 0])
"""


def test_sigkill_in_each_stage_loses_no_checkpoint(tmp_path):
    path = write_data(tmp_path / "data.h5", *data(ROW_COUNT))
    for index, (function, calls) in enumerate(STAGES):
        code = KILL_AFTER_CALLS_SCRIPT.format(function=function, calls=calls, n_jobs=2 - index % 2, budget=1 + index)
        with run_script(tmp_path, code) as child:
            assert child.wait(300) == -signal.SIGKILL
    with spy_on_region_training() as training_spy:
        assert is_same(estimator(work_dir=tmp_path / "run", n_jobs=3, memory_budget="700MiB").fit(path), ROW_COUNT)
    assert 0 < training_spy.call_count <= len(undisturbed(ROW_COUNT).regions_) - 11

    with run_script(
        tmp_path, KILL_AFTER_CALLS_SCRIPT.format(function="fitting.assemble_model", calls=1, n_jobs=2, budget=1)
    ) as child:
        assert child.wait(300) == -signal.SIGKILL
    with spy_on_region_training() as training_spy:
        assert is_same(estimator(work_dir=tmp_path / "run").fit(path), ROW_COUNT)
    assert training_spy.call_count == 0


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGINT, PROCESS_POOL_SCRIPT.format(work_dir=None)),
        (signal.SIGTERM, PROCESS_POOL_SCRIPT.format(work_dir=None)),
        (signal.SIGINT, LARGE_REGION_SCRIPT.format(n_jobs=2)),
        (signal.SIGTERM, LARGE_REGION_SCRIPT.format(n_jobs=1)),
    ],
    ids=["Ctrl-C in processes", "SIGTERM in processes", "Ctrl-C in threads", "SIGTERM in a large region"],
)
def test_a_signal_leaves_no_worker_and_no_file(tmp_path, number, code):
    (temporary := tmp_path / "temporary").mkdir()
    with run_script(tmp_path, BLOCKING_STUBS + code, TMPDIR=str(temporary)) as child:
        assert "solving" in child.stdout.readline()
        workers = list_worker_processes(child)
        os.killpg(child.pid, number) if number == signal.SIGINT else child.send_signal(number)
        assert child.wait(STOP_TIMEOUT_SECONDS) == -number
    assert len(workers) == 2 * ("force_worker_processes" in code) and not any(map(is_running, workers))
    assert not os.listdir(temporary)


def test_killed_parent_stops_workers_and_releases_lock(tmp_path):
    with run_script(tmp_path, BLOCKING_STUBS + PROCESS_POOL_SCRIPT.format(work_dir="run")) as child:
        assert "solving" in child.stdout.readline()
        workers = list_worker_processes(child)
        with pytest.raises(RuntimeError, match="Another run is using work_dir"):
            estimator(work_dir=tmp_path / "run").fit(*data())
        child.kill()
        child.wait()
        assert is_same(estimator(work_dir=tmp_path / "run").fit(*data()))
        wait_until(lambda: not any(map(is_running, workers)), STOP_TIMEOUT_SECONDS)
    assert len(workers) == 2


def test_the_pool_recovers_from_a_worker_killed_in_each_stage(tmp_path):
    original, killed = task_runner.TaskRunner.run_job, []

    def kill_worker_then_run_job(runner, *arguments):
        killed.append(wait_until(lambda: list_worker_processes(psutil.Process()))[0])
        killed[-1].kill()
        return original(runner, *arguments)

    path = write_data(tmp_path / "data.h5", *data(ROW_COUNT))
    with force_worker_processes(), mock.patch.object(task_runner.TaskRunner, "run_job", kill_worker_then_run_job):
        assert is_same(estimator(n_jobs=2).fit(path), ROW_COUNT)
    assert len(killed) == 3 and not list_worker_processes(psutil.Process())


def test_a_region_that_kills_three_workers_is_named(tmp_path):
    failing_worker = mock.patch.object(training_stage, "train_batch_to_file", harness.kill_worker_at_failing_region)
    with (
        force_worker_processes(),
        failing_worker,
        pytest.raises(RuntimeError, match=rf"Region {harness.FAILING_REGION}, .* killed 3"),
    ):
        estimator(n_jobs=2, work_dir=tmp_path).fit(*data())
    assert is_same(estimator(work_dir=tmp_path).fit(*data()))


def test_ctrl_c_between_regions_resumes(tmp_path):
    original, calls = work_directory._JournalRecordStore.commit_records, iter(range(6))

    def commit_then_interrupt(records, payloads):
        original(records, payloads)
        if next(calls, None) is None:
            signal.default_int_handler(signal.SIGINT, None)

    with (
        mock.patch.object(work_directory._JournalRecordStore, "commit_records", commit_then_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        estimator(work_dir=tmp_path, n_jobs=2).fit(*data(ROW_COUNT))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamsvm")]
    with spy_on_region_training() as training_spy:
        assert is_same(estimator(work_dir=tmp_path).fit(*data(ROW_COUNT)), ROW_COUNT)
    assert 0 < training_spy.call_count <= len(undisturbed(ROW_COUNT).regions_) - 4


def test_fit_leaves_signal_handlers_as_they_were_and_runs_on_any_thread():
    before = signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: estimator().fit(*data()), range(2)))
    assert all(map(is_same, [*models, estimator().fit(*data())]))
    assert signal.getsignal(signal.SIGTERM) == before
