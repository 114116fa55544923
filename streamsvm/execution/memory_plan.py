"""Planning memory and disk space. A plan affects the fit time, never the model.

The constants are measured peaks with a margin: `benchmarks/scale.py budgets` checks them.
"""

import multiprocessing
from dataclasses import dataclass
from typing import NamedTuple

from streamsvm.execution.system_memory import get_available_memory
from streamsvm.model.tree_traversal import route_rows
from streamsvm.svm.cholesky import get_max_cholesky_rows

MIB = 1 << 20
_COMPILATION_BYTES = 100 * MIB  # what numba keeps after compiling everything
COORDINATOR_BYTES = 296 * MIB + _COMPILATION_BYTES  # Python with numpy, numba, h5py, scikit-learn and pandas
WORKER_PROCESS_BYTES = 140 * MIB
REMOTE_GRAM_BYTES = 1 << 30  # of each thread of the user's executor, which the budget does not cover
BATCH_VALUES = 1 << 19  # a task's regions hold about this many numbers
MAX_BUCKETS = 1024  # roughly, of one routing pass
MAX_BYTES_IN_MEMORY = 1 << 30  # a larger run keeps its rows on disk, whatever the budget
_BUCKET_BYTES = 16 * MIB
_SAMPLE_BYTES = 32 * MIB  # held until the top of the tree is grown
_ROUTING_BYTES = 48 * MIB  # one thread's chunks and their copies
_PASS_BYTES = 100 * MIB  # profiling, preprocessing or prediction
_ENCODING_BYTES = _SAMPLE_BYTES + 2 * 16 * MIB + 32 * MIB  # the sample, the metric's rows twice, and its batches
_TUNING_BYTES = (40 + 16) * MIB  # the base model's two samples, or the tuning regions
_OVERLAPPED_TUNING_BYTES = 24 * MIB  # several threads hold both at once
_BOOSTING_BYTES = 44 * MIB  # of each thread
_MIN_ROWS_FOR_PROCESSES = 400_000
_TWO_THREAD_ROW_FACTOR = 5  # two threads seldom wait for the GIL, so two processes need more rows to repay their start


