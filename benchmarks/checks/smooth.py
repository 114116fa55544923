"""RMSE on noise-free functions of the unit cube, beside SciPy's RBFInterpolator(kernel="quintic")."""

import argparse

import numpy as np
from measure import print_header, print_row, time_call
from scipy.interpolate import RBFInterpolator
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamSVR

TEST_ROWS = 4_000


def compute_waves(X: np.ndarray) -> np.ndarray:
    return np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1])


def compute_franke(X: np.ndarray) -> np.ndarray:
    x, y = 9 * X.T
    return (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def compute_ishigami(X: np.ndarray) -> np.ndarray:
    x, y, z = np.pi * (2 * X.T - 1)
    return np.sin(x) + 7 * np.sin(y) ** 2 + 0.1 * z**4 * np.sin(x)


def compute_friedman(X: np.ndarray) -> np.ndarray:
    return 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]


def compute_gaussian(X: np.ndarray) -> np.ndarray:
    return np.exp(-2 * np.square(X - 0.4).sum(axis=1))


def compute_borehole(X: np.ndarray) -> np.ndarray:
    """Return the water flow through a borehole between two aquifers. The variables have their customary symbols."""
    minima, ranges = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.1, 49900, 52530, 120, 52.9, 120, 560, 2190]
    rw, r, tu, hu, tl, hl, length, kw = (minima + X * ranges).T
    logarithm = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (logarithm * (1 + 2 * length * tu / (logarithm * rw**2 * kw) + tu / tl))


# Each function with its feature count.
FUNCTIONS = {
    "waves": (compute_waves, 2),
    "Franke": (compute_franke, 2),
    "Ishigami": (compute_ishigami, 3),
    "Friedman": (compute_friedman, 5),
    "Gaussian": (compute_gaussian, 6),
    "borehole": (compute_borehole, 8),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--functions", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS))
    parser.add_argument("--rows", type=int, default=4_000)
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("function", "features", "RMSE", "RBFInterpolator RMSE", "ratio", "fit, s")
    for name in options.functions:
        (function, feature_count), rng = FUNCTIONS[name], np.random.default_rng(options.seed)
        X, X_test = (rng.random((row_count, feature_count)) for row_count in (options.rows, TEST_ROWS))
        model, seconds = time_call(StreamSVR(verbose=False).fit, X, function(X))
        error, peer_error = (
            root_mean_squared_error(function(X_test), predict(X_test))
            for predict in (model.predict, RBFInterpolator(X, function(X), kernel="quintic"))
        )
        print_row(name, feature_count, error, peer_error, error / peer_error, seconds)
