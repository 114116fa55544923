"""Where a file is: on a local path, or behind a URL that fsspec reads."""

import errno
import glob
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from streamsvm._utils.optional_imports import import_optional

_PUBLIC_OPTIONS = ("anon", "endpoint_url", "region_name", "use_ssl", "requester_pays")
_MAX_SINGLE_REQUEST_BYTES = 4 << 20
# A login, whose password may contain a slash, or a query. Any other @ is part of a file name.
_URL_SECRETS = re.compile(r"(?<=://)(?:[^/@]*|[^/:@]*:(?!\d+/)[^@]*)@|\?.*")


@dataclass(frozen=True)
class LocalFile:
    name: str  # as the user wrote it
    path: Path  # absolute
    has_credentials = False

    @property
    def absolute_name(self) -> str:
        return os.path.normpath(self.path)

    def open(self) -> IO[bytes]:
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{self.name} is a pipe or a device, which cannot be read twice: save the data to a file")
        return self.path.open("rb")

    def is_directory(self) -> bool:
        return self.path.is_dir()

    def contains(self, name: str) -> bool:
        return (self.path / name).exists()

    def find_matches(self) -> list[Location]:
        """Return this file or directory, or those that match it as a glob pattern."""
        return [self] if self.path.exists() else list(map(parse_path, glob.glob(self.name, recursive=True)))

    def list_files(self) -> list[Location]:
        return [parse_path(path) for path in Path(self.name).rglob("*") if path.is_file()]

    def report_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class RemoteFile:
    name: str  # the URL without credentials
    key: str = field(repr=False)  # its path in `file_system`
    file_system: Any = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    path = None

    @property
    def absolute_name(self) -> str:
        return self.name

    @property
    def has_credentials(self) -> bool:
        return bool(self.secrets)

    def open(self) -> IO[bytes]:
        with self.report_errors():
            if (size := self.file_system.size(self.key)) is None:
                raise OSError("the server states no size, so an incomplete transfer would go unnoticed")
            cache_type = "all" if size <= _MAX_SINGLE_REQUEST_BYTES else "none"
            return _CheckedReader(self.file_system.open(self.key, cache_type=cache_type, size=size), size, self)  # type: ignore[return-value]

    def is_directory(self) -> bool:
        with self.report_errors():  # HTTP has no directories
            return self.name.endswith(".zarr") or (
                not self.name.startswith("http") and self.file_system.isdir(self.key)
            )

    def contains(self, name: str) -> bool:
        with self.report_errors():
            return self.file_system.exists(f"{self.key}/{name}")

    def find_matches(self) -> list[Location]:
        with self.report_errors():
            return list(map(self._locate_key, self.file_system.glob(self.key))) if glob.has_magic(self.name) else [self]

    def list_files(self) -> list[Location]:
        with self.report_errors():
            return [self._locate_key(key) for key in self.file_system.find(self.key) if not key.endswith("/")]

    def _locate_key(self, key: str) -> Location:
        return replace(self, name=_URL_SECRETS.sub("", self.file_system.unstrip_protocol(key)), key=key)

    def report_errors(self) -> AbstractContextManager[None]:
        return _hide_secrets(self.name, self.secrets)


type Location = LocalFile | RemoteFile


class _CheckedReader(io.RawIOBase):
    """Raises on a short read, which a parser would take for the end of the file."""

    def __init__(self, file: Any, size: int, location: RemoteFile) -> None:
        self._file, self._size, self._location = file, size, location

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._location.report_errors():
            return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        expected_count = max(0, min(len(buffer), self._size - self._file.tell()))
        with self._location.report_errors():
            if (count := self._file.readinto(buffer)) < expected_count:
                raise OSError(f"the connection gave {count:,} of {expected_count:,} requested bytes")
        return count


@contextmanager
def _hide_secrets(name: str, secrets: tuple[str, ...]) -> Iterator[None]:
    """Raise any error as an OSError that names the file. The original is dropped, as it may quote the URL."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        for secret in sorted(secrets, key=len, reverse=True):
            cause = cause.replace(secret, "***")
        code = {"FileNotFoundError": errno.ENOENT, "PermissionError": errno.EACCES}.get(type(error).__name__, errno.EIO)
        raise OSError(code, f"{name} cannot be read: {cause}") from None


def parse_path(path: str | os.PathLike) -> LocalFile:
    expanded = Path(path).expanduser()
    return LocalFile(str(expanded), expanded.absolute())


def parse_location(item: str | os.PathLike, storage_options: Mapping[str, Any] | None) -> Location:
    if not isinstance(item, str) or "://" not in item:
        return parse_path(item)
    if item.startswith("file://"):
        return parse_path(Path.from_uri(item))
    url, options = item.rstrip("/"), dict(storage_options or {})
    name, secrets = _URL_SECRETS.sub("", url), [*_list_url_secrets(url), *_list_option_secrets(options)]
    if url.startswith("s3://"):
        import_optional("s3fs", "Reading from S3")
        if "endpoint_override=" in url:  # s3fs would ignore it, and contact AWS
            raise ValueError(f"{name}: pass the server as storage_options={{'endpoint_url': ...}}, not in the URL")
        if login := re.fullmatch(r"s3://([^:/]+):([^@]+)@(.*)", url):  # pyarrow's notation, which s3fs lacks
            url, options = f"s3://{login[3]}", options | {"key": unquote(login[1]), "secret": unquote(login[2])}
    with _hide_secrets(name, tuple(secrets)):
        # A cached listing would miss the files that were added since an earlier call.
        file_system, key = import_optional("fsspec", "Reading a URL").url_to_fs(
            url, use_listings_cache=False, **options
        )
    return RemoteFile(name, key, file_system, tuple(secrets))


def _list_url_secrets(url: str) -> list[str]:
    """A library may quote the login and the query in parts, and decoded."""
    parts = [part for match in _URL_SECRETS.findall(url) for part in re.split("[:@?&=]", match)]
    return [spelling for part in parts if len(part) > 3 for spelling in (part, unquote(part))] or _URL_SECRETS.findall(
        url
    )


def _list_option_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _list_option_secrets(value)
        elif name in _PUBLIC_OPTIONS:
            yield from _list_url_secrets(str(value))
        else:
            yield str(value)