def compute_target_bucket_rows(width: int, leaf_rows: int) -> int:
    """Return the target row count of a bucket."""
    return max(_BUCKET_BYTES // (4 * width + 16), 2 * leaf_rows)


def compute_max_bucket_rows(width: int, leaf_rows: int) -> int:
    """A larger bucket is divided on disk before it is read."""
    return compute_target_bucket_rows(width, leaf_rows) * 3 // 2


class Workload(NamedTuple):
    n_rows: int  # summed over partitions
    width: int
    n_outputs: int
    region_rows: int  # the maximum per region, including overlap rows
    leaf_rows: int

    @property
    def shard_bytes(self) -> int:
        return 4 * self.n_rows * self.width

    @property
    def model_bytes(self) -> int:
        """Of a model that keeps every row twice, with every feature."""
        return 8 * self.n_rows * (self.width + min(self.n_outputs, self.region_rows))

    @property
    def total_storage_bytes(self) -> int:
        """Peak storage: the shard plus either the routed rows, or the region records and the model."""
        return self.shard_bytes + 2 * self.model_bytes

    @property
    def leaf_count(self) -> int:
        return self.n_rows * 3 // (2 * self.leaf_rows)

    @property
    def index_bytes(self) -> int:
        """Metadata that grows with n_rows: bucket segment offsets, and each region's node, record and summary."""
        segment_count = self.shard_bytes // (8 * MIB) * min(self.shard_bytes // (8 * MIB), 2 * MAX_BUCKETS)
        return max(8 * segment_count, self.leaf_count * (600 + 12 * self.width))

    @property
    def batch_bytes(self) -> int:
        return 4 * (BATCH_VALUES + self.region_rows * (self.width + min(self.n_outputs, self.region_rows)))

    @property
    def region_bytes(self) -> int:
        """One region's arrays, apart from its Gram matrix."""
        factor_bytes = 4 * min(self.region_rows, get_max_cholesky_rows(self.n_outputs)) ** 2
        return (
            24 * MIB
            + factor_bytes
            + self.region_rows * (36 * self.width + 100 * min(self.n_outputs, self.region_rows) + 300)
        )

    @property
    def gram_bytes(self) -> int:
        return 4 * (self.region_rows + 64) ** 2

    @property
    def splitting_bytes(self) -> int:
        """Two copies of the largest bucket, with its order."""
        return 8 * MIB + min(self.n_rows, compute_max_bucket_rows(self.width, self.leaf_rows)) * (8 * self.width + 56)

    @property
    def min_bytes(self) -> int:
        """With one thread, and no more of a Gram matrix than a few rows."""
        stage_bytes = max(_PASS_BYTES, _ENCODING_BYTES, self.splitting_bytes, _TUNING_BYTES + self.tuning_thread_bytes)
        return COORDINATOR_BYTES + self.index_bytes + stage_bytes

    @property
    def tuning_thread_bytes(self) -> int:
        return max(self.region_bytes, _BOOSTING_BYTES)


class WorkerPlan(NamedTuple):
    count: int  # type: ignore[assignment]
    processes: bool
    gram_bytes: int
    max_pending_tasks: int  # tasks on the user's executor, whose rows the coordinator holds


@dataclass(frozen=True)
class MemoryPlan:
    total: int
    n_jobs: int
    workload: Workload
    in_memory: bool

    @property
    def free_bytes(self) -> int:
        workload = self.workload
        return self.total - COORDINATOR_BYTES - workload.index_bytes - self.in_memory * workload.total_storage_bytes

    def _count_workers(self, available_bytes: int, worker_bytes: int) -> int:
        return max(1, min(self.n_jobs, available_bytes // worker_bytes))

    @property
    def _process_bytes(self) -> int:
        """An idle worker process, with its copy of the layout."""
        return _estimate_process_bytes() + self.workload.leaf_count * (64 + 4 * self.workload.width)

    @property
    def process_count(self) -> int:
        """The number of worker processes, which live through all stages. 0 selects threads."""
        workload = self.workload
        if self.in_memory or not _is_large(workload, self.n_jobs) or multiprocessing.current_process().daemon:
            return 0
        task_bytes = max(
            _ROUTING_BYTES, workload.splitting_bytes, workload.region_bytes + _get_min_gram_bytes(workload)
        )
        coordinator_bytes = max(_ENCODING_BYTES, _TUNING_BYTES + workload.tuning_thread_bytes)
        count = min(
            self._count_workers(self.free_bytes, self._process_bytes + task_bytes),
            self._count_workers(self.free_bytes - coordinator_bytes, self._process_bytes),
        )
        return count if count >= min(self._count_workers(self.free_bytes, task_bytes), 3) > 1 else 0

    def _get_available_bytes(self, process_count: int) -> int:
        return self.free_bytes - process_count * self._process_bytes

    def count_reading_threads(self, process_count: int) -> int:
        return self._count_workers(self._get_available_bytes(process_count) - _SAMPLE_BYTES, _ROUTING_BYTES)

    @property
    def splitting_thread_count(self) -> int:
        return self._count_workers(self.free_bytes, self.workload.splitting_bytes)

    def plan_tuning_workers(self, process_count: int) -> WorkerPlan:
        """Plan threads, beside `process_count` idle processes."""
        available_bytes = self._get_available_bytes(process_count) - _TUNING_BYTES - _OVERLAPPED_TUNING_BYTES
        return self._fit_workers(self.workload, available_bytes, self.workload.tuning_thread_bytes, 0)

    def plan_workers(self, region_rows: int, point_rows: int = 0) -> WorkerPlan:
        """Plan for `region_rows` per region, and for `point_rows` rows of equal features, which cannot be split."""
        workload = self.workload._replace(region_rows=min(region_rows, self.workload.region_rows))
        array_bytes = max(workload.region_bytes, point_rows * (12 * workload.width + 80))
        count = min(self.process_count, self.free_bytes // (self._process_bytes + array_bytes))
        count = count if count > 1 else 0
        return self._fit_workers(workload, self._get_available_bytes(count), array_bytes, count)

    def _fit_workers(
        self, workload: Workload, available_bytes: int, array_bytes: int, process_count: int
    ) -> WorkerPlan:
        """Plan the given processes, or else as many threads as fit, and at least one."""
        count = process_count or self._count_workers(available_bytes, array_bytes + _get_min_gram_bytes(workload))
        gram_bytes = min((available_bytes // count - array_bytes) * 3 // 4, workload.gram_bytes)
        # Four copies per task: the rows, their pickle, a local scheduler's copy and the result.
        max_pending_tasks = max(1, available_bytes // (4 * workload.batch_bytes))
        return WorkerPlan(count, process_count > 0, max(0, gram_bytes), max_pending_tasks)


def _get_min_gram_bytes(workload: Workload) -> int:
    return min(workload.gram_bytes, 16 * MIB)


def _is_large(workload: Workload, n_jobs: int) -> bool:
    return n_jobs > 1 and workload.n_rows >= _MIN_ROWS_FOR_PROCESSES * (_TWO_THREAD_ROW_FACTOR if n_jobs == 2 else 1)


def _estimate_process_bytes() -> int:
    """With no directory for numba's cache, each worker compiles for itself."""
    return WORKER_PROCESS_BYTES + (0 if route_rows.stats.cache_path else _COMPILATION_BYTES)


def plan_first_pass(total: int | None, n_jobs: int, workload: Workload) -> MemoryPlan:
    """Plan from a lower bound of the workload. A budget that is too small is reported once the exact need is known."""
    return MemoryPlan(total or _compute_default_budget(get_available_memory()), n_jobs, workload, False)


def _compute_default_budget(available_bytes: int) -> int:
    return min(COORDINATOR_BYTES + available_bytes // 2, available_bytes)


def plan_memory(total: int | None, n_jobs: int, workload: Workload, may_stay_in_memory: bool) -> MemoryPlan:
    min_bytes = workload.min_bytes
    if total is None:
        available = get_available_memory()
        if min_bytes - COORDINATOR_BYTES > max(available, _PASS_BYTES):
            raise ValueError(
                f"This data needs {(min_bytes - COORDINATOR_BYTES) // MIB:,} MiB more memory, and the machine, "
                f"container or job has {available // MIB:,} MiB left. Ask for more, or lower region_size."
            )
        total = max(min_bytes, _compute_default_budget(available))
    elif total < min_bytes:
        raise create_budget_error(total, workload)
    is_small = not _is_large(workload, n_jobs)
    fits_in_memory = workload.total_storage_bytes <= min(
        total - min_bytes - (n_jobs > 1) * workload.region_bytes, MAX_BYTES_IN_MEMORY
    )
    return MemoryPlan(total, n_jobs, workload, may_stay_in_memory and is_small and fits_in_memory)


def create_budget_error(total: int, workload: Workload, message_suffix: str = "") -> ValueError:
    return ValueError(
        f"memory_budget is {total // MIB:,} MiB, which is too small for this data: "
        f'use at least memory_budget="{-(-workload.min_bytes // MIB)}MiB"{message_suffix}'
    )
