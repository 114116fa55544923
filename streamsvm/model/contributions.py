"""Feature contributions: Shapley values, estimated along a fixed set of paths from baseline points to a point.

A path replaces the baseline's features by the point's, one at a time, and attributes each change of the score to the
feature that was replaced. Each order is also walked in reverse, which splits every pairwise interaction equally.
Subtracting each feature's mean over the background rows removes the baselines from an additive function's result.
"""

from dataclasses import replace

import numpy as np

from streamsvm.model.encoder import CATEGORY, Encoder
from streamsvm.model.fitted_model import Model
from streamsvm.model.predictor import Predictor

_TARGET_EVALUATIONS_PER_ROW = 60
_MIN_BASELINE_COUNT, _MAX_BASELINE_COUNT = 2, 16
_MAX_CENTRING_EVALUATIONS = 1 << 17  # models with over 128 features are centred on fewer rows
_MIN_CENTRING_ROWS = 16
_BLOCK_VALUES = 1 << 20


class ContributionExplainer:
    """Thread-safe and deterministic. A row's result does not depend on the other rows of its batch."""

    def __init__(self, predictor: Predictor) -> None:
        if (points := predictor.model.format2_points) is not None:
            predictor = Predictor(_add_background_levels(predictor.model, points))
        self._predictor, model = predictor, predictor.model
        feature_count, rng, rows = model.schema.n_features, np.random.default_rng(0), model.background.get_rows()
        baseline_count = _TARGET_EVALUATIONS_PER_ROW // max(2 * (feature_count - 1), 1)
        baseline_count = min(max(baseline_count, _MIN_BASELINE_COUNT), _MAX_BASELINE_COUNT)
        ranks = np.array([rng.permutation(feature_count) for _ in range(baseline_count)])
        self._feature_ranks = np.vstack([ranks, feature_count - 1 - ranks])  # (paths, features)
        self._baselines = np.tile(_build_baselines(rows, model.base_encoder, baseline_count), (2, 1))
        self._baseline_scores = self._compute_scores(self._baselines)
        rows = rows[: max(_MIN_CENTRING_ROWS, _MAX_CENTRING_EVALUATIONS // self._feature_ranks.size)]
        self._means = self._compute_uncentred_contributions(rows).mean(axis=0)
        self._base_values = self._baseline_scores.mean(axis=0) + self._means.sum(axis=1)

    def compute_contributions(self, points: np.ndarray) -> np.ndarray:
        """Return an array of shape (points, outputs, features + 1), whose last column is the base value."""
        out = np.zeros((len(points), len(self._base_values), self._predictor.model.schema.n_features + 1))
        out[:, :, :-1] = self._compute_uncentred_contributions(points) - self._means
        out[:, :, -1] = self._base_values
        return out

    def _compute_scores(self, points: np.ndarray) -> np.ndarray:
        scores = self._predictor.compute_scores(points)
        if self._predictor.model.loss.link.name == "log":
            return np.log(np.maximum(scores, np.finfo(np.float64).tiny))
        return scores

    def _compute_uncentred_contributions(self, points: np.ndarray) -> np.ndarray:
        (path_count, feature_count), output_count = self._feature_ranks.shape, self._baseline_scores.shape[1]
        out = np.zeros((len(points), feature_count, output_count))
        block_rows = max(1, _BLOCK_VALUES // (self._feature_ranks.size * output_count))
        for start in range(0, len(points), block_rows):
            changes = np.diff(self._compute_path_scores(points[start : start + block_rows]), axis=2)
            for path, ranks in enumerate(self._feature_ranks):  # a fixed order of summation
                out[start : start + block_rows] += changes[:, path, ranks]
        return out.transpose(0, 2, 1) / path_count

    def _compute_path_scores(self, points: np.ndarray) -> np.ndarray:
        """Return the score after each step, with shape (points, paths, features + 1, outputs)."""
        path_count, feature_count = self._feature_ranks.shape
        scores = np.empty((len(points), path_count, feature_count + 1, self._baseline_scores.shape[1]))
        scores[:, :, 0], scores[:, :, -1] = self._baseline_scores, self._compute_scores(points)[:, None]
        indices = np.indices((len(points), path_count, feature_count - 1)).reshape(3, -1)
        block_size = max(1, _BLOCK_VALUES // points.shape[1])
        for start in range(0, indices.shape[1], block_size):
            rows, paths, steps = indices[:, start : start + block_size]
            is_replaced = self._feature_ranks[paths] <= steps[:, None]
            scores[rows, paths, steps + 1] = self._compute_scores(
                np.where(is_replaced, points[rows], self._baselines[paths])
            )
        return scores


def _add_background_levels(model: Model, points: np.ndarray) -> Model:
    """The background rows of a migrated model have out-of-fold effects, so each gets a level of its own."""
    columns, table, rows = model.encoder.columns.copy(), model.encoder.table, model.background.stored_rows.copy()
    for index in np.flatnonzero(columns["kind"] == CATEGORY):
        source, start, count = columns[["source", "start", "levels"]][index].tolist()
        rows[:, source] = count + np.arange(len(rows))
        columns["start"][index], columns["levels"][index] = len(table), count + len(rows)
        table = np.concatenate([table, table[start : start + count], points[:, index], table[[start + count]]])
    encoder = Encoder(columns, table)
    return replace(model, encoder=encoder, base_encoder=encoder, background=model.background._replace(stored_rows=rows))


def _build_baselines(rows: np.ndarray, encoder: Encoder, baseline_count: int) -> np.ndarray:
    """Give each feature its evenly spaced quantiles, ranked as in the first rows to preserve correlations.

    The order is that of the encoded columns, as a category's codes have none.
    """
    quantile_indices = ((np.arange(baseline_count) + 0.5) * len(rows) / baseline_count).astype(np.intp)
    points, first_rows = encoder.encode_rows(rows).T, np.arange(baseline_count) % len(rows)
    baselines = rows[first_rows]
    for feature in np.unique(encoder.columns["source"]).tolist():
        keys = points[encoder.columns["source"] == feature]
        baselines[np.lexsort(keys[:, first_rows]), feature] = rows[np.lexsort(keys)[quantile_indices], feature]
    return baselines


def list_contribution_names(model: Model) -> list[str]:
    """Return the feature names, and then a distinct name for the base value."""
    names, base_name = list(model.schema.names or (f"x{k}" for k in range(model.schema.n_features))), "base_value"
    while base_name in names:
        base_name += "_"
    return [*names, base_name]
