"""A model's scores, values and intervals, for rows of features as a source gives them."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.metrics import find_middle_level
from streamsvm.model.base_model import BaseModel
from streamsvm.model.fitted_model import Model
from streamsvm.model.intervals import compute_residual_units, stack_noise_inputs
from streamsvm.model.regions import RegionBlender, RegionScores


class ScoreTerms(NamedTuple):
    """The terms of `Combination`, with a row for each output. Those that nothing uses are not computed."""

    base: np.ndarray
    local: np.ndarray
    supports: np.ndarray
    near: np.ndarray
    far: np.ndarray
    scores: np.ndarray


class Predictor:
    """Thread-safe inference on rows without infinities. A row's result does not depend on the rest of its batch."""

    def __init__(self, model: Model) -> None:
        self.model, self.blender = model, RegionBlender(model.regions, model.n_outputs)
        # An optimiser differentiates a regressor with steps that float32 does not resolve.
        self._dtype = np.float64 if model.classes is None else np.float32

    def encode_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the points that the regions divide."""
        return self.model.encoder.encode_rows(X, self._dtype)

    def compute_base_scores(self, X: np.ndarray, base_model: BaseModel) -> np.ndarray:
        return base_model.compute_scores(self.model.base_encoder.encode_rows(X, self._dtype))

    def compute_region_scores(self, X: np.ndarray) -> RegionScores:
        """Return the blend of the regions, without the base model's offset and the calibration."""
        model, points = self.model, self.encode_rows(X)
        trends = (
            model.loss.link.convert_offsets(model.trend.evaluate(points)[None])[0] if len(model.trend.lines) else None
        )
        return self.blender.compute_scores(points, trends)

    def compute_terms(self, X: np.ndarray, region_scores: RegionScores | None = None) -> ScoreTerms:
        model, combination = self.model, self.model.combination
        base = local = np.zeros((model.n_outputs, len(X)))
        supports = np.ones(len(X))
        if (combination.base_weight or combination.offset_fraction) and not model.base_model.is_empty:
            base = self.compute_base_scores(X, model.base_model)
        if combination.uses_regions:
            local, supports = region_scores or self.compute_region_scores(X)
            if combination.offset_fraction:
                local = local + combination.offset_fraction * model.loss.link.convert_offsets(base)
        scores = near = far = combination.compute_near_scores(local, base)
        gate = combination.compute_gate(supports)
        if len(rows := np.flatnonzero(gate < 1)):
            is_computed = model.far_model.is_empty and (combination.base_weight or combination.offset_fraction)
            far = near.copy()
            far[:, rows] = base[:, rows] if is_computed else self.compute_base_scores(X[rows], model.get_far_model())
            scores = np.where(gate < 1, (1 - gate) * far + gate * near, near)
        return ScoreTerms(base, local, supports, near, far, scores)

    def compute_scores(self, X: np.ndarray) -> np.ndarray:
        """Return log odds or values, of shape (rows, outputs)."""
        scores = self.compute_terms(X).scores
        return np.ascontiguousarray(scores.T) if self.model.classes is not None else self.decode_scores(scores)

    def decode_scores(self, scores: np.ndarray) -> np.ndarray:
        model = self.model
        values = model.target_scales.decode_values(np.ascontiguousarray(model.loss.link.compute_means(scores).T))
        return values if model.target_names or len(scores) == 1 else sort_quantiles(values, model.levels)

    def _compute_scales(self, X: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the predictions, then for each target the centre, the local noise and that widened for distance."""
        model, terms = self.model, self.compute_terms(X)
        predictions = values = self.decode_scores(terms.scores)
        scores, supports = terms.scores, terms.supports
        if not model.target_names:
            middle = slice(index := find_middle_level(model.levels), index + 1)
            values, scores = values[:, middle], scores[middle]
        means = model.target_scales.encode_values(values).T
        if model.format2_points is not None:
            from streamsvm.model.format2_intervals import compute_format2_scales

            noise, scales = compute_format2_scales(model, self.blender, X, means)
        else:
            if not model.combination.uses_regions:
                supports = model.background.compute_supports(X, model.schema)
            noise = model.intervals.compute_noise(
                stack_noise_inputs(model.base_encoder.encode_rows(X), scores, supports)
            )
            scales = np.hypot(noise, model.intervals.compute_distance_scales(supports))
            noise, scales = np.array([noise, scales]) * compute_residual_units(model.loss, means)
        return predictions, values, noise.T / model.target_scales.factors, scales.T / model.target_scales.factors

    def compute_intervals(self, X: np.ndarray, coverage: float) -> np.ndarray:
        """Return lower and upper bounds, of shape (rows, targets, 2)."""
        quantiles = self.model.intervals.find_quantiles(coverage)
        values, noise, scales = (array[..., None] for array in self._compute_scales(X)[1:])
        # Distance widens both sides, even where the two quantiles have the same sign.
        bounds = values + noise * quantiles + (scales - noise) * np.abs(quantiles) * [-1, 1]
        return np.maximum(bounds, self.model.target_scales.minima[:, None])

    def compute_standard_deviations(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions, and an array of shape (rows, targets)."""
        factors, (predictions, _, _, scales) = self.model.intervals.find_standard_deviations(), self._compute_scales(X)
        return predictions, factors.T * scales


def sort_quantiles(values: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Sorting never raises the summed loss, and leaves each column at the index of its level."""
    return np.sort(values, axis=1)[:, np.argsort(np.argsort(levels))]
