"""A source: the rows of one or more tables, as features, target and weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm.io.categories import check_level_count, merge_levels
from streamsvm.io.chunk import Chunk, EstimatorArrays
from streamsvm.io.encoding import FeatureEncoder, parse_column
from streamsvm.io.kept_columns import KeptColumns
from streamsvm.io.memory import build_role_table
from streamsvm.io.options import Key
from streamsvm.io.roles import ExternalField, ModelInputs, Part, Roles, build_parts, is_stored, list_external_columns
from streamsvm.io.rows import TableRows, compute_batch_size
from streamsvm.io.schema_inference import collect_units, find_feature_indices, infer_schema
from streamsvm.io.selection import BLOCK_ROWS, hash_groups, select_rows, split_rows
from streamsvm.io.sparse import extract_sparse_matrix, is_sparse_field, normalize_sparse_rows
from streamsvm.io.table import (
    Batch,
    Column,
    CopyForm,
    MatrixColumns,
    RandomAccessTable,
    Table,
    get_column_names,
    get_fields,
)
from streamsvm.io.targets import TargetEncoder
from streamsvm.io.values import TEXT, Values, convert_to_codes, convert_to_numbers
from streamsvm.model.schema import RowProjection, Schema


@dataclass(frozen=True, eq=False, repr=False)
class Source(TableRows):
    """Rows that are read one chunk at a time, any number of times. `open_source` creates one."""

    roles: Roles = field(default_factory=Roles)
    model: ModelInputs | None = None  # set for prediction and scoring
    categorical_indices: frozenset[int] | None = None  # None: as the format declares
    missing_fractions: dict[int, float] | None = None  # set for training, and filled from the data profile

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        target = f", target {self.target_name!r}" if self.has_target else ""
        return f"<Source {self.name}: {self.n_rows:,} rows, {self.n_features} features{target}>"

    @property
    def n_features(self) -> int:
        """The width of a chunk, which is that of the projection if there is one."""
        return self._projection.width if self._projection else len(self.parts[0].features)

    @property
    def is_sparse(self) -> bool:
        return all(is_sparse_field(part.features) for part in self.parts)

    @property
    def _projection(self) -> RowProjection | None:
        schema = self.model and self.model.projected_schema
        return schema.projection if schema else None

    @property
    def _tables(self) -> list[Table]:
        """The tables of the parts, and those of external columns."""
        fields = (column.field for column in self.parts[0].non_features)
        return [part.table for part in self.parts] + [key.table for key in fields if isinstance(key, ExternalField)]

    @property
    def paths(self) -> tuple[Path, ...]:
        """The local files."""
        return tuple(table.path for table in self._tables if table.path and table.is_file)

    @property
    def is_readable_by_workers(self) -> bool:
        """Whether a pickle holds no rows and no credentials, so that another process can read the files."""
        return all(
            table.location and table.is_readable_by_workers and not table.location.has_credentials
            for table in self._tables
        )

    @property
    def is_random_access(self) -> bool:
        """Whether a pass can start at any row without decoding earlier rows."""
        return all(isinstance(part.table, RandomAccessTable) for part in self.parts)

    @property
    def has_target(self) -> bool:
        return bool(self.parts[0].targets)

    @property
    def has_weights(self) -> bool:
        return self.parts[0].weight is not None or self.has_exposure

    @property
    def has_exposure(self) -> bool:
        return self.parts[0].exposure is not None

    @property
    def has_groups(self) -> bool:
        return self.parts[0].group is not None

    @property
    def target_name(self) -> str | None:
        """The name of the first target."""
        return self.parts[0].targets[0].name if self.has_target else None

    @property
    def target_names(self) -> tuple[str, ...]:
        """The names of a multi-output target's columns. Empty for one target."""
        return get_column_names(targets) if len(targets := self.parts[0].targets) > 1 else ()

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return get_column_names(self.parts[0].features) if self.parts[0].table.has_names else None

    @cached_property
    def schema(self) -> Schema:
        """The schema of the chunks."""
        input_schema = self._input_schema
        return (self.model and self.model.projected_schema) or input_schema

    @cached_property
    def _input_schema(self) -> Schema:
        """The model's input schema, or one inferred with a pass over the text and categorical columns."""
        for part in self.parts:
            table, features = part.table, part.features
            if not isinstance(features, MatrixColumns) or table.has_names:
                for column in features:
                    table.check_readable(table.column_by_name.get(column.name, column))
            for column in part.non_features:
                table.check_readable(column)
            target_fields = get_fields(list(filter(is_stored, part.targets)))
            if target_fields and not self.options.allow_fill_rows:
                table.check_complete([*get_fields(features), *target_fields])
        if not self.model:
            return infer_schema(self, self.categorical_indices)
        collect_units(self, self.model.schema.units, self.model.schema.target_units)
        return self.model.schema

    @cached_property
    def _target_encoder(self) -> TargetEncoder:
        return TargetEncoder(self, self.model and self.model.labels)

    @property
    def target_levels(self) -> np.ndarray | None:
        """The sorted labels of a text target, spelled as the model spells them."""
        return self._target_encoder.levels

    def iter_blocks(self, rows: int, start: int = 0) -> Iterator[Chunk]:
        """Yield chunks of at most `rows` rows from row `start` on. A text target is coded, with -1 for missing."""
        if projection := self._projection:
            for chunk in self.iter_sparse_blocks(rows, start):
                yield chunk._replace(features=projection.project_rows(chunk.features))
            return
        encoder = FeatureEncoder(self.schema, self.options, [part.features for part in self.parts])
        reports_missing = self.model is not None and self.missing_fractions is None  # unlike in training
        for part, batch in self.iter_batches(lambda part: part.features, rows, start, with_non_features=True):
            X = encoder.encode_batch(part.table, part.features, batch)
            if reports_missing:
                encoder.count_missing(X)
            yield self._build_chunk(X, part, batch)
        if reports_missing:
            encoder.warn_about_missing(self.name)

    def iter_sparse_blocks(self, rows: int, start: int = 0) -> Iterator[Chunk]:
        """Like `iter_blocks` without a projection, with features from `normalize_sparse_rows`. Infinity raises."""
        schema, is_sparse, encoder = self._input_schema, self.is_sparse, None
        if not is_sparse:
            encoder = FeatureEncoder(schema, self.options, [part.features for part in self.parts])
        rows = min(rows, BLOCK_ROWS if is_sparse else compute_batch_size(schema.n_features))
        for part, batch in self.iter_batches(lambda part: part.features, rows, start, with_non_features=True):
            X = normalize_sparse_rows(
                encoder.encode_batch(part.table, part.features, batch)
                if encoder
                else extract_sparse_matrix(part.features, batch)
            )
            if len(cells := np.flatnonzero(np.isinf(X.data))):
                row = start + int(np.searchsorted(X.indptr, cells[0], "right")) - 1
                raise self.create_infinity_error(row, int(X.indices[cells[0]]))
            yield self._build_chunk(X, part, batch)
            start += X.shape[0]

    def create_infinity_error(self, row: int, column: int) -> ValueError:
        names = self._input_schema.names
        return ValueError(
            f"{self.name}: column {repr(names[column]) if names else column} holds infinity in row "
            f"{self.row_number(row)}. Use NaN for a missing value."
        )

    def _build_chunk(self, features: Any, part: Part, batch: Batch) -> Chunk:
        targets, weights = np.empty((features.shape[0], 0)), None
        if part.targets:
            targets = self._target_encoder.encode_columns(
                part, [column.extract_values(batch) for column in part.targets]
            )
        if part.weight:
            weights = parse_column(part.weight.extract_values(batch), part.table, part.weight, self.options)
            weights = np.ascontiguousarray(weights, np.float64)
        if part.exposure:  # check_targets reports the NaN weight of an invalid exposure, with its row
            exposures = parse_column(part.exposure.extract_values(batch), part.table, part.exposure, self.options)
            exposures = np.where(exposures >= 0, exposures.astype(np.float64), np.nan)
            weights = exposures if weights is None else exposures * weights
            if self.target_levels is None:
                targets = targets / np.where(exposures > 0, exposures, np.nan)[:, None]
        return Chunk(features, targets, weights, hash_groups(part.group.extract_values(batch)) if part.group else None)

    def iter_chunks(self, chunk_rows: int | None = None) -> Iterator[EstimatorArrays]:
        """Iterate over the rows in chunks.

        Parameters
        ----------
        chunk_rows : int, optional
            The maximum number of rows in a chunk. The default gives chunks of a few megabytes.

        Yields
        ------
        X : ndarray of shape (n_rows, n_features)
            Missing values are NaN, categories are indices into their sorted levels, and times are seconds.
        y, sample_weight : ndarray of shape (n_rows,) or None

        Examples
        --------
        >>> from streamsvm import open_source
        >>> source = open_source({"a": [1.0, 2.0, 3.0], "b": [0, 1, 0]}, y="b")
        >>> [X.shape for X, y, sample_weight in source.iter_chunks(2)]
        [(2, 1), (1, 1)]
        """
        for chunk in self.iter_blocks(self.default_chunk_rows if chunk_rows is None else chunk_rows):
            y = self._target_encoder.decode_matrix(chunk.targets) if self.has_target else None
            yield EstimatorArrays(chunk.features, y, chunk.weights)

    def read_y(self) -> np.ndarray:
        """Read the whole target into memory.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            Missing values are NaN among numbers and None among labels.

        Examples
        --------
        >>> from streamsvm import open_source
        >>> open_source({"a": [1.0, 2.0], "b": ["no", "yes"]}, y="b").read_y().tolist()
        ['no', 'yes']
        """
        if not self.has_target:
            raise ValueError(f"{self.name} has no target: name one with open_source(..., y=...)")
        if self.has_exposure:
            return np.concatenate([np.asarray(chunk.y) for chunk in self.iter_chunks()])
        encoder = self._target_encoder
        blocks = [encoder.encode_columns(part, columns) for part, columns in self.iter_columns(_get_targets)]
        return encoder.decode_matrix(np.concatenate(blocks)) if blocks else np.empty(0)

    def split(self, test_size: float = 0.2, random_state: Any = 0, groups: Any = None) -> tuple[Source, Source]:
        """Split the rows at random, without copying them.

        Parameters
        ----------
        test_size : float, default=0.2
            The probability that a row or group goes to the test source, so the sizes are approximate.
        random_state : int, default=0
            The seed of the assignment.
        groups : str, int or array-like of shape (n_rows,), optional
            A column, or one value per row. Rows with equal values go to the same source.

        Returns
        -------
        train, test : Source

        Examples
        --------
        >>> from streamsvm import open_source
        >>> train, test = open_source({"a": range(100)}).split(test_size=0.25)
        >>> len(train) + len(test)
        100
        """
        if not 0 < test_size < 1:
            raise ValueError(f"test_size must be a fraction above 0 and below 1; got {test_size!r}")
        all_rows = (np.ones(len(keys), bool) for keys in self._iter_split_keys(None))
        parent = self.selection or select_rows(all_rows, None)
        train, test = split_rows(self._iter_split_keys(groups), parent, test_size, random_state)
        if not train.n_rows or not test.n_rows:
            units = "rows" if groups is None else "groups"
            raise ValueError(f"{self.name} has too few {units} for test_size={test_size}: one side would be empty")
        return replace(self, selection=train), replace(self, selection=test)

    def iter_kept_columns(self, keys: Sequence[Key], rows: int, start: int = 0) -> Iterator[list[np.ndarray]]:
        """Yield the columns `keys` in their stored types, at most `rows` rows at a time."""
        return KeptColumns(self, keys, CopyForm.NUMPY).iter_batches(rows, start)

    def assign_roles(self, roles: Roles, model: ModelInputs | None = None) -> Source:
        """Return the same rows with other `roles`, read as `model` expects."""
        options = self.options.apply_schema(model.schema) if model else self.options
        parts = build_parts([part.table for part in self.parts], roles, options, model)
        return Source(parts, options, self.selection, roles, model)

    def prepare_training(self, categorical_features: Any) -> Source:
        """Return the labelled rows, with the features of scikit-learn's `categorical_features` as categories."""
        source = replace(self.drop_unlabelled_rows(), missing_fractions={})
        if isinstance(categorical_features, str) and categorical_features == "from_dtype":
            return source
        specification = () if categorical_features is None else categorical_features
        indices = find_feature_indices(specification, self.n_features, self.feature_names or ())
        return replace(source, categorical_indices=frozenset(indices))

    def attach_groups(self, group: Key | Column) -> Source:
        """Return the same rows, with the column `group` hashed into their chunks. A feature remains a feature."""
        roles = replace(self.roles, group=group)
        return replace(self, roles=roles, parts=self.assign_roles(roles, self.model).parts)

    def extend_categories(self) -> Source:
        """Return the same rows for an update of the model, whose levels are merged with those of these rows."""
        assert self.model is not None
        schema, encoder = self.model.schema, FeatureEncoder(self.model.schema, self.options, [])
        new_levels: dict[int, set] = {index: set() for index in schema.categories}
        labels = {index: f"{self.name}: column {self.parts[0].features[index].name!r}" for index in new_levels}
        batches = self.iter_batches(lambda part: [part.features[i] for i in new_levels], self.default_chunk_rows, 0)
        for part, batch in batches if new_levels else ():
            for index, levels in new_levels.items():
                levels.update(encoder.find_unknown_levels(part.table, index, part.features[index], batch))
                check_level_count(len(schema.categories[index]) + len(levels), labels[index])
        categories = {i: merge_levels(levels, new_levels[i], labels[i]) for i, levels in schema.categories.items()}
        model = self.model._replace(schema=replace(schema, categories=categories))
        return replace(self, model=model, missing_fractions={})

    def drop_unlabelled_rows(self) -> Source:
        """Drop the empty rows and totals of text files, and the cells of grids that lack a target."""
        has_stored_target = self.has_target and is_stored(self.parts[0].targets[0])
        if not has_stored_target or not any(part.table.is_target_optional for part in self.parts):
            return self.drop_skipped_rows()
        batches = TableRows(self.parts).iter_columns(_get_targets)
        masks = (np.logical_and.reduce([_find_present(values) for values in columns]) for _, columns in batches)
        source = replace(self, selection=select_rows(masks, self.selection))
        if not source.n_rows:
            raise ValueError(f"{self.name}: the target {self.target_name!r} is missing in every row")
        return source

    def drop_skipped_rows(self) -> Source:
        tables = [part.table for part in self.parts]
        if not any(len(table.skipped_rows) for table in tables):
            return self
        masks = (
            np.isin(np.arange(start, min(start + BLOCK_ROWS, table.n_rows)), table.skipped_rows, invert=True)
            for table in tables
            for start in range(0, table.n_rows, BLOCK_ROWS)
        )
        return replace(self, selection=select_rows(masks, self.selection))

    def build_external_columns(self, values: Any, role: str) -> tuple[Column, ...]:
        """Convert values for each row of this source to columns that cover all rows of its tables."""
        table = build_role_table(values, role)
        if table.n_rows != self.n_rows:
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: [{self.n_rows}, {table.n_rows}] "
                f"in {self.name} and {role}"
            )
        if self.selection:
            latest_selected = np.maximum(np.cumsum(self.selection.get_mask(0, self.table_row_count)) - 1, 0)
            table.fields, table.n_rows = [array[latest_selected] for array in table.fields], self.table_row_count
        return list_external_columns(table)

    @property
    def default_chunk_rows(self) -> int:
        return compute_batch_size(self.n_features)

    def _iter_split_keys(self, groups: Any) -> Iterator[np.ndarray]:
        if groups is None:
            count = self.table_row_count
            return (np.arange(i, min(i + BLOCK_ROWS, count), dtype=np.uint64) for i in range(0, count, BLOCK_ROWS))
        group = groups if isinstance(groups, str | int) else self.build_external_columns(groups, "groups")[0]
        batches = replace(self.attach_groups(group), selection=None).iter_columns(lambda part: part.non_features[-1:])
        return (hash_groups(values) for _, (values,) in batches)


def _get_targets(part: Part) -> list[Column]:
    return [part.table.check_readable(target) for target in part.targets]


def _find_present(values: Values) -> np.ndarray:
    return convert_to_codes(values).codes >= 0 if values.dtype == TEXT else ~np.isnan(convert_to_numbers(values))
