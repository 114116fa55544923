"""Assigning the columns of each table to the features, the targets, the weights and the groups."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from streamsvm.io.options import Key, ReadOptions
from streamsvm.io.table import (
    Column,
    CopyForm,
    MatrixColumns,
    RandomAccessTable,
    Table,
    format_names,
    get_column_names,
    map_columns,
)
from streamsvm.model.schema import Schema


class Part(NamedTuple):
    """One table of a source, and the roles of its columns."""

    table: Table
    features: Sequence[Column]
    targets: tuple[Column, ...] = ()
    weight: Column | None = None
    group: Column | None = None
    exposure: Column | None = None  # it divides the targets and multiplies the weights

    @property
    def non_features(self) -> list[Column]:
        return [column for column in (*self.targets, self.weight, self.exposure, self.group) if column]


class ExternalField(NamedTuple):
    """A field of a separate table, which has one row for each row of all tables of a source."""

    table: RandomAccessTable
    field: Hashable


def is_stored(column: Column) -> bool:
    """Whether the column belongs to the source's own tables."""
    return not isinstance(column.field, ExternalField)


class ModelInputs(NamedTuple):
    """What a fitted model expects of a source."""

    schema: Schema
    estimator_name: str = "the model"
    labels: tuple | None = None  # of a classifier
    target_hint: str | None = None  # the target's name, if the schema has no target column
    projected_schema: Schema | None = None  # the model's own, if it projects the columns of `schema`


@dataclass(frozen=True)
class Roles:
    """The roles that the user requested. A target, weight or group is a key, or a column of an `ExternalField`."""

    columns: tuple[Key, ...] | None = None
    exclude: tuple[Key, ...] = ()
    targets: tuple[Key | Column, ...] = ()
    weight: Key | Column | None = None
    group: Key | Column | None = None
    exposure: Key | Column | None = None
    reads_targets: bool = True
    reads_weights: bool = True


def list_external_columns(table: RandomAccessTable) -> tuple[Column, ...]:
    """Several columns without names are the targets y0, y1 and so on."""
    is_named = table.has_names or len(table.columns) == 1
    return tuple(
        column._replace(name=column.name if is_named else f"y{index}", field=ExternalField(table, column.field))
        for index, column in enumerate(map(table.check_readable, table.columns))
    )


def build_parts(
    tables: Sequence[Table], roles: Roles, options: ReadOptions, model: ModelInputs | None
) -> tuple[Part, ...]:
    parts = _assign_all([table.apply_options(options) for table in tables], roles, model)
    # A column that is text in one file or in the model is text in all files, so that "250.10" keeps its spelling.
    if not all(part.table.has_types for part in parts):
        text_indices = {index for part in parts for index, column in _enumerate_columns(part) if column.is_text}
        if model:
            levels_by_index = model.schema.categories | {-1: model.labels or ()}
            text_indices = {index for index, levels in levels_by_index.items() if levels and isinstance(levels[0], str)}
            text_indices |= {index for index, style in model.schema.text_styles.items() if "%" in style}
        fields = [
            {column.field for index, column in _enumerate_columns(part) if index in text_indices} for part in parts
        ]
        parts = _assign_all(
            [part.table.force_text(keys) for part, keys in zip(parts, fields, strict=True)], roles, model
        )
    return tuple(_apply_conventions(part, options, model) for part in parts)


def _enumerate_columns(part: Part) -> list[tuple[int, Column]]:
    """Return the features by index, followed by the table's own group as index -2 and its targets as index -1."""
    others = [(-2, part.group), *((-1, target) for target in part.targets)]
    return [*enumerate(part.features), *((index, column) for index, column in others if column and is_stored(column))]


def _apply_conventions(part: Part, options: ReadOptions, model: ModelInputs | None) -> Part:
    """Apply `na_values`, whatever the format."""
    table = part.table

    def add_markers(column: Column, levels: tuple | None = None) -> Column:
        markers = options.get_missing_markers(table.has_types, levels) if is_stored(column) else None
        return column._replace(missing_markers=column.missing_markers | markers) if markers else column

    if model and not isinstance(part.features, MatrixColumns):
        features: Sequence[Column] = [
            add_markers(column, model.schema.categories.get(i)) for i, column in enumerate(part.features)
        ]
    else:
        features = map_columns(part.features, add_markers)
    targets = tuple(add_markers(target, model and model.labels) for target in part.targets)
    weight, exposure = (column and add_markers(column) for column in (part.weight, part.exposure))
    return Part(table, map_columns(features, table.read_as_feature), targets, weight, part.group, exposure)


def _assign_all(tables: Sequence[Table], roles: Roles, model: ModelInputs | None) -> tuple[Part, ...]:
    first, *others = (_assign_columns(table, roles, model) for table in tables)
    for part in others:
        for role, name in ("target", "targets"), ("weight", "weight"):
            if bool(getattr(part, name)) != bool(getattr(first, name)):
                raise ValueError(f"Only one of {first.table.name} and {part.table.name} has the {role} column")
    if model and model.schema.names and first.table.has_names:
        return (first, *others)
    return (first, *(_align_features(part, first) for part in others))


