"""One region's learning problem, and a fit of it under one choice of hyper-parameters."""

from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.compiled import pad_length
from streamsvm._utils.rows import VALIDATION_FOLD, cap_point_weights
from streamsvm.model.kernels import KERNELS
from streamsvm.svm.cholesky import estimate_factorization_rounds, get_max_cholesky_rows, solve_ridge_systems
from streamsvm.svm.gram import Gram, KernelCache, multiply_gram
from streamsvm.svm.losses.base import RESIDUAL_CAP, DualParameters, Objective
from streamsvm.svm.metric import Projection, build_kernel_points, compute_absolute_gamma, project_region
from streamsvm.svm.solver import UNBOUNDED, Solution, StoppingCriteria
from streamsvm.svm.task import RowBatch, Task

NO_FOLD = -2  # matches no row
_TARGET_LIMIT = 1e12
SEARCH_GAP = 0.03  # candidates are only compared, never stored
FINE_SEARCH_GAP = 0.005  # target noise inflates the objective, so candidates differ by a smaller fraction of it
_SEARCH_ROUNDS = 12  # for each row
_FINAL_ROUNDS = 3000
_MIN_COUNTED_ROUNDS = 3  # per row: below this the Gram matrix dominates the cost
_WARM_START_ROUND_FRACTION = 0.5  # of the start's rounds, that a warm start saves
_EXACT_SOLVE_ROUND_RATIO = 2  # rounds of an exact solve over those of an approximate one


class Hyperparameters(NamedTuple):
    """Automatic `gamma` and `C` are relative to the region's spread and mean weight; given ones are absolute."""

    kernel: str
    gamma: float
    C: float
    noise: float = 0.5  # the median absolute residual over the target's spread, for automatic epsilon
    equalization: float = 0.0  # see `project_region`


class Fit(NamedTuple):
    hyperparameters: Hyperparameters
    projection: Projection
    points: np.ndarray  # (dimensions, padded rows), gamma folded in
    gamma: float
    C: float
    epsilon: float
    alpha: np.ndarray  # (outputs, padded rows)
    scores: np.ndarray  # offsets included
    gap: float
    rounds: float  # of the solver, from a start at zero
    work: float  # a count of operations: unlike time, it is the same on every run


