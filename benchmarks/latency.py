"""Latency of one prediction, contributions, a small fit, loading a model, and the first compile."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import add_cores_option, format_markdown_table, measure_median_seconds, time_call, use_cores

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


def run_script(script: str, *arguments: Path, env: dict[str, str] | None = None) -> None:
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
        lambda: run_script(LOAD_AND_PREDICT_SCRIPT.format(loader=loader), model_path, directory / "row.npy"), REPEATS
    )


def measure_first_use(directory: Path) -> list[float]:
    """Return the seconds of a new process with an empty numba cache, and of one with a populated cache."""
    env = {**os.environ, "NUMBA_CACHE_DIR": str(directory / "compiled")}
    return [time_call(run_script, FIRST_USE_SCRIPT, env=env)[1] for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cores_option(parser, default=1)
    parser.add_argument("--model", type=Path, help=f"from thirteen_million.py (default: train on {MODEL_ROWS:,} rows)")
    options = parser.parse_args()
    use_cores(options.cores)

    queries, _ = make_thesis_data(QUERY_ROWS, random_state=QUERY_SEED)
    with TemporaryDirectory() as name:
        directory = Path(name)
        model_path = options.model or directory / "model.h5"
        if not options.model:
            streamsvm.StreamSVR(loss="pinball").fit(*make_thesis_data(MODEL_ROWS, random_state=0)).save(model_path)
        median, p99 = measure_row_latency(model_path, queries)
        cold, warm = measure_first_use(directory)
        rows = [
            ["predict one row, median", median, "µs"],
            ["predict one row, 99th percentile", p99, "µs"],
            ["contributions, for each row of a batch", measure_contributions(model_path, queries), "µs"],
            [f"fit {SMALL_FIT_ROWS:,} rows", measure_small_fit(), "s"],
            *(
                [
                    f"new process: {loader} and predict",
                    measure_load_and_predict(loader, model_path, queries[:1], directory),
                    "s",
                ]
                for loader in ("load", "load_predictor")
            ),
            ["new process: fit and predict, compiling first", cold, "s"],
            ["new process: fit and predict, already compiled", warm, "s"],
        ]
    print(f"Model: {options.model or f'trained on {MODEL_ROWS:,} rows'}.\n")
    print(format_markdown_table(["step", "time", "unit"], rows))


if __name__ == "__main__":
    main()
