"""How time and memory scale: with the workers, with tenfold inputs, on Dask, and under a budget."""

import argparse
import logging
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
import psutil
from file_fit import add_file_options
from measure import MIB, open_dask_client, print_header, print_row, run_script, time_call, use_cores

import streamsvm
from streamsvm.datasets import make_thesis_data, write_thesis_data

TEST_SEED = 2020
WARM_UP_ROWS = 20_000
EXTRAPOLATED_CORE_COUNTS = (8, 32)
GROWTH_FACTOR = 10
# The fit on warm_up.parquet loads the compiled code, and is not timed.
GROWTH_SCRIPT = """
import pathlib, sys, time, streamsvm
directory, update_count = pathlib.Path(sys.argv[1]), int(sys.argv[2])
streamsvm.{estimator}(**{parameters!r}).fit(directory / "warm_up.parquet")
model = streamsvm.{estimator}(work_dir=directory / "run" if update_count else None, **{parameters!r})
start_time = time.perf_counter()
model.fit(directory / "0.parquet")
start_time = time.perf_counter() if update_count else start_time
for index in range(update_count):
    model.partial_fit(directory / f"{{index + 1}}.parquet")
(directory / "seconds").write_text(str(time.perf_counter() - start_time))
"""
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


def write_training_file(options: argparse.Namespace) -> Path:
    write_thesis_data(path := options.temporary_directory / "train.h5", options.rows)
    return path


def create_regressor(options: argparse.Namespace, **parameters: object) -> streamsvm.StreamSVR:
    return streamsvm.StreamSVR("pinball", memory_budget=options.budget, verbose=False, **parameters)


def time_stages(path: Path, options: argparse.Namespace, n_jobs: int) -> dict[str, np.ndarray]:
    """Return the wall and CPU seconds of each stage of a fit, from its log. Time between stages counts as one core."""
    logger, handler = logging.getLogger("streamsvm"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    _, seconds = time_call(create_regressor(options, n_jobs=n_jobs).fit, path)
    logger.removeHandler(handler)
    stages: dict[str, np.ndarray] = defaultdict(partial(np.zeros, 2))
    for record in handler.buffer:
        if record.msg.startswith("Stage"):
            stages[record.args[0]] += record.args[1:]
    stages["other"] = np.full(2, seconds - sum(stages.values())[0])
    stages["fit"] = sum(stages.values())
    return stages


def benchmark_workers(options: argparse.Namespace) -> None:
    """Fit with one worker and with one for each core, and estimate the serial fraction in two ways."""
    if (cores := options.cores) < 2:
        raise SystemExit(f"Comparing worker counts needs --cores of 2 or more; got {cores}.")
    create_regressor(options).fit(*make_thesis_data(min(WARM_UP_ROWS, options.rows)))  # compiles
    path = write_training_file(options)
    serial, parallel = (time_stages(path, options, count) for count in (1, cores))
    print_header("stage", "1 worker, s", "CPU s", f"{cores} workers, s", "CPU s", "speed-up")
    for stage in serial:
        print_row(stage, *serial[stage], *parallel[stage], serial[stage][0] / parallel[stage][0])
    (serial_seconds, _), (parallel_seconds, cpu_seconds) = serial["fit"], parallel["fit"]
    # By Amdahl's law, the wall time on n cores is s + (1 − s) / n of the work, for the serial fraction s.
    print_header("estimate", "serial fraction, %", *(f"speed-up on {n} cores" for n in EXTRAPOLATED_CORE_COUNTS))
    for name, work_seconds in ("from idle cores", cpu_seconds), ("from the speed-up (Karp-Flatt)", serial_seconds):
        fraction = (cores * parallel_seconds / work_seconds - 1) / (cores - 1)
        print_row(name, 100 * fraction, *(1 / (fraction + (1 - fraction) / n) for n in EXTRAPOLATED_CORE_COUNTS))


def benchmark_dask(options: argparse.Namespace) -> None:
    """Fit with local workers, and on a Dask cluster of as many with and without a shared work_dir."""
    warm_up_rows, (X, _) = make_thesis_data(min(WARM_UP_ROWS, options.rows)), make_thesis_data(20_000, TEST_SEED)
    path, create_model = write_training_file(options), partial(create_regressor, options, n_jobs=options.cores)
    create_model().fit(*warm_up_rows)  # compiles
    local_model, local_seconds = time_call(create_model().fit, path)
    cpu_header = "coordinator and scheduler, CPU s", "workers, CPU s", "coordinator / workers"
    print_header("run", "seconds", "time / local", *cpu_header, "bit-identical")
    print_row("local workers", local_seconds, 1, *[None] * 4)
    with open_dask_client(options.cores) as client:
        create_model(executor=client).fit(*warm_up_rows)  # imports and loads compiled code on the workers
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]

        def measure_cpu_seconds() -> np.ndarray:
            return np.array([time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)])

        for name, work_dir in ("shared work_dir", options.temporary_directory / "run"), ("no work_dir", None):
            initial_cpu_seconds = measure_cpu_seconds()
            model, seconds = time_call(create_model(executor=client, work_dir=work_dir).fit, path)
            cpu_seconds = measure_cpu_seconds() - initial_cpu_seconds
            is_identical = np.array_equal(model.predict(X), local_model.predict(X))
            times = seconds, seconds / local_seconds, *cpu_seconds, np.divide(*cpu_seconds)
            print_row(f"Dask, {name}", *times, is_identical)


