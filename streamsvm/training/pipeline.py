"""A fit, stage by stage. An update runs the same stages on all stored rows, and skips those that still serve."""

import json
from dataclasses import replace

import numpy as np

from streamsvm._utils.logs import warn_caller
from streamsvm.config import FitConfig, Resources
from streamsvm.execution.checkpoints import compute_digest
from streamsvm.execution.work_directory import open_checkpoint_store
from streamsvm.io import Source
from streamsvm.model.combination import count_outputs
from streamsvm.model.fitted_model import Model
from streamsvm.preprocessing.training_data import TrainingData
from streamsvm.training.assembly import assemble_model, build_regions
from streamsvm.training.context import FitContext, log_stage_time
from streamsvm.training.fit_state import FitState, PreviousFit, compute_model_digest, load_state, save_state
from streamsvm.training.projection_stage import bound_schema, fit_sparse_projection, is_wide_and_sparse, project_rows
from streamsvm.training.reading import Run, open_run
from streamsvm.training.samples import Samples
from streamsvm.training.shared_stages import (
    SharedResults,
    create_validator,
    fit_base_model,
    fit_encoding,
    refit_base_model,
    search_shared_hyperparameters,
    train_metric,
    validate_shared_results,
)
from streamsvm.training.update_checks import check_new_rows
from streamsvm.version import __version__


def fit_model(
    source: Source,
    config: FitConfig,
    resources: Resources,
    validation_source: Source | None = None,
    classes: np.ndarray | None = None,
) -> Model:
    """`classes` may declare labels that no row has yet."""
    is_sparse = is_wide_and_sparse(source, config)
    row_count = source.n_rows + (validation_source.n_rows if validation_source else 0)
    with open_run(source, bound_schema(source, is_sparse, config), row_count, config, resources) as run:
        with log_stage_time("reading", resources):
            # The validation rows come first, so that their errors do not wait for a long pass.
            holdout = (run.read_validation_source(validation_source, is_sparse),) if validation_source else ()
            batch = run.read_source(source, is_sparse)
            classes = batch.classes if classes is None and config.loss.is_classification else classes
            data = run.join_batches(source.name, source.schema, classes, (batch, *holdout))
        return _run_stages(run, data, source, FitState(data.batches, config.refits), None)


def update_model(model: Model, source: Source, config: FitConfig, resources: Resources) -> Model:
    """Return `model` with the rows of `source` added. `config` is that of its fit."""
    row_count = model.provenance.n_rows + source.n_rows
    with open_run(source, source.schema, row_count, config, resources) as run:
        with log_stage_time("reading", resources):
            state = load_state(run, model)
            batch = run.read_source(source, is_sparse := state.batches[0].is_sparse)
            if any(batch.data_hash == earlier.data_hash and not earlier.is_holdout for earlier in state.batches):
                warn_caller(
                    f"{source.name}: the model already holds exactly these rows, so they are not added again. "
                    "To count them twice, pass a sample_weight."
                )
                return model
            schema = source.schema.input_schema if is_sparse else source.schema
            data = run.join_batches(source.name, schema, model.classes, (*state.batches, batch))
        with log_stage_time("update checks", resources):
            state = check_new_rows(data, model, state, config)
        return _run_stages(replace(run, config=replace(config, refits=state.refits)), data, source, state, model)


def _run_stages(run: Run, data: TrainingData, source: Source, state: FitState, previous_model: Model | None) -> Model:
    """`state.shared` is None unless it holds results that still serve."""
    config, is_sparse, batches = run.config, data.batches[0].is_sparse, data.batches
    previous = PreviousFit(previous_model, state.region_digests) if previous_model and state.shared else None
    output_count = count_outputs(0 if data.classes is None else len(data.classes), config.levels)
    plan = run.plan_stages(data, bound_schema(source, is_sparse, config), output_count)
    run.backend.set_process_count(plan.process_count)
    identity = [data.data_hash, config.parameters, config.loss.name, config.refits, output_count, __version__]
    fingerprint = compute_digest(json.dumps(identity), data.classes, previous and compute_model_digest(previous.model))
    with open_checkpoint_store(run.resources.work_dir, fingerprint, plan.in_memory) as store:
        context = FitContext(replace(data, thread_count=plan.count_threads()), config, run.resources, plan, store)
        try:
            if is_sparse:
                state = state._replace(projection=(projection := state.projection or fit_sparse_projection(context)))
                context.data = project_rows(context, projection)
            samples = Samples(context.data, config, state.shared and state.shared.encoding.targets)
            if (shared := state.shared) is None:
                shared = _run_shared_stages(context, samples)
                state = state._replace(shared_row_count=data.row_count)
            if config.refits:
                context.data = context.data.include_holdout_rows()
                samples = Samples(context.data, config, shared.encoding.targets)
                if shared.base_models and not previous:
                    shared = shared._replace(
                        base_models=refit_base_model(context, samples, shared.encoding, shared.base_models.near)
                    )
            regions, digests = build_regions(context, samples, shared, previous)
            with log_stage_time("assembly", run.resources):
                model = assemble_model(context, samples, shared, regions, previous_model or source)
                save_state(context, model, state._replace(batches=batches, shared=shared, region_digests=digests))
            return model
        finally:
            run.backend.set_process_count(0)  # before their files are removed


def _run_shared_stages(context: FitContext, samples: Samples) -> SharedResults:
    encoding = fit_encoding(context, samples)
    base_models = fit_base_model(context, samples, encoding)
    trained = train_metric(context, samples, encoding, base_models)
    validator = create_validator(context, samples, encoding, base_models, trained)
    tuning = search_shared_hyperparameters(context, validator)
    if tuning.is_straight and trained.metric.straight:
        validator = replace(validator, metric=trained.metric.straight)
    validation = validate_shared_results(context, validator, tuning)
    return SharedResults(encoding, base_models, validator.metric, tuning, validation)
