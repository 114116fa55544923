"""The losses that the base model and the calibration minimise."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from streamsvm.model.combination import count_outputs
from streamsvm.svm.losses import LOSSES, find_loss
from streamsvm.svm.task import Task

STEP = 1e-6
CASES = [(loss, 1) for loss in LOSSES] + [(loss, 3) for loss in LOSSES if loss.has_level or loss.is_classification]


@pytest.mark.parametrize(("loss", "output_count"), CASES, ids=lambda value: getattr(value, "name", value))
def test_derivatives_match_finite_differences(loss, output_count):
    rng = np.random.default_rng(0)
    class_count = max(output_count, 2) * loss.is_classification
    y = rng.integers(class_count, size=(1, 200)) if class_count else rng.lognormal(size=(1, 200))
    scores, weights = rng.normal(0, 2, (output_count, 200)), rng.uniform(0.5, 2, 200)
    link_loss = Task(loss, class_count, tuple(np.linspace(0.2, 0.9, output_count))).make_link_loss()

    def compute_losses(step):
        return weights * link_loss.compute_losses(y, scores + step)

    descent, curvature = link_loss.compute_derivatives(y, weights, scores)
    for output, step in enumerate(STEP * np.eye(output_count)[:, :, None]):
        expected = (compute_losses(-step) - compute_losses(step)) / (2 * STEP)
        np.testing.assert_allclose(descent[output], expected, atol=1e-5)
        if not loss.is_robust:  # robust losses return the slope of a chord instead
            change = descent - link_loss.compute_derivatives(y, weights, scores + step)[0]
            np.testing.assert_allclose(curvature[output], change[output] / STEP, rtol=1e-5, atol=1e-5)
    assert (curvature > 0).all()


@pytest.mark.parametrize("class_count", [2, 4])
def test_classes_use_the_log_loss(class_count):
    rng, link_loss = np.random.default_rng(0), Task(find_loss("hinge", True), class_count, (0.5,)).make_link_loss()
    y, scores = rng.integers(class_count, size=(1, 100)), rng.normal(size=(count_outputs(class_count, ()), 100))
    expected = log_loss(y[0], expit(scores[0]) if class_count == 2 else softmax(scores, axis=0).T)
    assert link_loss.compute_losses(y, scores).mean() == pytest.approx(expected)
    assert np.isfinite(link_loss.compute_losses(y, 1e4 * scores)).all()
