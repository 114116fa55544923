"""The thesis's largest experiment, from a file under a memory budget, beside LightGBM and liquidSVM."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import peers
from file_fit import add_file_options, fit_file, format_footprint_table
from liquid_leaves import extrapolate_liquid
from measure import compute_ratio, format_markdown_table, time_call, use_cores
from problems import Outcome, Problem, read_rows

import streamsvm
from streamsvm.datasets import make_thesis_data, thesis_truth, write_thesis_data

METHODS = ("streamsvm", "lightgbm", "liquid")
WARM_UP_ROWS = 100_000
TEST_SEED = 2020


class Score(NamedTuple):
    fit_seconds: float
    rmse: float
    predict_microseconds: float | None = None  # per row


def score_outcome(outcome: Outcome, problem: Problem) -> Score:
    microseconds = 1e6 * outcome.predict_seconds / len(problem.y_test)
    return Score(outcome.fit_seconds, problem.compute_rmse(outcome.prediction), microseconds)


def run_streamsvm(data: Path, X_test: np.ndarray, options: argparse.Namespace) -> Outcome:
    fit = partial(fit_file, "StreamSVR", loss="pinball", memory_budget=options.budget, n_jobs=options.cores)
    warm_up, model_path = data.with_name("warm_up.h5"), options.save_model or data.with_name("model.h5")
    write_thesis_data(warm_up, min(WARM_UP_ROWS, options.rows))
    fit(warm_up, data.with_name("warm_up_model.h5"))  # compiles
    usage = fit(data, model_path)
    print(format_footprint_table(usage, data, model_path), end="\n\n", flush=True)

    model = streamsvm.load(model_path)
    model.predict(X_test[:100])  # compiles
    prediction, predict_seconds = time_call(model.predict, X_test)
    return Outcome(prediction, usage.seconds, predict_seconds)


def run_methods(data: Path, options: argparse.Namespace) -> dict[str, Score]:
    X_test, _ = make_thesis_data(options.test_rows, random_state=TEST_SEED)
    # Before the rows are read, as they would slow the memory sampler.
    streamsvm_result = run_streamsvm(data, X_test, options) if "streamsvm" in options.methods else None
    problem = Problem(*read_rows(data), X_test, thesis_truth(X_test))
    scores = {"streamsvm": score_outcome(streamsvm_result, problem)} if streamsvm_result else {}
    if "lightgbm" in options.methods:
        scores["LightGBM, in memory"] = score_outcome(
            peers.run_lightgbm_on_thesis_data(problem, options.cores), problem
        )
    if "liquid" in options.methods:
        estimate = extrapolate_liquid(problem, options.leaves, options.cores, options.liquid_python)
        scores[f"liquidSVM, extrapolated from {options.leaves} leaves"] = Score(*estimate)
    return scores


def format_score_table(scores: dict[str, Score]) -> str:
    rows = [[name, *values] for name, values in scores.items()]
    if streamsvm_result := scores.get("streamsvm"):
        rows += [
            [f"streamsvm / {name}", *map(compute_ratio, streamsvm_result, peer_result, strict=False)]
            for name, peer_result in scores.items()
            if peer_result is not streamsvm_result
        ]
    return format_markdown_table(["method", "fit, s", "RMSE", "predict, µs a row"], rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_options(parser)
    peers.add_liquid_option(parser)
    parser.add_argument("--rows", type=int, default=13_000_000)
    parser.add_argument("--test-rows", type=int, default=1_000_000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["streamsvm", "lightgbm"])
    parser.add_argument("--leaves", type=int, default=15, help="how many leaves liquidSVM trains")
    parser.add_argument("--save-model", type=Path, help="keep streamsvm's model here")
    options = parser.parse_args()
    peers.check_liquid_option(parser, options)
    return options


def main() -> None:
    options = parse_options()
    use_cores(options.cores)
    print(f"Rows: {options.rows:,}. Cores: {options.cores}. Budget: {options.budget}.\n", flush=True)
    with TemporaryDirectory(dir=options.directory) as directory:
        data = Path(directory, "train.h5")
        write_thesis_data(data, options.rows)
        print(format_score_table(run_methods(data, options)))


if __name__ == "__main__":
    main()
