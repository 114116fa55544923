"""A bounded sample of the rows that the user passed as `X_val`."""

from dataclasses import replace

import numpy as np
import xxhash

from streamsvm._utils.metrics import check_known_labels
from streamsvm.execution.source_passes import SourceReader
from streamsvm.io import Source
from streamsvm.preprocessing.data_profile import DataProfile, get_classes, profile_data
from streamsvm.svm.losses import Loss

MIN_VALIDATION_SAMPLE_ROWS = 32
_MAX_SAMPLE_ROWS = 1 << 16
_MAX_SAMPLE_VALUES = 1 << 20


def profile_validation_rows(reader: SourceReader, loss: Loss, seed: int) -> DataProfile:
    try:
        profile = profile_data(reader, loss.is_classification, seed)
        loss.check_target_range(*profile.target_range)
    except ValueError as error:
        raise ValueError(f"Invalid X_val, y_val or sample_weight_val: {error}") from error
    if profile.weighted_row_count < MIN_VALIDATION_SAMPLE_ROWS:
        raise ValueError(
            f"X_val has {profile.weighted_row_count} rows of positive weight; "
            f"at least {MIN_VALIDATION_SAMPLE_ROWS} are required"
        )
    row_count = min(
        _MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // (reader.source.n_features + profile.sample.targets[:1].size)
    )
    return replace(profile, sample=profile.sample.select_rows(np.arange(min(row_count, profile.sample.row_count))))


def attach_validation_sample(
    source: Source, profile: DataProfile, validation_source: Source, validation_profile: DataProfile
) -> DataProfile:
    """Return `profile` with the sample, coded with the training labels, and with a hash that covers both sources."""
    sample, classes = validation_profile.sample, get_classes(source, profile)
    if classes is not None:
        levels = validation_source.target_levels
        labels = sample.targets if levels is None else levels[sample.targets]
        try:
            check_known_labels(labels[:, 0], classes)
        except ValueError as error:
            raise ValueError(f"Invalid y_val: {error}") from None
        sample = sample._replace(targets=profile.labels[np.searchsorted(classes, labels)])
    data_hash = xxhash.xxh3_128_hexdigest((profile.data_hash + validation_profile.data_hash).encode())
    return replace(profile, data_hash=data_hash, validation_sample=sample)
