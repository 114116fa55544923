"""The loss for rows without a target."""

import numpy as np

from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.svm.losses.base import DualParameters, Loss


class OneClassLoss(Loss):
    """max(1 − f, 0), for targets that are all 1.

    The minimiser is the one-class SVM divided by its ρ. That puts the boundary at f = 1 in every region.
    """

    name = ONE_CLASS_LOSS_NAME
    has_target = False

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(0, 1)
