"""Whether the shared stages still serve after an update. The model has not seen the new rows, so they are held out."""

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig
from streamsvm.model.fitted_model import Model
from streamsvm.model.predictor import Predictor
from streamsvm.preprocessing.sampling import Sample
from streamsvm.preprocessing.training_data import TrainingData
from streamsvm.training.fit_state import FitState
from streamsvm.training.shared_stages import SharedResults, build_task
from streamsvm.tuning.intervals import is_miscalibrated
from streamsvm.tuning.validation_score import compute_user_losses


def check_new_rows(data: TrainingData, model: Model, state: FitState, config: FitConfig) -> FitState:
    """Return `state` with the latest batch's totals, or without its shared results if they must be fitted again."""
    reason, totals = _find_structural_change(data, model, state, config), state.new_row_totals
    if state.shared and not reason and state.shared.validation.losses.row_count:
        totals = totals + _score_latest_batch(data, model, state.shared, config)
        (row_count, loss, covered_count), expected = totals, state.shared.validation.losses
        standard_error = np.sqrt(expected.variance * (1 / max(row_count, 1) + 1 / expected.row_count))
        if not loss <= row_count * (expected.mean + config.update.max_score * standard_error):
            reason = "their loss is above that of validation"
        elif (
            row_count
            and _has_intervals(model, config)
            and is_miscalibrated(covered_count / row_count, row_count, config)
        ):
            reason = "their intervals do not have the stated coverage"
    logger.info("The new rows %s", f"require all stages, as {reason}" if reason else "change only their regions")
    return FitState(state.batches, state.refits) if reason else state._replace(new_row_totals=totals)


def _find_structural_change(data: TrainingData, model: Model, state: FitState, config: FitConfig) -> str | None:
    latest, earlier = data.batches[-1], [batch for batch in state.batches if not batch.is_holdout]
    if state.shared is None or data.row_count > (1 + config.update.max_growth) * state.shared_row_count:
        return "the rows have grown"
    if data.schema.categories != model.schema.input_schema.categories:
        return "they have a new category"
    if not latest.is_sparse and (latest.missing_counts > 0)[sum(batch.missing_counts for batch in earlier) == 0].any():
        return "a feature has its first missing value"
    return "they are the first with groups" if latest.has_groups > any(batch.has_groups for batch in earlier) else None


def _has_intervals(model: Model, config: FitConfig) -> bool:
    return model.intervals.residuals.shape[1] >= 2 / (1 - config.update.coverage)


def _score_latest_batch(data: TrainingData, model: Model, shared: SharedResults, config: FitConfig) -> np.ndarray:
    """Every row counts, as one outlier can decide the loss."""
    predictor, targets, task, totals = (
        Predictor(model),
        shared.encoding.targets,
        build_task(shared.encoding, config),
        np.zeros(3),
    )
    for reference in data.list_chunks()[-len(data.batches[-1].chunks) :]:
        rows: Sample = targets.encode_chunk(data.read_chunk(reference), reference.row_indices)
        if not rows.row_count:
            continue
        X = (
            model.schema.projection.project_rows(rows.features)
            if data.batches[-1].is_sparse and model.schema.projection
            else rows.features
        )
        losses, is_covered = (
            compute_user_losses(task, targets.scales, rows.targets, predictor.compute_terms(X).scores),
            np.zeros(1),
        )
        if _has_intervals(model, config):
            y, bounds = (
                targets.scales.decode_values(rows.targets),
                predictor.compute_intervals(X, config.update.coverage),
            )
            is_covered = ((bounds[..., 0] <= y) & (y <= bounds[..., 1])).mean(axis=1)
        weights = np.abs(rows.weights) / np.abs(rows.weights).mean()
        totals += rows.row_count, weights @ losses, (weights * is_covered).sum()
    return totals
