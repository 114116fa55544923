"""Fitting the encoder's columns to a sample: scaled numbers, missing-value flags and out-of-fold category effects."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import N_FOLDS
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.model.encoder import CATEGORY, COLUMN, MISSING, NUMBER, WARPED_NUMBER, Encoder
from streamsvm.model.schema import Schema
from streamsvm.preprocessing.row_encoder import TrainingEncoder
from streamsvm.preprocessing.warps import Warp

_CENTRE_ROWS = 4096
_MAX_ONE_HOT_LEVELS = 4
_MAX_INDICATORS = 8
_MIN_INDICATOR_FRACTION = 0.02
_IN_FOLD_LEVEL_ROWS = 256  # a row changes the effect of so frequent a level too little to reveal its target


class GroupedSample(NamedTuple):
    """One row for each group of duplicates."""

    rows: np.ndarray  # indices into the sample
    weights: np.ndarray  # at most 1
    folds: np.ndarray
    responses: np.ndarray  # (groups, at most 3): the group's mean of a few bounded functions of the target
    is_clustered: bool = False  # whether the user gave groups, one of which may hold all rows of a level


def _compute_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(compute_weighted_quantiles(values[:_CENTRE_ROWS], weights[:_CENTRE_ROWS], np.array([0.5]))[0])


def compute_centre_and_factor(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the median, and the power of two that brings typical deviations from it near 1 without rounding."""
    centre = _compute_median(values, weights)
    deviations = np.abs(values[:_CENTRE_ROWS] * 0.5 - centre * 0.5)
    if (is_off_centre := deviations > 0).any():
        off_centre_weights = weights[:_CENTRE_ROWS][is_off_centre]
        typical = compute_weighted_quantiles(deviations[is_off_centre], off_centre_weights, np.array([0.75]))[0]
    else:
        typical = np.abs(values * 0.5 - centre * 0.5).max() or 0.5
    return centre, float(np.ldexp(1.0, np.clip(-np.frexp(typical)[1], -1000, 1000)))


def compute_robust_scales(X: np.ndarray, weights: np.ndarray, schema: Schema, has_missing: np.ndarray) -> np.ndarray:
    """Return each feature's centre and factor, of shape (2, features). Categories have the factor 0."""
    scales = np.zeros((2, schema.n_features))
    for source in set(range(schema.n_features)) - schema.categories.keys():
        known = ~np.isnan(X[:, source]) if has_missing[source] else slice(None)
        values = X[known, source]
        scales[:, source] = compute_centre_and_factor(values, weights[known]) if len(values) else (0, 1)
    return scales


def compute_spreads(features: np.ndarray) -> np.ndarray:
    """Return each feature's standard deviation, or 1 for a constant."""
    spreads = features.std(axis=0, dtype=np.float64)
    return np.where(spreads > 0, spreads, 1.0)


def standardize_scales(X: np.ndarray, weights: np.ndarray, robust_scales: np.ndarray) -> np.ndarray:
    """Return centres and factors that give each number a mean of 0 and a variance of 1."""
    scales = robust_scales.copy()
    for source in np.flatnonzero(scales[1]):
        centre, factor = scales[:, source]
        if (known := ~np.isnan(X[:, source])).any():
            scaled = (X[known, source] - centre) * factor
            mean = np.average(scaled, weights=weights[known])
            deviation = np.sqrt(np.average(np.square(scaled - mean), weights=weights[known]))
            scales[:, source] = centre + mean / factor, factor / (deviation or 1.0)
    return scales


