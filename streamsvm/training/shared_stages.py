"""The stages whose results all regions share. They read samples, so their time barely grows with the rows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm.base_model.blocks import fit_block_keys
from streamsvm.base_model.ensemble import BaseModels, Ensemble, fit_base_models, refit_ensemble
from streamsvm.base_model.loss_selection import has_outlying_residuals
from streamsvm.base_model.sampling import BinnedSample, draw_binned_sample
from streamsvm.config import FitConfig
from streamsvm.execution.memory_plan import REMOTE_GRAM_BYTES
from streamsvm.metric.dense_sample import Cells, select_dense_cells
from streamsvm.metric.metric import Metric, MetricTraining, select_region_columns
from streamsvm.model.background import summarize_features
from streamsvm.model.encoder import NUMBER
from streamsvm.preprocessing.encoding import Encoding, encode_features
from streamsvm.preprocessing.feature_encoding import fit_encoder
from streamsvm.preprocessing.feature_options import check_latitudes, resolve_feature_options
from streamsvm.svm.losses import find_loss
from streamsvm.svm.task import Task
from streamsvm.training.context import FitContext, stage
from streamsvm.training.samples import Samples
from streamsvm.tuning.calibration import Validation, validate_model
from streamsvm.tuning.out_of_fold import Validator
from streamsvm.tuning.shared_search import Tuning, search_hyperparameters


class SharedResults(NamedTuple):
    encoding: Encoding
    base_models: BaseModels | None
    metric: Metric
    tuning: Tuning
    validation: Validation


class MetricResult(NamedTuple):
    metric: Metric
    cells: Cells | None  # of the dense sample


def build_task(encoding: Encoding, config: FitConfig) -> Task:
    loss, factors = config.loss, (scales := encoding.targets.scales).factors
    loss = loss if encoding.loss_name == loss.name else find_loss(encoding.loss_name, loss.is_classification)
    epsilon = None if config.svm.epsilon is None else config.svm.epsilon * float(factors[0])
    floors = tuple(scales.encode_values(scales.minima).tolist())
    return Task(loss, len(encoding.targets.class_weights), config.levels, len(factors), epsilon, floors)


@stage("encoding")
def fit_encoding(context: FitContext, samples: Samples) -> Encoding:
    data, config, statistics = context.data, context.config, samples.statistics
    options = resolve_feature_options(data.schema, config)
    if options.signs.any() and data.classes is not None and len(data.classes) > 2:
        raise ValueError(f"monotonic_cst requires regression or two classes, and the target has {len(data.classes)}")
    check_latitudes(options, samples.uniform.features)
    encoder, loss_name = fit_encoder(data, samples.uniform, samples.targets, options, config), config.loss.name
    if config.selects_loss:
        target_range = samples.targets.scales.encode_values(data.target_ranges)[:, 0]
        if has_outlying_residuals(samples.uniform, encoder, target_range, data.row_count, config, data.thread_count):
            loss_name = "huber"
    signs = options.signs[encoder.columns["source"]] * (encoder.columns["kind"] == NUMBER)
    return Encoding(loss_name, samples.targets, encoder, signs, summarize_features(statistics.features, data.schema))


def _draw_base_sample(context: FitContext, samples: Samples, encoding: Encoding, task: Task) -> tuple:
    config, statistics = context.config.base_model, samples.statistics
    assert config is not None
    points = encode_features(encoding.encoder, statistics)
    block_keys = fit_block_keys(context.data.schema, encoding.encoder, points, config)
    return draw_binned_sample(
        context.data, statistics, points, samples.holdout, encoding, block_keys, task, config
    ), block_keys


@stage("base model")
def fit_base_model(context: FitContext, samples: Samples, encoding: Encoding) -> BaseModels | None:
    config, task = context.config, build_task(encoding, context.config)
    if (
        not config.base_model
        or task.output_count > config.base_model.max_outputs
        or samples.uniform.row_count < config.base_model.min_rows
    ):
        return None
    sample, block_keys = _draw_base_sample(context, samples, encoding, task)
    return context.run_call(
        "Fitting the base model", partial(fit_base_models, sample, block_keys, task, encoding.targets.scheme, config)
    )


@stage("final base model")
def refit_base_model(context: FitContext, samples: Samples, encoding: Encoding, ensemble: Ensemble) -> BaseModels:
    task = build_task(encoding, context.config)
    sample: BinnedSample = _draw_base_sample(context, samples, encoding, task)[0]
    return BaseModels(
        context.run_call("Fitting the base model", partial(refit_ensemble, sample, ensemble, task, context.config))
    )


@stage("metric")
def train_metric(
    context: FitContext, samples: Samples, encoding: Encoding, base_models: BaseModels | None
) -> MetricResult:
    """A uniform sample gives a first metric, and cells that are compact in it give a sample at the full density."""
    config, row_count, name = context.config, context.data.row_count, "Training the metric"
    metric, training, cells = Metric(select_region_columns(encoding), np.empty((0, 0), np.float32)), None, None
    box_features = resolve_feature_options(context.data.schema, config).box_features
    if config.svm.is_learned and config.svm.is_stationary:
        training = MetricTraining(encoding, base_models and base_models.near, build_task(encoding, config), config)
        training = context.run_call(
            name, partial(training.train_on_uniform_sample, samples.uniform, row_count, samples.is_complete)
        )
        metric = training.build_metric(box_features)
    if not samples.is_complete:
        cells = select_dense_cells(
            samples.uniform, samples.holdout, metric.encoder, metric.steepness, row_count, config.sample, config.seed
        )
        if training is not None:
            training = context.run_call(name, partial(training.train_on_dense_sample, samples.get_dense(cells)))
            metric = training.build_metric(box_features)
    return MetricResult(metric, cells)


def create_validator(
    context: FitContext, samples: Samples, encoding: Encoding, base_models: BaseModels | None, trained: MetricResult
) -> Validator:
    config, holdout, (metric, cells) = context.config, samples.holdout, trained
    holdout = cells.select_rows(holdout, config.seed) if cells and holdout else holdout
    is_remote = context.data.backend.shares_directory
    gram_bytes = REMOTE_GRAM_BYTES if is_remote else context.plan.plan_validation().gram_bytes
    return Validator(
        samples.get_dense(cells),
        holdout,
        encoding,
        base_models,
        metric,
        metric,
        build_task(encoding, config),
        config,
        gram_bytes,
    )


def _run_validator[Result](context: FitContext, name: str, call: partial[Result]) -> Result:
    return context.data.backend.run_call(name, call, context.plan.plan_validation().thread_count)


@stage("search")
def search_shared_hyperparameters(context: FitContext, validator: Validator) -> Tuning:
    tuning = _run_validator(context, "Searching", partial(search_hyperparameters, validator, context.data.row_count))
    logger.info("Selected %s and %s", tuning.hyperparameters, tuning.shape)
    return tuning


@stage("validation")
def validate_shared_results(context: FitContext, validator: Validator, tuning: Tuning) -> Validation:
    data, batches = context.data, context.data.training_batches
    latest_rows = max(batches[-1].row_count, context.config.update.latest_rows)
    first_latest_row = max(data.row_count - latest_rows, batches[0].row_count)
    return _run_validator(
        context, "Validating", partial(validate_model, validator, tuning, data.schema, first_latest_row)
    )
