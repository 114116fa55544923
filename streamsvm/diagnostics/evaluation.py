"""One pass over labelled rows, in fixed memory, that accumulates the statistics for metrics and plots."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy.special import entr, logit

from streamsvm._utils.metrics import (
    RunningGini,
    RunningGroups,
    RunningMoments,
    RunningRoc,
    RunningSample,
    check_known_labels,
    compute_probabilities,
    compute_r_squared,
    encode_labels,
    find_middle_level,
)
from streamsvm.diagnostics.docstrings import expand_docstring
from streamsvm.diagnostics.subgroups import SubgroupAssignment, SubgroupStatistics
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import find_owner_regions
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.predictor import Predictor
from streamsvm.svm.tweedie import compute_half_deviances

_MAX_SAMPLED_ROWS = 4000
_MAX_SAMPLED_VALUES = 1 << 20
_PROBABILITY_BINS = 10
_MIN_PROBABILITY = np.finfo(np.float64).eps  # as in scikit-learn's log loss
_DEFAULT_COVERAGE = 0.9

type LabelledRows = tuple[Any, Any, Any]  # X, y and sample_weight


class Evaluation:
    """The streamed statistics of one target."""

    error_name: str
    subgroups: SubgroupStatistics | None = None
    base_model: Evaluation | None = None  # the metrics of the base model's own predictions

    def __init__(self, model: Model, target_index: int, sample: RunningSample) -> None:
        self.model, self.target_index, self._sample, self.n_rows = model, target_index, sample, 0
        self.has_totals = model.classes is None or len(model.classes) == 2  # of the target, or of the positives
        self.region_errors = RunningGroups(len(model.regions.summaries))
        self._moments: dict[str, RunningMoments] = defaultdict(RunningMoments)
        self._actual, self._predicted = RunningMoments(), RunningMoments()

    def get_sample(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the features, targets and predicted means of some rows. Classes are indices into `classes_`."""
        X, y_true, predicted = self._sample.arrays
        return X, y_true[:, self.target_index], predicted[:, self.target_index]

    def add_scores(self, y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Update the metrics, and return each row's error, numeric target and predicted mean."""
        errors, y_true, predicted = self._update_metrics(y_true, scores, weights)
        self._actual.add(y_true, weights)
        self._predicted.add(predicted, weights)
        self.n_rows += len(weights)
        return errors, y_true, predicted

    def add_intervals(self, y_true: np.ndarray, bounds: np.ndarray, weights: np.ndarray, coverage: float) -> None:
        self._moments[f"interval_coverage_{coverage}"].add((bounds[:, 0] <= y_true) & (y_true <= bounds[:, 1]), weights)
        self._moments[f"interval_width_{coverage}"].add(bounds[:, 1] - bounds[:, 0], weights)

    def metrics(self) -> dict[str, float]:
        """Return the row count and the weighted metrics by name; `evaluate` lists them."""
        metrics = {"rows": self.n_rows} | {name: moments.mean for name, moments in self._moments.items()}
        if self.has_totals and self._actual.mean:
            metrics["predicted_over_actual"] = self._predicted.mean / self._actual.mean
        return metrics

    def _update_metrics(self, y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        raise NotImplementedError


class RegressionEvaluation(Evaluation):
    error_name = "mean absolute error"

    def __init__(self, model: Model, target_index: int, sample: RunningSample) -> None:
        super().__init__(model, target_index, sample)
        self._squared_errors, self._reference_deviances = RunningMoments(), RunningMoments()
        self._gini, self._has_negative_target = RunningGini(), False
        self._reference = 1 / model.target_scales.factors[0]  # a constant of the target's size

    def _compute_deviances(self, y_true: np.ndarray, means: np.ndarray | float) -> np.ndarray:
        """NaN where a target is outside the range of the loss."""
        power = 2 - self.model.loss.error_degree
        deviances = 2 * compute_half_deviances(power, y_true.clip(min=0), np.log(np.atleast_1d(means)))
        return np.where(y_true > 0 if power == 2 else y_true >= 0, deviances, np.nan)

    def _update_metrics(self, y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        model, y_true = self.model, y_true.astype(np.float64)
        predicted = scores[:, get_output_index(model, self.target_index)]
        errors = np.abs(y_true - predicted)
        self._squared_errors.add(np.square(errors), weights)
        self._moments["mae"].add(errors, weights)
        self._has_negative_target |= bool(((y_true < 0) & (weights > 0)).any())
        if not self._has_negative_target:
            self._gini.add(predicted, y_true, weights)
        if model.loss.link.is_multiplicative:
            self._moments["deviance"].add(self._compute_deviances(y_true, predicted), weights)
            self._reference_deviances.add(self._compute_deviances(y_true, self._reference), weights)
        if model.loss.name == "pinball":
            residuals = y_true[:, None] - scores
            for tau, residual in dict(zip(model.levels, residuals.T, strict=True)).items():
                self._moments[f"pinball_loss_{tau}"].add(residual * (tau - (residual < 0)), weights)
                self._moments[f"share_below_{tau}"].add(residual <= 0, weights)
            if len(model.levels) > 1:
                self._moments["coverage"].add((residuals.min(axis=1) <= 0) & (residuals.max(axis=1) >= 0), weights)
        return errors, y_true, predicted

    def metrics(self) -> dict[str, float]:
        mean_squared_error, mean, variance = self._squared_errors.mean, self._actual.mean, self._actual.variance
        metrics = {"rows": self.n_rows, "r2": compute_r_squared(mean_squared_error, variance)}
        metrics |= {"rmse": mean_squared_error**0.5, "constant_rmse": variance**0.5} | super().metrics()
        if "deviance" in metrics:  # a Bregman divergence splits at the mean, as the squared error does
            excess = self._compute_deviances(np.array([mean]), self._reference).item()
            metrics["constant_deviance"] = max(self._reference_deviances.mean - excess, 0.0)
        if mean > 0 and not self._has_negative_target:
            metrics["gini"] = self._gini.compute_index()
        return metrics


class ClassEvaluation(Evaluation):
    """For multiclass models, the ROC curve is micro-averaged and calibration uses the predicted class."""

    error_name = "misclassification rate"

    def __init__(self, model: Model, target_index: int, sample: RunningSample) -> None:
        super().__init__(model, target_index, sample)
        assert model.classes is not None
        self.classes, self.is_binary, self.roc = model.classes, model.n_outputs == 1, RunningRoc()
        self.predicted_probabilities = RunningGroups(_PROBABILITY_BINS)
        self.observed_frequencies = RunningGroups(_PROBABILITY_BINS)
        self.confusion = np.zeros((len(self.classes) + 1, len(self.classes)))  # the last row is for unknown labels

    def _update_metrics(self, y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        codes, probabilities = encode_labels(y_true, self.classes), compute_probabilities(scores)
        matches, predicted = codes[:, None] == np.arange(len(self.classes)), probabilities.argmax(axis=1)
        is_correct = codes == predicted
        self._moments["accuracy"].add(is_correct, weights)
        self._moments["log_loss"].add(-np.log(probabilities.sum(axis=1, where=matches).clip(_MIN_PROBABILITY)), weights)
        np.add.at(self.confusion, (codes, predicted), weights)
        if self.is_binary:
            check_known_labels(y_true, self.classes)
            self.roc.add(scores[:, 0], matches[:, 1], weights)
            confidences, outcomes = probabilities[:, 1], matches[:, 1]
        else:
            self.roc.add(logit(probabilities), matches, weights[:, None])
            confidences, outcomes = probabilities.max(axis=1), is_correct
        bins = np.minimum(confidences * _PROBABILITY_BINS, _PROBABILITY_BINS - 1).astype(np.intp)
        self.predicted_probabilities.add(bins, confidences, weights)
        self.observed_frequencies.add(bins, outcomes, weights)
        return ~is_correct, codes, probabilities[:, 1]

    def metrics(self) -> dict[str, float]:
        metrics, frequencies = super().metrics(), self.confusion.sum(axis=1) / self.confusion.sum()
        known_frequencies, unknown_frequency = frequencies[:-1], frequencies[-1]
        metrics["constant_accuracy"] = float(known_frequencies.max())
        metrics["constant_log_loss"] = float(  # as in log_loss, an unknown label has the minimum probability
            entr(known_frequencies).sum() - entr(known_frequencies.sum()) - unknown_frequency * np.log(_MIN_PROBABILITY)
        )
        if self.roc.has_both_classes:
            metrics |= {"auc": (area := self.roc.area()), "average_precision": self.roc.compute_average_precision()}
            metrics |= {"gini": 2 * area - 1} if self.is_binary else {}
        return metrics


class MultiOutputEvaluation:
    def __init__(self, evaluations: list[Evaluation]) -> None:
        self.n_rows = evaluations[0].n_rows
        self.by_target = dict(zip(evaluations[0].model.target_names, evaluations, strict=True))

    def metrics(self) -> dict[str, float]:
        """Return the row count, the mean R², and each target's metrics with its name as a suffix."""
        metrics = {name: evaluation.metrics() for name, evaluation in self.by_target.items()}
        return {"rows": self.n_rows, "r2": float(np.mean([values["r2"] for values in metrics.values()]))} | {
            f"{key}_{name}": value for name, values in metrics.items() for key, value in values.items() if key != "rows"
        }


def get_output_index(model: Model, target_index: int) -> int:
    """Return a regressor's output for a target, which of several quantiles is that nearest to the median."""
    return target_index if model.target_names else find_middle_level(model.levels)


def get_target_name(model: Model, target_index: int) -> str:
    return model.target_names[target_index] if model.target_names else model.provenance.target or "y"


def _resolve_coverage(model: Model, coverage: Any) -> float | None:
    if coverage == "auto":
        with suppress(ValueError):
            return _resolve_coverage(model, _DEFAULT_COVERAGE)
    elif coverage is not None:
        if model.classes is not None:
            raise ValueError(f"coverage={coverage!r} applies to a regressor's intervals, and this is a classifier")
        model.intervals.find_quantiles(coverage)
        return float(coverage)
    return None


def _compute_outputs(predictor: Predictor, coverage: float | None, with_base_model: bool, X: np.ndarray) -> np.ndarray:
    """Return a record for each row. Fields that were not requested have no columns."""
    model, empty = predictor.model, np.empty((len(X), 0))
    base_scores = predictor.compute_base_scores(X, model.base_model) if with_base_model else empty.T
    outputs = {
        "scores": predictor.compute_scores(X),
        "base": predictor.decode_scores(base_scores) if with_base_model and model.classes is None else base_scores.T,
        "intervals": predictor.compute_intervals(X, coverage) if coverage else empty,
        "regions": find_owner_regions(predictor, X).reshape(len(X), -1),
    }
    return np.rec.fromarrays([*outputs.values()], [(key, part.dtype, part.shape[1:]) for key, part in outputs.items()])


def evaluate_targets(
    estimator: StreamSVM, rows: LabelledRows, by: Any = None, coverage: Any = None, with_base_model: bool = False
) -> list[Evaluation]:
    model = estimator._fitted_predictor.model
    if model.loss.name == ONE_CLASS_LOSS_NAME:
        raise ValueError("A one-class model has no target to evaluate: compare decision_function(X) with your labels")
    coverage, target_count = _resolve_coverage(model, coverage), max(len(model.target_names), 1)
    # Without a gate, the base model is the whole model, or is of format 2 and holds only its weighted part.
    with_base_model &= model.combination.gate.size > 0 and model.combination.uses_regions
    sample = RunningSample(min(_MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES // (model.schema.n_features + 2 * target_count)))
    evaluation_class = RegressionEvaluation if model.classes is None else ClassEvaluation
    evaluations: list[Evaluation] = [evaluation_class(model, index, sample) for index in range(target_count)]
    source = estimator._create_source(*rows, need_target=True)
    assignment = None if by is None else SubgroupAssignment(source.drop_unlabelled_rows(), by)
    for evaluation in evaluations:
        evaluation.subgroups = SubgroupStatistics(assignment) if assignment else None
        evaluation.base_model = evaluation_class(model, evaluation.target_index, sample) if with_base_model else None
    infer = partial(_compute_outputs, estimator._fitted_predictor, coverage, with_base_model)
    for X, y_true, outputs, weights in estimator._iter_labelled_batches(source, None, None, infer):
        groups, columns = assignment.take_groups(weights) if assignment else np.empty(0), []
        for evaluation, y in zip(evaluations, y_true.reshape(len(X), -1).T, strict=True):
            errors, actual, predicted = evaluation.add_scores(y, outputs["scores"], weights)
            columns.append((actual, predicted))
            for regions in outputs["regions"].T:
                evaluation.region_errors.add(regions, errors, weights)
            if coverage:
                evaluation.add_intervals(y, outputs["intervals"][:, evaluation.target_index], weights, coverage)
            if evaluation.subgroups:
                evaluation.subgroups.add_batch(groups, (errors, actual, predicted), weights)
            if evaluation.base_model:
                evaluation.base_model.add_scores(y, outputs["base"], weights)
        sample.add(weights, X, *np.transpose(columns, (1, 2, 0)))
    return evaluations


@expand_docstring
def evaluate(
    model: StreamSVM,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    by: str | int | None = None,
    coverage: float | str | None = "auto",
) -> Evaluation | MultiOutputEvaluation:
    """Compute a fitted model's weighted metrics in one pass over labelled rows.

    A classifier's weights may be negative, if each class's total is positive. The metrics are then of net densities.

    Parameters
    ----------
    $model
    $rows
    $evaluation_options

    Returns
    -------
    Evaluation or MultiOutputEvaluation
        Its `metrics()` method returns a dict with the row count `rows`, and:

        - A classifier's `accuracy`, `log_loss`, `auc` and `average_precision` (micro-averaged one-vs-rest for more
          than two classes). For two classes, `gini` is ``2·auc − 1``.
        - A regressor's `r2`, `rmse` and `mae`, for the level nearest to 0.5. If no target is negative, `gini` is
          1 − 2·(area under the Lorenz curve of the weighted target against the weight, ordered by the prediction).
        - For "poisson", "gamma" and "tweedie", the mean `deviance`; NaN if a target is outside the range of the loss.
        - For "pinball", `pinball_loss_τ` and `share_below_τ` for each level τ, and the `coverage` of the interval
          between the outermost levels.
        - `interval_coverage_c` and the mean `interval_width_c` of `predict_interval` at the coverage c.
        - `constant_rmse`, `constant_deviance`, `constant_accuracy` and `constant_log_loss`, of the best constant.
        - `predicted_over_actual`, the ratio of the totals of a target or of `classes_[1]`, unless the actual is 0.

        With `by`, `subgroups.list_subgroups()` returns each subgroup's label, row count, error and means.
        A multi-output model gives the mean `r2`, and each metric with each target's name as a suffix. Its
        `by_target` maps each name to that target's evaluation.

    $classifier_example
    >>> metrics = diagnostics.evaluate(model, X, y).metrics()
    >>> metrics["accuracy"] > metrics["constant_accuracy"]
    True
    """
    evaluations = evaluate_targets(model, (X, y, sample_weight), by, coverage)
    return evaluations[0] if len(evaluations) == 1 else MultiOutputEvaluation(evaluations)
