"""The conversion of stored chunks to samples and points, which every later stage shares."""

from typing import NamedTuple

import numpy as np

from streamsvm.io import Chunk
from streamsvm.model.background import Background
from streamsvm.model.encoder import CATEGORY, MAX_ENCODED_VALUE, Encoder
from streamsvm.model.target_scales import TargetScales
from streamsvm.preprocessing.sampling import Sample
from streamsvm.validation.scheme import HOLDOUT_FOLD, ValidationScheme


class TargetEncoding(NamedTuple):
    scheme: ValidationScheme
    scales: TargetScales
    class_weights: np.ndarray  # empty without classes
    weight_unit: float  # the user's weight that corresponds to a stored weight of 1

    def encode_chunk(self, chunk: Chunk, row_indices: np.ndarray, is_holdout: bool = False) -> Sample:
        """Rows whose class has a weight of 0 are left out."""
        assert chunk.weights is not None
        targets, weights = chunk.targets if chunk.targets.shape[1] else np.ones((chunk.row_count, 1)), chunk.weights
        if len(self.class_weights):
            weights = weights * self.class_weights[chunk.targets[:, 0]]
        else:
            targets = self.scales.encode_values(targets).clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE)
        folds = (
            np.full(len(weights), HOLDOUT_FOLD) if is_holdout else self.scheme.assign_folds(row_indices, chunk.groups)
        )
        sample = Sample(
            chunk.features,
            targets.astype(np.float32) + np.float32(0),  # -0.0 and 0.0 must hash alike
            (weights / self.weight_unit).clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE).astype(np.float32),
            folds.astype(np.uint8),
            row_indices,
        )
        return sample if sample.weights.all() else sample.select_rows(sample.weights != 0)


class Encoding(NamedTuple):
    loss_name: str
    targets: TargetEncoding
    encoder: Encoder  # with a table for each fold
    signs: np.ndarray  # of each encoded column: the direction of its monotonic constraint, or 0
    background: Background


def encode_features(encoder: Encoder, sample: Sample, extra_column_count: int = 0) -> np.ndarray:
    """A row's categories have the effects that were estimated without its fold. Holdout rows have the final ones."""
    return encoder.encode_rows(sample.features, np.float32, extra_column_count, (sample.folds + 1) % (HOLDOUT_FOLD + 1))


def remove_fold_tables(encoder: Encoder) -> Encoder:
    """Return the encoder for prediction, with only the table entries that it reads."""
    columns, tables, start = encoder.columns.copy(), [np.zeros(1)], 1
    for column in columns:
        if length := encoder.count_entries(column):
            tables.append(encoder.table[column["start"] :][:length])
            column["start"], start = start, start + length
    columns["warped"][columns["kind"] == CATEGORY] = 0
    return Encoder(columns, np.concatenate(tables))
