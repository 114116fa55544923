"""Building the regions from the shared results, and joining all parts into one model."""

from dataclasses import replace

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.execution.work_directory import RecordStore
from streamsvm.io import Source
from streamsvm.model.base_model import BaseModel, make_empty_base_model, sum_base_models
from streamsvm.model.boxes import make_empty_boxes
from streamsvm.model.fitted_model import Model, Provenance
from streamsvm.model.predictor import Predictor
from streamsvm.model.regions import Regions
from streamsvm.model.tree import LEAF, NODE, build_forest
from streamsvm.preprocessing.encoding import encode_features, remove_fold_tables
from streamsvm.preprocessing.feature_options import encode_boxes
from streamsvm.training.context import FitContext, log_stage_time
from streamsvm.training.fit_state import PreviousFit, UpdatedRecords
from streamsvm.training.partition_stage import PartitionPlan, open_region_records, partition_rows
from streamsvm.training.region_stage import RegionWorker, train_regions
from streamsvm.training.samples import Samples
from streamsvm.training.shared_stages import SharedResults, build_task
from streamsvm.tuning.region_rows import RowBuilder, create_partitioner, create_solver
from streamsvm.tuning.region_training import RegionTrainer, join_records, make_empty_record
from streamsvm.tuning.validation_score import summarize_losses
from streamsvm.version import __version__


def build_regions(
    context: FitContext, samples: Samples, shared: SharedResults, previous: PreviousFit | None
) -> tuple[Regions, np.ndarray]:
    """Also return the digests of their rows. Where the base model predicts alone, one empty region remains."""
    config, data, store, (encoding, base_models, metric, (hyperparameters, shape, _), validation) = (
        context.config,
        context.data,
        context.store,
        shared,
    )
    task, has_offsets = build_task(encoding, config), hyperparameters.offset_fraction > 0
    solver = create_solver(metric, encoding, task, config, has_offsets)
    trainer, width = RegionTrainer(solver, hyperparameters, shape.size, config.search), solver.layout.feature_count
    if not validation.calibration.combination.uses_regions:
        forest, boxes, records = (
            build_forest(np.array([(LEAF, 0, 0, 0, 0)], NODE), np.empty((0, width))),
            make_empty_boxes(width),
            RecordStore(),
        )
        weight = samples.uniform.weights.mean(dtype=np.float64) * data.row_count * solver.weight_unit
        records.commit_records({0: make_empty_record(task.output_count, data.row_count, weight)})
        regions, headers = join_records(trainer, records, forest, boxes, config.partition.is_smooth, None)
        return regions, headers["digest"].copy()
    base_model = base_models.near.build_model() if base_models and has_offsets else None
    builder = RowBuilder(encoding.targets, metric.encoder, encoding.encoder, base_model, task)
    boxes = make_empty_boxes(width)
    if config.partition.boxes:
        points = encode_features(metric.encoder, samples.statistics)
        boxes = previous.model.regions.boxes if previous else encode_boxes(config, data.schema, metric.encoder, points)
    partitioner, shard = (
        create_partitioner(solver, metric, hyperparameters, config),
        store.open_shard("leaves", solver.layout.width),
    )
    template = previous and previous.model.regions.forest
    layout, _ = partition_rows(
        context, samples, PartitionPlan(builder, partitioner, boxes, shape.size, template, shard)
    )
    logger.info("Partitioned %d distinct rows into %d regions", np.diff(layout.spans).sum(), len(layout.spans))
    samples.release_rows()
    with log_stage_time("regions", context.resources):
        records, digests = (
            open_region_records(context, context.digest),
            frozenset(previous.region_digests.tolist() if previous else ()),
        )
        train_regions(context, RegionWorker(trainer, layout, shape, shard, digests), records)
        data.backend.set_process_count(0)
        shard.discard_rows()
        records = UpdatedRecords(records, previous) if previous else records
        regions, headers = join_records(
            trainer, records, layout.forest, boxes, config.partition.is_smooth, store.directory
        )
    return regions, headers["digest"].copy()


def assemble_model(
    context: FitContext, samples: Samples, shared: SharedResults, regions: Regions, origin: Model | Source
) -> Model:
    """`origin` gives the targets' names."""
    data, config, (encoding, _, metric, tuning, (calibration, intervals, losses)) = context.data, context.config, shared
    task, scales, background = build_task(encoding, config), encoding.targets.scales, encoding.background
    row_count, target_name = (
        sum(batch.row_count for batch in data.training_batches),
        origin.provenance.target if isinstance(origin, Model) else origin.target_name,
    )
    missing_fractions = {
        feature: count / row_count for feature, count in enumerate(data.missing_counts.tolist()) if count
    }
    base_model, far_model = _build_base_models(shared, task.output_count)
    model = Model(
        schema=replace(data.schema, missing_fractions=missing_fractions),
        classes=data.classes,
        loss=task.loss,
        levels=config.levels,
        target_names=origin.target_names,
        target_scales=scales._replace(minima=np.where(data.target_ranges[0] >= 0, scales.minima, -np.inf))
        if data.target_ranges.size
        else scales,
        encoder=remove_fold_tables(metric.encoder),
        regions=regions,
        base_encoder=remove_fold_tables(encoding.encoder),
        base_model=base_model,
        far_model=far_model,
        combination=calibration.combination,
        intervals=intervals,
        background=background
        if regions.summaries["n_support"].any()
        else background._replace(stored_rows=background.stored_rows[:0]),
        provenance=Provenance(data.data_hash, row_count, target_name, config.parameters, __version__, *tuning.shape),
        validation_score=losses.mean,
    )
    if not task.loss.has_target:  # the intercept puts the fraction nu of the rows below 0
        rows = samples.statistics
        offsets = compute_weighted_quantiles(
            Predictor(model).compute_terms(rows.features).scores[0], rows.weights, config.levels
        )
        return replace(model, combination=model.combination._replace(intercepts=-offsets))
    if not data.has_holdout or (holdout := samples.holdout) is None:
        return model
    scores = Predictor(model).compute_terms(holdout.features).scores
    return replace(model, validation_score=summarize_losses(task, scales, holdout, scores).mean)


def _build_base_models(shared: SharedResults, output_count: int) -> tuple[BaseModel, BaseModel]:
    """Return the base model and the far model. Without regions, they are one weighted mean."""
    empty, (combination, far_fraction) = make_empty_base_model(output_count), shared.validation.calibration
    near, far = (empty if one is None else one.build_model() for one in (shared.base_models or (None, None))[:2])
    return (
        (near, far)
        if combination.uses_regions
        else (sum_base_models([near, far], [1 - far_fraction, far_fraction]), empty)
    )
