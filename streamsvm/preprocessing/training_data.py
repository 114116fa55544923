"""All stored rows of a model, from `fit` and each `partial_fit`, under one coding of categories and classes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamsvm._utils.progress import create_progress_bar
from streamsvm._utils.rows import hash_keys
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.backend import Backend
from streamsvm.execution.chunk_store import ChunkStore, StoredChunk
from streamsvm.execution.messages import resolve_shared_value
from streamsvm.execution.task_queue import Job
from streamsvm.io import Chunk, Schema
from streamsvm.preprocessing.profile import Batch

_MAX_CHUNKS_PER_TASK = 8
_TASKS_PER_WORKER = 6


class ChunkReference(NamedTuple):
    stored: StoredChunk
    batch_index: int
    number: int  # among all chunks
    first_row: int  # among all rows
    is_holdout: bool

    @property
    def row_indices(self) -> np.ndarray:
        return np.arange(self.first_row, self.first_row + self.stored.row_count)


type ChunkFunction = Callable[[ChunkReference, Chunk], Any]


class _Recoding(NamedTuple):
    """From a batch's codes to the model's."""

    levels: dict[int, np.ndarray]  # only of the features whose levels differ
    labels: np.ndarray
    class_codes: np.ndarray


@dataclass(frozen=True)
class ChunkReader:
    store: ChunkStore
    recodings: tuple[_Recoding, ...]
    has_groups: bool

    def read_chunk(self, reference: ChunkReference) -> Chunk:
        """Classes are codes, and every row has a weight. A row that was given no group is a group of its own."""
        raise_if_cancelled()
        features, targets, weights, groups = self.store.read_chunk(reference.stored)
        levels, labels, class_codes = self.recodings[reference.batch_index]
        features = features.copy() if levels else features
        for feature, codes in levels.items():
            features[:, feature] = codes[np.fmin(features[:, feature], len(codes) - 1).astype(np.intp)]
        if groups is None and self.has_groups:
            groups = hash_keys(reference.row_indices, 0)
        targets = class_codes[labels.searchsorted(targets)] if len(labels) else targets
        return Chunk(features, targets, np.ones(len(targets)) if weights is None else weights, groups)


def _process_chunks(shared: Any, references: tuple[ChunkReference, ...]) -> list:
    reader, function = resolve_shared_value(shared)
    return [function(reference, reader.read_chunk(reference)) for reference in references]


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The statistics cover the rows that are trained on, and so not those of `X_val`."""

    schema: Schema
    classes: np.ndarray | None
    batches: tuple[Batch, ...]
    store: ChunkStore
    backend: Backend
    thread_count: int
    verbose: Any

    @property
    def training_batches(self) -> list[Batch]:
        return [batch for batch in self.batches if not batch.is_holdout]

    @property
    def has_holdout(self) -> bool:
        return any(batch.is_holdout for batch in self.batches)

    @cached_property
    def row_count(self) -> int:
        return sum(reference.stored.row_count for reference in self.list_chunks())

    @property
    def data_hash(self) -> str:
        hashes = [batch.data_hash + "held out" * batch.is_holdout for batch in self.batches]
        return hashes[0] if len(hashes) == 1 else xxhash.xxh3_128_hexdigest("".join(hashes).encode())

    @property
    def missing_counts(self) -> np.ndarray:
        return np.sum([batch.missing_counts for batch in self.training_batches], axis=0)

    @property
    def target_ranges(self) -> np.ndarray:
        ranges = np.array([batch.target_ranges for batch in self.training_batches])
        return np.array([ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0)])

    @property
    def class_totals(self) -> np.ndarray:
        totals = np.zeros(0 if self.classes is None else len(self.classes))
        for batch, recoding in zip(self.batches, self._reader.recodings, strict=True):
            totals[recoding.class_codes] += batch.class_totals * (not batch.is_holdout)
        return totals

    @cached_property
    def _reader(self) -> ChunkReader:
        recodings, categories = [], self.schema.categories
        for batch in self.batches:
            levels = {}
            for feature, stored_levels in json.loads(batch.categories):
                if len(stored_levels) != len(categories[feature]):  # the model's levels include every batch's
                    code_by_level = {level: code for code, level in enumerate(categories[feature])}
                    levels[feature] = np.array([*map(code_by_level.__getitem__, stored_levels), np.nan])
            # A label of weight 0 need not be a class.
            codes = np.empty(0, np.intp) if self.classes is None else self.classes[:-1].searchsorted(batch.classes)
            recodings.append(_Recoding(levels, batch.labels, codes))
        return ChunkReader(self.store, tuple(recodings), any(batch.has_groups for batch in self.batches))

    def include_holdout_rows(self) -> TrainingData:
        return replace(self, batches=tuple(batch._replace(is_holdout=False) for batch in self.batches))

    def list_chunks(self, is_holdout: bool = False) -> list[ChunkReference]:
        references, first_row = list[ChunkReference](), 0
        for index, batch in enumerate(self.batches):
            for stored in batch.chunks if batch.is_holdout == is_holdout else ():
                references.append(ChunkReference(stored, index, len(references), first_row, is_holdout))
                first_row += stored.row_count
        return references

    def read_chunk(self, reference: ChunkReference) -> Chunk:
        return self._reader.read_chunk(reference)

    def map_chunks(
        self, description: str, function: ChunkFunction, references: list[ChunkReference] | None = None
    ) -> list:
        """Return the result of `function` for each chunk, by default of the training rows."""
        results: list = []
        self.reduce_chunks(description, function, results.append, references, _MAX_CHUNKS_PER_TASK)
        return results

    def reduce_chunks(
        self,
        description: str,
        function: ChunkFunction,
        add_result: Callable[[Any], object],
        references: list[ChunkReference] | None = None,
        max_task_size: int = 1,
    ) -> None:
        """Call `add_result` in the order of the chunks, so that no sum depends on the workers."""
        references = self.list_chunks() if references is None else references
        task_count = _TASKS_PER_WORKER * self.backend.count_workers(self.thread_count)
        tasks = list(batched(references, max(1, min(len(references) // task_count, max_task_size)), strict=False))
        shared, finished, next_index = self.backend.share_value((self._reader, function)), dict[int, list](), 0

        def handle_results(index: int, results: list) -> None:
            nonlocal next_index
            finished[index] = results
            bar.update(sum(reference.stored.row_count for reference in tasks[index]))
            while next_index in finished:
                for result in finished.pop(next_index):
                    add_result(result)
                next_index += 1

        job = Job(
            range(len(tasks)),
            lambda index: partial(_process_chunks, shared, tasks[index]),
            handle_results,
            lambda index: f"{description} from row {tasks[index][0].first_row:,}",
        )
        row_count = sum(reference.stored.row_count for reference in references)
        with create_progress_bar(description, row_count, len(references) > 1 and self.verbose) as bar:
            self.backend.map_tasks(job, min(self.thread_count, len(tasks)))
