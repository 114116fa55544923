"""Deciding a source's schema from its training rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvm.io.categories import sort_levels
from streamsvm.io.encoding import get_kind
from streamsvm.io.roles import ExternalField
from streamsvm.io.table import MatrixColumns, format_names
from streamsvm.io.type_inference import ColumnProfile, ColumnType
from streamsvm.model.schema import NUMBER, Schema

if TYPE_CHECKING:
    from streamsvm.io.source import ColumnSelector, Source


def infer_column_types(source: Source, select_columns: ColumnSelector, infer_flags: Sequence[bool]) -> list[ColumnType]:
    has_types = all(part.table.has_types for part in source.parts)
    decimal = min(part.table.decimal for part in source.parts)  # "," if any table uses it
    profiles = [
        ColumnProfile(f"{source.name}: column {column.name!r}", source.options, has_types, decimal, infer)
        for column, infer in zip(select_columns(source.parts[0]), infer_flags, strict=True)
    ]
    start = 0
    for _, columns in source.iter_columns(select_columns, source.default_chunk_rows) if profiles else ():
        for profile, values in zip(profiles, columns, strict=True):
            profile.add_values(values, start)
        start += len(columns[0])
    return [profile.infer_type(source.row_number) for profile in profiles]


def infer_schema(source: Source) -> Schema:
    columns = [
        (index, column)
        for part in source.parts
        if not isinstance(part.features, MatrixColumns)
        for index, column in enumerate(part.features)
    ]
    text = {index for index, column in columns if column.is_text}
    declared = {index for index, column in columns if column.is_categorical}
    if source.categorical_indices is not None:
        declared = (declared & text) | source.categorical_indices
    indices = sorted(text | declared)
    types = infer_column_types(
        source, lambda part: [part.features[i] for i in indices], [i not in declared for i in indices]
    )
    type_by_index = dict(zip(indices, types, strict=True))
    kinds = {index: get_kind(column.dtype) for index, column in columns if column.dtype.kind in "mM"}
    kinds |= {index: kind for index, (_, kind, _) in type_by_index.items() if kind and kind != NUMBER}
    styles = {index: style for index, (_, _, style) in type_by_index.items() if style}
    table, features, targets, weight, _ = source.parts[0]
    read_options = table.stored_options
    if any(style.startswith(",") for style in styles.values()):
        read_options = read_options | {"default_decimal": ","}
    has_other_columns = not table.has_names and len(features) < len(table.columns)
    needs_indices = not table.has_names and (has_other_columns or not isinstance(features, MatrixColumns))
    index_by_name = {column.name: index for index, column in enumerate(table.columns)} if needs_indices else {}
    has_other_columns = has_other_columns and all(column.name in index_by_name for column in features)
    keys = [
        index_by_name.get(column.name, column.name) if column and not isinstance(column.field, ExternalField) else None
        for column in (targets[0] if targets else None, weight)
    ]
    return Schema(
        len(features),
        source.feature_names,
        {index: sort_levels(levels) for index, (levels, _, _) in type_by_index.items() if levels is not None},
        temporal_kinds=kinds,
        text_styles=styles,
        target=keys[0],
        weight=keys[1],
        column_indices=tuple(index_by_name[column.name] for column in features) if has_other_columns else None,
        column_count=None if table.has_names else max(len(table.columns), len(features)),
        read_options=read_options,
    )


def find_feature_indices(source: Source, specification: Any) -> set[int]:
    array, names = np.asarray(specification), source.feature_names or ()
    if array.ndim == 1 and array.dtype == bool and len(array) == source.n_features:
        return set(np.flatnonzero(array).tolist())
    if array.ndim == 1 and array.dtype != bool:
        index_by_key = {key: index for keys in (range(source.n_features), names) for index, key in enumerate(keys)}
        if all(key in index_by_key for key in specification):
            return {index_by_key[key] for key in specification}
    raise ValueError(
        f"categorical_features must be 'from_dtype', None, a mask of {source.n_features} Booleans, or a list of "
        f"positions from 0 to {source.n_features - 1}{f' or names among {format_names(names)}' * bool(names)}; "
        f"got {specification!r}"
    )
