"""A worker's job: train a batch of regions. Nothing here imports scikit-learn."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.rows import EXTRA_COLUMNS, TARGET
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.messages import resolve_shared_value
from streamsvm.execution.pool import get_thread_kernel_cache
from streamsvm.execution.shards import Shard
from streamsvm.execution.work_directory import ResultFile, write_result_file
from streamsvm.model.packing import SUMMARY
from streamsvm.partitioning.overlap import GatheredRows, RegionLocator, gather_region_rows
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.task import Task
from streamsvm.tuning.region_training import RegionPlan, convert_to_row_batch, train_constant, train_region

RECORD_HEADER = np.dtype([("summary", SUMMARY), ("reach", "<f8")])
"""A region's record is this header, then its packed model."""


class WorkerConfig(NamedTuple):
    task: Task
    plan: RegionPlan
    max_owned_rows: int
    gram_bytes: int


def _train_record(worker_config: WorkerConfig, gathered: GatheredRows, kernel_cache: KernelCache) -> bytes:
    raise_if_cancelled()
    task, plan, max_owned_rows, _ = worker_config
    sample = convert_to_row_batch(gathered, task.target_count)
    if gathered.n_owned > max_owned_rows and not plan.is_constant:  # only a single point exceeds the cap
        summary, words = train_constant(sample, task)
    else:
        summary, words = train_region(sample, task, plan, kernel_cache)
    return np.array((summary, gathered.reach), RECORD_HEADER).tobytes() + words.tobytes()


def _iter_records(
    worker_config: WorkerConfig, shard: Shard, locator: RegionLocator, regions: Sequence[int], kernel_cache: KernelCache
) -> Iterator[tuple[int, bytes]]:
    for region in regions:
        gathered = gather_region_rows(locator.get_descriptor(region), shard.view)
        yield region, _train_record(worker_config, gathered, kernel_cache)
    shard.release()


def train_batch(
    worker_config: WorkerConfig, shard: Shard, locator: RegionLocator, regions: Sequence[int]
) -> dict[int, bytes]:
    """Return the records by region, in the coordinator's process."""
    return dict(
        _iter_records(worker_config, shard, locator, regions, get_thread_kernel_cache(worker_config.gram_bytes))
    )


def train_batch_to_file(
    worker_config: WorkerConfig, shard: Shard, shared_locator: Any, regions: Sequence[int], directory: Path
) -> ResultFile:
    """Write the records to a file, in another process. No kernel cache stays on the user's executor."""
    locator, kernel_cache = resolve_shared_value(shared_locator), KernelCache(worker_config.gram_bytes)
    return write_result_file(directory, _iter_records(worker_config, shard, locator, regions, kernel_cache))


def train_gathered_regions(worker_config: WorkerConfig, regions: Mapping[int, GatheredRows]) -> dict[int, bytes]:
    """Return the records by region, from rows that came with the task."""
    kernel_cache = KernelCache(worker_config.gram_bytes)
    return {region: _train_record(worker_config, gathered, kernel_cache) for region, gathered in regions.items()}


def precompile_training(worker_config: WorkerConfig, width: int) -> None:
    """Train a tiny region, so that workers find the compiled code in numba's cache and do not each compile it."""
    rows = np.ones((128, width), np.float32)
    rows[:, :-EXTRA_COLUMNS] = np.random.default_rng(0).random((len(rows), width - EXTRA_COLUMNS))
    rows[:, TARGET] = np.arange(len(rows)) % 2
    _train_record(
        worker_config._replace(max_owned_rows=len(rows)), GatheredRows(rows, len(rows), 0.0), KernelCache(1 << 20)
    )
