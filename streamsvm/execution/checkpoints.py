"""Storing a stage's result without pickle: nested named tuples, dataclasses and tuples of arrays, numbers and text."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import xxhash

from streamsvm.execution.work_directory import RecordStore

_NONE_SUFFIX = ".is_none"  # None is stored explicitly, to distinguish it from a missing field
_LENGTH_SUFFIX = ".length"


def save_checkpoint(records: RecordStore, key: int, value: object) -> None:
    records.commit_arrays(key, dict(_flatten_fields(value)))


def load_checkpoint[Value](records: RecordStore, key: int, value_type: type[Value]) -> Value:
    return _rebuild_fields(value_type, records.read_arrays(key))


def normalize_value[Value](value: Value, value_type: type[Value]) -> Value:
    """Return `value` as a checkpoint would: NumPy's scalars and Python's promote differently."""
    return _rebuild_fields(value_type, dict(_flatten_fields(value)))


def compute_digest(*values: object) -> str:
    state = xxhash.xxh3_64()
    for value in values:
        for name, array in _flatten_fields(value):
            state.update(name.encode() + array.tobytes())
    return state.hexdigest()


def _has_fields(value_type: Any) -> bool:
    return is_dataclass(value_type) or hasattr(value_type, "_fields")


def _flatten_fields(value: Any, path: str = "value") -> Iterator[tuple[str, np.ndarray]]:
    if _has_fields(type(value)):
        for name in type(value).__annotations__:
            yield from _flatten_fields(getattr(value, name), f"{path}.{name}")
    elif isinstance(value, tuple):
        yield path + _LENGTH_SUFFIX, np.array(len(value))
        for index, item in enumerate(value):
            yield from _flatten_fields(item, f"{path}.{index}")
    elif value is None:
        yield path + _NONE_SUFFIX, np.empty(0)
    else:
        yield path, np.asarray(value)


def _rebuild_fields(value_type: Any, arrays: Mapping[str, np.ndarray], path: str = "value") -> Any:
    if path + _NONE_SUFFIX in arrays:
        return None
    if isinstance(value_type, UnionType):
        (value_type,) = set(get_args(value_type)) - {NoneType}
    if _has_fields(value_type):
        hints = _get_field_types(value_type)
        return value_type(**{name: _rebuild_fields(hint, arrays, f"{path}.{name}") for name, hint in hints.items()})
    is_tuple = get_origin(value_type) is tuple
    if (array := arrays.get(path + _LENGTH_SUFFIX * is_tuple)) is None:
        raise ValueError(
            f"The checkpoint in work_dir has no field {path!r}, so another build of streamsvm wrote it. "
            "Set work_dir to an empty directory."
        )
    if is_tuple:
        return tuple(_rebuild_fields(get_args(value_type)[0], arrays, f"{path}.{k}") for k in range(int(array)))
    return array if value_type is np.ndarray else array.item()


_get_field_types = cache(get_type_hints)
