from itertools import product

import numpy as np
import pytest
from reference import KERNELS as KERNEL_NAMES
from reference import compute_kernel_matrix

from streamsvm.model.kernels import KERNELS
from streamsvm.model.packing import (
    NUMBER_TYPES,
    Expansion,
    Quantization,
    make_constant_expansion,
    measure_scratch,
    pack_expansion,
    unpack_expansion,
)
from streamsvm.model.region_evaluation import KernelConstants, Queries, add_region_scores

FEATURE_COUNT, OUTPUT_COUNT, STEP = 6, 4, 1 / 32


def make_random_expansion(kernel="rbf", support_count=70):
    """Every number is a multiple of STEP, so that each number type holds it exactly."""
    rng, shapes = np.random.default_rng(0), [3, 3, (3, support_count), (2, support_count), 2]
    centre, scales, points, coefficients, intercepts = (STEP * rng.integers(-40, 40, shape) for shape in shapes)
    columns, outputs = np.array([0, 2, 5]), np.array([1, 3])
    return Expansion(
        KERNELS[kernel].code, columns, centre, scales, points, outputs, coefficients, intercepts, -7.0, 0.5
    )


def pack_words(model, *quantizations):
    return np.frombuffer(bytearray(pack_expansion(model, *quantizations)), np.float32)


def evaluate_packed(model, X, trend):
    """Return the scores and the supports."""
    words, count = pack_words(model), len(X)
    queries = Queries(X, np.full(count, trend), np.zeros((count, OUTPUT_COUNT)), np.zeros(count))
    scratch = np.empty(measure_scratch(words, FEATURE_COUNT, OUTPUT_COUNT), X.dtype)
    add_region_scores(words, KernelConstants(), np.arange(count) << 20, np.ones(1), queries, scratch)
    return queries.scores, queries.supports


@pytest.mark.parametrize("support_count", [0, 1, 64, 70])
def test_unpacking_returns_what_was_packed_in_every_number_type(support_count):
    model = make_random_expansion("matern32", support_count)
    for dtypes in product(NUMBER_TYPES, repeat=2):
        words = pack_words(model, *(Quantization(dtype, STEP) for dtype in dtypes))
        for actual, expected in zip(unpack_expansion(words, FEATURE_COUNT, OUTPUT_COUNT), model, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel", KERNEL_NAMES)
def test_evaluation_is_the_kernel_sum_and_the_support_is_the_largest_kernel_value(kernel, dtype):
    model, X = make_random_expansion(kernel), np.random.default_rng(1).normal(size=(10, FEATURE_COUNT)).astype(dtype)
    values = compute_kernel_matrix(kernel, 1, model.scales * (X[:, model.columns] - model.centre), model.points.T)
    expected = np.full((len(X), OUTPUT_COUNT), -7.0)
    expected[:, model.outputs] = values @ model.coefficients.T + model.intercepts + 1.5
    scores, supports = evaluate_packed(model, X, 3.0)
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(supports, values.max(axis=1), rtol=1e-5)


def test_bend_adds_the_cube_of_each_score():
    model, X = make_random_expansion(), np.ones((1, FEATURE_COUNT))
    straight, bent = (evaluate_packed(model._replace(bend=bend), X, 1.0)[0][0, model.outputs] for bend in (0.0, 0.25))
    np.testing.assert_allclose(bent, straight + 0.25 * straight**3)


def test_constant_expansion():
    model = make_constant_expansion(np.array([2]), np.array([1.5]), -3.0)
    np.testing.assert_equal(evaluate_packed(model, np.zeros((1, FEATURE_COUNT)), 9.0), ([[-3, -3, 1.5, -3]], [1]))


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
        unpack_expansion(pack_words(make_random_expansion()._replace(**damage)), FEATURE_COUNT, OUTPUT_COUNT)


@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_truncated_model_is_rejected(length):
    with pytest.raises(ValueError, match=r"damaged|out of range"):
        unpack_expansion(pack_words(make_random_expansion())[:length], FEATURE_COUNT, OUTPUT_COUNT)
