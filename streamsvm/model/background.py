"""What a model keeps of the features' distribution, to explain its predictions."""

from typing import NamedTuple

import numpy as np

from streamsvm.model.schema import Schema

SUMMARY_SIZE = 16
MAX_BACKGROUND_ROWS = 256


class Background(NamedTuple):
    """Features are as a source gives them: NaN is missing, and a category is its code."""

    values: np.ndarray  # (features, SUMMARY_SIZE): they represent ascending ranges, and the last may be NaN
    probabilities: np.ndarray  # of each range; unused entries have 0
    stored_rows: np.ndarray  # a few training rows, or none in a model without support vectors

    def get_rows(self) -> np.ndarray:
        """Return the stored rows, or else rows whose features are drawn independently from the summaries."""
        if len(self.stored_rows):
            return self.stored_rows
        rng, row_count = np.random.default_rng(0), count_background_rows(len(self.values))
        levels = (np.arange(row_count) + 0.5) / row_count
        indices = [rng.permutation(ends[:-1].searchsorted(levels)) for ends in self.probabilities.cumsum(axis=1)]
        return np.take_along_axis(self.values, np.array(indices), axis=1).T.copy()

    def compute_supports(self, X: np.ndarray, schema: Schema) -> np.ndarray:
        """Return 1 where each number equals a summary value, falling to 0 as one leaves them by their range."""
        distances = np.zeros(len(X))
        for feature in set(range(schema.n_features)) - set(schema.categories):
            values = np.unique(self.values[feature][~np.isnan(self.values[feature])])
            if len(values) > 1:
                nearest = values[(0.5 * values[1:] + 0.5 * values[:-1]).searchsorted(X[:, feature])]
                np.fmax(distances, np.abs(X[:, feature] - nearest) / np.ptp(values), out=distances)
        return np.exp(-distances)


def count_background_rows(feature_count: int) -> int:
    return min(MAX_BACKGROUND_ROWS, max(SUMMARY_SIZE, MAX_BACKGROUND_ROWS**2 // feature_count))


def summarize_features(X: np.ndarray, schema: Schema) -> Background:
    """`X` is in random order. A frequent value counts as one range, so that it hides no rare ones."""
    values, probabilities = np.zeros((2, X.shape[1], SUMMARY_SIZE))
    for feature, column in enumerate(X.T):
        distinct, counts = np.unique(column.astype(np.float64), return_counts=True)
        ranges = np.arange(len(distinct))
        if len(distinct) > SUMMARY_SIZE:
            masses = np.minimum(counts, len(column) / SUMMARY_SIZE)
            ranges = ((masses.cumsum() - masses) / masses.sum() * (SUMMARY_SIZE - 1)).astype(np.intp)
            ranges[np.isnan(distinct)] = SUMMARY_SIZE - 1
        starts = np.flatnonzero(np.diff(ranges, prepend=-1))
        totals = np.add.reduceat(counts, starts)
        offsets = distinct - distinct[starts].repeat(np.diff(starts, append=len(distinct)))
        means = distinct[starts] + (feature not in schema.categories) * np.add.reduceat(
            offsets * (counts / len(column)), starts
        ) * (len(column) / totals)
        values[feature] = np.pad(means, (0, SUMMARY_SIZE - len(means)), "edge")
        probabilities[feature, : len(means)] = totals / len(column)
    return Background(values, probabilities, X[: count_background_rows(X.shape[1])].astype(np.float64))
