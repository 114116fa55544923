"""An update, stage by stage. It is a run of its own in `work_dir`, so that the earlier runs and models stay valid."""

from dataclasses import replace

import numpy as np
import xxhash

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig, Resources, get_initial_region_config
from streamsvm.execution.checkpoints import compute_digest
from streamsvm.execution.memory_plan import MemoryPlan, Workload, plan_memory
from streamsvm.execution.pool import handle_sigterm, scope_kernel_cache, single_blas_thread
from streamsvm.execution.source_passes import SourceReader, compute_chunk_row_count, count_input_columns
from streamsvm.execution.stage_timing import log_stage_time
from streamsvm.execution.task_runner import TaskRunner
from streamsvm.execution.work_directory import Records, RecordStore, open_checkpoint_store, resolve_work_directory
from streamsvm.io import Source
from streamsvm.model.fitted_model import Model
from streamsvm.model.predictor import Predictor
from streamsvm.partitioning.overlap import PartitionedRows
from streamsvm.preprocessing.data_profile import DataProfile, profile_data
from streamsvm.training.assembly import assemble_model
from streamsvm.training.context import FitContext
from streamsvm.training.fitting import run_tuning_stage
from streamsvm.training.refit_encoding import extend_warps, map_labels, warn_about_unknown_values, warn_caller
from streamsvm.training.refit_partition import RETRAINED, UpdatedPartition, update_partition
from streamsvm.training.refit_state import RefitState, compute_model_digest, load_state, save_state
from streamsvm.training.training_stage import train_regions
from streamsvm.training.worker import RECORD_HEADER

_MIN_REGION_FRACTION = 0.5  # of a prediction; below it, new rows have little effect
_MAX_NEW_FRACTION = 0.1  # of the rows; a larger batch changes most regions anyway
_SEGMENT_BYTES = 32  # of each pair of a chunk and a leaf: its count, its bounds and their copy in a bucket


class _UpdateRecordStore(RecordStore):
    """The records of the retrained regions, and the previous model's regions for the rest."""

    def __init__(self, retrained: RecordStore, model: Model, previous_regions: np.ndarray) -> None:
        self._retrained, self._model, self._previous_regions = retrained, model, previous_regions
        self._predictor, self._leaves = Predictor(model), model.forest.leaves

    def __contains__(self, key: int) -> bool:
        return self._previous_regions[key] != RETRAINED or key in self._retrained

    def commit_records(self, payloads: Records) -> None:
        self._retrained.commit_records(payloads)

    def read_record(self, key: int) -> bytes:
        if (region := int(self._previous_regions[key])) == RETRAINED:
            return self._retrained.read_record(key)
        model = self._model
        self._predictor.read_expansion(region)  # verifies it, as assembly would give a damaged region a new checksum
        header = np.array((model.summaries[region], model.forest.nodes["reach"][self._leaves[region]]), RECORD_HEADER)
        record = header.tobytes() + model.blobs.words[model.starts[region] : model.starts[region + 1]].tobytes()
        model.blobs.release()
        return record

    def get_size(self, key: int) -> int:
        if (region := self._previous_regions[key]) == RETRAINED:
            return self._retrained.get_size(key)
        return RECORD_HEADER.itemsize + 4 * int(self._model.starts[region + 1] - self._model.starts[region])


