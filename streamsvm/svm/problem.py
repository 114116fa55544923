"""One region's problem: minimise ½‖f‖² + C·Σ wᵢ·L(yᵢ, offsetᵢ + intercept + f(xᵢ)) over all its rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import pad_length
from streamsvm._utils.rows import WEIGHT, RowLayout
from streamsvm._utils.simd import VECTOR_LANES
from streamsvm.config import SvmConfig
from streamsvm.model.kernels import COORDINATE_LIMIT, KERNELS, Kernel, compute_kernel_diagonal
from streamsvm.model.packing import Expansion, Quantization, make_constant_expansion, pack_expansion
from streamsvm.model.region_evaluation import KernelConstants, make_kernel
from streamsvm.svm.cholesky import count_factor_rows, fill_panels, multiply_panels
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.least_squares import MAX_DIRECT_ROWS, PADDING_RIDGE, estimate_direct_work, solve_least_squares
from streamsvm.svm.losses.base import RESIDUAL_CAP, Objective
from streamsvm.svm.negative_weights import cancel_negative_weights
from streamsvm.svm.solver import UNBOUNDED, StoppingCriteria
from streamsvm.svm.task import Task

_TARGET_LIMIT = 1e12
_FINAL_ROUNDS, _SEARCH_ROUNDS = 3000, 30  # of the solver, for each row
_VARIANCE_ROWS = 128
_FLOAT32 = Quantization(np.dtype("<f4"))
_INTEGER_TYPES = (np.dtype("i1"), 127), (np.dtype("<i2"), 32767)


class Hyperparameters(NamedTuple):
    """An automatic `C` is that of the squared error, for the stored weights. A given one is the user's own."""

    kernel: str
    gamma: float
    C: float
    offset_fraction: float = 0.0  # of the base model's scores
    smoothing: float = 0.0  # of the hyperbolic kernel
    noise: float = 1.0  # the median size of a residual, for an automatic epsilon


class RegionFit(NamedTuple):
    expansion: Expansion
    points: Quantization = _FLOAT32
    coefficients: Quantization = _FLOAT32
    kernel: str = "constant"
    C: float = 0.0
    gamma: float = 0.0
    epsilon: float = 0.0
    gap: float = 0.0
    target_scale: float = 1.0
    norm: float = 0.0
    kernel_bound: float = 0.0
    penalty: float = 0.0  # that selection="penalty" adds to each row's loss
    work: float = 0.0  # a count of kernel entries: unlike time, it is the same on every run

    def pack_words(self) -> bytes:
        return pack_expansion(self.expansion, self.points, self.coefficients)


class _Targets(NamedTuple):
    """Arrays have a row for each of `outputs`, and are divided by `scale`."""

    outputs: np.ndarray
    y: np.ndarray
    offsets: np.ndarray  # including the intercepts
    intercepts: np.ndarray
    absent: float  # the intercept of a class that no row has
    scale: float
    spread: float  # 0 for one class or equal residuals


