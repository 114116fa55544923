"""Compiled sorting, searching and inversion against NumPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from streamsvm._utils.inversion import allocate_tiled_matrices, invert_matrix
from streamsvm._utils.sorting import (
    allocate_column_buffers,
    argsort_hashes,
    find_distinct_hashes,
    locate_column,
    make_sort_key,
    select_value,
)
from streamsvm.io.stacking import stack_columns


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_hashes_are_sorted_stably_where_only_their_low_bits_differ(count):
    high, low = np.random.default_rng(0).integers(4, size=(2, count), dtype=np.uint64)
    hashes = high << np.uint64(62) | low
    np.testing.assert_array_equal(argsort_hashes(hashes), np.argsort(hashes, kind="stable"))
    if count:
        np.testing.assert_equal(find_distinct_hashes(hashes), np.unique(hashes, True, True)[1:])


def test_sort_keys_are_ordered_by_value_and_then_by_index():
    values = np.random.default_rng(0).choice([-1e30, -2.5, -1e-30, 0, 1e-40, 2.5, 1e30], 200).astype(np.float32)
    keys = [make_sort_key(value, index) for index, value in enumerate(values)]
    np.testing.assert_array_equal(np.argsort(keys), np.argsort(values, kind="stable"))


@pytest.mark.parametrize("count", [1, 2, 15, 64])
def test_selection_and_edge_counts_agree_with_a_sort(count):
    values = np.random.default_rng(count).integers(9, size=count).astype(float)
    ordered, queries = np.sort(values), np.arange(-1, 10, 0.5)
    assert [select_value(values.copy(), rank) for rank in range(count)] == ordered.tolist()
    buffer, counts = allocate_column_buffers()
    locate_column(np.where(ordered, ordered, -0.0), queries[:, None], 0, buffer, counts)
    assert counts[: len(queries)].tolist() == ordered.searchsorted(queries).tolist()


@pytest.mark.parametrize(("size", "ridge"), [(32, 1.0), (160, 1.0), (256, 1e-3)])
def test_inverse_of_a_kernel_matrix_with_duplicate_points_is_as_precise_as_its_condition_allows(size, ridge):
    points = np.random.default_rng(0).normal(size=(size // 2, 3)).repeat(2, axis=0)
    (matrix, scratch), kernel = allocate_tiled_matrices(2, size), np.exp(-cdist(points, points)) + ridge * np.eye(size)
    matrix[:, :size] = kernel
    expected = np.linalg.inv(matrix[:, :size].astype(float))
    invert_matrix(matrix, scratch)
    np.testing.assert_allclose(matrix[:, :size], expected, atol=2e-6 / ridge * expected.max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("column_count", [7, 8, 21])
def test_stacked_columns_equal_numpys(dtype, column_count):
    vectors = list(np.random.default_rng(0).normal(size=(column_count, 80_003)).astype(np.float32))
    np.testing.assert_array_equal(stack_columns(vectors, dtype), np.column_stack(vectors).astype(dtype), strict=True)
