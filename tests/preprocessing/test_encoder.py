import numpy as np
import pytest

from streamsvm import StreamSVR
from streamsvm._utils.rows import N_FOLDS
from streamsvm.io import Schema
from streamsvm.preprocessing.feature_encoding import (
    GroupedSample,
    add_warps,
    compute_robust_scales,
    fit_encoder,
    standardize_scales,
)
from streamsvm.preprocessing.warps import Warp

NORMAL = np.random.default_rng(0).normal(size=(1000, 1))


def fit_training_encoder(X, level_count=0, response=None, standard_weights=None):
    schema = Schema(X.shape[1], None, {0: tuple(map(str, range(level_count)))} if level_count else {})
    indices, weights, has_missing = np.arange(len(X)), np.ones(len(X)), np.isnan(X).any(axis=0)
    groups = GroupedSample(indices, weights, indices % N_FOLDS, (weights if response is None else response)[:, None])
    scales = compute_robust_scales(X, weights, schema, has_missing)
    if standard_weights is not None:
        scales = standardize_scales(X, standard_weights, scales)
    return fit_encoder(X, groups, scales, schema, has_missing)


def encode_rows(X, **options):
    return fit_training_encoder(X, **options).encoder.encode(X)[0]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1.7e9), (1e-200, 0), (1e300, 0)])
def test_numbers_of_any_size_keep_their_differences(scale, shift):
    values = encode_rows(NORMAL * scale + shift)[:, 0].astype(float)
    assert 0.5 < values.std() < 4
    np.testing.assert_allclose(
        (values - values.mean()) / values.std(), ((NORMAL - NORMAL.mean()) / NORMAL.std())[:, 0], atol=1e-5
    )


def test_an_outlier_does_not_squash_the_rest():
    values = encode_rows(np.vstack([NORMAL, [[1e300]]]))
    assert np.isfinite(values).all()
    assert values[:-1].std() > 0.5


def test_standard_scaling_uses_the_weighted_mean_and_deviation():
    weights = np.exp(NORMAL[:, 0])
    values = encode_rows(NORMAL * 40 + 7, standard_weights=weights)[:, 0]
    assert np.average(values, weights=weights) == pytest.approx(0, abs=1e-6)
    assert np.average(values**2, weights=weights) == pytest.approx(1)


@pytest.mark.parametrize(("kernel", "shift"), [("linear", 5), ("rbf", 1e8)])
def test_without_scaling_features_are_at_most_shifted(kernel, shift):
    model = StreamSVR(kernel=kernel, C=1, gamma=1, scaling=None).fit(X := NORMAL[:50] + shift, NORMAL[:50, 0])
    values = model._fitted_predictor.model.encoder.encode(X)[0]
    np.testing.assert_allclose(np.diff(values, axis=0), np.diff(X, axis=0), atol=1e-6)
    assert np.array_equal(values, X.astype(np.float32)) == (kernel == "linear")


def test_a_missing_value_is_the_centre_and_a_flag():
    X = np.array([[1], [2], [np.nan], [9]])
    values, flags = encode_rows(X).T
    assert values[2] == values[1] == 0
    assert flags.tolist() == [0, 0, 1, 0]


def test_the_first_infinite_row_is_named():
    encoder = fit_training_encoder(NORMAL).encoder
    assert encoder.encode(np.array([[0], [-np.inf], [np.inf]]))[1] == 1
    assert encoder.encode(NORMAL)[1] == -1


def test_negative_zero_loses_its_sign():
    assert not np.signbit(encode_rows(np.array([[-0.0], [0.0], [-0.0]]))).any()


def test_a_few_levels_are_one_hot_and_unknown_ones_are_none_of_them():
    encoder = fit_training_encoder(np.array([[0.0], [1], [2]]), 3).encoder
    found = encoder.encode(np.array([[0], [1], [2], [3], [-1], [np.nan]]))[0]
    np.testing.assert_array_equal(found, np.eye(6, 3))


def test_many_levels_carry_their_effects_and_a_rare_one_is_shrunk():
    rng = np.random.default_rng(1)
    codes, effects = np.append(rng.integers(0, 30, 5000), 30), np.append(rng.normal(size=30), 5)
    response = effects[codes] + np.append(rng.normal(size=5000), 0)
    encoder = fit_training_encoder(codes[:, None] * 1.0, 31, response).encoder
    coordinates = encoder.encode(np.arange(32.0)[:, None])[0][:, -1]
    assert np.corrcoef(coordinates[:30], effects[:30])[0, 1] > 0.98
    slope, intercept = np.polyfit(coordinates[:30], effects[:30], 1)
    assert 1.5 < slope * coordinates[30] + intercept < 3.5  # equal variances of effects and noise halve it
    assert coordinates[31] == 0


def test_training_effects_are_level_means_without_the_rows_fold():
    rng = np.random.default_rng(0)
    codes, folds = rng.integers(0, 200, 2000), np.arange(2000) % N_FOLDS
    response = rng.normal(size=200)[codes] + rng.normal(size=2000)
    encoder, fold_tables = fit_training_encoder(X := codes[:, None] * 1.0, 200, response)
    actual = encoder.encode(X, 0, fold_tables, folds.astype(np.uint8))[0][:, -1]
    is_used = (codes[:, None] == codes) & (folds[:, None] != folds)
    expected = is_used @ (response - response.mean()) / (is_used.sum(axis=1) + 1)  # a variance ratio of 1
    assert np.corrcoef(actual, expected)[0, 1] > 0.999


def test_warp_interpolates_and_is_constant_beyond_its_knots():
    training_encoder, warp = fit_training_encoder(NORMAL), Warp(np.array([-0.5, 0, 0.25]), np.array([-3.0, 0, 1]))
    expected = np.interp(training_encoder.encoder.encode(NORMAL)[0], *warp)
    np.testing.assert_allclose(add_warps(training_encoder, [warp]).encoder.encode(NORMAL)[0], expected, atol=1e-6)
