import numpy as np
import pytest

from streamsvm import StreamSVR


@pytest.mark.parametrize("kernel", ["auto", "laplacian"])
def test_metric_shrinks_noise_features_and_warps_are_monotone(kernel):
    X = np.random.default_rng(0).normal(size=(2000, 5))
    model = StreamSVR(effort="fast", kernel=kernel, base_model=None).fit(X, np.sin(2 * X[:, 0]) * X[:, 1])
    fitted = model._fitted_predictor.model
    assert (np.diff(fitted.encoder.encode_rows(np.sort(X, axis=0)), axis=0) >= 0).all()
    spreads = [
        np.linalg.norm(fitted.regions.compute_coordinates(fitted.encoder.encode_rows(X * mask)).std(axis=0))
        for mask in np.eye(5)
    ]
    assert min(spreads[:2]) > 4 * max(spreads[2:])
