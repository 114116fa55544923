"""Fitting the conversion of a source's chunks to training rows, and the metric that all regions share."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from streamsvm._utils.logs import logger
from streamsvm._utils.rows import FOLD, compute_class_medians, get_features
from streamsvm._utils.sorting import find_distinct_hashes
from streamsvm._utils.threads import open_thread_map
from streamsvm.config import FitConfig
from streamsvm.model.kernels import KERNELS
from streamsvm.model.schema import Schema
from streamsvm.partitioning.growing import SplitConfig
from streamsvm.preprocessing.data_profile import DataProfile
from streamsvm.preprocessing.feature_encoding import (
    GroupedSample,
    add_warps,
    compute_centre_and_factor,
    compute_robust_scales,
    compute_spreads,
    fit_encoder,
    standardize_scales,
)
from streamsvm.preprocessing.folds import NO_GROUP_FOLDS, RowGrouper, assign_folds, fit_group_folds, fit_row_grouper
from streamsvm.preprocessing.loss_selection import has_gross_outliers, has_noise_without_mean
from streamsvm.preprocessing.metric_learning import train_metric
from streamsvm.preprocessing.row_encoder import RowEncoder, get_target_values
from streamsvm.preprocessing.target_scaling import compute_principal_axes, fit_target_scales
from streamsvm.svm.losses import ROBUST_LOSS_NAME, find_loss

_MAX_METRIC_ROWS = 1 << 15
_MAX_METRIC_VALUES = 1 << 22
_MAX_VALIDATED_ROWS = 3000  # with more, the metric overfits too little to repay a comparison
_MAX_RESPONSE_COLUMNS = 32  # more classes get random codes of this length in place of indicators
_MAX_CATEGORY_RESPONSES = 3


class Encoding(NamedTuple):
    row_encoder: RowEncoder
    metric: np.ndarray | None  # a matrix or a diagonal; None takes the encoded features as they are
    loss_name: str


def fit_encoding(
    schema: Schema, profile: DataProfile, config: FitConfig, classes: np.ndarray | None, thread_count: int = 1
) -> Encoding:
    (X, _, weights, group_hashes), y = profile.sample, get_target_values(profile.sample)
    assert weights is not None
    group_folds = NO_GROUP_FOLDS if group_hashes is None else fit_group_folds(group_hashes)
    sample_folds = None if group_hashes is None else group_folds.assign_folds(group_hashes)
    weight_unit = float(np.ldexp(0.5, np.frexp(profile.largest_weight)[1]))  # dividing by it rounds nothing
    weights, class_weights, target_scale = weights / weight_unit, np.empty(0), (0.0, 1.0)
    config.loss.check_target_range(*profile.target_range)
    if classes is not None:
        class_weights = _compute_class_weights(config, classes, profile.label_weights)
    elif not config.is_target_unscaled and config.loss.link.is_multiplicative:
        mean = np.average(y, weights=weights) or profile.target_range[1] / profile.weighted_row_count
        target_scale = 0.0, float(np.ldexp(1.0, np.clip(-np.frexp(mean)[1], -1000, 1000)))
    elif not config.is_target_unscaled and config.target_count == 1:
        target_scale = compute_centre_and_factor(y.astype(np.float64), weights)
    scales = compute_robust_scales(X, weights, schema, profile.has_missing)
    grouper = fit_row_grouper(X, scales[0], scales[1], config.seed)
    if grouper.cell_factors.any() and group_hashes is None:
        logger.info("The rows have near-duplicates, which share a validation fold")
    groups, responses, priorities = _group_sample(profile, weights, grouper, sample_folds)
    is_stationary = all(KERNELS[kernel].stationary for kernel in config.kernels)
    if config.scaling == "standard":
        scales = standardize_scales(X, weights, scales)
    elif config.scaling is None:  # centring changes no distance, and keeps float32 precise
        scales = np.array([scales[0] * is_stationary, np.ones(schema.n_features)])
    features = fit_encoder(X, groups, scales, schema, profile.has_missing)
    is_non_negative = classes is None and config.scaling is not None and profile.target_range[0] >= 0
    minimum = 0.0 if is_non_negative else -np.inf
    row_encoder = RowEncoder(
        features,
        grouper,
        profile.labels,
        class_weights,
        *target_scale,
        weight_unit,
        target_minimum=minimum,
        group_folds=group_folds,
    )
    if config.target_count > 1:
        target_scales = fit_target_scales(y, weights, profile.target_minima, config.is_target_unscaled)
        split_axis = compute_principal_axes(target_scales.encode_values(y[:_MAX_METRIC_ROWS]), 1)[:, 0]
        row_encoder = replace(row_encoder, target_scales=target_scales, split_axis=split_axis)
    if config.scaling != "learned" and not config.selects_loss:
        return Encoding(row_encoder, None, config.loss.name)

    # Rare classes and rows of full weight come first. The first fold stays unseen, for the calibration.
    rng, row_limit = np.random.default_rng(config.seed), min(_MAX_METRIC_ROWS, _MAX_METRIC_VALUES // row_encoder.width)
    row_limit = min(row_limit, 2 * config.effort.metric_steps * config.effort.metric_batch_rows)  # what all steps draw
    chosen = np.argsort(rng.exponential(size=len(priorities)) / priorities)[: row_limit * 5 // 4]
    rows = row_encoder(profile.sample.select_rows(groups.rows[chosen])._replace(weights=None))
    inverse_spreads = 1 / compute_spreads(get_features(rows[:4096], config.target_count))
    loss = find_loss(_select_loss(rows, inverse_spreads, profile, config), classes is not None)
    if config.scaling != "learned" or not is_stationary:
        return Encoding(row_encoder, inverse_spreads if config.scaling == "learned" else None, loss.name)
    is_training = (rows[:, FOLD] != 0) | (rows[:, FOLD] == 0).all() | (profile.validation_sample is not None)
    is_held_out = ~is_training & (len(rows) <= _MAX_VALIDATED_ROWS)
    order = np.concatenate([np.flatnonzero(is_training), np.flatnonzero(is_held_out)])
    with open_thread_map(min(thread_count, 2)) as thread_map:
        warps, metric = train_metric(
            get_features(rows, config.target_count)[order],
            responses[chosen[order]].toarray() @ _make_response_codes(responses.shape[1], classes is not None, rng),
            config.effort,
            config.seed,
            is_diagonal=not all(KERNELS[kernel].rotation_invariant for kernel in config.kernels),
            is_robust=loss.is_robust,
            thread_map=thread_map,
            groups=None if group_hashes is None else group_hashes[groups.rows[chosen[is_training]]],
            held_out_count=int(is_held_out.sum()),
        )
    return Encoding(replace(row_encoder, features=add_warps(features, warps)), metric, loss.name)


def _group_sample(
    profile: DataProfile, weights: np.ndarray, grouper: RowGrouper, sample_folds: np.ndarray | None
) -> tuple[GroupedSample, csr_array, np.ndarray]:
    """Merge each group of duplicates. Also return its mean response, and its priority for training the metric."""
    X, y = profile.sample.features, get_target_values(profile.sample)
    hashes = grouper.hash_groups(X)
    folds = assign_folds(hashes) if sample_folds is None else sample_folds
    keys = hashes if sample_folds is None else hashes ^ folds  # duplicates in different folds stay apart
    rows, group_of_row = find_distinct_hashes(keys)
    group_weights = np.bincount(group_of_row, weights)
    fractions = weights / group_weights[group_of_row]
    if class_count := len(profile.labels):
        codes = np.searchsorted(profile.labels, y)
        responses = csr_array((fractions, (group_of_row, codes)), (len(rows), class_count))
        codes = codes[rows]
        commonest = np.argsort(-np.bincount(codes, minlength=class_count), kind="stable")
        category_responses = responses[:, commonest[: min(_MAX_CATEGORY_RESPONSES, class_count - 1)]].toarray()
    else:
        codes, columns = np.zeros(len(rows), np.intp), y.astype(np.float64).reshape(len(y), -1).T
        category_responses = np.column_stack(
            [np.bincount(group_of_row, fractions * winsorize_values(values, values[rows])) for values in columns]
        )
        if len(columns) > 1:  # all targets count equally
            category_responses /= np.maximum(category_responses.std(axis=0), 1e-30)
        responses = csr_array(category_responses)
        if len(columns) > _MAX_CATEGORY_RESPONSES:
            category_responses = category_responses @ compute_principal_axes(
                category_responses, _MAX_CATEGORY_RESPONSES
            )
    # Weights count up to their class's median, so that neither heavy rows nor class weights take over.
    capped = np.minimum(group_weights / compute_class_medians(group_weights, codes)[codes], 1)
    groups = GroupedSample(rows, capped, folds[rows], category_responses, sample_folds is not None)
    return groups, responses, np.maximum(capped, 1e-30) / np.sqrt(np.bincount(codes)[codes])


def winsorize_values(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Centre the values, scale them to at most 1, and clip those far beyond the range of most."""
    deviations = np.abs(reference - (centre := np.median(reference)))
    if not deviations.any():
        return 0 * values
    bulk, tail = np.quantile(deviations[deviations > 0], [0.9, 0.995])
    limit = min(tail, 10 * bulk) * 1.5
    return np.clip(values - centre, -limit, limit) / limit


