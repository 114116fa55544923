"""A fit, stage by stage."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import xxhash

from streamsvm._utils.atomic_write import require_space
from streamsvm._utils.logs import logger
from streamsvm._utils.rows import EXTRA_COLUMNS
from streamsvm.config import FitConfig, Resources, get_initial_region_config
from streamsvm.execution.checkpoints import Stage, compute_digest, load_or_compute_checkpoint
from streamsvm.execution.memory_plan import (
    MAX_BYTES_IN_MEMORY,
    REMOTE_GRAM_BYTES,
    WorkerPlan,
    Workload,
    create_budget_error,
    plan_first_pass,
    plan_memory,
)
from streamsvm.execution.pool import handle_sigterm, scope_kernel_cache, single_blas_thread
from streamsvm.execution.source_passes import SourceReader
from streamsvm.execution.stage_timing import log_stage_time
from streamsvm.execution.system_memory import release_freed_memory
from streamsvm.execution.task_runner import TaskRunner
from streamsvm.execution.work_directory import (
    RecordStore,
    create_work_directory,
    open_checkpoint_store,
    resolve_work_directory,
)
from streamsvm.io import Schema, Source
from streamsvm.model.combination import count_outputs
from streamsvm.model.fitted_model import Model
from streamsvm.partitioning.overlap import PartitionedRows
from streamsvm.preprocessing.data_profile import MAX_FEATURES, DataProfile, get_classes, profile_data
from streamsvm.preprocessing.encoding_stage import Encoding, fit_encoding
from streamsvm.preprocessing.preparation import PreprocessingResult, prepare_partitioning
from streamsvm.preprocessing.validation_sample import attach_validation_sample, profile_validation_rows
from streamsvm.training.assembly import assemble_model
from streamsvm.training.context import FitContext
from streamsvm.training.partition_stage import TopTrees, grow_top_trees, partition_rows
from streamsvm.training.projection_stage import project_wide_source
from streamsvm.training.refit_state import save_fit_state
from streamsvm.training.training_stage import train_regions
from streamsvm.tuning.tuning_regions import apply_region_config, get_largest_region_config
from streamsvm.tuning.tuning_stage import TuningResult, tune_model
from streamsvm.version import __version__

MAX_REGION_ROWS = 500_000
_SHORT_PASS_MAX_VALUES = 1 << 26
_MAX_THREAD_PASS_VALUES = 1 << 29  # threads finish a first pass of this size while worker processes start


def fit_model(
    source: Source, config: FitConfig, resources: Resources, validation_source: Source | None = None
) -> Model:
    create_work_directory(resources.work_dir)
    with handle_sigterm(), single_blas_thread:
        source = project_wide_source(source, config, resources)
    if source.training_projection and validation_source is not None and (inputs := validation_source.model):
        validation_source = replace(validation_source, model=inputs._replace(projected_schema=source.schema))
    _check_resource_limits(source, config, resources)
    with handle_sigterm(), single_blas_thread, TaskRunner(resources.executor) as runner:
        with log_stage_time("profiling"):
            profile = _run_profile_stage(source, validation_source, config, resources, runner)
        with log_stage_time("encoding"):
            encoding = _run_encoding_stage(source, profile, config, resources, runner)
        with _open_context(source, profile, encoding, config, resources, runner) as context:
            with log_stage_time("bucketing"):
                fit = partial(_plan_buckets, source.schema, source.n_rows, profile, encoding, config)
                preprocessed, top_trees = runner.run_stage("Growing the top of the tree", fit)
                profile = profile.without_sample()
                del fit
                release_freed_memory(resources.memory_budget)
            partitioned = partition_rows(context, profile.chunk_hashes, preprocessed, top_trees)
            layout = partitioned.layout
            logger.info("Partitioned %d distinct rows into %d leaves", layout.row_count, len(layout.spans))
            with log_stage_time("tuning"):
                tuning_result = run_tuning_stage(context, partitioned, preprocessed, profile.weighted_row_count)
            with log_stage_time("training"):
                layout = apply_region_config(layout, config, tuning_result.region_config)
                records = _run_training_stage(context, partitioned._replace(layout=layout), preprocessed, tuning_result)
            with log_stage_time("assembly"):
                model = assemble_model(
                    config, context.store.directory, source, profile, preprocessed, layout, tuning_result, records
                )
                preprocessed = replace(preprocessed, validation_rows=None)
                save_fit_state(context.store, model, preprocessed, tuning_result, layout, partitioned.checksums)
                return model


def _run_profile_stage(
    source: Source, validation_source: Source | None, config: FitConfig, resources: Resources, runner: TaskRunner
) -> DataProfile:
    plan = plan_first_pass(resources.memory_budget, resources.n_jobs, _estimate_min_workload(source, config))
    runner.probe_file_system(resources.work_dir, source.paths)
    runner.set_process_count(plan.process_count if runner.executor is None else 0)
    uses_runner = runner.shares_directory or source.n_rows * source.n_features > _MAX_THREAD_PASS_VALUES
    thread_count = plan.count_reading_threads(runner.process_count)
    reader = SourceReader(source, runner if uses_runner else None, thread_count, resources.verbose)
    if validation_source is None:
        profile = profile_data(reader, config.loss.is_classification, config.seed)
    else:  # the validation rows come first, so that their errors do not wait for a long pass
        validation_reader = reader._replace(source=validation_source, runner=None)
        validation_profile = profile_validation_rows(validation_reader, config.loss, config.seed)
        profile = profile_data(reader, config.loss.is_classification, config.seed)
        profile = attach_validation_sample(source, profile, validation_source, validation_profile)
    if source.missing_fractions is not None:
        source.missing_fractions.update(filter(lambda item: item[1], enumerate(profile.missing_fractions.tolist())))
    release_freed_memory(resources.memory_budget)
    return profile


def _run_encoding_stage(
    source: Source, profile: DataProfile, config: FitConfig, resources: Resources, runner: TaskRunner
) -> Encoding:
    """This opens the store for itself, because the memory plan depends on the encoding."""
    fit = partial(fit_encoding, source.schema, profile, config, get_classes(source, profile), resources.n_jobs)
    work_dir, disk_bytes = resources.work_dir, _estimate_min_workload(source, config).total_storage_bytes
    with open_checkpoint_store(work_dir, _compute_fingerprint(profile, config), work_dir is None, disk_bytes) as store:
        compute = partial(runner.run_stage, "Training the encoder", fit)
        return load_or_compute_checkpoint(store, Stage.ENCODING, Encoding, compute)


@contextmanager
def _open_context(
    source: Source,
    profile: DataProfile,
    encoding: Encoding,
    config: FitConfig,
    resources: Resources,
    runner: TaskRunner,
) -> Iterator[FitContext]:
    output_count = count_outputs(len(profile.labels), config.levels)
    workload = _estimate_workload(source, config, encoding.row_encoder.width, output_count)
    plan = plan_memory(resources.memory_budget, resources.n_jobs, workload, resources.work_dir is None)
    runner.set_process_count(plan.process_count if runner.executor is None else 0)
    fingerprint = _compute_fingerprint(profile, config)
    del profile  # this frame outlives the sample
    with open_checkpoint_store(resources.work_dir, fingerprint, plan.in_memory, workload.total_storage_bytes) as store:
        try:
            yield FitContext(source, config, resources, plan, store, runner)
        finally:
            runner.set_process_count(0)  # before their files are removed


def _plan_buckets(
    schema: Schema, row_count: int, profile: DataProfile, encoding: Encoding, config: FitConfig
) -> tuple[PreprocessingResult, TopTrees]:
    preprocessed = prepare_partitioning(schema, profile, encoding, config)
    top_trees = grow_top_trees(row_count, preprocessed, config)
    return replace(preprocessed, sample=preprocessed.sample[:0].copy()), top_trees


def run_tuning_stage(
    context: FitContext, partitioned: PartitionedRows, preprocessed: PreprocessingResult, row_count: int
) -> TuningResult:
    runner = context.runner
    workers, verbose = context.memory_plan.plan_tuning_workers(runner.process_count), context.resources.verbose
    if runner.shares_directory:
        workers, verbose = WorkerPlan(1, False, REMOTE_GRAM_BYTES, 1), False
    tune = partial(_tune_with_kernel_cache, partitioned, preprocessed, context.config, workers, row_count, verbose)
    return load_or_compute_checkpoint(
        context.store, Stage.TUNING, TuningResult, partial(runner.run_stage, "Tuning", tune)
    )


def _tune_with_kernel_cache(*arguments: Any) -> TuningResult:
    with scope_kernel_cache():
        return tune_model(*arguments)


def _run_training_stage(
    context: FitContext, partitioned: PartitionedRows, preprocessed: PreprocessingResult, tuning_result: TuningResult
) -> RecordStore:
    (layout, shard, checksums), (plan, region_config, _), task = partitioned, tuning_result, preprocessed.task
    # Keyed by all their inputs, so that one model never mixes regions of two tuning results.
    digest = compute_digest(preprocessed.row_encoder, task.metric, layout, checksums, plan, region_config)
    records = context.store.open_records(f"regions-{digest}")
    release_freed_memory(context.resources.memory_budget)
    with scope_kernel_cache():
        train_regions(context, layout, shard, task, tuning_result, records)
    context.runner.set_process_count(0)
    shard.release()
    if not context.store.resumable:
        shard.discard_rows()
    release_freed_memory(context.resources.memory_budget)
    return records


def _check_resource_limits(source: Source, config: FitConfig, resources: Resources) -> None:
    """Raise before a long pass if a limit is exceeded. After a short pass, the error states the exact need."""
    if source.n_features > MAX_FEATURES:
        raise ValueError(f"{source.name} has {source.n_features:,} features, and the limit is {MAX_FEATURES:,}")
    min_workload = _estimate_min_workload(source, config)
    if source.n_rows * source.n_features > _SHORT_PASS_MAX_VALUES:
        if (total := resources.memory_budget) and total < min_workload.min_bytes:
            with_missing_values = min_workload._replace(width=min_workload.width + source.n_features)
            raise create_budget_error(
                total, with_missing_values, ", and more for many classes" * config.loss.is_classification
            )
        if resources.work_dir is None and min_workload.total_storage_bytes > MAX_BYTES_IN_MEMORY:
            require_space(
                resolve_work_directory(None), 2 * 4 * min_workload.width * source.n_rows * config.n_partitions
            )


def _estimate_min_workload(source: Source, config: FitConfig) -> Workload:
    return _estimate_workload(source, config, source.n_features + EXTRA_COLUMNS, len(config.levels))


def _estimate_workload(source: Source, config: FitConfig, width: int, n_outputs: int) -> Workload:
    size, overlap = get_largest_region_config(config, width, n_outputs)
    region_rows = min(source.n_rows, round(size * (1 + overlap)))
    if region_rows > MAX_REGION_ROWS:
        raise ValueError(
            f"region_size and overlap allow regions of {region_rows:,} rows, and the limit is {MAX_REGION_ROWS:,}"
        )
    n_rows = source.n_rows * config.n_partitions * max(len(config.boxes), 1)
    return Workload(n_rows, width, n_outputs, region_rows, get_initial_region_config(config).region_size)


def _compute_fingerprint(profile: DataProfile, config: FitConfig) -> str:
    key = json.dumps([profile.data_hash, config.parameters, config.loss.is_classification, config.seed, __version__])
    return xxhash.xxh3_128_hexdigest(key.encode())
