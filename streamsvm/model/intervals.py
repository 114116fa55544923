"""Prediction intervals: prediction + quantile × scale, for conformal quantiles of residual / scale.

The scale is the local noise. It grows where a point is farther from the training rows than most are from each other.
"""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict, pad_length
from streamsvm._utils.simd import VECTOR_LANES, broadcast_scalar, reduce_max, view_as_integers
from streamsvm.model.base_model import BaseModel, make_empty_base_model
from streamsvm.model.encoder import NUMBER, WARPED_NUMBER, Encoder
from streamsvm.model.kernels import COORDINATE_LIMIT, compute_squared_distances
from streamsvm.model.links import LogLink
from streamsvm.model.packing import Expansion

_SPACING_ROWS = 128
_SPACING_QUANTILE = 0.95
_MAX_SPREADS = 2.0  # distance raises a scale to at most this multiple of the target's spread


class IntervalModel(NamedTuple):
    """All values are in the units of the encoded target."""

    noise_model: BaseModel  # the logarithm of the local noise, from the encoded features and then the prediction
    residuals: np.ndarray  # held-out residuals over their local noise, ascending; empty if there are no intervals
    spread: float  # the mean absolute deviation of the target

    def find_quantiles(self, coverage: float) -> np.ndarray:
        """Return the residuals that a new one falls between with a probability of at least `coverage`."""
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage must be a number between 0 and 1; got {coverage!r}")
        if not (count := len(self.residuals)):
            raise ValueError(
                "This model has no held-out residuals, which intervals require. It was saved by streamsvm 0.1, had too "
                "few rows, or was fitted with scaling=None and a fixed kernel, C and gamma. Fit it again."
            )
        if not (rank := math.floor((count + 1) * (1 - coverage) / 2 + 1e-9)):
            raise ValueError(
                f"coverage={coverage} requires {math.ceil(2 / (1 - coverage) - 1 - 1e-9):,} held-out residuals, and "
                f"this model has {count:,}, which allow a coverage of up to {(count - 1) / (count + 1):.4f}"
            )
        return self.residuals[[rank - 1, count - rank]]

    def widen_scales(self, scales: np.ndarray, variance_factors: np.ndarray, remoteness: np.ndarray) -> np.ndarray:
        widened = np.sqrt(np.square(scales) * variance_factors + np.square(self.spread * remoteness))
        return np.maximum(scales, np.minimum(widened, _MAX_SPREADS * self.spread))


NO_INTERVALS = IntervalModel(make_empty_base_model(1), np.empty(0), 0.0)


def append_predictions(points: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the inputs of the noise model."""
    return np.column_stack([points, predictions.astype(np.float32)])


def compute_local_noise(noise_model: BaseModel, inputs: np.ndarray) -> np.ndarray:
    return LogLink().compute_means(noise_model.compute_scores(inputs)[:, 0])


def build_interval_encoder(encoder: Encoder) -> Encoder:
    """Append an unwarped copy of each warped column, as a warp is constant beyond the training range."""
    copies = encoder.columns[encoder.columns["kind"] == WARPED_NUMBER]
    copies["kind"] = NUMBER
    return encoder._replace(columns=np.concatenate([encoder.columns, copies]))


def extrapolate_warps(encoder: Encoder, points: np.ndarray) -> np.ndarray:
    """Continue each warp at its mean slope. `points` come from `build_interval_encoder(encoder)`, or `encoder`."""
    extrapolated, unwarped = np.hsplit(points.astype(np.float64), [len(encoder.columns)])
    for index, values in zip(np.flatnonzero(encoder.columns["kind"] == WARPED_NUMBER), unwarped.T, strict=False):
        (low, high), (bottom, top) = encoder.get_warp(int(index))[:, [0, -1]]
        if high > low:
            extrapolated[:, index] += (values - values.clip(low, high)) * (top - bottom) / (high - low)
    return extrapolated


class Spacing(NamedTuple):
    neighbor_distance: float  # most training rows have another one within this distance
    radius: float  # the root mean squared distance of the rows from their mean


def build_probe_expansion(probes: np.ndarray) -> Expansion:
    """Return standardised training rows as support points, for the regions that are constant and store none."""
    centre, spreads, empty = probes.mean(axis=0), probes.std(axis=0), np.empty(0)
    scales = 1 / np.where(spreads > 0, spreads, 1)
    return Expansion(-1, np.arange(len(centre)), centre, scales, ((probes - centre) * scales).T, empty, empty, empty, 0)


def measure_spacing(expansion: Expansion) -> Spacing:
    support = np.ascontiguousarray(expansion.points, np.float32)
    queries = support.T[:: -(-support.shape[1] // _SPACING_ROWS)]
    distances = _compute_nearest_distances(support, queries, exclude_equal=True)
    radius = float(np.sqrt(support.var(axis=1, dtype=np.float64).sum()))
    return Spacing(float(np.quantile(distances, _SPACING_QUANTILE)), radius)


def compute_distance_effects(expansion: Expansion, spacing: Spacing, points: np.ndarray) -> np.ndarray:
    """Return columns of the factor on the noise variance, and of a remoteness from 0 to 1."""
    centred, scales = points[:, expansion.columns] - expansion.centre, expansion.scales
    coordinates = _multiply_rows(centred, scales) if scales.ndim == 2 else centred * scales
    support = np.ascontiguousarray(expansion.points, np.float32)
    distances = _compute_nearest_distances(support, coordinates.clip(-COORDINATE_LIMIT, COORDINATE_LIMIT), False)
    # In a gap the nearest rows lie on one side, so the error grows in proportion to the distance.
    factors = np.square(np.maximum(distances / spacing.neighbor_distance, 1))
    remoteness = np.clip((distances - spacing.neighbor_distance) / (spacing.radius or 1.0), 0, 1)
    return np.column_stack([factors, np.square(remoteness)])


def _multiply_rows(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """One product for each row, as the rounding of a matrix product depends on the batch."""
    return np.matvec(matrix.astype(np.float64), np.ascontiguousarray(rows))


def _compute_nearest_distances(support: np.ndarray, queries: np.ndarray, exclude_equal: bool) -> np.ndarray:
    padded = support.take(np.arange(pad_length(support.shape[1])), axis=1, mode="clip")
    squares = np.empty(len(queries), np.float32)
    _find_nearest_squares(padded, np.ascontiguousarray(queries, np.float32), int(exclude_equal), squares.view(np.int32))
    return np.sqrt(squares, dtype=np.float64)


@compile_strict
def _find_nearest_squares(support: np.ndarray, queries: np.ndarray, offset: int, bits: np.ndarray) -> None:
    """Compare the bits of the squares as integers. Subtracting an `offset` of 1 wraps 0 around to the largest."""
    for i in range(len(queries)):
        nearest = view_as_integers(broadcast_scalar(np.float32(1e30))) - offset
        for start in range(0, support.shape[1], VECTOR_LANES):
            squares = compute_squared_distances(support, support.shape[1], start, queries[i])
            nearest = min(nearest, view_as_integers(squares) - offset & 0x7FFFFFFF)
        bits[i] = offset - reduce_max(0 - nearest)
