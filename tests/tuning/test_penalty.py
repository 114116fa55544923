import numpy as np
import pytest
from reference import Loss, compute_kernel_matrix, make_sinusoidal_data, solve_reference

from streamsvm import StreamSVC, StreamSVR

C_VALUES = [0.01, 3.0, 10_000.0]


def test_the_penalty_picks_the_cost_that_predicts_best():
    loss = Loss("pinball")
    (X, y), (X_new, y_new) = make_sinusoidal_data(loss, 200), make_sinusoidal_data(loss, 2000, seed=1)
    K, K_new = compute_kernel_matrix("rbf", 0.5, X, X), compute_kernel_matrix("rbf", 0.5, X_new, X)
    errors = [np.abs(K_new @ solve_reference(loss, K, y, C) - y_new).mean() for C in C_VALUES]
    model = StreamSVR("pinball", kernel="rbf", gamma=0.5, C=C_VALUES, scaling=None, selection="penalty").fit(X, y)
    assert model.regions_["C"][0] == pytest.approx(C_VALUES[np.argmin(errors)]) == 3


def test_probabilities_are_not_fitted_to_the_training_rows():
    loss = Loss("hinge", True)
    (X, y), (X_new, y_new) = make_sinusoidal_data(loss, 600), make_sinusoidal_data(loss, 2000, seed=1)
    probabilities = StreamSVC("hinge", selection="penalty", C=1000).fit(X, y).predict_proba(X_new)
    assert -np.log(probabilities[np.arange(len(y_new)), (y_new > 0) * 1]).mean() < 0.4
