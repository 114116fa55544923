import numpy as np
import pytest
from reference import KERNELS as KERNEL_NAMES
from reference import compute_kernel_matrix

from streamsvm.model.kernels import KERNELS
from streamsvm.model.packing import (
    Expansion,
    evaluate_expansion,
    make_constant_expansion,
    pack_expansion,
    unpack_expansion,
)

N_FEATURES, N_OUTPUTS = 6, 4


def make_random_expansion(kernel="rbf", rotated=False, n_support=70):
    rng, n_dims = np.random.default_rng(0), 2 if rotated else 3
    shapes = [3, (n_dims, 3) if rotated else 3, (n_dims, n_support), (2, n_support), 2]
    centre, scales, points, coefficients, intercepts = (rng.normal(0, 0.6, s).astype(np.float32) for s in shapes)
    columns, outputs = np.array([0, 2, 5]), np.array([1, 3])
    return Expansion(
        KERNELS[kernel].code, columns, centre, scales, points, outputs, coefficients, intercepts, -7.0, 0.5
    )


def evaluate_packed(model, x, trend):
    out = np.empty(N_OUTPUTS)
    evaluate_expansion(pack_expansion(model), x, trend, np.empty(256, np.float32), out)
    return out


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("n_support", [0, 1, 64, 70])
def test_unpacking_returns_what_was_packed(rotated, n_support):
    model = make_random_expansion("matern32", rotated, n_support)
    for actual, given in zip(unpack_expansion(pack_expansion(model), N_FEATURES, N_OUTPUTS), model, strict=True):
        np.testing.assert_array_equal(actual, given)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_evaluation_is_the_kernel_sum(kernel, rotated):
    model = make_random_expansion(kernel, rotated)
    for x in np.random.default_rng(1).normal(size=(10, N_FEATURES)).astype(np.float32):
        z = (model.scales if rotated else np.diag(model.scales)) @ (x[model.columns] - model.centre)
        truth = np.full(N_OUTPUTS, -7.0)
        truth[[1, 3]] = (
            model.coefficients @ compute_kernel_matrix(kernel, 1, z[None], model.points.T)[0] + model.intercepts + 1.5
        )
        np.testing.assert_allclose(evaluate_packed(model, x, 3.0), truth, rtol=1e-5, atol=1e-4)


def test_bend_adds_the_cube_of_each_score():
    model, x = make_random_expansion(), np.ones(N_FEATURES, np.float32)
    straight, bent = (evaluate_packed(model._replace(bend=bend), x, 1.0)[model.outputs] for bend in (0.0, 0.25))
    np.testing.assert_allclose(bent, straight + 0.25 * straight**3)


def test_constant_expansion():
    model = make_constant_expansion(np.array([2]), np.array([1.5]), -3.0)
    assert evaluate_packed(model, np.zeros(N_FEATURES, np.float32), 9.0).tolist() == [-3, -3, 1.5, -3]


@pytest.mark.parametrize(
    "damage",
    [
        {"columns": np.array([0, 2, 6])},
        {"columns": np.array([-1, 2, 5])},
        {"outputs": np.array([1, 4])},
        {"kernel": 99},
    ],
)
def test_indices_out_of_range_are_rejected(damage):
    with pytest.raises(ValueError, match="out of range"):
        unpack_expansion(pack_expansion(make_random_expansion()._replace(**damage)), N_FEATURES, N_OUTPUTS)


@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_truncated_model_is_rejected(length):
    with pytest.raises(ValueError, match=r"damaged|out of range"):
        unpack_expansion(pack_expansion(make_random_expansion())[:length], N_FEATURES, N_OUTPUTS)
