"""Plots of a fitted model. Each accepts rows as `score` does, streams them, and returns its axes."""

# Deferred evaluation of Axes, which is not imported at run time, would make inspect.signature raise NameError.
from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from streamsvm._utils.optional_imports import import_optional
from streamsvm.diagnostics import charts
from streamsvm.diagnostics.docstrings import expand_docstring
from streamsvm.diagnostics.evaluation import ClassEvaluation, Evaluation, LabelledRows, evaluate_targets
from streamsvm.diagnostics.figures import get_or_create_axes
from streamsvm.diagnostics.slices import draw_regions, resolve_features
from streamsvm.estimators.base import StreamSVM

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@expand_docstring
def plot_regions(
    model: StreamSVM,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    features: Sequence[str | int] | str | int | None = None,
    target: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the prediction and the region boundaries over one or two numeric features.

    Other features are fixed at their median or most frequent category, so the plotted sample of `X`, which is
    optional, need not lie on the prediction.

    Parameters
    ----------
    $model
    $rows
    $features
    $target
    $axes

    $classifier_example
    >>> diagnostics.plot_regions(model, X, y).get_xlabel()
    'x0'
    """
    feature_indices, target_index = resolve_features(model, features), _find_target_index(model, target)
    evaluation = None if X is None else _evaluate_for_plot(model, (X, y, sample_weight), target)
    return draw_regions(get_or_create_axes(ax), model, feature_indices, target_index, evaluation)


@expand_docstring
def plot_importances(model: StreamSVM, *, ax: Axes | None = None) -> Axes:
    """Plot the 20 largest values of `feature_importances_`.

    Parameters
    ----------
    $model
    $axes

    $classifier_example
    >>> diagnostics.plot_importances(model).get_title("left")
    'Feature importances'
    """
    return charts.draw_importances(get_or_create_axes(ax), model)


@expand_docstring
def plot_region_sizes(model: StreamSVM, *, ax: Axes | None = None) -> Axes:
    """Plot the distributions of the regions' owned rows, training rows and support vectors.

    Parameters
    ----------
    $model
    $axes

    $classifier_example
    >>> diagnostics.plot_region_sizes(model).get_xlabel()
    'rows'
    """
    return charts.draw_region_sizes(get_or_create_axes(ax), model)


@expand_docstring
def plot_region_errors(
    model: StreamSVM,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    target: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each region's error on the rows of `X` that it owns against its size.

    Without `X`, plot its `validation_loss`; this raises ValueError if no region held out rows.

    Parameters
    ----------
    $model
    $rows
    $target
    $axes

    $classifier_example
    >>> diagnostics.plot_region_errors(model, X, y).get_ylabel()
    'misclassification rate'
    """
    if X is None and not charts.has_validation_losses(model):
        raise ValueError("No region of this model held rows out for validation: pass test rows as X")
    evaluation = None if X is None else _evaluate_for_plot(model, (X, y, sample_weight), target)
    return charts.draw_region_errors(get_or_create_axes(ax), model, evaluation)


@expand_docstring
def plot_roc(model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot a classifier's ROC curve. For more than two classes, it is the micro-average of one-vs-rest.

    Parameters
    ----------
    $model
    $rows
    $axes

    $classifier_example
    >>> diagnostics.plot_roc(model, X, y).get_xlabel()
    'false-positive rate'
    """
    evaluation = _evaluate_classifier(model, (X, y, sample_weight))
    return charts.draw_roc(get_or_create_axes(ax), evaluation)


@expand_docstring
def plot_calibration(
    model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot observed frequency against a classifier's probability; for more than two classes, of the predicted class.

    Parameters
    ----------
    $model
    $rows
    $axes

    $classifier_example
    >>> diagnostics.plot_calibration(model, X, y).get_xlabel()
    'probability of 1'
    """
    evaluation = _evaluate_classifier(model, (X, y, sample_weight))
    return charts.draw_calibration(get_or_create_axes(ax), evaluation)


@expand_docstring
def plot_predictions(
    model: StreamSVM,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    target: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot actual against predicted targets: a sample for regression, a confusion matrix for classification.

    Parameters
    ----------
    $model
    $rows
    $target
    $axes

    $classifier_example
    >>> diagnostics.plot_predictions(model, X, y).get_xlabel()
    'predicted class'
    """
    evaluation = _evaluate_for_plot(model, (X, y, sample_weight), target)
    return charts.draw_predictions(get_or_create_axes(ax), evaluation)


def _find_target_index(model: StreamSVM, target: str | None) -> int:
    names = model._fitted_predictor.model.target_names
    if target is not None and target not in names:
        raise ValueError(f"target must be None or a name of a multi-output model, {list(names)}; got {target!r}")
    return 0 if target is None else names.index(target)


def _evaluate_for_plot(model: StreamSVM, rows: LabelledRows, target: str | None = None) -> Evaluation:
    import_optional("matplotlib", "Plotting")  # fail before the pass over the data
    target_index = _find_target_index(model, target)
    return evaluate_targets(model, rows)[target_index]


def _evaluate_classifier(model: StreamSVM, rows: LabelledRows) -> ClassEvaluation:
    if model._fitted_predictor.model.classes is None:
        raise ValueError("This plot needs a classifier")
    evaluation = _evaluate_for_plot(model, rows)
    assert isinstance(evaluation, ClassEvaluation)
    return evaluation
