"""A sequence of partial_fit calls, with and without drift, beside a fit on all rows so far."""

import argparse
from tempfile import TemporaryDirectory

import numpy as np
from measure import print_header, print_row, time_call
from sklearn.metrics import root_mean_squared_error

from checks import INTERVAL_COVERAGE, compute_coverage
from checks.smooth import compute_friedman
from streamsvm import StreamSVR

DRIFTS = ("none", "features", "target")
FEATURE_COUNT, TEST_ROWS = 6, 10_000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--drifts", nargs="+", choices=DRIFTS, default=DRIFTS)
    parser.add_argument("--rows", type=int, default=5_000, help="of the first fit")
    parser.add_argument("--batch-rows", type=int, default=500)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--report-interval", type=int, default=10, help="compare after every this many updates")
    parser.add_argument("--seed", type=int, default=0)


def make_batch(rng: np.random.Generator, row_count: int, drift: str, progress: float) -> tuple[np.ndarray, np.ndarray]:
    """As `progress` goes from 0 to 1, a feature's range moves, or an irrelevant feature gains an effect."""
    X = rng.random((row_count, FEATURE_COUNT))
    X[:, 0] += (drift == "features") * progress
    return X, compute_friedman(X) + (drift == "target") * 4 * progress * X[:, -1] + rng.normal(size=row_count)


def run_updates(drift: str, work_directory: str, options: argparse.Namespace) -> None:
    rng, update_seconds = np.random.default_rng(options.seed), 0.0
    batches = [make_batch(rng, options.rows, drift, 0)]
    model = StreamSVR(work_dir=work_directory, verbose=False).fit(*batches[0])
    for count in range(1, options.updates + 1):
        batches.append(make_batch(rng, options.batch_rows, drift, progress := count / options.updates))
        update_seconds += time_call(model.partial_fit, *batches[-1])[1]
        if count % options.report_interval and count < options.updates:
            continue
        all_rows = map(np.concatenate, zip(*batches, strict=True))
        reference, fit_seconds = time_call(StreamSVR(verbose=False).fit, *all_rows)
        X, y = make_batch(np.random.default_rng([options.seed, count]), TEST_ROWS, drift, progress)
        error, reference_error = (root_mean_squared_error(y, fitted.predict(X)) for fitted in (model, reference))
        coverages = (
            compute_coverage(fitted.predict_interval(X, INTERVAL_COVERAGE), y) for fitted in (model, reference)
        )
        print_row(drift, count, error, error / reference_error, *coverages, update_seconds / count, fit_seconds)


def run_benchmark(options: argparse.Namespace) -> None:
    accuracy_header = "RMSE", "RMSE / full fit", "coverage, %", "full fit's coverage, %"
    print_header("drift", "updates", *accuracy_header, "mean update, s", "full fit, s")
    for drift in options.drifts:
        with TemporaryDirectory() as directory:
            run_updates(drift, directory, options)
