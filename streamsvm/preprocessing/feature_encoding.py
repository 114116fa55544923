"""Choosing the encoder's columns: scaled numbers, missing-value flags, cycles, and the coordinates of categories."""

from collections.abc import Iterator

import numpy as np

from streamsvm.config import EncoderConfig, FitConfig
from streamsvm.model.encoder import CATEGORY, COLUMN, CYCLE, INDICATOR, MISSING, NUMBER, SPHERE, Encoder, make_column
from streamsvm.model.schema import TIMESTAMP, Schema
from streamsvm.preprocessing.category_effects import estimate_effects, fit_responses, sum_levels
from streamsvm.preprocessing.encoding import TargetEncoding
from streamsvm.preprocessing.feature_options import FeatureOptions
from streamsvm.preprocessing.sampling import Sample
from streamsvm.preprocessing.target_scaling import compute_centre_and_factor
from streamsvm.preprocessing.training_data import TrainingData

_COSINE_AND_SINE = (0.0, 0.25)  # as phases, in turns
_DEGREES = 360.0

type _Column = tuple[np.ndarray, np.ndarray]  # and its table
_NO_TABLE = np.empty(0)


def count_max_columns(schema: Schema, config: EncoderConfig) -> int:
    """Return a bound on the encoded width that needs no pass."""
    max_level_columns = config.max_indicators + config.max_effect_columns + 2
    widths = [
        min(len(levels) + 2, max_level_columns) + (len(levels) >= config.max_one_hot_levels) * config.max_effect_columns
        for levels in schema.categories.values()
    ]
    cycle_count = len(config.calendar_periods) * len(schema.temporal_kinds or ()) + len(config.periods) + 1
    return sum(widths) + 2 * (schema.n_features - len(widths)) + 2 * cycle_count


def fit_encoder(
    data: TrainingData, sample: Sample, targets: TargetEncoding, options: FeatureOptions, config: FitConfig
) -> Encoder:
    schema, class_count = data.schema, len(targets.class_weights)
    statistics = sample.select_rows(slice(config.sample.statistics_rows))
    responses = fit_responses(
        statistics, class_count, config.encoder.max_effect_columns, config.encoder.effect_clip_level, config.seed
    )
    sums, squares = sum_levels(data, targets, responses, sorted(schema.categories))
    columns: list[_Column] = []
    for feature, has_missing in enumerate((data.missing_counts > 0).tolist()):
        if feature in schema.categories:
            level_sums = sums.pop(feature)
            columns += _build_level_columns(feature, level_sums, squares, targets.scheme.has_groups, config)
            continue
        columns += [(column, _NO_TABLE) for column in _build_number_columns(feature, sample, schema, options, config)]
        columns += [(make_column(feature, MISSING), _NO_TABLE)] * has_missing
    array, tables = np.array([column for column, _ in columns], COLUMN), [table.ravel() for _, table in columns]
    is_category = array["kind"] == CATEGORY
    array["start"][is_category] = np.cumsum([0, *map(len, tables[:-1])])[is_category]
    return Encoder(array, np.concatenate([*tables, np.zeros(1)]))


def _build_number_columns(
    feature: int, sample: Sample, schema: Schema, options: FeatureOptions, config: FitConfig
) -> Iterator[np.ndarray]:
    if feature in options.coordinates:  # a point of the unit sphere
        longitude, latitude = options.coordinates
        if feature == latitude:
            yield make_column(feature, CYCLE, factor=_DEGREES, origin=_COSINE_AND_SINE[1])
        else:
            yield from (
                make_column(longitude, SPHERE, factor=_DEGREES, origin=phase, start=latitude)
                for phase in _COSINE_AND_SINE
            )
        return
    values, periods = sample.features[:, feature], [options.periods[feature]] if feature in options.periods else []
    if not periods:
        yield make_column(feature, NUMBER, **_fit_number_scale(values, sample.weights, config))
        is_timestamp = (schema.temporal_kinds or {}).get(feature) == TIMESTAMP
        if is_timestamp and config.svm.is_learned and config.svm.is_stationary and not options.signs[feature]:
            periods = _select_calendar_periods(values[: config.sample.statistics_rows], config.encoder)
    for period in periods:
        yield from (make_column(feature, CYCLE, factor=period, origin=phase) for phase in _COSINE_AND_SINE)


def _select_calendar_periods(times: np.ndarray, config: EncoderConfig) -> list[float]:
    """Return the periods that the times both resolve and cover."""
    steps = np.diff(np.unique(times[times == times]))
    return [
        period
        for period in config.calendar_periods
        if len(steps) and steps.min() < period / 2 and steps.sum() >= config.min_cycle_count * period
    ]


def _fit_number_scale(values: np.ndarray, weights: np.ndarray, config: FitConfig) -> dict[str, float]:
    centre, factor = compute_centre_and_factor(values[: config.sample.statistics_rows])
    if config.encoder.scaling is None:  # centring changes no distance, and keeps float32 precise
        return {"centre": centre * config.svm.is_stationary, "factor": 1.0}
    if (config.svm.is_learned and config.svm.is_stationary) or not (is_known := values == values).any():
        return {"centre": centre, "factor": factor}
    scaled, weights = (
        (values[is_known].astype(np.float64) - centre) * factor,
        np.abs(weights[is_known], dtype=np.float64),
    )
    mean = np.average(scaled, weights=weights)
    deviation = np.sqrt(np.average(np.square(scaled - mean), weights=weights))
    if not deviation and not config.loss.has_target:
        return {"centre": centre, "factor": config.encoder.novelty_distance**2 / (abs(centre) or 1.0)}
    return {"centre": centre + mean / factor, "factor": factor / (deviation or 1.0)}


def _build_level_columns(
    feature: int, sums: np.ndarray, squares: np.ndarray, has_groups: bool, fit_config: FitConfig
) -> list[_Column]:
    """A few levels get an indicator each. Many get their frequencies and their effects on the target instead."""
    config, counts = fit_config.encoder, sums[0].sum(axis=0)
    by_frequency, level_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], len(counts) - 1
    indicated, tables = by_frequency[len(by_frequency) == 2 :], []
    if len(by_frequency) > config.max_one_hot_levels:
        indicated = by_frequency[: config.max_indicators]
        indicated = indicated[counts[indicated] >= config.min_indicator_fraction * counts.sum()]
        if len(indicated) < len(by_frequency) - 1:  # the rank breaks ties, so that every level can be told apart
            ranks = np.argsort(np.argsort(counts, kind="stable")) / len(counts)
            tables.append(np.log1p(counts + ranks * (counts > 0)) / np.log1p(counts.max()))
        if fit_config.loss.has_target:
            tables += list(estimate_effects(sums, squares, has_groups, config))
    if not fit_config.loss.has_target and not counts.all():
        tables.append(config.novelty_distance * (counts == 0))
    columns = [(make_column(feature, INDICATOR, origin=level, levels=level_count), _NO_TABLE) for level in indicated]
    return columns + [
        (make_column(feature, CATEGORY, levels=level_count, warped=len(counts) * (table.ndim - 1)), table)
        for table in tables
    ]
