"""Deciding a source's schema from its training rows."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from streamsvm.io.categories import sort_levels
from streamsvm.io.encoding import get_kind
from streamsvm.io.roles import is_stored
from streamsvm.io.rows import TableRows
from streamsvm.io.table import Column, MatrixColumns, format_names, get_column_names
from streamsvm.io.type_inference import infer_column_types
from streamsvm.io.units import DEGREES_EAST, merge_units
from streamsvm.io.values import convert_to_numbers
from streamsvm.model.schema import NUMBER, Schema


def infer_schema(rows: TableRows, categorical_indices: frozenset[int] | None) -> Schema:
    """Without `categorical_indices`, the columns are categorical that their format declares so."""
    columns = [
        (index, column)
        for part in rows.parts
        if not isinstance(part.features, MatrixColumns)
        for index, column in enumerate(part.features)
    ]
    text = {index for index, column in columns if column.is_text}
    declared = {index for index, column in columns if column.is_categorical}
    if categorical_indices is not None:
        declared = (declared & text) | categorical_indices
    type_by_index = infer_column_types(rows, "features", {i: i not in declared for i in sorted(text | declared)})
    kinds = {index: get_kind(column.dtype) for index, column in columns if column.dtype.kind in "mM"}
    kinds |= {index: kind for index, (_, kind, _) in type_by_index.items() if kind and kind != NUMBER}
    styles = {index: style for index, (_, _, style) in type_by_index.items() if style}
    table, features, targets, weight, _, exposure = rows.parts[0]
    read_options = table.stored_options | {"na_values": rows.options.na_values}
    if any(style.startswith(",") for style in styles.values()):
        read_options = read_options | {"default_decimal": ","}
    has_other_columns = not table.has_names and len(features) < len(table.columns)
    needs_indices = not table.has_names and (has_other_columns or not isinstance(features, MatrixColumns))
    index_by_name = {column.name: index for index, column in enumerate(table.columns)} if needs_indices else {}
    has_other_columns = has_other_columns and all(column.name in index_by_name for column in features)
    keys = [
        index_by_name.get(column.name, column.name) if column and is_stored(column) else None
        for column in (targets[0] if targets else None, weight, exposure)
    ]
    if keys[2] is not None:
        read_options = read_options | {"exposure": keys[2]}
    units, target_units = collect_units(rows, {}, {})
    longitude_indices = [index for index, name in units.items() if name == DEGREES_EAST and index not in type_by_index]
    return Schema(
        len(features),
        get_column_names(features) if table.has_names else None,
        {index: sort_levels(levels) for index, (levels, _, _) in type_by_index.items() if levels is not None},
        temporal_kinds=kinds,
        text_styles=styles,
        target=keys[0],
        weight=keys[1],
        column_indices=tuple(index_by_name[column.name] for column in features) if has_other_columns else None,
        column_count=None if table.has_names else max(len(table.columns), len(features)),
        read_options=read_options,
        units=units,
        target_units=target_units,
        longitude_centres=_find_centres(rows, longitude_indices),
    )


def collect_units(rows: TableRows, units: dict[int, str], target_units: dict[int, str]) -> tuple[dict, dict]:
    """Return the given units of the features and of the targets, with those of `rows` added. Raise on a conflict."""
    units, target_units = dict(units), dict(target_units)
    for table, features, targets, *_ in rows.parts:
        is_unitless_matrix = isinstance(features, MatrixColumns) and not features.template.units
        merge_units(units, table, () if is_unitless_matrix else enumerate(features))
        in_seconds: Iterable[Column] = (
            item._replace(units="s") if item.dtype.kind == "m" else item for item in targets
        )
        merge_units(target_units, table, enumerate(in_seconds))
    return units, target_units


def _find_centres(rows: TableRows, indices: Collection[int]) -> dict[int, float]:
    """Return the middle of the range of each of the features `indices` that has a value."""
    extremes: dict[int, list[float]] = {}
    for _, batch in rows.iter_columns(lambda part: [part.features[index] for index in indices]):
        for index, values in zip(indices, map(convert_to_numbers, batch), strict=True):
            if len(values := values[np.isfinite(values)]):
                extremes.setdefault(index, []).extend((float(values.min()), float(values.max())))
    return {index: (min(values) + max(values)) / 2 for index, values in sorted(extremes.items())}


def find_feature_indices(specification: Any, feature_count: int, names: tuple[str, ...]) -> set[int]:
    array = np.asarray(specification)
    if array.ndim == 1 and array.dtype == bool and len(array) == feature_count:
        return set(np.flatnonzero(array).tolist())
    if array.ndim == 1 and array.dtype != bool:
        index_by_key = {key: index for keys in (range(feature_count), names) for index, key in enumerate(keys)}
        if all(key in index_by_key for key in specification):
            return {index_by_key[key] for key in specification}
    raise ValueError(
        f"categorical_features must be 'from_dtype', None, a mask of {feature_count} Booleans, or a list of "
        f"positions from 0 to {feature_count - 1}{f' or names among {format_names(names)}' * bool(names)}; "
        f"got {specification!r}"
    )
