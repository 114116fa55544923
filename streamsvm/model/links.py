"""Links, which define the units of a region's scores, and what prediction needs to know about a loss."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

ONE_CLASS_LOSS_NAME = "one_class"
MAX_LOG_MEAN = 60.0  # its exponential is finite in float32
_MAX_MARGIN = 1 - 1e-7


def compute_softmax(scores: np.ndarray) -> np.ndarray:
    """`scores` has a row for each class. The sum has one order for any number of columns."""
    exponentials = np.exp(scores - scores.max(axis=0))
    return exponentials / sum(exponentials)


class Link:
    """The identity link: a score estimates the target."""

    name = "identity"
    is_multiplicative = False  # whether an intercept scales the mean, so that the target must not be centred

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Convert a base model's scores, with a row for each output, to the units of a region's scores."""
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

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        if len(offsets) == 1:
            return offsets
        return self.compute_scores(MarginLink().convert_offsets(offsets).clip(-_MAX_MARGIN, _MAX_MARGIN))

    def compute_scores(self, means: np.ndarray) -> np.ndarray:
        return 2 * np.arctanh(means)

    def compute_means(self, scores: np.ndarray) -> np.ndarray:
        return np.tanh(0.5 * scores)


class MarginLink(Link):
    """A score estimates 2p − 1, where p is the probability of the positive class."""

    name = "margin"

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        return np.tanh(0.5 * offsets) if len(offsets) == 1 else 2 * compute_softmax(offsets) - 1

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
