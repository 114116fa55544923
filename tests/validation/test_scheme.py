"""Folds are dealt by row, or by group."""

import numpy as np
import pytest

from streamsvm.validation.scheme import FOLD_COUNT, create_validation_scheme

NO_GROUPS = np.empty(0, np.uint64)


def test_rows_fill_the_folds_evenly_whatever_their_period_and_chunking():
    scheme, indices = create_validation_scheme(NO_GROUPS, False, 3), np.arange(20_000)
    folds = scheme.assign_folds(indices, None).astype(int)
    assert np.bincount(folds).tolist() == [len(indices) // FOLD_COUNT] * FOLD_COUNT
    for period in 2, 5, 10, 24:  # a column of this period must not decide the fold
        frequencies = np.bincount(folds[::period]) / len(folds[::period])
        assert frequencies == pytest.approx([1 / FOLD_COUNT] * FOLD_COUNT, abs=0.05)
    np.testing.assert_array_equal(scheme.assign_folds(indices[777:], None), folds[777:])
    assert np.mean(create_validation_scheme(NO_GROUPS, False, 4).assign_folds(indices, None) != folds) > 0.7


def test_few_groups_fill_every_fold_evenly():
    hashes = np.repeat(np.random.default_rng(0).integers(2**64, size=10, dtype=np.uint64), 7)
    folds = create_validation_scheme(hashes, False, 0).assign_folds(np.arange(70), hashes).astype(int)
    assert np.bincount(folds).tolist() == [14] * 5
    assert (np.ptp(folds.reshape(10, 7), axis=1) == 0).all()


def test_groups_outside_the_sample_are_dealt_whole():
    hashes = np.repeat(np.random.default_rng(0).integers(2**64, size=2000, dtype=np.uint64), 3)
    folds = create_validation_scheme(hashes[:30], False, 0).assign_folds(np.arange(6000), hashes).astype(int)
    assert np.bincount(folds) / 6000 == pytest.approx([1 / FOLD_COUNT] * FOLD_COUNT, abs=0.03)
    assert (np.ptp(folds.reshape(-1, 3), axis=1) == 0).all()
