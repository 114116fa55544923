"""Naive float64 kernels, losses and solvers, which share no code with the package."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit, xlogy

KERNELS = ("rbf", "laplacian", "matern12", "matern32", "linear", "poly", "hyperbolic")


def compute_kernel_matrix(name, gamma, A, B, *, smoothing=0.0, coef0=1.0, degree=3):
    A, B = np.asarray(A, np.float64), np.asarray(B, np.float64)
    scaled = gamma * cdist(A, B)
    return {
        "rbf": lambda: np.exp(-gamma * cdist(A, B, "sqeuclidean")),
        "laplacian": lambda: np.exp(-gamma * cdist(A, B, "cityblock")),
        "matern12": lambda: np.exp(-scaled),
        "matern32": lambda: (1 + np.sqrt(3) * scaled) * np.exp(-np.sqrt(3) * scaled),
        "linear": lambda: A @ B.T,
        "poly": lambda: (gamma * A @ B.T + coef0) ** degree,
        "hyperbolic": lambda: np.exp(smoothing - np.hypot(scaled, smoothing)),
    }[name]()


class Loss(NamedTuple):
    """Classes are targets of -1 and +1."""

    name: str
    is_classification: bool = False
    level: float = 0.5
    epsilon: float = 0.0

    def __str__(self):
        return f"{self.name}-{'classes' if self.is_classification else 'values'}"

    def compute_loss(self, y, f):
        r, tau, e = y - f, self.level, self.epsilon
        return {
            "hinge": lambda: np.maximum(0, 1 - y * f),
            "squared_error": lambda: r**2,
            "logistic": lambda: (
                np.logaddexp(0, -y * f) if self.is_classification else 2 * np.logaddexp(r / 2, -r / 2) - np.log(4)
            ),
            "epsilon_insensitive": lambda: np.maximum(0, np.abs(r) - e),
            "pinball": lambda: np.maximum(tau * r, (tau - 1) * r),
            "huber": lambda: np.where(np.abs(r) <= e, r**2 / 2, e * np.abs(r) - e**2 / 2),
            "expectile": lambda: np.where(r >= 0, tau, 1 - tau) * r**2,
        }[self.name]()

    def compute_conjugate(self, y, u):
        """The largest value of -u·f - L(y, f) over f, for u within the range of -∂L/∂f."""
        if self.name == "logistic" and self.is_classification:
            p = np.clip(y * u, 0, 1)
            return xlogy(p, p) + xlogy(1 - p, 1 - p)
        if self.name == "logistic":
            u = np.clip(u, -1, 1)
            return xlogy(1 + u, 1 + u) + xlogy(1 - u, 1 - u) - u * y
        extra = {
            "squared_error": u**2 / 4,
            "epsilon_insensitive": self.epsilon * np.abs(u),
            "huber": u**2 / 2,
            "expectile": u**2 / (4 * np.where(u >= 0, self.level, 1 - self.level)),
        }
        return extra.get(self.name, 0.0) - u * y

    def build_expression(self, y, f):
        r = y - f
        return {
            "hinge": lambda: cp.pos(1 - cp.multiply(y, f)),
            "epsilon_insensitive": lambda: cp.pos(cp.abs(r) - self.epsilon),
            "pinball": lambda: cp.maximum(self.level * r, (self.level - 1) * r),
            "huber": lambda: cp.huber(r, self.epsilon) / 2,
            "expectile": lambda: self.level * cp.square(cp.pos(r)) + (1 - self.level) * cp.square(cp.neg(r)),
        }[self.name]()


LOSSES = (
    Loss("hinge", True),
    Loss("squared_error", True),
    Loss("logistic", True),
    Loss("epsilon_insensitive", epsilon=0.2),
    Loss("pinball", level=0.3),
    Loss("huber", epsilon=0.5),
    Loss("logistic"),
    Loss("squared_error"),
    Loss("expectile", level=0.8),
)


def solve_reference(loss, K, y, cost):
    """Coefficients of the minimiser of ½‖f‖² + Σ costᵢ·L(yᵢ, f(xᵢ)), found in the primal."""
    cost = np.broadcast_to(cost, y.shape)
    if loss.name == "squared_error":
        return np.linalg.solve(K + np.diag(0.5 / cost), y)
    strengths, directions = np.linalg.eigh(K)
    kept = strengths > 1e-12 * strengths.max()
    features = directions[:, kept] * np.sqrt(strengths[kept])
    weights = (_solve_newton if loss.name == "logistic" else _solve_conic)(loss, features, y, cost)
    return directions[:, kept] @ (weights / np.sqrt(strengths[kept]))


def _solve_conic(loss, features, y, cost):
    w, f = cp.Variable(features.shape[1]), cp.Variable(len(y))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + cost @ loss.build_expression(y, f)), [f == features @ w])
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    assert problem.status == cp.OPTIMAL
    return w.value


def _solve_newton(loss, features, y, cost):
    def gradient(w):
        f = features @ w
        return w - features.T @ (cost * (y * expit(-y * f) if loss.is_classification else np.tanh((y - f) / 2)))

    def hessian(w):
        z = features @ w if loss.is_classification else y - features @ w
        return (
            np.eye(len(w))
            + features.T * (cost * expit(z) * expit(-z) * (1 if loss.is_classification else 2)) @ features
        )

    def objective(w):
        return w @ w / 2 + cost @ loss.compute_loss(y, features @ w)

    w = minimize(objective, np.zeros(features.shape[1]), jac=gradient, hess=hessian, method="trust-exact").x
    w -= np.linalg.solve(hessian(w), gradient(w))
    assert np.linalg.norm(gradient(w)) < 1e-5  # which bounds the distance from the minimiser
    return w


def compute_relative_gap(loss, K, y, cost, alpha):
    """(primal − dual) / primal."""
    f = K @ alpha
    primal = alpha @ f / 2 + np.sum(cost * loss.compute_loss(y, f))
    dual = -alpha @ f / 2 - np.sum(cost * loss.compute_conjugate(y, alpha / cost))
    return (primal - dual) / primal


def make_sinusoidal_data(loss, n_rows, seed=0):
    """Points that float32 holds exactly, and noisy targets for this loss."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 3)).astype(np.float32).astype(np.float64)
    y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * X[:, 0] * X[:, 2] + 0.4 * rng.standard_normal(n_rows)
    return X, np.sign(y) if loss.is_classification else y
