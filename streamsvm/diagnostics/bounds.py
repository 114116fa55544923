"""The bounds of F. Dumpert's thesis (Bayreuth, 2020), evaluated for a fitted model."""

from typing import Any

import numpy as np

from streamsvm.diagnostics.docstrings import expand_docstring
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import find_owner_regions
from streamsvm.model.tree import OBLIQUE
from streamsvm.svm.losses import Loss, SmoothLoss, find_loss


@expand_docstring
def maxbias_bound(model: StreamSVM, contamination: Any, X: Any = None) -> float | np.ndarray:
    """Bound the change in the model when arbitrary rows replace a fraction of each region's rows.

    The bound is ``2·Lip·Σ_b w_b·(ε_b/λ_b)·sup k_b`` (Dumpert 2020, theorem 4.8).

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted model with a Lipschitz loss: not "squared_error", "expectile", "poisson", "gamma" or "tweedie".
    contamination : float or array-like of shape (n_regions,)
        The replaced fraction ε, from 0 to below 0.5.
    $bound

    $robustness_notes
    >>> round(diagnostics.maxbias_bound(model, 0.01), 6)
    2.0
    """
    fractions, n_regions = np.asarray(contamination, np.float64), len(model.regions_)
    if fractions.shape not in ((), (n_regions,)) or not ((fractions >= 0) & (fractions < 0.5)).all():
        expected = f"a fraction from 0 to below 0.5, or one for each of the {n_regions} regions"
        raise ValueError(f"contamination must be {expected}; got {contamination!r}")
    return _compute_bound(model, fractions, X)


@expand_docstring
def influence_bound(model: StreamSVM, X: Any = None) -> float | np.ndarray:
    """Bound the magnitude of `influence_function`, with ``share_of="region"``, for any added row.

    The bound is ``2·Lip·Σ_b w_b·sup k_b/λ_b`` (Dumpert 2020, theorem 4.14).

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A model fitted with ``loss="logistic"``.
    $bound

    $robustness_notes
    >>> round(diagnostics.influence_bound(model), 6)
    200.0
    """
    get_smooth_loss(model)
    return _compute_bound(model, np.ones(()), X)


def _require_svms(model: StreamSVM) -> None:
    if not model._fitted_predictor.model.combination.uses_regions or is_offset_only(model.regions_).all():
        raise ValueError(
            "This model has no SVM, because validation dropped its regions, so no bound or influence function applies. "
            "The theorems do not cover the base model: a fit with scaling=None always has SVMs."
        )


def _get_loss(model: StreamSVM) -> Loss:
    _require_svms(model)
    return find_loss(model.loss_, model._fitted_predictor.model.classes is not None)


def get_smooth_loss(model: StreamSVM) -> SmoothLoss:
    if not isinstance(loss := _get_loss(model), SmoothLoss):
        raise ValueError(f'The influence function is known for loss="logistic" only; this model has "{loss.name}"')
    return loss


def is_offset_only(regions: np.ndarray) -> np.ndarray:
    """A format-2 region without signal is the SVM of C = 0, which no row can move while its offset is held fixed."""
    return (regions["kernel"] == "constant") & (regions["kernel_bound"] > 0)


def require_bounded_svms(regions: np.ndarray, is_involved: np.ndarray) -> None:
    if len(constants := np.flatnonzero(is_involved & (regions["kernel"] == "constant"))):
        raise ValueError(
            f"Region {constants[0]} is a constant and has no λ, so the theorems do not cover it. "
            "With scaling=None, a region of one class or value is an SVM too."
        )
    if len(cancelled := np.flatnonzero(is_involved & (regions["weight"] <= 0))):
        raise ValueError(f"Region {cancelled[0]} has negative sample weights, which the theorems do not cover")
    _require_bounded_kernels(regions[is_involved])


def _require_bounded_kernels(regions: np.ndarray) -> None:
    if len(unbounded := regions["kernel"][np.isinf(regions["kernel_bound"])]):
        raise ValueError(f'The theorems need a bounded kernel, and "{unbounded[0]}" is not')


def _count_partitions(model: Model) -> int:
    return len(model.regions.forest.roots) // max(len(model.regions.boxes), 1)