def _make_response_codes(column_count: int, is_classification: bool, rng: np.random.Generator) -> np.ndarray:
    if column_count > _MAX_RESPONSE_COLUMNS:
        return rng.standard_normal((column_count, _MAX_RESPONSE_COLUMNS))
    return np.eye(column_count)[:, int(is_classification and column_count == 2) :]


def _select_loss(rows: np.ndarray, inverse_spreads: np.ndarray, profile: DataProfile, config: FitConfig) -> str:
    if not config.selects_loss:
        return config.loss.name
    y = np.asarray(get_target_values(profile.sample), np.float64)
    is_heavy_tailed = has_gross_outliers(y, profile.target_range, profile.weighted_row_count) or has_noise_without_mean(
        rows, SplitConfig(False, False, inverse_spreads), config.seed
    )
    name = ROBUST_LOSS_NAME if is_heavy_tailed else config.loss.name
    logger.info("Selected loss=%r", name)
    return name


def _compute_class_weights(config: FitConfig, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    if config.class_weight == "balanced":
        return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))
    given, labels = config.class_weight or {}, classes.tolist()
    if (unknown := [label for label in given if label not in labels]) and any(label not in given for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes are {labels[:20]}")
    return np.array([given.get(label, 1.0) for label in labels], np.float64)
