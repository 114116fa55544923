"""The regions and the fit along one or two features, with the others held at typical values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamsvm._utils.metrics import compute_probabilities
from streamsvm._utils.optional_imports import import_optional
from streamsvm.diagnostics import figures
from streamsvm.diagnostics.evaluation import Evaluation, get_output_index, get_target_name
from streamsvm.diagnostics.figures import BLUE, GREY, LITERAL_TEXT, ORANGE, label_axes, truncate_text
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import find_owner_regions, get_feature_name
from streamsvm.model.predictor import Predictor
from streamsvm.serving.streaming import compute_block_row_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZES = {1: 1500, 2: 240}  # along each axis, by the number of axes
_MAX_SCATTER_POINTS = 1500
_MAX_LABELLED_CLASSES = 20


class Slice(NamedTuple):
    coordinates: list[np.ndarray]  # along each axis
    predictions: np.ndarray  # values, the probability of the second of two classes, or the class
    lowest: np.ndarray  # of a regressor's levels
    highest: np.ndarray
    regions: np.ndarray  # the owner in the first partition


def rank_numeric_features(estimator: StreamSVM) -> list[int]:
    """Return the indices of the numeric features, by decreasing importance."""
    categories = estimator._fitted_predictor.model.schema.categories
    return [k for k in np.argsort(-estimator._importances, kind="stable").tolist() if k not in categories]


def resolve_features(estimator: StreamSVM, features: Sequence[str | int] | str | int | None) -> list[int]:
    schema = estimator._fitted_predictor.model.schema
    if features is None:
        features = sorted(rank_numeric_features(estimator)[:2])
    keys = [features] if isinstance(features, str | int | np.integer) else list(features)
    numeric: dict[object, int] = {k: k for k in range(schema.n_features) if k not in schema.categories}
    numeric |= {get_feature_name(estimator._fitted_predictor.model, k): k for k in numeric.values()}
    indices = [numeric.get(key, -1) for key in keys]
    if len(indices) not in _GRID_SIZES or -1 in indices or len(set(indices)) < len(indices):
        raise ValueError(f"features must be one or two numeric features, by name or index; got {features!r}")
    return indices


def _compute_typical_row(model: Model, rows: np.ndarray) -> np.ndarray:
    """NaN sorts last, so the median is that of the known values."""
    typical = np.sort(rows, axis=0)[(np.isfinite(rows).sum(axis=0) - 1) // 2, np.arange(rows.shape[1])]
    for feature in model.schema.categories:
        levels, counts = np.unique(rows[:, feature], return_counts=True)
        typical[feature] = levels[counts.argmax()]
    return typical


def _compute_slice(predictor: Predictor, features: list[int], target_index: int, sample: np.ndarray) -> Slice:
    """The axes span the background rows and the first columns of `sample`."""
    model, rows = predictor.model, predictor.model.background.get_rows()
    values, typical = np.vstack([rows[:, features], sample[:, :-1]]), _compute_typical_row(model, rows)
    coordinates = [
        np.linspace(*figures.compute_robust_range(column), _GRID_SIZES[len(features)]) for column in values.T
    ]
    grid = np.stack(np.meshgrid(*coordinates), axis=-1)
    grid_points, results = grid.reshape(-1, len(features)), []
    for batch in np.array_split(grid_points, -(-len(grid_points) // compute_block_row_count(model))):
        X = np.tile(typical, (len(batch), 1))
        X[:, features] = batch
        scores, regions = predictor.compute_scores(X), find_owner_regions(predictor, X).reshape(len(X), -1)[:, 0]
        if model.classes is None:
            predictions = scores[:, get_output_index(model, target_index)]
        else:
            predictions = compute_probabilities(scores)[:, 1] if model.n_outputs == 1 else scores.argmax(axis=1)
        results.append(np.array([predictions, scores.min(axis=1), scores.max(axis=1), regions]))
    return Slice(coordinates, *np.hstack(results).reshape(-1, *grid.shape[:-1]))


def _get_output_label(model: Model, target_index: int) -> str:
    if model.classes is None:
        return truncate_text(get_target_name(model, target_index))
    return f"probability of {truncate_text(model.classes[1])}" if model.n_outputs == 1 else "class"


def _has_class_labels(model: Model) -> bool:
    return model.classes is not None and 2 < len(model.classes) <= _MAX_LABELLED_CLASSES


def draw_regions(
    ax: Axes, estimator: StreamSVM, features: list[int], target_index: int, evaluation: Evaluation | None
) -> Axes:
    model, sample = estimator._fitted_predictor.model, np.empty((0, len(features) + 1))
    if evaluation:
        X, y_true, _ = evaluation.get_sample()
        sample = np.column_stack([X[:, features], y_true])
    grid_slice = _compute_slice(estimator._fitted_predictor, features, target_index, sample)
    names = [truncate_text(get_feature_name(model, k)) for k in features] + [_get_output_label(model, target_index)]
    if len(features) == 1:
        _draw_line(ax, model, grid_slice, sample)
    else:
        _draw_map(ax, model, grid_slice, sample, names[2])
    ax.set_xlim(grid_slice.coordinates[0][0], grid_slice.coordinates[0][-1])
    title_suffix = ", other features held typical" * (model.schema.n_features > len(features))
    return label_axes(ax, f"Regions and fit{title_suffix}", *names[:2])


def _draw_line(ax: Axes, model: Model, grid_slice: Slice, sample: np.ndarray) -> None:
    (x,), predictions, lowest, highest, regions = grid_slice
    borders = ((x[1:] + x[:-1]) / 2)[np.diff(regions) != 0]
    ax.vlines(borders, 0, 1, transform=ax.get_xaxis_transform(), colors=GREY, linewidths=0.5, alpha=0.6, zorder=0)
    ax.scatter(sample[:, 0], sample[:, 1], s=5, color=BLUE, alpha=0.3, linewidths=0, rasterized=True)
    ax.plot(x, predictions, color=ORANGE, linewidth=1.6)
    if has_band := len(model.levels) > 1 and not model.target_names:
        band = f"τ from {min(model.levels):g} to {max(model.levels):g}"
        ax.fill_between(x, lowest, highest, color=ORANGE, alpha=0.2, linewidth=0, label=band)
        ax.legend(loc="upper right")
    if model.classes is None and len(sample):
        limits = np.append(figures.compute_robust_range(sample[:, 1]), [lowest, highest] if has_band else predictions)
        ax.set_ylim(limits.min(), limits.max())
    elif model.classes is not None and _has_class_labels(model):
        ax.set_yticks(range(len(model.classes)), map(truncate_text, model.classes), **LITERAL_TEXT)


def _draw_map(ax: Axes, model: Model, grid_slice: Slice, sample: np.ndarray, label: str) -> None:
    matplotlib, ((x, y), predictions, _, _, regions) = import_optional("matplotlib"), grid_slice
    if model.classes is None:
        colormap, (low, high) = "viridis", figures.compute_robust_range(predictions.ravel())
    elif model.n_outputs == 1:
        colormap, low, high = "coolwarm", 0, 1
    else:
        palette = matplotlib.colormaps["tab10" if len(model.classes) <= 10 else "tab20"].colors
        colormap = matplotlib.colors.ListedColormap([palette[k % len(palette)] for k in range(len(model.classes))])
        low, high = -0.5, len(model.classes) - 0.5
    scale = {"cmap": colormap, "norm": matplotlib.colors.Normalize(low, high)}
    image = ax.pcolormesh(x, y, predictions, rasterized=True, **scale)
    colorbar = ax.figure.colorbar(image, ax=ax)
    colorbar.set_label(label, **LITERAL_TEXT)
    if model.classes is not None and _has_class_labels(model):
        names = [truncate_text(name, 16) for name in model.classes]
        colorbar.set_ticks(range(len(names)), labels=names, **LITERAL_TEXT)
    edges = np.asarray(image.get_coordinates())
    vertical_edges = np.stack([edges[:-1, 1:-1], edges[1:, 1:-1]], axis=2)[np.diff(regions, axis=1) != 0]
    horizontal_edges = np.stack([edges[1:-1, :-1], edges[1:-1, 1:]], axis=2)[np.diff(regions, axis=0) != 0]
    borders = import_optional("matplotlib.collections").LineCollection(
        [*vertical_edges, *horizontal_edges], colors="k", linewidths=0.6, zorder=1
    )
    borders.set_rasterized(True)
    ax.add_collection(borders)
    sample_x, sample_y, y_true = sample[:_MAX_SCATTER_POINTS].T
    ax.scatter(sample_x, sample_y, c=y_true, s=9, edgecolors="white", linewidths=0.3, rasterized=True, **scale)
    ax.set_ylim(y[0], y[-1])
