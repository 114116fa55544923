"""Compiled sorting, searching and stacking against NumPy."""

import numpy as np
import pytest

from streamsvm._utils.sorting import (
    argsort_hashes,
    select_value,
)
from streamsvm.io.stacking import stack_columns
from streamsvm.model.binning import MAX_BINS, fill_bins


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_hashes_are_sorted_stably_where_only_their_low_bits_differ(count):
    high, low = np.random.default_rng(0).integers(4, size=(2, count), dtype=np.uint64)
    hashes = high << np.uint64(62) | low
    np.testing.assert_array_equal(argsort_hashes(hashes), np.argsort(hashes, kind="stable"))


@pytest.mark.parametrize("count", [1, 2, 15, 64])
def test_selection_and_bins_agree_with_a_sort(count):
    values = np.random.default_rng(count).integers(9, size=count).astype(float)
    ordered, queries = np.sort(values), np.arange(-1, 10, 0.5, dtype=np.float32)
    assert [select_value(values.copy(), rank) for rank in range(count)] == ordered.tolist()
    edges, bins = np.full((1, MAX_BINS), np.inf, np.float32), np.empty((1, len(queries)), np.uint8)
    edges[0, :count] = np.where(ordered, ordered, -0.0)
    fill_bins(edges, queries[:, None].copy(), bins)
    assert bins[0].tolist() == ordered.searchsorted(queries).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("column_count", [7, 8, 21])
def test_stacked_columns_equal_numpys(dtype, column_count):
    vectors = list(np.random.default_rng(0).normal(size=(column_count, 80_003)).astype(np.float32))
    np.testing.assert_array_equal(stack_columns(vectors, dtype), np.column_stack(vectors).astype(dtype), strict=True)
