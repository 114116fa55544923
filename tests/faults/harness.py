"""Small reference fits, and fault injection helpers."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import psutil
import pytest

from streamsvm import StreamSVR
from streamsvm.config import FitConfig
from streamsvm.execution import memory_plan, source_passes
from streamsvm.execution.journal import Journal
from streamsvm.training import reading, region_stage

# All three scenarios fit the default model. The first only divides few rows into several regions.
SMALL_REGIONS, DEFAULT, BASE_MODEL_ALONE = "small regions", "default", "base model alone"
STAGES = ("reading", "encoding", "base model", "metric", "search", "validation", "partition", "regions", "assembly")
SMALL_BUCKET_BYTES = 40_000


@cache
def make_wave_data(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=row_count)


def make_data(scenario=SMALL_REGIONS):
    return _find_step_data() if scenario == BASE_MODEL_ALONE else make_wave_data(4000 if scenario == DEFAULT else 600)


@cache
def _find_step_data():
    """Whether validation drops the regions depends on the noise, so several draws are tried."""
    X = make_wave_data(600)[0]
    draws = ((np.floor(X) % 2).sum(axis=1) + np.random.default_rng(seed).normal(0, 0.5, len(X)) for seed in range(20))
    return X, next(y for y in draws if make_estimator(DEFAULT).fit(X, y).regions_["base_model_only"].all())


def make_estimator(scenario=SMALL_REGIONS, **overrides):
    region_size = 100 if scenario == SMALL_REGIONS else "auto"
    return StreamSVR(**{"region_size": region_size, "n_jobs": 1, "verbose": False} | overrides)


def get_prediction_bytes(model):
    X = make_data()[0] * 1.1
    return model.predict(X).tobytes() + model.predict_interval(X[:50]).tobytes()


def get_reference_model(scenario=SMALL_REGIONS):
    """Trained in memory, on one thread."""
    return _fit_reference_model(scenario)


@cache
def _fit_reference_model(scenario):
    model = make_estimator(scenario).fit(*make_data(scenario))
    assert model.regions_["base_model_only"].all() if scenario == BASE_MODEL_ALONE else len(model.regions_) > 5
    return model


def is_same(model, scenario=SMALL_REGIONS):
    return get_prediction_bytes(model) == get_prediction_bytes(get_reference_model(scenario))


def write_data(path, X, y, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **options)
        file["y"] = y
    return path


@contextmanager
def count_trained_regions():
    """Yield a mock with a call for each final region that this process starts to train in the block."""
    counter, original = mock.Mock(), region_stage.RegionWorker.iter_region_rows

    def iter_and_count(worker, regions):
        for region, rows in original(worker, regions):
            if not isinstance(rows, bytes):
                counter(region)
            yield region, rows

    with mock.patch.object(region_stage.RegionWorker, "iter_region_rows", iter_and_count):
        yield counter


@contextmanager
def call_after_stages(callback):
    """Call `callback` with the name of each stage that finishes in the block."""

    class StageHandler(logging.Handler):
        def handle(self, record):
            if record.msg.startswith("Stage"):
                callback(record.args[0])

    logger, handler = logging.getLogger("streamsvm"), StageHandler()
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield


@contextmanager
def interrupt_after_stage(stage):
    def raise_interrupt(name):
        if name == stage:
            raise KeyboardInterrupt

    with call_after_stages(raise_interrupt), pytest.raises(KeyboardInterrupt):
        yield


def assert_single_commits(work_dir):
    """A stage or a region that was computed again after its commit has two records."""
    paths = list(work_dir.rglob("*.journal"))
    assert paths
    for path in paths:
        with Journal(path) as journal:
            keys = [record.key for record in journal.records()]
        assert len(keys) == len(set(keys)), path.name


@contextmanager
def force_worker_processes():
    """Small runs would use threads. The workers get this process's bucket size."""
    code = f"from streamsvm.execution import memory_plan; memory_plan._BUCKET_BYTES = {memory_plan._BUCKET_BYTES}"
    with (
        mock.patch.object(memory_plan, "_MIN_ROWS_FOR_PROCESSES", 0),
        mock.patch.object(reading, "_MAX_THREAD_PASS_VALUES", 0),
        mock.patch.object(reading, "import_training_code", partial(exec, code, {})),
    ):
        yield


@contextmanager
def lower_thresholds(sample_rows=1500, base_model_rows=2000):
    """Give a few thousand rows several chunks, a dense sample, a sampled base model and several buckets."""

    def create_config(**fields):
        config = FitConfig(**fields)
        sample = replace(config.sample, max_rows=sample_rows, statistics_rows=sample_rows // 2, dense_cell_rows=400)
        base_model = config.base_model and replace(config.base_model, max_rows=base_model_rows)
        return replace(config, sample=sample, base_model=base_model)

    with (
        mock.patch("streamsvm.estimators.parameters.FitConfig", create_config),
        mock.patch.object(source_passes, "CHUNK_BYTES", 25_000),
        mock.patch.object(memory_plan, "_BUCKET_BYTES", SMALL_BUCKET_BYTES),
    ):
        yield


def list_worker_processes(process):
    return [child for child in process.children() if is_running(child) and "LokyProcess" in " ".join(child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(0.01)
    return result


@contextmanager
def run_script(directory, code, **environment):
    """Run code as a script with no `__main__` guard, in a process group of its own, with this module's names."""
    path = Path(directory, "script.py")
    path.write_text("from faults.harness import *\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n" + code)
    search_paths = [*map(str, Path(__file__).parents[1:3]), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_paths)} | environment
    options = {"cwd": directory, "env": environment, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with psutil.Popen([sys.executable, "-u", str(path)], **options) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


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
