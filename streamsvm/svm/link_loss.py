"""Losses on the link scale, which the base model and the combination minimise.

Classes have the log loss. Values have the user's loss with its kink rounded. Arrays have a row for each output.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_inlined, compile_strict, pad_length
from streamsvm._utils.exponential import MAX_EXPONENT, compute_exp_negative
from streamsvm._utils.simd import VECTOR_LANES, Vector, load_vector, store_vector
from streamsvm.svm.tweedie import compute_half_deviances

RESIDUAL, LOGISTIC, SOFTMAX, TWEEDIE = range(4)
UNBOUNDED_WIDTH = 1e30


class LinkLoss(NamedTuple):
    family: int
    levels: np.ndarray  # of each output: the weight of a positive residual, and 1 minus that of a negative one
    width: float = UNBOUNDED_WIDTH  # a residual loss is quadratic up to this size, and linear beyond it
    scale: float = 0.0  # the typical size of a residual
    power: float = 1.0  # of a Tweedie deviance

    def compute_losses(self, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return each row's loss, summed over the outputs."""
        if self.family == TWEEDIE:
            return compute_half_deviances(self.power, y, scores).sum(axis=0)
        if self.family == LOGISTIC:
            return np.logaddexp(0, scores[0] * (1 - 2 * y[0]))
        if self.family == SOFTMAX:
            shifted = scores - scores.max(axis=0)
            return np.log(np.exp(shifted).sum(axis=0)) - shifted[y[0].astype(np.intp), np.arange(y.shape[1])]
        clipped = (residuals := y - scores).clip(-self.width, self.width)
        return (np.abs(self.levels[:, None] - (residuals < 0)) * clipped * (residuals - 0.5 * clipped)).sum(axis=0)

    def compute_derivatives(self, y: np.ndarray, weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the two results of `fill_derivatives` in float64, for any number of rows."""
        inputs = np.zeros((1 + len(y) + len(scores), pad_length(len(weights))))
        for rows, values in zip(np.vsplit(inputs, [1, 1 + len(y)]), (weights, y, scores), strict=True):
            rows[:, : len(weights)] = values
        out = np.empty((2, len(scores), inputs.shape[1]))
        fill_derivatives(self, inputs[1 : 1 + len(y)], inputs[0], inputs[1 + len(y) :], out[0], out[1])
        return out[:, :, : len(weights)]


@compile_inlined
def _clip_values(values: Vector, low: float, high: float) -> Vector:
    return min(max(values, low), high)


@compile_strict
def fill_derivatives(
    loss: LinkLoss, y: np.ndarray, weights: np.ndarray, scores: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
) -> None:
    """Fill the weighted negative gradients, and curvatures with which a Newton step does not overshoot.

    The rows are padded to whole vectors. `y` has class codes, or one row of values, or a row for each output.
    """
    for start in range(0, len(weights), VECTOR_LANES):
        weight = maximum = total = load_vector(weights, start)
        if loss.family == SOFTMAX:
            maximum, total = load_vector(scores[0], start), weight * 0.0
            for output in range(1, len(scores)):
                maximum = max(maximum, load_vector(scores[output], start))
            for output in range(len(scores)):
                exponential = compute_exp_negative(maximum - load_vector(scores[output], start))
                store_vector(gradients[output], start, exponential)
                total = total + exponential
        for output in range(len(scores)):
            target, score = load_vector(y[min(output, len(y) - 1)], start), load_vector(scores[output], start)
            if loss.family == RESIDUAL:
                residual, level = target - score, loss.levels[output]
                asymmetry = _clip_values(residual * UNBOUNDED_WIDTH, 0.0, 1.0) * (2 * level - 1) + (1 - level)
                gradient = asymmetry * _clip_values(residual, -loss.width, loss.width)
                hessian = asymmetry * loss.width / max(abs(residual), max(loss.width, loss.scale))
            elif loss.family == TWEEDIE:
                score = _clip_values(score, -MAX_EXPONENT, MAX_EXPONENT)
                observed = target * compute_exp_negative(score * (loss.power - 1))
                expected = compute_exp_negative(score * (loss.power - 2))
                gradient, hessian = observed - expected, observed * (loss.power - 1) + expected * (2 - loss.power)
            else:
                if loss.family == SOFTMAX:
                    probability = load_vector(gradients[output], start) / total
                    target = max(1.0 - abs(target - output), 0.0)
                else:
                    probability = 1.0 / (compute_exp_negative(max(score, -MAX_EXPONENT)) + 1.0)
                gradient, hessian = target - probability, probability * (1.0 - probability)
            store_vector(gradients[output], start, gradient * weight)
            store_vector(hessians[output], start, hessian * abs(weight))