def make_growth_frame(seed: int, row_count: int, category_count: int = 0, class_count: int = 0) -> pd.DataFrame:
    """Return six numeric features, a category unless `category_count` is 0, and a noisy target or class `y`."""
    rng, effect_rng = np.random.default_rng(seed), np.random.default_rng(TEST_SEED)
    X = rng.uniform(-1, 1, (row_count, 6)).astype(np.float32)
    frame, y = pd.DataFrame(X).add_prefix("x"), rng.normal(np.sin(3 * X + np.roll(X, 1, axis=1)).sum(axis=1), 0.3)
    if category_count:
        codes = rng.integers(category_count, size=row_count)
        frame["category"] = np.char.add("level ", codes.astype(str))
        y += effect_rng.normal(size=category_count)[codes]
    return frame.assign(y=pd.qcut(y, class_count, labels=False) if class_count else y)


def measure_growth_fit(
    options: argparse.Namespace, rows: int, categories: int = 0, classes: int = 0, updates: int = 0
) -> np.ndarray:
    """Return the seconds and peak MiB of a fit from a file, or of `updates` updates of 1% of `rows` each."""
    script = GROWTH_SCRIPT.format(
        estimator="StreamSVC" if classes else "StreamSVR",
        parameters={"memory_budget": options.budget, "n_jobs": options.cores, "verbose": False},
    )
    with TemporaryDirectory(dir=options.temporary_directory) as name:
        make_growth_frame(0, min(rows, 2_000), categories, min(classes, 3)).to_parquet(Path(name, "warm_up.parquet"))
        for index, row_count in enumerate([rows, *[rows // 100] * updates]):
            make_growth_frame(index, row_count, categories, classes).to_parquet(Path(name, f"{index}.parquet"))
        usage = run_script(script, name, updates)
        return np.array([float(Path(name, "seconds").read_text()), usage.peak_bytes / MIB])


# The arguments of `measure_growth_fit` before the named one grows.
GROWTH_CASES = {
    "rows": {"rows": 200_000},
    "categories": {"rows": 100_000, "categories": 1_000},
    "classes": {"rows": 20_000, "classes": 5},
    "updates": {"rows": 20_000, "updates": 4},
}


def benchmark_growth(options: argparse.Namespace) -> None:
    """Compare time and peak memory before and after the rows, categories, classes or updates grow tenfold."""
    header = "seconds", "peak, MiB", "seconds, tenfold", "peak, MiB, tenfold", "time ratio", "memory ratio"
    print_header("what grows", "from", "rows", *header)
    for name in options.cases:
        sizes = GROWTH_CASES[name] | {"rows": round(options.row_fraction * GROWTH_CASES[name]["rows"])}
        before = measure_growth_fit(options, **sizes)
        after = measure_growth_fit(options, **sizes | {name: GROWTH_FACTOR * sizes[name]})
        print_row(name, sizes[name], sizes["rows"], *before, *after, *after / before)


def make_wide_data(rng: np.random.Generator, row_count: int, column_count: int) -> tuple:
    X = rng.standard_normal((row_count, column_count), np.float32)
    return X, X[:, :200].sum(axis=1) + np.sin(X[:, 0])


def make_multiclass_data(rng: np.random.Generator, row_count: int, class_count: int) -> tuple:
    y = rng.integers(class_count, size=row_count)
    return (rng.standard_normal((class_count, 10))[y] + 0.6 * rng.standard_normal((row_count, 10))).astype(
        np.float32
    ), y


def make_noisy_data(rng: np.random.Generator, row_count: int) -> tuple:
    """Generate noisy labels, for which tuning selects large regions."""
    X = rng.standard_normal((row_count, 15), np.float32)
    return X, np.sin(X @ rng.standard_normal((15, 8)) / 3).sum(axis=1) + rng.standard_normal(row_count) > 0


def make_duplicate_rows(rng: np.random.Generator, row_count: int) -> tuple:
    return np.ones((row_count, 15), np.float32), rng.standard_normal(row_count)


def make_pure_block(rng: np.random.Generator, row_count: int) -> tuple:
    X = rng.random((row_count, 15), np.float32)
    return X, (X[:, 0] > 0.95) & (X[:, 1] > X[:, 2])


BUDGET_CASES: dict[str, tuple[str, Callable[[np.random.Generator], tuple]]] = {
    "narrow": ("StreamSVR", lambda rng: make_thesis_data(2_000_000)),
    "noisy": ("StreamSVC", partial(make_noisy_data, row_count=500_000)),
    "1000-columns": ("StreamSVR", partial(make_wide_data, row_count=30_000, column_count=1000)),
    "10000-columns": ("StreamSVR", partial(make_wide_data, row_count=3000, column_count=10_000)),
    "1000-classes": ("StreamSVC", partial(make_multiclass_data, row_count=8000, class_count=1000)),
    "equal-rows": ("StreamSVR", partial(make_duplicate_rows, row_count=13_000_000)),
    "pure-block": ("StreamSVC", partial(make_pure_block, row_count=4_000_000)),
}


def find_minimum_budget(estimator: str, data: Path) -> str:
    try:
        getattr(streamsvm, estimator)(memory_budget=1).fit(data)
    except ValueError as error:
        return re.findall(r'memory_budget="(\w+)"', str(error))[0]
    raise SystemExit("A budget of one byte was accepted.")


def benchmark_budgets(options: argparse.Namespace) -> None:
    """Fit, save, load, score and predict hard inputs. --budget minimum uses the minimum that the error states."""
    data = options.temporary_directory / "data.h5"
    print_header("case", "budget", "peak, MiB", "seconds")
    for case in options.cases:
        estimator, make_data = BUDGET_CASES[case]
        with h5py.File(data, "w") as file:
            file["X"], file["y"] = make_data(np.random.default_rng(0))
        budget = find_minimum_budget(estimator, data) if options.budget == "minimum" else options.budget
        if options.cold:
            shutil.rmtree(options.temporary_directory / "cache", ignore_errors=True)
            os.environ["NUMBA_CACHE_DIR"] = str(options.temporary_directory / "cache")
        script = WORKFLOW_SCRIPT.format(estimator=estimator, budget=budget, cores=options.cores)
        files = data, options.temporary_directory / "model.h5", options.temporary_directory / "out.h5"
        usage = run_script(script, *files)
        print_row(case, budget, usage.peak_bytes / MIB, usage.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(command: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(command.__name__.removeprefix("benchmark_"), help=command.__doc__)
        subparser.set_defaults(command=command)
        add_file_options(subparser)
        return subparser

    for command in benchmark_workers, benchmark_dask:
        add_command(command).add_argument("--rows", type=int, default=13_000_000)
    growth, budgets = add_command(benchmark_growth), add_command(benchmark_budgets)
    for subparser, cases in (growth, GROWTH_CASES), (budgets, BUDGET_CASES):
        subparser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    growth.add_argument("--row-fraction", type=float, default=1.0, help="multiplies each case's row count")
    budgets.add_argument("--cold", action="store_true", help="compile anew for each case")
    options = parser.parse_args()
    use_cores(options.cores)
    with TemporaryDirectory(dir=options.temporary_root) as directory:
        options.temporary_directory = Path(directory)
        options.command(options)


if __name__ == "__main__":
    main()
