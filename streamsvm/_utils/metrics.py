"""Streaming metrics, updated one block of rows at a time in constant memory. A negative weight subtracts its row."""

import numpy as np

_CANCELLATION_TOLERANCE = 1e-9  # of the absolute weights: a smaller net weight is a rounding error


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


def encode_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each label's index in the sorted `classes`, or their count for an unknown label."""
    indices = classes.searchsorted(labels).clip(max=len(classes) - 1)
    return np.where(classes[indices] == labels, indices, len(classes))


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"A false-positive rate is from 0 to 1; got {rate!r}")


class RunningMoments:
    """A weighted mean and variance. They are summed around an early value, to avoid catastrophic cancellation."""

    def __init__(self) -> None:
        self._origin, self._sums = np.nan, np.zeros(3)  # the deviations to the powers 0, 1 and 2

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        values, weights = values[weights != 0].astype(np.float64), weights[weights != 0]
        if len(values) and not self._sums.any():
            self._origin = float(np.partition(values, len(values) // 2)[len(values) // 2])
        deviations = values - self._origin
        self._sums += weights.sum(), (terms := weights * deviations).sum(), (terms * deviations).sum()

    def _compute_moment(self, order: int) -> float:
        if self._sums[0] <= 0:
            raise ValueError(f"The total sample weight is zero or negative: {self._sums[0]:g}")
        return float(self._sums[order] / self._sums[0])

    @property
    def mean(self) -> float:
        return self._origin + self._compute_moment(1)

    @property
    def variance(self) -> float:
        """It is at least 0, although negative weights can make the weighted sum of squares negative."""
        return max(self._compute_moment(2) - self._compute_moment(1) * self._compute_moment(1), 0.0)


class RunningRoc:
    """Each class's weight in fine bins of the score. Rates are exact at the bins' edges, which are the thresholds.

    With negative weights, the rates are those of the net densities: they can decrease, and leave the range 0 to 1.
    """

    _EDGES = np.sinh(np.linspace(-8, 8, (1 << 18) + 1))  # 0.00006 apart near 0, and out to ±1,490

    def __init__(self) -> None:
        self._weights = np.zeros((2, len(self._EDGES) + 1))

    def add(self, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> None:
        np.add.at(self._weights, (positive.astype(np.intp), np.searchsorted(self._EDGES, scores, "right")), weights)

    @property
    def has_both_classes(self) -> bool:
        return bool((self._weights.sum(axis=1) > 0).all())

    def _compute_rates(self, label: int) -> np.ndarray:
        cumulative_weights = np.append(0.0, np.cumsum(self._weights[label, ::-1]))
        if cumulative_weights[-1] <= 0:
            raise ValueError(f"These rows hold none of classes_[{label}], or its total sample_weight is not positive")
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
        """Return the precision and the recall at each threshold that selects a positive net weight."""
        weights = self._weights[:, ::-1]
        false_positives, true_positives = np.cumsum(weights[:, weights.any(axis=0)], axis=1)
        is_defined = (totals := true_positives + false_positives) > _CANCELLATION_TOLERANCE * np.abs(true_positives)
        precision = (true_positives[is_defined] / totals[is_defined]).clip(0, 1)
        return precision, true_positives[is_defined] / true_positives[-1]

    def compute_average_precision(self) -> float:
        precision, recall = self.compute_precision_recall()
        return float(precision @ np.diff(recall, prepend=0))

    def threshold(self, rate: float) -> float:
        """The lowest threshold whose false-positive rate is at most `rate`."""
        return float(self._get_thresholds()[np.flatnonzero(self._compute_rates(0) <= rate)[-1]])


class RunningGini:
    """The Gini index: 1 − 2·(area under the Lorenz curve of the targets, in ascending order of the predictions).

    A bin holds the predictions that share their leading bits. The result is exact for up to `_MAX_BINS` distinct
    predictions, and does not depend on the order of the rows.
    """

    _MAX_BINS = 1 << 13

    def __init__(self) -> None:
        self._keys, self._sums, self._shift = np.empty(0, np.int64), np.empty((2, 0)), 0

    def add(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        magnitudes = np.abs(predictions, dtype=np.float64).view(np.int64)
        new_keys = np.where(predictions < 0, -magnitudes, magnitudes) >> self._shift
        keys, indices = np.unique(np.append(self._keys, new_keys), return_inverse=True)
        # Two neighbouring keys stay distinct up to the highest bit in which they differ.
        differences, shift = (keys[1:] ^ keys[:-1]).view(np.uint64), 0
        if len(keys) > self._MAX_BINS:
            shift = int(np.partition(differences, -self._MAX_BINS)[-self._MAX_BINS]).bit_length()
        self._keys, bins = np.unique(keys >> shift, return_inverse=True)
        sums = np.hstack([self._sums, [weights, weights * targets]])
        self._sums, self._shift = np.array([np.bincount(bins[indices], row) for row in sums]), self._shift + shift

    def compute_index(self) -> float:
        """The weighted total of the targets must be positive."""
        weights, totals = np.pad(self._sums, [(0, 0), (1, 0)]).cumsum(axis=1)
        return 1 - 2 * float(np.trapezoid(totals / totals[-1], weights / weights[-1]))


class RunningGroups:
    """The weighted mean of some values in each of a fixed number of groups."""

    def __init__(self, n_groups: int) -> None:
        self.weights, self.sums, self._absolute_weights = np.zeros((3, n_groups))

    def add(self, groups: np.ndarray, values: np.ndarray | float, weights: np.ndarray) -> None:
        self.weights += np.bincount(groups, weights, len(self.weights))
        self.sums += np.bincount(groups, weights * values, len(self.weights))
        self._absolute_weights += np.bincount(groups, np.abs(weights), len(self.weights))

    @property
    def means(self) -> np.ndarray:
        """NaN for a group whose net weight is not positive."""
        is_positive = self.weights > _CANCELLATION_TOLERANCE * self._absolute_weights
        return self.sums / np.where(is_positive, self.weights, np.nan)

    def find_cancelled_groups(self) -> np.ndarray:
        """Return the groups that have a row of non-zero weight, and no positive net weight."""
        return np.flatnonzero(np.isnan(self.means) & (self._absolute_weights > 0))


class RunningClassWeights:
    """The net weight of each of the sorted `classes`, and of all other labels together."""

    def __init__(self, classes: np.ndarray) -> None:
        self._classes, self._totals = classes, RunningGroups(len(classes) + 1)

    def add(self, labels: np.ndarray, weights: np.ndarray) -> None:
        self._totals.add(encode_labels(labels, self._classes), 1.0, weights)

    def check_totals(self) -> None:
        if len(cancelled := self._totals.find_cancelled_groups()):
            name = [*(f"the class {label!r}" for label in self._classes.tolist()), "the unknown labels"][cancelled[0]]
            total = self._totals.weights[cancelled[0]]
            raise ValueError(f"The total sample_weight of {name} is {total:.6f}. Each class's total must be positive.")


class RunningSample:
    """Up to `size` rows of some arrays, drawn without replacement and in proportion to their positive weights."""

    def __init__(self, size: int) -> None:
        self.arrays: list[np.ndarray] = []
        self._size, self._keys, self._rng = size, np.empty(0), np.random.default_rng(0)

    def add(self, weights: np.ndarray, *arrays: np.ndarray) -> None:
        rows = np.flatnonzero(weights > 0)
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
