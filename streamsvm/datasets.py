"""Synthetic data from F. Dumpert's thesis on localised learning (Bayreuth, 2020); "§" refers to it."""

import os
from collections.abc import Iterator

import h5py
import numpy as np

from streamsvm._utils.atomic_write import replace_file_atomically, require_space

N_THESIS_FEATURES = 15
CURVE_BREAKS = (0.0, 3.0, 6.0, 30.0, 33.0)
_BLOCK_ROWS = 1 << 16  # fixed, since the random stream depends on it

Dataset = tuple[np.ndarray, np.ndarray]


def thesis_truth(X: np.ndarray) -> np.ndarray:
    """Compute the noise-free target of `make_thesis_data`.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_features)
        The features. Only the first four are used.

    Returns
    -------
    ndarray of shape (n_rows,)
        sin(x1) + x2³ + x2·x3/2 + x1·x4 + x2·x4.

    Examples
    --------
    >>> from streamsvm.datasets import thesis_truth
    >>> thesis_truth([[0, 4, 1, 0]])
    array([66.])
    """
    x1, x2, x3, x4 = np.asarray(X)[:, :4].astype(np.float64).T
    return np.sin(x1) + x2**3 + x2 * x3 / 2 + x1 * x4 + x2 * x4


def make_thesis_data(n_rows: int, random_state: int | None = 0, noise: bool = True) -> Dataset:
    """Generate the 15-feature regression data of §5.3, sorted by its second feature, with Cauchy noise.

    Parameters
    ----------
    n_rows : int
        The number of rows.
    random_state : int or None, default=0
        The random seed.
    noise : bool, default=True
        Whether to add noise to the target.

    Returns
    -------
    X : float32 ndarray of shape (n_rows, 15)
        The features.
    y : float32 ndarray of shape (n_rows,)
        The target.

    Examples
    --------
    >>> from streamsvm.datasets import make_thesis_data
    >>> X, y = make_thesis_data(100)
    >>> X.shape, y.shape
    ((100, 15), (100,))
    """
    X, y = np.empty((n_rows, N_THESIS_FEATURES), np.float32), np.empty(n_rows, np.float32)
    _fill_thesis_data(X, y, random_state, noise)
    return X, y


def write_thesis_data(path: str | os.PathLike, n_rows: int, random_state: int | None = 0, noise: bool = True) -> None:
    """Write the rows of `make_thesis_data` to the HDF5 datasets X and y, in constant memory.

    Parameters
    ----------
    path : str or path-like
        The output file, which is replaced atomically.
    n_rows : int
        The number of rows.
    random_state : int or None, default=0
        The random seed.
    noise : bool, default=True
        Whether to add noise to the target.

    Examples
    --------
    >>> from streamsvm import open_source
    >>> from streamsvm.datasets import write_thesis_data
    >>> write_thesis_data("train.h5", 100)
    >>> open_source("train.h5").read_y().shape
    (100,)
    """
    with replace_file_atomically(path) as temporary_path:
        require_space(temporary_path.parent, 4 * n_rows * (N_THESIS_FEATURES + 1))
        with h5py.File(temporary_path, "w", locking=False) as file:
            X = file.create_dataset("X", (n_rows, N_THESIS_FEATURES), np.float32)
            y = file.create_dataset("y", (n_rows,), np.float32)
            _fill_thesis_data(X, y, random_state, noise)


def _fill_thesis_data(X: np.ndarray, y: np.ndarray, random_state: int | None, noise: bool) -> None:
    rng = np.random.default_rng(random_state)
    for rows in _iter_block_slices(len(y)):
        block_row_count = rows.stop - rows.start
        block = rng.random((block_row_count, N_THESIS_FEATURES), np.float32) * 20 - 10
        block[:, 1] = 4 * (np.arange(rows.start, rows.stop) >= len(y) // 2)
        block[:, 2] = rng.choice([1, 2, 3, 4, 5, 99], block_row_count)
        block[:, 3] = rng.integers(0, 11, block_row_count)
        block[:, 6] = rng.standard_cauchy(block_row_count)
        block[:, 11] = rng.standard_normal(block_row_count)
        X[rows] = block
        y[rows] = (thesis_truth(block) + noise * rng.standard_cauchy(block_row_count)).astype(np.float32)


def _iter_block_slices(n_rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK_ROWS, n_rows)) for start in range(0, n_rows, _BLOCK_ROWS))


