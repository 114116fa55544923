"""Options that control how files are read."""

import codecs
import re
from dataclasses import dataclass, replace

from streamsvm.model.schema import Schema

type Key = str | int  # a column's name or index

MISSING_TEXT = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
MISSING_NUMBER = ("na", "n.a.", "#NA", "NAN", "Null", "None", "none", "NaT", "missing", "?", ".", "-", "--", "–", "—")
_STORED_OPTIONS = (
    "na_values",
    "zero_based",
    "default_header",
    "default_decimal",
    "transposed",
    "row_dimensions",
    "column_dimensions",
)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `open_source` that readers use, followed by what the target and a model's schema imply."""

    X: str | None = None
    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    na_values: tuple[str, ...] | None = None
    text_columns: tuple[Key, ...] = ()
    zero_based: bool | None = None
    allow_fill_rows: bool = False

    target: str | None = None
    default_header: bool | None = None  # used where the file is ambiguous
    default_decimal: str | None = None
    transposed: bool | None = None  # of an HDF5 matrix whose orientation the target decided
    row_dimensions: tuple[str, ...] | None = None  # of a grid: those of the target
    column_dimensions: tuple[str, ...] | None = None  # of a grid: those that the target lacks
    decodes_times: bool = True  # False for format-1 models, which were trained on netCDF's stored numbers
    feature_names: tuple[str, ...] | None = None
    column_count: int | None = None  # that a model expects in a table without names

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ','; got {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'", "\u00a0") or (self.thousands or "") == self.decimal:
            raise ValueError(f"thousands must be one of , . ' or a space, and not the decimal; got {self.thousands!r}")
        if self.date_format is not None and "%" not in self.date_format:
            raise ValueError(f"date_format must be a strptime format such as '%d/%m/%Y'; got {self.date_format!r}")
        for name in ("header", "zero_based"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True, False or None; got {getattr(self, name)!r}")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is not the name of a Python codec") from None

    @property
    def stated_decimal(self) -> str | None:
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def number_markers(self) -> frozenset[str]:
        """The spellings of a missing value among numbers or times."""
        return frozenset(("", *(MISSING_TEXT + MISSING_NUMBER if self.na_values is None else self.na_values)))

    @property
    def missing_numbers(self) -> list[float]:
        """The numbers among `na_values`, which are missing in any spelling: -999 as well as -999.0."""
        return [float(value) for value in self.na_values or () if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value)]

    def get_missing_markers(self, has_types: bool, levels: tuple | None = None) -> frozenset:
        """The usual spellings apply only to text files, and not to a model's `levels`, such as Namibia's NA."""
        if self.na_values is None:
            return frozenset(() if has_types else MISSING_TEXT).difference(levels or ())
        return frozenset((*self.na_values, *self.missing_numbers))

    def apply_schema(self, schema: Schema) -> ReadOptions:
        """Fill the options that the user left unset with those of training."""
        stored: dict = {name: schema.read_options.get(name) for name in _STORED_OPTIONS if getattr(self, name) is None}
        column_count = None if schema.names else schema.column_count or schema.n_features
        stored["decodes_times"] = schema.temporal_kinds is not None
        stored["target"] = self.target or (schema.target if isinstance(schema.target, str) else None)
        return replace(self, **stored, feature_names=schema.names, column_count=column_count)