def update_model(model: Model, source: Source, config: FitConfig, resources: Resources) -> Model:
    """Return `model` with the rows of `source` added. `config` is that of its fit."""
    work_directory = resolve_work_directory(resources.work_dir)
    state = load_state(work_directory, model, config)
    # Where the base model predicts alone, the model records no overlap, and a new tuning needs the initial one.
    is_base_alone = state.tuning_result.plan.is_constant
    overlap = get_initial_region_config(config).overlap if is_base_alone else model.provenance.overlap
    config = replace(config, region_size=model.provenance.region_size, overlap=overlap)
    plan = _plan_update(model, state, source, config, resources)
    with handle_sigterm(), single_blas_thread, TaskRunner(resources.executor) as runner:
        with log_stage_time("profiling"):
            reader = SourceReader(source, None, plan.count_reading_threads(0), resources.verbose)
            profile = profile_data(reader, config.loss.is_classification, config.seed)
        if profile.data_hash in state.batch_hashes:
            warn_caller(
                f"{source.name}: the model already holds exactly these rows, so they are not added again. "
                "To count them twice, pass a sample_weight."
            )
            return model
        is_retuned = _requires_tuning(model, profile.weighted_row_count)
        state = _adapt_state(model, state, source, profile, is_retuned)
        row_encoder = map_labels(state.preprocessed.row_encoder, model, source, profile)
        profile = profile.without_sample()
        runner.probe_file_system(work_directory, source.paths)
        fingerprint = xxhash.xxh3_128_hexdigest(f"{compute_model_digest(model)}{profile.data_hash}".encode())
        with open_checkpoint_store(work_directory, fingerprint, False, plan.workload.total_storage_bytes) as store:
            context = FitContext(source, config, resources, plan, store, runner)
            with log_stage_time("partitioning"):
                preprocessed = replace(state.preprocessed, row_encoder=row_encoder)
                partition = update_partition(context, work_directory, model, state, preprocessed, profile.chunk_hashes)
            state = state._replace(rows=partition.rows)
            if is_retuned:
                with log_stage_time("tuning"):
                    state = _tune_again(context, state, model.provenance.n_rows + profile.weighted_row_count)
                partition = partition._replace(previous_regions=np.full_like(partition.previous_regions, RETRAINED))
            with log_stage_time("training"):
                records = _train_stale_regions(context, model, state, partition)
            with log_stage_time("assembly"):
                updated = _assemble_update(context, model, state, profile, records, is_retuned)
                save_state(store, updated, state)
    return updated