def _compute_bound(model: StreamSVM, fractions: np.ndarray, X: Any) -> float | np.ndarray:
    """2·Lip·Σ_b w_b·(fraction_b/λ_b)·sup k_b, where 1/λ = 2·C·weight. The gate counts as its maximum, 1."""
    fitted, regions = model._fitted_predictor.model, model.regions_
    # A region solves for the target divided by its scale.
    loss, epsilons = _get_loss(model), regions["epsilon"] / regions["target_scale"]
    distinct_epsilons, inverse = np.unique(epsilons, return_inverse=True)
    constants = [[loss.compute_lipschitz_constant(tau, e) for e in distinct_epsilons] for tau in fitted.levels]
    lipschitz = np.max(constants, axis=0)[inverse]
    if np.isinf(lipschitz).any():
        raise ValueError(f'The bound needs a Lipschitz loss; loss="{loss.name}" has an unbounded gradient')
    weights = np.full(len(regions), 1 / _count_partitions(fitted)) if X is None else model.region_weights(X)
    is_involved = (fractions > 0) & ~is_offset_only(regions) & (X is None or weights.sum(axis=0) > 0)
    require_bounded_svms(regions, is_involved)
    inverse_lambdas, kernel_bounds = (
        2 * regions["C"] * regions["weight"],
        np.where(is_involved, regions["kernel_bound"], 0),
    )
    units = regions["target_scale"] * np.abs(regions["slope"])
    bound = weights @ (2 * lipschitz * fractions * inverse_lambdas * kernel_bounds * units)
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
    nodes = fitted.regions.forest.nodes
    _require_svms(model)
    requirements = {
        "two classes": fitted.classes is not None and len(fitted.classes) == 2,
        'regions="tree"': not len(fitted.regions.boxes) and not (nodes["feature"] == OBLIQUE).any(),
        "n_partitions=1": _count_partitions(fitted) == 1,
        "overlap=0": not nodes["reach"].any(),
        "no base model, as with base_model=None": fitted.base_model.is_empty and not len(fitted.trend.lines),
    }
    if unmet := [requirement for requirement, met in requirements.items() if not met]:
        raise ValueError(f"The tree error bound needs {', and '.join(unmet)}")
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1; got {delta!r}")
    _require_bounded_kernels(regions)

    expansions = map(predictor.blender.read_expansion, range(len(regions)))
    intercepts, bends = np.array([(expansion.intercepts[0], expansion.bend) for expansion in expansions], np.float64).T
    is_constant = (regions["kernel"] == "constant") & (intercepts != 0)
    units = np.where(is_constant, np.abs(intercepts), fitted.regions.summaries["slope"])
    # An intercept is one more coordinate, of size 1, in the kernel's feature space.
    total = (regions["kernel_bound"] + (intercepts != 0)) @ (regions["norm"] ** 2 + (intercepts / units) ** 2)

    def compute_uncalibrated_scores(rows: np.ndarray) -> np.ndarray:
        owners, scores = find_owner_regions(predictor, rows), predictor.compute_region_scores(rows).scores[0]
        return _invert_cubic_calibration(scores, bends[owners]) / units[owners]

    n = 0
    for _, y_true, scores, weights in model._iter_labelled_batches(X, y, None, compute_uncalibrated_scores):
        margins = np.where(y_true == model.classes_[1], scores, -scores)[weights > 0]
        total, n = total + np.square(np.maximum(1 - margins, 0)).sum(), n + len(margins)
    if n != fitted.provenance.n_rows:
        raise ValueError(f"The bound needs the {fitted.provenance.n_rows:,} training rows; got {n:,} rows")
    n_regions, n_features = len(regions), len(fitted.base_encoder.columns)
    return float(total * np.log(n) ** 2 + n_regions * np.log(n_features * n * n_regions**2.0) - np.log(delta)) / n


def _invert_cubic_calibration(scores: np.ndarray, bends: np.ndarray) -> np.ndarray:
    """The s for which s + bend·s³ is the score."""
    root = np.sqrt(3 * np.maximum(bends, 1e-30))
    return 2 / root * np.sinh(np.arcsinh(1.5 * root * scores) / 3)
