"""Refining linear models that were fitted on a sample, by Newton steps over all rows of a sparse source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.progress import create_progress_bar
from streamsvm.preprocessing.sampling import Sample
from streamsvm.validation.scheme import FOLD_COUNT

_MAX_NEWTON_STEPS = 5
_MAX_GRADIENT_STEPS = 5  # of the conjugate gradient method, each a pass over the source
_SMALL_GAIN = 0.03
_PENALTY_FACTOR = 0.25
_MAX_GROUP_WEIGHTS = 1 << 21  # the solver holds about ten copies


@dataclass(frozen=True)
class LinearProblem:
    """For each fold and score, minimise `penalty·‖w‖² + Σ weight·error²` over the rows of the other folds.

    Weights have the shape (columns + 1, folds, scores), with the intercept last. For classes the error is the hinge.
    """

    iter_samples: Callable[[], Iterator[Sample]]  # all rows
    row_count: int
    input_count: int
    columns: np.ndarray
    column_factors: np.ndarray
    mean_squares: np.ndarray  # of the scaled columns
    weight_unit: float
    encode_targets: Callable[[np.ndarray], np.ndarray]
    penalty: float
    is_classification: bool

    def refine_weights(self, weights: np.ndarray, verbose: Any) -> None:
        """Update `weights` in place."""
        group_size = max(1, _MAX_GROUP_WEIGHTS // weights[:, :, 0].size)
        starts = range(0, weights.shape[2], group_size)
        with create_progress_bar("Fitting linear scores", len(starts) * self.row_count, verbose) as bar:
            for start in starts:
                scores = slice(start, start + group_size)
                update_progress = partial(bar.update, self.row_count // _MAX_NEWTON_STEPS)
                weights[:, :, scores] = self._run_newton_steps(weights[:, :, scores].copy(), scores, update_progress)

    def _run_newton_steps(self, weights: np.ndarray, scores: slice, update_progress: Callable) -> np.ndarray:
        """Return the iterate with the lowest held-out loss, so that no step needs a line search.

        More rows often favour a weaker penalty than the sample did, so a small gain lowers it.
        """
        problem, is_penalty_lowered = self, False
        gradient, loss = self._run_pass(weights, scores, None)
        for _ in range(_MAX_NEWTON_STEPS):
            candidate = weights - problem._solve_newton_step(weights, scores, gradient)
            gradient, candidate_loss = problem._run_pass(candidate, scores, None)
            update_progress()
            if not candidate_loss < loss:
                break
            weights, loss, has_small_gain = candidate, candidate_loss, candidate_loss > loss * (1 - _SMALL_GAIN)
            if has_small_gain and is_penalty_lowered:
                break
            if is_penalty_lowered := has_small_gain:
                gradient -= (1 - _PENALTY_FACTOR) * problem.penalty * weights.ravel()
                problem = replace(problem, penalty=problem.penalty * _PENALTY_FACTOR)
        return weights

    def _solve_newton_step(self, weights: np.ndarray, scores: slice, gradient: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg  # deferred: a fit on dense rows has no use for it

        diagonal = (self.penalty + self.row_count * np.append(self.mean_squares, 1)).astype(np.float32)[:, None]
        shape = weights.size, weights.size
        hessian = LinearOperator(shape, partial(self._multiply_hessian, weights, scores), dtype="f4")
        preconditioner = LinearOperator(shape, lambda v: (v.reshape(len(diagonal), -1) / diagonal).ravel(), dtype="f4")
        return cg(hessian, gradient, rtol=1e-3, maxiter=_MAX_GRADIENT_STEPS, M=preconditioner)[0].reshape(weights.shape)

    def _multiply_hessian(self, weights: np.ndarray, scores: slice, direction: np.ndarray) -> np.ndarray:
        return self._run_pass(weights, scores, direction)[0]

    def _run_pass(self, weights: np.ndarray, scores: slice, direction: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Return half the gradient, or half the Hessian's product with `direction`, and the held-out loss."""
        weights = weights.reshape(len(weights), -1)
        vector = weights if direction is None else direction.reshape(weights.shape)
        out, loss = np.multiply(vector, self.penalty, dtype=np.float64), np.zeros(1)
        index_by_column = np.full(self.input_count, -1, np.int32)
        index_by_column[self.columns] = np.arange(len(self.columns))
        for sample in self.iter_samples():
            X: Any = sample.features
            indices = index_by_column[X.indices]
            _accumulate_rows(
                (X.indptr, indices, np.clip(X.data * self.column_factors[indices], -1e6, 1e6)),
                np.ascontiguousarray(self.encode_targets(sample.targets)[:, scores]),
                sample.weights.clip(min=0).astype(np.float64) / self.weight_unit,
                sample.folds,
                self.is_classification,
                direction is None,
                weights,
                vector,
                np.empty((2, weights.shape[1])),
                out,
                loss,
            )
        return out.astype(np.float32).ravel(), float(loss[0])


@compile_strict
def _accumulate_rows(
    matrix: tuple,
    targets: np.ndarray,
    row_weights: np.ndarray,
    folds: np.ndarray,
    is_classification: bool,
    is_gradient: bool,
    weights: np.ndarray,
    direction: np.ndarray,
    buffer: np.ndarray,
    out: np.ndarray,
    loss: np.ndarray,
) -> None:
    """Sum row by row, so that the chunking changes no result. An index of -1 marks an unused column."""
    row_offsets, indices, values = matrix
    scores, terms, score_count, last = buffer[0], buffer[1], targets.shape[1], len(weights) - 1
    for row in range(len(folds)):
        if not row_weights[row]:
            continue
        for k in range(len(scores)):
            scores[k], terms[k] = weights[last, k], direction[last, k]
        for cell in range(row_offsets[row], row_offsets[row + 1]):
            index, value = u64(indices[cell]), values[cell]
            if indices[cell] >= 0:
                for k in range(u64(len(scores))):
                    scores[k] += value * weights[index, k]
                    terms[k] += value * direction[index, k]
        for fold in range(FOLD_COUNT):
            for score in range(score_count):
                k, target = fold * score_count + score, targets[row, score]
                weight = 0.0 if is_classification and target * scores[k] >= 1 else row_weights[row]
                if fold == folds[row]:
                    loss[0] += weight * (scores[k] - target) ** 2
                    weight = 0.0
                terms[k] = weight * (scores[k] - target if is_gradient else terms[k])
                out[last, k] += terms[k]
        for cell in range(row_offsets[row], row_offsets[row + 1]):
            index, value = u64(indices[cell]), values[cell]
            if indices[cell] >= 0:
                for k in range(u64(len(scores))):
                    out[index, k] += value * terms[k]
