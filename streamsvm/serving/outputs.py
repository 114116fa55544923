"""Predictions from a source to a file, resumably.

Each block's predictions go to a journal beside the output, under a hash of the model and of the block's features.
A later run keeps the blocks whose hash still holds. The output is written from the journal at the end.
"""

import io
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import Timeout

from streamsvm._utils.atomic_write import (
    annotate_disk_full_error,
    get_sidecar_path,
    hold_file_lock,
    replace_file_atomically,
    require_space,
    resolve_target,
)
from streamsvm.execution.journal import Journal, Record
from streamsvm.io import Source
from streamsvm.io.kept_columns import KeptColumns
from streamsvm.io.table import Column
from streamsvm.serving.results import ResultColumn, RowStream
from streamsvm.serving.writers import select_output_format

BLOCK_HEADER = struct.Struct("<Q16s")  # rows, hash; the predictions follow in .npy format
MAX_BATCH_ROWS = 1 << 16  # kept text becomes Python strings, so it is copied in small batches


class BlockKey(NamedTuple):
    first_row: int
    row_count: int
    features_hash: bytes


class ResultField(NamedTuple):
    """A field of the structured array of predictions, and its column in the output."""

    field: str
    name: str
    labels: Sequence | None  # of a vector


type BlockPredictor = Callable[[Iterator[tuple[BlockKey, np.ndarray]], Callable[[BlockKey, np.ndarray], None]], None]
"""Takes blocks of features from an iterator, and passes their predictions to a callback, in any order."""


def write_predictions(
    source: Source,
    path: str | os.PathLike,
    predict: Callable[[np.ndarray], np.ndarray],
    fields: Sequence[ResultField],
    *,
    keep: Sequence[str | int] | str | None = None,
    fingerprint: str,
    rows: int,
    progress: Callable[[int], object] | None = None,
    predict_remotely: BlockPredictor | None = None,
) -> None:
    """Write `predict` of each block of `rows` rows, beside the source's columns named in `keep`.

    In Parquet and CSV, column `label` of a 2-D result is called `{name}_{label}`. `progress` receives the row count
    of each finished block. `predict` gets the blocks that `predict_remotely` does not take.
    """
    target, output_format = resolve_target(path), select_output_format(Path(path))
    output_format.check_source(source)
    if target.exists() and any(input_path.exists() and target.samefile(input_path) for input_path in source.paths):
        raise ValueError(f"{path} is the input itself: write the predictions to another file")
    keys = [] if keep is None else [keep] if isinstance(keep, str | int) else list(keep)
    kept = KeptColumns(source, keys, output_format.copy_form)
    _check_unique_names(
        kept.columns,
        [f"{one.name}{suffix}" for one in fields for suffix in ("", *(f"_{label}" for label in one.labels or ()))],
    )
    with annotate_disk_full_error(target), _open_journal(target) as journal:
        records = _predict_blocks(
            source, journal, predict, fingerprint, rows, progress or (lambda n: None), predict_remotely
        )
        predictions = RowStream(_load_predictions(journal, record) for record in records)
        batches = (
            [
                ResultColumn(column.name, values, None, column)
                for column, values in zip(kept.columns, arrays, strict=True)
            ]
            + _split_fields(predictions.take_rows(block_size), fields)
            for block_size, arrays in _iter_kept_batches(kept, source.n_rows, min(rows, MAX_BATCH_ROWS))
        )
        with replace_file_atomically(target) as temporary_path:
            output_format.write_file(temporary_path, batches, source)


def _split_fields(records: np.ndarray, fields: Sequence[ResultField]) -> list[ResultColumn]:
    return [ResultColumn(name, np.ascontiguousarray(records[field]), labels) for field, name, labels in fields]


def _check_unique_names(columns: Sequence[Column], result_names: list[str]) -> None:
    counts = Counter([*(column.name for column in columns), *set(result_names)])
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"The output would have two columns named {duplicates[0]!r}: remove it from keep")


def _iter_kept_batches(kept: KeptColumns, row_count: int, batch_size: int) -> Iterator[tuple[int, list]]:
    if kept.columns:
        return ((len(arrays[0]), arrays) for arrays in kept.iter_batches(batch_size))
    return ((min(batch_size, row_count - start), []) for start in range(0, row_count, batch_size))


@contextmanager
def _open_journal(target: Path) -> Iterator[Journal]:
    """Open the journal. It is kept only if the `with` block fails after some records were written."""
    try:
        with (
            hold_file_lock(get_sidecar_path(target, "journal-lock"), timeout=0),
            Journal(get_sidecar_path(target, "journal")) as journal,
        ):
            finished = False
            try:
                yield journal
                finished = True
            finally:
                if finished or not journal.records():
                    journal.path.unlink()
    except Timeout as error:
        raise RuntimeError(f"Another run is writing {target}") from error


def _predict_blocks(
    source: Source,
    journal: Journal,
    predict: Callable,
    fingerprint: str,
    rows: int,
    progress: Callable,
    predict_remotely: BlockPredictor | None,
) -> list[Record]:
    """Predict the blocks that the journal lacks, and return the records that cover the source, in order."""
    records, row_count = [], 0
    for record, block_size in _iter_reusable_records(source, journal, fingerprint, rows):
        records.append(record)
        row_count += block_size
        progress(block_size)
    resumed_record_count = len(records)

    def iter_blocks(first_row: int) -> Iterator[tuple[BlockKey, np.ndarray]]:
        for X, *_ in source.iter_blocks(rows, first_row):
            yield BlockKey(first_row, len(X), _hash_features(fingerprint, [X])), X
            first_row += len(X)

    def commit_block(key: BlockKey, predictions: np.ndarray) -> None:
        payload = io.BytesIO()
        if len(records) == resumed_record_count:
            require_space(journal.path.parent, predictions[:1].nbytes * (2 * source.n_rows - row_count))
        payload.write(BLOCK_HEADER.pack(key.row_count, key.features_hash))
        np.save(payload, predictions, allow_pickle=False)
        records.append(Record(key.first_row, journal.append(key.first_row, payload.getbuffer()), payload.tell()))
        progress(key.row_count)

    blocks = iter_blocks(row_count)
    if predict_remotely:
        predict_remotely(blocks, commit_block)
    for key, X in blocks:
        commit_block(key, predict(X))
    return sorted(records)


def _iter_reusable_records(
    source: Source, journal: Journal, fingerprint: str, rows: int
) -> Iterator[tuple[Record, int]]:
    """Yield the consecutive blocks from row 0 that this model predicted from these features."""
    latest, start = {record.key: record for record in journal.records()}, 0
    with closing(chunk.features for chunk in source.iter_blocks(rows)) as blocks:
        features = RowStream(blocks)
        while record := latest.get(start):
            block_size, expected = BLOCK_HEADER.unpack(journal.read(record.offset, BLOCK_HEADER.size))
            if (
                start + block_size > source.n_rows
                or _hash_features(fingerprint, features.iter_slices(block_size)) != expected
            ):
                return
            yield record, block_size
            start += block_size


def _hash_features(fingerprint: str, arrays: Iterable[np.ndarray]) -> bytes:
    digest = xxhash.xxh3_128(fingerprint.encode())
    for array in arrays:
        digest.update(array.data)
    return digest.digest()


def _load_predictions(journal: Journal, record: Record) -> np.ndarray:
    stored = journal.read(record.offset + BLOCK_HEADER.size, record.size - BLOCK_HEADER.size)
    return np.load(io.BytesIO(stored), allow_pickle=False)
