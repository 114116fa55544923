"""Training the metric by Adam. Each round finds the neighbourhoods again, under the metric so far."""

from copy import deepcopy
from functools import partial
from itertools import batched, cycle, islice

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.threads import MapFunction
from streamsvm.base_model.blocks import bound_residuals, compute_autocorrelation
from streamsvm.config import MetricConfig
from streamsvm.metric.held_out_error import MIN_RIDGE
from streamsvm.metric.objective import MetricObjective, Parameters
from streamsvm.metric.warps import Warps
from streamsvm.svm.task import estimate_residual_scale

TASKS_PER_STEP = 2  # fixed, so that the number of threads changes no sum
_MAX_LOG_INCREMENT_CHANGE = 4.0  # keeps distinct values apart in float32
_MIN_SMOOTHING = 0.0025
_PRINCIPAL_AXIS_ROWS = 2048
_MAX_PAIRED_COLUMNS, _MAX_PAIR_PRODUCTS = 1024, 1 << 30


def initialize_parameters(
    objective: MetricObjective, warps: Warps, has_offsets: bool, is_diagonal: bool, config: MetricConfig
) -> Parameters:
    column_count = len(warps.knots)
    with np.errstate(divide="ignore"):
        log_increments = np.log(warps.increments).astype(np.float32)
    parameters = Parameters(
        log_increments,
        np.full(column_count, np.log(config.initial_spread / column_count**0.5), np.float32),
        np.eye(column_count, column_count if is_diagonal else min(column_count, config.max_rank), dtype=np.float32),
        np.log([config.initial_ridge, config.initial_smoothing], dtype=np.float32),
        np.array([config.initial_offset_fraction * has_offsets], np.float32),
    )
    parameters.log_scales[:] += np.log(_measure_interactions(objective, parameters, config))
    if parameters.matrix.shape[1] == column_count:
        return parameters
    warped = parameters.warp_positions(objective.positions[:_PRINCIPAL_AXIS_ROWS])
    warped -= warped.mean(axis=0)
    axes = parameters.matrix + np.random.default_rng(0).standard_normal(parameters.matrix.shape, np.float32)
    for _ in range(3):  # subspace iteration
        axes = np.linalg.qr(warped.T @ (warped @ axes))[0]
    return parameters._replace(matrix=np.ascontiguousarray(axes))


def _measure_interactions(objective: MetricObjective, parameters: Parameters, config: MetricConfig) -> np.ndarray:
    """Return a factor above 1 for each column whose product with another explains the base model's residuals.

    Among many columns, neither a tree nor a gradient finds two that matter only together.
    """
    rows, residuals = objective.compute_held_out_residuals()
    if not 1 < (column_count := len(parameters.matrix)) <= _MAX_PAIRED_COLUMNS or not len(rows):
        return np.ones(column_count)
    count = _MAX_PAIR_PRODUCTS // column_count**2
    points, values = (
        parameters.warp_positions(objective.positions[rows[:count]]),
        bound_residuals(residuals[:1, :count]).T,
    )
    points -= points.mean(axis=0)
    terms = points * values
    scores = np.abs(terms.T @ points) / np.sqrt(np.square(terms).T @ np.square(points) + 1e-30)
    return (scores.max(axis=1) / config.min_start_score).clip(1, column_count**0.5)


