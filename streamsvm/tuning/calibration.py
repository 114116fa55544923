"""What held-out rows decide after the search: the combination, the intervals and the expected loss."""

from typing import NamedTuple

from streamsvm.model.intervals import IntervalModel, make_empty_intervals
from streamsvm.model.schema import Schema
from streamsvm.preprocessing.encoding import encode_features
from streamsvm.tuning.combination import Calibration, combine_scores, fit_combination, make_uncalibrated_combination
from streamsvm.tuning.intervals import fit_intervals
from streamsvm.tuning.out_of_fold import Validator
from streamsvm.tuning.shared_search import Tuning
from streamsvm.tuning.validation_score import NO_LOSSES, LossSummary, summarize_losses


class Validation(NamedTuple):
    calibration: Calibration
    intervals: IntervalModel
    losses: LossSummary


def validate_model(
    validator: Validator, tuning: Tuning, schema: Schema, first_latest_row: int, thread_count: int
) -> Validation:
    """The rows from `first_latest_row` on are those of the latest update."""
    task, config, encoding, svm = validator.task, validator.config, validator.encoding, validator.config.svm
    calibration, intervals = (
        Calibration(make_uncalibrated_combination(task, svm.is_unscaled)),
        make_empty_intervals(task.target_count),
    )
    is_calibrated = not svm.is_unscaled and not svm.penalty_strength
    needs_scores = is_calibrated or not (task.class_count or (svm.is_unscaled and svm.is_fixed))
    if (
        not needs_scores
        or (held_out := validator.compute_scores(tuning.hyperparameters, tuning.shape, thread_count)) is None
    ):
        return Validation(calibration, intervals, NO_LOSSES)
    if is_calibrated:
        has_base_model, has_groups = validator.base_models is not None, encoding.targets.scheme.has_groups
        calibration = fit_combination(
            held_out, tuning.hyperparameters.offset_fraction, has_base_model, has_groups, task, config
        )
    rows, scores, is_near, scales = (
        held_out.rows,
        combine_scores(calibration, held_out),
        ~held_out.is_far,
        encoding.targets.scales,
    )
    if not task.class_count:
        uses_regions = calibration.combination.uses_regions
        supports = held_out.supports if uses_regions else encoding.background.compute_supports(rows.features, schema)
        points, is_latest = encode_features(encoding.encoder, rows), rows.indices >= first_latest_row
        intervals = fit_intervals(
            rows, points, scores, supports, is_near, is_latest, scales, task, config, thread_count
        )
    return Validation(
        calibration, intervals, summarize_losses(task, scales, rows.select_rows(is_near), scores[:, is_near])
    )
