"""The bounds of F. Dumpert's thesis (Bayreuth, 2020), evaluated for a fitted model."""

from typing import Any

import numpy as np

from streamsvm.estimators.base import StreamSVM
from streamsvm.model.inspection import find_owner_regions
from streamsvm.model.tree import OBLIQUE
from streamsvm.svm.losses import Loss, SmoothLoss, find_loss


def maxbias_bound(model: StreamSVM, contamination: Any, X: Any = None) -> float | np.ndarray:
    """Bound the change in the model when arbitrary rows replace a fraction of each region's rows.

    The bound is ``2·Lip·Σ_b w_b·(ε_b/λ_b)·sup k_b`` (Dumpert 2020, theorem 4.8).

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted model with a Lipschitz loss: not "squared_error" or "expectile".
    contamination : float or array-like of shape (n_regions,)
        The replaced fraction ε, from 0 to below 0.5.
    X : array-like, DataFrame, source or path, default=None
        The points at which to evaluate the bound. None gives one, much larger, bound for all points.

    Returns
    -------
    float or ndarray of shape (n_rows,)
        The bound, in the units of `predict` for regression and of `decision_function` for classification.

    Notes
    -----
    The theorem assumes bounded kernels and exact solutions, with the encoder, regions, offsets, base model,
    calibration, kernels and λ = 1/(2·C·weight) held fixed. It does not cover a new `fit`, which tunes them again.
    The result is 0 for a model whose calibration gave the regions a weight of 0.

    Examples
    --------
    >>> import numpy as np
    >>> from streamsvm import StreamSVR
    >>> from streamsvm.diagnostics import maxbias_bound
    >>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
    >>> y = 2 * X[:, 0]
    >>> model = StreamSVR("logistic", kernel="rbf", C=0.5, gamma=1, scaling=None).fit(X, y)
    >>> round(maxbias_bound(model, 0.01), 6)
    2.0
    """
    fractions, n_regions = np.asarray(contamination, np.float64), len(model.regions_)
    if fractions.shape not in ((), (n_regions,)) or not ((fractions >= 0) & (fractions < 0.5)).all():
        expected = f"a fraction from 0 to below 0.5, or one for each of the {n_regions} regions"
        raise ValueError(f"contamination must be {expected}; got {contamination!r}")
    return _compute_bound(model, fractions, X)


def influence_bound(model: StreamSVM, X: Any = None) -> float | np.ndarray:
    """Bound the magnitude of `influence_function`, with ``share_of="region"``, for any added row.

    The bound is ``2·Lip·Σ_b w_b·sup k_b/λ_b`` (Dumpert 2020, theorem 4.14).

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A model fitted with ``loss="logistic"``.
    X : array-like, DataFrame, source or path, default=None
        The points at which to evaluate the bound. None gives one, much larger, bound for all points.

    Returns
    -------
    float or ndarray of shape (n_rows,)
        The bound, in the units of `predict` for regression and of `decision_function` for classification.

    Notes
    -----
    The theorem assumes bounded kernels and exact solutions, with the encoder, regions, offsets, base model,
    calibration, kernels and λ = 1/(2·C·weight) held fixed. It does not cover a new `fit`, which tunes them again.
    The result is 0 for a model whose calibration gave the regions a weight of 0.

    Examples
    --------
    >>> import numpy as np
    >>> from streamsvm import StreamSVR
    >>> from streamsvm.diagnostics import influence_bound
    >>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
    >>> y = 2 * X[:, 0]
    >>> model = StreamSVR("logistic", kernel="rbf", C=0.5, gamma=1, scaling=None).fit(X, y)
    >>> round(influence_bound(model), 6)
    200.0
    """
    get_smooth_loss(model)
    return _compute_bound(model, np.ones(()), X)


def _get_loss(model: StreamSVM) -> Loss:
    fitted = model._fitted_predictor.model
    fitted.check_single_target("This diagnostic")
    return find_loss(fitted.loss.name, fitted.classes is not None)


def get_smooth_loss(model: StreamSVM) -> SmoothLoss:
    if not isinstance(loss := _get_loss(model), SmoothLoss):
        raise ValueError(f'The influence function is known for loss="logistic" only; this model has "{loss.name}"')
    return loss


def is_offset_only(regions: np.ndarray) -> np.ndarray:
    """A region without signal is the SVM of C = 0, which no row can move while its offset is held fixed."""
    return (regions["kernel"] == "constant") & (regions["kernel_bound"] > 0)


def require_bounded_svms(regions: np.ndarray, is_involved: np.ndarray) -> None:
    if len(constants := np.flatnonzero(is_involved & (regions["kernel"] == "constant"))):
        raise ValueError(
            f"Region {constants[0]} is a constant and has no λ, so the theorems do not cover it. "
            "With scaling=None, a region of one class or value is an SVM too."
        )
    _require_bounded_kernels(regions[is_involved])


def _require_bounded_kernels(regions: np.ndarray) -> None:
    if len(unbounded := regions["kernel"][np.isinf(regions["kernel_bound"])]):
        raise ValueError(f'The theorems need a bounded kernel, and "{unbounded[0]}" is not')


