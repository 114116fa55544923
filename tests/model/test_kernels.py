import numpy as np
import pytest
import reference
from reference import compute_kernel_matrix

from streamsvm._utils.compiled import pad_length
from streamsvm.model.kernels import KERNELS, compute_kernel_diagonal, compute_kernel_row

every_kernel = pytest.mark.parametrize("name", reference.KERNELS)


def compute_row(name, points, point):
    out = np.empty(pad_length(len(points)), np.float32)
    compute_kernel_row(KERNELS[name].code, np.resize(points, (len(out), len(point))).T.ravel(), point, out)
    return out[: len(points)]


@every_kernel
@pytest.mark.parametrize("n_dims", [1, 3, 4, 9])
def test_rows_and_diagonal_match_the_formula(name, n_dims):
    points = np.random.default_rng(n_dims).normal(0, 0.7, (131, n_dims)).astype(np.float32)
    truth = compute_kernel_matrix(name, 1.0, points, points)
    rows = [compute_row(name, points, point) for point in points]
    np.testing.assert_allclose(rows, truth, rtol=2e-6, atol=1e-6 * truth.max() ** 0.5)
    np.testing.assert_allclose(compute_kernel_diagonal(KERNELS[name].code, points.T), truth.diagonal(), rtol=2e-6)


@pytest.mark.parametrize("name", reference.KERNELS[:4])
def test_from_equal_points_to_the_farthest(name):
    points = np.append(0, np.geomspace(1e-9, 1e9, 4095)).astype(np.float32)[:, None]
    row = compute_row(name, points, points[0])
    np.testing.assert_allclose(row, compute_kernel_matrix(name, 1.0, points[:1], points)[0], rtol=0, atol=5e-7)
    assert row[0] == 1
    assert row.min() >= np.finfo(np.float32).tiny  # denormals would slow every sweep
