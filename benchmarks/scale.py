"""How time and memory scale: with the rows, the budget, the columns and classes, the workers, and on Dask."""

import argparse
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import psutil
from file_fit import add_file_options, fit_file
from measure import MIB, format_markdown_table, run_measured, time_call, use_cores

import streamsvm
from streamsvm.datasets import make_thesis_data, thesis_truth, write_thesis_data

TEST_SEED = 2020
PARALLEL_STAGES = ("profiling", "routing", "splitting", "training")  # tuning scales to a few threads at most
EXTRAPOLATED_CORE_COUNTS = (8, 32)
WORKFLOW_SCRIPT = """
import sys, streamsvm
data, saved, out = sys.argv[1:]
streamsvm.{estimator}(memory_budget={budget!r}, n_jobs={cores}).fit(data).save(saved)
model = streamsvm.load(saved).set_params(n_jobs={cores})
model.score(data)
model.predict(data)
model.predict_to(data, out, method="predict_proba" if hasattr(model, "classes_") else "predict")
model.save(saved)
"""


def get_or_write_thesis_file(options: argparse.Namespace, n_rows: int) -> Path:
    """The file that --data names, if it has this many rows, or a new one."""
    if options.data and streamsvm.open_source(options.data).n_rows == n_rows:
        return options.data
    path = options.temporary_directory / f"thesis-{n_rows}.h5"
    write_thesis_data(path, n_rows)
    return path


def fit_thesis(data: Path, options: argparse.Namespace, cores: int) -> list:
    """Seconds from the file to the saved model, peak MiB, and the RMSE against the truth."""
    saved = options.temporary_directory / "model.h5"
    usage = fit_file("StreamSVR", data, saved, loss="pinball", memory_budget=options.budget, n_jobs=cores)
    X, _ = make_thesis_data(500_000, random_state=TEST_SEED)
    errors = streamsvm.load(saved).predict(X) - thesis_truth(X)
    return [usage.seconds, usage.peak_bytes / MIB, float(np.sqrt(np.mean(errors**2)))]


def warm_up_jit(options: argparse.Namespace) -> None:
    streamsvm.StreamSVR(loss="pinball").fit(get_or_write_thesis_file(options, 20_000))


def benchmark_rows(options: argparse.Namespace) -> str:
    """Fit each number of rows under one budget."""
    warm_up_jit(options)
    table_rows: list[list] = []
    for n_rows in options.rows:
        table_rows.append([n_rows, *fit_thesis(get_or_write_thesis_file(options, n_rows), options, options.cores)])
        table_rows[-1].append(table_rows[-1][1] / table_rows[0][1])
    return format_markdown_table(["rows", "seconds", "peak, MiB", "RMSE", "time / first"], table_rows)


def time_stages(data: Path, options: argparse.Namespace, n_jobs: int) -> dict[str, tuple[float, float]]:
    """Return the wall and CPU seconds of each stage of a fit, from its log."""
    logger, handler = logging.getLogger("streamsvm"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    _, seconds = time_call(streamsvm.StreamSVR("pinball", memory_budget=options.budget, n_jobs=n_jobs).fit, data)
    logger.removeHandler(handler)
    stages = {record.args[0]: record.args[1:] for record in handler.buffer if record.msg.startswith("Stage")}
    return stages | {"other": (seconds - sum(wall for wall, _ in stages.values()), None)}


def format_speed_up(name: str, serial_fraction: float) -> list:
    """Extrapolate by Amdahl's law."""
    speed_ups = [1 / (serial_fraction + (1 - serial_fraction) / count) for count in EXTRAPOLATED_CORE_COUNTS]
    return [name, serial_fraction, *speed_ups]


def benchmark_workers(options: argparse.Namespace) -> str:
    """Fit with one worker and with one for each core, and estimate the serial fraction in two ways."""
    warm_up_jit(options)
    data, cores = get_or_write_thesis_file(options, options.rows[0]), options.cores
    serial, parallel = (time_stages(data, options, count) for count in (1, cores))
    serial_seconds, parallel_seconds = (sum(wall for wall, _ in stages.values()) for stages in (serial, parallel))
    stage_rows = [[stage, *serial[stage], *parallel[stage], serial[stage][0] / parallel[stage][0]] for stage in serial]
    stage_rows.append(["fit", serial_seconds, None, parallel_seconds, None, serial_seconds / parallel_seconds])
    single_task_fraction = 1 - sum(serial[stage][0] for stage in PARALLEL_STAGES) / serial_seconds
    karp_flatt_fraction = (parallel_seconds / serial_seconds - 1 / cores) / (1 - 1 / cores)
    stage_header = ["stage", "1 worker, s", "CPU s", f"{cores} workers, s", "CPU s", "speed-up"]
    estimates = [
        format_speed_up("stages that are one task", single_task_fraction),
        format_speed_up("measured speed-up (Karp-Flatt)", karp_flatt_fraction),
    ]
    header = ["estimate", "serial fraction", *(f"{count} cores, extrapolated" for count in EXTRAPOLATED_CORE_COUNTS)]
    return f"{format_markdown_table(stage_header, stage_rows)}\n\n{format_markdown_table(header, estimates)}"


def benchmark_dask(options: argparse.Namespace) -> str:
    """Fit with local workers, and on a Dask cluster of as many with and without a shared work_dir."""
    from distributed import Client, LocalCluster

    warm_up_jit(options)
    data, (X, _) = get_or_write_thesis_file(options, options.rows[0]), make_thesis_data(200_000, random_state=TEST_SEED)
    estimator = partial(streamsvm.StreamSVR, "pinball", memory_budget=options.budget, n_jobs=options.cores)
    local_model, local_seconds = time_call(estimator().fit, data)
    table_rows: list[list] = [["local workers", local_seconds, 1.0, None, None, None, None]]
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=options.cores, **settings) as cluster, Client(cluster) as client:
        estimator(executor=client).fit(*make_thesis_data(20_000))  # imports and loads compiled code on the workers
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]

        def measure_cpu_seconds() -> np.ndarray:
            """A LocalCluster's scheduler and nannies run in this process."""
            return np.array([time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)])

        for name, work_dir in (("shared work_dir", options.temporary_directory / "run"), ("rows shipped", None)):
            start = measure_cpu_seconds()
            model, seconds = time_call(estimator(executor=client, work_dir=work_dir).fit, data)
            own, remote = (measure_cpu_seconds() - start).tolist()
            is_identical = np.array_equal(model.predict(X), local_model.predict(X))
            table_rows.append(
                [f"Dask, {name}", seconds, seconds / local_seconds, own, remote, own / remote, str(is_identical)]
            )
    header = [
        "run",
        "seconds",
        "time / local",
        "coordinator and scheduler, CPU s",
        "workers, CPU s",
        "ratio",
        "bit-identical",
    ]
    return format_markdown_table(header, table_rows)