def fit_encoder(
    X: np.ndarray, groups: GroupedSample, scales: np.ndarray, schema: Schema, has_missing: np.ndarray
) -> TrainingEncoder:
    columns: list[tuple] = []
    tables, start = [np.zeros((N_FOLDS + 1, 1))], 1
    for source in range(schema.n_features):
        if source in schema.categories:
            level_count = len(schema.categories[source])
            codes = np.fmin(X[:, source], level_count).astype(np.intp).take(groups.rows)  # NaN is the last level
            for table in _build_category_tables(codes, groups, level_count):
                columns.append((source, CATEGORY, 0, 1, 0, 0, start, level_count))
                tables.append(np.broadcast_to(table, (N_FOLDS + 1, level_count + 1)))
                start += level_count + 1
            continue
        columns.append((source, NUMBER, *scales[:, source], 0, 0, 0, 0))
        if has_missing[source]:
            columns.append((source, MISSING, 0, 1, 0, 0, 0, 0))
    table = np.hstack(tables)
    return TrainingEncoder(Encoder(np.array(columns, COLUMN), table[-1].copy()), table[:-1].copy())


def _build_category_tables(codes: np.ndarray, groups: GroupedSample, level_count: int) -> list[np.ndarray]:
    """A few levels get an indicator each. Many get their effects on the target and their frequencies instead."""
    counts = np.bincount(codes, minlength=level_count + 1)
    by_frequency, levels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], np.arange(level_count + 1)
    if len(by_frequency) <= 2:
        return [np.where(counts > 0, levels != by_frequency[0], 0.5)]
    if len(by_frequency) <= _MAX_ONE_HOT_LEVELS:
        return [levels == level for level in by_frequency]
    frequent = by_frequency[:_MAX_INDICATORS]
    tables = [levels == level for level in frequent[counts[frequent] >= _MIN_INDICATOR_FRACTION * len(codes)]]
    if len(tables) < len(by_frequency) - 1:
        tables.append(np.log1p(counts) / np.log1p(counts.max()))
    return tables + [_estimate_effects(codes, groups, response, counts) for response in groups.responses.T]


def _estimate_effects(codes: np.ndarray, groups: GroupedSample, response: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each level's mean response without each fold, then with all, shrunk as a random effect."""
    weights, cells = groups.weights, groups.folds.astype(np.intp) * len(counts) + codes
    centred = response - np.average(response, weights=weights)
    masses, sums = (
        np.bincount(cells, values, N_FOLDS * len(counts)).reshape(N_FOLDS, -1)
        for values in (weights, weights * centred)
    )
    total_masses, total_sums = masses.sum(axis=0), sums.sum(axis=0)
    # The analysis of variance estimates the variance within levels and that of their effects.
    level_count, between = np.count_nonzero(counts), (total_sums**2 / np.maximum(total_masses, 1e-300)).sum()
    within = (weights @ np.square(centred) - between + 1e-12) / max(len(codes) - level_count, 1)
    effect_variance = (between - level_count * within) / weights.sum()
    prior_rows = np.clip(within / max(effect_variance, 1e-300), 0.5, 1e4)
    is_left_out = np.vstack(
        [np.tile((counts < _IN_FOLD_LEVEL_ROWS) | groups.is_clustered, (N_FOLDS, 1)), np.zeros(len(counts))]
    )
    masses, sums = (np.vstack([table, table[:1]]) * is_left_out for table in (masses, sums))
    effects = (total_sums - sums) / (total_masses - masses + prior_rows)
    return effects / (np.sqrt(total_masses @ effects[-1] ** 2 / weights.sum()) or 1.0)


def add_warps(training_encoder: TrainingEncoder, warps: list[Warp]) -> TrainingEncoder:
    """Return an encoder that applies each warp to the corresponding column of this one."""
    columns = training_encoder.encoder.columns.copy()
    table = np.vstack([training_encoder.fold_tables, training_encoder.encoder.table])
    additions, start = [], table.shape[1]
    for column, warp in zip(columns, warps, strict=True):
        if column["kind"] == CATEGORY:
            entries = table[:, column["start"] : column["start"] + column["levels"] + 1]
            entries[:] = np.interp(entries, *warp)
        elif column["kind"] == NUMBER:
            column["kind"], column["start"], column["levels"] = WARPED_NUMBER, start, len(warp.knots)
            additions += list(warp)
            start += 2 * len(warp.knots)
    table = np.hstack([table, np.tile(np.concatenate([[], *additions]), (len(table), 1))])
    return TrainingEncoder(Encoder(columns, table[-1].copy()), table[:-1].copy())
