"""Losses for targets y of -1 and +1."""

import numpy as np

from streamsvm.model.links import Link, LogitLink, MarginLink
from streamsvm.svm.gram import Gram
from streamsvm.svm.logistic import solve_logistic
from streamsvm.svm.losses.base import DualParameters, LinkParameters, Loss, Objective, SmoothLoss
from streamsvm.svm.losses.regression import SquaredErrorLoss
from streamsvm.svm.solver import UNBOUNDED, Solution, StoppingCriteria


class ClassificationLoss(Loss):
    """The base of classification losses, which are validated by the Brier score."""

    is_classification = True
    link: Link = MarginLink()
    is_robust = False
    max_link_step = 4.0
    max_leaf_value = 0.4
    initial_calibration_slope = 3.0

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(np.minimum(y, 0), np.maximum(y, 0))

    def compute_validation_loss(self, y: np.ndarray, f: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return np.square(y - self.link.compute_means(f)).sum(axis=0)

    def encode_link_targets(self, target: np.ndarray, class_count: int) -> np.ndarray:
        """Return an indicator of each class, or of the second of two."""
        return (target[:, None] == np.arange(class_count == 2, class_count)).astype(np.float32)

    def fit_link_constant(self, y: np.ndarray, weights: np.ndarray, parameters: LinkParameters) -> np.ndarray:
        totals, smoothing = weights.astype(np.float64) @ y, 0.1 * float(weights.min())
        others = max(weights.sum(dtype=np.float64) - totals[0], 0) if len(totals) == 1 else weights.sum()
        return np.log((totals + smoothing) / (others + smoothing))

    def compute_link_means(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[1] == 1:
            return 1 / (1 + np.exp(np.minimum(-scores, 80)))
        exponentials = np.exp(_subtract_maximum(scores))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def compute_link_losses(self, y: np.ndarray, scores: np.ndarray, parameters: LinkParameters) -> np.ndarray:
        if scores.shape[1] == 1:
            return (np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores))) - y * scores)[:, 0]
        shifted = _subtract_maximum(scores)
        return np.log(np.exp(shifted).sum(axis=1)) - np.einsum("ij,ij->i", y, shifted)

    def compute_link_derivatives(
        self, y: np.ndarray, scores: np.ndarray, parameters: LinkParameters
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self.compute_link_means(scores)
        return y - probabilities, probabilities * (1 - probabilities)


def _subtract_maximum(scores: np.ndarray) -> np.ndarray:
    scores = np.asfortranarray(scores)  # NumPy is slow along a short, contiguous axis
    return scores - scores.max(axis=1, keepdims=True)


class HingeLoss(ClassificationLoss):
    """max(1 − yf, 0)."""

    name = "hinge"


class SquaredErrorClassificationLoss(SquaredErrorLoss, ClassificationLoss):
    """(y − f)²."""

    name = "squared_error"
    estimates_probabilities = True
    compute_link_means = ClassificationLoss.compute_link_means


class LogisticClassificationLoss(ClassificationLoss, SmoothLoss):
    """log(1 + exp(−yf))."""

    name = "logistic"
    link = LogitLink()
    initial_calibration_slope = 1.0

    def minimize_objective(
        self, gram: Gram, objective: Objective, stop: StoppingCriteria, start: Solution | None
    ) -> Solution:
        low, high = objective.costs * objective.dual.low, objective.costs * objective.dual.high
        return solve_logistic(gram, -objective.offsets, low, high, 0.0, UNBOUNDED, stop, start)

    def compute_negative_gradient(self, dual: DualParameters, y: np.ndarray, f: np.ndarray | float) -> np.ndarray:
        return 0.5 * (y - np.tanh(0.5 * f))

    def compute_hessian(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 0.25 * (1 - np.tanh(0.5 * f) ** 2)