def curve_truth(X: np.ndarray) -> np.ndarray:
    """Compute the conditional median of `make_curve`.

    Parameters
    ----------
    X : array-like of shape (n_rows,) or (n_rows, 1)
        The feature, from 0 to 33.

    Returns
    -------
    ndarray of shape (n_rows,)
        The noise-free target.

    Examples
    --------
    >>> from streamsvm.datasets import curve_truth
    >>> curve_truth([0, 10])
    array([0., 5.])
    """
    x = np.asarray(X, np.float64).reshape(-1)
    return np.choose(
        _find_curve_segment(x), [0.7 * x, 10 + x + np.sin(10 * x) * x**4 / 100, 5, -20 - 0.4 * (x - 27) ** 2]
    )


def make_curve(n_rows: int, random_state: int | None = 0, noise: bool = True) -> Dataset:
    """Generate the 1-D curve of §5.2: four segments with jumps between them, each with its own noise of median 0.

    A row falls into each segment with the same probability, and uniformly within it.

    Parameters
    ----------
    n_rows : int
        The number of rows.
    random_state : int or None, default=0
        The random seed.
    noise : bool, default=True
        Whether to add noise to the target.

    Returns
    -------
    X : ndarray of shape (n_rows, 1)
        The feature, from 0 to 33.
    y : ndarray of shape (n_rows,)
        The target.

    Examples
    --------
    >>> from streamsvm.datasets import make_curve
    >>> X, y = make_curve(100)
    >>> X.shape
    (100, 1)
    """
    rng = np.random.default_rng(random_state)
    x = np.interp(rng.uniform(0, 4, n_rows), range(5), CURVE_BREAKS)
    noises = [
        rng.uniform(-1, 1, n_rows),
        rng.exponential(2, n_rows) - 2 * np.log(2),
        rng.standard_cauchy(n_rows),
        rng.normal(0, 2, n_rows),
    ]
    return x[:, None], curve_truth(x) + noise * np.choose(_find_curve_segment(x), noises)


def _find_curve_segment(x: np.ndarray) -> np.ndarray:
    return np.searchsorted(CURVE_BREAKS[1:-1], x)


def curved_border(x: np.ndarray) -> np.ndarray:
    """Compute the class boundary of `make_curved_border`, which oscillates faster as `x` approaches 1.

    Parameters
    ----------
    x : ndarray
        Values of the first feature.

    Returns
    -------
    ndarray
        The second feature on the boundary.

    Examples
    --------
    >>> from streamsvm.datasets import curved_border
    >>> float(curved_border(0.0))
    0.5
    """
    return 0.5 + 0.3 * x * np.sin(7 * np.pi * x**2)


def make_curved_border(n_rows: int, random_state: int | None = 0, noise: float = 0.03) -> Dataset:
    """Generate two classes in the unit square, after §5.1. Class 1 lies above `curved_border`.

    Parameters
    ----------
    n_rows : int
        The number of rows.
    random_state : int or None, default=0
        The random seed.
    noise : float, default=0.03
        The standard deviation of the Gaussian noise on the boundary.

    Returns
    -------
    X : ndarray of shape (n_rows, 2)
        The features.
    y : ndarray of shape (n_rows,)
        The labels, 0 or 1.

    Examples
    --------
    >>> from streamsvm.datasets import make_curved_border
    >>> X, y = make_curved_border(100)
    >>> sorted(set(y.tolist()))
    [0, 1]
    """
    rng = np.random.default_rng(random_state)
    X = rng.random((n_rows, 2))
    return X, (X[:, 1] + noise * rng.standard_normal(n_rows) > curved_border(X[:, 0])).astype(np.int64)


def make_contaminated(random_state: int | None = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate the 200 rows of §4.5, with clean and with contaminated targets.

    Parameters
    ----------
    random_state : int or None, default=0
        The random seed.

    Returns
    -------
    X : ndarray of shape (200, 1)
        The feature, from 0 to 150.
    y : ndarray of shape (200,)
        The clean target.
    y_contaminated : ndarray of shape (200,)
        `y` with 8 added to 40 rows below x = 100 and to 49 rows above it.

    Examples
    --------
    >>> from streamsvm.datasets import make_contaminated
    >>> X, y, y_contaminated = make_contaminated()
    >>> int((y != y_contaminated).sum())
    89
    """
    rng = np.random.default_rng(random_state)
    left, right = rng.uniform(0, 100, 100), rng.uniform(100, 150, 100)
    y = np.concatenate([rng.normal(0, 1, 100), np.sin(right) + 4 + rng.normal(4, 1, 100)])
    is_contaminated = np.concatenate([np.arange(100) < 40, np.arange(100) < 49])
    return np.concatenate([left, right])[:, None], y, y + 8 * is_contaminated
