"""A ridge-penalised linear model, for weak effects that are spread over many features."""

import numpy as np

from streamsvm._utils.rows import EXTRA_COLUMNS, FOLD, TARGET, WEIGHT, cap_point_weights
from streamsvm.model.base_model import TREE_NODE, BaseModel
from streamsvm.svm.losses import LinkParameters
from streamsvm.svm.task import Task

MAX_LINEAR_FEATURES = 512
_MAX_NEWTON_STEPS = 12
_MAX_HESSIAN_CHANGE = 0.2  # below this relative change, a step reuses the previous matrix
_BLOCK_VALUES = 1 << 17
_STEP_TOLERANCE = 0.02  # relative to the score's standard deviation


def fit_linear_model(rows: np.ndarray, task: Task, parameters: LinkParameters, fold: int) -> BaseModel:
    """Fit one output by damped Newton steps, without the rows of `fold`."""
    rows, loss = rows[rows[:, FOLD] != fold], task.loss
    weights = cap_point_weights(rows[:, WEIGHT], rows[:, :TARGET], rows[:, TARGET] if task.n_classes else None)
    weights = (weights / weights.mean()).astype(np.float32)
    y = loss.encode_link_targets(rows[:, TARGET].copy(), task.n_classes)
    design = rows[:, : 1 - EXTRA_COLUMNS]  # the target's column becomes the intercept's
    centres = design.mean(axis=0, dtype=np.float64).astype(np.float32)
    design -= centres
    design[:, -1] = 1
    penalties = np.append(np.einsum("ij,ij->j", design, design)[:-1] / len(design) + 1e-9, 1e-9)
    solution = np.append(np.zeros(len(penalties) - 1), loss.fit_link_constant(y, weights, parameters))
    scores = np.full((len(y), 1), solution[-1], np.float32)
    matrix_hessian = np.zeros_like(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        parameters = loss.update_link_parameters(parameters, y[::8], scores[::8])
        gradient, hessian = (weights * np.ravel(part) for part in loss.compute_link_derivatives(y, scores, parameters))
        if np.abs(hessian - matrix_hessian).sum() >= _MAX_HESSIAN_CHANGE * matrix_hessian.sum():
            matrix, matrix_hessian = _compute_weighted_products(design, hessian), hessian
        # The prior gives each standardised coefficient a variance of one over the feature count.
        ridge = penalties * len(penalties) * min(float(hessian.mean()), 1.0) + 1e-6 * hessian.sum() * penalties
        step = np.linalg.solve(matrix + np.diag(ridge + 1e-12), gradient @ design - ridge * solution)
        change = design @ step.astype(np.float32)[:, None]
        damping = min(1.0, loss.max_link_step / max(float(np.abs(change).max()), 1e-30))
        solution, scores = solution + damping * step, scores + damping * change
        if np.abs(change).mean() <= _STEP_TOLERANCE * scores.std():
            break
    intercept = np.array([[solution[-1] - solution[:-1] @ centres[:-1]]], np.float32)
    leaf = np.array([(0, np.inf, 0, 0)], TREE_NODE)
    return BaseModel(leaf, np.zeros(1, np.uint32), intercept, solution[:-1, None].astype(np.float32))


def _compute_weighted_products(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `design.T @ diag(weights) @ design`, by blocks of rows that stay in the cache."""
    products, roots = np.zeros((design.shape[1], design.shape[1])), np.sqrt(weights)[:, None]
    for start in range(0, len(design), step := max(_BLOCK_VALUES // design.shape[1], 2048)):
        scaled = design[start : start + step] * roots[start : start + step]
        products += scaled.T @ scaled
    return products
