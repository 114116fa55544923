"""Stage checkpoints. A resumed run reuses them, even on a processor that rounds differently."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import IntEnum
from typing import Any, get_args, get_type_hints

import numpy as np
import xxhash

from streamsvm.execution.work_directory import CheckpointStore, RecordStore

_NONE_SUFFIX = ".is_none"  # None is stored explicitly, to distinguish it from a missing field


class Stage(IntEnum):
    ENCODING = 0
    LAYOUT = 1
    TUNING = 2
    REFIT_STATE = 3


def load_or_compute_checkpoint[Value](
    store: CheckpointStore, stage: Stage, value_type: type[Value], compute: Callable[[], Value]
) -> Value:
    """Compute a value once per run: a (nested) named tuple or dataclass of arrays, numbers and strings."""
    if stage in store.stages:
        return load_checkpoint(store.stages, stage, value_type)
    arrays = dict(_flatten_fields(compute()))
    if store.resumable:
        store.stages.commit_arrays(stage, arrays)
    return _rebuild_fields(value_type, arrays)  # as on resume: NumPy and Python scalars promote differently


def save_checkpoint(records: RecordStore, stage: Stage, value: object) -> None:
    records.commit_arrays(stage, dict(_flatten_fields(value)))


def load_checkpoint[Value](records: RecordStore, stage: Stage, value_type: type[Value]) -> Value:
    return _rebuild_fields(value_type, records.read_arrays(stage))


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
    elif value is None:
        yield path + _NONE_SUFFIX, np.empty(0)
    else:
        yield path, np.asarray(value)


def _rebuild_fields(value_type: Any, arrays: Mapping[str, np.ndarray], path: str = "value") -> Any:
    if path + _NONE_SUFFIX in arrays:
        return None
    if _has_fields(value_type):
        return value_type(
            **{
                name: _rebuild_fields(hint, arrays, f"{path}.{name}")
                for name, hint in get_type_hints(value_type).items()
            }
        )
    if (array := arrays.get(path)) is None:
        raise ValueError(
            f"The checkpoint in work_dir has no field {path!r}, so another build of streamsvm wrote it. "
            "Set work_dir to an empty directory."
        )
    if np.ndarray in (value_type, *get_args(value_type)):
        return array
    return tuple(array.tolist()) if array.ndim else array.item()
