"""What `partial_fit` needs beside the model: the fit's settings, and where each region's rows lie in `work_dir`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamsvm.config import FitConfig
from streamsvm.execution.checkpoints import Stage, compute_digest, load_checkpoint, save_checkpoint
from streamsvm.execution.shards import ChainedShard, FileShard
from streamsvm.execution.work_directory import CheckpointStore, open_run_with_records
from streamsvm.model.fitted_model import Model
from streamsvm.partitioning.overlap import Layout
from streamsvm.preprocessing.preparation import PreprocessingResult
from streamsvm.svm.losses import find_loss
from streamsvm.tuning.tuning_stage import TuningResult


class StoredRows(NamedTuple):
    """A fit writes every leaf to its run's shard. An update writes the leaves that it changes to its own."""

    layout: Layout
    checksums: np.ndarray
    paths: tuple[str, ...]  # of the shards, relative to work_dir
    offsets: tuple[int, ...]  # of each shard's first row, in the numbering of `layout` and `checksums`

    def open_shard(self, work_directory: Path, width: int) -> ChainedShard:
        return ChainedShard(self.offsets, tuple(FileShard(work_directory / path, width) for path in self.paths))


class RefitState(NamedTuple):
    preprocessed: PreprocessingResult
    tuning_result: TuningResult
    rows: StoredRows
    fit_row_count: int  # of the `fit` that tuned the model
    batch_hashes: tuple[str, ...]  # of the data of that fit, then of each update


def compute_model_digest(model: Model) -> str:
    """Return a digest that `save` and `load` preserve."""
    provenance = json.dumps([model.provenance.data_hash, model.provenance.parameters], sort_keys=True)
    return compute_digest(provenance, model.encoder, model.forest.nodes, model.checksums)


def get_relative_path(shard: FileShard) -> str:
    return str(shard.path.relative_to(shard.path.parents[1]))


def save_fit_state(
    store: CheckpointStore,
    model: Model,
    preprocessed: PreprocessingResult,
    tuning_result: TuningResult,
    layout: Layout,
    checksums: np.ndarray,
) -> None:
    if store.resumable:
        shard = store.open_shard("leaves", 0, preprocessed.width)
        assert isinstance(shard, FileShard)
        rows, provenance = StoredRows(layout, checksums, (get_relative_path(shard),), (0,)), model.provenance
        save_state(
            store, model, RefitState(preprocessed, tuning_result, rows, provenance.n_rows, (provenance.data_hash,))
        )


def save_state(store: CheckpointStore, model: Model, state: RefitState) -> None:
    """The records are named after the model, so a model never finds the rows of another."""
    if Stage.REFIT_STATE not in (records := store.open_records(_get_records_name(model))):
        save_checkpoint(records, Stage.REFIT_STATE, _replace_loss(state, None))


def load_state(work_directory: Path, model: Model, config: FitConfig) -> RefitState:
    with open_run_with_records(work_directory, _get_records_name(model)) as records:
        if records is None or Stage.REFIT_STATE not in records:
            raise ValueError(
                f"work_dir {work_directory} does not hold the training rows of this model, which partial_fit needs. "
                "Set work_dir to the directory that the model was fitted and updated in. If it had none, or the "
                "directory is lost or damaged, call fit with work_dir set."
            )
        state = load_checkpoint(records, Stage.REFIT_STATE, RefitState)
    is_configured_loss = model.loss.name == config.loss.name
    return _replace_loss(
        state, config.loss if is_configured_loss else find_loss(model.loss.name, config.loss.is_classification)
    )


def _get_records_name(model: Model) -> str:
    return f"model-{compute_model_digest(model)}"


def _replace_loss(state: RefitState, loss: Any) -> RefitState:
    """A loss is code, which a checkpoint does not hold."""
    return state._replace(preprocessed=replace(state.preprocessed, task=replace(state.preprocessed.task, loss=loss)))
