"""The thesis's largest experiment, from a file under a memory budget, beside LightGBM."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
from file_fit import add_file_options, fit_file
from measure import MIB, compute_ratio, print_header, print_row, time_call, use_cores
from peers import convert_frame, fit_lightgbm
from sklearn.metrics import root_mean_squared_error
from splits import Split

import streamsvm
from streamsvm.datasets import make_thesis_data, write_thesis_data

METHODS = ("streamsvm", "LightGBM")
LIGHTGBM_SETTINGS = dict(objective="huber", alpha=2, learning_rate=0.5, num_leaves=63, reg_lambda=0, metric="l1")
WARM_UP_ROWS = 100_000
TEST_SEED = 2020


class Score(NamedTuple):
    fit_seconds: float
    rmse: float
    predict_microseconds: float  # per row


def score_predictor(predict, fit_seconds: float, X_test: np.ndarray | pd.DataFrame, y_test: np.ndarray) -> Score:
    predictions, seconds = time_call(predict, X_test)
    return Score(fit_seconds, root_mean_squared_error(y_test, predictions), 1e6 * seconds / len(y_test))


def run_streamsvm(data_path: Path, X_test: np.ndarray, y_test: np.ndarray, options: argparse.Namespace) -> Score:
    fit = partial(fit_file, "StreamSVR", loss="pinball", memory_budget=options.budget, n_jobs=options.cores)
    warm_up_path, model_path = data_path.with_name("warm_up.h5"), options.save_model or data_path.with_name("model.h5")
    write_thesis_data(warm_up_path, min(WARM_UP_ROWS, options.rows))
    fit(warm_up_path, data_path.with_name("warm_up_model.h5"))  # compiles
    usage = fit(data_path, model_path)
    model = streamsvm.load(model_path)
    model.predict(X_test[:100])  # compiles
    score = score_predictor(model.predict, usage.seconds, X_test, y_test)
    sizes = usage.peak_bytes / MIB, model_path.stat().st_size / 1e6
    print_row("streamsvm", *score, *sizes, len(model.regions_), float(model.regions_["gap"].max()))
    return score


def run_lightgbm(data_path: Path, X_test: np.ndarray, y_test: np.ndarray, options: argparse.Namespace) -> Score:
    with h5py.File(data_path) as file:
        split = Split(pd.DataFrame(file["X"][:]), file["y"][:], pd.DataFrame(X_test), y_test)
    peer = fit_lightgbm(split, options.cores, **LIGHTGBM_SETTINGS)
    score = score_predictor(*peer, convert_frame(split.X_test), y_test)
    print_row("LightGBM, in memory", *score, *[None] * 4)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_options(parser)
    parser.add_argument("--rows", type=int, default=13_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the training rows")
    parser.add_argument("--test-rows", type=int, default=200_000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--save-model", type=Path, help="keep streamsvm's model here")
    options = parser.parse_args()
    use_cores(options.cores)
    print(f"Rows: {options.rows:,}. Seed: {options.seed}. Cores: {options.cores}. Budget: {options.budget}.")
    print_header("method", "fit, s", "RMSE", "predict, µs a row", "peak, MiB", "model, MB", "regions", "largest gap")
    test_rows = make_thesis_data(options.test_rows, TEST_SEED, noise=False)
    with TemporaryDirectory(dir=options.temporary_root) as directory:
        write_thesis_data(data_path := Path(directory, "train.h5"), options.rows, options.seed)
        runners = zip(METHODS, (run_streamsvm, run_lightgbm), strict=True)
        scores = [run(data_path, *test_rows, options) for method, run in runners if method in options.methods]
    if len(scores) == len(METHODS):
        print_row("streamsvm / LightGBM", *map(compute_ratio, *scores, strict=True), *[None] * 4)


if __name__ == "__main__":
    main()
