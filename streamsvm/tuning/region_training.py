"""Training regions, and joining their records. Validation and the final model share this code."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from streamsvm._utils.rows import FOLD, WEIGHT
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.config import SearchConfig
from streamsvm.execution.work_directory import RecordStore
from streamsvm.model.packing import SUMMARY, make_constant_expansion, measure_scratch
from streamsvm.model.region_buffer import collect_region_buffer
from streamsvm.model.region_evaluation import Queries, add_region_scores
from streamsvm.model.regions import Regions
from streamsvm.model.tree import Forest, build_forest
from streamsvm.partitioning.overlap import RegionRows
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.problem import Hyperparameters, RegionFit, RegionSolver
from streamsvm.tuning.search import Candidate, Search

RECORD_HEADER = np.dtype(
    [("summary", SUMMARY), ("reach", "<f8"), ("penalty", "<f8"), ("work", "<f8"), ("digest", "<u8")]
)
"""A region's record is this header, then its packed model. `digest` is that of its rows."""

MIN_VALIDATION_ROWS = 8


@dataclass(frozen=True, eq=False)
class RegionTrainer:
    solver: RegionSolver
    hyperparameters: Hyperparameters
    region_size: int
    search: SearchConfig
    is_final: bool = True  # otherwise the solves are approximate, and no region searches

    def train_region(self, region: RegionRows, cache: KernelCache) -> bytes:
        """Return the region's record."""
        raise_if_cancelled()
        rows, solver, hyperparameters, validation_loss = region.rows, self.solver, self.hyperparameters, np.nan
        if region.owned_count > self.region_size:  # only a single point exceeds the cap
            fit = solver.fit_constant(rows, hyperparameters)
        else:
            if self.is_final and solver.config.has_lists:
                hyperparameters, validation_loss = self._adapt_hyperparameters(rows, cache)
            fit = solver.fit_region(rows, hyperparameters, cache, None if self.is_final else self.search.search_gap)
        weight = rows[:, WEIGHT].sum(dtype=np.float64) * solver.weight_unit
        return _pack_record(
            fit, (len(rows), region.owned_count), weight, validation_loss, region.reach, compute_row_digest(region)
        )

    def _adapt_hyperparameters(self, rows: np.ndarray, cache: KernelCache) -> tuple[Hyperparameters, float]:
        """Continue the search on this region alone. Also return the mean loss on its held-out rows."""
        solver, task, layout = self.solver, self.solver.task, self.solver.layout
        training, held_out = rows[rows[:, FOLD] != 0], rows[rows[:, FOLD] == 0]
        training, held_out = (rows, rows) if solver.config.penalty_strength else (training, held_out)
        if min(len(training), len(held_out)) < MIN_VALIDATION_ROWS:
            return self.hyperparameters, np.nan
        y, weights = task.expand_targets(layout.get_targets(held_out).T), held_out[:, WEIGHT]

        def evaluate(hyperparameters: Hyperparameters) -> Candidate:
            fit = solver.fit_region(training, hyperparameters, cache, self.search.search_gap)
            scores = _predict_rows(solver, fit, hyperparameters, held_out)
            losses = task.loss.compute_validation_losses(y, scores, np.array(task.levels)) + fit.penalty
            return Candidate(hyperparameters, weights * losses, 1.0, hyperparameters.noise)

        search = Search(
            evaluate, evaluate(self.hyperparameters), solver.config, self.search, task.loss.is_least_squares
        )
        search.search_kernels(solver.config.kernels)
        return search.best.hyperparameters, float(search.best.losses.sum() / weights.sum())


def _pack_record(
    fit: RegionFit, row_counts: tuple[int, int], weight: float, validation_loss: float, reach: float, digest: int
) -> bytes:
    counts = *row_counts, *fit.expansion.points.shape[::-1]
    summary = *counts, fit.kernel, fit.C, fit.gamma, fit.epsilon, fit.gap, validation_loss, weight, fit.target_scale
    header = (*summary, 1.0, fit.norm, fit.kernel_bound), reach, fit.penalty, fit.work, digest
    return np.array(header, RECORD_HEADER).tobytes() + fit.pack_words()


def make_empty_record(output_count: int, row_count: int, weight: float) -> bytes:
    fit = RegionFit(make_constant_expansion(np.arange(output_count), np.zeros(output_count), 0.0))
    return _pack_record(fit, (row_count, row_count), weight, np.nan, 0.0, 0)


def import_training_code() -> None:
    """A new worker process calls this, and so imports this module before its first task."""


def _predict_rows(
    solver: RegionSolver, fit: RegionFit, hyperparameters: Hyperparameters, rows: np.ndarray
) -> np.ndarray:
    words, output_count = np.frombuffer(fit.pack_words(), np.float32), solver.task.output_count
    coordinates = np.array(solver.project_features(solver.layout.get_features(rows)), np.float64, order="C")
    queries = Queries(coordinates, np.zeros(len(rows)), np.zeros((len(rows), output_count)), np.zeros(len(rows)))
    scratch, constants = (
        np.empty(measure_scratch(words, coordinates.shape[1], output_count)),
        solver.get_kernel_constants(hyperparameters),
    )
    add_region_scores(words, constants, np.arange(len(rows)) << 20, np.ones(1), queries, scratch)
    fraction = hyperparameters.offset_fraction
    return queries.scores.T + (fraction * solver.layout.get_offsets(rows).T if fraction else 0.0)


def compute_row_digest(region: RegionRows) -> int:
    return xxhash.xxh3_64_intdigest(region.rows.data, region.owned_count)


def join_records(
    trainer: RegionTrainer,
    records: RecordStore,
    forest: Forest,
    boxes: np.ndarray,
    is_smooth: bool,
    directory: Path | None,
) -> tuple[Regions, np.ndarray]:
    """Return the regions, in memory or in `directory`, and the headers of their records."""
    sizes = [records.get_size(region) for region in range(len(forest.leaves))]
    headers, checksums = bytearray(), np.empty(len(sizes), np.uint64)
    starts = np.append(0, np.cumsum(np.subtract(sizes, RECORD_HEADER.itemsize) // 4))

    def iter_packed_models() -> Iterator[memoryview]:
        for region in range(len(sizes)):
            record = memoryview(records.read_record(region))
            headers.extend(record[: RECORD_HEADER.itemsize])
            checksums[region] = xxhash.xxh3_64_intdigest(words := record[RECORD_HEADER.itemsize :])
            yield words

    buffer, nodes = collect_region_buffer(iter_packed_models(), int(starts[-1]), directory), forest.nodes.copy()
    table, constants = (
        np.frombuffer(headers, RECORD_HEADER),
        trainer.solver.get_kernel_constants(trainer.hyperparameters),
    )
    nodes["reach"][forest.leaves] = table["reach"]
    forest, summaries = build_forest(nodes, forest.directions), table["summary"].copy()
    return Regions(
        forest, boxes, is_smooth, trainer.solver.metric, constants, summaries, starts, checksums, buffer
    ), table
