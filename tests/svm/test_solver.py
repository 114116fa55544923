import numpy as np
import pytest
import reference
from reference import LOSSES, compute_kernel_matrix, compute_relative_gap, make_sinusoidal_data

from streamsvm.model.kernels import RBF, Kernel
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.losses import find_loss
from streamsvm.svm.losses.base import Objective
from streamsvm.svm.solver import UNBOUNDED, StoppingCriteria

N_ROWS = 192
EXACT = StoppingCriteria(1e-4, 1e-3, 10**6, True)
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=str)


def solve_problem(loss, X, y, cost, stop, cache_bytes=1 << 20):
    library_loss = find_loss(loss.name, loss.is_classification)
    dual, cost = library_loss.build_dual_parameters(y, loss.level, loss.epsilon), np.full(len(y), cost)
    gram = KernelCache(cache_bytes).create_gram(Kernel(RBF), X.astype(np.float32))
    return library_loss.minimize_objective(gram, Objective(dual, y, 0 * y, cost, 10.0), stop)


@every_loss
@pytest.mark.parametrize("tol", [1e-1, 1e-2, 1e-3])
def test_reported_gap_is_the_true_one(loss, tol):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    solution = solve_problem(loss, X, y, 5.0, StoppingCriteria(tol, UNBOUNDED, 10**6, True))
    true_gap = compute_relative_gap(loss, compute_kernel_matrix("rbf", 1, X, X), y, 5.0, solution.alpha)
    assert 0 < solution.gap <= tol
    assert solution.gap == pytest.approx(true_gap, rel=0.01, abs=5e-6)


@every_loss
def test_cache_size_does_not_change_the_result(loss):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    whole, *others = (solve_problem(loss, X, y, 5.0, EXACT, 4 * N_ROWS * rows) for rows in (N_ROWS, 50, 0))
    for other in others:
        np.testing.assert_array_equal(other.alpha, whole.alpha)
        np.testing.assert_array_equal(other.fitted, whole.fitted)


@every_loss
def test_rows_of_no_cost_are_predicted_and_not_fitted(loss):
    X, y = make_sinusoidal_data(loss, 128)
    K, used = compute_kernel_matrix("rbf", 1, X, X), np.arange(128) % 3 > 0
    solution = solve_problem(loss, X, y, 2.0 * used, EXACT)
    assert not solution.alpha[~used].any()
    expected = K[:, used] @ reference.solve_reference(loss, K[used][:, used], y[used], 2.0)
    np.testing.assert_allclose(solution.fitted, expected, atol=0.01)


@every_loss
def test_solve_at_its_round_limit_reports_its_true_gap(loss):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    solution = solve_problem(loss, X, y, 5.0, EXACT._replace(rounds=40))
    assert solution.rounds == 40
    true_gap = compute_relative_gap(loss, compute_kernel_matrix("rbf", 1, X, X), y, 5.0, solution.alpha)
    assert solution.gap == pytest.approx(true_gap, rel=0.01)


@pytest.mark.parametrize("loss", LOSSES[3:], ids=str)
def test_best_constant_minimises_the_loss(loss):
    rng = np.random.default_rng(0)
    y, weights, library_loss = rng.exponential(2, 51), rng.random(51), find_loss(loss.name, False)
    best = library_loss.fit_best_constant(y, weights, loss.level, loss.epsilon)
    assert (
        weights @ loss.compute_loss(y, best)
        <= (loss.compute_loss(y, np.linspace(0, 8, 4001)[:, None]) @ weights).min() + 1e-9
    )


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss.name in ("pinball", "huber")], ids=str)
def test_small_cost_takes_fewer_rounds_than_coordinate_descent_from_zero_and_reports_its_true_gap(loss, monkeypatch):
    X, y = make_sinusoidal_data(loss, N_ROWS)
    stop = StoppingCriteria(1e-4, UNBOUNDED, 10**6, True)
    default = solve_problem(loss, X, y, 0.02, stop)
    monkeypatch.setattr("streamsvm.svm.solver._choose_start", lambda *_: np.zeros((2, N_ROWS)))
    assert default.rounds < solve_problem(loss, X, y, 0.02, stop).rounds
    assert compute_relative_gap(loss, compute_kernel_matrix("rbf", 1, X, X), y, 0.02, default.alpha) <= 1e-4
