"""Encoding new rows with a fitted encoder: mapping labels, extending warps and reporting unknown values."""

import warnings
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from streamsvm.io import Chunk, Source
from streamsvm.io.categories import CategoryEncoder, convert_to_categories
from streamsvm.io.table import format_names
from streamsvm.model.encoder import MISSING, WARPED_NUMBER, Encoder
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import get_feature_name
from streamsvm.preprocessing.data_profile import DataProfile, get_classes
from streamsvm.preprocessing.row_encoder import RowEncoder, TrainingEncoder

_MAX_CLIPPED_FRACTION = 1e-3  # a fit also clips the few rows beyond the sample that gave the knots
_MIN_REPORTED_FRACTION = 0.05  # of rows beyond a feature's range; a small batch has a few by chance
_MAX_EXAMPLES = 5


def warn_caller(message: str) -> None:
    warnings.warn(message, UserWarning, skip_file_prefixes=(f"{Path(__file__).parents[1]}/",))


@dataclass(frozen=True)
class _RelabellingEncoder(RowEncoder):
    """Text labels are coded by their own source's levels, which may be fewer than the model's."""

    source_labels: np.ndarray
    training_labels: np.ndarray  # the entry of `labels` for each of `source_labels`

    def __call__(self, chunk: Chunk) -> np.ndarray:
        indices = np.searchsorted(self.source_labels, chunk.targets).clip(max=len(self.source_labels) - 1)
        return super().__call__(chunk._replace(targets=self.training_labels[indices]))


def map_labels(row_encoder: RowEncoder, model: Model, source: Source, profile: DataProfile) -> RowEncoder:
    """Return an encoder for the labels of `source`. Raise if one of positive weight is not a class of the model."""
    if model.classes is None or (classes := get_classes(source, profile)) is None:
        return row_encoder
    code_by_label = {label: code for code, label in enumerate(model.classes.tolist())}
    codes = np.array([code_by_label.get(label, -1) for label in classes.tolist()])
    is_unknown = codes < 0
    if model.provenance.parameters.get("class_weight") == "balanced":  # 0 for a class that had no weighted row
        is_unknown |= row_encoder.class_weights[codes] == 0
    if unknown := classes[is_unknown & (profile.label_weights > 0)].tolist():
        raise ValueError(
            f"{source.name}: the target has classes that the model was not fitted on: {unknown[:_MAX_EXAMPLES]}. "
            "partial_fit cannot add a class: call fit on all rows."
        )
    if not profile.label_weights @ row_encoder.class_weights[codes]:
        raise ValueError(f"{source.name}: class_weight gives every row a weight of zero")
    values = {field.name: getattr(row_encoder, field.name) for field in fields(row_encoder)}
    return _RelabellingEncoder(**values, source_labels=profile.labels, training_labels=row_encoder.labels[codes])


def warn_about_unknown_values(model: Model, source: Source, profile: DataProfile) -> None:
    """Warn about new category levels, and about missing values in a number that has no missing-value flag."""
    columns, schema = model.encoder.columns, model.schema
    flagged = columns["source"][columns["kind"] == MISSING]
    for index in np.flatnonzero(profile.has_missing).tolist():
        prefix = f"{source.name}: column {get_feature_name(model, index)!r}"
        if index in schema.categories:
            if levels := _find_unknown_levels(source, index):
                warn_caller(
                    f"{prefix} has categories that the model was not fitted on, such as {format_names(levels)}. "
                    "They are trained on as missing values. To distinguish them, call fit on all rows."
                )
        elif index not in flagged:
            warn_caller(
                f"{prefix} has missing values, and had none in fit. They are trained on as the column's central "
                "value. To distinguish them, call fit on all rows."
            )


def _find_unknown_levels(source: Source, index: int) -> list:
    encoder = CategoryEncoder(source.schema.categories[index])
    for _, (values,) in source.iter_columns(lambda part: [part.features[index]], source.default_chunk_rows):
        coded = convert_to_categories(values)
        levels = coded.levels[np.unique(coded.codes[coded.codes >= 0])]
        if unknown := levels[encoder.find_codes(levels) < 0].tolist():
            return unknown[:_MAX_EXAMPLES]
    return []


def extend_warps(
    features: TrainingEncoder, model: Model, source: Source, X: np.ndarray, is_retuned: bool
) -> TrainingEncoder:
    """Continue each warp at its mean slope over the sampled new rows `X`. Values between its knots keep their codes."""
    for index in np.flatnonzero(features.encoder.columns["kind"] == WARPED_NUMBER).tolist():
        column = features.encoder.columns[index]
        values = (X[:, column["source"]] - column["centre"]) * column["factor"]
        prefix = f"{source.name}: column {get_feature_name(model, int(column['source']))!r}"
        for side in -1, 1:
            warp = features.encoder.get_warp(index)[:, ::side] * side  # mirrored, so that it grows at its end
            distances = np.sort(side * values[side * values > warp[0, -1]]) - warp[0, -1]
            if len(distances) <= _MAX_CLIPPED_FRACTION * len(X):
                continue
            # An outlier would set the scale of its regions, so the warp ends at a gap that is wider than itself.
            is_gap = np.diff(distances, prepend=0) > np.ptp(warp[0])
            covered_count = int(np.argmax(np.append(is_gap, True)))
            if covered_count:
                extended = _append_knot(warp, distances[covered_count - 1])
                features = _replace_warp(features, index, extended[:, ::side] * side)
            if len(distances) - covered_count > _MAX_CLIPPED_FRACTION * len(X):
                warn_caller(
                    f"{prefix} has values that are farther from its training range than that range is wide. They are "
                    "trained on as the nearest value in the range. Unless they are outliers, call fit on all rows."
                )
            if covered_count >= _MIN_REPORTED_FRACTION * len(X) and not (is_retuned or model.base_model.is_empty):
                warn_caller(
                    f"{prefix} is beyond its training range in {len(distances) / len(X):.0%} of the rows. The regions "
                    "learn the new range, but partial_fit does not update the base model, which biases predictions "
                    "there. Call fit on all rows, with base_model=None if more such updates follow."
                )
    return features


def _append_knot(warp: np.ndarray, distance: float) -> np.ndarray:
    slope = np.ptp(warp[1]) / np.ptp(warp[0])
    width, height = warp[:, -1] - warp[:, -2]
    is_collinear = np.isclose(height, slope * width, rtol=1e-9, atol=0)  # so that repeated updates add no knots
    return np.column_stack([warp[:, :-1] if is_collinear else warp, warp[:, -1] + (distance, slope * distance)])


def _replace_warp(features: TrainingEncoder, index: int, warp: np.ndarray) -> TrainingEncoder:
    columns, tables = features.encoder.columns.copy(), np.vstack([features.fold_tables, features.encoder.table])
    start, size = int(columns["start"][index]), 2 * int(columns["levels"][index])
    tables = np.hstack([tables[:, :start], np.tile(warp.ravel(), (len(tables), 1)), tables[:, start + size :]])
    columns["start"][columns["start"] > start] += warp.size - size
    columns["levels"][index] = warp.shape[1]
    return TrainingEncoder(Encoder(columns, tables[-1].copy()), tables[:-1].copy())
