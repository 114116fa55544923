"""Contributions against closed forms."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from streamsvm import StreamSVC, StreamSVR
from streamsvm.model import contributions
from streamsvm.model.encoder import COLUMN, NUMBER, Encoder, make_column
from streamsvm.model.links import Link


def explain_function(function, background, points):
    """Explain a known function in place of a fitted model."""
    feature_count = background.shape[1]
    model = SimpleNamespace(
        format2_points=None,
        base_encoder=Encoder(np.array([make_column(k, NUMBER) for k in range(feature_count)], COLUMN), np.zeros(1)),
        schema=SimpleNamespace(n_features=feature_count),
        loss=SimpleNamespace(link=Link()),
        background=SimpleNamespace(get_rows=lambda: background),
    )
    predictor = SimpleNamespace(model=model, compute_scores=lambda X: function(X.astype(float))[:, None])
    return contributions.ContributionExplainer(predictor).compute_contributions(points)[:, 0]


@pytest.mark.parametrize("feature_count", [1, 2, 15, 40])
def test_additive_function_gives_its_centred_terms(feature_count):
    background, points = np.random.default_rng(0).exponential(size=(2, 256, feature_count)).astype(np.float32)

    def compute_terms(X):
        return np.sin(X.astype(float) * np.arange(1, feature_count + 1))

    result = explain_function(lambda X: compute_terms(X).sum(axis=1), background, points)
    np.testing.assert_allclose(
        result[:, :-1], compute_terms(points) - compute_terms(background).mean(axis=0), atol=1e-12
    )
    np.testing.assert_allclose(result[:, -1], compute_terms(background).sum(axis=1).mean())


def test_interaction_is_close_to_its_shapley_values():
    background, points = np.random.default_rng(0).normal(1, 1, size=(2, 256, 15)).astype(np.float32)
    result = explain_function(lambda X: X[:, 3] * X[:, 8], background, points)
    for feature, other in (3, 8), (8, 3):
        expected = 0.5 * (
            (points[:, feature, None] - background[:, feature]) * (points[:, other, None] + background[:, other])
        )
        assert np.sqrt(np.mean(np.square(result[:, feature] - expected.mean(axis=1)))) < 0.1
    assert not np.delete(result[:, :-1], [3, 8], axis=1).any()


def test_fitted_model_recovers_the_terms_for_any_batch(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.uniform(-2, 2, 800), "job": rng.choice(["x", "y", "z"], 800), "unused": rng.random(800)})
    terms = np.column_stack([np.sin(2 * X["a"]), X["job"].map({"x": -1.0, "y": 0.0, "z": 2.0}), np.zeros(800)])
    model = StreamSVR(n_jobs=1).fit(X, terms.sum(axis=1) + rng.normal(0, 0.05, 800))
    result = model.predict_contributions(X)
    np.testing.assert_allclose(result.sum(axis=1), model.predict(X), atol=1e-12)
    assert np.std(result[:, :-1] - terms, axis=0).max() < 0.05
    np.testing.assert_allclose(result[:, :-1].mean(axis=0), 0, atol=0.2)
    model.predict_to(X, tmp_path / "out.parquet", method="predict_contributions")
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert list(written) == [f"prediction_{name}" for name in (*X, "base_value")]
    np.testing.assert_array_equal(written, result)
    monkeypatch.setattr(contributions, "_BLOCK_VALUES", 500)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_contributions(X[7:8]), result[7:8])
    assert model.fit(X[["a"]], X["a"]).predict_contributions(X).shape == (800, 2)


@pytest.mark.parametrize(
    ("model", "bin_edges", "method"),
    [
        (StreamSVC(), [0], "decision_function"),
        (StreamSVC(), [-1, 1], "decision_function"),
        (StreamSVR("pinball", quantile=[0.9, 0.1]), [-1, 0, 1], "predict"),
    ],
)
def test_last_axis_sums_to_each_output(model, bin_edges, method):
    X = np.random.default_rng(0).normal(size=(200, 3))
    X[::7, 2] = np.nan
    result = model.fit(X, np.digitize(X[:, 0] * X[:, 1], bin_edges)).predict_contributions(X)
    expected = getattr(model, method)(X)
    assert result.shape == (*expected.shape, 4)
    np.testing.assert_allclose(result.sum(axis=-1), expected, atol=1e-10)
