"""A small reference fit, and fault injection helpers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import psutil

from streamsvm import StreamSVR
from streamsvm.execution import memory_plan
from streamsvm.training import worker

FAILING_REGION = 3


@cache
def data(n_rows=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=n_rows)


def estimator(**overrides):
    return StreamSVR(
        **{"region_size": 100, "effort": "fast", "base_model": None, "overlap": 1.5, "n_jobs": 1, "verbose": False}
        | overrides
    )


def bits(model):
    return model.predict(data()[0] * 1.1).tobytes()


def undisturbed(n_rows=600):
    """Trained in memory, on one thread."""
    return _fit_reference_model(n_rows)


@cache
def _fit_reference_model(n_rows):
    return estimator().fit(*data(n_rows))


def is_same(model, n_rows=600):
    return bits(model) == bits(undisturbed(n_rows))


def write_data(path, X, y, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **options)
        file["y"] = y
    return path


def spy_on_region_training():
    """A mock whose calls are the regions trained in this process."""
    undisturbed(600), undisturbed(4000)  # so that comparing with them trains none
    return mock.patch.object(worker, "_train_record", wraps=worker._train_record)


def force_worker_processes():
    """Small runs would use threads."""
    return mock.patch.object(memory_plan, "_MIN_ROWS_FOR_PROCESSES", 0)


def kill_worker_at_failing_region(worker_config, shard, locator, regions, directory):
    if FAILING_REGION in regions:
        os.kill(os.getpid(), signal.SIGKILL)
    return worker.train_batch_to_file(worker_config, shard, locator, regions, directory)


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
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))} | environment
    options = {"cwd": directory, "env": environment, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with psutil.Popen([sys.executable, "-u", str(path)], **options) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
