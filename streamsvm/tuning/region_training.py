"""Training one region: adapt the shared hyperparameters where that is asked for, then solve exactly on all rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.rows import FOLD, WEIGHT, get_features, get_targets
from streamsvm.model.kernels import KERNELS
from streamsvm.model.packing import SUMMARY, Expansion, make_constant_expansion, pack_expansion
from streamsvm.partitioning.overlap import GatheredRows
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.problem import SEARCH_GAP, Fit, Hyperparameters, Problem
from streamsvm.svm.task import RowBatch, Task
from streamsvm.tuning.search import (
    AUTOMATIC_KERNELS,
    MODERATE_COST,
    AcceptanceRule,
    Candidate,
    Search,
    make_initial_hyperparameters,
    make_validation_split,
)
from streamsvm.tuning.signal_detection import has_signal

MIN_VALIDATION_ROWS = 8
MAX_DENSE_DIMENSIONS = 2  # rows lie densely in so few, and the kernel's smoothness matters far more than in many
_MAX_DENSE_FOLDS, _DENSE_VALIDATION_ROWS = 3, 300
_DENSE_SEARCH_GAP = 0.01
_REGION_RULE = AcceptanceRule(standard_errors=0.7, cost_penalty=0.003)
_PENALTY_RULE = AcceptanceRule(standard_errors=0.0, cost_penalty=0.0)
_SMOOTHER_KERNEL_RULE = AcceptanceRule(standard_errors=-1.0, cost_penalty=0.0)


class RegionPlan(NamedTuple):
    """What the tuning regions decide for all regions."""

    hyperparameters: Hyperparameters
    adapts_all: bool = False  # whether each region continues the search
    adapts_dense: bool = False  # the same, for regions of few dimensions
    is_constant: bool = False  # the regions add nothing to the base model


class TrainedRegion(NamedTuple):
    summary: np.ndarray  # one SUMMARY record
    words: np.ndarray  # the packed model


def is_constant(sample: RowBatch, task: Task) -> bool:
    """Whether no function is better than a constant, which unscaled fits never assume."""
    return not task.is_unscaled and (is_one_point(sample.target) or is_one_point(sample.features))


def is_one_point(features: np.ndarray) -> bool:
    return features[0].tolist() == features[-1].tolist() and not np.count_nonzero(features != features[0])


def train_region(sample: RowBatch, task: Task, plan: RegionPlan, kernel_cache: KernelCache) -> TrainedRegion:
    if plan.is_constant:
        return _pack_constant(sample, task, make_constant_expansion(np.zeros(1), np.zeros(1), 0.0), 0.0)
    if is_constant(sample, task):
        return train_constant(sample, task)
    problem = Problem(sample, task)
    # A region without overlap rows may be the only one, whose C was validated on its own rows.
    may_be_constant = task.is_automatic and sample.owned_count < len(sample.target)
    if may_be_constant and not has_signal(problem, sample.owned_count, plan.hyperparameters, kernel_cache):
        offsets, absent_score = problem.intercepts * problem.scale, compute_absent_score(task, problem.n_rows)
        epsilon = problem.get_epsilon(plan.hyperparameters) * problem.scale
        expansion = make_constant_expansion(problem.outputs, offsets, absent_score)
        return _pack_constant(sample, task, expansion, epsilon, kernel_bound=1.0)  # the SVM of C = 0
    hyperparameters, start, validation_loss = adapt_hyperparameters(problem, plan, kernel_cache)
    fit = problem.fit(hyperparameters, kernel_cache, fold=None, start=start)
    expansion = _build_expansion(problem, fit)
    summary = _make_summary(
        sample,
        task,
        n_support=expansion.points.shape[1],
        n_features=len(expansion.columns),
        kernel=hyperparameters.kernel,
        C=fit.C,
        gamma=fit.gamma,
        epsilon=fit.epsilon * problem.scale,
        gap=fit.gap,
        validation_loss=validation_loss,
        target_scale=problem.scale,
        norm=np.sqrt(max((fit.alpha * (fit.scores - problem.offsets)).sum(axis=1).max(), 0.0)),
        kernel_bound=1.0 if KERNELS[hyperparameters.kernel].stationary else np.inf,
    )
    return TrainedRegion(summary, pack_expansion(expansion))


def adapt_hyperparameters(
    problem: Problem, plan: RegionPlan, kernel_cache: KernelCache
) -> tuple[Hyperparameters, Fit | None, float]:
    """Return the region's hyperparameters and, if it searched for them, its best fit and mean validation loss."""
    if not (plan.adapts_all or plan.adapts_dense):
        return plan.hyperparameters, None, np.nan
    task, first_split = problem.task, make_validation_split(problem, 0)
    dimension_count = len(problem.get_projection(plan.hyperparameters.equalization).coordinates)
    is_dense = dimension_count <= MAX_DENSE_DIMENSIONS and task.selection == "validation"
    validation_count = len(first_split.validation_indices)
    if not first_split.can_validate or validation_count < MIN_VALIDATION_ROWS or not (plan.adapts_all or is_dense):
        return plan.hyperparameters, None, np.nan

    def map_splits(function: Callable[[Any, KernelCache], Any], items: Iterable[Any]) -> list[Any]:
        return [function(item, kernel_cache) for item in items]

    fold_count = min(-(-_DENSE_VALIDATION_ROWS // validation_count), _MAX_DENSE_FOLDS) if is_dense else 1
    splits = [make_validation_split(problem, fold) for fold in range(fold_count)]
    rule = _REGION_RULE if task.selection == "validation" else _PENALTY_RULE
    gap = _DENSE_SEARCH_GAP if is_dense else SEARCH_GAP
    search = Search([split for split in splits if split.can_validate], map_splits, rule, gap)
    best = search.alternate_searches(search.evaluate_candidate(plan.hyperparameters))
    if task.kernels and (candidate := search.search_kernel(best)) is not best:
        best = search.alternate_searches(candidate)
    elif is_dense and not task.kernels:
        best = _search_smoother_kernels(search, best, plan.hyperparameters)
    weight = problem.validation_weights[first_split.validation_indices].sum() * problem.weight_mean
    return search.estimate_noise(best), best.fits[0], best.losses[:validation_count].sum() / weight


def _search_smoother_kernels(search: Search, best: Candidate, shared: Hyperparameters) -> Candidate:
    """Tune each kernel separately, as their best hyperparameters lie far apart. A smoother kernel wins ties."""
    for kernel in AUTOMATIC_KERNELS[1:]:
        if kernel != shared.kernel:
            cost = shared.C if search.task.costs else min(shared.C, MODERATE_COST)
            start = shared._replace(
                kernel=kernel, gamma=make_initial_hyperparameters(search.task, kernel).gamma, C=cost
            )
            candidate = search.alternate_searches(search.evaluate_candidate(start))
            if _SMOOTHER_KERNEL_RULE.accepts_candidate(candidate, best):
                best = candidate
    return best


def _make_summary(sample: RowBatch, task: Task, **fields: Any) -> np.ndarray:
    summary = np.zeros((), SUMMARY)
    summary["n_rows"], summary["n_owned"], summary["slope"] = len(sample.target), sample.owned_count, 1
    summary["weight"] = sample.weights.sum(dtype=np.float64) * task.weight_unit
    for name, value in fields.items():
        summary[name] = value
    return summary


def _build_expansion(problem: Problem, fit: Fit) -> Expansion:
    """Return the fit as a function of encoded features, with the target's scale folded in."""
    projection, kernel = fit.projection, KERNELS[fit.hyperparameters.kernel]
    (support,) = fit.alpha.any(axis=0).nonzero()
    return Expansion(
        kernel.code,
        projection.columns,
        projection.centre,
        projection.scales * np.float32(fit.gamma**kernel.gamma_power),
        fit.points.take(support, axis=1),
        problem.outputs,
        fit.alpha.take(support, axis=1) * problem.scale,
        problem.intercepts * problem.scale,
        compute_absent_score(problem.task, problem.n_rows),
    )


def compute_absent_score(task: Task, row_count: float) -> float:
    """Return the score of a class that none of a region's rows has."""
    return -1.0 if task.is_unscaled or not task.n_classes else task.loss.compute_class_scores(np.zeros(1), row_count)[0]


def train_constant(sample: RowBatch, task: Task) -> TrainedRegion:
    return _pack_constant(sample, task, *fit_constant_expansion(sample, task))


def _pack_constant(sample: RowBatch, task: Task, expansion: Expansion, epsilon: float, **fields: Any) -> TrainedRegion:
    summary = _make_summary(
        sample, task, kernel="constant", epsilon=epsilon, validation_loss=np.nan, target_scale=1, **fields
    )
    return TrainedRegion(summary, pack_expansion(expansion))


def fit_constant_expansion(sample: RowBatch, task: Task) -> tuple[Expansion, float]:
    """Return the loss's best constant, and the epsilon that it is best for."""
    weights, epsilon = sample.weights.astype(np.float64), task.epsilon or 0.0
    if task.n_classes:
        fractions = np.bincount(sample.target.astype(np.intp), weights, task.n_classes) / weights.sum()
        outputs = np.array([0]) if task.n_classes == 2 else np.flatnonzero(fractions)
        row_count = float(weights.sum() / min(weights.min(), 1 / task.weight_unit))
        values = task.loss.compute_class_scores(fractions[outputs + (task.n_classes == 2)], row_count)
    else:
        y, row_count = sample.target.astype(np.float64), len(weights)
        if task.epsilon is None:
            epsilon = task.loss.epsilon_fraction * max(float(np.median(np.abs(y - np.median(y)))), 1e-9)
        outputs = np.arange(len(task.levels))
        columns = zip(np.broadcast_to(y.T, (len(outputs), len(y))), task.levels, strict=True)
        values = np.array([task.loss.fit_best_constant(column, weights, level, epsilon) for column, level in columns])
    return make_constant_expansion(outputs, values, compute_absent_score(task, row_count)), epsilon


def convert_to_row_batch(gathered: GatheredRows, target_count: int = 1) -> RowBatch:
    rows = gathered.rows
    return RowBatch(
        get_features(rows, target_count),
        get_targets(rows, target_count),
        rows[:, WEIGHT],
        rows[:, FOLD],
        gathered.n_owned,
    )
