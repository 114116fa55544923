"""Monotonic constraints, negative weights, gradients, standard deviations and coordinates on the sphere."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd
from measure import print_header, print_row
from peers import convert_frame, fit_lightgbm
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.metrics import mean_poisson_deviance, root_mean_squared_error
from splits import Split, add_table_options, find_table, load_split

from checks import compute_coverage
from checks.smooth import FUNCTIONS, compute_friedman
from streamsvm import StreamSVC, StreamSVR

TEST_ROWS = 10_000
POLICY_COUNT = 1_000  # whose rates are compared over all bonus-malus levels
GRADIENT_ROWS, DIFFERENCE_STEP = 500, 1e-5
# Large leaves, so that their sums of signed weights stay positive.
SMALL_TREE_SETTINGS = {"num_leaves": 8, "min_child_samples": 100}

type PredictFunction = Callable[[np.ndarray | pd.DataFrame], np.ndarray]


def measure_largest_decrease(predict: PredictFunction, X: pd.DataFrame, column: str) -> float:
    """Return the largest percentage by which a prediction falls from one value of `column` to the next."""
    levels, rows = np.unique(X[column]), X[:POLICY_COUNT]
    rates = np.array([predict(rows.assign(**{column: level})) for level in levels])
    return 100 * max(0.0, float(np.max(1 - rates[1:] / rates[:-1])))


def run_monotonic(options: argparse.Namespace) -> None:
    path = find_table(options.directories, "fremtpl2_claims")
    X, counts, X_test, test_counts = load_split(path, "shuffled", options.seed).sample_training_rows(options.rows)[:4]
    exposures, test_exposures = X.pop("Exposure").to_numpy(), X_test.pop("Exposure").to_numpy()
    split = Split(X, counts / exposures, X_test, test_counts / test_exposures)
    signs = [int(name == "BonusMalus") for name in X]

    def report_model(name: str, predict: PredictFunction) -> None:
        deviance = mean_poisson_deviance(split.y_test, predict(X_test), sample_weight=test_exposures)
        print_row(name, f"{deviance:.5f}", measure_largest_decrease(predict, X_test, "BonusMalus"))

    print_header("fremtpl2_claims", "Poisson deviance", "largest decrease as BonusMalus rises, %")
    for name, constraints in ("streamsvm, constrained", signs), ("streamsvm, unconstrained", None):
        model = StreamSVR("poisson", monotonic_cst=constraints, verbose=False).fit(X, split.y_train, exposures)
        report_model(name, model.predict)
    peer = fit_lightgbm(split, options.cores, weights=exposures, objective="poisson", monotone_constraints=signs)
    report_model("LightGBM, constrained", lambda frame: peer.predict(convert_frame(frame)))


def make_events(rng: np.random.Generator, row_count: int) -> tuple:
    """Return features, labels, weights and the true probabilities. 15% of the weights are negative.

    The background has rows of both signs from a third density, which cancel.
    """
    signal, background, cancelled = (
        multivariate_normal([mean, mean / 2, 0, 0], variance) for mean, variance in [(1, 0.8), (0, 1), (0.5, 0.6)]
    )
    kinds = rng.choice(4, row_count, p=[0.35, 0.35, 0.15, 0.15])
    draws = np.array([density.rvs(row_count, rng) for density in (signal, background, cancelled, cancelled)])
    X = draws[kinds, np.arange(row_count)]
    probabilities = expit(signal.logpdf(X) - background.logpdf(X))
    return pd.DataFrame(X).add_prefix("x"), (kinds == 0).astype(int), np.where(kinds == 3, -1.0, 1.0), probabilities


def run_negative_weights(options: argparse.Namespace) -> None:
    rng = np.random.default_rng(options.seed)
    X, y, weights, _ = make_events(rng, options.rows or 50_000)
    X_test, y_test, _, expected = make_events(rng, TEST_ROWS)

    def report_model(name: str, predict: PredictFunction) -> None:
        print_row(name, root_mean_squared_error(expected, predict(X_test)[:, 1]))

    print_header(f"{len(y):,} events, 15% of negative weight", "RMSE of the probability")
    report_model("streamsvm", StreamSVC(verbose=False).fit(X, y, weights).predict_proba)
    for name, settings in ("LightGBM", {}), ("LightGBM, small trees", SMALL_TREE_SETTINGS):
        peer = fit_lightgbm(Split(X, y, X_test, y_test, class_count=2), options.cores, weights=weights, **settings)
        report_model(name, peer.predict)


def compute_central_differences(predict: PredictFunction, X: np.ndarray) -> np.ndarray:
    steps = DIFFERENCE_STEP * np.eye(X.shape[1])
    return np.column_stack([predict(X + step) - predict(X - step) for step in steps]) / (2 * DIFFERENCE_STEP)


def run_gradients(options: argparse.Namespace) -> None:
    rng, row_count = np.random.default_rng(options.seed), options.rows or 3_000
    print_header(f"function, {row_count:,} rows", "error of the gradient, %", "difference from central differences, %")
    for name, (function, feature_count) in FUNCTIONS.items():
        X, X_test = rng.random((row_count, feature_count)), rng.random((GRADIENT_ROWS, feature_count))
        model = StreamSVR(verbose=False).fit(X, function(X))
        gradients = model.predict_gradient(X_test)
        references = (compute_central_differences(predict, X_test) for predict in (function, model.predict))
        print_row(name, *(100 * np.linalg.norm(gradients - other) / np.linalg.norm(other) for other in references))


def run_standard_deviations(options: argparse.Namespace) -> None:
    rng, row_count = np.random.default_rng(options.seed), options.rows or 5_000
    X = rng.random((row_count + TEST_ROWS, 6))
    print_header(f"Gaussian noise, {row_count:,} rows", "within one standard deviation, %")
    for name, noise_scales in ("constant", 1.0), ("growing with a feature", 0.2 + 2 * X[:, -1]):
        y = rng.normal(compute_friedman(X), noise_scales)
        model = StreamSVR(verbose=False).fit(X[:row_count], y[:row_count])
        means, deviations = model.predict(X[row_count:], return_std=True)
        print_row(name, compute_coverage(np.column_stack([means - deviations, means + deviations]), y[row_count:]))


def convert_to_vectors(X: np.ndarray) -> np.ndarray:
    longitudes, latitudes = np.radians(X).T
    radii = np.cos(latitudes)
    return np.column_stack([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])


def run_sphere(options: argparse.Namespace) -> None:
    rng, row_count = np.random.default_rng(options.seed), options.rows or 5_000
    longitudes, sines = rng.uniform(-1, 1, (2, row_count + TEST_ROWS))
    X = np.column_stack([180 * longitudes, np.degrees(np.arcsin(sines))])
    x, y, z = convert_to_vectors(X).T
    field = np.sin(5 * y + 2 * z) + np.cos(3 * x) * z
    targets, angles = rng.normal(field[:row_count], 0.1), np.linspace(-90, 90, 181)
    lines = [(180, angles), (-180, angles), (2 * angles, 90), (2 * angles, -90)]
    print_header(f"field on the sphere, {row_count:,} rows", "RMSE", "jump at the date line", "range at a pole")
    for name, coordinates, convert in (
        ("`coordinates`", (0, 1), np.asarray),
        ("3-D unit vectors", None, convert_to_vectors),
        ("plain longitude and latitude", None, np.asarray),
    ):
        model = StreamSVR(coordinates=coordinates, verbose=False).fit(convert(X[:row_count]), targets)
        error = root_mean_squared_error(field[row_count:], model.predict(convert(X[row_count:])))
        east, west, *poles = (model.predict(convert(np.column_stack(np.broadcast_arrays(*line)))) for line in lines)
        print_row(name, error, np.abs(east - west).max(), np.ptp(poles, axis=1).max())


JOBS = {
    "monotonic": run_monotonic,
    "negative-weights": run_negative_weights,
    "gradients": run_gradients,
    "standard-deviations": run_standard_deviations,
    "sphere": run_sphere,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_table_options(parser, directory_count="*")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="monotonic needs fremtpl2_claims")
    parser.add_argument("--rows", type=int, help="training rows, in place of each job's own count")


def run_benchmark(options: argparse.Namespace) -> None:
    for name in options.jobs:
        JOBS[name](options)
