"""Decoders from the way a format stores a column to its values."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from streamsvm.io.table import Column, describe_dtype_error
from streamsvm.io.values import TEXT, CodedArray, Values, convert_to_array, factorize_items

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


@dataclass(frozen=True)
class TextDecoder:
    """Strings of fixed or variable length, or a matrix with one character in each cell."""

    encoding: str = "utf-8"
    missing: str = ""

    def __call__(self, raw: np.ndarray) -> CodedArray:
        padding = " " if raw.ndim == 2 else ""
        if raw.ndim == 2:
            raw = np.ascontiguousarray(raw).view(f"V{raw.shape[1] * raw.itemsize}")[:, 0]
        code_by_item: dict = {}
        codes = factorize_items(raw.tolist(), code_by_item)
        levels = np.array([self._decode_item(item).rstrip(padding) for item in code_by_item], TEXT)
        return CodedArray(codes, levels).select_levels((levels != self.missing) & (levels != ""))

    def _decode_item(self, item: bytes | str) -> str:
        text = item.decode(self.encoding, "backslashreplace") if isinstance(item, bytes) else item
        return text.partition("\0")[0]


@dataclass(frozen=True, eq=False)
class CodeDecoder:
    """Integer codes into levels; negative if missing."""

    levels: np.ndarray
    label: str

    def __call__(self, raw: np.ndarray) -> CodedArray:
        if len(raw) and int(raw.max()) >= len(self.levels):
            raise ValueError(f"{self.label} holds the code {raw.max()}, but has only {len(self.levels)} categories")
        return CodedArray(np.maximum(raw.astype(np.intp), -1), self.levels)


@dataclass(frozen=True, eq=False)
class EnumDecoder:
    """Integers that stand for names. Any other integer is missing."""

    value_by_name: dict[str, int]

    def __call__(self, raw: np.ndarray) -> CodedArray:
        name_by_value = {int(value): name for name, value in self.value_by_name.items()}
        values, codes = np.unique(np.ma.getdata(raw), return_inverse=True)
        return CodedArray(codes, np.array([name_by_value.get(value, "") for value in values.tolist()], TEXT))


@dataclass(frozen=True)
class CastDecoder:
    dtype: np.dtype
    offset: int = 0

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        return (raw + self.offset if self.offset else raw).astype(self.dtype)


@dataclass(frozen=True)
class PeriodDecoder:
    """The ordinals of pandas periods, decoded to the time at which each starts."""

    unit: str
    step: int = 1
    offset: int = 0

    def __call__(self, raw: Values) -> np.ndarray:
        not_a_time = np.iinfo(np.int64).min
        ordinals = np.ma.filled(convert_to_array(raw), not_a_time)
        ticks = np.where(ordinals == not_a_time, not_a_time, ordinals * self.step + self.offset)
        return ticks.astype(f"datetime64[{self.unit}]").astype("datetime64[us]")


def decode_periods(column: Column, unit: str, anchor: int | str | None = None) -> Column:
    """Read `column` as periods of a pandas frequency. `anchor` is the last month (1-12) or weekday (0 is Sunday)."""
    if isinstance(anchor, str):
        anchor = _MONTHS.index(anchor) + 1 if anchor in _MONTHS else _WEEKDAYS.index(anchor)
    if unit in ("Y", "A", "Q"):
        decoder = PeriodDecoder("M", 3 if unit == "Q" else 12, (anchor or 12) - 12)
    elif unit == "W":
        decoder = PeriodDecoder("D", 7, (anchor or 0) - 10)
    elif unit in ("M", "D", "h", "min", "s", "ms", "us", "ns"):
        decoder = PeriodDecoder(unit.removesuffix("in"))
    else:
        return column._replace(error=f"holds periods of frequency {unit!r}: convert them with to_timestamp()")
    return column._replace(dtype=np.dtype("datetime64[us]"), decode=decoder)


def build_column(name: str, dtype: np.dtype, field: Hashable) -> Column:
    """Return a column of a NumPy type. h5py describes strings and enums in the type's metadata."""
    metadata = dict(dtype.metadata or {})
    if dtype.kind in "SU" or metadata.get("vlen") in (str, bytes):
        return Column(name, TEXT, field, decode=TextDecoder())
    if set(enum := metadata.get("enum", ())) == {"FALSE", "TRUE", "NA"}:  # hdf5r's logical
        return Column(name, dtype, field, missing_markers=frozenset([enum["NA"]]))
    if enum:
        return Column(name, TEXT, field, decode=EnumDecoder(enum), is_categorical=True)
    if dtype == TEXT:
        return Column(name, TEXT, field, error="holds references or lists, which are neither numbers nor text")
    return Column(name, dtype.newbyteorder("="), field, error=describe_dtype_error(dtype))


def build_member_columns(name: str, dtype: np.dtype, field: Hashable) -> tuple[Column, ...]:
    """Return one column, or one for each entry if `dtype` is a vector."""
    if dtype.ndim != 1:
        return (build_column(name, dtype, field),)
    column = build_column(name, dtype.base, field)
    return tuple(column._replace(name=f"{name}_{index}", position=index) for index in range(dtype.shape[0]))


def build_record_columns(dtype: np.dtype, field: Hashable) -> tuple[Column, ...]:
    members = ((name, build_member_columns(name, dtype[name], field)) for name in dtype.names or ())
    return tuple(column._replace(member=name) for name, columns in members for column in columns)
