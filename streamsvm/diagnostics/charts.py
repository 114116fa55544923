"""Draw feature importances, region statistics and evaluation results on given axes."""

from typing import TYPE_CHECKING

import numpy as np

from streamsvm.diagnostics import figures
from streamsvm.diagnostics.evaluation import ClassEvaluation, Evaluation, get_target_name
from streamsvm.diagnostics.figures import BLUE, GREY, LITERAL_TEXT, ORANGE, label_axes, truncate_text
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.inspection import get_feature_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 20
_MAX_CLASSES_SHOWN = 30
_MAX_ANNOTATED_CLASSES = 10


def draw_importances(ax: Axes, estimator: StreamSVM) -> Axes:
    fractions = estimator._importances
    top_indices = np.argsort(-fractions, kind="stable")[:_MAX_BARS]
    ax.barh(range(len(top_indices)), fractions[top_indices], color=BLUE)
    names = [truncate_text(get_feature_name(estimator._fitted_predictor.model, k)) for k in top_indices]
    ax.set_yticks(range(len(names)), names, **LITERAL_TEXT)
    ax.set_ylim(max(len(top_indices), 5) - 0.5, -0.5)
    title_suffix = f", the first {len(top_indices)} of {len(fractions):,}" * (len(top_indices) < len(fractions))
    return label_axes(ax, f"Feature importances{title_suffix}", "fraction of the change in predictions", "")


def draw_region_sizes(ax: Axes, estimator: StreamSVM) -> Axes:
    regions = estimator.regions_
    ax.ecdf(regions["n_rows"], color=GREY, alpha=0.5, linewidth=4, label="rows trained on")
    ax.ecdf(regions["n_owned"], color=BLUE, label="rows owned")
    ax.ecdf(regions["n_support"], color=ORANGE, label="support vectors")
    ax.set_xlim(0, 1.05 * regions["n_rows"].max())
    ax.legend(loc="lower right")
    title = f"Sizes of {len(regions):,} region{'s' * (len(regions) > 1)}"
    return label_axes(ax, title, "rows", "fraction of regions with at most this many")


def has_validation_losses(estimator: StreamSVM) -> bool:
    return bool(np.isfinite(estimator.regions_["validation_loss"]).any())


def draw_region_errors(ax: Axes, estimator: StreamSVM, evaluation: Evaluation | None) -> Axes:
    regions = estimator.regions_
    errors = evaluation.region_errors.means if evaluation else regions["validation_loss"]
    is_finite = np.isfinite(errors)
    sizes, errors, marker_size = (
        regions["n_owned"][is_finite],
        errors[is_finite],
        np.clip(4000 / is_finite.sum(), 6, 40),
    )
    ax.scatter(sizes, errors, marker_size, BLUE, alpha=0.6, linewidths=0, rasterized=True)
    if evaluation:  # this includes the regions of negative net weight, which have no mean
        mean = evaluation.region_errors.sums.sum() / evaluation.region_errors.weights.sum()
    else:
        mean = np.average(errors, weights=regions["weight"][is_finite])
    ax.axhline(mean, color=ORANGE, linewidth=1.2, label=f"over all rows: {mean:.3g}")
    if errors.max() > 20 * (median_error := np.median(errors)) > 0:
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(median_error)))
    ax.set_xlim(0, 1.05 * regions["n_owned"].max())
    ax.set_ylim(min(errors.min(), 0) - 0.05 * abs(mean), 1.25 * max(errors.max(), 0) or 1)
    ax.legend()
    title_suffix = f", for {is_finite.sum():,} of {len(regions):,} regions" * (not is_finite.all())
    title = f"{'Error' if evaluation else 'Validation loss'} by region{title_suffix}"
    return label_axes(ax, title, "training rows owned", evaluation.error_name if evaluation else "held-out loss")


def _draw_diagonal(ax: Axes, low: float, high: float) -> None:
    ax.plot([low, high], [low, high], color=GREY, linewidth=0.8, linestyle="--")
    ax.set(xlim=(low, high), ylim=(low, high))


