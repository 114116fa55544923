"""A pass over a source, in row ranges whose bounds depend on its shape alone."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.messages import resolve_shared_value
from streamsvm.execution.task_queue import Job
from streamsvm.execution.task_runner import TaskRunner, run_job_in_threads
from streamsvm.io import Chunk, Source

CHUNK_BYTES = 8 << 20
_MAX_CHUNKS_PER_TASK = 32
_TASKS_PER_WORKER = 6

type ChunkFunction = Callable[[int, Chunk], Any]  # takes the chunk's first row, and the chunk


def compute_chunk_row_count(n_columns: int) -> int:
    return max(1, CHUNK_BYTES // (4 * (n_columns + 4)))


def count_input_columns(source: Source) -> int:
    """Return the features plus a multi-output target's columns, which together decide the size of a chunk."""
    return source.n_features + len(source.target_names)


def iter_exact_chunks(source: Source, first_rows: range) -> Iterator[tuple[int, Chunk]]:
    """Yield the chunk at each of `first_rows`, however the source is divided into files and blocks."""
    blocks, pieces, row_count = source.iter_blocks(first_rows.step, first_rows.start), [], 0
    for first_row in first_rows:
        raise_if_cancelled()
        size = min(first_rows.step, source.n_rows - first_row)
        while row_count < size:
            pieces.append(next(blocks))
            row_count += pieces[-1].row_count
        joined = pieces[0] if len(pieces) == 1 else Chunk(*map(_concatenate_arrays, zip(*pieces, strict=True)))
        row_count -= size
        pieces = [joined.select_rows(slice(size, None))] if row_count else []
        yield first_row, joined.select_rows(slice(size))


def _concatenate_arrays(arrays: tuple) -> Any:
    return None if arrays[0] is None else np.concatenate(arrays)


def _process_range(shared: Any, first_rows: range) -> list:
    source, function = resolve_shared_value(shared)
    return [function(*item) for item in iter_exact_chunks(source, first_rows)]


class SourceReader(NamedTuple):
    """Workers read the source themselves where they can. Otherwise this thread reads it, for `thread_count` threads."""

    source: Source
    runner: TaskRunner | None
    thread_count: int
    verbose: Any

    @property
    def first_rows(self) -> range:
        return range(0, self.source.n_rows, compute_chunk_row_count(count_input_columns(self.source)))

    def run_pass(self, stage: str, function: ChunkFunction, handle_result: Callable[[int, Any], object]) -> None:
        """Call `handle_result` with each chunk's first row and its result of `function`, in any order."""
        source, runner, first_rows = self.source, self.runner, self.first_rows

        def handle_results(rows: Iterable[int], results: list) -> None:
            for first_row, result in zip(rows, results, strict=True):
                handle_result(first_row, result)
                bar.update(min(first_rows.step, source.n_rows - first_row))

        with create_progress_bar(stage, source.n_rows, self.verbose) as bar:
            if runner and source.is_readable_by_workers and runner.can_read_files(source.paths):
                shared = runner.share_value((source, function))
                job: Job = Job(
                    self._divide_rows(runner.count_workers(1)),
                    lambda rows: partial(_process_range, shared, rows),
                    handle_results,
                    lambda rows: f"{stage} rows {rows.start:,} to {min(rows.stop, source.n_rows):,} of {source.name}",
                )
                runner.run_job(job, self.thread_count)
            else:
                job = Job(
                    iter_exact_chunks(source, first_rows),
                    lambda item: partial(function, *item),
                    lambda item, result: handle_results([item[0]], [result]),
                    lambda _: stage,
                )
                run_job_in_threads(job, min(self.thread_count, len(first_rows)))

    def _divide_rows(self, worker_count: int) -> list[range]:
        """A Parquet reader decodes from the start of a row group, so it gets few, long ranges."""
        first_rows, task_count = (
            self.first_rows,
            worker_count * (_TASKS_PER_WORKER if self.source.is_random_access else 1),
        )
        size = min(-(-len(first_rows) // task_count), _MAX_CHUNKS_PER_TASK)
        return [first_rows[index : index + size] for index in range(0, len(first_rows), size)]
