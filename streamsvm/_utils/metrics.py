"""Streaming metrics, updated one block of rows at a time in constant memory."""

import numpy as np


def _shift_scores(scores: np.ndarray) -> np.ndarray:
    """Return each class's log odds against the most probable, which rounding must not tie with another."""
    if scores.shape[1] == 1:
        shifted = np.hstack([np.minimum(-scores, 0), np.minimum(scores, 0)])
    else:
        shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - 1e-15 * (shifted < 0)


def compute_probabilities(scores: np.ndarray) -> np.ndarray:
    """From log odds of shape (rows, outputs), where a single output is that of the second of two classes."""
    odds = np.exp(_shift_scores(scores))
    return odds / odds.sum(axis=1, keepdims=True)


def compute_log_softmax(scores: np.ndarray) -> np.ndarray:
    """The logarithm of `compute_probabilities`, without its underflow."""
    shifted = _shift_scores(scores)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def find_middle_level(levels: tuple[float, ...] | np.ndarray) -> int:
    """Return the index of the quantile level nearest to 0.5."""
    return int(np.argmin(np.abs(np.array(levels) - 0.5)))


def compute_r_squared(mean_squared_error: float, variance: float) -> float:
    return 1 - mean_squared_error / variance if variance else float(mean_squared_error == 0)


def check_known_labels(labels: np.ndarray, classes: np.ndarray) -> None:
    if not (known := np.isin(labels, classes)).all():
        raise ValueError(f"The label {labels[~known][0].item()!r} is not one of the classes {classes.tolist()}")


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"A false-positive rate is from 0 to 1; got {rate!r}")


class RunningMoments:
    """A weighted mean and variance, merged from per-block moments to avoid catastrophic cancellation."""

    def __init__(self) -> None:
        self.weight = self._mean = self._squared_deviations = 0.0

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        if weight := float(weights.sum()):
            values = values.astype(np.float64)
            mean = float(values[0] + (weights * (values - values[0])).sum() / weight)
            delta, fraction = mean - self._mean, weight / (self.weight + weight)
            self._squared_deviations += (
                float((weights * np.square(values - mean)).sum()) + delta * self.weight * fraction * delta
            )
            self._mean += delta * fraction
            self.weight += weight

    @property
    def mean(self) -> float:
        if not self.weight:
            raise ValueError("Every sample weight is zero")
        return self._mean

    @property
    def variance(self) -> float:
        return self._squared_deviations / self.weight if self.weight else 0.0


class RunningRoc:
    """Each class's weight in fine bins of the score. Rates are exact at the bins' edges, which are the thresholds."""

    _EDGES = np.sinh(np.linspace(-8, 8, (1 << 18) + 1))  # 0.00006 apart near 0, and out to ±1,490

    def __init__(self) -> None:
        self._weights = np.zeros((2, len(self._EDGES) + 1))

    def add(self, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> None:
        np.add.at(self._weights, (positive.astype(np.intp), np.searchsorted(self._EDGES, scores, "right")), weights)

    @property
    def has_both_classes(self) -> bool:
        return bool(self._weights.any(axis=1).all())

    def _compute_rates(self, label: int) -> np.ndarray:
        cumulative_weights = np.append(0.0, np.cumsum(self._weights[label, ::-1]))
        if not cumulative_weights[-1]:
            raise ValueError(f"These rows hold none of classes_[{label}]")
        return cumulative_weights / cumulative_weights[-1]

    def _get_thresholds(self) -> np.ndarray:
        return np.concatenate([[np.inf], self._EDGES[::-1], [-np.inf]])

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_occupied = np.append(True, self._weights[:, ::-1].any(axis=0))
        return (
            self._compute_rates(0)[is_occupied],
            self._compute_rates(1)[is_occupied],
            self._get_thresholds()[is_occupied],
        )

    def area(self) -> float:
        return float(np.trapezoid(self._compute_rates(1), self._compute_rates(0)))

    def compute_precision_recall(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision and the recall at each occupied threshold, from the highest."""
        weights = self._weights[:, ::-1]
        false_positives, true_positives = np.cumsum(weights[:, weights.any(axis=0)], axis=1)
        return true_positives / (true_positives + false_positives), true_positives / true_positives[-1]

    def compute_average_precision(self) -> float:
        precision, recall = self.compute_precision_recall()
        return float(precision @ np.diff(recall, prepend=0))

    def threshold(self, rate: float) -> float:
        """The lowest threshold whose false-positive rate is at most `rate`."""
        return float(self._get_thresholds()[np.searchsorted(self._compute_rates(0), rate, "right") - 1])


class RunningGroups:
    """The weighted mean of some values in each of a fixed number of groups."""

    def __init__(self, n_groups: int) -> None:
        self.weights, self._sums = np.zeros((2, n_groups))

    def add(self, groups: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
        self.weights += np.bincount(groups, weights, len(self.weights))
        self._sums += np.bincount(groups, weights * values, len(self.weights))

    @property
    def means(self) -> np.ndarray:
        """NaN for an empty group."""
        return self._sums / np.where(self.weights > 0, self.weights, np.nan)


class RunningSample:
    """Up to `size` rows of some arrays, drawn without replacement and in proportion to their weights."""

    def __init__(self, size: int) -> None:
        self.arrays: list[np.ndarray] = []
        self._size, self._keys, self._rng = size, np.empty(0), np.random.default_rng(0)

    def add(self, weights: np.ndarray, *arrays: np.ndarray) -> None:
        rows = np.flatnonzero(weights)
        keys = self._rng.exponential(size=len(rows)) / weights[rows]
        if len(self._keys) == self._size:
            rows, keys = rows[keys < self._keys[-1]], keys[keys < self._keys[-1]]
        keys = np.concatenate([self._keys, keys])
        selected_indices = np.argsort(keys)[: self._size]
        previous_arrays = self.arrays or [array[:0] for array in arrays]
        self.arrays = [
            np.concatenate([old, new[rows]])[selected_indices] for old, new in zip(previous_arrays, arrays, strict=True)
        ]
        self._keys = keys[selected_indices]
