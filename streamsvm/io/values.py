"""The values of one column: a NumPy array, masked where an integer is missing, or codes into distinct values."""

import datetime
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

TEXT = np.dtype(object)


@dataclass(frozen=True)
class CodedArray:
    """Row i holds `levels[codes[i]]`, or is missing if its code is -1."""

    codes: np.ndarray
    levels: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.levels.dtype

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> CodedArray:
        return CodedArray(self.codes[rows], self.levels)

    def map_levels(self, level_values: np.ndarray, missing: Any) -> np.ndarray:
        """Return the entry of `level_values` for each row's level."""
        return np.append(level_values, np.array([missing], level_values.dtype)).take(self.codes)

    def count_levels(self) -> np.ndarray:
        return np.bincount(self.codes.astype(np.intp) + 1, minlength=len(self.levels) + 1)[1:]

    def select_levels(self, mask: np.ndarray) -> CodedArray:
        """Keep the levels where `mask` is true. Rows of other levels become missing."""
        if mask.all():
            return self
        return CodedArray(self.map_levels(np.where(mask, np.cumsum(mask) - 1, -1), -1), self.levels[mask])


type Values = np.ndarray | CodedArray


def convert_to_codes(values: Values) -> CodedArray:
    """Convert a column to codes into the levels that occur. NaN and empty text are missing."""
    if not isinstance(values, CodedArray):
        is_present = ~np.ma.getmaskarray(values)
        codes = np.full(len(values), -1, np.intp)
        levels, codes[is_present] = np.unique(np.ma.getdata(values)[is_present], return_inverse=True)
        values = CodedArray(codes, levels)
    is_valid = values.levels != "" if values.dtype == TEXT else values.levels == values.levels
    return values.select_levels(is_valid & (values.count_levels() > 0))


def convert_to_array(values: Values) -> np.ndarray:
    """Expand codes. Missing text is None, and other missing values are masked."""
    if not isinstance(values, CodedArray):
        return values
    if values.dtype == TEXT:
        return values.map_levels(values.levels, None)
    return apply_mask(values.map_levels(values.levels, 0), values.codes < 0)


def apply_mask(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    return np.ma.MaskedArray(values, is_missing) if is_missing.any() else values


def mask_markers(values: Values, markers: frozenset) -> Values:
    """Make the values missing that equal one of the texts or numbers `markers`."""
    if isinstance(values, CodedArray):
        levels = (level.strip() if isinstance(level, str) else level for level in values.levels.tolist())
        return values.select_levels(np.array([level not in markers for level in levels], bool))
    numbers = [marker for marker in markers if not isinstance(marker, str) and values.dtype.kind in "iuf"]
    return apply_mask(values, np.any([np.ma.getdata(values) == number for number in numbers], axis=0))


def convert_to_numbers(values: Values) -> np.ndarray:
    """Convert a column that is not text to numbers: times to seconds, and missing values to NaN."""
    array = convert_to_array(values)
    if isinstance(array, np.ma.MaskedArray):
        return np.where(array.mask, np.nan, convert_to_numbers(array.data))
    if array.dtype.kind == "M":
        array = array - np.datetime64(0, "s")
    return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array


def factorize_items(items: list, code_by_item: dict) -> np.ndarray:
    """Return the code of each item, after adding new items to `code_by_item`."""
    for item in dict.fromkeys(items):
        code_by_item.setdefault(item, len(code_by_item))
    return np.fromiter(map(code_by_item.__getitem__, items), np.int32, len(items))


def convert_objects(objects: Any, block_size: int = 1 << 16) -> Values:
    """Convert a sliceable vector of Python objects to numbers or times if all are of that type, else to text."""
    code_by_item: dict = {}
    blocks = (objects[start : start + block_size] for start in range(0, max(len(objects), 1), block_size))
    lists = (block.tolist() if isinstance(block, np.ndarray) else block.to_list() for block in blocks)
    codes = np.concatenate([factorize_items(items, code_by_item) for items in lists])
    return convert_coded_objects(codes, list(code_by_item))


def convert_coded_objects(codes: np.ndarray, items: list) -> Values:
    """Like `convert_objects`, for the objects `items[codes]`. The code -1 is a missing value."""
    is_present = np.array([not is_missing(item) for item in items], bool)
    present = CodedArray(codes, np.fromiter(items, TEXT, len(items))).select_levels(is_present)
    values = CodedArray(present.codes, _infer_array(present.levels.tolist()))
    return values if values.dtype == TEXT else convert_to_array(values)


def _infer_array(items: list) -> np.ndarray:
    if all(isinstance(item, Number | np.bool_) and not isinstance(item, np.timedelta64) for item in items):
        array = np.array(items)
        return array.astype(np.float64) if array.dtype == TEXT else array
    if not isinstance(items[0], str):
        times = [_convert_time(item) for item in items]
        for time_type, dtype in ((np.datetime64, "datetime64[us]"), (np.timedelta64, "timedelta64[us]")):
            if all(isinstance(time, time_type) for time in times):
                return np.array(times, dtype)
    items = [float(item) if isinstance(item, np.floating) else item for item in items]
    return np.array(list(map(convert_to_text, items)), TEXT)


def convert_to_text(item: Any) -> str:
    """Invalid bytes stay visible and distinct; an error would make the data unusable."""
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)


def _convert_time(item: Any) -> Any:
    match getattr(item, "start_time", item):  # a pandas Period
        case datetime.datetime() as time if time.tzinfo:
            return np.datetime64(time.astimezone(datetime.UTC).replace(tzinfo=None), "us")
        case datetime.date() as time:
            return np.datetime64(time, "us")
        case datetime.time() as time:
            return np.timedelta64(datetime.datetime.combine(datetime.date.min, time, None) - datetime.datetime.min)
        case datetime.timedelta() as time:
            return np.timedelta64(time, "us")
    return item


def is_missing(item: Any) -> bool:
    differs = item != item  # for pandas' NA this is NA again, which has no truth value
    return item is None or not isinstance(differs, bool | np.bool_) or bool(differs)
