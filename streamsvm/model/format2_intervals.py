"""The intervals of a model of format 2, whose held-out residuals were scaled without the support.

They widen where a point is farther from the support vectors than most of those are from each other.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model.encoder import NUMBER, WARPED_NUMBER, Encoder
from streamsvm.model.fitted_model import Model
from streamsvm.model.kernels import COORDINATE_LIMIT
from streamsvm.model.packing import Expansion
from streamsvm.model.regions import RegionBlender

_SPACING_ROWS = 128
_SPACING_QUANTILE = 0.95
_MAX_SPREADS = 2.0  # distance raises a scale to at most this multiple of the target's spread


class _Spacing(NamedTuple):
    expansion: Expansion
    neighbor_distance: float  # most training rows have another one within this distance
    radius: float  # the root mean squared distance of the rows from their mean


def compute_format2_scales(
    model: Model, blender: RegionBlender, X: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the local noise and the widened scale, with a row for the one target."""
    points, spread = model.encoder.encode_rows(X), model.intervals.spreads[0]
    noise = model.intervals.compute_noise(np.column_stack([points, means[0].astype(np.float32)]))
    coverage, extrapolated = blender.compute_coverage(points), _extrapolate_warps(model.encoder, X, points)
    order, effects = np.argsort(coverage.regions, kind="stable"), np.zeros((len(points), 2))
    get_background_spacing = cache(lambda: _measure_spacing(_build_background_expansion(model.format2_points)))
    for entries in np.split(order, np.flatnonzero(np.diff(coverage.regions[order])) + 1):
        raise_if_cancelled()
        rows, expansion = coverage.points[entries], blender.read_expansion(int(coverage.regions[entries[0]]))
        spacing = get_background_spacing() if expansion.points.shape[1] < 2 else _measure_spacing(expansion)
        effects[rows] += coverage.weights[entries, None] * _compute_distance_effects(spacing, extrapolated[rows])
    widened = np.sqrt(np.square(noise) * effects[:, 0] + np.square(spread * effects[:, 1]))
    return noise, np.maximum(noise, np.minimum(widened, _MAX_SPREADS * spread))


def _extrapolate_warps(encoder: Encoder, X: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Continue each warp at its mean slope."""
    extrapolated, (indices,) = points.astype(np.float64), np.nonzero(encoder.columns["kind"] == WARPED_NUMBER)
    columns = encoder.columns[indices]
    columns["kind"] = NUMBER
    for index, values in zip(indices, encoder._replace(columns=columns).encode_rows(X).T, strict=True):
        (low, high), (bottom, top) = encoder.get_warp(int(index))[:, [0, -1]]
        if high > low:
            extrapolated[:, index] += (values - values.clip(low, high)) * (top - bottom) / (high - low)
    return extrapolated


def _build_background_expansion(points: Any) -> Expansion:
    """Return standardised training rows as support points, for the regions that are constant and store none."""
    centre, spreads, empty = points.mean(axis=0), points.std(axis=0), np.empty(0)
    scales = 1 / np.where(spreads > 0, spreads, 1)
    return Expansion(-1, np.arange(len(centre)), centre, scales, ((points - centre) * scales).T, empty, empty, empty, 0)


def _measure_spacing(expansion: Expansion) -> _Spacing:
    from scipy.spatial.distance import cdist  # deferred, to shorten the start-up of a server

    support = expansion.points.T
    distances = cdist(support[:: -(-len(support) // _SPACING_ROWS)], support)
    nearest = np.where(distances > 0, distances, 1e15).min(axis=1)
    return _Spacing(expansion, float(np.quantile(nearest, _SPACING_QUANTILE)), float(support.var(axis=0).sum() ** 0.5))


def _compute_distance_effects(spacing: _Spacing, points: np.ndarray) -> np.ndarray:
    """Return columns of the factor on the noise variance, and of a normalised distance from 0 to 1."""
    from scipy.spatial import KDTree  # deferred, as above

    expansion, neighbor_distance, radius = spacing
    centred, scales = np.ascontiguousarray(points[:, expansion.columns] - expansion.centre), expansion.scales
    coordinates = np.matvec(scales.astype(np.float64), centred) if scales.ndim == 2 else centred * scales
    distances, _ = KDTree(expansion.points.T).query(coordinates.clip(-COORDINATE_LIMIT, COORDINATE_LIMIT))
    excess = np.clip((distances - neighbor_distance) / (radius or 1.0), 0, 1)
    return np.square(np.column_stack([np.maximum(distances / neighbor_distance, 1), excess]))
