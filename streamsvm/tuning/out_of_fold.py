"""Predictions for held-out rows, from a small copy of the model: the regions of a few cells of a dense sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import deduplicate_and_shuffle_rows
from streamsvm._utils.threads import MapFunction, open_thread_map
from streamsvm.base_model.ensemble import BaseModels, Ensemble
from streamsvm.config import FitConfig
from streamsvm.execution.work_directory import RecordStore
from streamsvm.metric.dense_sample import select_cells
from streamsvm.metric.metric import Metric
from streamsvm.model.boxes import make_empty_boxes
from streamsvm.model.regions import RegionBlender
from streamsvm.partitioning.overlap import LeafLayout, RegionGatherer, RegionShape, build_leaf_layout
from streamsvm.preprocessing.encoding import Encoding, encode_features
from streamsvm.preprocessing.sampling import Sample, concatenate_samples
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.problem import Hyperparameters
from streamsvm.svm.task import Task
from streamsvm.tuning.region_rows import build_training_rows, create_partitioner, create_solver
from streamsvm.tuning.region_training import RegionTrainer, join_records

_TASKS_PER_SPLIT = 8


class ValidationSplit(NamedTuple):
    training_rows: np.ndarray  # with the offsets of a member that did not see the queries
    queries: Sample
    base_scores: np.ndarray  # of the queries, from that member; 0 without a base model
    is_far: bool


class LocalScores(NamedTuple):
    scores: np.ndarray  # (outputs, queries), including the offsets
    supports: np.ndarray
    work: float  # for each training row
    penalty: float  # the mean over the training rows


class OutOfFoldScores(NamedTuple):
    """Arrays of scores have a row for each output."""

    rows: Sample
    base: np.ndarray
    far: np.ndarray
    local: np.ndarray
    supports: np.ndarray
    is_far: np.ndarray  # whether a row's whole block was held out


@dataclass(frozen=True, eq=False)
class Validator:
    """`sample` is at the data's full density, and `holdout` has the rows of `X_val` that lie in its cells."""

    sample: Sample
    holdout: Sample | None
    encoding: Encoding
    base_models: BaseModels | None
    metric: Metric
    cell_metric: Metric  # that selects the rows, so that all metrics are compared on the same
    task: Task
    config: FitConfig
    gram_bytes: int

    def _take_cells(self, row_count: int) -> tuple[Sample, Sample | None]:
        sample, holdout, seed = self.sample, self.holdout, self.config.seed
        if sample.row_count <= row_count:
            return sample, holdout
        arguments = self.cell_metric.encoder, self.cell_metric.steepness, row_count / sample.row_count
        cells = select_cells(sample, holdout, *arguments, 1.0, self.config.sample, seed)
        return cells.select_rows(sample, seed), holdout and cells.select_rows(holdout, seed)

    def _build_split(
        self, training: Sample, queries: Sample, ensemble: Ensemble | None, member: int, is_far: bool
    ) -> ValidationSplit:
        training_scores, query_scores = None, np.zeros((self.task.output_count, queries.row_count))
        if ensemble is not None:
            training_scores, query_scores = (
                ensemble.compute_member_scores(member, encode_features(self.encoding.encoder, rows))
                for rows in (training, queries)
            )
        rows = build_training_rows(self.metric.encoder, training, self.task, training_scores)
        return ValidationSplit(deduplicate_and_shuffle_rows(rows, self.config.seed), queries, query_scores, is_far)

    def iter_near_splits(self, row_count: int) -> Iterator[ValidationSplit]:
        """Yield splits of about `row_count` rows in all, by the user's validation scheme."""
        (sample, holdout), ensemble = self._take_cells(row_count), self.base_models and self.base_models.near
        if holdout is not None:
            yield self._build_split(sample, holdout, ensemble and ensemble.merge_members(), 0, False)
            return
        folds = (
            [member.fold for member in ensemble.members] if ensemble else range(self.encoding.targets.scheme.fold_count)
        )
        masks = (
            (member, sample.folds == fold)
            for member, fold in enumerate(folds)
            if fold in (self.metric.reserved_folds or folds)
        )
        valid_masks = ((member, mask) for member, mask in masks if mask.any() and not mask.all())
        for member, mask in islice(valid_masks, max(round(row_count / sample.row_count), 1)):
            yield self._build_split(sample.select_rows(~mask), sample.select_rows(mask), ensemble, member, False)

    def build_training_split(self, row_count: int) -> ValidationSplit:
        """Return a split whose queries are its training rows."""
        sample, _ = self._take_cells(row_count)
        return self._build_split(sample, sample, None, 0, False)

    def iter_far_splits(self, row_count: int) -> Iterator[ValidationSplit]:
        """Yield a split for each far member, whose queries are its block."""
        _, far, blocks = self.base_models or (None, None, None)
        if far is None or blocks is None:
            return
        sample, _ = self._take_cells(row_count // len(far.members))
        keys = blocks.keys.compute_keys(encode_features(self.encoding.encoder, sample), sample.indices)
        for member in range(len(far.members)):
            if (mask := blocks.is_held_out(keys, member)).any() and not mask.all():
                yield self._build_split(sample.select_rows(~mask), sample.select_rows(mask), far, member, True)

    def predict_split(
        self, split: ValidationSplit, hyperparameters: Hyperparameters, shape: RegionShape, thread_map: MapFunction
    ) -> LocalScores:
        config, fraction = self.config, hyperparameters.offset_fraction
        solver = create_solver(self.metric, self.encoding, self.task, config, self.base_models is not None)
        forest, order, spans, _ = create_partitioner(solver, self.metric, hyperparameters, config).grow_tree(
            split.training_rows, shape.size
        )
        rows, records = split.training_rows[order], RecordStore()
        trainer = RegionTrainer(solver, hyperparameters, shape.size, config.search, is_final=False)
        train = partial(self._train_regions, trainer, build_leaf_layout(forest, spans, rows), shape, rows)
        for part in thread_map(train, np.array_split(np.arange(len(spans)), min(len(spans), _TASKS_PER_SPLIT))):
            records.commit_records(part)
        boxes = make_empty_boxes(solver.layout.feature_count)
        regions, headers = join_records(trainer, records, forest, boxes, config.partition.is_smooth, None)
        points = encode_features(self.metric.encoder, split.queries)
        blender, dtype = (
            RegionBlender(regions, self.task.output_count),
            np.float32 if self.task.class_count else np.float64,
        )
        parts = list(thread_map(blender.compute_scores, np.array_split(points.astype(dtype), min(len(points), 2))))
        scores, supports = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        scores += fraction * self.task.loss.link.convert_offsets(split.base_scores)
        penalty = np.average(headers["penalty"], weights=np.diff(spans)[:, 0])
        return LocalScores(scores, supports, float(headers["work"].sum()) / len(rows), float(penalty))

    def _train_regions(
        self, trainer: RegionTrainer, layout: LeafLayout, shape: RegionShape, rows: np.ndarray, regions: np.ndarray
    ) -> dict[int, bytes]:
        gatherer, cache = RegionGatherer(layout, shape), KernelCache(self.gram_bytes)
        return {region: trainer.train_region(gatherer.gather_rows(region, rows), cache) for region in regions.tolist()}

    def compute_scores(
        self, hyperparameters: Hyperparameters, shape: RegionShape, thread_count: int
    ) -> OutOfFoldScores | None:
        """Return None if no row can be held out. Larger regions take fewer rows, so that the work stays about equal."""
        search, parts = self.config.search, list[OutOfFoldScores]()
        row_count = max(search.calibration_rows * search.region_shapes[0][0] // shape.max_row_count, search.search_rows)
        far_model = self.base_models and self.base_models.far and self.base_models.far.build_model()
        with open_thread_map(thread_count) as thread_map:
            for split in chain(self.iter_near_splits(row_count), self.iter_far_splits(row_count // 2)):
                if not split.queries.row_count:
                    continue
                far = split.base_scores
                if split.is_far and parts:
                    # What the base model adds to the far model does not carry to a new block, and so is noise there.
                    additions, rng = parts[0].base - parts[0].far, np.random.default_rng(0)
                    split = split._replace(base_scores=far + rng.choice(additions, split.queries.row_count, axis=1))
                elif far_model and not split.is_far:
                    far = far_model.compute_scores(encode_features(self.encoding.encoder, split.queries))
                local, supports, _, _ = self.predict_split(split, hyperparameters, shape, thread_map)
                parts.append(
                    OutOfFoldScores(
                        split.queries, split.base_scores, far, local, supports, np.full(len(supports), split.is_far)
                    )
                )
        if not parts or parts[0].is_far.any():
            return None
        queries, *arrays = zip(*parts, strict=True)
        return OutOfFoldScores(concatenate_samples(queries), *(np.concatenate(part, axis=-1) for part in arrays))
