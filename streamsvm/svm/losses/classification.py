"""Losses for targets y of -1 and +1."""

import numpy as np

from streamsvm.model.links import Link, LogitLink, MarginLink
from streamsvm.svm.gram import Gram
from streamsvm.svm.logistic import solve_logistic
from streamsvm.svm.losses.base import DualParameters, Loss, Objective, SmoothLoss
from streamsvm.svm.losses.regression import SquaredErrorLoss
from streamsvm.svm.solver import UNBOUNDED, Solution, StoppingCriteria


class ClassificationLoss(Loss):
    """The base of classification losses, which are validated by the Brier score."""

    is_classification = True
    link: Link = MarginLink()
    is_robust = False
    estimates_mean = True
    max_leaf_value = 0.4
    initial_calibration_slope = 3.0

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(np.minimum(y, 0), np.maximum(y, 0))

    def compute_validation_losses(self, y: np.ndarray, f: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return np.square(y - self.link.compute_means(f)).sum(axis=0)


class HingeLoss(ClassificationLoss):
    """max(1 − yf, 0)."""

    name = "hinge"


class SquaredErrorClassificationLoss(SquaredErrorLoss, ClassificationLoss):
    """(y − f)²."""

    name = "squared_error"


class LogisticClassificationLoss(ClassificationLoss, SmoothLoss):
    """log(1 + exp(−yf))."""

    name = "logistic"
    link = LogitLink()
    initial_calibration_slope = 1.0
    curvature = 0.25

    def minimize_objective(self, gram: Gram, objective: Objective, stop: StoppingCriteria) -> Solution:
        low, high = objective.costs * objective.dual.low, objective.costs * objective.dual.high
        return solve_logistic(gram, -objective.offsets, low, high, 0.0, UNBOUNDED, stop)

    def compute_negative_gradient(self, dual: DualParameters, y: np.ndarray, f: np.ndarray | float) -> np.ndarray:
        return 0.5 * (y - np.tanh(0.5 * f))

    def compute_hessian(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 0.25 * (1 - np.tanh(0.5 * f) ** 2)
