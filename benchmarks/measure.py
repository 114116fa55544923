"""Timing, core limits, peak memory, subcommands and Markdown output, shared by all benchmarks."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import psutil
from threadpoolctl import threadpool_limits

MIB = 2**20
MIN_SAMPLING_INTERVAL_SECONDS = 0.02
SAMPLER_CPU_FRACTION = 0.03


def time_call[Result](function: Callable[..., Result], *args, **kwargs) -> tuple[Result, float]:
    """Return the function's result and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    return statistics.median(time_call(function)[1] for _ in range(repeats))


def add_cores_option(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--cores", type=int, default=default, help=f"the cores of every method (default: {default})")


def use_cores(count: int) -> None:
    """Confine this process, its threads and its future children to the same `count` cores."""
    process = psutil.Process()
    allowed = process.cpu_affinity()
    if not 1 <= count <= len(allowed):
        raise SystemExit(f"Cannot use {count} cores: this process has {len(allowed)}.")
    # Affinity belongs to a thread, and BLAS starts its threads on import.
    for thread in process.threads():
        psutil.Process(thread.id).cpu_affinity(allowed[:count])
    threadpool_limits(count)


@contextmanager
def open_dask_client(worker_count: int) -> Iterator:
    """Start a cluster on loopback. Its scheduler and nannies run in this process."""
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=worker_count, **settings) as cluster, Client(cluster) as client:
        yield client


def run_subcommand(description: str, modules: Iterable[ModuleType]) -> None:
    """Each module is a subcommand of its name, and defines `add_options(parser)` and `run_benchmark(options)`."""
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(required=True)
    for module in modules:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__.replace("%", "%%"), description=module.__doc__)
        command.set_defaults(module=module)
        add_cores_option(command, default=2)
        module.add_options(command)
    options = parser.parse_args()
    use_cores(options.cores)
    options.module.run_benchmark(options)


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int


def measure_tree_pss(root: psutil.Process) -> int:
    """Return the proportional set size of a process and its descendants, in which a shared page counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # workers end at any time
            total += process.memory_full_info().pss
    return total


def measure_library_pss() -> int:
    """Return the file-backed part of this process's PSS, which the allocator's release of memory does not change."""
    return 1024 * int(re.search(r"Pss_File:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def run_measured(command: Sequence[object]) -> Usage:
    """Run a command to its end, and sample the memory of its process tree meanwhile."""
    initial_library_pss = measure_library_pss()
    start_time, tree_peak, peak = time.perf_counter(), 0, 0
    with subprocess.Popen([str(argument) for argument in command]) as child:
        root = psutil.Process(child.pid)
        while child.returncode is None:
            sample_start_time = time.thread_time()
            if (tree_pss := measure_tree_pss(root)) > tree_peak:
                # This process is charged part of the shared libraries, which understates the child's PSS.
                # The decrease in its own PSS since the start is an upper bound on that part.
                tree_peak, peak = tree_pss, max(peak, tree_pss + max(0, initial_library_pss - measure_library_pss()))
            # The kernel walks every page for a sample, so the interval is proportional to the last one's CPU time.
            interval = (time.thread_time() - sample_start_time) / SAMPLER_CPU_FRACTION
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(interval, MIN_SAMPLING_INTERVAL_SECONDS))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Usage(time.perf_counter() - start_time, peak)


def run_script(script: str, *arguments: object) -> Usage:
    """Run Python source in a new process, so that the benchmark's imports count towards neither time nor memory."""
    return run_measured([sys.executable, "-P", "-c", script, *arguments])


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    """Return None if either side was not measured."""
    return numerator / denominator if numerator is not None and denominator else None


def format_cell(value: object) -> str:
    """Floats keep three digits, and None is an empty cell."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.5 else f"{value:.3g}"
    return "" if value is None else str(value)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)


def print_header(*names: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
