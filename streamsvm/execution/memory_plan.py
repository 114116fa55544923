"""Planning memory and disk space. A plan affects the fit time, never the model.

The constants are measured peaks with a margin: `benchmarks/scale.py budgets` checks them.
"""

import multiprocessing
from dataclasses import dataclass, replace
from typing import NamedTuple

from streamsvm.execution.system_memory import get_available_memory
from streamsvm.model.tree_traversal import route_rows

MIB = 1 << 20
_COMPILATION_BYTES = 100 * MIB  # what numba keeps after compiling everything
COORDINATOR_BYTES = 296 * MIB + _COMPILATION_BYTES  # Python with numpy, numba, h5py, scikit-learn and pandas
WORKER_PROCESS_BYTES = 140 * MIB
REMOTE_GRAM_BYTES = 1 << 30  # of each thread of the user's executor, which the budget does not cover
BATCH_VALUES = 1 << 19  # a task's regions hold about this many numbers
MAX_BUCKETS = 1024  # roughly, of one routing pass
MAX_BYTES_IN_MEMORY = 1 << 30  # a larger run keeps its rows on disk, whatever the budget
_BUCKET_BYTES = 16 * MIB
_SAMPLE_BYTES = 64 * MIB  # the samples that a shared stage holds
_THREAD_BYTES = 48 * MIB  # one thread's chunks and their copies, or its part of a shared stage
_LEVEL_BYTES = 400  # of each level of a category: its text, its sums in each fold, and its effects
_LEAF_BYTES = 500  # its nodes, span, record and summary
_MIN_ROWS_FOR_PROCESSES = 400_000
_TWO_THREAD_ROW_FACTOR = 5  # two threads seldom wait for the GIL, so two processes need more rows to repay their start


