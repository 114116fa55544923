"""The encoded columns of numbers, missing values and categories."""

from unittest import mock

import numpy as np
import pytest

from streamsvm import StreamSVR
from streamsvm.model.encoder import COLUMN, WARPED_NUMBER, Encoder, make_column
from streamsvm.training import shared_stages

NORMAL = np.random.default_rng(0).normal(size=(1000, 1))


def fit_encoder(X, y=None, sample_weight=None, **parameters):
    """Return the encoder of the training rows, which has a table for each fold, and their sample."""

    def fit_and_stop(data, sample, *arguments, original=shared_stages.fit_encoder):
        raise StopIteration(original(data, sample, *arguments), sample)

    with mock.patch.object(shared_stages, "fit_encoder", fit_and_stop), pytest.raises(StopIteration) as caught:
        StreamSVR(**parameters).fit(X, np.ones(len(X)) if y is None else y, sample_weight)
    return caught.value.args


def encode_rows(X, **options):
    return fit_encoder(X, **options)[0].encode_rows(X)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1.7e9), (1e-200, 0), (1e300, 0)])
def test_numbers_of_any_size_keep_their_differences(scale, shift):
    values = encode_rows(NORMAL * scale + shift)[:, 0].astype(float)
    assert 0.5 < values.std() < 4
    np.testing.assert_allclose(
        (values - values.mean()) / values.std(), ((NORMAL - NORMAL.mean()) / NORMAL.std())[:, 0], atol=1e-5
    )


@pytest.mark.parametrize(("value", "count"), [(1e300, 1), (-9.99e30, 9000)], ids=["outlier", "frequent sentinel"])
def test_extreme_value_does_not_erase_the_differences_of_the_rest(value, count):
    values = encode_rows(np.vstack([NORMAL, np.full((count, 1), value)]))
    assert np.isfinite(values).all()
    assert values[: len(NORMAL)].std() > 0.5


def test_standard_scaling_uses_the_weighted_mean_and_deviation():
    weights = np.exp(NORMAL[:, 0])
    values = encode_rows(NORMAL * 40 + 7, sample_weight=weights, scaling="standard")[:, 0]
    assert np.average(values, weights=weights) == pytest.approx(0, abs=1e-6)
    assert np.average(values**2, weights=weights) == pytest.approx(1)


@pytest.mark.parametrize(("kernel", "shift"), [("linear", 5), ("rbf", 1e8)])
def test_without_scaling_features_are_at_most_shifted(kernel, shift):
    values = encode_rows(X := NORMAL[:50] + shift, kernel=kernel, scaling=None)
    np.testing.assert_allclose(np.diff(values, axis=0), np.diff(X, axis=0), atol=1e-6)
    assert np.array_equal(values, X.astype(np.float32)) == (kernel == "linear")


def test_a_missing_value_is_the_centre_and_a_flag():
    values, flags = encode_rows(np.array([[1], [2], [np.nan], [9]])).T
    assert values[2] == values[1] == 0
    assert flags.tolist() == [0, 0, 1, 0]


def test_negative_zero_loses_its_sign():
    assert not np.signbit(encode_rows(np.array([[-0.0], [0.0], [-0.0]]))).any()


def test_a_few_levels_are_one_hot_and_unknown_ones_are_none_of_them():
    encoder, _ = fit_encoder(np.array([[0.0], [1], [2]]), categorical_features=[0])
    np.testing.assert_array_equal(encoder.encode_rows(np.array([[0], [1], [2], [3], [-1], [np.nan]])), np.eye(6, 3))


def test_many_levels_carry_their_effects_and_a_rare_one_is_shrunk():
    rng = np.random.default_rng(1)
    codes, effects = np.append(rng.integers(0, 30, 5000), 30), np.append(rng.normal(size=30), 3)
    y = effects[codes] + np.append(rng.normal(size=5000), 0)
    encoder, _ = fit_encoder(codes[:, None] * 1.0, y, categorical_features=[0])
    coordinates = encoder.encode_rows(np.arange(32.0)[:, None])[:, -1]
    assert np.corrcoef(coordinates[:30], effects[:30])[0, 1] > 0.98
    slope, intercept = np.polyfit(coordinates[:30], effects[:30], 1)
    assert 0.9 < slope * coordinates[30] + intercept < 2.1  # equal variances of effects and noise halve it
    assert coordinates[31] == 0


def test_training_effects_are_level_means_without_the_rows_fold():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 200, 2000)
    y = rng.normal(size=200)[codes] + rng.normal(size=2000)
    encoder, sample = fit_encoder(codes[:, None] * 1.0, y, categorical_features=[0])
    codes, y, folds = codes[sample.indices], y[sample.indices], sample.folds
    is_used = (codes[:, None] == codes) & (folds[:, None] != folds)
    expected = is_used @ (y - y.mean()) / (is_used.sum(axis=1) + 1)  # a variance ratio of 1
    assert np.corrcoef(shared_stages.encode_features(encoder, sample)[:, -1], expected)[0, 1] > 0.999


def test_warp_interpolates_and_is_constant_beyond_its_knots():
    knots, values = [-0.5, 0, 0.25], [-3.0, 0, 1]
    encoder = Encoder(np.array([make_column(0, WARPED_NUMBER, levels=3)], COLUMN), np.array(knots + values))
    np.testing.assert_allclose(encoder.encode_rows(NORMAL), np.interp(NORMAL, knots, values), atol=1e-6)
