"""Passing values between the coordinator and worker processes: large ones go through a private directory."""

import pickle
import uuid
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from streamsvm._utils.atomic_write import annotate_disk_full_error
from streamsvm.execution.pool import single_blas_thread
from streamsvm.version import __version__

# A pipe writes up to 4096 bytes atomically. A pool blocks forever if a worker is killed during a longer write.
_MAX_MESSAGE_BYTES = 2048


class PickleFile(NamedTuple):
    """A value in a directory that this run created, and that only its user can write."""

    path: Path

    def load_value(self) -> Any:
        with open(self.path, "rb") as file:
            return pickle.load(file)


def write_pickle_file(directory: Path, value: object) -> PickleFile:
    path = directory / uuid.uuid4().hex
    with annotate_disk_full_error(path), open(path, "wb") as file:
        pickle.dump(value, file)
    return PickleFile(path)


@lru_cache(maxsize=1)
def _load_cached_value(file: PickleFile) -> Any:
    return file.load_value()


def resolve_shared_value(value: Any) -> Any:
    """Return the value that was passed to `Backend.share_value`. A worker reads its file once."""
    return _load_cached_value(value) if isinstance(value, PickleFile) else value


def call_pickle_file(file: PickleFile) -> Any:
    return file.load_value()()


def run_task(version: str, directory: Path | None, call: Callable[[], Any]) -> Any:
    """Run `call` on a worker. A large result is written to `directory`, if there is one."""
    if version != __version__:
        raise RuntimeError(f"A worker has streamsvm {__version__}, and the run needs {version} on every worker")
    with single_blas_thread:
        result = call()
    if directory is None or len(pickle.dumps(result)) <= _MAX_MESSAGE_BYTES:
        return result
    return write_pickle_file(directory, result)


def receive_result(message: Any) -> Any:
    if not isinstance(message, PickleFile):
        return message
    result = message.load_value()
    message.path.unlink()
    return result
