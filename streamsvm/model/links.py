"""Links, which define the units of a region's scores, and what prediction needs to know about a loss."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

ONE_CLASS_LOSS_NAME = "one_class"
MAX_LOG_MEAN = 60.0  # its exponential is finite in float32


class Link:
    """The identity link: a score estimates the target."""

    name = "identity"
    is_multiplicative = False  # whether an intercept scales the mean, so that the target must not be centred

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Convert offsets, which are target values or log odds, to the units of scores."""
        return offsets

    def compute_scores(self, means: np.ndarray) -> np.ndarray:
        """Return the scores for these expected targets. Classes are targets of -1 and +1."""
        return means

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        """Return the expected targets for these scores."""
        return scores


class LogitLink(Link):
    """A score estimates the log odds."""

    name = "logit"

    def compute_scores(self, means: np.ndarray) -> np.ndarray:
        return 2 * np.arctanh(means)

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.tanh(0.5 * scores)


class MarginLink(Link):
    """A score estimates 2p − 1, where p is the probability of the positive class."""

    name = "margin"

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        return np.tanh(0.5 * offsets)

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.clip(scores, -1, 1)


class LogLink(Link):
    """A score estimates the logarithm of the mean."""

    name = "log"
    is_multiplicative = True

    def compute_scores(self, means: np.ndarray) -> np.ndarray:
        return np.log(means)

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN))


LINKS = {link.name: link for link in (Link(), LogitLink(), MarginLink(), LogLink())}


class LossDescription(Protocol):
    """The attributes of a loss that a model file stores."""

    name: str
    link: Link
    error_degree: float  # the validation loss has the target's units to this power


@dataclass
class StoredLoss:
    name: str
    link: Link
    error_degree: float