def compute_target_bucket_rows(width: int, leaf_rows: int) -> int:
    """Return the target row count of a bucket."""
    return max(_BUCKET_BYTES // (4 * width + 16), 2 * leaf_rows)


def compute_max_bucket_rows(width: int, leaf_rows: int) -> int:
    """A larger bucket is divided on disk before it is read."""
    return compute_target_bucket_rows(width, leaf_rows) * 3 // 2


class Workload(NamedTuple):
    """Upper bounds of a fit's sizes."""

    row_count: int  # summed over partitions
    source_bytes: int  # of the stored chunks
    level_count: int  # summed over the categories
    width: int  # of a training row
    output_count: int
    leaf_rows: int
    region_rows: int  # including overlap rows
    solver_bytes: int  # that a region needs beside its Gram matrix

    @property
    def shard_bytes(self) -> int:
        return 4 * self.row_count * self.width

    @property
    def total_storage_bytes(self) -> int:
        """The chunks and the shard, plus either the routed rows, or a model's records and their copy."""
        model_bytes = 8 * self.row_count * (self.width + min(self.output_count, self.region_rows))
        return self.source_bytes + self.shard_bytes + 2 * model_bytes

    @property
    def leaf_count(self) -> int:
        return self.row_count * 5 // (4 * self.leaf_rows)

    @property
    def index_bytes(self) -> int:
        """Metadata that grows with the rows: bucket segment offsets, and each region's node, record and summary."""
        segment_count = self.shard_bytes // (8 * MIB) * min(self.shard_bytes // (8 * MIB), 2 * MAX_BUCKETS)
        return max(8 * segment_count, self.leaf_count * (_LEAF_BYTES + 8 * self.width))

    @property
    def batch_bytes(self) -> int:
        return 4 * (BATCH_VALUES + self.region_rows * (self.width + min(self.output_count, self.region_rows)))

    @property
    def region_bytes(self) -> int:
        """One region's arrays, apart from its Gram matrix."""
        row_bytes = 24 * self.width + 100 * min(self.output_count, self.region_rows) + 300
        return 24 * MIB + self.solver_bytes + self.region_rows * row_bytes

    @property
    def gram_bytes(self) -> int:
        return 4 * (self.region_rows + 64) ** 2

    @property
    def splitting_bytes(self) -> int:
        """Two copies of the largest bucket, with its order."""
        row_count = min(self.row_count, compute_max_bucket_rows(self.width, self.leaf_rows))
        return 8 * MIB + row_count * (8 * self.width + 56)

    @property
    def fixed_bytes(self) -> int:
        return COORDINATOR_BYTES + _LEVEL_BYTES * self.level_count

    @property
    def min_bytes(self) -> int:
        """With one thread, and no more of a Gram matrix than a few rows."""
        task_bytes = max(_THREAD_BYTES, self.splitting_bytes, self.region_bytes - self.solver_bytes)
        return self.fixed_bytes + max(_SAMPLE_BYTES + _THREAD_BYTES, self.region_bytes, self.index_bytes + task_bytes)


class WorkerPlan(NamedTuple):
    thread_count: int
    process_count: int  # 0 selects the threads
    gram_bytes: int
    max_pending_tasks: int  # tasks on the user's executor, whose rows the coordinator holds


@dataclass(frozen=True)
class MemoryPlan:
    total: int
    n_jobs: int
    workload: Workload
    in_memory: bool

    @property
    def _free_bytes(self) -> int:
        return self.total - self.workload.fixed_bytes - self.in_memory * self.workload.total_storage_bytes

    def _count_workers(self, available_bytes: int, worker_bytes: int) -> int:
        return max(1, min(self.n_jobs, available_bytes // worker_bytes))

    @property
    def _process_bytes(self) -> int:
        """An idle worker process, with its copy of the layout. Without numba's cache, it compiles for itself."""
        layout_bytes = self.workload.leaf_count * (128 + 4 * self.workload.width)
        return WORKER_PROCESS_BYTES + layout_bytes + (0 if route_rows.stats.cache_path else _COMPILATION_BYTES)

    @property
    def process_count(self) -> int:
        """The number of worker processes, which live through all stages. 0 selects threads."""
        if self.in_memory or not _is_large(self.workload, self.n_jobs) or multiprocessing.current_process().daemon:
            return 0
        task_bytes = max(_THREAD_BYTES, self.workload.splitting_bytes)
        available_bytes = self._free_bytes - max(self.workload.index_bytes, _SAMPLE_BYTES)
        count = self._count_workers(available_bytes, self._process_bytes + task_bytes)
        return count if count >= min(self._count_workers(available_bytes, task_bytes), 3) > 1 else 0

    def count_threads(self, task_bytes: int = _THREAD_BYTES) -> int:
        """Return the threads of a pass or of a shared stage, beside any idle processes."""
        held_bytes = self.process_count * self._process_bytes + max(self.workload.index_bytes, _SAMPLE_BYTES)
        return self._count_workers(self._free_bytes - held_bytes, max(task_bytes, _THREAD_BYTES))

    def plan_validation(self) -> WorkerPlan:
        """Plan the threads that train regions on samples."""
        held_bytes = self.process_count * self._process_bytes + _SAMPLE_BYTES
        return replace(self, total=self.total - held_bytes).plan_workers(self.workload._replace(row_count=0), False)

    def plan_workers(self, workload: Workload, may_use_processes: bool = True) -> WorkerPlan:
        """Plan the training of regions, whose sizes `workload` now states exactly."""
        available_bytes = self._free_bytes - workload.index_bytes
        worker_bytes = workload.region_bytes + min(workload.gram_bytes, 16 * MIB)
        process_count = min(self.process_count, available_bytes // (self._process_bytes + worker_bytes))
        process_count *= process_count > 1 and may_use_processes
        available_bytes -= process_count * self._process_bytes
        count = process_count or self._count_workers(available_bytes, worker_bytes)
        gram_bytes = min((available_bytes // count - workload.region_bytes) * 3 // 4, workload.gram_bytes)
        # Four copies per task: the rows, their pickle, a local scheduler's copy and the result.
        return WorkerPlan(
            count, process_count, max(0, gram_bytes), max(1, available_bytes // (4 * workload.batch_bytes))
        )


def _is_large(workload: Workload, n_jobs: int) -> bool:
    return n_jobs > 1 and workload.row_count >= _MIN_ROWS_FOR_PROCESSES * (_TWO_THREAD_ROW_FACTOR if n_jobs == 2 else 1)


def plan_memory(total: int | None, n_jobs: int, workload: Workload, may_stay_in_memory: bool) -> MemoryPlan:
    min_bytes = workload.min_bytes
    if total is None:
        available = get_available_memory()
        if min_bytes - COORDINATOR_BYTES > max(available, _SAMPLE_BYTES + _THREAD_BYTES):
            raise ValueError(
                f"This data needs {(min_bytes - COORDINATOR_BYTES) // MIB:,} MiB more memory, and the machine, "
                f"container or job has {available // MIB:,} MiB left. Increase the memory limit, or lower region_size."
            )
        total = max(min_bytes, min(COORDINATOR_BYTES + available // 2, available))
    elif total < min_bytes:
        raise ValueError(
            f"memory_budget is {total // MIB:,} MiB, which is too small for this data: "
            f'use at least memory_budget="{-(-min_bytes // MIB)}MiB"'
        )
    spare_bytes = total - min_bytes - (n_jobs - 1) * _THREAD_BYTES
    fits_in_memory = (
        workload.total_storage_bytes <= min(spare_bytes, MAX_BYTES_IN_MEMORY) or workload.total_storage_bytes < MIB
    )
    return MemoryPlan(
        total, n_jobs, workload, may_stay_in_memory and fits_in_memory and not _is_large(workload, n_jobs)
    )