def _plan_update(
    model: Model, state: RefitState, source: Source, config: FitConfig, resources: Resources
) -> MemoryPlan:
    size, overlap = get_initial_region_config(config)
    row_count = state.rows.layout.row_count + source.n_rows * len(model.forest.roots)
    region_rows = min(row_count, round(size * (1 + overlap)))
    workload = Workload(row_count, state.preprocessed.width, model.n_outputs, region_rows, size)
    plan = plan_memory(resources.memory_budget, resources.n_jobs, workload, may_stay_in_memory=False)
    chunk_rows = compute_chunk_row_count(count_input_columns(source))
    chunk_bytes = _SEGMENT_BYTES * len(model.checksums)
    if source.n_rows > (max_rows := chunk_rows * (1 + (plan.total - workload.min_bytes) // chunk_bytes)):
        raise ValueError(
            f"{source.name} has {source.n_rows:,} rows, and within memory_budget one partial_fit adds at most "
            f"{max_rows:,} to this model: pass fewer rows per call, or raise memory_budget"
        )
    return replace(plan, total=plan.total - source.n_rows // chunk_rows * chunk_bytes)


def _requires_tuning(model: Model, new_row_count: int) -> bool:
    """Whether a fixed base model would hold back the effect of the new rows."""
    return not model.base_model.is_empty and (
        new_row_count > _MAX_NEW_FRACTION * model.provenance.n_rows
        or _compute_region_fraction(model) < _MIN_REGION_FRACTION
    )


def _tune_again(context: FitContext, state: RefitState, row_count: int) -> RefitState:
    shard = state.rows.open_shard(resolve_work_directory(context.resources.work_dir), state.preprocessed.width)
    partitioned = PartitionedRows(state.rows.layout, shard, state.rows.checksums)
    return state._replace(tuning_result=run_tuning_stage(context, partitioned, state.preprocessed, row_count))


def _adapt_state(model: Model, state: RefitState, source: Source, profile: DataProfile, is_retuned: bool) -> RefitState:
    """Extend the encoder over the new rows, and warn where the fixed parts of the model limit their effect."""
    preprocessed = state.preprocessed
    preprocessed.task.loss.check_target_range(profile.target_range[0], np.inf)  # a batch of zeros is valid
    warn_about_unknown_values(model, source, profile)
    features = extend_warps(preprocessed.row_encoder.features, model, source, profile.sample.features, is_retuned)
    if model.schema.projection is not None:
        warn_caller(
            "partial_fit keeps the projection of the sparse columns, so it learns no effect of a column that was "
            "rare or all zero in fit, such as a new word. To learn those, call fit on all rows."
        )
    row_count = model.provenance.n_rows
    if row_count <= 2 * state.fit_row_count < row_count + profile.weighted_row_count:
        warn_caller(
            f"partial_fit has more than doubled the {state.fit_row_count:,} rows that the encoder and its metric "
            "were fitted on. A fit on all rows may be more accurate."
        )
    return state._replace(
        preprocessed=replace(preprocessed, row_encoder=replace(preprocessed.row_encoder, features=features)),
        batch_hashes=(*state.batch_hashes, profile.data_hash),
    )


def _compute_region_fraction(model: Model) -> float:
    """Return the regions' part of the standard deviations of their term and the base model's, over the probes."""
    region_terms = model.combination.combine_scores(Predictor(model).compute_region_scores(model.probes), 0.0)
    region_spread = region_terms.std(axis=0).sum()
    base_spread = model.base_model.compute_scores(model.probes).std(axis=0).sum()
    return float(region_spread / (region_spread + base_spread)) if base_spread else 1.0


def _train_stale_regions(
    context: FitContext, model: Model, state: RefitState, partition: UpdatedPartition
) -> RecordStore:
    plan, runner, layout = context.memory_plan, context.runner, partition.rows.layout
    is_stale = partition.previous_regions == RETRAINED
    logger.info("Retraining %d of %d regions", is_stale.sum(), len(is_stale))
    retrained = context.store.open_records(f"regions-{compute_digest(partition, state.tuning_result.plan)}")
    records = _UpdateRecordStore(retrained, model, partition.previous_regions)
    shard = partition.rows.open_shard(resolve_work_directory(context.resources.work_dir), state.preprocessed.width)
    stale_plan = replace(plan, workload=plan.workload._replace(n_rows=int(np.diff(layout.spans[is_stale]).sum())))
    try:
        if runner.executor is None and stale_plan.process_count:  # few regions do not repay starting processes
            runner.set_process_count(plan.process_count)
        with scope_kernel_cache():
            train_regions(context, layout, shard, state.preprocessed.task, state.tuning_result, records)
    finally:
        runner.set_process_count(0)
    return records


def _assemble_update(
    context: FitContext, model: Model, state: RefitState, profile: DataProfile, records: RecordStore, is_retuned: bool
) -> Model:
    arguments = context.source, profile, state.preprocessed, state.rows.layout, state.tuning_result, records
    assembled = assemble_model(context.config, context.store.directory, *arguments)
    provenance = replace(
        model.provenance,
        data_hash=xxhash.xxh3_128_hexdigest(f"{model.provenance.data_hash}{profile.data_hash}".encode()),
        n_rows=model.provenance.n_rows + profile.weighted_row_count,
        version=assembled.provenance.version,
        overlap=assembled.provenance.overlap,
    )
    tuned = assembled if is_retuned else model
    return replace(
        model,
        minimum=None if assembled.minimum is None else model.minimum,
        target_scales=model.target_scales.remove_violated_minima(profile.target_minima),
        encoder=assembled.encoder,
        base_model=tuned.base_model,
        combination=tuned.combination,
        intervals=tuned.intervals,
        validation_score=tuned.validation_score,
        forest=assembled.forest,
        summaries=assembled.summaries,
        starts=assembled.starts,
        checksums=assembled.checksums,
        blobs=assembled.blobs,
        provenance=provenance,
    )
