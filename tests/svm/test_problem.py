import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamsvm.svm import problem as problem_module
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.losses import find_loss
from streamsvm.svm.problem import Hyperparameters, Problem
from streamsvm.svm.task import RowBatch, Task


def test_threads_that_project_at_once_keep_their_warm_starts(monkeypatch):
    X = np.random.default_rng(0).random((300, 3), np.float32)
    sample = RowBatch(X, np.sin(6 * X[:, 0]) + X[:, 1], np.ones(300), np.arange(300) % 5, 300)
    task = Task(find_loss("pinball", False), 0, (0.5,), None, (), (), (), False, "validation", 1e-3, 1.0, np.ones(3))

    def fit_folds(problem, cost, starts, map_function):
        def fit_fold(fold, start):
            return problem.fit(Hyperparameters("matern12", 0.25, cost), KernelCache(1 << 20), fold=fold, start=start)

        return list(map_function(fit_fold, range(2), starts))

    def search_costs(map_function):
        problem = Problem(sample, task)
        return [fit.alpha for fit in fit_folds(problem, 16, fit_folds(problem, 4, [None] * 2, map_function), map)]

    expected, project_region = search_costs(map), problem_module.project_region
    barrier, first_fit_done, arrivals = threading.Barrier(2, timeout=60), threading.Event(), itertools.count()

    def project_in_both_threads(*arguments):
        barrier.wait()
        if next(arrivals):
            assert first_fit_done.wait(60)
        return project_region(*arguments)

    def map_in_threads(function, *iterables):
        futures = [executor.submit(function, *arguments) for arguments in zip(*iterables, strict=True)]
        for future in futures:
            future.add_done_callback(lambda _: first_fit_done.set())
        return [future.result() for future in futures]

    monkeypatch.setattr(problem_module, "project_region", project_in_both_threads)
    with ThreadPoolExecutor(2) as executor:
        assert np.array_equal(search_costs(map_in_threads), expected)


def test_heavy_rows_that_nearly_coincide_do_not_make_the_solver_diverge():
    """Their ridges are below the rounding error of the Gram matrix. The exact fit interpolates them."""
    rng = np.random.default_rng(0)
    X, weights = rng.random((200, 2), np.float32), np.ones(200)
    X[:6], weights[:6] = 0.5 + 1e-3 * X[:6], 1e7
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.05 * rng.normal(size=200) * (weights == 1)
    task = Task(find_loss("squared_error", False), 0, (0.5,), None, (), (), (), False, "validation", 1e-3, 1.0)
    problem = Problem(RowBatch(X, y, weights, np.arange(200) % 5, 200), task)
    fit = problem.fit(Hyperparameters("rbf", 0.5, 256.0), KernelCache(1 << 20), fold=None)
    assert fit.gap <= 1e-3
    np.testing.assert_allclose(fit.scores[0, :6] * problem.scale, y[:6], atol=1e-3)