def make_wide_data(rng: np.random.Generator, n_rows: int, n_columns: int) -> tuple:
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    return X, X[:, :200].sum(axis=1) + np.sin(X[:, 0])


def make_multiclass_data(rng: np.random.Generator, n_rows: int, n_classes: int) -> tuple:
    y = rng.integers(n_classes, size=n_rows)
    return (rng.standard_normal((n_classes, 10))[y] + 0.6 * rng.standard_normal((n_rows, 10))).astype(np.float32), y


def make_noisy_data(rng: np.random.Generator, n_rows: int) -> tuple:
    """Generate noisy labels, for which tuning selects large regions."""
    X = rng.standard_normal((n_rows, 15), np.float32)
    return X, np.sin(X @ rng.standard_normal((15, 8)) / 3).sum(axis=1) + rng.standard_normal(n_rows) > 0


def make_duplicate_rows(rng: np.random.Generator, n_rows: int) -> tuple:
    return np.ones((n_rows, 15), np.float32), rng.standard_normal(n_rows)


def make_pure_block(rng: np.random.Generator, n_rows: int) -> tuple:
    X = rng.random((n_rows, 15), np.float32)
    return X, (X[:, 0] > 0.95) & (X[:, 1] > X[:, 2])


CASES: dict[str, tuple[str, Callable[[np.random.Generator], tuple]]] = {
    "narrow": ("StreamSVR", lambda rng: make_thesis_data(2_000_000)),
    "noisy": ("StreamSVC", partial(make_noisy_data, n_rows=500_000)),
    "1000-columns": ("StreamSVR", partial(make_wide_data, n_rows=30_000, n_columns=1000)),
    "10000-columns": ("StreamSVR", partial(make_wide_data, n_rows=3000, n_columns=10_000)),
    "1000-classes": ("StreamSVC", partial(make_multiclass_data, n_rows=8000, n_classes=1000)),
    "equal-rows": ("StreamSVR", partial(make_duplicate_rows, n_rows=13_000_000)),
    "pure-block": ("StreamSVC", partial(make_pure_block, n_rows=4_000_000)),
}


def find_minimum_budget(estimator: str, data: Path) -> str:
    try:
        getattr(streamsvm, estimator)(memory_budget=1).fit(data)
    except ValueError as error:
        return re.findall(r'memory_budget="(\w+)"', str(error))[0]
    raise SystemExit("A budget of one byte was accepted.")


def benchmark_budgets(options: argparse.Namespace) -> str:
    """Fit, save, load, score and predict hard inputs. --budget minimum uses the minimum that the error states."""
    data, table_rows = options.temporary_directory / "data.h5", []
    for case in options.cases:
        estimator, make_data = CASES[case]
        with h5py.File(data, "w") as file:
            file["X"], file["y"] = make_data(np.random.default_rng(0))
        budget = find_minimum_budget(estimator, data) if options.budget == "minimum" else options.budget
        if options.cold:
            shutil.rmtree(options.temporary_directory / "cache", ignore_errors=True)
            os.environ["NUMBA_CACHE_DIR"] = str(options.temporary_directory / "cache")
        script = WORKFLOW_SCRIPT.format(estimator=estimator, budget=budget, cores=options.cores)
        files = data, options.temporary_directory / "model.h5", options.temporary_directory / "out.h5"
        usage = run_measured([sys.executable, "-P", "-c", script, *files])
        table_rows.append([case, budget, usage.peak_bytes / MIB, usage.seconds])
    return format_markdown_table(["case", "budget", "peak, MiB", "seconds"], table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (benchmark_rows, benchmark_workers, benchmark_dask, benchmark_budgets):
        subparser = commands.add_parser(command.__name__.removeprefix("benchmark_"), help=command.__doc__)
        subparser.set_defaults(command=command)
        add_file_options(subparser)
        if command is benchmark_budgets:
            subparser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
            subparser.add_argument("--cold", action="store_true", help="compile anew for each case")
        else:
            subparser.add_argument(
                "--rows", type=int, nargs="+" if command is benchmark_rows else 1, default=[13_000_000]
            )
            subparser.add_argument("--data", type=Path, help="a file from write_thesis_data, to save writing one")
    options = parser.parse_args()
    use_cores(options.cores)
    with TemporaryDirectory(dir=options.directory) as directory:
        options.temporary_directory = Path(directory)
        print(options.command(options))


if __name__ == "__main__":
    main()