@dataclass(frozen=True, eq=False)
class RegionSolver:
    """What all regions share. It depends on the rows' columns only through `layout`."""

    task: Task
    config: SvmConfig
    layout: RowLayout
    metric: np.ndarray  # as in `Regions`
    weight_unit: float  # the user's weight that corresponds to a stored weight of 1

    def get_kernel_constants(self, hyperparameters: Hyperparameters) -> KernelConstants:
        return KernelConstants(hyperparameters.smoothing, self.config.coef0, self.config.degree)

    def fit_region(
        self, rows: np.ndarray, hyperparameters: Hyperparameters, cache: KernelCache, search_gap: float | None = None
    ) -> RegionFit:
        """Solve to `tol`, or approximately to `search_gap`."""
        features = self.layout.get_features(rows)
        if rows[:, WEIGHT].min() <= 0:
            remaining_rows = cancel_negative_weights(rows, self.project_features(features), self.layout)
            if not len(remaining_rows):
                outputs = np.arange(self.task.output_count)
                return RegionFit(make_constant_expansion(outputs, np.zeros(len(outputs)), 0.0))
            rows = remaining_rows
            features = self.layout.get_features(rows)
        weights = rows[:, WEIGHT].astype(np.float64)
        targets = self._prepare_targets(rows, weights, hyperparameters.offset_fraction)
        if not self.config.is_unscaled and (not targets.spread or is_one_point(features)):
            return self.fit_constant(rows, hyperparameters)
        return self._solve_svm(self.project_features(features), targets, weights, hyperparameters, cache, search_gap)

    def fit_constant(self, rows: np.ndarray, hyperparameters: Hyperparameters) -> RegionFit:
        """Return the best constant, which is exact for one point or for equal residuals."""
        task, weights = self.task, rows[:, WEIGHT].astype(np.float64)
        outputs, y, offsets, intercepts, absent, scale, _ = self._prepare_targets(
            rows, weights, hyperparameters.offset_fraction
        )
        epsilon, values = self._get_epsilon(hyperparameters), intercepts * scale
        if task.has_residuals:
            residuals = zip((y - offsets) * scale, task.levels, strict=True)
            values += [task.loss.fit_best_constant(row, weights, level, epsilon) for row, level in residuals]
        return RegionFit(make_constant_expansion(outputs, values, absent), epsilon=epsilon)

    def project_features(self, features: np.ndarray) -> np.ndarray:
        return features @ self.metric if len(self.metric) else features

    def _get_epsilon(self, hyperparameters: Hyperparameters) -> float:
        task = self.task
        return task.loss.epsilon_fraction * hyperparameters.noise if task.epsilon is None else task.epsilon

    def _prepare_targets(self, rows: np.ndarray, weights: np.ndarray, offset_fraction: float) -> _Targets:
        """Where an intercept has no closed form, the offsets replace their fraction of the best constant."""
        task, loss, is_unscaled = self.task, self.task.loss, self.config.is_unscaled
        y, outputs = self.layout.get_targets(rows).T.astype(np.float64, order="C"), np.arange(task.output_count)
        if task.class_count > 2:
            outputs = np.flatnonzero(np.bincount(y[0].astype(np.intp)))
        y = np.where(y == outputs[:, None] + (task.class_count == 2), 1.0, -1.0) if task.class_count else y
        y, offsets = y.repeat(len(outputs) // len(y), axis=0), np.zeros((len(outputs), len(rows)))
        if offset_fraction:
            offsets += offset_fraction * self.layout.get_offsets(rows).T[outputs]
        absent, is_varied = -1.0, not is_one_point((y if task.class_count else y - offsets).T)
        if task.has_residuals or loss.is_least_squares:
            intercepts, spread = loss.estimate_intercepts_and_spread(y - offsets, weights, np.array(task.levels))
            spread *= is_varied
        elif task.class_count:
            row_count = weights.sum() / min(weights.min(), 1 / self.weight_unit)
            scores = loss.compute_class_scores(np.append((y > 0) @ weights / weights.sum(), 0), row_count)
            intercepts, absent, spread = (1 - offset_fraction) * scores[:-1], scores[-1], float(is_varied)
        else:
            intercepts = (1 - offset_fraction) * loss.estimate_intercepts_and_spread(y, weights, np.array(task.levels))[
                0
            ]
            spread = float(is_varied)
        if is_unscaled:
            intercepts, absent = np.zeros(len(outputs)), -1.0
        scale = spread if task.has_residuals and spread and not is_unscaled else 1.0
        y, offsets = (y / scale).clip(-_TARGET_LIMIT, _TARGET_LIMIT), (offsets + intercepts[:, None]) / scale
        return _Targets(outputs, y, offsets, intercepts / scale, (1 - offset_fraction) * absent, scale, spread / scale)

    def _solve_svm(
        self,
        coordinates: np.ndarray,
        targets: _Targets,
        weights: np.ndarray,
        hyperparameters: Hyperparameters,
        cache: KernelCache,
        search_gap: float | None,
    ) -> RegionFit:
        config, loss, (row_count, dimension_count) = self.config, self.task.loss, coordinates.shape
        kernel_type = KERNELS[hyperparameters.kernel]
        kernel = make_kernel(kernel_type.code, self.get_kernel_constants(hyperparameters))
        is_direct = loss.is_least_squares and row_count <= MAX_DIRECT_ROWS
        centre = np.zeros(dimension_count, np.float32)
        if kernel_type.stationary or config.normalizes_regions:  # inner products need the encoder's origin
            centre = np.ones(row_count, np.float32) @ coordinates / row_count
        points = np.zeros(
            (-(-row_count // VECTOR_LANES) * VECTOR_LANES if is_direct else pad_length(row_count), dimension_count),
            np.float32,
        )
        np.subtract(coordinates, centre, out=points[:row_count])
        factor = hyperparameters.gamma**kernel_type.gamma_power
        if config.normalizes_regions:
            factor /= math.sqrt(np.square(points, dtype=np.float64).sum() / row_count) or 1.0
        points *= np.float32(factor)
        if (radius := float(np.abs(points).max())) > COORDINATE_LIMIT:
            points.clip(-COORDINATE_LIMIT, COORDINATE_LIMIT, out=points)

        cost = hyperparameters.C * (
            self.weight_unit if config.c_values else 2 / loss.estimate_curvature(hyperparameters.noise / targets.scale)
        )
        if not (config.c_values or kernel_type.stationary):
            cost /= max(float(compute_kernel_diagonal(kernel, points[:row_count]).mean()), 1e-30)
        costs, epsilon = cost * weights, self._get_epsilon(hyperparameters)
        point_type = coefficient_type = _FLOAT32
        if is_direct:
            point_type = self._round_points(points, radius, 0.5 / costs.max()) if config.is_automatic else _FLOAT32
            ridges, residuals = np.full(len(points), PADDING_RIDGE), np.zeros((len(targets.y), len(points)))
            ridges[:row_count], residuals[:, :row_count] = 0.5 / costs, targets.y - targets.offsets
            alpha, fitted, gap, coefficient_type = solve_least_squares(
                kernel, points, residuals, ridges, config.tol, cache, not config.is_automatic
            )
            work = estimate_direct_work(row_count) * (2 if coefficient_type.dtype.itemsize == 8 else 1)
        else:
            stop = self._build_stopping_criteria(targets, kernel_type.stationary, search_gap)
            alpha, fitted, gap, rounds = self._descend_coordinates(kernel, points, targets, costs, epsilon, stop, cache)
            work = row_count**2 + rounds * (row_count + 600) / 2

        norm, penalty = math.sqrt(max(np.vecdot(alpha, fitted).max(), 0.0)), 0.0
        if config.penalty_strength:  # it bounds the Rademacher complexity of the ball that holds f
            unit = (targets.scale * (targets.spread or 1.0)) ** loss.error_degree / (targets.spread or 1.0)
            penalty = (
                config.penalty_strength
                * norm
                * unit
                * math.sqrt(_estimate_variance(kernel, points[:row_count]) / row_count)
            )
        (support,) = alpha[:, :row_count].any(axis=0).nonzero()
        expansion = Expansion(
            kernel.code,
            np.arange(dimension_count),
            centre,
            np.full(dimension_count, np.float32(factor)),
            points[support].T,
            targets.outputs,
            alpha[:, support] * targets.scale,
            targets.intercepts * targets.scale,
            targets.absent,
        )
        return RegionFit(
            expansion,
            point_type,
            coefficient_type._replace(step=coefficient_type.step * targets.scale),
            hyperparameters.kernel,
            cost / self.weight_unit,
            hyperparameters.gamma,
            epsilon,
            gap,
            targets.scale,
            norm,
            1.0 if kernel_type.stationary else np.inf,
            penalty,
            work,
        )

    def _round_points(self, points: np.ndarray, radius: float, ridge: float) -> Quantization:
        """Round the points in place, to the narrowest integers whose step changes f by much less than the noise."""
        for dtype, limit in _INTEGER_TYPES:
            if 0 < (step := np.float32(radius / limit)) <= self.config.max_rounding_step * math.sqrt(ridge):
                points[:] = np.rint(points / step) * step
                return Quantization(dtype, float(step))
        return _FLOAT32

    def _build_stopping_criteria(
        self, targets: _Targets, is_stationary: bool, search_gap: float | None
    ) -> StoppingCriteria:
        y, tol, violation = targets.y[0], self.config.tol, UNBOUNDED
        if search_gap is not None:
            return StoppingCriteria(search_gap, violation, _SEARCH_ROUNDS * len(y), False)
        # A small gap bounds the objective. Unscaled fits guarantee the minimiser, so they also bound each row's error.
        if self.config.is_unscaled:
            spread = min(targets.spread or 1.0, float(np.quantile(np.abs(y - np.median(y)), 0.9)) or np.inf)
            # New points err by up to 20 times as much, and by more where the kernel grows away from the rows.
            violation = tol * max(min(spread, 1.0), 0.01 * spread) * (0.25 if is_stationary else 0.05)
        return StoppingCriteria(tol, violation, _FINAL_ROUNDS * max(len(y), 1024), True)

    def _descend_coordinates(
        self,
        kernel: Kernel,
        points: np.ndarray,
        targets: _Targets,
        costs: np.ndarray,
        epsilon: float,
        stop: StoppingCriteria,
        cache: KernelCache,
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Solve each output on one Gram matrix. Return the coefficients, f, the largest gap and the rounds."""
        task, gram, solutions = self.task, cache.create_gram(kernel, points), []
        y, offsets, padded_costs = padded = np.zeros((3, len(points)))
        for output in range(len(targets.outputs)):
            padded[:, : len(costs)] = targets.y[output], targets.offsets[output], costs
            level = task.levels[0 if task.class_count else output]
            dual = task.loss.build_dual_parameters(y, level, epsilon / targets.scale)
            objective = Objective(dual, y, offsets, padded_costs, RESIDUAL_CAP * (targets.spread or 1.0))
            solutions.append(task.loss.minimize_objective(gram, objective, stop))
        alpha, fitted, gaps, rounds = map(np.array, zip(*solutions, strict=True))
        # A solve that reached its round limit counts the estimated rounds to convergence.
        return alpha, fitted, float(gaps.max()), float(rounds @ np.maximum(gaps / stop.gap, 1.0))


def _estimate_variance(kernel: Kernel, points: np.ndarray) -> float:
    """Return the variance of the points in the kernel's feature space, from a sample."""
    sample = points[np.linspace(0, len(points) - 1, _VARIANCE_ROWS).astype(np.intp)]
    panels, products = np.empty((count_factor_rows(len(sample)), VECTOR_LANES), np.float32), np.empty(len(sample))
    fill_panels(kernel, sample.T.copy(), sample, panels)
    multiply_panels(panels, np.full(len(sample), 1 / len(sample)), products)
    return max(float(compute_kernel_diagonal(kernel, sample).mean() - products.mean()), 0.0)


def is_one_point(features: np.ndarray) -> bool:
    return features[0].tolist() == features[-1].tolist() and not np.count_nonzero(features != features[0])
