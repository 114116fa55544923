"""A hyperparameter search that continues only while validation rows can tell candidates apart.

The same search runs on the tuning regions, for the shared hyperparameters, and on one region, to adapt them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.model.kernels import KERNELS
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.problem import NO_FOLD, SEARCH_GAP, Fit, Hyperparameters, Problem
from streamsvm.svm.task import Task
from streamsvm.tuning.penalty import compute_penalized_losses

MODERATE_COST = 16.0
AUTOMATIC_KERNELS = ("matern12", "matern32", "rbf")  # from rough to smooth
_AUTOMATIC_COSTS = tuple(4.0**power for power in range(-4, 7))
_LOOKAHEAD_COSTS = 3
_EQUALIZATION = 0.6
_MAX_EQUALIZED_FEATURES = 16
_WIDTH_FACTORS = tuple(2.0**power for power in range(-3, 7))  # around a kernel's default width


class RegionMap(Protocol):
    """Calls a function on each item, with a kernel cache that no other call is using."""

    def __call__(self, function: Callable[[Any, KernelCache], Any], items: Iterable[Any], /) -> list[Any]: ...


class ValidationSplit(NamedTuple):
    problem: Problem
    fold: int
    validation_indices: np.ndarray

    @property
    def can_validate(self) -> bool:
        return len(self.validation_indices) > 0 and bool((self.problem.folds[: self.problem.n_rows] != self.fold).any())


class Candidate(NamedTuple):
    fits: list[Fit]
    losses: np.ndarray  # of each split's validation rows, in the encoded target's units
    work: float

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self.fits[0].hyperparameters


class AcceptanceRule(NamedTuple):
    """What a candidate must gain to replace another."""

    standard_errors: float  # of the paired difference
    cost_penalty: float  # a fraction of the loss, for each doubling of the work

    def accepts_candidate(self, new: Candidate, old: Candidate) -> bool:
        gains = old.losses - new.losses
        standard_error = np.sqrt(len(gains)) * gains.std()
        cost = self.cost_penalty * np.log2(new.work / old.work) * old.losses.sum()
        return bool(gains.sum() > self.standard_errors * standard_error + cost)


def make_validation_split(problem: Problem, fold: int, rows: slice = slice(None)) -> ValidationSplit:
    indices = np.arange(problem.n_rows)[rows]
    if problem.task.selection == "penalty":
        return ValidationSplit(problem, NO_FOLD, indices)
    return ValidationSplit(problem, fold, indices[problem.folds[indices] == fold])


def make_initial_hyperparameters(task: Task, kernel: str | None = None) -> Hyperparameters:
    """Return where a search starts, and what is used where there are too few rows to hold any out."""
    kernel = kernel or (task.kernels or AUTOMATIC_KERNELS)[0]
    gamma = task.gammas[len(task.gammas) // 2] if task.gammas else KERNELS[kernel].default_gamma
    cost = task.costs[len(task.costs) // 2] if task.costs else MODERATE_COST * task.loss.initial_cost_factor
    return Hyperparameters(kernel, gamma, cost)


class Search:
    def __init__(
        self, splits: Sequence[ValidationSplit], map_regions: RegionMap, rule: AcceptanceRule, gap: float = SEARCH_GAP
    ) -> None:
        self.splits, self.task = splits, splits[0].problem.task
        self._map_regions, self._rule, self._gap = map_regions, rule, gap

    def evaluate_candidate(self, hyperparameters: Hyperparameters, start: Candidate | None = None) -> Candidate:
        return self._evaluate_batch([hyperparameters], start)[0]

    def _evaluate_batch(self, batch: list[Hyperparameters], start: Candidate | None) -> list[Candidate]:
        """One task fits a split with the whole batch, so that values of C share its Gram matrix."""

        def fit_split(index: int, kernel_cache: KernelCache) -> list[tuple[Fit, np.ndarray]]:
            start_fit = None if start is None else start.fits[index]
            return [self._fit_split(self.splits[index], one, start_fit, kernel_cache) for one in batch]

        candidates = []
        for results in zip(*self._map_regions(fit_split, range(len(self.splits))), strict=True):
            fits, losses = zip(*results, strict=True)
            candidates.append(Candidate(list(fits), np.concatenate(losses), sum(fit.work for fit in fits)))
        return candidates

    def _fit_split(
        self, split: ValidationSplit, hyperparameters: Hyperparameters, start: Fit | None, kernel_cache: KernelCache
    ) -> tuple[Fit, np.ndarray]:
        problem, fold, indices = split
        fit = problem.fit(hyperparameters, kernel_cache, fold=fold, start=start, search_gap=self._gap)
        if self.task.selection == "penalty":
            losses = compute_penalized_losses(problem, fit, kernel_cache)[indices]
        else:
            losses = problem.compute_validation_losses(fit, indices)
        return fit, losses * ((problem.scale * problem.spread) ** self.task.loss.error_degree * problem.weight_mean)

    def search_regularization(self, best: Candidate) -> Candidate:
        return self._search_grid(best, "C", self.task.costs or _AUTOMATIC_COSTS, bool(self.task.costs))

    def search_gamma(self, best: Candidate) -> Candidate:
        if not KERNELS[kernel := best.hyperparameters.kernel].gamma_power:
            return best
        return self._search_grid(best, "gamma", self._get_gammas(kernel), bool(self.task.gammas))

    def search_kernel(self, best: Candidate) -> Candidate:
        """Try each kernel that the user listed, or else smoother ones for as long as they gain."""
        for kernel in self.task.kernels or AUTOMATIC_KERNELS[1:]:
            if kernel != best.hyperparameters.kernel:
                candidate = self.evaluate_candidate(self.replace_kernel(best.hyperparameters, kernel))
                if self._rule.accepts_candidate(candidate, best):
                    best = candidate
                elif not self.task.kernels:
                    break
        return best

    def search_equalization(self, best: Candidate) -> Candidate:
        """A small region resolves weak features that the shared metric, trained on sparser rows, scaled down."""
        metric = self.task.metric
        if metric is None or not 1 < self.task.count_features(len(metric)) <= _MAX_EQUALIZED_FEATURES:
            return best
        candidate = self.evaluate_candidate(best.hyperparameters._replace(equalization=_EQUALIZATION))
        return candidate if self._rule.accepts_candidate(candidate, best) else best

    def alternate_searches(self, best: Candidate) -> Candidate:
        """Search gamma and C in turn, until one of them stays."""
        for turn in range(4):
            previous, best = best, self.search_regularization(best) if turn % 2 else self.search_gamma(best)
            if turn and best is previous:
                break
        return best

    def replace_kernel(self, hyperparameters: Hyperparameters, kernel: str) -> Hyperparameters:
        """Return another kernel, at the width that corresponds to the present one."""
        gamma = self._get_gammas(kernel)[self._get_gammas(hyperparameters.kernel).index(hyperparameters.gamma)]
        return hyperparameters._replace(kernel=kernel, gamma=gamma)

    def estimate_noise(self, candidate: Candidate) -> Hyperparameters:
        """Return the candidate's hyperparameters, with the noise level of its validation residuals."""
        if not self.task.loss.epsilon_fraction:
            return candidate.hyperparameters
        parts = [
            (np.abs(problem.y[0] - fit.scores[0])[indices] / problem.spread, problem.validation_weights[indices])
            for (problem, _, indices), fit in zip(self.splits, candidate.fits, strict=True)
        ]
        residuals, weights = np.hstack(parts)
        noise = float(compute_weighted_quantiles(residuals, weights, np.array([0.5]))[0])
        return candidate.hyperparameters._replace(noise=max(noise, 0.01))

    def _get_gammas(self, name: str) -> tuple[float, ...]:
        kernel = KERNELS[name]
        power = 1 / (kernel.gamma_power or 1.0)
        return self.task.gammas or tuple(kernel.default_gamma * factor**power for factor in _WIDTH_FACTORS)

    def _search_grid(self, best: Candidate, field: str, values: Sequence[float], is_exhaustive: bool) -> Candidate:
        """Step along ascending values while that gains, or through all of them."""
        origin = values.index(getattr(best.hyperparameters, field))
        # A thread keeps one region's Gram matrix, which costs more than a solve of one output at a lower C.
        looks_ahead = (
            field == "C" and self.task.n_outputs == 1 and self.splits[0].problem is not self.splits[-1].problem
        )

        def iter_candidates(path: Sequence[float], batch_size: int) -> Iterator[Candidate]:
            for batch in batched(path, batch_size, strict=False):
                changes: list[dict[str, Any]] = [{field: value} for value in batch]
                yield from self._evaluate_batch([best.hyperparameters._replace(**change) for change in changes], best)

        for path, batch_size in (
            (values[origin + 1 :], 1),
            (values[:origin][::-1], _LOOKAHEAD_COSTS if looks_ahead else 1),
        ):
            previous = best
            for candidate in iter_candidates(path, batch_size):
                if self._rule.accepts_candidate(candidate, best):
                    best = candidate
                elif not is_exhaustive:
                    break
            if best is not previous and not is_exhaustive:
                break
        return best