class MetricTrainer:
    """The parameters and the state of Adam, which continue from one sample to the next."""

    def __init__(
        self, parameters: Parameters, objective: MetricObjective, is_diagonal: bool, config: MetricConfig, seed: int
    ) -> None:
        self.initial, self.parameters, self.noise = parameters, deepcopy(parameters), objective.initial_noise
        self.relative_loss, self.round_count = 1.0, 0  # over the base model's, in the latest round
        self._config, self._rng, self._step, self._mean_loss = config, np.random.default_rng(seed), 0, 0.0
        self._added_rounds, self.mean_square = 0, np.inf  # of the residuals in the latest step
        self._means, self._squares = ([np.zeros_like(array) for array in parameters] for _ in range(2))
        anchors, residuals = objective.compute_held_out_residuals()
        noise = np.square(residuals).sum() / (len(anchors) * objective.targets.var(axis=0).sum() + 1e-30)
        information = len(anchors) / len(parameters.matrix) / np.clip(noise / config.low_noise, 1e-6, 1)
        damping = min(1.0, float(information) / config.shape_anchors)
        self._rates = (
            damping * config.warp_rate,
            min(1.0, float(information) / config.scale_anchors) * config.scale_rate,
            damping * config.matrix_rate * min(1.0, (30 / len(parameters.matrix)) ** 0.5) * (not is_diagonal),
            config.kernel_rate,
            config.offset_rate * bool(parameters.offset_fraction[0]),
        )

    def reset_kernel(self) -> None:
        """Undo any smoothing beyond the start. Finer structure would have no gradient under it."""
        np.minimum(self.parameters.log_kernel, self.initial.log_kernel, out=self.parameters.log_kernel)

    def run_rounds(self, objective: MetricObjective, last_round: int, thread_map: MapFunction) -> None:
        config = self._config
        step_size = min(max(len(objective.folds) // config.rows_per_batch, TASKS_PER_STEP), config.batches_per_step)
        while self.round_count < last_round + self._added_rounds * (last_round == config.round_count):
            batches = objective.draw_batches(self.parameters, config.steps_per_round * step_size, self._rng)
            size, losses, remaining = min(step_size, len(batches)), np.zeros(2), cycle(batches)
            for _ in range(config.steps_per_round * bool(batches)):
                tasks = map(list, batched(islice(remaining, size), -(-size // TASKS_PER_STEP), strict=False))
                results = list(
                    thread_map(
                        partial(objective.compute_errors, self.parameters, self.noise, has_gradients=True), tasks
                    )
                )
                loss, base_loss = np.sum([result[:2] for result in results], axis=0)
                gradients = [
                    np.sum(arrays, axis=0) for arrays in zip(*(result.gradients for result in results), strict=True)
                ]
                if loss > 0 and all(np.isfinite(array).all() for array in gradients):
                    self._take_step(loss, gradients)
                    residuals = np.concatenate([result.residuals for result in results])
                    scale, self.mean_square = estimate_residual_scale(residuals), np.square(residuals).sum(1).mean()
                    self.noise, losses = self.noise**0.7 * scale**0.3, np.add(losses, (loss, base_loss))
            previous_loss, self.relative_loss = self.relative_loss, losses[0] / losses[1] if losses[1] else 1.0
            self.round_count += 1
            if (
                self.round_count > config.round_count // 3
                and self.relative_loss < (1 - config.min_round_gain) * previous_loss
            ):
                self._added_rounds = min(self._added_rounds + 1, config.max_added_rounds)

    def _take_step(self, loss: float, gradients: list[np.ndarray]) -> None:
        """The gradients are those of the loss's logarithm, which may fall by orders of magnitude."""
        config, parameters, decay = self._config, self.parameters, self._config.moment_decay
        self._step += 1
        self._mean_loss += (loss - self._mean_loss) / min(self._step, 5)
        progress = (self._step - 1) / ((config.round_count + self._added_rounds) * config.steps_per_round)
        schedule = min(1.0, 2 * (1 - progress)) / (1 - decay**self._step) ** 0.5
        for rate, values, means, squares, gradient in zip(
            self._rates, parameters, self._means, self._squares, gradients, strict=True
        ):
            gradient = gradient / np.float32(max(self._mean_loss, 1e-30))
            means += (1 - decay) * (gradient - means)
            squares += (1 - decay) * (np.square(gradient) - squares)
            values -= rate * schedule * means / (np.sqrt(squares) + 1e-7)
        initial = self.initial.log_increments
        parameters.log_increments.clip(
            initial - _MAX_LOG_INCREMENT_CHANGE, initial + _MAX_LOG_INCREMENT_CHANGE, parameters.log_increments
        )
        parameters.log_kernel.clip(
            np.log([MIN_RIDGE, _MIN_SMOOTHING]), np.log([1e6, config.max_smoothing]), parameters.log_kernel
        )
        parameters.offset_fraction.clip(0, 1, parameters.offset_fraction)


def find_fine_start(
    objective: MetricObjective, parameters: Parameters, row_count: int, config: MetricConfig
) -> Parameters | None:
    """Return a start that resolves the column along which the base model's residuals are most correlated, if any is.

    Gradients do not lead there, as coarser neighbourhoods seldom hold two rows that are so close.
    """
    rows, residuals = objective.compute_held_out_residuals()
    (columns,) = np.nonzero(np.isfinite(parameters.log_increments[:, config.knot_count // 2]))  # those of many values
    if len(rows) < config.resolved_rows or not len(columns):
        return None
    residuals = bound_residuals(residuals)
    correlations = [compute_autocorrelation(objective.positions[rows, column], residuals) for column in columns]
    if max(correlations) * len(rows) ** 0.5 < config.min_start_score:
        return None
    column = columns[np.argmax(correlations)]
    logger.info("The residuals have an autocorrelation of %.3f along the encoded column %d", max(correlations), column)
    cell_count = min(len(np.unique(objective.positions[:, column])), row_count / config.resolved_rows, len(rows) / 2)
    log_scales = parameters.log_scales.copy()
    log_scales[column] = np.log(config.initial_spread * cell_count / np.exp(parameters.log_increments[column]).sum())
    return parameters._replace(log_scales=log_scales)
