"""The first stage of a fit on wide sparse rows. Later stages see a few dense coordinates."""

from dataclasses import replace
from functools import partial

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig
from streamsvm.execution.chunk_store import ChunkStore, StoredChunk
from streamsvm.io import Chunk, Schema, Source
from streamsvm.model.schema import project_schema
from streamsvm.preprocessing.projection_fitting import TrainingProjection, fit_projection
from streamsvm.preprocessing.training_data import ChunkReference, TrainingData
from streamsvm.training.context import FitContext, log_stage_time, stage
from streamsvm.training.reading import MAX_FEATURES


def is_wide_and_sparse(source: Source, config: FitConfig) -> bool:
    """Whether the rows are to be projected. Otherwise their chunks are made dense."""
    if source.n_features <= config.projection.max_unprojected_columns or not source.is_sparse:
        return False
    if reason := _find_reason_for_dense_rows(source, config):
        if source.n_features > MAX_FEATURES:
            raise ValueError(
                f"{source.name} has {source.n_features:,} sparse features, and the limit is {MAX_FEATURES:,} {reason}. "
                "Reduce the columns first, such as with TruncatedSVD, or use StreamSVC's or StreamSVR's defaults"
            )
        return False
    max_values = config.projection.max_density * source.n_rows * source.n_features
    return (
        source.n_features > MAX_FEATURES
        or sum(chunk.features.nnz for chunk in source.iter_sparse_blocks(source.n_rows)) < max_values
    )


def _find_reason_for_dense_rows(source: Source, config: FitConfig) -> str | None:
    """Return the parameter that refers to the input columns, if any."""
    if not config.svm.is_learned:
        return f"with scaling={config.encoder.scaling!r}, which applies the kernel to every column"
    if config.partition.boxes:
        return "where regions is a list of boxes"
    if (
        config.encoder.periods
        or config.encoder.coordinates
        or (config.base_model and config.base_model.monotonic is not None)
    ):
        return "with periodic_features, coordinates or monotonic_cst"
    return "with categorical_features" if source.categorical_indices else None


def bound_schema(source: Source, is_sparse: bool, config: FitConfig) -> Schema:
    """Return a schema that is at least as wide as that of the rows that the later stages see."""
    return Schema(config.projection.max_width) if is_sparse else source.schema


@stage("projection")
def fit_sparse_projection(context: FitContext) -> TrainingProjection:
    projection = fit_projection(context.data, context.config)
    logger.info(
        "Projected %d sparse columns to %d coordinates", context.data.schema.n_features, projection.projection.width
    )
    return projection


def _project_chunk(
    projection: TrainingProjection, store: ChunkStore, reference: ChunkReference, chunk: Chunk
) -> StoredChunk:
    folds = None if reference.is_holdout else projection.scheme.assign_folds(reference.row_indices, chunk.groups)
    return store.write_chunk(
        store.read_chunk(reference.stored)._replace(features=projection.project_rows(chunk.features, folds))
    )


def project_rows(context: FitContext, projection: TrainingProjection) -> TrainingData:
    data, references = context.data, context.data.list_chunks() + context.data.list_chunks(is_holdout=True)
    with log_stage_time("projecting", context.resources):
        chunks = data.map_chunks("Projecting", partial(_project_chunk, projection, data.store), references)
    schema = project_schema(data.schema, projection.projection, projection.fold_offsets.shape[1])
    batches = (
        batch._replace(
            chunks=tuple(
                stored for stored, reference in zip(chunks, references, strict=True) if reference.batch_index == index
            ),
            missing_counts=np.zeros(schema.n_features, np.int64),
            is_sparse=False,
        )
        for index, batch in enumerate(data.batches)
    )
    return replace(data, schema=schema, batches=tuple(batches))
