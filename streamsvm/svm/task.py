"""The settings that all regions share, and one region's training rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvm.model.combination import count_outputs
from streamsvm.model.kernels import KERNELS
from streamsvm.svm.losses import Loss


@dataclass(frozen=True, eq=False)
class Task:
    loss: Loss
    n_classes: int  # 0 for regression
    levels: tuple[float, ...]
    epsilon: float | None  # in encoded target units; None is automatic
    kernels: tuple[str, ...]  # empty is automatic, as for costs and gammas
    costs: tuple[float, ...]
    gammas: tuple[float, ...]
    is_unscaled: bool  # no offset, no target scale and no calibration
    selection: str
    tol: float
    weight_unit: float  # the user's weight that corresponds to a stored weight of 1
    metric: np.ndarray | None = None  # a matrix or a diagonal that maps encoded features to coordinates
    target_count: int = 1  # with several, `levels` has an entry for each

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.n_classes, self.levels)

    def count_features(self, encoded_count: int) -> int:
        """Return how many of the encoded features the metric uses."""
        return encoded_count if self.metric is None else int(self.metric.reshape(encoded_count, -1).any(axis=1).sum())

    @property
    def is_automatic(self) -> bool:
        """Whether the user left every hyperparameter to validation."""
        return not (self.kernels or self.costs or self.gammas or self.is_unscaled) and self.selection == "validation"

    @property
    def is_fixed(self) -> bool:
        """Whether nothing is left for validation to choose or calibrate."""
        one_gamma = len(self.gammas) == 1 or all(not KERNELS[kernel].gamma_power for kernel in self.kernels)
        known_epsilon = self.epsilon is not None or not self.loss.epsilon_fraction
        return self.is_unscaled and len(self.kernels) == len(self.costs) == 1 and one_gamma and known_epsilon


class RowBatch(NamedTuple):
    """The rows of one region."""

    features: np.ndarray  # (rows, features)
    target: np.ndarray  # values or class codes; (rows, targets) for several targets
    weights: np.ndarray
    folds: np.ndarray
    owned_count: int  # the leading rows that the region owns; the rest are overlap rows

    def select_rows(self, rows: np.ndarray) -> RowBatch:
        return RowBatch(self.features[rows], self.target[rows], self.weights[rows], self.folds[rows], 0)

    def append_rows(self, other: RowBatch) -> RowBatch:
        features, target, weights, folds = map(np.concatenate, zip(self[:4], other[:4], strict=True))
        return RowBatch(features, target, weights, folds, self.owned_count)
