import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from streamsvm import datasets


def test_written_file_matches_generated_arrays(tmp_path):
    datasets.write_thesis_data(tmp_path / "a.h5", 70_000, random_state=3)
    X, y = datasets.make_thesis_data(70_000, random_state=3)
    with h5py.File(tmp_path / "a.h5") as file:
        assert_array_equal(file["X"], X)
        assert_array_equal(file["y"], y)
    assert_array_equal(X[:, 1], np.repeat([0, 4], 35_000))
    assert set(X[:, 2]) == {1, 2, 3, 4, 5, 99}
    assert_allclose(np.quantile(y - datasets.thesis_truth(X), [0.25, 0.5, 0.75]), [-1, 0, 1], atol=0.03)


def test_noise_free_targets_match_closed_form():
    assert datasets.thesis_truth([[1, 4, 99, 10]]) == pytest.approx(np.sin(1) + 64 + 198 + 10 + 40)
    assert_allclose(datasets.curve_truth([3, 5, 30, 32]), [2.1, 15 + np.sin(50) * 6.25, 5, -30])


def test_curve_noise_has_zero_median_in_each_segment():
    X, y = datasets.make_curve(80_000)
    for low, high in [(0, 3), (3, 6), (6, 30), (30, 33)]:
        noise = (y - datasets.curve_truth(X))[(low < X[:, 0]) & (X[:, 0] <= high)]
        assert len(noise) == pytest.approx(20_000, rel=0.03)
        assert np.mean(noise > 0) == pytest.approx(0.5, abs=0.015)


def test_border_and_contamination():
    X, y = datasets.make_curved_border(5000)
    assert 0.01 < np.mean(y != (X[:, 1] > datasets.curved_border(X[:, 0]))) < 0.04
    X, clean, contaminated = datasets.make_contaminated()
    assert [np.isclose(contaminated - clean, 8)[mask].sum() for mask in (X[:, 0] < 100, X[:, 0] >= 100)] == [40, 49]
