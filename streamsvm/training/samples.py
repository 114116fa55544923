"""The samples that the shared stages read. Each is drawn on first use, as a resumed run may need none."""

from functools import cached_property

import numpy as np

from streamsvm.config import FitConfig
from streamsvm.metric.dense_sample import Cells, draw_dense_sample
from streamsvm.preprocessing.encoding import TargetEncoding
from streamsvm.preprocessing.feature_encoding import count_max_columns
from streamsvm.preprocessing.sampling import Sample, count_sample_rows, take_sample
from streamsvm.preprocessing.target_scaling import fit_target_encoding
from streamsvm.preprocessing.training_data import TrainingData


class Samples:
    def __init__(self, data: TrainingData, config: FitConfig, targets: TargetEncoding | None = None) -> None:
        """Without `targets`, the uniform sample fits them."""
        self._data, self._config, self._targets, self._dense = data, config, targets, None
        self._max_rows = count_sample_rows(
            count_max_columns(data.schema, config.encoder) // 2 + len(config.levels), config.sample
        )

    @cached_property
    def uniform(self) -> Sample:
        chunk, indices = take_sample(self._data, self._max_rows, self._config.seed)
        statistics = chunk.select_rows(slice(self._config.sample.statistics_rows))
        self._targets = self._targets or fit_target_encoding(self._data, statistics, self._config)
        return self._targets.encode_chunk(chunk, indices)

    @property
    def statistics(self) -> Sample:
        return self.uniform.select_rows(slice(self._config.sample.statistics_rows))

    @property
    def targets(self) -> TargetEncoding:
        self.uniform  # noqa: B018
        assert self._targets is not None
        return self._targets

    @property
    def is_complete(self) -> bool:
        """Whether the uniform sample holds all rows."""
        return self._data.row_count <= self._max_rows

    @cached_property
    def holdout(self) -> Sample | None:
        """The rows of `X_val`. Their weights have the training rows' mean, as the base model's sample holds both."""
        if not self._data.has_holdout:
            return None
        chunk, indices = take_sample(self._data, self._max_rows // 2, self._config.seed, self._data.list_chunks(True))
        assert chunk.weights is not None
        weights = chunk.weights / np.abs(chunk.weights).max() * self.targets.weight_unit
        sample = self.targets.encode_chunk(chunk._replace(weights=weights), indices, is_holdout=True)
        if not sample.row_count:
            raise ValueError("class_weight gives every row of X_val a weight of zero")
        return sample._replace(
            weights=sample.weights * (np.abs(self.uniform.weights).mean() / np.abs(sample.weights).mean())
        )

    def release_rows(self) -> None:
        """Keep only the first rows of the uniform sample."""
        self.uniform, self._dense = self.uniform.select_rows(np.arange(self.statistics.row_count)), None

    def get_dense(self, cells: Cells | None) -> Sample:
        """A run has one set of cells, or None if the uniform sample is complete."""
        if cells is not None and self._dense is None:
            self._dense = draw_dense_sample(self._data, self.targets, cells)  # type: ignore[assignment]
        return self._dense or self.uniform
