"""The search, on a problem whose validation loss is a known function of the hyperparameters."""

import numpy as np
import pytest

from streamsvm.config import SearchConfig, SvmConfig
from streamsvm.svm.problem import Hyperparameters
from streamsvm.tuning.search import Candidate, Search
from streamsvm.validation.comparison import is_improvement


def run_search(compute_loss, start_c=16.0, **svm_options):
    """Return the selected hyperparameters, and all that were evaluated."""
    evaluated, svm = [], SvmConfig(**svm_options)

    def evaluate(hyperparameters):
        evaluated.append(hyperparameters)
        return Candidate(hyperparameters, np.full(10, compute_loss(hyperparameters), float), 1.0, 1.0)

    search = Search(evaluate, evaluate(Hyperparameters("matern12", 1.0, start_c)), svm, SearchConfig(c_step=4.0), True)
    search.search_kernels(svm.kernels)
    return search.best.hyperparameters, evaluated


@pytest.mark.parametrize("best_c", [1, 16, 256])
def test_automatic_search_finds_the_minimum_in_few_evaluations(best_c):
    selected, evaluated = run_search(lambda h: 1 + np.log(h.C / best_c) ** 2, gammas=(1.0,))
    assert best_c == selected.C and len(evaluated) <= 5


def test_user_grid_is_searched_past_a_local_minimum():
    losses = {1.0: 1, 2.0: 5, 3.0: 3, 4.0: 4, 5.0: 2}
    selected, evaluated = run_search(lambda h: losses[h.C], 3.0, c_values=tuple(losses), gammas=(1.0,))
    assert selected.C == 1
    assert {h.C for h in evaluated} == set(losses)


def test_alternating_searches_follow_a_dependence_of_gamma_on_c():
    def compute_loss(h):
        return 1 + (np.log2(h.C) - 8) ** 2 + 0.1 * (np.log2(h.gamma) - np.log2(h.C) / 2) ** 2

    selected, _ = run_search(compute_loss, gammas=(1.0, 2.0, 4.0, 8.0, 16.0))
    assert (selected.gamma, selected.C) == (16, 256)


def test_listed_kernels_are_tried_after_one_that_fails():
    losses = {"matern12": 2, "matern32": 3, "rbf": 1}
    assert run_search(lambda h: losses[h.kernel], kernels=tuple(losses))[0].kernel == "rbf"


@pytest.mark.parametrize(
    ("min_score", "work_penalty", "is_accepted"), [(1.9, 0, True), (2.1, 0, False), (0, 0.049, True), (0, 0.051, False)]
)
def test_gain_must_exceed_its_standard_error_and_the_work_penalty(min_score, work_penalty, is_accepted):
    """The gain of 4 is 2 standard errors and 10% of the loss, for two doublings of the work."""
    config = SearchConfig(min_score=min_score, work_penalty=work_penalty)
    assert is_improvement(np.array([8.0, 10, 8, 10]), np.full(4, 10.0), 4.0, config) == is_accepted
