"""Plots of a fitted model. Each accepts rows as `score` does, streams them, and returns its axes."""

# Deferred evaluation of Axes, which is not imported at run time, would make inspect.signature raise NameError.
from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from streamsvm._utils.optional_imports import import_optional
from streamsvm.diagnostics import charts
from streamsvm.diagnostics.evaluation import ClassEvaluation, Evaluation, evaluate
from streamsvm.diagnostics.figures import get_or_create_axes
from streamsvm.diagnostics.slices import draw_regions, resolve_features
from streamsvm.estimators.base import StreamSVM

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_regions(
    model: StreamSVM,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    features: Sequence[str | int] | str | int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the prediction and the region boundaries over one or two numeric features.

    Other features are fixed at their median or most frequent category, so the plotted sample of `X` need not lie on
    the prediction.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    X : array-like, data frame, source or path, optional
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    features : str, int or sequence of them, optional
        One or two numeric features, by name or index. By default, the two most important.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_regions
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_regions(model, X, y).get_xlabel()
    'x0'
    """
    feature_indices = resolve_features(model, features)
    evaluation = None if X is None else _evaluate_for_plot(model, X, y, sample_weight)
    return draw_regions(get_or_create_axes(ax), model, feature_indices, evaluation)


def plot_importances(model: StreamSVM, *, ax: Axes | None = None) -> Axes:
    """Plot the 20 largest values of `feature_importances_`.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_importances
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_importances(model).get_title("left")
    'Feature importances'
    """
    return charts.draw_importances(get_or_create_axes(ax), model)


def plot_region_sizes(model: StreamSVM, *, ax: Axes | None = None) -> Axes:
    """Plot the distributions of the regions' owned rows, training rows and support vectors.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_region_sizes
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_region_sizes(model).get_xlabel()
    'rows'
    """
    return charts.draw_region_sizes(get_or_create_axes(ax), model)


def plot_region_errors(
    model: StreamSVM, X: Any = None, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot each region's error on the rows of `X` that it owns against its size.

    Without `X`, plot its `validation_loss`; this raises ValueError if no region held out rows.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    X : array-like, data frame, source or path, optional
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_region_errors
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_region_errors(model, X, y).get_ylabel()
    'misclassification rate'
    """
    if X is None and not charts.has_validation_losses(model):
        raise ValueError("No region of this model held rows out for validation: pass test rows as X")
    evaluation = None if X is None else _evaluate_for_plot(model, X, y, sample_weight)
    return charts.draw_region_errors(get_or_create_axes(ax), model, evaluation)


def plot_roc(model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the ROC curve. For more than two classes, it is the micro-average of one-vs-rest.

    Parameters
    ----------
    model : StreamSVC
        A fitted classifier.
    X : array-like, data frame, source or path
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_roc
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_roc(model, X, y).get_xlabel()
    'false-positive rate'
    """
    evaluation = _evaluate_classifier(model, X, y, sample_weight)
    return charts.draw_roc(get_or_create_axes(ax), evaluation)


def plot_calibration(
    model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot observed frequency against predicted probability; for more than two classes, of the predicted class.

    Parameters
    ----------
    model : StreamSVC
        A fitted classifier.
    X : array-like, data frame, source or path
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_calibration
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_calibration(model, X, y).get_xlabel()
    'probability of 1'
    """
    evaluation = _evaluate_classifier(model, X, y, sample_weight)
    return charts.draw_calibration(get_or_create_axes(ax), evaluation)


def plot_predictions(
    model: StreamSVM, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot actual against predicted targets: a sample for regression, a confusion matrix for classification.

    Parameters
    ----------
    model : StreamSVC or StreamSVR
        A fitted estimator.
    X : array-like, data frame, source or path
        Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
    y, sample_weight : array-like or column name, optional
        The targets and row weights, unless `X` provides them.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from streamsvm import StreamSVC
    >>> from streamsvm.datasets import make_curved_border
    >>> from streamsvm.diagnostics import plot_predictions
    >>> X, y = make_curved_border(300)
    >>> model = StreamSVC().fit(X, y)
    >>> plot_predictions(model, X, y).get_xlabel()
    'predicted class'
    """
    evaluation = _evaluate_for_plot(model, X, y, sample_weight)
    return charts.draw_predictions(get_or_create_axes(ax), evaluation)


def _evaluate_for_plot(model: StreamSVM, X: Any, y: Any, sample_weight: Any) -> Evaluation:
    import_optional("matplotlib", "Plotting")  # fail before the pass over the data
    model._fitted_predictor.model.check_single_target("This plot")
    return evaluate(model, X, y, sample_weight)


def _evaluate_classifier(model: StreamSVM, X: Any, y: Any, sample_weight: Any) -> ClassEvaluation:
    if model._fitted_predictor.model.classes is None:
        raise ValueError("This plot needs a classifier")
    evaluation = _evaluate_for_plot(model, X, y, sample_weight)
    assert isinstance(evaluation, ClassEvaluation)
    return evaluation
