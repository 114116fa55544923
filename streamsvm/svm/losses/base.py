"""The interface of a loss. Classes are targets of -1 and +1, `level` is τ, and `epsilon` is ε or Huber's α."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamsvm._utils.metrics import find_middle_level
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.model.links import Link
from streamsvm.svm.gram import Gram, estimate_rounding_error
from streamsvm.svm.solver import Dual, Solution, StoppingCriteria, solve_dual

RESIDUAL_CAP = 10.0  # in units of the target's robust spread

LOSSES: list[Loss] = []


class DualParameters(NamedTuple):
    """The parameters of the solver's dual for a row of cost 1. Newton steps use only the bounds."""

    low: np.ndarray | float
    high: np.ndarray | float
    ridge: float = 0.0
    epsilon: float = 0.0
    skew: float = 1.0


class Objective(NamedTuple):
    """½‖f‖² + Σ costsᵢ·L(yᵢ, offsetsᵢ + f(xᵢ)). Rows of cost 0 are predicted and not fitted."""

    dual: DualParameters
    y: np.ndarray
    offsets: np.ndarray
    costs: np.ndarray
    residual_cap: float


class Loss(ABC):
    """A loss function. The defaults describe a Lipschitz regression loss that has a quadratic dual."""

    name: str
    is_classification = False
    has_target = True
    link = Link()
    error_degree: float = 1  # the validation loss has the target's units to this power
    is_least_squares = False  # whether the dual is one linear system, which all outputs share
    has_level = False  # whether `quantile` applies
    requires_positive_epsilon = False
    epsilon_fraction = 0.0  # automatic epsilon over the median absolute residual; 0 if epsilon does not apply
    is_robust = True  # whether an outlying target has a bounded influence
    estimates_mean = False  # whether predictions sum to the total of the target
    initial_calibration_slope = 1.0  # from a region's score to the link scale, where no held-out rows calibrate it
    curvature = 2.0
    link_smoothing = 0.1  # on the link scale, the loss is quadratic for residuals up to this fraction of their scale
    max_leaf_value = np.inf  # of one boosted tree: where the curvature vanishes, larger values oscillate

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            LOSSES.append(cls())

    def __reduce__(self) -> tuple[Callable[[str, bool], Loss], tuple[str, bool]]:
        return find_loss, (self.name, self.is_classification)

    def check_target_range(self, low: float, high: float) -> None:  # noqa: B027
        """Raise ValueError unless the loss is defined for targets from `low` to `high`."""

    @abstractmethod
    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters: ...

    def minimize_objective(self, gram: Gram, objective: Objective, stop: StoppingCriteria) -> Solution:
        dual, y, offsets, costs, residual_cap = objective
        low, high, ridge = costs * dual.low, costs * dual.high, dual.ridge / np.where(costs > 0, costs, 1.0)
        quadratic_dual = Dual(y - offsets, low, high, ridge, float(dual.epsilon), dual.skew, residual_cap)
        if quadratic_dual.is_unbounded:  # a smaller ridge could leave the matrix indefinite, and the dual no minimum
            np.maximum(ridge, estimate_rounding_error(gram) / min(dual.skew, 1.0), out=ridge)
        return solve_dual(gram, quadratic_dual, stop)

    def compute_negative_gradient(self, dual: DualParameters, y: np.ndarray, f: np.ndarray | float) -> np.ndarray:
        """Return −∂L/∂f for each row."""
        residual = y - f
        excess = np.maximum(residual - dual.epsilon, 0) + np.minimum(residual + dual.epsilon, 0) / dual.skew
        return np.clip(excess / max(dual.ridge, 1e-200), dual.low, dual.high)

    def compute_lipschitz_constant(self, level: float, epsilon: float) -> float:
        """Return the maximum of |∂L/∂f|, which bounds the dual coefficients. It may be infinite."""
        dual = self.build_dual_parameters(np.ones(1), level, epsilon)
        return float(np.maximum(np.abs(dual.low), dual.high).max())

    def fit_best_constant(self, y: np.ndarray, weights: np.ndarray, level: float, epsilon: float) -> float:
        """Return the midpoint of the interval within the range of `y` on which the summed gradient is 0."""
        dual, endpoints = self.build_dual_parameters(y, level, epsilon), []
        for sign in (1, -1):
            low, high = float(y.min()), float(y.max())
            while low < (middle := 0.5 * (low + high)) < high and high - low > 1e-12:
                slope = sign * (weights @ self.compute_negative_gradient(dual, y, middle))
                low, high = (middle, high) if (slope > 0) == (sign > 0) else (low, middle)
            endpoints.append(0.5 * (low + high))
        return 0.5 * (endpoints[0] + endpoints[1])

    def estimate_intercepts_and_spread(
        self, y: np.ndarray, weights: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return an intercept for each level, and the spread that the target is divided by. `y` has a row for each."""
        intercepts = [
            compute_weighted_quantiles(row, weights, [level])[0] for row, level in zip(y, levels, strict=True)
        ]
        deviations = np.abs(y[middle := find_middle_level(levels)] - intercepts[middle])
        cap = compute_weighted_quantiles(deviations, weights, [0.9])[0] or np.inf
        return np.array(intercepts), float(np.minimum(deviations, cap) @ weights / weights.sum(dtype=np.float64))

    def estimate_curvature(self, noise: float) -> float:
        """Return the mean of ∂²L/∂f² for residuals of the median size `noise`. The squared error has 2."""
        return self.curvature

    def compute_validation_losses(self, y: np.ndarray, f: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each row's loss from (outputs, rows) arrays of a region's scores. It does not depend on epsilon."""
        residuals = y - f
        asymmetry = np.abs(levels[:, None] - (residuals < 0)) if self.has_level else 1.0
        return (asymmetry * np.abs(residuals) ** self.error_degree).sum(axis=0)

    def compute_class_scores(self, fractions: np.ndarray, row_count: float) -> np.ndarray:
        """Return the best constant score of classes that have these fractions of `row_count` rows."""
        return self.link.compute_scores((2 * fractions - 1) * row_count / (row_count + 1))


class SmoothLoss(Loss):
    """A Lipschitz loss with a bounded second derivative, for which the influence function exists."""

    @abstractmethod
    def compute_hessian(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        """Return ∂²L/∂f² for each row."""


def find_loss(name: str, is_classification: bool) -> Loss:
    """Look up a loss. Pickles of version 0.1.0 call this as `streamsvm.svm.losses.find_loss`."""
    return {loss.name: loss for loss in LOSSES if loss.is_classification == is_classification}[name]
