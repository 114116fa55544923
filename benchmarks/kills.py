"""Real signals at random moments of a run: nothing may be lost, and Ctrl-C and SIGTERM must stop it quickly."""

import argparse
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from measure import format_markdown_table, time_call

import streamsvm
from streamsvm.datasets import make_thesis_data, write_thesis_data
from streamsvm.execution.journal import Journal

FIT_SCRIPT = """
import signal, sys
from streamsvm import StreamSVR
signal.signal(signal.SIGINT, signal.default_int_handler)
data, run, model, n_jobs, budget = sys.argv[1:]
print(flush=True)
StreamSVR("pinball", work_dir=run, n_jobs=int(n_jobs), memory_budget=budget).fit(data).save(model)
"""
FAULT_SIGNALS = {"parent": signal.SIGKILL, "worker": signal.SIGKILL, "Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM}


def start_fit(data: Path, directory: Path, n_jobs: int, budget: str) -> psutil.Popen:
    """Returns once the imports are done."""
    command = [sys.executable, "-P", "-c", FIT_SCRIPT, data, directory / "run", directory / "model.h5", n_jobs, budget]
    with open(directory / "log", "a") as log:
        child = psutil.Popen(list(map(str, command)), stdout=-1, stderr=log, process_group=0)
    child.stdout.readline()
    return child


def find_workers(child: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process for process in child.children() if "LokyProcess" in " ".join(process.cmdline())]
    return []


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def measure_shutdown(child: psutil.Popen, fault: str) -> float:
    """Send the signal for `fault`, and return the seconds until `child` and its workers have exited."""
    workers, started = find_workers(child), time.perf_counter()
    os.killpg(child.pid, FAULT_SIGNALS[fault]) if fault == "Ctrl-C" else child.send_signal(FAULT_SIGNALS[fault])
    child.wait(60)
    while any(map(is_alive, workers)) and time.perf_counter() < started + 60:
        time.sleep(0.01)
    return time.perf_counter() - started


def read_committed_regions(directory: Path) -> list[int]:
    keys = []
    for path in directory.rglob("regions-*.journal"):
        with Journal(path) as journal:
            keys += [record.key for record in journal.records()]
    return keys


def run_with_faults(
    data: Path,
    directory: Path,
    max_delay: float,
    rng: np.random.Generator,
    faults: list[str],
    max_shutdown_seconds: Counter,
) -> None:
    """Complete one fit while injecting `faults`, resuming with different resources after each fatal one."""
    child, previous_commits = None, []
    while True:
        if child is None:
            n_jobs = 3 if faults and faults[-1] == "worker" else rng.choice([1, 2, 3])
            child = start_fit(data, directory, n_jobs, f"{rng.choice([1200, 1500, 2000])}MiB")
        targets_worker = bool(faults) and faults[-1] == "worker"
        while targets_worker and child.poll() is None and not find_workers(child):
            time.sleep(0.02)
        with suppress(psutil.TimeoutExpired):
            if child.wait(rng.uniform(0, max_delay / 2 if targets_worker else max_delay) if faults else 600):
                raise SystemExit(f"A run failed:\n{(directory / 'log').read_text()}")
            return
        if not targets_worker:
            fault = faults.pop()
            max_shutdown_seconds[fault], child = max(max_shutdown_seconds[fault], measure_shutdown(child, fault)), None
            if (current_commits := read_committed_regions(directory))[: len(previous_commits)] != previous_commits:
                raise SystemExit("Finished regions were lost.")
            previous_commits = current_commits
        elif workers := find_workers(child):
            with suppress(psutil.NoSuchProcess):
                workers[rng.integers(len(workers))].kill()
                faults.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="SIGKILLs: a third of workers, the rest of the parent")
    parser.add_argument("--stops", type=int, default=10, help="Ctrl-Cs and SIGTERMs")
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, (X, _) = np.random.default_rng(options.seed), make_thesis_data(50_000, random_state=1)
    planned_faults = ["worker" if index % 3 == 2 else "parent" for index in range(options.kills)]
    planned_faults += ["Ctrl-C" if index % 2 else "SIGTERM" for index in range(options.stops)]
    faults, max_shutdown_seconds, n_runs = rng.permutation(planned_faults).tolist(), Counter[str](), 0
    with TemporaryDirectory() as temporary_directory:
        data = Path(temporary_directory, "data.h5")
        write_thesis_data(data, options.rows)
        model = streamsvm.StreamSVR("pinball", n_jobs=2).fit(data)  # compiles
        _, seconds = time_call(model.fit, data)
        while faults:
            with TemporaryDirectory(dir=temporary_directory) as name:
                fault_count = len(faults)
                run_with_faults(data, directory := Path(name), 0.7 * seconds, rng, faults, max_shutdown_seconds)
                seconds *= 0.7 if len(faults) == fault_count else 1  # the machine has become faster than it was
                if not np.array_equal(streamsvm.load(directory / "model.h5").predict(X), model.predict(X)):
                    raise SystemExit("An interrupted run gave different predictions.")
                if sorted(read_committed_regions(directory)) != list(range(len(model.regions_))):
                    raise SystemExit("A region was committed twice.")
            n_runs += 1
            print(f"Run {n_runs} is intact, with {len(faults)} faults remaining.", file=sys.stderr)
    rows = [[fault, planned_faults.count(fault), max_shutdown_seconds.get(fault)] for fault in FAULT_SIGNALS]
    print(format_markdown_table(["fault", "count", "maximum shutdown time, s"], rows))
    print(f"\nAll {n_runs} runs were bit-identical to the uninterrupted run, and committed each region once.")


if __name__ == "__main__":
    main()
