"""Fitting the scales of targets, weights and numeric features, so that float32 holds them without loss."""

import numpy as np

from streamsvm.config import FitConfig
from streamsvm.io import Chunk
from streamsvm.model.target_scales import TargetScales, make_identity_scales
from streamsvm.preprocessing.encoding import TargetEncoding
from streamsvm.preprocessing.training_data import TrainingData
from streamsvm.validation.scheme import create_validation_scheme


def round_to_power_of_two(value: float) -> float:
    """Dividing by the result rounds nothing."""
    return float(np.ldexp(1.0, np.clip(np.frexp(value)[1], -1000, 1000)))


def compute_centre_and_factor(values: np.ndarray) -> tuple[float, float]:
    """Return a centre, and a factor that brings typical deviations near 1.

    Each distinct value counts once, so that a sentinel in most rows is not the centre.
    """
    distinct = np.unique(values[values == values]).astype(np.float64)
    if len(distinct) < 2:
        return float(distinct.sum()), 1.0
    centre = distinct[(len(distinct) - 1) // 2]
    deviations = np.sort(np.abs(0.5 * distinct - 0.5 * centre))[1:]
    return float(centre), 1 / round_to_power_of_two(deviations[len(deviations) // 2])


def fit_target_encoding(data: TrainingData, sample: Chunk, config: FitConfig) -> TargetEncoding:
    assert sample.weights is not None
    groups = np.empty(0, np.uint64) if sample.groups is None else sample.groups
    scheme, class_weights = create_validation_scheme(groups, data.has_holdout, config.seed), np.empty(0)
    weights, scales = np.abs(sample.weights), make_identity_scales(max(sample.targets.shape[1], 1))
    if data.classes is not None:
        class_weights = _compute_class_weights(config.class_weight, data.classes, data.class_totals)
        weights = weights * class_weights[sample.targets[:, 0]]
        if not weights.any():
            raise ValueError("class_weight gives nearly every row a weight of zero")
    elif config.loss.has_target:
        scales = _fit_target_scales(sample.targets.astype(np.float64), weights, data, config)
    return TargetEncoding(scheme, scales, class_weights, round_to_power_of_two(np.median(weights[weights > 0])) / 2)


def _fit_target_scales(y: np.ndarray, weights: np.ndarray, data: TrainingData, config: FitConfig) -> TargetScales:
    """The targets of a multi-output model get a variance of 1, so that all count equally."""
    (minima, maxima), weights = data.target_ranges, weights / weights.max()
    floors = np.where((minima >= 0) & (config.encoder.scaling is not None), 0.0, -np.inf)
    if config.svm.is_unscaled:
        return make_identity_scales(len(floors))._replace(minima=floors)
    if config.loss.link.is_multiplicative:
        mean = np.average(y[:, 0], weights=weights) or maxima[0] / data.row_count
        return TargetScales(np.zeros(1), np.array([1 / round_to_power_of_two(mean)]), floors)
    centres, factors = np.array([compute_centre_and_factor(column) for column in y.T]).T
    if len(factors) > 1:
        scaled = (y - centres) * factors
        variances = np.average(np.square(scaled - np.average(scaled, 0, weights)), 0, weights)
        factors = factors / np.sqrt(np.where(variances > 0, variances, 1))
    return TargetScales(centres.copy(), factors.copy(), floors)


def _compute_class_weights(class_weight: str | dict | None, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    if isinstance(class_weight, str):
        return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))
    given, labels = class_weight or {}, classes.tolist()
    if (unknown := [label for label in given if label not in labels]) and any(label not in given for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes are {labels[:20]}")
    return np.array([given.get(label, 1.0) for label in labels], np.float64)
