"""Converting a table's raw columns to the matrix that a model takes, as its schema specifies."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from streamsvm.io.categories import CategoryEncoder, fold_spelling, normalize_category
from streamsvm.io.options import ReadOptions
from streamsvm.io.sparse import is_sparse_matrix
from streamsvm.io.stacking import stack_columns
from streamsvm.io.table import Batch, Column, MatrixColumns, Table, format_names
from streamsvm.io.text_parsing import parse_text, parse_unambiguous_text
from streamsvm.io.units import wrap_longitudes
from streamsvm.io.values import TEXT, CodedArray, Values, convert_to_codes, convert_to_numbers
from streamsvm.model.schema import DURATION, NUMBER, TIMESTAMP, Schema

MIN_ROWS_FOR_MISSING_WARNING = 10
_MAX_UNKNOWN_EXAMPLES = 5


def get_kind(dtype: np.dtype) -> str:
    return {"M": TIMESTAMP, "m": DURATION}.get(dtype.kind, NUMBER)


class FeatureEncoder:
    """Encodes the batches of one pass, and can count their missing values."""

    def __init__(self, schema: Schema, options: ReadOptions, feature_lists: Sequence[Sequence[Column]]) -> None:
        self._schema, self._options = schema, options
        self._encoders = {index: CategoryEncoder(levels) for index, levels in schema.categories.items()}
        self._unknown_levels: defaultdict[int, dict] = defaultdict(dict)
        self._missing_counts, self._row_count = np.zeros(schema.n_features, np.int64), 0
        dtypes = {
            column.dtype
            for columns in feature_lists
            for index, column in enumerate(columns[:1] if self._is_plain_matrix(columns) else columns)
            if index not in self._encoders
        }
        self._dtype = np.float32 if all(np.can_cast(dtype, np.float32) for dtype in dtypes) else np.float64

    def _is_plain_matrix(self, columns: Sequence[Column]) -> bool:
        return isinstance(columns, MatrixColumns) and not self._encoders and not self._schema.longitude_centres

    def encode_batch(self, table: Table, columns: Sequence[Column], batch: Batch) -> np.ndarray:
        if self._is_plain_matrix(columns):
            matrix = convert_to_numbers(columns[0]._replace(position=None).extract_values(batch))
            if matrix.strides[0] == matrix.itemsize and len(matrix) > matrix.shape[1] > 1:  # column-major
                return stack_columns(list(matrix.T), self._dtype)
            return np.ascontiguousarray(matrix, self._dtype)
        # Taking a column of a CSR batch would scan all its values.
        batch = {field: values.tocsc() if is_sparse_matrix(values) else values for field, values in batch.items()}
        vectors = [self._encode_column(table, index, column, batch) for index, column in enumerate(columns)]
        return stack_columns(vectors, self._dtype)

    def find_unknown_levels(self, table: Table, index: int, column: Column, batch: Batch) -> list:
        """Return the values of the categorical feature `index` that are not among its levels."""
        coded, codes = self._match_levels(table, index, column, self._decode_column(table, index, column, batch))
        return coded.levels[codes < 0].tolist()

    def _encode_column(self, table: Table, index: int, column: Column, batch: Batch) -> np.ndarray:
        values = self._decode_column(table, index, column, batch)
        if index not in self._encoders:
            numbers, centre = convert_to_numbers(values), self._schema.longitude_centres.get(index)
            return numbers if centre is None else wrap_longitudes(numbers, centre)
        coded, codes = self._match_levels(table, index, column, values)
        return coded.map_levels(np.where(codes < 0, np.nan, codes).astype(self._dtype), np.nan)

    def _decode_column(self, table: Table, index: int, column: Column, batch: Batch) -> Values:
        values, encoder = column.extract_values(batch), self._encoders.get(index)
        kind = (self._schema.temporal_kinds or {}).get(index, NUMBER)
        if column.is_text and (encoder is None or kind != NUMBER):
            values = parse_column(values, table, column, self._options, kind, self._schema.text_styles.get(index))
        elif not column.is_text and get_kind(column.dtype) != kind:
            self._check_kind(table, column, values, kind)
        return values

    def _check_kind(self, table: Table, column: Column, values: Values, expected_kind: str) -> None:
        """Only arrays, which have neither names nor column types, hold times as seconds."""
        if expected_kind == NUMBER:
            is_allowed = self._schema.temporal_kinds is None or (self._schema.names is None and table.has_types)
        else:
            is_allowed = get_kind(column.dtype) == NUMBER and not table.has_names and table.has_types
        if not is_allowed and len(levels := convert_to_codes(values).levels):
            raise ValueError(
                f"{table.name}: column {column.name!r} holds {get_kind(column.dtype)}s such as {levels[0]}, "
                f"but {expected_kind}s are expected. Convert the column to the type that it has in the training data"
            )

    def _match_levels(self, table: Table, index: int, column: Column, values: Values) -> tuple[CodedArray, np.ndarray]:
        encoder = self._encoders[index]
        coded, codes = encoder.match_levels(values)
        if coded.dtype != TEXT and len(coded.levels) and not encoder.accepts_numbers:
            raise ValueError(
                f"{table.name}: column {column.name!r} holds numbers, "
                f"but text such as {encoder.levels[0]!r} is expected"
            )
        if unknown := coded.levels[codes < 0].tolist():
            examples = self._unknown_levels[index]
            examples |= dict.fromkeys(unknown[: _MAX_UNKNOWN_EXAMPLES - len(examples)])
            if not table.has_types and encoder.is_text and not column.is_categorical:
                _check_spellings(f"{table.name}: column {column.name!r}", unknown, encoder.levels)
        return coded, codes

    def count_missing(self, X: np.ndarray) -> None:
        self._row_count += len(X)
        if np.isnan(X.min()):
            self._missing_counts += np.count_nonzero(np.isnan(X), axis=0)

    def compute_missing_fractions(self) -> dict[int, float]:
        return {index: count / self._row_count for index, count in enumerate(self._missing_counts.tolist()) if count}

    def warn_about_missing(self, source_name: str) -> None:
        """Warn about each feature that is mostly missing or unknown, unlike in training."""
        training_fractions, names = self._schema.missing_fractions, self._schema.names
        for index, fraction in self.compute_missing_fractions().items():
            examples = self._unknown_levels[index]
            baseline = (training_fractions or {}).get(index, 0.0)
            is_comparable = self._row_count >= MIN_ROWS_FOR_MISSING_WARNING and (
                training_fractions is not None or examples
            )
            if is_comparable and fraction > max(0.5, baseline + 0.25):
                values = f"unknown categories such as {format_names(examples)}" if examples else "values such as NaN"
                warnings.warn(
                    f"{source_name}: column {names[index] if names else index!r} counts as missing in {fraction:.0%} "
                    f"of the rows, against {baseline:.0%} in training. It holds {values}.",
                    UserWarning,
                    skip_file_prefixes=(__file__.removesuffix("io/encoding.py"),),
                )


def _check_spellings(label: str, unknown_levels: list[str], levels: Sequence[str]) -> None:
    level_by_key = {fold_spelling(level): level for level in levels}
    for unknown in unknown_levels:
        if level := level_by_key.get(fold_spelling(unknown)):
            raise ValueError(
                f"{label} holds {unknown!r}, but the model knows {level!r}. Use that spelling, or name the column in "
                "text_columns= to keep them distinct"
            )


def parse_column(
    values: Values, table: Table, column: Column, options: ReadOptions, kind: str = NUMBER, style: str | None = None
) -> np.ndarray:
    """Convert a column to numbers, parsing text as `kind`. The user's options override the `style` of training."""
    if values.dtype != TEXT:
        return convert_to_numbers(values)
    if kind == TIMESTAMP:
        style = options.date_format or style
    elif kind == NUMBER and options.thousands in (".", ","):
        style = f"{options.stated_decimal}{options.thousands}"
    elif kind == NUMBER and table.decimal == "," and not (style or "").startswith(","):
        style = ","
    markers = options.number_markers

    def parse_level(text: str) -> float:
        if text in markers:
            return np.nan
        with suppress(ValueError):
            return parse_text(text, kind, style or ("." if kind == NUMBER else ""))
        if style is None or (style == "," and "," in text):
            with suppress(ValueError):
                return parse_unambiguous_text(text, kind)
        remedy = {NUMBER: ", decimal= or thousands=", TIMESTAMP: " or date_format="}.get(kind, "")
        raise ValueError(
            f"{table.name}: column {column.name!r} holds text such as {text!r}, but {kind}s are expected. "
            f"Correct the data, or pass open_source na_values={remedy}"
        )

    coded = convert_to_codes(values)
    return coded.map_levels(np.array([parse_level(normalize_category(level)) for level in coded.levels]), np.nan)
