"""Real signals, sent to real processes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from faults.harness import (
    BASE_MODEL_ALONE,
    DEFAULT,
    STAGES,
    assert_single_commits,
    count_trained_regions,
    force_worker_processes,
    get_reference_model,
    is_running,
    is_same,
    list_worker_processes,
    make_data,
    make_estimator,
    run_script,
    wait_until,
    write_data,
)

from streamsvm.execution import work_directory
from streamsvm.execution.backend import Backend
from streamsvm.training import region_stage

FAILING_REGION = 3
STOP_TIMEOUT_SECONDS = 10  # against a hang

KILL_AFTER_STAGES_SCRIPT = """
from streamsvm.execution.journal import Journal
def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)
def sync_then_kill(journal, original=Journal.sync_to_disk):
    original(journal)
    if journal.path.name.startswith("regions") and len(journal.records()) >= 3:
        kill_process()
get_reference_model()  # loads the compiled code once for all children
for index, stage in enumerate({stages}):
    if not (child := os.fork()):
        if stage == "three regions":
            Journal.sync_to_disk = sync_then_kill
        resources = dict(n_jobs=1 + (stage in ("reading", "partition")), memory_budget=f"{{1 + index}}GiB")
        with force_worker_processes(), call_after_stages(lambda name: name == stage and kill_process()):
            make_estimator({scenario!r}, work_dir="run", **resources).fit("data.h5")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
BLOCKING_STUBS = """
from streamsvm.svm.losses import base
from streamsvm.training import region_stage
def print_and_solve(*arguments, original=base.solve_dual):
    print("solving")
    return original(*arguments)
def print_and_block(*arguments, **options):
    print("solving", flush=True)
    time.sleep(600)
"""
PROCESS_POOL_SCRIPT = """
region_stage._train_batch = print_and_block
with force_worker_processes():
    make_estimator(DEFAULT, n_jobs=2, work_dir={work_dir!r}).fit(*make_data(DEFAULT))
"""
LARGE_REGION_SCRIPT = """
base.solve_dual = print_and_solve
X = np.random.default_rng(0).normal(size=(60_000, 20))
fixed = dict(scaling=None, kernel="rbf", C=1e6, gamma=0.01, epsilon=0.0, overlap=0, memory_budget="1GiB")
make_estimator(n_jobs={n_jobs}, region_size=40_000, **fixed).fit(X, X[::-1, 0])
"""


@pytest.mark.parametrize(
    ("scenario", "stages"),
    [(DEFAULT, [*STAGES[:7], "three regions"]), (BASE_MODEL_ALONE, [*STAGES[1:6], "assembly"])],
    ids=[DEFAULT, BASE_MODEL_ALONE],
)
def test_sigkill_after_each_stage_loses_no_checkpoint(tmp_path, scenario, stages):
    path = write_data(tmp_path / "data.h5", *make_data(scenario))
    with run_script(tmp_path, KILL_AFTER_STAGES_SCRIPT.format(scenario=scenario, stages=stages)) as child:
        assert child.communicate(timeout=300)[0].split() == [str(-signal.SIGKILL)] * len(stages)
    with count_trained_regions() as trained:
        model = make_estimator(scenario, work_dir=tmp_path / "run", n_jobs=3, memory_budget="700MiB").fit(path)
    assert is_same(model, scenario)
    assert trained.call_count == (len(model.regions_) - 3 if scenario == DEFAULT else 0)
    assert_single_commits(tmp_path / "run")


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
            make_estimator(DEFAULT, work_dir=tmp_path / "run").fit(*make_data(DEFAULT))
        child.kill()
        child.wait()
        assert is_same(make_estimator(DEFAULT, work_dir=tmp_path / "run").fit(*make_data(DEFAULT)), DEFAULT)
        wait_until(lambda: not any(map(is_running, workers)), STOP_TIMEOUT_SECONDS)
    assert len(workers) == 2


def test_the_pool_recovers_from_a_worker_killed_in_each_pass(tmp_path):
    original, killed = Backend.map_tasks, []

    def kill_worker_then_map_tasks(backend, *arguments):
        killed.append(wait_until(lambda: list_worker_processes(psutil.Process()))[0])
        killed[-1].kill()
        return original(backend, *arguments)

    path = write_data(tmp_path / "data.h5", *make_data(DEFAULT))
    with force_worker_processes(), mock.patch.object(Backend, "map_tasks", kill_worker_then_map_tasks):
        model = make_estimator(DEFAULT, n_jobs=2).fit(path)
    assert is_same(model, DEFAULT)
    assert len(killed) >= 5 and not list_worker_processes(psutil.Process())


def test_a_region_that_kills_three_workers_is_named(tmp_path):
    def train_or_kill(shared_worker, gram_bytes, regions, directory):
        if FAILING_REGION in regions:
            os.kill(os.getpid(), signal.SIGKILL)
        return region_stage._train_batch(shared_worker, gram_bytes, regions, directory)

    failing_worker = mock.patch.object(region_stage, "_train_batch", train_or_kill)
    with (
        force_worker_processes(),
        failing_worker,
        pytest.raises(RuntimeError, match=rf"Region {FAILING_REGION}, .* killed 3"),
    ):
        make_estimator(n_jobs=2, work_dir=tmp_path).fit(*make_data())
    assert is_same(make_estimator(work_dir=tmp_path).fit(*make_data()))


def test_ctrl_c_between_regions_resumes(tmp_path):
    original, region_count = (
        work_directory._JournalRecordStore.commit_records,
        len(get_reference_model(DEFAULT).regions_),
    )

    def commit_then_interrupt(records, payloads):
        original(records, payloads)
        if all(region in records for region in range(3)):
            signal.default_int_handler(signal.SIGINT, None)

    with (
        mock.patch.object(work_directory._JournalRecordStore, "commit_records", commit_then_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        make_estimator(DEFAULT, work_dir=tmp_path, n_jobs=2).fit(*make_data(DEFAULT))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamsvm")]
    with count_trained_regions() as trained:
        assert is_same(make_estimator(DEFAULT, work_dir=tmp_path).fit(*make_data(DEFAULT)), DEFAULT)
    assert 0 < trained.call_count <= region_count - 3


def test_fit_leaves_signal_handlers_as_they_were_and_runs_on_any_thread():
    before = signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: make_estimator().fit(*make_data()), range(2)))
    assert all(map(is_same, [*models, make_estimator().fit(*make_data())]))
    assert signal.getsignal(signal.SIGTERM) == before
