"""Converting the rows that a model of format 2 left in `work_dir`, which are encoded, to stored chunks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from streamsvm.execution.chunk_store import ChunkStore
from streamsvm.execution.shards import FileShard
from streamsvm.io import Chunk
from streamsvm.model.boxes import compute_box_weights
from streamsvm.model.fitted_model import Model
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.migration import decode_points
from streamsvm.model.tree import Forest
from streamsvm.preprocessing.profile import Batch, combine_summaries, store_chunk

FORMAT2_STATE_KEY = 3
_CHUNK_VALUES = 1 << 19


def convert_format2_rows(
    arrays: Mapping[str, np.ndarray], directory: Path, model: Model, store: ChunkStore
) -> tuple[Batch, ...]:
    """`arrays` is the model's checkpoint. Return no batch if its rows are damaged."""
    fields = {
        name.removeprefix("value.").removeprefix("preprocessed.row_encoder."): array for name, array in arrays.items()
    }
    try:
        weights = np.concatenate([chunk.weights for chunk in _iter_chunks(fields, directory, model)])  # type: ignore[misc]
    except EOFError, FileNotFoundError:
        return ()
    # Equal rows were merged. As separate rows, they validate each other.
    is_expanded = np.allclose(weights, weights.round(), rtol=1e-5) and weights.round().sum() == model.provenance.n_rows
    labels, summaries = np.arange(0 if model.classes is None else len(model.classes)), []
    for chunk in _iter_chunks(fields, directory, model):
        for part in _expand_rows(chunk) if is_expanded else [chunk]:
            summaries.append(store_chunk(store, part, labels, may_have_missing=True))
    return (combine_summaries(summaries, model.schema.categories, model.schema.n_features, model.classes),)


def _expand_rows(chunk: Chunk) -> Iterator[Chunk]:
    ends, step = np.cumsum(np.rint(chunk.weights)), _CHUNK_VALUES // chunk.features.shape[1]  # type: ignore[arg-type]
    for start in range(0, int(ends[-1]), step):
        yield chunk._replace(weights=None).select_rows(
            ends.searchsorted(np.arange(start, min(start + step, ends[-1])), "right")
        )


def _iter_chunks(fields: dict[str, np.ndarray], directory: Path, model: Model) -> Iterator[Chunk]:
    """Yield each row once, from the first partition and the first box that holds it."""
    feature_count, target_count, boxes = len(model.encoder.columns), len(model.target_names), model.regions.boxes
    width, offsets = feature_count + target_count + 3, fields["rows.offsets"]
    shards = [FileShard(directory / path, width) for path in fields["rows.paths"].tolist()]

    def read_rows(start: int, stop: int) -> np.ndarray:
        index = int(offsets.searchsorted(start, "right")) - 1
        return shards[index].read_spans(np.array([[start, stop]]) - offsets[index])

    for start, row_count, checksum in fields["rows.checksums"].tolist():
        if xxhash.xxh3_64_intdigest(read_rows(start, start + row_count).data) != checksum:
            raise EOFError(f"The rows from {start} do not match their checksum")
    forest = Forest(*(fields[f"rows.layout.forest.{name}"] for name in Forest._fields))
    roots = forest.roots.searchsorted(forest.leaves, "right") - 1
    for root in range(max(len(boxes), 1)):
        spans = fields["rows.layout.spans"][roots == root]
        for part in np.array_split(spans, min(len(spans), 1 + int(np.diff(spans).sum()) * width // _CHUNK_VALUES)):
            rows = np.concatenate([read_rows(*span) for span in part.tolist()])
            if len(boxes):
                rows = rows[(compute_box_weights(boxes, rows, smooth=False) > 0).argmax(axis=1) == root]
            if len(rows):
                yield _decode_rows(rows, fields, model)


def _decode_rows(rows: np.ndarray, fields: dict[str, np.ndarray], model: Model) -> Chunk:
    """The last columns are the target, the weight and the fold. Several targets precede them."""
    X, folds, weights = (
        np.empty((len(rows), model.schema.n_features)),
        rows[:, -1].astype(np.uint64),
        rows[:, -2] * fields["weight_unit"],
    )
    for fold in np.unique(folds).tolist():
        tables = fields["features.fold_tables"]
        encoder = model.encoder._replace(table=tables[fold]) if len(tables) else model.encoder
        X[folds == fold] = decode_points(encoder, rows[folds == fold], model.schema.n_features)
    if model.classes is not None:
        targets = rows[:, -3:-2].astype(np.int64)
        weights = weights / fields["class_weights"][targets[:, 0]]
    else:
        targets = model.target_scales.decode_values(
            rows[:, len(model.encoder.columns) : -3] if model.target_names else rows[:, -3:-2]
        )
    targets = targets[:, :0] if model.loss.name == ONE_CLASS_LOSS_NAME else targets
    return Chunk(X, targets, weights.astype(np.float64), folds if len(fields["group_folds.hashes"]) else None)