def _compute_bound(model: StreamSVM, fractions: np.ndarray, X: Any) -> float | np.ndarray:
    """2·Lip·Σ_b w_b·(fraction_b/λ_b)·sup k_b, where 1/λ = 2·C·weight."""
    fitted, regions = model._fitted_predictor.model, model.regions_
    # A region solves for the target divided by its scale.
    loss, epsilons = _get_loss(model), regions["epsilon"] / regions["target_scale"]
    distinct_epsilons, inverse = np.unique(epsilons, return_inverse=True)
    constants = [[loss.compute_lipschitz_constant(tau, e) for e in distinct_epsilons] for tau in fitted.levels]
    lipschitz = np.max(constants, axis=0)[inverse]
    if np.isinf(lipschitz).any():
        raise ValueError(f'The bound needs a Lipschitz loss; loss="{loss.name}" has an unbounded gradient')
    if X is None:
        weights = np.full(len(regions), max(len(fitted.boxes), 1) / len(fitted.forest.roots))  # 1 / n_partitions
    else:
        weights = model.region_weights(X)
    is_involved = (fractions > 0) & (regions["slope"] != 0) & (X is None or weights.sum(axis=0) > 0)
    is_involved &= ~is_offset_only(regions)
    require_bounded_svms(regions, is_involved)
    region_bounds = (
        4 * lipschitz * fractions * regions["C"] * regions["weight"] * np.where(is_involved, regions["kernel_bound"], 0)
    )
    bound = weights @ (region_bounds * regions["target_scale"] * regions["slope"])
    return float(bound) if X is None else bound


def tree_error_bound(model: StreamSVM, X: Any, y: Any = None, delta: float = 0.05) -> float:
    """Bound a classifier's error rate up to an unknown constant factor (Dumpert 2020, proposition 2.1).

    The result can rank models of the same rows. It is not a guarantee on the error rate.

    Parameters
    ----------
    model : StreamSVC
        A binary classifier with ``regions="tree"``, ``overlap=0``, ``n_partitions=1``, bounded kernels and no
        base model.
    X : array-like, DataFrame, source or path
        All training rows.
    y : array-like of shape (n_rows,) or str, default=None
        The training labels, or the name of their column.
    delta : float, default=0.05
        The bound holds with probability 1 − `delta`.

    Returns
    -------
    float
        The bound without its constant factor.

    Notes
    -----
    The proposition assumes independent rows, and kernels chosen independently of them. Each region's margin is 1, on
    its scores before calibration.

    Examples
    --------
    >>> import numpy as np
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.diagnostics import tree_error_bound
    >>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
    >>> y = X[:, 0] > 0
    >>> model = StreamSVC("hinge", overlap=0, kernel="rbf", C=0.5, gamma=1, scaling=None).fit(X, y)
    >>> tree_error_bound(model, X, y, delta=0.01) > tree_error_bound(model, X, y, delta=0.1)
    True
    """
    predictor, fitted, regions = model._fitted_predictor, model._fitted_predictor.model, model.regions_
    nodes = fitted.forest.nodes
    requirements = {
        "two classes": fitted.classes is not None and len(fitted.classes) == 2,
        'regions="tree"': not len(fitted.boxes) and not (nodes["feature"] == OBLIQUE).any(),
        "n_partitions=1": len(fitted.forest.roots) == max(len(fitted.boxes), 1),
        "overlap=0": not nodes["reach"].any(),
        "no base model, as with base_model=None": fitted.base_model.is_empty and not len(fitted.trend.lines),
    }
    if unmet := [requirement for requirement, met in requirements.items() if not met]:
        raise ValueError(f"The tree error bound needs {', and '.join(unmet)}")
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1; got {delta!r}")
    _require_bounded_kernels(regions)

    expansions = map(predictor.read_expansion, range(len(regions)))
    intercepts, bends = np.array([(expansion.intercepts[0], expansion.bend) for expansion in expansions], np.float64).T
    units = np.where(
        (regions["kernel"] == "constant") & (intercepts != 0), np.abs(intercepts), fitted.summaries["slope"]
    )
    # An intercept is one more coordinate, of size 1, in the kernel's feature space.
    total = (regions["kernel_bound"] + (intercepts != 0)) @ (regions["norm"] ** 2 + (intercepts / units) ** 2)

    def compute_uncalibrated_scores(points: np.ndarray) -> np.ndarray:
        owner = find_owner_regions(fitted, points)
        return _invert_cubic_calibration(predictor.compute_region_scores(points)[:, 0], bends[owner]) / units[owner]

    n = 0
    for rows in model._iter_labelled_batches(X, y, None, compute_uncalibrated_scores):
        margins = np.where(rows.truth == model.classes_[1], rows.answer, -rows.answer)[rows.weights > 0]
        total, n = total + np.square(np.maximum(1 - margins, 0)).sum(), n + len(margins)
    if n != fitted.provenance.n_rows:
        raise ValueError(f"The bound needs the {fitted.provenance.n_rows:,} training rows; got {n:,} rows")
    n_regions, n_features = len(regions), len(fitted.encoder.columns)
    return float(total * np.log(n) ** 2 + n_regions * np.log(n_features * n * n_regions**2.0) - np.log(delta)) / n


def _invert_cubic_calibration(scores: np.ndarray, bends: np.ndarray) -> np.ndarray:
    """The s for which s + bend·s³ is the score."""
    root = np.sqrt(3 * np.maximum(bends, 1e-30))
    return 2 / root * np.sinh(np.arcsinh(1.5 * root * scores) / 3)
