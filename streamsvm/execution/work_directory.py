"""Storage for a run's shards and checkpoints: a directory per run, or memory."""

import errno
import io
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from streamsvm._utils.atomic_write import (
    annotate_disk_full_error,
    format_size,
    hold_file_lock,
    require_space,
    sync_path,
)
from streamsvm.execution.journal import Journal, encode_header
from streamsvm.execution.shards import FileShard, MemoryShard, Shard
from streamsvm.io.text_cache import get_disk_temp_directory

CHECKPOINT_VERSION = 4
"""Part of each run's directory name. Increment it when a file or field in that directory changes name or meaning."""

_SCRATCH_SUFFIX = ".scratch"  # marks files that a resumed run does not need


class RecordStore:
    """Committed results by integer key."""

    def __init__(self) -> None:
        self._records: dict[int, Any] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._records

    def commit_records(self, payloads: Records) -> None:
        assert not isinstance(payloads, ResultFile)  # only a store on disk has a directory for workers to write to
        self._records.update(payloads)

    def read_record(self, key: int) -> bytes:
        return self._records[key]

    def get_size(self, key: int) -> int:
        return len(self._records[key])

    def commit_arrays(self, key: int, arrays: Mapping[str, Any]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        self.commit_records({key: buffer.getvalue()})

    def read_arrays(self, key: int) -> dict[str, np.ndarray]:
        return dict(np.load(io.BytesIO(self.read_record(key)), allow_pickle=False))


class _JournalRecordStore(RecordStore):
    def __init__(self, journal: Journal, durable: bool) -> None:
        self._journal, self._durable = journal, durable
        self._records = {key: (offset, size) for key, offset, size in journal.records()}

    def commit_records(self, payloads: Records) -> None:
        if isinstance(payloads, ResultFile):
            for key, offset, size in self._journal.append_file(payloads.path, payloads.sizes):
                self._records[key] = offset, size
            payloads.path.unlink()
        else:
            for key, payload in payloads.items():
                self._records[key] = self._journal.append(key, payload, sync=False), len(payload)
        if self._durable:
            self._journal.sync_to_disk()

    def read_record(self, key: int) -> bytes:
        return self._journal.read(*self._records[key])

    def get_size(self, key: int) -> int:
        return self._records[key][1]


class CheckpointStore:
    """The records and shards of one run. This base class keeps them in memory."""

    directory: Path | None = None
    resumable = False

    def __init__(self) -> None:
        self.stages = self.open_records("stages")

    def open_records(self, name: str) -> RecordStore:
        return RecordStore()

    def open_shard(self, name: str, width: int) -> Shard:
        return MemoryShard(0, width)

    def require_space(self, n_bytes: int) -> None:
        """An in-memory store needs no disk space."""


class _DiskCheckpointStore(CheckpointStore):
    directory: Path

    def __init__(self, directory: Path, resumable: bool, exit_stack: ExitStack) -> None:
        self.directory, self.resumable, self._exit_stack = directory, resumable, exit_stack
        self._open_stores: dict[str, RecordStore] = {}
        self._remove_scratch()
        exit_stack.callback(self._remove_scratch)
        super().__init__()

    def _remove_scratch(self) -> None:
        for path in self.directory.glob(f"*{_SCRATCH_SUFFIX}"):
            path.unlink(missing_ok=True)

    def open_records(self, name: str) -> RecordStore:
        if name not in self._open_stores:  # a journal has one writer
            journal = self._exit_stack.enter_context(Journal(self.directory / f"{name}.journal"))
            self._open_stores[name] = _JournalRecordStore(journal, self.resumable)
        return self._open_stores[name]

    def open_shard(self, name: str, width: int) -> Shard:
        return FileShard(self.directory / f"{name}.rows", width)

    def require_space(self, n_bytes: int) -> None:
        require_space(self.directory, n_bytes)


@contextmanager
def open_checkpoint_store(
    work_dir: str | os.PathLike | None, fingerprint: str, in_memory: bool
) -> Iterator[CheckpointStore]:
    """Open the store of `fingerprint`. Each fingerprint has its own directory, so stale results are never read."""
    if in_memory:
        yield CheckpointStore()
        return
    with ExitStack() as stack:
        if work_dir is None:
            directory = stack.enter_context(create_temp_directory(get_disk_temp_directory()))
        else:
            directory = stack.enter_context(_lock_run_directory(create_run_directory(work_dir, fingerprint)))
        yield _DiskCheckpointStore(directory, work_dir is not None, stack)


@contextmanager
def report_disk_usage(work_dir: str | os.PathLike | None, max_disk_bytes: int) -> Iterator[None]:
    """Add the run's peak disk usage, and what to do, to the error for a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = (
            "Set work_dir to a directory on a larger disk" if work_dir is None else "Free disk space and call fit again"
        )
        message = f"{error.strerror}. The whole run needs up to {format_size(max_disk_bytes)}. {advice}"
        raise OSError(error.errno, message, error.filename) from error


@contextmanager
def open_run_with_records(work_directory: Path, name: str) -> Iterator[RecordStore | None]:
    """Open the records `name` of the run that has them, whatever its fingerprint. Yield None if no run does."""
    if not (path := max(work_directory.glob(f"streamsvm-v*/{name}.journal"), default=None)):
        yield None
        return
    with _lock_run_directory(path.parent), Journal(path) as journal:
        yield _JournalRecordStore(journal, durable=True)


def create_run_directory(work_dir: str | os.PathLike, name: str) -> Path:
    """Create a private subdirectory of `work_dir`."""
    directory = resolve_work_directory(work_dir) / f"streamsvm-v{CHECKPOINT_VERSION}-{name}"
    directory.mkdir(mode=0o700, exist_ok=True)
    sync_path(directory.parent)
    return directory


def resolve_work_directory(work_dir: str | os.PathLike | None) -> Path:
    return get_disk_temp_directory() if work_dir is None else Path(work_dir).expanduser().absolute()


def create_work_directory(work_dir: str | os.PathLike | None) -> None:
    """Create `work_dir` and check that it is writable, so that a wrong path fails before the data is read."""
    if work_dir is None:
        return
    directory = resolve_work_directory(work_dir)
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing_directories:
        sync_path(path.parent)
    tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def _lock_run_directory(directory: Path) -> Iterator[Path]:
    """Lock one run's subdirectory only, so that runs with other fingerprints share `work_dir`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_file_lock(directory / ".lock", timeout=0))
        except Timeout:
            raise RuntimeError(
                f"Another run is using work_dir {directory.parent} with the same data and parameters: "
                "wait for it to finish, or set another work_dir"
            ) from None
        yield directory


@contextmanager
def create_temp_directory(temp_root: Path) -> Iterator[Path]:
    """Create a private directory, locked while in use. Remove unlocked ones, which killed runs left."""
    prefix = f"streamsvm-{socket.gethostname().replace('.', '-')}-{os.getuid()}-"  # a lock may not reach other hosts
    for lock in temp_root.glob(f"{prefix}{'[0-9a-f]' * 32}.lock"):
        with suppress(OSError):  # Timeout is one
            if lock.lstat().st_uid == os.getuid():
                with hold_file_lock(lock, timeout=0):
                    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    directory = temp_root / f"{prefix}{uuid.uuid4().hex}"
    with hold_file_lock(directory.with_suffix(".lock")):
        try:
            directory.mkdir(mode=0o700)
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def create_scratch_shard(directory: Path | None, n_rows: int, width: int) -> Shard:
    """The name is unique, because a cluster may still run a task of an interrupted fit, or run one task twice."""
    return MemoryShard(n_rows, width) if directory is None else FileShard(_create_scratch_path(directory), width)


def _create_scratch_path(directory: Path) -> Path:
    return directory / f"{uuid.uuid4().hex}{_SCRATCH_SUFFIX}"


@dataclass(frozen=True)
class ResultFile:
    """Records that a worker wrote to a file, in the journal's encoding. Committing them removes the file."""

    path: Path
    sizes: dict[int, int]  # by key, in the file's order

    def __len__(self) -> int:
        return len(self.sizes)


type Records = Mapping[int, bytes] | ResultFile


def write_result_file(directory: Path, records: Iterable[tuple[int, bytes]]) -> ResultFile:
    path, sizes = _create_scratch_path(directory), {}
    with annotate_disk_full_error(path), open(path, "wb") as file:
        for key, payload in records:
            file.write(encode_header(key, payload))
            sizes[key] = file.write(payload)
    return ResultFile(path, sizes)
