"""The influence function of a logistic model (theorem 4.13 of F. Dumpert's thesis).

A region's function g satisfies g = Σ αᵢ·k(·, xᵢ), with αᵢ = C·wᵢ·ψᵢ and ψ = −∂L/∂f. Moving a fraction ε of the region's
weight W to a new row, and differentiating by ε, gives

    (I + Σ hᵢ·k(·, xᵢ)⊗k(·, xᵢ)) IF = C·W·ψ_new·k(·, x_new) − g,   where hᵢ = C·wᵢ·∂²L/∂f².
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.spatial import KDTree

from streamsvm._utils.compiled import compile_strict, pad_length
from streamsvm._utils.metrics import check_known_labels
from streamsvm._utils.simd import VECTOR_LANES, store_vector
from streamsvm.diagnostics.bounds import get_smooth_loss, is_offset_only, require_bounded_svms
from streamsvm.diagnostics.docstrings import expand_docstring
from streamsvm.diagnostics.evaluation import LabelledRows
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.encoder import CATEGORY, Encoder
from streamsvm.model.kernels import COORDINATE_LIMIT, Kernel, compute_kernel_values
from streamsvm.model.predictor import Predictor
from streamsvm.model.region_evaluation import make_kernel
from streamsvm.svm.losses import SmoothLoss

MAX_SUPPORT = 12_000  # a region's influence solves a dense system of this size
_POINT_TOLERANCE = 1e-5  # relative to the largest coordinate
_CENTRE_TOLERANCE = 4e-7  # relative to the region's centre, as training rounds to float32 before it subtracts that
_MAX_MISMATCH = 0.3  # between the stored coefficients and those that the given rows imply


class _WeightedRows(NamedTuple):
    points: np.ndarray  # encoded, with the offset as a last column
    targets: np.ndarray  # encoded, and ±1 for classes
    weights: np.ndarray

    def select_rows(self, indices: list[int]) -> _WeightedRows:
        return _WeightedRows(*(part[indices] for part in self))


@expand_docstring
def influence_function(
    model: StreamSVM,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    row: Any,
    target: Any,
    at: Any,
    share_of: str = "region",
) -> np.ndarray:
    """Differentiate the model by the fraction ε of the data that moves to one new row (Dumpert 2020, theorem 4.13).

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A regressor or binary classifier fitted with ``loss="logistic"`` and no `class_weight`. The regions that cover
        `row` may have at most 12,000 support vectors each.
    X : array-like, DataFrame, source or path
        The training rows, which are streamed once.
    y : array-like of shape (n_rows,) or str, default=None
        The training target, or the name of its column.
    sample_weight : array-like of shape (n_rows,) or str, default=None
        The training weights, or the name of their column.
    row : array-like or DataFrame of shape (1, n_features)
        The features of the new row.
    target : float or label
        The target of the new row.
    at : array-like, DataFrame, source or path
        The points at which to evaluate the derivative.
    share_of : {"region", "data"}, default="region"
        Whether ε is a fraction of each region that covers `row`, or of all the data.

    Returns
    -------
    ndarray of shape (n_points,)
        The derivative, in the units of `predict` for regression and of `decision_function` for classification.
        It is 0 where the prediction for a non-negative target is clipped to 0.

    $robustness_notes
    >>> (diagnostics.influence_function(model, X, y, row=[[0.0]], target=10.0, at=[[0.0]]) > 0).tolist()
    [True]
    """
    loss = get_smooth_loss(model)
    predictor, regions = model._fitted_predictor, model.regions_
    if predictor.model.n_outputs > 1:
        raise ValueError(f"The influence function needs two classes, and this model has {len(model.classes_)}")
    if predictor.model.provenance.parameters.get("class_weight") is not None:
        raise ValueError("The influence function does not cover class_weight: fit with those weights as sample_weight")
    if share_of not in ("region", "data"):
        raise ValueError(f'share_of must be "region" or "data"; got {share_of!r}')
    new_row, queries = (model._run_inference(rows, lambda features: features) for rows in (row, at))
    if len(new_row) != 1:
        raise ValueError(f"row must hold one row; got {len(new_row)}")
    new = _WeightedRows(_encode_points(predictor, new_row), _encode_targets(predictor, np.array([target])), np.ones(1))
    covering_regions = predictor.blender.compute_coverage(predictor.encode_rows(new_row)).regions
    if not len(covering_regions := covering_regions[~is_offset_only(regions)[covering_regions]]):
        return np.zeros(len(queries))
    require_bounded_svms(regions, np.isin(np.arange(len(regions)), covering_regions))
    if (largest := regions["n_support"][covering_regions].max()) > MAX_SUPPORT:
        raise ValueError(f"The row lies in a region of {largest:,} support vectors, and the limit is {MAX_SUPPORT:,}")

    svms = [_RegionSvm(predictor, loss, region) for region in covering_regions.tolist()]
    candidates, total_weight = _collect_support_rows(model, svms, (X, y, sample_weight))
    points, out = _encode_points(predictor, queries), np.zeros(len(queries))
    coverage = predictor.blender.compute_coverage(predictor.encode_rows(queries))
    for region, svm, rows in zip(covering_regions, svms, candidates, strict=True):
        in_region = coverage.regions == region
        fraction = regions["weight"][region] / total_weight if share_of == "data" else 1.0
        region_influence = svm.compute_influence(rows, new, points[coverage.points[in_region]])
        out[coverage.points[in_region]] += coverage.weights[in_region] * region_influence / fraction
    terms, fitted = predictor.compute_terms(queries), predictor.model
    out[predictor.decode_scores(terms.scores)[:, 0] <= fitted.target_scales.minima[0]] = 0
    slopes = fitted.combination.compute_gate(terms.supports) * fitted.combination.region_weight
    return out * slopes / fitted.target_scales.factors[0]


def _encode_points(predictor: Predictor, X: np.ndarray) -> np.ndarray:
    """Return the regions' points, and the base model's part of their offsets as a last column."""
    model, offsets = predictor.model, np.zeros(len(X))
    if fraction := model.combination.offset_fraction:
        offsets = fraction * predictor.compute_base_scores(X, model.base_model)[0]
    return np.column_stack([predictor.encode_rows(X), offsets])


def _encode_targets(predictor: Predictor, y: np.ndarray) -> np.ndarray:
    model = predictor.model
    if model.classes is not None:
        check_known_labels(y, model.classes)
        return np.where(y == model.classes[1], 1.0, -1.0)
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
        raise ValueError(f"target must be a finite number; got {y[0].item()!r}")
    return model.target_scales.encode_values(y.astype(np.float64))


def _collect_support_rows(
    model: StreamSVM, svms: list[_RegionSvm], rows: LabelledRows
) -> tuple[list[_WeightedRows], float]:
    """For each region, the distinct training rows that lie on its support vectors; and the weight of all rows."""
    parts: list[list[np.ndarray]] = [[] for _ in svms]
    predictor, total = model._fitted_predictor, 0.0
    for _, y_true, points, weights in model._iter_labelled_batches(*rows, partial(_encode_points, predictor)):
        if weights.min() < 0:
            raise ValueError("The influence function does not cover negative sample weights")
        table = np.column_stack([points, _encode_targets(predictor, y_true), weights])
        for part, svm in zip(parts, svms, strict=True):
            part.append(table[svm.is_support(points) & (weights > 0)])
        total += weights.sum(dtype=np.float64)
    support_rows = []
    for table in map(np.concatenate, parts):
        distinct, inverse = np.unique(table[:, :-1].astype(np.float32), axis=0, return_inverse=True)
        support_rows.append(_WeightedRows(distinct[:, :-1], distinct[:, -1], np.bincount(inverse, table[:, -1])))
    return support_rows, total


def _find_effect_columns(encoder: Encoder) -> list[bool]:
    """Return which coordinates may differ in training, which estimates a category's effects without the row's fold."""
    return [
        column["kind"] == CATEGORY and len(np.unique(encoder.table[column["start"] :][: column["levels"]])) > 2
        for column in encoder.columns
    ]


@compile_strict
def _fill_kernel_row(kernel: Kernel, centres: np.ndarray, point: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(out), VECTOR_LANES):
        store_vector(out, start, compute_kernel_values(kernel, centres, len(out), start, point))


class _RegionSvm:
    """One region's SVM, in the units in which it was solved."""

    def __init__(self, predictor: Predictor, loss: SmoothLoss, region: int) -> None:
        self._loss, self._model, regions = loss, predictor.model, predictor.model.regions
        self._expansion, self._summary = predictor.blender.read_expansion(region), regions.summaries[region]
        code, columns, centre, scales = self._expansion[:4]
        self._kernel = make_kernel(code, regions.kernel_constants)
        self._unit = self._summary["slope"] * self._summary["target_scale"]
        self._alpha, self._support = self._expansion.coefficients[0] / self._unit, self._expansion.points.T.copy()
        # The kernel takes `points @ matrix - origin`.
        metric = regions.metric if len(regions.metric) else np.eye(len(self._model.encoder.columns))
        scales = (scales if scales.ndim == 2 else np.diag(scales)).T.astype(np.float64)
        self._matrix, self._origin = metric[:, columns] @ scales, centre @ scales
        self._resolution = _POINT_TOLERANCE * (np.abs(self._support).max(initial=0) or 1.0)
        self._resolution += _CENTRE_TOLERANCE * np.abs(self._origin).sum()
        self._basis = null_space(self._matrix[_find_effect_columns(self._model.encoder)])  # of what identifies a row
        if not self._basis.size:
            raise ValueError("The region depends only on out-of-fold category effects, which identify no training row")

    def _project_points(self, points: np.ndarray) -> np.ndarray:
        return (points[:, :-1] @ self._matrix - self._origin).clip(-COORDINATE_LIMIT, COORDINATE_LIMIT)

    def _iter_kernel_rows(self, points: np.ndarray, centres: np.ndarray) -> Iterator[np.ndarray]:
        row = np.empty(pad_length(len(centres)))
        flat = np.pad(centres.T, [(0, 0), (0, len(row) - len(centres))]).ravel()
        for point in points:
            _fill_kernel_row(self._kernel, flat, point, row)
            yield row[: len(centres)]

    def _evaluate_kernel_sum(self, points: np.ndarray, centres: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return np.array([row @ coefficients for row in self._iter_kernel_rows(points, centres)])

    def _compute_offsets(self, points: np.ndarray) -> np.ndarray:
        trend = self._expansion.trend_weight * self._model.trend.evaluate(points)
        return (self._expansion.intercepts[0] + trend + points[:, -1]) / self._unit

    def _compute_derivatives(self, rows: _WeightedRows, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """C·w·ψ and C·w·∂²L/∂f²."""
        cost = self._summary["C"] * rows.weights
        loss, y = self._loss, rows.targets / self._summary["target_scale"]
        dual = loss.build_dual_parameters(y, self._model.levels[0], 0.0)
        return cost * loss.compute_negative_gradient(dual, y, scores), cost * loss.compute_hessian(y, scores)

    def _compute_keys(self, points: np.ndarray) -> np.ndarray:
        return self._project_points(points) @ self._basis

    def is_support(self, points: np.ndarray) -> np.ndarray:
        distances, _ = KDTree(self._support @ self._basis).query(
            self._compute_keys(points), p=np.inf, distance_upper_bound=self._resolution
        )
        return np.isfinite(distances)

    def _estimate_curvatures(self, candidates: _WeightedRows) -> tuple[np.ndarray, float]:
        """h for each support vector, and the shift that the calibration of format 1 added to the scores."""
        mismatch_error = ValueError("X, y and sample_weight must be the rows that the model was fitted to")
        index = KDTree(self._compute_keys(candidates.points))
        offsets = self._compute_offsets(candidates.points)
        scores, matches, groups = self._evaluate_kernel_sum(self._support, self._support, self._alpha), [], []
        for key, score, coefficient in zip(self._support @ self._basis, scores, self._alpha, strict=True):
            if not (near := index.query_ball_point(key, self._resolution, p=np.inf)):
                raise mismatch_error
            # Of several rows on one point, select the one that implies the nearest coefficient.
            implied, _ = self._compute_derivatives(candidates.select_rows(near), score + offsets[near])
            matches.append(near[np.abs(implied - coefficient).argmin()])
            groups.append((min(near), candidates.weights[near].sum()))
        rows, scores, shift = candidates.select_rows(matches), scores + offsets[matches], 0.0
        # Duplicate rows in different folds have different category effects, and so divide their weight.
        group_indices, group_weights = map(np.array, zip(*groups, strict=True))
        fractions = np.minimum(group_weights / np.bincount(group_indices, rows.weights)[group_indices], 1)
        rows = rows._replace(weights=rows.weights * fractions)
        if self._model.combination.offset_fraction and any(_find_effect_columns(self._model.base_encoder)):
            # The offsets of training cannot be reproduced, but a coefficient also determines its curvature.
            costs, dual = self._summary["C"] * rows.weights, self._loss.build_dual_parameters(rows.targets, 0.5, 0.0)
            alpha = np.clip(self._alpha, costs * dual.low, costs * dual.high)
            curvatures = (alpha / costs - dual.low) * (costs * dual.high - alpha) / (dual.high - dual.low)
        else:
            for _ in range(8):
                alpha, curvatures = self._compute_derivatives(rows, scores - shift)
                shift += np.clip((self._alpha - alpha).sum() / max(curvatures.sum(), 1e-200), -1, 1)
        mismatch = np.abs(alpha - self._alpha).sum() / np.abs(self._alpha).sum()
        if max(mismatch, rows.weights.sum() / self._summary["weight"] - 1) > _MAX_MISMATCH:
            raise mismatch_error
        return curvatures.clip(min=0), shift

    def compute_influence(self, candidates: _WeightedRows, new: _WeightedRows, points: np.ndarray) -> np.ndarray:
        curvatures, shift = self._estimate_curvatures(candidates)
        new_point = self._project_points(new.points)
        new_score = self._compute_offsets(new.points) + self._evaluate_kernel_sum(new_point, self._support, self._alpha)
        new_coefficient = self._compute_derivatives(new, new_score - shift)[0] * self._summary["weight"]
        centres, coefficients = np.vstack([self._support, new_point]), np.append(-self._alpha, new_coefficient)
        roots, system = np.sqrt(curvatures), np.eye(len(curvatures))
        for line, root, row in zip(system, roots, self._iter_kernel_rows(self._support, self._support), strict=True):
            line += root * row * roots
        right_side = roots * self._evaluate_kernel_sum(self._support, centres, coefficients)
        coefficients[:-1] -= roots * np.linalg.solve(system, right_side)
        return self._unit * self._evaluate_kernel_sum(self._project_points(points), centres, coefficients)
