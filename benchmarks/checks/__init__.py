"""The subcommands of accuracy.py, one module each."""

import numpy as np

INTERVAL_COVERAGE = 0.9


def compute_coverage(bounds: np.ndarray, y: np.ndarray) -> float:
    """Return the percentage of targets between their lower and upper bounds."""
    return 100 * float(np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1])))
