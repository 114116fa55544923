"""A ridge-penalised linear term, for weak effects that are spread over many features and for trends."""

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.base_model.sampling import BinnedSample, Binning
from streamsvm.config import BaseModelConfig
from streamsvm.model.base_model import BaseModel, make_constant_base_model
from streamsvm.svm.task import Task

_MAX_DESIGN_VALUES = 1 << 21
_MAX_NEWTON_STEPS = 4
_MIN_RELATIVE_SPREAD = 1e-5  # float32 sums err by less
_MIN_STEP_GAIN = 0.002  # of the held-out loss
_PENALTIES = 8.0 ** np.arange(2, -8, -1)  # relative to the total curvature; a term without gain is omitted


def fit_linear_term(
    sample: BinnedSample, task: Task, is_held_out: np.ndarray, config: BaseModelConfig, penalty: float | None = None
) -> tuple[BaseModel, np.ndarray, float]:
    """Return the term, its scores for the sample, and the penalty that the held-out rows select unless one is given.

    It is fitted to the mean of each bin. Constrained features are left to the trees.
    """
    rows, (_, means, bounds) = sample.rows, sample.binning
    is_training = ~is_held_out & (rows.weights != 0)
    constant = task.fit_link_constant(rows.y[:, is_training], rows.weights[is_training])
    coefficients, (features,) = np.zeros(len(means)), np.nonzero((sample.signs == 0) & (bounds[:, 0] < bounds[:, 1]))
    if task.output_count == 1 and 0 < len(features) <= config.max_linear_features and penalty != np.inf:
        row_sets = [np.flatnonzero(mask) for mask in (is_training, is_held_out if penalty is None else is_training)]
        row_sets = [indices[:: -(-len(indices) * len(features) // _MAX_DESIGN_VALUES)] for indices in row_sets]
        penalties = _PENALTIES if penalty is None else np.array([penalty])
        constant, coefficients[features], penalty = _fit_coefficients(
            sample, task, features, row_sets, constant, penalties
        )
    model, scores = (
        make_constant_base_model(constant),
        constant.astype(np.float32)[:, None].repeat(len(rows.weights), 1),
    )
    if not coefficients.any():
        return model, scores, np.inf
    _add_bin_values(rows.bins_by_feature, means * coefficients[:, None].astype(np.float32), scores[0])
    bounds = _compute_bounds(sample.binning, config.linear_extrapolation)
    model = BaseModel(model.nodes, model.roots, model.values, coefficients.astype(np.float32)[:, None], bounds)
    return model, scores, float(penalty or np.inf)


def _compute_bounds(binning: Binning, extrapolation: float) -> np.ndarray:
    """Extend the outer bins' means by the spread of the central half of the bins, which a long tail does not raise."""
    last_bins = binning.bin_counts - 1
    bins = np.column_stack([0 * last_bins, last_bins // 4, last_bins - last_bins // 4, last_bins])
    lowest, low, high, highest = np.take_along_axis(binning.means, bins, axis=1).T
    return np.column_stack([lowest - extrapolation * (high - low), highest + extrapolation * (high - low)])


def _fit_coefficients(
    sample: BinnedSample, task: Task, features: np.ndarray, row_sets: list, constant: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Take Newton steps on the first set of rows, with the penalty that suits the second best, while that gains."""
    rows, means = sample.rows, sample.binning.means
    design, held_out = (np.empty((len(features), len(indices)), np.float32) for indices in row_sets)
    for out, indices in zip((design, held_out), row_sets, strict=True):
        _look_up_bins(rows.bins_by_feature, means, features, indices, out)
    (y, held_out_y), (weights, held_out_weights) = (
        [array[..., indices] for indices in row_sets] for array in (rows.y, rows.weights)
    )
    centres = design.mean(axis=1, keepdims=True)
    # By its standard deviation alone, a rare indicator would be penalised too little.
    scales = np.maximum(design.std(axis=1, keepdims=True), np.ptp(design, axis=1, keepdims=True) / 16)
    # A feature that varies only in other rows must not turn a rounding error into its coefficient.
    scales[scales <= _MIN_RELATIVE_SPREAD * np.abs(centres)] = np.inf
    for array in (design, held_out):
        array -= centres
        array /= scales
    intercept, solution, best_penalty = float(constant[0]), np.zeros(len(features)), np.inf
    for _ in range(1 if task.loss.is_least_squares and not task.class_count else _MAX_NEWTON_STEPS):
        scores = intercept + (solution.astype(np.float32) @ design)[None].astype(np.float64)
        link_loss = task.make_link_loss(y - scores)
        gradient, hessian = link_loss.compute_derivatives(y, weights, scores)[:, 0]
        total = hessian.sum() + 1e-300
        weighted_means = design @ (hessian / total).astype(np.float32)
        scaled = (design - weighted_means[:, None]) * np.sqrt(hessian / total).astype(np.float32)
        matrix = (scaled @ scaled.T).astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        right_side = (
            matrix @ solution + design @ (gradient / total).astype(np.float32) - weighted_means * gradient.sum() / total
        )
        solutions = eigenvectors @ (
            (right_side @ eigenvectors)[:, None] / (eigenvalues.clip(min=0)[:, None] + penalties)
        )
        intercepts = intercept + gradient.sum() / total - weighted_means @ (solutions - solution[:, None])
        solutions, intercepts = np.column_stack([solution, solutions]), np.append(intercept, intercepts)
        candidates = solutions.T.astype(np.float32) @ held_out + intercepts[:, None]
        losses = np.array([link_loss.compute_losses(held_out_y, one[None]) @ held_out_weights for one in candidates])
        if best := int(np.nanargmin(losses)):
            intercept, solution, best_penalty = intercepts[best], solutions[:, best], penalties[best - 1]
        if not losses[best] < losses[0] - _MIN_STEP_GAIN * abs(losses[0]):
            break
    coefficients = solution / scales[:, 0]
    return np.array([intercept - coefficients @ centres[:, 0]]), coefficients, best_penalty


@compile_strict
def _look_up_bins(
    bins: np.ndarray, values: np.ndarray, features: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    for k in range(len(features)):
        feature_bins, feature_values = bins[features[k]], values[features[k]]
        for i in range(len(rows)):
            out[k, i] = feature_values[feature_bins[np.uint64(rows[i])]]


@compile_strict
def _add_bin_values(bins: np.ndarray, values: np.ndarray, scores: np.ndarray) -> None:
    for feature in range(len(bins)):
        for row in range(len(scores)):
            scores[row] += values[feature, bins[feature, row]]
