"""The losses that the base model and the calibration minimise."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from streamsvm.svm.losses import LOSSES, LinkParameters, find_loss

STEP = 1e-6
CASES = [(loss, 1) for loss in LOSSES] + [(loss, 3) for loss in LOSSES if loss.has_level or loss.is_classification]


@pytest.mark.parametrize(("loss", "output_count"), CASES, ids=lambda value: getattr(value, "name", value))
def test_derivatives_match_finite_differences(loss, output_count):
    rng = np.random.default_rng(0)
    class_count = max(output_count, 2) * loss.is_classification
    target = rng.integers(class_count, size=200) if class_count else rng.lognormal(size=200)
    y, scores = loss.encode_link_targets(target, class_count), rng.normal(0, 2, (200, output_count))
    parameters = LinkParameters(np.linspace(0.2, 0.9, output_count), None, 0.7)

    def compute_losses(step):
        return loss.compute_link_losses(y, scores + step, parameters)

    descent, curvature = loss.compute_link_derivatives(y, scores, parameters)
    for output, step in enumerate(STEP * np.eye(output_count)):
        expected = (compute_losses(-step) - compute_losses(step)) / (2 * STEP)
        np.testing.assert_allclose(descent[:, output], expected, atol=1e-5)
        if not loss.is_robust:  # robust losses return the slope of a chord instead
            change = descent - loss.compute_link_derivatives(y, scores + step, parameters)[0]
            np.testing.assert_allclose(curvature[:, output], change[:, output] / STEP, rtol=1e-5, atol=1e-5)
    assert (curvature > 0).all()


@pytest.mark.parametrize("class_count", [2, 4])
def test_classes_use_the_log_loss(class_count):
    rng, loss = np.random.default_rng(0), find_loss("hinge", True)
    y = loss.encode_link_targets(codes := rng.integers(class_count, size=100), class_count)
    scores = rng.normal(size=y.shape)
    expected = log_loss(codes, expit(scores) if class_count == 2 else softmax(scores, axis=1))
    assert loss.compute_link_losses(y, scores, None).mean() == pytest.approx(expected)
    assert np.isfinite(loss.compute_link_losses(y, 1e4 * scores, None)).all()
