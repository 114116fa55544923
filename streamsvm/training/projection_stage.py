"""The first stage of a fit on wide sparse data. Later stages see a dense source of a few coordinates."""

import json
from functools import partial

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig, Resources
from streamsvm.execution.checkpoints import Stage, compute_digest, load_or_compute_checkpoint
from streamsvm.execution.system_memory import release_freed_memory
from streamsvm.execution.work_directory import open_checkpoint_store
from streamsvm.io import Source
from streamsvm.model.projection import TrainingProjection
from streamsvm.preprocessing.data_profile import MAX_FEATURES
from streamsvm.version import __version__

MAX_UNPROJECTED_COLUMNS = 512
MIN_UNPROJECTED_DENSITY = 0.05
_MAX_CHECKPOINT_BYTES = 64 << 20


def project_wide_source(source: Source, config: FitConfig, resources: Resources) -> Source:
    """Return `source` with a fitted projection, or unchanged if its chunks are to be made dense."""
    if source.n_features <= MAX_UNPROJECTED_COLUMNS or not source.is_sparse:
        return source
    if reason := _find_reason_for_dense_rows(source, config):
        if source.n_features > MAX_FEATURES:
            raise ValueError(
                f"{source.name} has {source.n_features:,} sparse features, and the limit is {MAX_FEATURES:,} {reason}. "
                "Reduce the columns first, such as with TruncatedSVD, or use StreamSVC's or StreamSVR's defaults"
            )
        return source
    # Deferred: these import much of scikit-learn.
    from streamsvm.preprocessing.projection_fitting import fit_projection
    from streamsvm.preprocessing.sparse_sample import profile_sparse_rows

    is_classification, work_dir = config.loss.is_classification, resources.work_dir
    sample, nonzero_count, data_hash = profile_sparse_rows(source, is_classification, config.seed, resources.verbose)
    if (
        source.n_features <= MAX_FEATURES
        and nonzero_count >= MIN_UNPROJECTED_DENSITY * source.n_rows * source.n_features
    ):
        return source
    if source.has_groups or source.target_names:  # the linear scores have folds of their own
        raise ValueError(
            f"{source.name} is wide and sparse, which supports neither groups nor several targets. Pass the held-out "
            "groups as X_val, fit a model for each target, or reduce the columns first, such as with TruncatedSVD."
        )
    if not len(sample.y):
        raise ValueError(f"{source.name}: every sample weight is zero. At least one must be positive.")
    digest = compute_digest(json.dumps([data_hash, is_classification, config.seed, __version__]))
    with open_checkpoint_store(work_dir, f"projection-{digest}", work_dir is None, _MAX_CHECKPOINT_BYTES) as store:
        fit = partial(fit_projection, source, sample, is_classification, config.seed, resources.verbose)
        projection = load_or_compute_checkpoint(store, Stage.ENCODING, TrainingProjection, fit)
    logger.info("Projected %d sparse columns to %d coordinates", source.n_features, projection.width)
    del sample, fit
    release_freed_memory(resources.memory_budget)
    return source.apply_projection(projection)


def _find_reason_for_dense_rows(source: Source, config: FitConfig) -> str | None:
    """Return the parameter that refers to the input columns, if any."""
    if config.scaling != "learned":
        return f"with scaling={config.scaling!r}, which applies the kernel to every column"
    if config.boxes:
        return "where regions is a list of boxes"
    return "with categorical_features" if source.categorical_indices else None
