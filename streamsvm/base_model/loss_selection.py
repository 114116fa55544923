"""loss="auto": the squared error, unless the residuals have gross outliers or no mean."""

import numpy as np

from streamsvm.base_model.cross_fitting import assign_halves, cross_fit_trees
from streamsvm.config import FitConfig, LossSelectionConfig
from streamsvm.model.encoder import Encoder
from streamsvm.preprocessing.encoding import encode_features
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.task import Task


def has_outlying_residuals(
    sample: Sample, encoder: Encoder, target_range: np.ndarray, row_count: int, fit_config: FitConfig, thread_count: int
) -> bool:
    """`sample` is from `row_count` rows. Trees are fitted only if the target itself has a gap or two long tails."""
    config, deviations = fit_config.loss_selection, sample.targets[:, 0] - (centre := np.median(sample.targets))
    if np.count_nonzero(deviations) < config.min_rows:
        return False
    lowest, low, high, highest = np.quantile(deviations, [0, config.tail_level, 1 - config.tail_level, 1])
    if np.abs(target_range - centre).max() > config.outlier_gap * max(-lowest, highest) * row_count / sample.row_count:
        return True
    threshold = _find_gap(deviations, config)
    if threshold == np.inf and not (lowest < 2 * low and highest > 2 * high):
        return False
    is_used = (np.arange(sample.row_count) < config.max_rows) | (np.abs(deviations) >= threshold)
    rows, y = sample.select_rows(is_used), deviations[is_used]
    task, points = Task(fit_config.loss, 0, (0.5,)), encode_features(encoder, rows)
    halves, weights = assign_halves(rows), np.ones(len(y))
    # Without a gap to explain, the tails are clipped, as they would stop the boosting before it has fitted the signal.
    fitted_y = y.clip(2 * low, 2 * high) if threshold == np.inf else y
    residuals = y - cross_fit_trees(points, fitted_y[None], weights, halves, task, config.boosting, thread_count)[1][0]
    for half in (halves == 0, halves == 1):  # an outlier shifts all scores of the other half
        residuals[half] -= np.median(residuals[half])
    is_unexplained = np.abs(residuals).max() > config.min_unexplained_fraction * threshold
    return bool(is_unexplained or (threshold == np.inf and _has_no_mean(y, residuals, config)))


def _find_gap(deviations: np.ndarray, config: LossSelectionConfig) -> float:
    """Return the smallest size that a wide gap separates from most others, or infinity."""
    sizes = np.sort(np.abs(deviations[deviations != 0]))
    tail = sizes[-int(config.max_outlier_fraction * len(sizes)) - 1 :]
    return float(tail[1:][tail[1:] > config.outlier_gap * tail[:-1]].min(initial=np.inf))


def _has_no_mean(y: np.ndarray, residuals: np.ndarray, config: LossSelectionConfig) -> bool:
    """Whether the residuals have a Cauchy-like tail on both sides, which is not the remainder of a large effect."""
    first, *rows = np.argsort(np.abs(residuals))[-int(2 * np.sqrt(len(residuals))) :]
    if len(residuals) < 4 * config.min_rows or not residuals[first]:
        return False
    tail, predictions = residuals[rows], (y - residuals)[rows]
    is_two_sided = config.min_tail_fraction <= np.mean(tail > 0) <= 1 - config.min_tail_fraction
    sizes = np.log(np.abs(tail / residuals[first]))  # Hill's estimate of the tail index is the inverse of their mean
    is_underfitted = sizes @ np.sign(tail * predictions) > config.max_underfit_score * np.linalg.norm(sizes)
    is_heavy = sizes.mean() * config.max_tail_index > 1 + len(sizes) ** -0.5  # by one standard error
    return bool(is_two_sided and is_heavy and not is_underfitted)
