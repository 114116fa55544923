"""Clocks, cores, peak memory and tables, shared by all benchmarks."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil
from threadpoolctl import threadpool_limits

MIB = 2**20
MIN_SAMPLING_INTERVAL_SECONDS = 0.02
SAMPLER_CPU_FRACTION = 0.03


def time_call[Result](function: Callable[..., Result], *args, **kwargs) -> tuple[Result, float]:
    """The function's result, and the seconds it took."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    return statistics.median(time_call(function)[1] for _ in range(repeats))


def add_cores_option(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--cores", "--n-jobs", type=int, default=default, help="the cores that every method gets")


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


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int


def measure_tree_pss(root: psutil.Process) -> int:
    """The proportional set size of a process and its descendants, in which a shared page counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # workers end at any time
            total += process.memory_full_info().pss
    return total


def run_measured(command: Sequence[object]) -> Usage:
    """Run a command to its end, and sample the memory of its process tree meanwhile."""
    own_pss = psutil.Process().memory_full_info().pss
    start_time, peak = time.perf_counter(), 0
    with subprocess.Popen([str(argument) for argument in command]) as child:
        root = psutil.Process(child.pid)
        while child.returncode is None:
            sample_start_time = time.thread_time()
            # This process is charged part of the shared libraries, which understates the child's PSS.
            # The decrease in its own PSS since the start is an upper bound on that part.
            shared = max(0, own_pss - psutil.Process().memory_full_info().pss)
            peak = max(peak, measure_tree_pss(root) + shared)
            # The kernel walks every page for a sample, so the interval is proportional to the last one's CPU time.
            interval = (time.thread_time() - sample_start_time) / SAMPLER_CPU_FRACTION
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(interval, MIN_SAMPLING_INTERVAL_SECONDS))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Usage(time.perf_counter() - start_time, peak)


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    """`None` where either side was not measured."""
    return numerator / denominator if numerator is not None and denominator else None


def format_cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.5 else f"{value:.3g}"
    return "" if value is None else str(value)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Floats keep three digits, and `None` is an empty cell."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in lines)
