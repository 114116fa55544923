"""One pass over labelled rows, in fixed memory, that accumulates the statistics for metrics and plots."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from scipy.special import entr, logit

from streamsvm._utils.metrics import (
    RunningGroups,
    RunningMoments,
    RunningRoc,
    RunningSample,
    check_known_labels,
    compute_probabilities,
    compute_r_squared,
    find_middle_level,
)
from streamsvm.diagnostics.subgroups import SubgroupStatistics
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import find_owner_regions
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.predictor import Predictor

_MAX_SAMPLED_ROWS = 4000
_MAX_SAMPLED_VALUES = 1 << 20
_PROBABILITY_BINS = 10
_MIN_PROBABILITY = np.finfo(np.float64).eps  # as in scikit-learn's log loss


class Evaluation:
    """Streamed statistics. `sample` holds features, targets and predictions; classes are indices into `classes_`."""

    error_name: str

    def __init__(self, model: Model) -> None:
        self.model, self.n_rows = model, 0
        self.sample = RunningSample(min(_MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES // model.schema.n_features))
        self.region_errors = RunningGroups(len(model.summaries))
        self._moments: dict[str, RunningMoments] = defaultdict(RunningMoments)
        self._actual, self._predicted = RunningMoments(), RunningMoments()
        self.subgroups: SubgroupStatistics | None = None

    @property
    def has_totals(self) -> bool:
        """Whether actual and predicted values can be summed: a regressor's, or the positives of two classes."""
        return self.model.classes is None or len(self.model.classes) == 2

    def add_batch(self, X: np.ndarray, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> None:
        scores, regions = np.hsplit(outputs, [self.model.n_outputs])
        targets, predicted, errors = self._update_metrics(targets, scores, weights)
        self.sample.add(weights, X, targets, predicted)
        for partition in regions.T.astype(np.intp):
            self.region_errors.add(partition, errors, weights)
        means = predicted if self.model.classes is None else compute_probabilities(scores)[:, 1]
        self._actual.add(targets, weights)
        self._predicted.add(means, weights)
        if self.subgroups:
            self.subgroups.add_batch(errors, targets, means, weights)
        self.n_rows += len(X)

    def metrics(self) -> dict[str, float]:
        """Return the row count and the weighted metrics by name; `evaluate` lists them."""
        metrics = {"rows": self.n_rows} | {name: moments.mean for name, moments in self._moments.items()}
        if self.has_totals and self._actual.mean:
            metrics["predicted_over_actual"] = self._predicted.mean / self._actual.mean
        return metrics

    def _update_metrics(self, targets: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Update the metrics, and return each row's target, prediction and error."""
        raise NotImplementedError


class RegressionEvaluation(Evaluation):
    error_name = "mean absolute error"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._squared_errors = RunningMoments()

    def _update_metrics(self, targets: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        levels, residuals = self.model.levels, targets[:, None] - scores
        middle_index = find_middle_level(levels)
        errors = np.abs(residuals[:, middle_index])
        self._squared_errors.add(np.square(errors), weights)
        self._moments["mae"].add(errors, weights)
        if self.model.loss.name == "pinball":
            for tau, residual in dict(zip(levels, residuals.T, strict=True)).items():
                self._moments[f"pinball_loss_{tau}"].add(residual * (tau - (residual < 0)), weights)
                self._moments[f"share_below_{tau}"].add(residual <= 0, weights)
            if len(levels) > 1:
                self._moments["coverage"].add((residuals.min(axis=1) <= 0) & (residuals.max(axis=1) >= 0), weights)
        return targets.astype(np.float64), scores[:, middle_index], errors

    def metrics(self) -> dict[str, float]:
        mean_squared_error = self._squared_errors.mean
        return {
            "rows": self.n_rows,
            "r2": compute_r_squared(mean_squared_error, self._actual.variance),
            "rmse": mean_squared_error**0.5,
            "constant_rmse": self._actual.variance**0.5,
        } | (super().metrics())


class MultiTargetEvaluation(Evaluation):
    """It has metrics only, each with its target's name as a suffix."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._by_target = {name: RegressionEvaluation(model) for name in model.target_names}

    def add_batch(self, X: np.ndarray, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> None:
        for evaluation, column, scores in zip(self._by_target.values(), targets.T, outputs.T, strict=False):
            evaluation._update_metrics(column, scores[:, None], weights)
            evaluation._actual.add(column, weights)
            evaluation._predicted.add(scores, weights)
        self.n_rows += len(X)

    def metrics(self) -> dict[str, float]:
        metrics = {name: evaluation.metrics() for name, evaluation in self._by_target.items()}
        return {"rows": self.n_rows, "r2": float(np.mean([values["r2"] for values in metrics.values()]))} | {
            f"{key}_{name}": value for name, values in metrics.items() for key, value in values.items() if key != "rows"
        }


class ClassEvaluation(Evaluation):
    """For multiclass models, the ROC curve is micro-averaged and calibration uses the predicted class."""

    error_name = "misclassification rate"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.classes is not None
        self.classes, self.is_binary = model.classes, model.n_outputs == 1
        self.roc = RunningRoc()
        self.predicted_probabilities, self.observed_frequencies = (
            RunningGroups(_PROBABILITY_BINS),
            RunningGroups(_PROBABILITY_BINS),
        )
        self.confusion = np.zeros((len(self.classes) + 1, len(self.classes)))  # the last row is for unknown labels

    def _update_metrics(self, targets: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        matches, probabilities = targets[:, None] == self.classes, compute_probabilities(scores)
        is_known = matches.any(axis=1)
        codes, predicted = np.where(is_known, matches.argmax(axis=1), len(self.classes)), probabilities.argmax(axis=1)
        is_correct = codes == predicted
        self._moments["accuracy"].add(is_correct, weights)
        self._moments["log_loss"].add(-np.log(probabilities.sum(axis=1, where=matches).clip(_MIN_PROBABILITY)), weights)
        np.add.at(self.confusion, (codes, predicted), weights)
        if self.is_binary:
            check_known_labels(targets, self.classes)
            self.roc.add(scores[:, 0], matches[:, 1], weights)
            confidences, outcomes = probabilities[:, 1], matches[:, 1]
        else:
            self.roc.add(logit(probabilities), matches, weights[:, None])
            confidences, outcomes = probabilities.max(axis=1), is_correct
        bins = np.minimum(confidences * _PROBABILITY_BINS, _PROBABILITY_BINS - 1).astype(np.intp)
        self.predicted_probabilities.add(bins, confidences, weights)
        self.observed_frequencies.add(bins, outcomes, weights)
        return codes, predicted, ~is_correct

    def metrics(self) -> dict[str, float]:
        metrics, frequencies = super().metrics(), self.confusion.sum(axis=1) / self.confusion.sum()
        known_frequencies, unknown_frequency = frequencies[:-1], frequencies[-1]
        metrics["constant_accuracy"] = float(known_frequencies.max())
        metrics["constant_log_loss"] = float(  # as in log_loss, an unknown label has the minimum probability
            entr(known_frequencies).sum() - entr(known_frequencies.sum()) - unknown_frequency * np.log(_MIN_PROBABILITY)
        )
        if self.roc.has_both_classes:
            metrics |= {"auc": self.roc.area(), "average_precision": self.roc.compute_average_precision()}
        return metrics


def _compute_scores_and_owners(predictor: Predictor, points: np.ndarray) -> np.ndarray:
    return np.column_stack([predictor.compute_scores(points), find_owner_regions(predictor.model, points)])


def evaluate(
    model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, by: str | int | None = None
) -> Evaluation:
    """Compute a fitted model's weighted metrics in one pass over labelled rows.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    X : array-like, data frame, source or path
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    by : str or int, optional
        A column of `X`, by name or index, for whose subgroups the error is computed. It need not be a feature. A column
        of over 30 distinct numbers or times is split at its deciles; of other columns, the 30 most frequent values are
        listed. It takes further passes over `X`.

    Returns
    -------
    Evaluation
        Its `metrics()` method returns a dict with the row count `rows`. A classifier adds `accuracy`, `log_loss`,
        `auc` and `average_precision` (micro-averaged one-vs-rest for more than two classes). A regressor adds `r2`,
        `rmse` and `mae`, for the level nearest to 0.5. The pinball loss also adds `pinball_loss_τ` and
        `share_below_τ` for each level τ, and the `coverage` of the interval between the outermost levels.
        `constant_rmse`, `constant_accuracy` and `constant_log_loss` are those of the best constant for these rows.
        `predicted_over_actual` is the ratio of the totals of a target or of `classes_[1]`, unless the actual is 0.
        Several targets give the mean `r2`, and each metric with each target's name as a suffix.
        With `by`, `subgroups.list_subgroups()` returns each subgroup's label, row count, error and means.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import evaluate
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> metrics = evaluate(model, X, y).metrics()
    >>> metrics["accuracy"] > metrics["constant_accuracy"]
    True
    """
    predictor = model._fitted_predictor
    if predictor.model.loss.name == ONE_CLASS_LOSS_NAME:
        raise ValueError("A one-class model has no target to evaluate: compare decision_function(X) with your labels")
    regression_class = MultiTargetEvaluation if predictor.model.target_names else RegressionEvaluation
    evaluation = (regression_class if predictor.model.classes is None else ClassEvaluation)(predictor.model)
    if by is not None:
        predictor.model.check_single_target("by")
        X, y, sample_weight = model._create_source(X, y, sample_weight, need_target=True), None, None
        evaluation.subgroups = SubgroupStatistics(X.drop_unlabelled_rows(), by)
    for batch in model._iter_labelled_batches(X, y, sample_weight, partial(_compute_scores_and_owners, predictor)):
        evaluation.add_batch(*batch)
    return evaluation
