import numba
import numpy as np
import pytest
import reference

from streamsvm._utils.compiled import pad_length
from streamsvm._utils.simd import VECTOR_LANES, store_vector
from streamsvm.model.kernels import KERNELS, compute_kernel_diagonal, compute_kernel_values
from streamsvm.model.region_evaluation import KernelConstants, make_kernel

CONSTANTS = KernelConstants(smoothing=0.75, coef0=0.5, degree=2)
every_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])


@numba.njit
def fill_row(kernel, columns, point, out):
    for start in range(0, len(out), VECTOR_LANES):
        store_vector(out, start, compute_kernel_values(kernel, columns, len(out), start, point))


def compute_row(kernel, points, point):
    out = np.empty(pad_length(len(points)), points.dtype)
    fill_row(kernel, np.resize(points, (len(out), len(point))).T.ravel(), point, out)
    return out[: len(points)]


@every_dtype
@pytest.mark.parametrize("name", reference.KERNELS)
@pytest.mark.parametrize("dimension_count", [1, 3, 4, 9])
def test_rows_and_diagonal_match_the_formula(name, dimension_count, dtype, tolerance):
    points = np.random.default_rng(dimension_count).normal(0, 0.7, (131, dimension_count)).astype(dtype)
    kernel = make_kernel(KERNELS[name].code, CONSTANTS)
    expected = reference.compute_kernel_matrix(name, 1.0, points, points, **CONSTANTS._asdict())
    rows = [compute_row(kernel, points, point) for point in points]
    np.testing.assert_allclose(rows, expected, rtol=2 * tolerance, atol=tolerance * expected.max() ** 0.5)
    np.testing.assert_allclose(compute_kernel_diagonal(kernel, points), expected.diagonal(), rtol=2 * tolerance)


@every_dtype
@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.stationary])
def test_from_equal_points_to_the_farthest(name, dtype, tolerance):
    points = np.append(0, np.geomspace(1e-9, 1e9, 4095)).astype(dtype)[:, None]
    row = compute_row(make_kernel(KERNELS[name].code, CONSTANTS), points, points[0])
    expected = reference.compute_kernel_matrix(name, 1.0, points[:1], points, **CONSTANTS._asdict())[0]
    np.testing.assert_allclose(row, expected, rtol=0, atol=tolerance / 2)
    assert row[0] == 1
    assert row.min() >= 0 and row[row > 0].min() >= np.finfo(dtype).tiny  # denormals would slow every sweep
