"""The additive trend of format-1 models: one piecewise linear function for each feature, as the regions' offset."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict


class Trend(NamedTuple):
    lines: np.ndarray  # (lines, 3): the feature, and the start and stop of its knots
    knots: np.ndarray
    heights: np.ndarray

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        out = np.zeros(len(rows))
        if len(self.lines):
            _add_lines(self.lines, self.knots, self.heights, rows, out)
        return out

    def validate_indices(self, n_features: int) -> None:
        feature, start, stop = self.lines.T
        if ((feature < 0) | (feature >= n_features)).any():
            raise ValueError(f"trend_lines has a feature index out of range for n_features={n_features}")
        if not ((start >= 0) & (stop >= 2) & (stop <= len(self.knots)) & (start < stop - 1)).all():
            raise ValueError(f"trend_lines has an invalid range of the {len(self.knots)} trend_knots")
        if len(self.heights) != len(self.knots):
            raise ValueError(f"trend_heights has {len(self.heights)} entries; expected {len(self.knots)}")


NO_TREND = Trend(np.empty((0, 3), np.int64), np.empty(0), np.empty(0))


@compile_strict
def locate_segment(knots: np.ndarray, start: int, stop: int, x: float) -> tuple[int, float]:
    """Return the index of the knot before x, and x's fraction of the distance to the next."""
    size = stop - start - 1
    while size > 1:
        half = size // 2
        start += half * (knots[np.uint64(start + half)] <= x)
        size -= half
    return start, min(max((x - knots[start]) / (knots[start + 1] - knots[start]), 0.0), 1.0)


@compile_strict
def _add_lines(lines: np.ndarray, knots: np.ndarray, heights: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        for line in range(len(lines)):
            knot, fraction = locate_segment(knots, lines[line, 1], lines[line, 2], rows[i, lines[line, 0]])
            out[i] += heights[knot] + fraction * (heights[knot + 1] - heights[knot])
