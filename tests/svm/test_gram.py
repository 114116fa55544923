"""The three ways to compute a Gram matrix, against each other and the kernel's formula."""

import numpy as np
import pytest
import reference

from streamsvm.model.kernels import KERNELS
from streamsvm.svm.gram import KernelCache, copy_gram_block, fill_cache, multiply_without_cache


@pytest.mark.parametrize("name", reference.KERNELS)
def test_symmetric_fill_has_the_bits_of_single_rows_and_the_uncached_product_matches_the_formula(name):
    rng, indices = np.random.default_rng(0), np.arange(192)
    points, alpha = rng.normal(0, 0.5, (5, 192)).astype(np.float32), rng.normal(size=192)
    filled, lazy = (KernelCache(size).get_gram(KERNELS[name].code, points) for size in (1 << 20, 0))
    fill_cache(filled)
    np.testing.assert_array_equal(filled.rows, copy_gram_block(lazy, indices, indices))
    kernel = reference.compute_kernel_matrix(name, 1.0, points.T, points.T)
    np.testing.assert_allclose(multiply_without_cache(lazy, alpha), kernel @ alpha, atol=1e-5 * kernel.max())
