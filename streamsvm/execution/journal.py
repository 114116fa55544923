"""An append-only file of checksummed records.

A record is a header (marker, key, payload size, payload hash, hash of those four) followed by its payload.
"""

import os
import struct
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from streamsvm._utils.atomic_write import annotate_disk_full_error, sync_descriptor, sync_path

MARKER = b"\x89SVMrec\n"
HEADER_FIELDS = struct.Struct("<8sqQQ")
HEADER_SIZE = HEADER_FIELDS.size + 8
READ_BLOCK_BYTES = 1 << 20


class Record(NamedTuple):
    key: int
    offset: int  # of the payload
    size: int


def encode_header(key: int, payload: bytes | memoryview) -> bytes:
    fields = HEADER_FIELDS.pack(MARKER, key, len(payload), xxhash.xxh3_64_intdigest(payload))
    return fields + xxhash.xxh3_64_digest(fields)


class Journal:
    """Records that survive a crash at any moment. One process writes at a time; its threads may share it."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        self._append_lock = threading.Lock()
        with annotate_disk_full_error(self.path):
            self._file = open(self.path, "r+b", buffering=0, opener=_open_or_create)  # noqa: SIM115
        try:
            self._records = self._scan_records()
            self._end = self._records[-1].offset + self._records[-1].size if self._records else 0
            self._file.truncate(self._end)
            sync_path(self.path.parent)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def records(self) -> list[Record]:
        """The records found intact on opening and those appended since, oldest first."""
        return list(self._records)

    def append(self, key: int, payload: Any, sync: bool = True) -> int:
        """Add any contiguous buffer, and return the offset that `read` takes."""
        data = memoryview(payload)
        data = data.cast("B") if data.nbytes else memoryview(b"")
        with self._append_lock, annotate_disk_full_error(self.path):
            record = Record(int(key), self._end + HEADER_SIZE, len(data))
            self._write_fully(memoryview(encode_header(key, data)), self._end)
            self._write_fully(data, record.offset)
            self._records.append(record)
            self._end = record.offset + record.size
        if sync:
            self.sync_to_disk()
        return record.offset

    def append_file(self, path: Path, sizes: Mapping[int, int]) -> list[Record]:
        """Add a file of encoded records without parsing it. `sizes` holds the payload sizes by key, in its order."""
        with self._append_lock, annotate_disk_full_error(self.path), open(path, "rb") as file:
            records, end = [], self._end
            for key, size in sizes.items():
                records.append(Record(key, end + HEADER_SIZE, size))
                end += HEADER_SIZE + size
            while block := file.read(READ_BLOCK_BYTES):
                self._write_fully(memoryview(block), self._end + file.tell() - len(block))
            if self._end + file.tell() != end:
                raise EOFError(f"{path} has {file.tell():,} bytes, expected {end - self._end:,}")
            self._records += records
            self._end = end
        return records

    def sync_to_disk(self) -> None:
        with annotate_disk_full_error(self.path):
            sync_descriptor(self._file.fileno())

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, offset)
        if len(data) == size:
            return data
        if not data:
            raise OSError(f"{self.path} ends before byte {offset + size}")
        return data + self.read(offset + len(data), size - len(data))

    def _write_fully(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written:], offset + written

    def _scan_records(self) -> list[Record]:
        length = os.fstat(self._file.fileno()).st_size
        records, position = [], 0
        while position + HEADER_SIZE <= length:
            if record := self._read_valid_record(position, length):
                records.append(record)
                position = record.offset + record.size
            else:
                position = self._find_next_marker(position + 1, length)
        return records

    def _read_valid_record(self, position: int, length: int) -> Record | None:
        header = self.read(position, HEADER_SIZE)
        fields, offset = header[: HEADER_FIELDS.size], position + HEADER_SIZE
        _, key, size, expected = HEADER_FIELDS.unpack(fields)
        if xxhash.xxh3_64_digest(fields) != header[HEADER_FIELDS.size :] or offset + size > length:
            return None
        digest = xxhash.xxh3_64()
        for start in range(0, size, READ_BLOCK_BYTES):
            digest.update(self.read(offset + start, min(READ_BLOCK_BYTES, size - start)))
        return Record(key, offset, size) if digest.intdigest() == expected else None

    def _find_next_marker(self, position: int, length: int) -> int:
        for start in range(position, length, READ_BLOCK_BYTES):
            index = self.read(start, min(READ_BLOCK_BYTES + len(MARKER), length - start)).find(MARKER)
            if index >= 0:
                return start + index
        return length


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)
