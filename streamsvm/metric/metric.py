"""The trained metric, and the two parts of its training: on a uniform sample, and on one at the full density."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.threads import open_thread_map
from streamsvm.base_model.ensemble import Ensemble
from streamsvm.config import FitConfig
from streamsvm.metric.objective import MetricObjective, Parameters, compute_steepness
from streamsvm.metric.simplification import simplify_parameters, straighten_warps
from streamsvm.metric.training import TASKS_PER_STEP, MetricTrainer, find_fine_start, initialize_parameters
from streamsvm.metric.warps import Warps, build_position_encoder, compose_encoder, initialize_warps
from streamsvm.model.encoder import NUMBER, Encoder
from streamsvm.model.kernels import KERNELS
from streamsvm.preprocessing.encoding import Encoding, encode_features
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.problem import Hyperparameters
from streamsvm.svm.task import Task
from streamsvm.validation.scheme import FOLD_COUNT


class Metric(NamedTuple):
    encoder: Encoder  # of the regions' features, with a table for each fold
    matrix: np.ndarray  # as in `Regions`
    hyperparameters: Hyperparameters | None = None  # that were trained along with it, for the squared error
    straight: Metric | None = None  # for nearly noise-free data: a variant without the kinks of the warps
    reserved_folds: tuple[int, ...] = ()  # if any, only these are free of the optimism of its training

    @property
    def steepness(self) -> np.ndarray:
        return compute_steepness(self.matrix) if len(self.matrix) else np.ones(len(self.encoder.columns))


def select_region_columns(encoding: Encoding) -> Encoder:
    """A feature with a monotonic constraint enters only the base model. If all have one, the regions see a constant."""
    columns = encoding.encoder.columns[encoding.signs == 0]
    if not len(columns):
        columns = encoding.encoder.columns[:1].copy()
        columns["factor"] = 0
    return encoding.encoder._replace(columns=columns)


class MetricTraining:
    """It is pickled between its two parts, which may run on different workers."""

    def __init__(self, encoding: Encoding, ensemble: Ensemble | None, task: Task, config: FitConfig) -> None:
        self._encoding, self._ensemble, self._task, self._config = encoding, ensemble, task, config
        self._encoder = select_region_columns(encoding)
        self._straight: Parameters | None = None
        self._reserved_folds: tuple[int, ...] = ()
        self._is_diagonal = not all(KERNELS[kernel].rotation_invariant for kernel in config.svm.kernels)

    def _create_objective(self, sample: Sample) -> MetricObjective:
        encoder = build_position_encoder(self._encoder, self._warps, np.arange(len(self._encoder.columns)))
        if self._reserved_folds:
            sample = sample.select_rows(~np.isin(sample.folds, self._reserved_folds))
        return MetricObjective(sample, encoder, self._encoding, self._ensemble, self._task, self._config)

    def _select_reserved_folds(self, sample: Sample) -> tuple[int, ...]:
        """Validation would overrate a metric that was trained on few of the same rows."""
        config, scheme = self._config.metric, self._encoding.targets.scheme
        folds = [member.fold for member in self._ensemble.members] if self._ensemble else range(scheme.fold_count)
        anchor_count = np.count_nonzero(np.isin(sample.folds, folds))
        if scheme.has_holdout or anchor_count >= config.validation_anchors * len(self._encoder.columns):
            return ()
        has_all_folds = len(np.unique(sample.folds)) == FOLD_COUNT  # or else the others might be a single fold
        if not has_all_folds or config.reserved_fraction * anchor_count < config.min_reserved_rows:
            return ()
        return tuple(folds[len(folds) - round(config.reserved_fraction * len(folds)) :])

    def train_on_uniform_sample(
        self, sample: Sample, row_count: int, is_last_part: bool, thread_count: int
    ) -> MetricTraining:
        """Try each start for a third of the rounds, and continue the better one."""
        config, statistics = self._config.metric, sample.select_rows(slice(self._config.sample.statistics_rows))
        self._warps: Warps = initialize_warps(self._encoder, encode_features(self._encoder, statistics), config)
        self._reserved_folds = self._select_reserved_folds(sample)
        objective = self._create_objective(sample)
        start = initialize_parameters(objective, self._warps, self._ensemble is not None, self._is_diagonal, config)
        start.log_scales[:] += config.gain_power * np.log(self._measure_relevance())
        starts = filter(None, [start, find_fine_start(objective, start, row_count, config)])
        trainers = [MetricTrainer(one, objective, self._is_diagonal, config, self._config.seed) for one in starts]
        with open_thread_map(min(thread_count, TASKS_PER_STEP)) as thread_map:
            for trainer in trainers:
                trainer.run_rounds(objective, config.round_count // 3, thread_map)
        logger.info(
            "The metric's starts have %s times the base model's loss", [round(one.relative_loss, 4) for one in trainers]
        )
        self._trainer = min(trainers, key=lambda trainer: trainer.relative_loss)
        return self._finish_training(objective, thread_count) if is_last_part else self

    def _measure_relevance(self) -> np.ndarray:
        """Return how much the base model's splits on each column change its score, around a mean of 1."""
        totals, is_used = np.zeros(len(self._encoding.signs)), self._encoding.signs == 0
        if self._ensemble is None or not is_used.any():
            return np.ones(len(self._encoder.columns))
        for member in self._ensemble.members:
            totals += member.split_gains
        return 0.1 + 0.9 * (totals[is_used] + 1e-30) / (totals[is_used].mean() + 1e-30)

    def train_on_dense_sample(self, sample: Sample, thread_count: int) -> MetricTraining:
        self._trainer.reset_kernel()
        return self._finish_training(self._create_objective(sample), thread_count)

    def _finish_training(self, objective: MetricObjective, thread_count: int) -> MetricTraining:
        trainer, config = self._trainer, self._config.metric
        with open_thread_map(min(thread_count, TASKS_PER_STEP)) as thread_map:
            trainer.run_rounds(objective, config.round_count, thread_map)
            trainer.parameters = simplify_parameters(trainer, objective, self._is_diagonal, config, thread_map)
        if trainer.mean_square < config.max_precise_loss * objective.targets.var(axis=0).sum():
            is_number = self._encoder.columns["kind"] == NUMBER
            self._straight = straighten_warps(trainer.parameters, self._warps, is_number, objective)
        logger.info("The metric has %.4f times the base model's loss", trainer.relative_loss)
        return self

    def build_metric(self, required_sources: list[int]) -> Metric:
        """The features in `required_sources` keep their columns, even where the matrix ignores them."""
        straight = self._straight and self._compose_metric(self._straight, required_sources)
        return self._compose_metric(self._trainer.parameters, required_sources)._replace(straight=straight)

    def _compose_metric(self, parameters: Parameters, required_sources: list[int]) -> Metric:
        is_used = parameters.matrix.any(axis=1)
        (columns,) = np.nonzero(is_used | np.isin(self._encoder.columns["source"], required_sources))
        increments = np.exp(parameters.log_increments + parameters.log_scales[:, None].astype(np.float64))
        encoder, factors = compose_encoder(self._encoder, self._warps._replace(increments=increments), columns, True)
        ridge, smoothing = np.exp(parameters.log_kernel).tolist()
        fraction, noise = float(parameters.offset_fraction[0]), self._trainer.noise
        matrix = (factors[:, None] * parameters.matrix[columns]).astype(np.float32)
        hyperparameters = Hyperparameters("hyperbolic", 1.0, 0.5 / ridge, fraction, smoothing, noise)
        return Metric(encoder, matrix, hyperparameters, reserved_folds=self._reserved_folds)
