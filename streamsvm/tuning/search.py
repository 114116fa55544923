"""A hyperparameter search that continues only while held-out rows can tell candidates apart.

The same search runs on a sample, for the shared hyperparameters, and on one region, where the user gave lists.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvm.config import SearchConfig, SvmConfig
from streamsvm.model.kernels import KERNELS
from streamsvm.svm.problem import Hyperparameters
from streamsvm.validation.comparison import is_improvement

_MAX_SWEEPS = 3
_OFFSET_FRACTIONS = (0.0, 1.0)


class Candidate(NamedTuple):
    hyperparameters: Hyperparameters
    losses: np.ndarray  # of each held-out row, weighted
    work: float  # of the whole fit
    noise: float  # the median size of a held-out residual


def convert_width(kernel: str, width: float) -> float:
    """Return the gamma at which a kernel has about this width."""
    power = KERNELS[kernel].gamma_power
    return (0.7 / width) ** (1 / power) if power else 1.0


def measure_width(hyperparameters: Hyperparameters) -> float:
    """The inverse of `convert_width`. The hyperbolic kernel's width also grows with its smoothing."""
    kernel, gamma = hyperparameters.kernel, hyperparameters.gamma
    return (np.sqrt(hyperparameters.smoothing + 0.25) if kernel == "hyperbolic" else 0.7) / gamma ** KERNELS[
        kernel
    ].gamma_power


@dataclass
class Search:
    evaluate: Callable[[Hyperparameters], Candidate]
    best: Candidate
    svm: SvmConfig
    config: SearchConfig
    is_direct: bool  # whether the solver's work does not grow with C

    def try_changes(self, **changes: float | str) -> bool:
        if (hyperparameters := self.best.hyperparameters._replace(**changes)) == self.best.hyperparameters:  # type: ignore[arg-type]
            return False
        return self.try_candidate(self.evaluate(hyperparameters))

    def try_candidate(self, candidate: Candidate) -> bool:
        if is_accepted := is_improvement(
            candidate.losses, self.best.losses, candidate.work / self.best.work, self.config
        ):
            self.best = candidate
        return is_accepted

    def search_offset_fraction(self) -> None:
        for fraction in _OFFSET_FRACTIONS:
            self.try_changes(offset_fraction=fraction)

    def search_kernels(self, kernels: tuple[str, ...]) -> None:
        """Tune each kernel separately, as their best hyperparameters lie far apart."""
        start = self.best.hyperparameters
        self.search_scales()
        for kernel in kernels:
            if kernel != start.kernel:
                gamma = start.gamma if self.svm.gammas else convert_width(kernel, measure_width(start))
                first = self.evaluate(self.best.hyperparameters._replace(kernel=kernel, gamma=gamma, C=start.C))
                (search := Search(self.evaluate, first, self.svm, self.config, self.is_direct)).search_scales()
                self.try_candidate(search.best)

    def search_scales(self) -> None:
        """Search C and gamma in turn, until one of them stays."""
        for turn in range(2 * _MAX_SWEEPS):
            if not (self._search_gamma() if turn % 2 else self._search_c()) and turn:
                break

    def _search_c(self) -> bool:
        if self.svm.c_values:
            return any([self.try_changes(C=value) for value in self.svm.c_values])
        max_c = self.config.max_direct_c if self.is_direct else self.config.max_iterative_c
        return self._search_line("C", self.config.c_step, self.config.min_c, max_c)

    def _search_gamma(self) -> bool:
        if not (power := KERNELS[self.best.hyperparameters.kernel].gamma_power) or self.svm.has_scale_gamma:
            return False
        if self.svm.gammas:
            return any([self.try_changes(gamma=value) for value in self.svm.gammas])
        return self._search_line("gamma", self.config.width_step ** (1 / power), 1e-30, 1e30)

    def _search_line(self, name: str, step: float, low: float, high: float) -> bool:
        """Multiply or divide by `step` while that gains. Consecutive gains lengthen the step."""
        for direction in (step, 1 / step):
            count = 0
            while self.try_changes(
                **{name: min(max(getattr(self.best.hyperparameters, name) * direction ** (1 + count // 2), low), high)}
            ):
                count += 1
            if count:
                return True
        return False
