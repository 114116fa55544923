"""Latency of one prediction, contributions, a small fit, loading a model, and the first compile."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import add_cores_option, measure_median_seconds, print_header, print_row, time_call, use_cores

import streamsvm
from streamsvm.datasets import make_thesis_data

SMALL_FIT_ROWS = 1_000
MODEL_ROWS = 100_000
QUERY_ROWS = 10_000
CONTRIBUTION_ROWS = 1_000
QUERY_SEED = 2020
REPEATS = 5

LOAD_AND_PREDICT_SCRIPT = (
    "import sys, numpy, streamsvm; streamsvm.{loader}(sys.argv[1]).predict(numpy.load(sys.argv[2]))"
)
FIRST_USE_SCRIPT = f"""
from streamsvm import StreamSVR
from streamsvm.datasets import make_thesis_data
X, y = make_thesis_data({SMALL_FIT_ROWS}, random_state=0)
StreamSVR(verbose=False).fit(X, y).predict(X)
"""


def run_unsampled_script(script: str, *arguments: Path, env: dict[str, str] | None = None) -> None:
    """Unlike `measure.run_script`, this waits without polling, which would add to a short time."""
    subprocess.run([sys.executable, "-P", "-c", script, *arguments], check=True, env=env)


def measure_row_latency(model_path: Path, queries: np.ndarray) -> list[float]:
    """Return the median and the 99th percentile in microseconds, over distinct rows."""
    model = streamsvm.load(model_path)
    model.predict(queries)  # compiles, and brings the regions into memory as in a running server
    seconds = [time_call(model.predict, row)[1] for row in queries[:, None]]
    return (1e6 * np.percentile(seconds, [50, 99])).tolist()


def measure_contributions(model_path: Path, queries: np.ndarray) -> float:
    """Return the microseconds for each row, on one thread."""
    predictor, batch = streamsvm.load_predictor(model_path), queries[:CONTRIBUTION_ROWS]
    predictor.predict_contributions(batch)  # the first call computes the base value
    return 1e6 * measure_median_seconds(lambda: predictor.predict_contributions(batch), REPEATS) / len(batch)


def measure_small_fit() -> float:
    X, y = make_thesis_data(SMALL_FIT_ROWS, random_state=0)
    estimator = streamsvm.StreamSVR(verbose=False).fit(X, y)  # compiles
    return measure_median_seconds(lambda: estimator.fit(X, y), REPEATS)


def measure_load_and_predict(loader: str, model_path: Path, row: np.ndarray, directory: Path) -> float:
    np.save(directory / "row.npy", row)
    return measure_median_seconds(
        lambda: run_unsampled_script(LOAD_AND_PREDICT_SCRIPT.format(loader=loader), model_path, directory / "row.npy"),
        REPEATS,
    )


def measure_first_use(directory: Path) -> float:
    """Return the seconds of a new process whose numba cache is in `directory`, and so is empty on the first call."""
    env = {**os.environ, "NUMBA_CACHE_DIR": str(directory / "compiled")}
    return time_call(run_unsampled_script, FIRST_USE_SCRIPT, env=env)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cores_option(parser, default=1)
    parser.add_argument("--model", type=Path, help=f"from thirteen_million.py (default: train on {MODEL_ROWS:,} rows)")
    parser.add_argument("--skip-compile", action="store_true", help="omit the first compile, the slowest step")
    options = parser.parse_args()
    use_cores(options.cores)

    queries, _ = make_thesis_data(QUERY_ROWS, random_state=QUERY_SEED)
    with TemporaryDirectory() as name:
        directory = Path(name)
        model_path = options.model or directory / "model.h5"
        if not options.model:
            streamsvm.StreamSVR(loss="pinball").fit(*make_thesis_data(MODEL_ROWS, random_state=0)).save(model_path)
        print(f"Model: {options.model or f'trained on {MODEL_ROWS:,} rows'}. Cores: {options.cores}.")
        print_header("step", "time", "unit")
        median, p99 = measure_row_latency(model_path, queries)
        print_row("predict one row, median", median, "µs")
        print_row("predict one row, 99th percentile", p99, "µs")
        print_row("contributions, for each row of a batch", measure_contributions(model_path, queries), "µs")
        print_row(f"fit {SMALL_FIT_ROWS:,} rows", measure_small_fit(), "s")
        for loader in "load", "load_predictor":
            seconds = measure_load_and_predict(loader, model_path, queries[:1], directory)
            print_row(f"new process: {loader} and predict", seconds, "s")
        if not options.skip_compile:
            print_row("new process: fit and predict, compiling first", measure_first_use(directory), "s")
            print_row("new process: fit and predict, already compiled", measure_first_use(directory), "s")


if __name__ == "__main__":
    main()
