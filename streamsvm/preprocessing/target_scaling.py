"""Fitting the scales of several targets, and the one combination of them that the partition splits by."""

import numpy as np

from streamsvm.model.target_scales import TargetScales
from streamsvm.preprocessing.feature_encoding import compute_centre_and_factor


def fit_target_scales(y: np.ndarray, weights: np.ndarray, minima: np.ndarray, is_unscaled: bool) -> TargetScales:
    """Give each target a variance of 1, so that all count equally. A non-negative target has a floor of 0."""
    if is_unscaled:
        return TargetScales(np.zeros(len(minima)), np.ones(len(minima)), np.full(len(minima), -np.inf))
    centres, factors = np.array([compute_centre_and_factor(column, weights) for column in y.T]).T
    scaled = (y - centres) * factors
    variances = np.average(np.square(scaled - np.average(scaled, 0, weights)), 0, weights)
    factors = factors / np.sqrt(np.where(variances > 0, variances, 1))
    return TargetScales(centres.copy(), factors, np.where(minima >= 0, 0.0, -np.inf))


def compute_principal_axes(values: np.ndarray, count: int) -> np.ndarray:
    """Return the leading eigenvectors of the columns' covariance, with the shape (columns, at most `count`)."""
    centred = values - values.mean(axis=0)
    return np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count].copy()
