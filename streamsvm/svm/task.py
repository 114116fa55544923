"""The learning problem: a loss, and the outputs that it applies to. Arrays have a row for each output."""

from dataclasses import dataclass

import numpy as np

from streamsvm.model.combination import count_outputs
from streamsvm.model.links import compute_softmax
from streamsvm.svm.link_loss import LOGISTIC, RESIDUAL, SOFTMAX, TWEEDIE, LinkLoss
from streamsvm.svm.losses import Loss

_MIN_RESIDUAL_SCALE = 1e-6  # of an encoded target, whose typical size is 1
_CLASS_PSEUDOCOUNT = 0.1  # in mean weights: it keeps the log odds of an absent class finite


@dataclass(frozen=True, eq=False)
class Task:
    """`y` is a row of class codes, or a row of values for each target."""

    loss: Loss
    class_count: int  # 0 for regression
    levels: tuple[float, ...]  # a multi-output task has 0.5 for each target
    target_count: int = 1
    epsilon: float | None = None  # in encoded target units; None is automatic
    floors: tuple[float, ...] = (-np.inf,)  # of each target: no prediction is lower

    @property
    def output_count(self) -> int:
        return count_outputs(self.class_count, self.levels)

    @property
    def has_residuals(self) -> bool:
        """Whether the loss depends on the target only through its difference from the score."""
        return not self.class_count and not self.loss.link.is_multiplicative

    def compute_predictions(self, scores: np.ndarray) -> np.ndarray:
        """Return the expected targets, raised to their floors."""
        expected = self.compute_expected_targets(scores)
        return np.maximum(expected, np.array(self.floors)[:, None]) if self.has_residuals else expected

    def make_link_loss(self, residuals: np.ndarray | None = None) -> LinkLoss:
        """A robust loss follows the size of `residuals`, or else that of the target."""
        levels = np.full(self.output_count, self.levels if self.loss.has_level else 0.5, np.float32)
        if self.class_count:
            return LinkLoss(LOGISTIC if self.class_count == 2 else SOFTMAX, levels)
        if self.loss.link.is_multiplicative:
            return LinkLoss(TWEEDIE, levels, power=2.0 - self.loss.error_degree)
        if not self.loss.is_robust:
            return LinkLoss(RESIDUAL, levels)
        scale = 1.0 if residuals is None else estimate_residual_scale(residuals)
        width = self.epsilon if self.loss.epsilon_fraction and self.epsilon else self.loss.link_smoothing * scale
        return LinkLoss(RESIDUAL, levels, width, scale)

    def fit_link_constant(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if not self.class_count:
            targets = np.broadcast_to(y.astype(np.float64), (self.output_count, len(weights)))
            return self.loss.estimate_intercepts_and_spread(targets, weights, np.array(self.levels))[0]
        totals = np.bincount(y[0].astype(np.intp), weights, self.class_count).clip(min=0)
        logs = np.log(totals + _CLASS_PSEUDOCOUNT * np.abs(weights).mean())
        return logs[1:] - logs[:1] if self.class_count == 2 else logs - logs.max()

    def expand_targets(self, y: np.ndarray) -> np.ndarray:
        """Return the targets of the regions' outputs. Classes are -1 and +1."""
        if self.class_count:
            return np.where(y == np.arange(self.class_count == 2, self.class_count)[:, None], 1.0, -1.0)
        return np.broadcast_to(y, (self.output_count, y.shape[1]))

    def make_directions(self, max_count: int) -> np.ndarray:
        """Return a map from the outputs to a few responses: random for many outputs, and the mean for quantiles."""
        if self.target_count == 1 and not self.class_count:
            return np.full((self.output_count, 1), 1 / self.output_count)
        if self.output_count <= max_count:
            return np.eye(self.output_count)
        return np.random.default_rng(0).standard_normal((self.output_count, max_count))

    def project_targets(self, targets: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return `expand_targets(targets.T).T @ directions` in float32, without an array of all classes."""
        if self.class_count > 2:
            return (2 * directions - directions.sum(axis=0)).astype(np.float32)[targets[:, 0].astype(np.intp)]
        return (self.expand_targets(targets.T).T @ directions).astype(np.float32)

    def compute_expected_targets(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores on the link scale to the units of `expand_targets`."""
        if self.class_count:
            return np.tanh(0.5 * scores) if self.class_count == 2 else 2 * compute_softmax(scores) - 1
        return self.loss.link.compute_means(scores)


def estimate_residual_scale(residuals: np.ndarray) -> float:
    """Return the median size of the residuals that are not 0."""
    sizes = np.abs(residuals).ravel()
    sizes = sizes[sizes > _MIN_RESIDUAL_SCALE]
    return float(np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]) if len(sizes) else _MIN_RESIDUAL_SCALE
