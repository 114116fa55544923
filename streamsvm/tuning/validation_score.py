"""The loss of predictions for rows that were not trained on, in the user's units."""

from typing import NamedTuple

import numpy as np

from streamsvm.model.predictor import sort_quantiles
from streamsvm.model.target_scales import TargetScales
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.task import Task


class LossSummary(NamedTuple):
    mean: float
    variance: float
    row_count: int


NO_LOSSES = LossSummary(np.nan, np.nan, 0)


def summarize_losses(task: Task, scales: TargetScales, rows: Sample, scores: np.ndarray) -> LossSummary:
    with np.errstate(over="ignore", invalid="ignore"):  # the loss of a target near the largest float is infinite
        losses, weights = compute_user_losses(task, scales, rows.targets, scores), rows.weights.astype(np.float64)
        mean = losses @ weights / weights.sum()
        return LossSummary(mean, np.square((losses - mean) * weights / np.abs(weights).mean()).mean(), rows.row_count)


def compute_user_losses(task: Task, scales: TargetScales, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`targets` is (rows, targets) and encoded. `scores` is (outputs, rows) and on the link scale."""
    loss, y = task.loss, targets.astype(np.float64)
    if not task.has_residuals:
        losses = task.make_link_loss().compute_losses(y.T, scores)
        return losses if task.class_count else 2 * losses / scales.factors[0] ** loss.error_degree
    predictions = scales.decode_values(scores.T if task.target_count > 1 else sort_quantiles(scores.T, task.levels))
    y = y / scales.factors + scales.centres
    return loss.compute_validation_losses(y.T, predictions.T, np.array(task.levels)) / task.output_count
