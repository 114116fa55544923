"""Atomic, durable file replacement: a crash leaves either the old file or the complete new one."""

import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ZARR_METADATA_NAMES = ("zarr.json", ".zgroup")  # in the root of a store of version 3 and 2
# NFS without a lock daemon, Lustre without the flock option, and the kernel's ENOTSUPP, which Cray's DVS returns.
LOCK_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
_SYNC_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
# A directory may also be writable but not readable, or require a writable descriptor for fsync.
_DIRECTORY_SYNC_REFUSED_ERRNOS = {errno.EACCES, errno.EPERM, errno.EBADF}


@contextmanager
def replace_file_atomically(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. Its file or Zarr store replaces `path` on success."""
    target = resolve_target(path)
    partial, previous = get_sidecar_path(target, "partial"), get_sidecar_path(target, "previous")
    with annotate_disk_full_error(target), hold_file_lock(get_sidecar_path(target, "lock")):
        _remove_path(partial)
        try:
            yield partial
            for written_path in (*partial.rglob("*"), partial):
                sync_path(written_path)
            if target.exists():
                shutil.copymode(target, partial)
                if partial.is_dir():  # rename cannot replace a directory that has entries
                    _remove_path(previous)
                    os.replace(target, previous)
            os.replace(partial, target)
            sync_path(target.parent)
            _remove_path(previous)
        finally:
            _remove_path(partial)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def resolve_target(path: str | os.PathLike) -> Path:
    """Return the file that writing to `path` replaces. Raise if it cannot be replaced, before any work is done."""
    if isinstance(path, str) and "://" in path:
        raise ValueError("The output must be a local path, not a URL")  # which is not repeated: it may hold a password
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The directory does not exist", str(target.parent))
    if target.suffix.lower() == ".zarr" and any((target / name).is_file() for name in ZARR_METADATA_NAMES):
        return target
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Expected a file name, got a directory", str(target))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", str(target))
    return target


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return `.{path.name}.streamsvm-{suffix}` in the directory of `path`.

    The name is deterministic, so a restarted process finds the same file.
    """
    return path.with_name(f".{path.name}.streamsvm-{suffix}")


@contextmanager
def hold_file_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock file, and remove it afterwards. Without file locks, the file's existence is the lock."""
    from filelock import FileLock, SoftFileLock  # deferred, to shorten the start-up of a server

    if not supports_file_locks(path.parent):
        with SoftFileLock(path, timeout=timeout):  # removes its file, and that of a killed process on this host
            yield
        return
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def supports_file_locks(directory: Path) -> bool:
    """filelock's own fallback covers only ENOSYS."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in LOCK_UNSUPPORTED_ERRNOS
    return True


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file to disk, if its file system supports fsync. Write errors such as EIO are raised."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED_ERRNOS:
            raise


def sync_path(path: str | os.PathLike) -> None:
    """Flush a file, or the entries of a directory, to disk, if the file system permits it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _DIRECTORY_SYNC_REFUSED_ERRNOS or not os.path.isdir(path):
            raise


@contextmanager
def annotate_disk_full_error(path: Path) -> Iterator[None]:
    """Add `path` to an OSError caused by a full disk, a quota or a file size limit."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        code = _get_errno(error)
        if code not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = error.strerror if isinstance(error, OSError) and error.filename else os.strerror(code)
        raise OSError(code, message, str(path)) from error


def _get_errno(error: Exception) -> int | None:
    """When a write fails, closing the file fails too, and h5py reports that as a RuntimeError."""
    match = re.search(r"errno = (\d+)", str(error))
    return getattr(error, "errno", None) or (int(match[1]) if match else None)


def format_size(n_bytes: int) -> str:
    import bitmath  # deferred, to shorten the start-up of a server

    return bitmath.Byte(n_bytes).best_prefix(bitmath.SI).format("{value:.4g} {unit}")


def require_space(directory: str | os.PathLike, n_bytes: int) -> None:
    """Raise unless the file system of `directory`, which need not exist yet, has `n_bytes` free."""
    absolute = Path(directory).absolute()
    free_bytes = shutil.disk_usage(next(path for path in (absolute, *absolute.parents) if path.exists())).free
    if free_bytes < n_bytes:
        message = f"Not enough disk space: {format_size(n_bytes)} needed, {format_size(free_bytes)} free"
        raise OSError(errno.ENOSPC, message, str(directory))