class Problem:
    """A region's rows in the solver's form: padded, centred, and with targets of unit spread."""

    def __init__(self, sample: RowBatch, task: Task) -> None:
        self.task, self.n_rows, self.levels = task, len(sample.target), np.array(task.levels)
        # A few heavy rows keep their weights in the objective, and decide no statistic and no comparison.
        capped = cap_point_weights(sample.weights, sample.features, sample.target if task.n_classes else None)
        self._training_count = int(np.count_nonzero(sample.folds != VALIDATION_FOLD))  # such rows come last
        self.weight_mean = float(capped[: self._training_count].sum()) / self._training_count
        self.weights = self._pad_column(sample.weights) / self.weight_mean
        self.validation_weights = self._pad_column(capped) / self.weight_mean
        self.folds = self._pad_column(sample.folds, fill=-1)
        self._features, self._projections = sample.features, dict[float, Projection]()
        self._latest_points: tuple[Hyperparameters | None, Any] = None, None
        self.scale = self.spread = 1.0
        if task.n_classes:
            self._prepare_class_targets(self._pad_column(sample.target))
        else:
            self._prepare_regression_targets(self._pad_column(sample.target))
        if task.is_unscaled:
            self.intercepts = np.zeros(len(self.outputs))
        self.offsets = self.intercepts[:, None].repeat(self.y.shape[1], axis=1)

    def get_projection(self, equalization: float) -> Projection:
        if equalization not in self._projections:
            task, is_trained = self.task, all(KERNELS[name].stationary for name in self.task.kernels)
            # Threads share a problem among its folds, and a warm start needs the identical object: the first one stays.
            self._projections.setdefault(
                equalization, project_region(self._features, task.metric, equalization, is_trained)
            )
        return self._projections[equalization]

    def _get_kernel_points(self, hyperparameters: Hyperparameters, start: Fit | None) -> tuple[np.ndarray, float]:
        """Return the same array for each fold and C, by which the kernel cache recognises its Gram matrix."""
        key, (latest_key, latest) = hyperparameters._replace(C=0, noise=0), self._latest_points
        if key == latest_key:
            return latest
        if start is not None:
            points, gamma = start.points, start.gamma
        else:
            kernel, projection = KERNELS[hyperparameters.kernel], self.get_projection(hyperparameters.equalization)
            gamma = key.gamma if self.task.gammas else compute_absolute_gamma(projection, kernel, key.gamma)
            points = build_kernel_points(projection, kernel, gamma)
        self._latest_points = key, (points, gamma)
        return points, gamma

    def _pad_column(self, column: np.ndarray, fill: float = 0.0) -> np.ndarray:
        out = np.empty((pad_length(self.n_rows), *column.shape[1:]))
        out[: self.n_rows], out[self.n_rows :] = column, fill
        return out

    def _prepare_class_targets(self, codes: np.ndarray) -> None:
        task, count = self.task, self._training_count
        self.outputs = np.array([0]) if task.n_classes == 2 else np.unique(codes[: self.n_rows]).astype(np.int64)
        is_positive = codes == self.outputs[:, None] + (task.n_classes == 2)
        self.y = np.where(is_positive, 1.0, -1.0)
        self.intercepts = task.loss.compute_class_scores(
            is_positive[:, :count] @ self.validation_weights[:count] / count, count
        )

    def _prepare_regression_targets(self, values: np.ndarray) -> None:
        task, count = self.task, self._training_count
        unpadded, weights = values[:count], self.validation_weights[:count]
        intercepts, spread = task.loss.estimate_intercepts_and_spread(unpadded, weights, self.levels)
        self.outputs = np.arange(len(self.levels))
        self.scale = 1.0 if task.is_unscaled else spread or 1.0
        self.spread, self.intercepts = spread / self.scale or 1.0, intercepts / self.scale
        self.y = np.empty((len(self.levels), len(values)))
        np.minimum(np.maximum(values.T / self.scale, -_TARGET_LIMIT), _TARGET_LIMIT, out=self.y)

    def get_epsilon(self, hyperparameters: Hyperparameters) -> float:
        automatic_epsilon = self.task.loss.epsilon_fraction * hyperparameters.noise * self.spread
        return automatic_epsilon if self.task.epsilon is None else self.task.epsilon / self.scale

    def _build_dual_parameters(self, output: int, epsilon: float) -> DualParameters:
        level = self.levels[0 if self.task.loss.is_classification else output]
        return self.task.loss.build_dual_parameters(self.y[output], level, epsilon)

    def build_leading_gram(self, hyperparameters: Hyperparameters, row_count: int, kernel_cache: KernelCache) -> Gram:
        """Return the Gram matrix of the first `row_count` rows, and of their padding."""
        points = self._get_kernel_points(hyperparameters, None)[0][:, : pad_length(row_count)].copy()
        return kernel_cache.get_gram(KERNELS[hyperparameters.kernel].code, points)

    def compute_constant_gradient(self, output: int, hyperparameters: Hyperparameters) -> np.ndarray:
        """Return each row's weighted negative gradient at the output's intercept."""
        dual = self._build_dual_parameters(output, self.get_epsilon(hyperparameters))
        return self.weights * self.task.loss.compute_negative_gradient(dual, self.y[output], self.offsets[output])

    def compute_validation_losses(self, fit: Fit, rows: np.ndarray) -> np.ndarray:
        """Weighted validation losses of these rows, in units of the target's spread."""
        y, scores = self.y[:, rows] / self.spread, fit.scores[:, rows] / self.spread
        return self.validation_weights[rows] * self.task.loss.compute_validation_loss(y, scores, self.levels)

    def fit(
        self,
        hyperparameters: Hyperparameters,
        kernel_cache: KernelCache,
        *,
        fold: int | None,
        start: Fit | None = None,
        search_gap: float = SEARCH_GAP,
    ) -> Fit:
        """Fit approximately without the rows of one fold or, where `fold` is None, exactly on all rows."""
        task, kernel = self.task, KERNELS[hyperparameters.kernel]
        projection = self.get_projection(hyperparameters.equalization)
        if start and (start.projection is not projection or start.hyperparameters[:2] != hyperparameters[:2]):
            start = None
        points, gamma = self._get_kernel_points(hyperparameters, start)
        gram = kernel_cache.get_gram(kernel.code, points)
        if task.costs:
            cost = hyperparameters.C * task.weight_unit * self.weight_mean
        else:
            cost = hyperparameters.C * task.loss.get_cost_unit(self.spread)
            cost /= 1.0 if kernel.stationary else max(float(gram.diagonal[: self.n_rows].mean()), 1e-30)
        costs = cost * self.weights * (1.0 if fold is None else self.folds != fold)
        epsilon = self.get_epsilon(hyperparameters)

        search_stop = StoppingCriteria(search_gap, UNBOUNDED, _SEARCH_ROUNDS * len(costs), False)
        stop = self._build_final_stopping_criteria(kernel.stationary) if fold is None else search_stop
        if start is not None and start.hyperparameters.C > hyperparameters.C:
            start = None  # a closer fit is a poor start for a smoother one
        solutions = self._solve_outputs(gram, costs, epsilon, stop, start)
        alpha = np.array([solution.alpha for solution in solutions])
        scores = np.array([solution.fitted for solution in solutions]) + self.offsets
        n_dims, n = points.shape
        # A solve that reached its round limit counts the estimated rounds to convergence.
        rounds = sum(solution.rounds * max(1.0, solution.gap / max(stop.gap, SEARCH_GAP)) for solution in solutions)
        rounds += 0 if start is None else start.rounds * _WARM_START_ROUND_FRACTION
        support_count = np.count_nonzero(alpha.any(axis=0))
        solver_work = max(_EXACT_SOLVE_ROUND_RATIO * rounds, _MIN_COUNTED_ROUNDS * n)
        work = n * (support_count * (1 + n_dims / 16) + solver_work + 300)
        gap = max(solution.gap for solution in solutions)
        user_cost = cost / (task.weight_unit * self.weight_mean)
        return Fit(hyperparameters, projection, points, gamma, user_cost, epsilon, alpha, scores, gap, rounds, work)

    def _solve_outputs(
        self, gram: Gram, costs: np.ndarray, epsilon: float, stop: StoppingCriteria, start: Fit | None
    ) -> list[Solution]:
        """Once an output takes more than its part of the time of a factorisation, it and the rest start from one."""
        loss, output_count, rows = self.task.loss, len(self.outputs), costs.nonzero()[0]
        may_factorize = loss.is_least_squares and len(rows) <= get_max_cholesky_rows(output_count)
        starts: list[Solution | None] = [None] * output_count
        if start is not None:
            starts = [Solution(*pair, 1.0, 0) for pair in zip(start.alpha, start.scores - self.offsets, strict=True)]
        solutions: list[Solution] = []
        factorization_rounds, spent_rounds = estimate_factorization_rounds(len(rows)), 0
        while (output := len(solutions)) < output_count:
            part = int(factorization_rounds / (output_count - output)) if may_factorize else stop.rounds
            limited = stop._replace(rounds=min(part, stop.rounds))
            solution = self._solve_output(gram, output, costs, epsilon, limited, starts[output])
            if solution.rounds < limited.rounds or limited == stop:
                solutions.append(solution)
                continue
            ridges = loss.build_dual_parameters(self.y[0], 0.5, 0.0).ridge / costs[rows]
            targets, may_factorize = (self.y - self.offsets)[output:, rows], False
            starts[output:] = solve_ridge_systems(gram, rows, ridges, targets) or starts[output:]
            spent_rounds = solution.rounds + int(factorization_rounds)
        return [solutions[0]._replace(rounds=solutions[0].rounds + spent_rounds), *solutions[1:]]

    def _build_final_stopping_criteria(self, stationary: bool) -> StoppingCriteria:
        n, tol = len(self.weights), self.task.tol
        # A small gap bounds the objective. Unscaled fits guarantee the minimiser, so they also bound each row's error.
        violation = UNBOUNDED
        if self.task.is_unscaled:
            y = self.y[0, : self.n_rows]
            spread = min(self.spread, float(np.quantile(np.abs(y - np.median(y)), 0.9)) or np.inf)
            # New points err by up to 20 times as much, and by more where the kernel grows away from the rows.
            violation = tol * max(min(spread, 1.0), 0.01 * spread) * (0.25 if stationary else 0.05)
        return StoppingCriteria(tol, violation, _FINAL_ROUNDS * max(n, 1024), True)

    def _solve_output(
        self,
        gram: Gram,
        output: int,
        costs: np.ndarray,
        epsilon: float,
        stop: StoppingCriteria,
        start: Solution | None,
    ) -> Solution:
        loss, y, offset = self.task.loss, self.y[output], self.offsets[output]
        dual = self._build_dual_parameters(output, epsilon)
        cap = RESIDUAL_CAP * self.spread
        if (
            start is not None
            and ((alpha := start.alpha.clip(costs * dual.low, costs * dual.high)) != start.alpha).any()
        ):
            start = Solution(alpha, multiply_gram(gram, alpha), 1.0, 0)  # it was fitted with other costs
        return loss.minimize_objective(gram, Objective(dual, y, offset, costs, cap), stop, start)
