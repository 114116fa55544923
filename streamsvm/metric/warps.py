"""Monotone piecewise linear warps of the encoded columns.

Training holds each value as a position: the index of the knot before it, plus the fraction beyond that knot.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_vectorized
from streamsvm.config import MetricConfig
from streamsvm.model.encoder import CATEGORY, NUMBER, WARPED_NUMBER, Encoder
from streamsvm.validation.scheme import FOLD_COUNT

_TAIL_LEVELS = np.array([0, 0.002, 0.01])
_EXTENSION_RANGES = 1e6  # a warp continues at its mean slope, so that a value out of range is far from all rows


class Warps(NamedTuple):
    """Arrays have a row for each column. One that takes no warp has one segment, and its values are its positions."""

    knots: np.ndarray  # padded with NaN
    increments: np.ndarray  # of the warp along each segment; padded with 0

    def get_knots(self, column: int) -> np.ndarray:
        return self.knots[column][~np.isnan(self.knots[column])]


def initialize_warps(encoder: Encoder, points: np.ndarray, config: MetricConfig) -> Warps:
    """Each warp starts with a spread of 1: straight, or for a skewed column halfway to the rank transform."""
    warps = Warps(
        np.full((points.shape[1], config.knot_count), np.nan), np.zeros((points.shape[1], config.knot_count - 1))
    )
    inner_levels = np.linspace(0, 1, config.knot_count - 2 * len(_TAIL_LEVELS) + 2)[1:-1]
    levels = np.concatenate([_TAIL_LEVELS, inner_levels, 1 - _TAIL_LEVELS[::-1]])
    for column, ordered in enumerate(np.sort(points.T)):
        knots, sample = np.array([0.0, 1.0]), ordered[:: -(-len(ordered) // 2048)].astype(np.float64)
        steps, values = np.ones(1), sample
        if encoder.columns["kind"][column] in (NUMBER, CATEGORY) and ordered[0] < ordered[-1]:
            knots = _place_knots(ordered, levels)
            rank_steps = np.diff(ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / (
                2 * len(ordered)
            )
            knots = knots.astype(np.float64)
            log_ratios = np.log((slopes := np.diff(knots) / rank_steps) / np.median(slopes))
            steps = rank_steps * np.exp(0.5 * log_ratios.clip(-3, 3))
            values = np.interp(sample, knots, np.append(0, np.cumsum(steps)))
            if np.cov(values, sample)[0, 1] >= config.min_linear_correlation * values.std(ddof=1) * sample.std(ddof=1):
                steps, values = np.diff(knots), sample
        # A rare value must not be far from the others merely because it is rare.
        warps.knots[column, : len(knots)] = knots
        warps.increments[column, : len(steps)] = steps / max(values.std(), steps.sum() / 8, steps.max() / 2)
    return warps


def _place_knots(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Knots that frequent values leave unused are spread over the distinct values."""
    knots = np.unique(ordered[(levels * (len(ordered) - 1)).astype(np.intp)])
    distinct = ordered[np.append(True, ordered[1:] > ordered[:-1])]
    return np.union1d(
        knots, distinct[np.linspace(0, len(distinct) - 1, (len(levels) - len(knots)) // 2).astype(np.intp)]
    )


def accumulate_increments(increments: np.ndarray) -> np.ndarray:
    """Return the warps' values at their knots, and one more entry, which the last knot's position reads."""
    values = np.zeros((len(increments), increments.shape[1] + 2), increments.dtype)
    np.cumsum(increments, axis=1, out=values[:, 1:-1])
    return values


def compose_encoder(
    encoder: Encoder, warps: Warps, columns: np.ndarray, is_extended: bool
) -> tuple[Encoder, np.ndarray]:
    """Return an encoder of the warped `columns`, and a factor for each that it leaves to the caller.

    A straight warp is only its factor, so that it has no kink even from rounding.
    """
    selected, factors = encoder.columns[columns], np.ones(len(columns))
    tables, start, all_values = [np.zeros(1)], 1, accumulate_increments(warps.increments)
    for index, (source_index, column) in enumerate(zip(columns.tolist(), selected, strict=True)):
        knots = warps.get_knots(source_index)
        values = all_values[source_index, : len(knots)]
        slope = (values[-1] - values[0]) / (knots[-1] - knots[0])
        is_straight = np.allclose(np.diff(values), slope * np.diff(knots), rtol=1e-4, atol=0)
        is_warped = column["kind"] in (NUMBER, CATEGORY) and not (is_extended and is_straight)
        if is_extended:
            extension = _EXTENSION_RANGES * (knots[-1] - knots[0])
            knots = np.concatenate([knots[:1] - extension, knots, knots[-1:] + extension])
            values = np.concatenate([values[:1] - slope * extension, values, values[-1:] + slope * extension])
            values -= np.interp(0, knots, values)
        factors[index], table = 1.0 if is_warped else slope, np.empty(0)
        if column["kind"] == CATEGORY:
            table = encoder.table[column["start"] :][: column["levels"] + 1 + FOLD_COUNT * column["warped"]]
            table = np.interp(table, knots, values) if is_warped else table
        elif is_warped:
            column["kind"], column["levels"], table = WARPED_NUMBER, len(knots), np.append(knots, values)
        if len(table):
            column["start"], start = start, start + len(table)
            tables.append(table)
    return Encoder(selected, np.concatenate(tables)), factors


def build_position_encoder(encoder: Encoder, warps: Warps, columns: np.ndarray) -> Encoder:
    return compose_encoder(encoder, warps._replace(increments=np.ones_like(warps.increments)), columns, False)[0]


@compile_vectorized
def interpolate_positions(values: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    """`values` is a result of `accumulate_increments`."""
    for row in range(len(positions)):
        for column in range(len(values)):
            knot = np.uint32(max(positions[row, column], np.float32(0.0)))
            low, high = values[column, knot], values[column, knot + np.uint32(1)]
            out[row, column] = low + (positions[row, column] - np.float32(knot)) * (high - low)


@compile_vectorized
def add_knot_gradients(positions: np.ndarray, gradients: np.ndarray, out: np.ndarray) -> None:
    """The adjoint of `interpolate_positions`."""
    for row in range(len(positions)):
        for column in range(len(out)):
            knot = np.uint32(max(positions[row, column], np.float32(0.0)))
            upper = (positions[row, column] - np.float32(knot)) * gradients[row, column]
            out[column, knot] += gradients[row, column] - upper
            out[column, knot + np.uint32(1)] += upper