def draw_roc(ax: Axes, evaluation: ClassEvaluation) -> Axes:
    fpr, tpr, _ = evaluation.roc.curve()
    ax.plot(fpr, tpr, color=BLUE, label=f"area {evaluation.roc.area():.4f}")
    _draw_diagonal(ax, -0.01, 1.01)
    ax.legend(loc="lower right")
    description = _describe_positive_class(evaluation)
    return label_axes(ax, f"ROC curve {description}", "false-positive rate", "true-positive rate")


def draw_precision_recall(ax: Axes, evaluation: ClassEvaluation) -> Axes:
    precision, recall = evaluation.roc.compute_precision_recall()
    label = f"average precision {evaluation.roc.compute_average_precision():.4f}"
    ax.step(np.append(0, recall), np.append(precision[0], precision), where="pre", color=BLUE, label=label)
    ax.axhline(precision[-1], color=GREY, linewidth=0.8, linestyle="--")
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    ax.legend(loc="lower left")
    return label_axes(ax, f"Precision-recall curve {_describe_positive_class(evaluation)}", "recall", "precision")


def _describe_positive_class(evaluation: ClassEvaluation) -> str:
    if evaluation.is_binary:
        return f"for {truncate_text(evaluation.classes[1])}"
    return "of each class against the rest, pooled"


def draw_calibration(ax: Axes, evaluation: ClassEvaluation) -> Axes:
    weights = evaluation.predicted_probabilities.weights
    points = np.array([evaluation.predicted_probabilities.means, evaluation.observed_frequencies.means])
    edges = np.linspace(0, 1, len(weights) + 1)
    ax.stairs(weights / weights.sum(), edges, fill=True, color=GREY, alpha=0.25, label="fraction of all rows")
    ax.plot(*points[:, np.isfinite(points[0])], "o-", color=BLUE, label="observed frequency")
    _draw_diagonal(ax, -0.02, 1.02)
    ax.legend(loc="upper left")
    description = truncate_text(evaluation.classes[1]) if evaluation.is_binary else "the predicted class"
    return label_axes(ax, "Calibration", f"probability of {description}", "fraction")


def draw_predictions(ax: Axes, evaluation: Evaluation) -> Axes:
    if isinstance(evaluation, ClassEvaluation):
        return _draw_confusion(ax, evaluation)
    _, targets, predicted = evaluation.get_sample()
    ax.scatter(predicted, targets, 6, BLUE, alpha=0.3, linewidths=0, rasterized=True)
    low, high = figures.compute_robust_range(np.append(targets, predicted))
    _draw_diagonal(ax, low, high)
    visible_count = np.count_nonzero((np.minimum(targets, predicted) >= low) & (np.maximum(targets, predicted) <= high))
    name = truncate_text(get_target_name(evaluation.model, evaluation.target_index))
    title = f"Predicted and actual, {visible_count:,} of {evaluation.n_rows:,} rows"
    return label_axes(ax, title, f"predicted {name}", f"actual {name}")


def _draw_confusion(ax: Axes, evaluation: ClassEvaluation) -> Axes:
    totals = evaluation.confusion[:-1].sum(axis=1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:_MAX_CLASSES_SHOWN])
    fractions = evaluation.confusion[np.ix_(shown, shown)] / np.where(totals > 0, totals, np.nan)[shown, None]
    image = ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="fraction of the actual class")
    names = [truncate_text(name, 16) for name in evaluation.classes[shown]]
    is_annotated = len(shown) <= _MAX_ANNOTATED_CLASSES
    style = {"fontsize": 10 if is_annotated else 7, **LITERAL_TEXT}
    ax.set_xticks(range(len(names)), names, rotation=90 * (len(names) * max(map(len, names)) > 36), **style)
    ax.set_yticks(range(len(names)), names, **style)
    for row, column in np.argwhere(is_annotated & (fractions >= 0.005)):
        color = "w" if fractions[row, column] > 0.5 else "k"
        ax.text(column, row, f"{fractions[row, column]:.0%}", ha="center", va="center", fontsize=8, color=color)
    title_suffix = f", the {len(shown)} most frequent classes" * (len(shown) < len(totals))
    return label_axes(ax, f"Predicted and actual{title_suffix}", "predicted class", "actual class")
