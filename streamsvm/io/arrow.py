"""Arrow arrays as column values."""

import re
from functools import cache
from typing import Any
from uuid import UUID

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.values import TEXT, CodedArray, Values, apply_mask, convert_to_text


def get_value_dtype(arrow_type: Any) -> np.dtype | None:
    """Return the type that `convert_arrow_array` gives an Arrow type, or None where it has none."""
    return _get_storage_dtype(getattr(arrow_type, "storage_type", arrow_type))


@cache
def _get_storage_dtype(arrow_type: Any) -> np.dtype | None:
    types = import_optional("pyarrow").types
    if types.is_dictionary(arrow_type):
        return get_value_dtype(arrow_type.value_type)
    if re.match(r"(large_|fixed_size_)?(string|binary)", str(arrow_type)):
        return TEXT
    if types.is_decimal(arrow_type) or types.is_null(arrow_type):
        return np.dtype(np.float64)
    if types.is_date(arrow_type):
        return np.dtype("datetime64[D]" if arrow_type.bit_width == 32 else "datetime64[ms]")
    if types.is_timestamp(arrow_type) or types.is_duration(arrow_type) or types.is_time(arrow_type):
        return np.dtype(f"{'datetime64' if types.is_timestamp(arrow_type) else 'timedelta64'}[{arrow_type.unit}]")
    if types.is_boolean(arrow_type):
        return np.dtype(bool)
    code = "f" if types.is_floating(arrow_type) else "i" if types.is_signed_integer(arrow_type) else "u"
    return (
        np.dtype(f"{code}{arrow_type.byte_width}")
        if types.is_floating(arrow_type) or types.is_integer(arrow_type)
        else None
    )


def convert_arrow_array(array: Any) -> Values:
    pa, dtype = import_optional("pyarrow"), get_value_dtype(array.type)
    assert dtype is not None
    is_uuid, array = isinstance(array.type, pa.UuidType), getattr(array, "storage", array)
    if dtype == TEXT:
        if pa.types.is_dictionary(array.type) and (len(array.dictionary) > len(array) or array.dictionary.null_count):
            array = array.dictionary_decode()
        array = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
        codes = np.ma.filled(convert_arrow_array(array.indices).astype(np.int32, copy=False), -1)  # type: ignore[union-attr]
        levels = array.dictionary.to_pylist()
        if levels and isinstance(levels[0], bytes):
            levels = [convert_to_text(UUID(bytes=level) if is_uuid else level) for level in levels]
        return CodedArray(codes, np.array(levels, TEXT))
    if pa.types.is_dictionary(array.type):
        return convert_arrow_array(array.dictionary_decode())
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # a direct cast is not correctly rounded
    if dtype.kind == "b":
        array = array.cast(pa.uint8())
    elif dtype.kind == "f" and not pa.types.is_floating(array.type):
        array = array.cast(pa.from_numpy_dtype(dtype))
    values = _view_buffer(array, dtype).astype(dtype, copy=False)
    if not array.null_count:
        return values
    missing = _view_buffer(array.is_null().cast(pa.uint8()), dtype=np.dtype(bool)).view(bool)
    if dtype.kind in "biu":
        return apply_mask(values, missing)
    return np.where(missing, np.array("NaN" if dtype.kind == "f" else "NaT").astype(dtype), values)


def take_arrow_rows(array: Any, indices: np.ndarray) -> Any:
    pa = import_optional("pyarrow")
    is_view = pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)  # which `take` lacks
    return array.cast(pa.large_binary()).take(indices).cast(array.type) if is_view else array.take(indices)


def _view_buffer(array: Any, dtype: np.dtype) -> np.ndarray:
    """View the stored numbers, nulls included. `to_numpy` would import pandas, which takes 65 MiB."""
    stored = np.dtype(f"{dtype.kind if dtype.kind in 'fu' else 'i'}{array.type.byte_width}")
    return np.frombuffer(array.buffers()[1] or b"", stored, len(array), array.offset * stored.itemsize)
