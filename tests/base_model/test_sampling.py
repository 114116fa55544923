"""The bounded, binned sample of the base model."""

from unittest import mock

import numpy as np
import pytest
from faults.harness import (
    lower_thresholds,
)

from streamsvm import StreamSVC
from streamsvm.base_model.sampling import fit_binning
from streamsvm.training import shared_stages


def test_sample_keeps_every_row_of_a_rare_class_and_its_weights_undo_the_sampling():
    rng, class_counts = np.random.default_rng(0), np.array([40_000, 9_000, 30])
    X, y = rng.normal(size=(49_030, 2)), rng.permutation(np.repeat([0, 1, 2], class_counts))
    with (
        lower_thresholds(sample_rows=20_000, base_model_rows=4000),
        mock.patch.object(shared_stages, "fit_base_models", side_effect=InterruptedError) as fit_base_models,
        pytest.raises(InterruptedError),
    ):
        StreamSVC().fit(X, y)
    rows = fit_base_models.call_args.args[0].rows
    codes, weights = rows.y[0, rows.weights > 0].astype(int), rows.weights[rows.weights > 0]
    assert len(codes) == pytest.approx(4000, rel=0.05) and np.count_nonzero(codes == 2) == 30
    np.testing.assert_allclose(np.bincount(codes, weights) / weights.sum(), class_counts / len(y), rtol=0.07)


def test_bins_agree_with_their_edges_and_separate_a_rare_value():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.lognormal(0, 3, 5000), np.arange(5000) < 3, np.ones(5000)]).astype(np.float32)
    binning = fit_binning(points)
    for bins, edges, values in zip(binning.assign_bins(points), binning.edges, points.T, strict=True):
        np.testing.assert_array_equal(bins, np.searchsorted(edges, values))
    assert binning.bin_counts[0] > 50
    assert binning.bin_counts[1:].tolist() == [2, 1]
