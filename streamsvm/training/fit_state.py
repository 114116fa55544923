"""What `partial_fit` needs beside the model. It lies in `work_dir`, under a name that follows from the model."""

import json
from typing import NamedTuple

import numpy as np

from streamsvm._utils.atomic_write import sync_path
from streamsvm.execution.checkpoints import compute_digest, load_checkpoint, save_checkpoint
from streamsvm.execution.work_directory import RecordStore, open_run_with_records, resolve_work_directory
from streamsvm.model.fitted_model import Model
from streamsvm.model.regions import RegionBlender
from streamsvm.preprocessing.profile import Batch
from streamsvm.preprocessing.projection_fitting import TrainingProjection
from streamsvm.training.context import FitContext
from streamsvm.training.format2_rows import FORMAT2_STATE_KEY, convert_format2_rows
from streamsvm.training.reading import Run
from streamsvm.training.shared_stages import SharedResults
from streamsvm.tuning.region_training import RECORD_HEADER

_STATE_KEY = 0


class FitState(NamedTuple):
    batches: tuple[Batch, ...]
    refits: bool
    projection: TrainingProjection | None = None
    shared: SharedResults | None = None
    shared_row_count: int = 0  # when the shared stages ran
    # Of the rows since then, before each was trained on: their count, summed loss, and count within their intervals.
    new_row_totals: np.ndarray = np.zeros(3)
    region_digests: np.ndarray = np.empty(0, np.uint64)


class PreviousFit(NamedTuple):
    """A model whose shared results an update keeps."""

    model: Model
    region_digests: np.ndarray


class UpdatedRecords(RecordStore):
    """Replaces each record that is only a digest by the previous region of those rows."""

    def __init__(self, records: RecordStore, previous: PreviousFit) -> None:
        self._stored, self._regions = records, previous.model.regions
        self._blender, self._reaches = (
            RegionBlender(self._regions, previous.model.n_outputs),
            self._regions.forest.nodes["reach"][self._regions.forest.leaves],
        )
        self._region_by_digest = {digest: region for region, digest in enumerate(previous.region_digests.tolist())}

    def read_record(self, key: int) -> bytes:
        if len(record := self._stored.read_record(key)) >= RECORD_HEADER.itemsize:
            return record
        region = self._region_by_digest[digest := int.from_bytes(record, "little")]
        header = np.array((self._regions.summaries[region], self._reaches[region], 0, 0, digest), RECORD_HEADER)
        return header.tobytes() + self._blender.read_words(region).tobytes()

    def get_size(self, key: int) -> int:
        return size if (size := self._stored.get_size(key)) >= RECORD_HEADER.itemsize else len(self.read_record(key))


def compute_model_digest(model: Model) -> str:
    """Return a digest that `save`, `load` and the migration from format 2 preserve."""
    provenance = json.dumps([model.provenance.data_hash, model.provenance.parameters], sort_keys=True)
    return compute_digest(provenance, model.encoder, model.regions.forest.nodes, model.regions.checksums)


def save_state(context: FitContext, model: Model, state: FitState) -> None:
    """The rows reach the disk first, as no later call can read them from their source again."""
    if not context.store.resumable or _STATE_KEY in (
        records := context.store.open_records(f"model-{compute_model_digest(model)}")
    ):
        return
    paths = [context.data.store.get_path(stored) for batch in state.batches for stored in batch.chunks]
    for path in [*paths, paths[0].parent]:
        sync_path(path)
    save_checkpoint(records, _STATE_KEY, state)


def load_state(run: Run, model: Model) -> FitState:
    directory, state = resolve_work_directory(run.resources.work_dir), None
    with open_run_with_records(directory, f"model-{compute_model_digest(model)}") as records:
        if records is not None and _STATE_KEY in records:
            state = load_checkpoint(records, _STATE_KEY, FitState)
        elif records is not None and FORMAT2_STATE_KEY in records:
            batches = convert_format2_rows(records.read_arrays(FORMAT2_STATE_KEY), directory, model, run.chunk_store)
            state = FitState(batches, False) if batches else None
    if not state or not all(run.chunk_store.is_intact(stored) for batch in state.batches for stored in batch.chunks):
        raise ValueError(
            f"work_dir {directory} does not hold the training rows of this model, which partial_fit needs. Set "
            "work_dir to the directory that the model was fitted and updated in. If it had none, or the directory is "
            "lost or damaged, call fit with work_dir set."
        )
    return state
