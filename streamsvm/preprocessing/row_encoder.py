"""Converting a source's chunks to training rows. Workers import this, so it imports no fitting code."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import FOLD, TARGET, VALIDATION_FOLD, WEIGHT, count_extra_columns, get_targets
from streamsvm.io import Chunk
from streamsvm.model.encoder import MAX_ENCODED_VALUE, Encoder
from streamsvm.model.target_scales import NO_TARGET_SCALES, TargetScales
from streamsvm.preprocessing.folds import NO_GROUP_FOLDS, GroupFolds, RowGrouper, assign_folds


def get_target_values(chunk: Chunk) -> np.ndarray:
    """Return a vector for one target, a matrix for several, and ones for outlier detection."""
    output_count = chunk.targets.shape[1]
    return chunk.targets if output_count > 1 else chunk.targets[:, 0] if output_count else np.ones(chunk.row_count)


class TrainingEncoder(NamedTuple):
    """The encoder for prediction, and for each fold a copy of its table that was fitted without that fold."""

    encoder: Encoder
    fold_tables: np.ndarray


@dataclass(frozen=True)
class RowEncoder:
    """Converts a source's chunks to training rows."""

    features: TrainingEncoder
    grouper: RowGrouper
    labels: np.ndarray
    class_weights: np.ndarray
    target_centre: float
    target_factor: float
    weight_unit: float
    target_minimum: float = field(default=-np.inf, kw_only=True)  # of a prediction
    group_folds: GroupFolds = field(default=NO_GROUP_FOLDS, kw_only=True)
    target_scales: TargetScales = field(default=NO_TARGET_SCALES, kw_only=True)
    # Combines several targets into the one that the partition splits by.
    split_axis: np.ndarray = field(default_factory=lambda: np.empty(0), kw_only=True)

    @property
    def target_count(self) -> int:
        return max(len(self.split_axis), 1)

    @property
    def width(self) -> int:
        return len(self.features.encoder.columns) + count_extra_columns(self.target_count)

    @property
    def has_groups(self) -> bool:
        return len(self.group_folds.hashes) > 0

    def __call__(self, chunk: Chunk) -> np.ndarray:
        groups = chunk.groups
        folds = (
            assign_folds(self.grouper.hash_groups(chunk.features))
            if groups is None
            else self.group_folds.assign_folds(groups)
        )
        rows, _ = self.features.encoder.encode(
            chunk.features, count_extra_columns(self.target_count), self.features.fold_tables, folds
        )
        return self._fill_extra_columns(rows, chunk, folds)

    def encode_validation_rows(self, chunk: Chunk) -> np.ndarray:
        """Encode the features as prediction does."""
        rows, _ = self.features.encoder.encode(chunk.features, count_extra_columns(self.target_count))
        return self._fill_extra_columns(rows, chunk, VALIDATION_FOLD)

    def _fill_extra_columns(self, rows: np.ndarray, chunk: Chunk, folds: np.ndarray | int) -> np.ndarray:
        y = get_target_values(chunk)
        weights = (1.0 if chunk.weights is None else chunk.weights) / self.weight_unit
        if len(self.labels):
            rows[:, TARGET] = codes = np.searchsorted(self.labels, y).clip(max=len(self.labels) - 1)
            weights = weights * self.class_weights[codes]
        elif self.target_count > 1:
            scaled = self.target_scales.encode_values(y).clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE) + 0.0
            get_targets(rows, self.target_count)[:] = scaled
            rows[:, TARGET] = (scaled * self.split_axis).sum(axis=1) + 0.0
        else:
            scaled = (y.astype(np.float64) - self.target_centre) * self.target_factor
            rows[:, TARGET] = np.clip(scaled, -MAX_ENCODED_VALUE, MAX_ENCODED_VALUE).astype(np.float32) + np.float32(0)
        rows[:, WEIGHT], rows[:, FOLD] = weights, folds
        return rows