def _assign_columns(table: Table, roles: Roles, model: ModelInputs | None) -> Part:
    features = table.columns if roles.columns is None else tuple(map(table.find_readable_column, roles.columns))
    features = _remove_columns(features, [table.find_column(key) for key in roles.exclude])
    targets = [
        column
        for key in roles.targets
        for column in ([key] if isinstance(key, Column) else table.find_target_columns(key))
    ]
    weight, group, exposure = (
        key if key is None or isinstance(key, Column) else table.find_readable_column(key)
        for key in (roles.weight, roles.group, roles.exposure)
    )
    features = _remove_columns(features, [*targets, weight, exposure])
    implied = [] if targets else _find_implied_targets(table, model)
    if model:
        stored = [_find_stored(table, key) for key in (model.schema.weight, model.schema.read_options.get("exposure"))]
        features = _match_features(table, features, roles, model, [*implied, *stored])
        weight = weight or _exclude_feature(_find_stored(table, model.schema.weight, model.schema), features)
    elif roles.columns is None:
        features = _remove_columns(features, implied)
    targets = targets or [column for column in implied if column and _exclude_feature(column, features)]
    group = table.read_exactly(group, CopyForm.NUMPY) if group and is_stored(group) else group
    targets = targets if roles.reads_targets else []
    if model and targets and is_stored(targets[0]):  # an array holds rates, as `predict` returns them
        exposure = exposure or _find_stored_exposure(table, model.schema)
    return Part(
        table, features, tuple(targets), weight if roles.reads_weights else None, group, exposure if targets else None
    )


def _find_stored_exposure(table: Table, schema: Schema) -> Column | None:
    key = schema.read_options.get("exposure")
    if (column := _find_stored(table, key, schema)) is None and key is not None:
        raise ValueError(f"{table.name} lacks the exposure column of training, {key!r}: name another with exposure=")
    return column


def _find_implied_targets(table: Table, model: ModelInputs | None) -> Sequence[Column | None]:
    if model and model.schema.target is not None:
        if (column := _find_stored(table, model.schema.target, model.schema)) or table.has_names:
            return [column]  # an unrelated column named y must not replace the stored target
    elif model and table.is_file and (column := _find_stored(table, model.target_hint)):
        return [column]
    return table.matrices.get(table.default_target or "") or [_find_stored(table, table.default_target)]


def _find_stored(table: Table, key: Key | None, schema: Schema | None = None) -> Column | None:
    if isinstance(key, str):
        return table.match_names([key])[0]
    has_training_layout = schema and not table.has_names and len(table.columns) == schema.column_count
    return table.find_column(key) if key is not None and has_training_layout else None


def _exclude_feature(column: Column | None, features: Sequence[Column]) -> Column | None:
    return column if len(_remove_columns(features, [column])) == len(features) else None


def _remove_columns(features: Sequence[Column], columns: Sequence[Column | None]) -> Sequence[Column]:
    if not (keys := {(column.name, column.field) for column in columns if column}):
        return features
    if isinstance(features, MatrixColumns) and all(field != features.template.field for _, field in keys):
        return features
    remaining = tuple(column for column in features if (column.name, column.field) not in keys)
    return features if len(remaining) == len(features) else remaining


def _match_features(
    table: Table, features: Sequence[Column], roles: Roles, model: ModelInputs, implied: list[Column | None]
) -> Sequence[Column]:
    schema = model.schema
    if schema.names and table.has_names:
        if schema.names == get_column_names(features):
            return features
        columns = table.match_names(schema.names)
        if missing := [name for name, column in zip(schema.names, columns, strict=True) if not column]:
            raise ValueError(
                f"{table.name} lacks features that {model.estimator_name} was fitted on: {format_names(missing)}. "
                f"It holds: {format_names(table.column_by_name)}"
            )
        return tuple(filter(None, columns))
    if len(features) == schema.n_features:
        return features
    has_training_layout = not table.has_names and len(table.columns) == schema.column_count
    if schema.column_indices and has_training_layout and roles.columns is None:
        return tuple(map(table.find_column, schema.column_indices))
    features = _remove_columns(features, implied)
    if len(features) != schema.n_features:
        raise ValueError(
            f"X has {len(features)} features, but {model.estimator_name} is expecting {schema.n_features} features "
            f"as input{f' (in {table.name})' if table.path else ''}{table.width_advice}"
        )
    return features


def _align_features(part: Part, first: Part) -> Part:
    """Put a later file's features in the order of the first file."""
    expected, names = get_column_names(first.features), get_column_names(part.features)
    if names == expected:
        return part
    columns = tuple(filter(None, part.table.match_names(expected)))
    if sorted(column.name for column in columns) != sorted(names) or len(columns) != len(expected):
        raise ValueError(
            f"The files have different columns: {first.table.name} has {format_names(expected)}, "
            f"and {part.table.name} has {format_names(names)}"
        )
    return part._replace(features=columns)
