"""Fitting the weights and intercepts of several predictors to held-out rows, by the loss on the link scale."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from streamsvm.config import CombinationConfig
from streamsvm.svm.link_loss import SOFTMAX, LinkLoss
from streamsvm.svm.task import Task

_MAX_STEPS = 20
_MAX_HALVINGS = 8
_MAX_FLOOR_STEPS = 6
_MIN_STEP_GAIN = 0.02  # in units of one row's loss
_OUTLIER_SCALES = 1e3  # targets beyond this many scales are moved closer, which changes a robust loss by a constant


class Stack(NamedTuple):
    weights: np.ndarray  # of each predictor; none is negative
    intercepts: np.ndarray  # of each output


@dataclass
class Stacker:
    """The scores are `offsets` plus a stack of `inputs`, which has the shape (predictors, outputs, rows)."""

    task: Task
    config: CombinationConfig
    inputs: np.ndarray
    y: np.ndarray
    row_weights: np.ndarray
    offsets: np.ndarray | float = 0.0
    fits_intercepts: bool = True

    def compute_scores(self, stack: Stack) -> np.ndarray:
        return np.tensordot(stack.weights, self.inputs, 1) + stack.intercepts[:, None] + self.offsets

    def fit_stack(self, starts: list[Stack]) -> Stack:
        """Move from the best start towards the optimum, as far as the gain exceeds what chance would give."""
        weights = self.row_weights / np.abs(self.row_weights).mean()
        link_loss = self.task.make_link_loss(self.y - self.compute_scores(starts[0]))
        start = min(starts, key=lambda stack: link_loss.compute_losses(self.y, self.compute_scores(stack)) @ weights)
        y, link_loss = self.y, self.task.make_link_loss(self.y - (scores := self.compute_scores(start)))
        if self.task.loss.is_robust:
            limit = _OUTLIER_SCALES * max(link_loss.scale, link_loss.width)
            y = y.clip(scores.min() - limit, scores.max() + limit)
        start_losses = weights * link_loss.compute_losses(y, scores)
        optimum = self._minimize_loss(start, link_loss, y, weights, abs(start_losses.mean()) + 1e-300)
        gains = start_losses - weights * link_loss.compute_losses(y, self.compute_scores(optimum))
        # At an optimum the gain is half its first-order term, whose variance that of the rows' gains estimates.
        chi_squared = 4 * max(gains.sum(), 0) ** 2 / max(len(gains) * gains.var(), 1e-300)
        fraction = max(0.0, 1 - len(start.weights) / max(chi_squared, 1e-300))  # James and Stein's estimator
        return Stack(*(old + fraction * (new - old) for old, new in zip(start, optimum, strict=True)))

    def _minimize_loss(
        self, start: Stack, link_loss: LinkLoss, y: np.ndarray, weights: np.ndarray, row_loss: float
    ) -> Stack:
        """Take damped Newton steps under a normal prior around `start`."""
        unit = 1.0 if self.task.class_count else 0.2 * row_loss  # a log loss needs no estimate of the noise
        weight_precision = unit * self.config.weight_precision
        intercept_precision = self.config.intercept_precision * bool(self.task.class_count) + 1e-300

        def compute_objective(stack: Stack) -> float:
            weight_change, intercept_change = (
                np.square(new - old).sum() for new, old in zip(stack, start, strict=True)
            )
            loss = link_loss.compute_losses(y, self.compute_scores(stack)) @ weights
            return loss + 0.5 * (weight_precision * weight_change + intercept_precision * intercept_change)

        stack, objective = start, compute_objective(start)
        for _ in range(_MAX_STEPS):
            gradients, hessians = link_loss.compute_derivatives(y, weights, self.compute_scores(stack))
            inputs = self.inputs
            if link_loss.family == SOFTMAX:  # a row's scores may shift together, and this shift decouples the outputs
                inputs = inputs - (inputs * hessians).sum(axis=1, keepdims=True) / (hessians.sum(axis=0) + 1e-300)
            # The intercepts are eliminated by centring the inputs.
            curvatures = hessians.sum(axis=1) + intercept_precision if self.fits_intercepts else np.inf
            slopes = gradients.sum(axis=1) - intercept_precision * (stack.intercepts - start.intercepts)
            weighted = inputs * hessians
            means = (totals := weighted.sum(axis=2)) / curvatures
            flat = inputs.reshape(len(inputs), -1)
            matrix = weighted.reshape(flat.shape) @ flat.T - means @ totals.T
            matrix += np.diag(weight_precision + 1e-13 * np.abs(matrix.diagonal()) + 1e-300 * np.ones(len(matrix)))
            descent = flat @ gradients.ravel() - means @ slopes - weight_precision * (stack.weights - start.weights)
            new_weights = _solve_non_negative(matrix, descent + matrix @ stack.weights, stack.weights)
            step = Stack(new_weights - stack.weights, slopes / curvatures - (new_weights - stack.weights) @ means)
            for fraction in 0.5 ** np.arange(_MAX_HALVINGS):
                candidate = Stack(*(old + fraction * change for old, change in zip(stack, step, strict=True)))
                if (gain := objective - compute_objective(candidate)) > 0:
                    stack, objective = candidate, objective - gain
                    break
            if not gain > _MIN_STEP_GAIN * row_loss:
                break
        return stack


def _solve_non_negative(matrix: np.ndarray, right_side: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Minimise ½ xᵀ·matrix·x − xᵀ·right_side over x >= 0."""
    try:
        lower = np.linalg.cholesky(matrix)
        return nnls(lower.T, np.linalg.solve(lower, right_side))[0]
    except np.linalg.LinAlgError, ValueError:  # the inputs are constant or not finite
        return fallback


def match_totals(
    task: Task, scores: np.ndarray, weights: np.ndarray, totals: np.ndarray, config: CombinationConfig
) -> np.ndarray:
    """Return the intercepts with which the weighted sums of the expected targets are `totals`."""
    intercepts, unit = np.zeros(len(scores)), np.abs(weights).mean()
    if task.has_residuals:
        for _ in range(_MAX_FLOOR_STEPS):
            intercepts += (totals - task.compute_predictions(scores + intercepts[:, None]) @ weights) / weights.sum()
        return intercepts
    if not task.class_count:
        return np.log(np.where(totals > 0, totals / (task.compute_expected_targets(scores) @ weights), 1))
    for _ in range(_MAX_STEPS):
        margins = task.compute_expected_targets(scores + intercepts[:, None])
        slopes = 0.5 * (totals - margins @ weights) / unit - config.intercept_precision * intercepts
        curvatures = 0.25 * (1 - np.square(margins)) @ np.abs(weights) / unit + config.intercept_precision
        intercepts += (steps := (slopes / curvatures).clip(-1, 1))
        if np.abs(steps).max() < 1e-3:
            break
    return intercepts
