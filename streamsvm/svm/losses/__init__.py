"""The losses. To add one, define a subclass of `Loss` that has a `name`."""

from streamsvm.svm.losses import classification, deviance, one_class, regression
from streamsvm.svm.losses.base import LOSSES, RESIDUAL_CAP, Loss, SmoothLoss, find_loss

ROBUST_LOSS_NAME = regression.HuberLoss.name

__all__ = [
    "LOSSES",
    "RESIDUAL_CAP",
    "ROBUST_LOSS_NAME",
    "Loss",
    "SmoothLoss",
    "classification",
    "deviance",
    "find_loss",
    "one_class",
    "regression",
]
