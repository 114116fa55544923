"""Training every region that has no record yet, and committing each result once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm.execution.memory_plan import BATCH_VALUES, REMOTE_GRAM_BYTES
from streamsvm.execution.shards import Shard
from streamsvm.execution.task_queue import Job, iter_shrinking_batches
from streamsvm.execution.work_directory import Records, RecordStore
from streamsvm.partitioning.overlap import Layout, RegionLocator, gather_region_rows
from streamsvm.svm.task import Task
from streamsvm.training.context import FitContext
from streamsvm.training.worker import (
    WorkerConfig,
    precompile_training,
    train_batch,
    train_batch_to_file,
    train_gathered_regions,
)
from streamsvm.tuning.tuning_stage import TuningResult

_FILE_BATCH_FACTOR = 32  # a batch whose records go to a file is not held in memory
_MIN_BATCHES_PER_WORKER = 16  # bounds the work that a crash loses


def train_regions(
    context: FitContext, layout: Layout, shard: Shard, task: Task, tuning_result: TuningResult, records: RecordStore
) -> None:
    runner, (size, overlap) = context.runner, tuning_result.region_config
    locator, width = RegionLocator(layout, size, overlap), context.memory_plan.workload.width
    if not (regions := [region for region in range(len(locator)) if region not in records]):
        return
    row_counts = np.diff(layout.spans)[:, 0]
    workers = context.memory_plan.plan_workers(round(size * (1 + overlap)), point_rows=int(row_counts.max()))
    is_constant = tuning_result.plan.is_constant
    ships_rows = runner.executor is not None and not runner.shares_directory and not is_constant
    runner.set_process_count(workers.count if workers.processes and runner.process_count and not is_constant else 0)
    thread_count = 1 if is_constant else min(workers.count, len(regions))
    worker_config = WorkerConfig(task, tuning_result.plan, size, workers.gram_bytes)
    if runner.process_count:
        precompile_training(worker_config, width)
        gather_region_rows(locator.get_descriptor(regions[0]), shard.view)
    shared_locator = runner.share_value(locator)

    def create_call(batch: list[int]) -> Callable[[], Records]:
        is_remote = runner.executor is not None
        config = worker_config._replace(gram_bytes=REMOTE_GRAM_BYTES) if is_remote else worker_config
        if ships_rows:
            rows = {region: gather_region_rows(locator.get_descriptor(region), shard.view) for region in batch}
            return partial(train_gathered_regions, config, rows)
        if runner.uses_processes and context.store.directory:
            return partial(train_batch_to_file, config, shard, shared_locator, batch, context.store.directory)
        return partial(train_batch, config, shard, locator, batch)

    def count_workers() -> int:
        return runner.count_remote_workers() if ships_rows and runner.executor else runner.count_workers(thread_count)

    def get_max_batch_size() -> int:
        region_values = min(size, int(row_counts.max())) * (1 + overlap) * (width + task.n_outputs)
        max_values = BATCH_VALUES * (_FILE_BATCH_FACTOR if runner.uses_processes or is_constant else 1)
        return min(int(max_values // region_values) + 1, len(regions) // (_MIN_BATCHES_PER_WORKER * count_workers()))

    def commit_records(batch: list[int], finished: Records) -> None:
        records.commit_records(finished)
        bar.update(len(batch))

    job: Job[list[int]] = Job(
        iter_shrinking_batches(regions, count_workers, get_max_batch_size),
        create_call,
        commit_records,
        lambda batch: f"Region {batch[0]}, of {locator.get_descriptor(batch[0]).max_row_count:,} rows,",
        lambda batch: [[region] for region in batch],
    )
    verbose = context.resources.verbose
    with create_progress_bar("Training", len(locator), verbose, "regions", len(locator) - len(regions)) as bar:
        if ships_rows:
            runner.run_shipped_job(job, thread_count, workers.max_pending_tasks)
        else:
            runner.run_job(job, thread_count)
