"""The one pass over a source, in row ranges whose bounds depend on its rows alone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.backend import Backend, get_file_signatures, run_job_in_threads
from streamsvm.execution.messages import resolve_shared_value
from streamsvm.execution.task_queue import Job
from streamsvm.io import Chunk, Source

CHUNK_BYTES = 8 << 20
_SPARSE_ROW_VALUES = 64  # that a sparse row counts for beside its non-zeros, as its projection is dense
_MAX_CHUNKS_PER_TASK = 32
_TASKS_PER_WORKER = 6

type ChunkFunction = Callable[[int, Chunk], Any]  # takes the chunk's first row, and the chunk


def compute_chunk_row_count(source: Source) -> int:
    return max(1, CHUNK_BYTES // (4 * (source.n_features + len(source.target_names) + 4)))


def concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    features, *others = zip(*chunks, strict=True)
    if isinstance(features[0], np.ndarray):
        joined = np.concatenate(features)
    else:
        from scipy.sparse import vstack  # deferred: workers on dense rows have no use for SciPy

        joined = vstack(features, "csr")
    return Chunk._make([joined, *(None if arrays[0] is None else np.concatenate(arrays) for arrays in others)])


def iter_exact_chunks(source: Source, first_rows: range) -> Iterator[tuple[int, Chunk]]:
    """Yield the chunk at each of `first_rows`, however the source is divided into files and blocks."""
    blocks, pieces, row_count = source.iter_blocks(first_rows.step, first_rows.start), [], 0
    for first_row in first_rows:
        raise_if_cancelled()
        size = min(first_rows.step, source.n_rows - first_row)
        while row_count < size:
            pieces.append(next(blocks))
            row_count += pieces[-1].row_count
        joined, row_count = concatenate_chunks(pieces), row_count - size
        pieces = [joined.select_rows(slice(size, None))] if row_count else []
        yield first_row, joined.select_rows(slice(size))


def _iter_sparse_chunks(source: Source) -> Iterator[tuple[int, Chunk]]:
    """Yield the longest chunks of at most `CHUNK_BYTES`, however the source is divided into blocks."""
    pending, first_row = list[Chunk](), 0
    for block in source.iter_sparse_blocks(source.n_rows):
        pending = [joined := concatenate_chunks([*pending, block])]
        sizes, start = joined.features.indptr + _SPARSE_ROW_VALUES * np.arange(joined.row_count + 1), 0
        while (stop := int(sizes.searchsorted(sizes[start] + CHUNK_BYTES // 12))) < joined.row_count:
            yield first_row, joined.select_rows(slice(start, stop))
            first_row, start, pending = first_row + stop - start, stop, [joined.select_rows(slice(stop, None))]
    yield first_row, pending[0]


def _process_range(shared: Any, first_rows: range) -> list:
    source, function = resolve_shared_value(shared)
    return [result for item in iter_exact_chunks(source, first_rows) for result in _process_chunk(function, *item)]


def _process_chunk(function: ChunkFunction, first_row: int, chunk: Chunk) -> list:
    return [(first_row, chunk.row_count, function(first_row, chunk))]


def map_source_chunks(
    source: Source, function: ChunkFunction, backend: Backend, thread_count: int, verbose: Any, is_sparse: bool = False
) -> list:
    """Return the result of `function` for each chunk. Workers read the source themselves where they can."""
    first_rows, results = range(0, source.n_rows, compute_chunk_row_count(source)), {}
    signatures = get_file_signatures(source.paths)

    def add_results(_: object, items: list) -> None:
        for first_row, row_count, result in items:
            results[first_row] = result
            bar.update(row_count)

    def describe_range(rows: range) -> str:
        return f"Reading rows {rows.start:,} to {min(rows.stop, source.n_rows):,} of {source.name}"

    source.schema, source.target_levels  # noqa: B018 - inferred once, before the source is copied to workers
    with create_progress_bar("Reading", source.n_rows, verbose) as bar:
        if not is_sparse and source.is_readable_by_workers and backend.can_read(source.paths):
            shared, ranges = (
                backend.share_value((source, function)),
                _divide_rows(source, first_rows, backend.count_workers(1)),
            )
            backend.map_tasks(
                Job(ranges, lambda rows: partial(_process_range, shared, rows), add_results, describe_range), 1
            )
        else:
            chunks = _iter_sparse_chunks(source) if is_sparse else iter_exact_chunks(source, first_rows)
            job: Job = Job(
                chunks, lambda item: partial(_process_chunk, function, *item), add_results, lambda _: "Reading"
            )
            run_job_in_threads(job, min(thread_count, len(first_rows)))
    if get_file_signatures(source.paths) != signatures:
        raise RuntimeError(f"{source.name} changed while it was being read. Fit again once nothing writes to it.")
    return [results[first_row] for first_row in sorted(results)]


def _divide_rows(source: Source, first_rows: range, worker_count: int) -> list[range]:
    """A Parquet reader decodes from the start of a row group, so it gets few, long ranges."""
    task_count = worker_count * (_TASKS_PER_WORKER if source.is_random_access else 1)
    size = min(-(-len(first_rows) // task_count), _MAX_CHUNKS_PER_TASK)
    return [first_rows[index : index + size] for index in range(0, len(first_rows), size)]
