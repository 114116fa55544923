"""The mean loss of predictions for rows that were not trained on, in the user's units."""

import numpy as np

from streamsvm.model.predictor import sort_quantiles
from streamsvm.preprocessing.row_encoder import RowEncoder
from streamsvm.svm.losses import LinkParameters
from streamsvm.svm.task import RowBatch, Task


def compute_validation_score(rows: RowBatch, scores: np.ndarray, task: Task, row_encoder: RowEncoder) -> float:
    """`scores` are on the link scale, with the shape (rows, outputs)."""
    loss, levels, factor = task.loss, np.array(task.levels), row_encoder.target_factor
    y = loss.encode_link_targets(rows.target, task.n_classes).astype(np.float64)
    if task.n_classes or loss.link.is_multiplicative:
        losses = loss.compute_link_losses(y, scores, LinkParameters(levels, None, 1.0))
        losses = losses if task.n_classes else 2 * losses / factor**loss.error_degree
    elif task.target_count > 1:
        scales = row_encoder.target_scales
        losses = np.square(y / scales.factors + scales.centres - scales.decode_scores(scores)).mean(axis=1)
    else:
        predictions = sort_quantiles(scores, task.levels) / factor + row_encoder.target_centre
        residuals = y / factor + row_encoder.target_centre - predictions.clip(min=row_encoder.target_minimum)
        asymmetry = np.abs(levels - (residuals < 0)) if loss.has_level else 1.0
        losses = (asymmetry * np.abs(residuals) ** loss.error_degree).mean(axis=1)
    return float(np.average(losses, weights=rows.weights))
