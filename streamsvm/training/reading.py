"""The start of a run: checking the limits, planning the memory, starting the workers, and storing a source's rows."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from streamsvm._utils.atomic_write import require_space
from streamsvm._utils.metrics import check_known_labels
from streamsvm._utils.rows import RowLayout
from streamsvm.config import FitConfig, Resources
from streamsvm.execution.backend import Backend
from streamsvm.execution.chunk_store import ChunkStore
from streamsvm.execution.memory_plan import MemoryPlan, Workload, plan_memory
from streamsvm.execution.pool import handle_sigterm, single_blas_thread
from streamsvm.execution.work_directory import (
    create_run_directory,
    create_temp_directory,
    create_work_directory,
    report_disk_usage,
    resolve_work_directory,
)
from streamsvm.io import Schema, Source
from streamsvm.preprocessing.feature_encoding import count_max_columns
from streamsvm.preprocessing.profile import Batch, read_batch
from streamsvm.preprocessing.training_data import TrainingData
from streamsvm.svm.least_squares import count_direct_bytes
from streamsvm.tuning.region_training import import_training_code
from streamsvm.tuning.shared_search import list_region_shapes

MAX_FEATURES = 10_000
MAX_REGION_ROWS = 500_000
MIN_HOLDOUT_ROWS = 32
_MAX_THREAD_PASS_VALUES = 1 << 29  # threads read a source of this size while the worker processes start


@dataclass(frozen=True)
class Run:
    config: FitConfig
    resources: Resources
    plan: MemoryPlan  # for one output, as the classes are not known yet
    chunk_store: ChunkStore
    backend: Backend

    def read_source(self, source: Source, is_sparse: bool) -> Batch:
        is_long = source.n_rows * source.n_features > _MAX_THREAD_PASS_VALUES
        backend = self.backend if is_long or self.backend.shares_directory else Backend()
        arguments = self.config.loss.is_classification, self.config.sample, backend, self.plan.count_threads()
        return read_batch(source, self.chunk_store, *arguments, self.resources.verbose, is_sparse)

    def read_validation_source(self, source: Source, is_sparse: bool) -> Batch:
        try:
            batch = replace(self, backend=Backend()).read_source(source, is_sparse)
            self.config.loss.check_target_range(batch.target_ranges[0].min(), batch.target_ranges[1].max())
        except ValueError as error:
            raise ValueError(f"Invalid X_val, y_val or sample_weight_val: {error}") from error
        if batch.row_count < MIN_HOLDOUT_ROWS:
            raise ValueError(
                f"X_val has {batch.row_count} rows of non-zero weight; at least {MIN_HOLDOUT_ROWS} are required"
            )
        return batch._replace(is_holdout=True)

    def join_batches(
        self, name: str, schema: Schema, classes: np.ndarray | None, batches: tuple[Batch, ...]
    ) -> TrainingData:
        """Also check the targets of all rows together. `name` is that of the latest source."""
        for batch in batches if classes is not None else ():
            try:
                check_known_labels(batch.classes[batch.class_totals != 0], classes)  # type: ignore[arg-type]
            except ValueError as error:
                advice = (
                    ""
                    if batch.is_holdout
                    else ". Declare it in classes= of the first partial_fit, or call fit on all rows"
                )
                raise ValueError(f"{'Invalid y_val' if batch.is_holdout else name}: {error}{advice}") from None
        data = TrainingData(
            schema, classes, batches, self.chunk_store, self.backend, self.plan.count_threads(), self.resources.verbose
        )
        if classes is None:
            self.config.loss.check_target_range(
                data.target_ranges[0].min(initial=np.inf), data.target_ranges[1].max(initial=-np.inf)
            )
        elif len(classes) < 2:
            raise ValueError(f"{name}: the target has only one class, {classes[0].item()!r}. At least 2 are required.")
        elif (totals := data.class_totals).min() < 0:
            raise ValueError(
                f"{name}: the class {classes[totals.argmin()].item()!r} has a total sample_weight of "
                f"{totals.min():.6f}. Each class's total must be positive."
            )
        return data

    def plan_stages(self, data: TrainingData, schema: Schema, output_count: int) -> MemoryPlan:
        """Rows that are already in memory stay there."""
        workload = estimate_workload(schema, sum(batch.row_count for batch in data.batches), self.config, output_count)
        total = self.resources.memory_budget or max(self.plan.total, workload.min_bytes)
        plan = plan_memory(total, self.resources.n_jobs, workload, self.plan.in_memory)
        return replace(plan, total=total - workload.source_bytes * (self.plan.in_memory and not plan.in_memory))


def estimate_workload(schema: Schema, row_count: int, config: FitConfig, output_count: int) -> Workload:
    shapes = list_region_shapes(config, output_count, row_count)
    if (region_rows := min(row_count, shapes[-1].max_row_count)) > MAX_REGION_ROWS:
        raise ValueError(
            f"region_size and overlap allow regions of {region_rows:,} rows, and the limit is {MAX_REGION_ROWS:,}"
        )
    target_count = 1 if config.loss.is_classification else len(config.levels)
    offset_count = output_count * bool(config.base_model and output_count <= config.base_model.max_outputs)
    return Workload(
        row_count * config.partition.partition_count * max(len(config.partition.boxes), 1),
        8 * row_count * (schema.n_features + target_count + 2),
        sum(map(len, schema.categories.values())),
        RowLayout(count_max_columns(schema, config.encoder), target_count, offset_count).width,
        output_count,
        shapes[0].size,
        region_rows,
        count_direct_bytes(region_rows) * config.loss.is_least_squares,
    )


@contextmanager
def open_run(source: Source, schema: Schema, row_count: int, config: FitConfig, resources: Resources) -> Iterator[Run]:
    """`schema` and `row_count` bound those of all rows that the run trains on. Limits raise before the first pass."""
    if schema.n_features > MAX_FEATURES:
        raise ValueError(f"{source.name} has {schema.n_features:,} features, and the limit is {MAX_FEATURES:,}")
    work_dir, workload = resources.work_dir, estimate_workload(schema, row_count, config, len(config.levels))
    create_work_directory(work_dir)
    # The size of sparse rows is not known before they are read.
    plan = plan_memory(
        resources.memory_budget, resources.n_jobs, workload, work_dir is None and schema.n_features == source.n_features
    )
    with (
        handle_sigterm(),
        single_blas_thread,
        report_disk_usage(work_dir, workload.total_storage_bytes),
        ExitStack() as stack,
    ):
        directory = None
        if work_dir is not None:
            directory = create_run_directory(work_dir, f"rows-{os.getuid()}")
        elif not plan.in_memory:
            directory = stack.enter_context(create_temp_directory(resolve_work_directory(None)))
        if directory is not None:  # a resumed run has stored its rows already
            stored_bytes = sum(path.stat().st_size for path in directory.iterdir())
            require_space(directory, 4 * source.n_rows * schema.n_features - stored_bytes)
        backend = stack.enter_context(Backend(resources.executor, import_training_code))
        backend.probe_file_system(work_dir, source.paths)
        backend.set_process_count(plan.process_count)
        yield Run(config, resources, plan, ChunkStore(directory), backend)
