"""The three ways to compute a Gram matrix, against each other and the kernel's formula."""

import numpy as np
import pytest
import reference

from streamsvm.model.kernels import KERNELS, Kernel
from streamsvm.svm.gram import KernelCache, fetch_row, fill_cache, multiply_without_cache


@pytest.mark.parametrize("name", reference.KERNELS)
def test_symmetric_fill_has_the_bits_of_single_rows_and_the_uncached_product_matches_the_formula(name):
    rng, kernel = np.random.default_rng(0), Kernel(KERNELS[name].code, float(name == "poly"))
    points, alpha = rng.normal(0, 0.5, (192, 5)).astype(np.float32), rng.normal(size=192)
    filled, lazy = (KernelCache(size).create_gram(kernel, points) for size in (1 << 20, 0))
    fill_cache(filled)
    np.testing.assert_array_equal(filled.rows, [lazy.rows[fetch_row(lazy, row, -1)].copy() for row in range(192)])
    expected = reference.compute_kernel_matrix(name, 1.0, points, points)
    np.testing.assert_allclose(multiply_without_cache(lazy, alpha), expected @ alpha, atol=1e-5 * expected.max())
