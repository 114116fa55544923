"""The methods that streamsvm is measured against, with their settings."""

import argparse
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
from measure import time_call
from problems import Outcome, Problem

MAX_ROUNDS = 1500
EARLY_STOPPING_ROUNDS = 30
LARGE_SET_ROWS = 100_000
LIQUID_WORKER = Path(__file__).with_name("liquid_worker.py")


def run_lightgbm_on_real_data(problem: Problem, cores: int) -> Outcome:
    leaves, rate = (255, 0.1) if len(problem.y_train) > LARGE_SET_ROWS else (63, 0.05)
    model = lightgbm.LGBMClassifier() if problem.is_classification else lightgbm.LGBMRegressor(objective="l1")
    return fit_lightgbm(model.set_params(num_leaves=leaves, learning_rate=rate, reg_lambda=1), problem, cores)


def run_lightgbm_on_thesis_data(problem: Problem, cores: int) -> Outcome:
    model = lightgbm.LGBMRegressor(objective="huber", alpha=2, learning_rate=0.5, num_leaves=63, metric="l1")
    return fit_lightgbm(model, problem, cores)


def fit_lightgbm(model: lightgbm.LGBMModel, problem: Problem, cores: int) -> Outcome:
    """Stop early on a random tenth of the training rows; setting them aside is not timed."""
    X, y = problem.X_train, problem.y_train
    if problem.is_classification:  # LightGBM encodes the training labels, and takes `eval_y` as it is
        classes, y = np.unique(y, return_inverse=True)
    held_out = np.random.default_rng(0).permutation(len(y)) < len(y) // 10
    model.set_params(n_estimators=MAX_ROUNDS, n_jobs=cores, random_state=0, verbose=-1)
    early_stopping_callback = lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)
    _, fit_seconds = time_call(
        model.fit,
        X[~held_out],
        y[~held_out],
        eval_X=X[held_out],
        eval_y=y[held_out],
        callbacks=[early_stopping_callback],
    )
    prediction, predict_seconds = time_call(model.predict, problem.X_test)
    return Outcome(classes[prediction] if problem.is_classification else prediction, fit_seconds, predict_seconds)


def add_liquid_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--liquid-python",
        type=Path,
        default=os.environ.get("LIQUID_PYTHON"),
        help="the interpreter that has liquidSVM (default: $LIQUID_PYTHON)",
    )


def check_liquid_option(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Fail now, and not after the other methods have run for minutes."""
    if "liquid" in options.methods and not (options.liquid_python and options.liquid_python.is_file()):
        parser.error("liquidSVM needs the path of its interpreter in --liquid-python or LIQUID_PYTHON")


def run_liquid_svm(problem: Problem, cores: int, python: Path) -> Outcome:
    """Hinge loss for classes and the median for values, tuned by liquidSVM's own cross-validation."""
    with TemporaryDirectory() as directory:
        job, result = Path(directory, "job.npz"), Path(directory, "result.npz")
        np.savez(job, **vars(problem), is_classification=problem.is_classification, cores=cores)
        subprocess.run([python, LIQUID_WORKER, job, result], check=True, stdout=subprocess.DEVNULL)
        with np.load(result) as saved:
            return Outcome(saved["prediction"], *saved["seconds"].tolist())
