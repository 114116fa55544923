"""The search, on a problem whose validation loss is a known function of the hyperparameters."""

from types import SimpleNamespace

import numpy as np
import pytest

from streamsvm.svm.losses import find_loss
from streamsvm.svm.task import Task
from streamsvm.tuning.search import AcceptanceRule, Candidate, Search, ValidationSplit, make_initial_hyperparameters


def make_search(compute_loss, kernels=(), costs=(), gammas=()):
    """Return the search, its first candidate and the list of evaluated hyperparameters."""
    task = Task(find_loss("pinball", False), 0, (0.5,), None, kernels, costs, gammas, False, "validation", 1e-3, 1.0)
    evaluated = []

    def fit_problem(hyperparameters, kernel_cache, **options):
        evaluated.append(hyperparameters)
        return SimpleNamespace(hyperparameters=hyperparameters, work=1.0)

    problem = SimpleNamespace(task=task, scale=1.0, spread=1.0, weight_mean=1.0, fit=fit_problem)
    problem.compute_validation_losses = lambda fit, rows: np.full(len(rows), compute_loss(fit.hyperparameters))
    splits = [ValidationSplit(problem, 0, np.arange(10))]
    search = Search(splits, lambda function, items: [function(item, None) for item in items], AcceptanceRule(0, 0))
    return search, search.evaluate_candidate(make_initial_hyperparameters(task)), evaluated


@pytest.mark.parametrize(("best_cost", "expected"), [(256, [16, 64, 256, 1024]), (1, [16, 64, 4, 1, 0.25])])
def test_automatic_search_stops_one_step_past_the_minimum(best_cost, expected):
    search, start, evaluated = make_search(lambda h: 1 + np.log(h.C / best_cost) ** 2)
    assert best_cost == search.search_regularization(start).hyperparameters.C
    assert [h.C for h in evaluated] == expected


def test_user_grid_is_searched_past_a_local_minimum():
    losses = {1.0: 1, 2.0: 5, 3.0: 3, 4.0: 4, 5.0: 2}
    search, start, evaluated = make_search(lambda h: losses[h.C], costs=tuple(losses))
    assert search.search_regularization(start).hyperparameters.C == 1
    assert sorted(h.C for h in evaluated) == list(losses)


def test_alternating_searches_follow_a_dependence_of_gamma_on_c():
    def compute_loss(h):
        return 1 + (np.log2(h.C) - 8) ** 2 + 0.1 * (np.log2(h.gamma) - np.log2(h.C) / 2) ** 2

    search, start, _ = make_search(compute_loss, gammas=(1.0, 2.0, 4.0, 8.0, 16.0))
    assert search.alternate_searches(start).hyperparameters[1:3] == (16, 256)


@pytest.mark.parametrize(("kernels", "expected"), [((), "matern12"), (("matern12", "matern32", "rbf"), "rbf")])
def test_only_listed_kernels_are_tried_after_one_that_fails(kernels, expected):
    search, start, _ = make_search(lambda h: {"matern12": 2, "matern32": 3, "rbf": 1}[h.kernel], kernels)
    assert search.search_kernel(start).hyperparameters.kernel == expected


@pytest.mark.parametrize(
    ("rule", "is_accepted"), [((1.9, 0), True), ((2.1, 0), False), ((0, 0.049), True), ((0, 0.051), False)]
)
def test_gain_must_exceed_its_standard_error_and_the_cost_of_its_work(rule, is_accepted):
    """The gain of 4 is 2 standard errors and 10% of the loss, for two doublings of the work."""
    old, new = Candidate([], np.full(4, 10.0), 1.0), Candidate([], np.array([8.0, 10, 8, 10]), 4.0)
    assert AcceptanceRule(*rule).accepts_candidate(new, old) == is_accepted


def test_lower_costs_of_several_regions_are_fitted_together_and_the_first_minimum_wins():
    losses = {64: 5, 16: 4, 4: 3, 1: 3.5, 0.25: 1}
    (first, _, evaluated), (second, _, _) = (make_search(lambda h: losses[h.C]) for _ in range(2))
    search = Search([*first.splits, *second.splits], first._map_regions, AcceptanceRule(0, 0))
    assert search.search_regularization(search.evaluate_candidate(evaluated.pop())).hyperparameters.C == 4
    assert [h.C for h in evaluated] == [16, 64, 4, 1, 0.25]
