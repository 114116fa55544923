"""Training every region that has no record yet, and committing each result once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm.execution.memory_plan import BATCH_VALUES, REMOTE_GRAM_BYTES
from streamsvm.execution.messages import resolve_shared_value
from streamsvm.execution.shards import Shard
from streamsvm.execution.task_queue import InlineData, Job, iter_shrinking_batches
from streamsvm.execution.work_directory import Records, RecordStore, write_result_file
from streamsvm.partitioning.overlap import LeafLayout, RegionGatherer, RegionRows, RegionShape
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.least_squares import count_direct_bytes
from streamsvm.training.context import FitContext
from streamsvm.tuning.region_training import RegionTrainer, compute_row_digest

_FILE_BATCH_FACTOR = 32  # a batch whose records go to a file is not held in memory
_MIN_BATCHES_PER_WORKER = 16  # bounds the work that a crash loses


@dataclass(frozen=True, eq=False)
class RegionWorker:
    trainer: RegionTrainer
    layout: LeafLayout
    shape: RegionShape
    shard: Shard
    previous_digests: frozenset[int]  # of the rows of the regions before an update

    def iter_region_rows(self, regions: list[int]) -> Iterator[tuple[int, RegionRows | bytes]]:
        """A region whose rows an update left unchanged yields their digest, which is its record."""
        gatherer = RegionGatherer(self.layout, self.shape)
        for region in regions:
            rows = gatherer.gather_rows(region, self.shard.map_rows(gatherer.max_scanned_rows))
            is_unchanged = self.previous_digests and (digest := compute_row_digest(rows)) in self.previous_digests
            yield region, digest.to_bytes(8, "little") if is_unchanged else rows
        self.shard.release()


def _iter_records(trainer: RegionTrainer, gram_bytes: int, items: Any) -> Iterator[tuple[int, bytes]]:
    cache = KernelCache(gram_bytes)
    for region, rows in items:
        yield region, rows if isinstance(rows, bytes) else trainer.train_region(rows, cache)


def _train_batch(shared_worker: Any, gram_bytes: int, regions: list[int], directory: Path | None) -> Records:
    worker: RegionWorker = resolve_shared_value(shared_worker)
    records = _iter_records(worker.trainer, gram_bytes, worker.iter_region_rows(regions))
    return dict(records) if directory is None else write_result_file(directory, records)


def _train_gathered_rows(trainer: RegionTrainer, gram_bytes: int, rows: Mapping[int, RegionRows | bytes]) -> Records:
    return dict(_iter_records(trainer, gram_bytes, rows.items()))


def train_regions(context: FitContext, worker: RegionWorker, records: RecordStore) -> None:
    backend, row_counts, solver = context.data.backend, np.diff(worker.layout.spans)[:, 0], worker.trainer.solver
    if not (regions := [region for region in range(len(row_counts)) if region not in records]):
        return
    region_rows = min(worker.shape.max_row_count, int(row_counts.sum()))
    solver_bytes = count_direct_bytes(region_rows) * solver.task.loss.is_least_squares
    workload = context.plan.workload._replace(
        width=solver.layout.width, region_rows=region_rows, solver_bytes=solver_bytes
    )
    workers = context.plan.plan_workers(workload)
    backend.set_process_count(workers.process_count)
    shared_worker, thread_count = backend.share_value(worker), min(workers.thread_count, len(regions))

    def get_gram_bytes() -> int:
        return workers.gram_bytes if backend.executor is None else REMOTE_GRAM_BYTES

    def create_call(batch: list[int]) -> Callable[[], Records]:
        return partial(
            _train_batch,
            shared_worker,
            get_gram_bytes(),
            batch,
            context.store.directory if backend.uses_processes else None,
        )

    def create_inline_call(batch: list[int]) -> Callable[[], Records]:
        return partial(_train_gathered_rows, worker.trainer, get_gram_bytes(), dict(worker.iter_region_rows(batch)))

    def get_max_batch_size() -> int:
        max_values = BATCH_VALUES * (_FILE_BATCH_FACTOR if backend.uses_processes else 1)
        max_size = max_values // (region_rows * (workload.width + workload.output_count)) + 1
        return min(max_size, len(regions) // (_MIN_BATCHES_PER_WORKER * backend.count_workers(thread_count)))

    def commit_records(batch: list[int], finished: Records) -> None:
        records.commit_records(finished)
        bar.update(len(batch))

    job: Job[list[int]] = Job(
        iter_shrinking_batches(regions, lambda: backend.count_workers(thread_count), get_max_batch_size),
        create_call,
        commit_records,
        lambda batch: f"Region {batch[0]}, which owns {row_counts[batch[0]]:,} rows,",
        lambda batch: [[region] for region in batch],
        InlineData(create_inline_call, workers.max_pending_tasks),
    )
    with create_progress_bar(
        "Training", len(row_counts), context.resources.verbose, "regions", len(row_counts) - len(regions)
    ) as bar:
        backend.map_tasks(job, thread_count)
