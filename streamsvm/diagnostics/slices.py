"""The regions and the fit along one or two features, with the others held at typical values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamsvm._utils.metrics import compute_probabilities, find_middle_level
from streamsvm._utils.optional_imports import import_optional
from streamsvm.diagnostics.evaluation import Evaluation
from streamsvm.diagnostics.figures import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    ORANGE,
    compute_robust_range,
    label_axes,
    truncate_text,
)
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.encoder import MISSING, NUMBER, WARPED_NUMBER
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import find_owner_regions, get_feature_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZES = {1: 1500, 2: 240}  # along each axis, by the number of axes
_BATCH_SIZE = 1024
_MAX_SCATTER_POINTS = 1500
_MAX_LABELLED_CLASSES = 20


class Slice(NamedTuple):
    coordinates: list[np.ndarray]  # along each axis
    predictions: np.ndarray  # (*steps, outputs): values, the probability of the second of two classes, or the class
    regions: np.ndarray  # (*steps): the owner in the first partition


def rank_numeric_features(estimator: StreamSVM) -> list[int]:
    """Return the indices of the numeric features, by decreasing importance."""
    categories = estimator._fitted_predictor.model.schema.categories
    return [k for k in np.argsort(-estimator._importances, kind="stable").tolist() if k not in categories]


def resolve_features(estimator: StreamSVM, features: Sequence[str | int] | str | int | None) -> list[int]:
    estimator._fitted_predictor.model.check_single_target("This plot")
    schema = estimator._fitted_predictor.model.schema
    if features is None:
        features = sorted(rank_numeric_features(estimator)[:2])
    keys = [features] if isinstance(features, str | int | np.integer) else list(features)
    numeric: dict[object, int] = {k: k for k in range(schema.n_features) if k not in schema.categories}
    numeric |= {get_feature_name(estimator._fitted_predictor.model, k): k for k in numeric.values()}
    feature_indices = [numeric.get(key, -1) for key in keys]
    if (
        len(feature_indices) not in _GRID_SIZES
        or -1 in feature_indices
        or len(set(feature_indices)) < len(feature_indices)
    ):
        raise ValueError(f"features must be one or two numeric features, by name or index; got {features!r}")
    return feature_indices


def _find_encoded_columns(model: Model, feature: int, *kinds: int) -> np.ndarray:
    return np.flatnonzero((model.encoder.columns["source"] == feature) & np.isin(model.encoder.columns["kind"], kinds))


def _compute_typical_point(model: Model) -> np.ndarray:
    point = np.quantile(model.probes, 0.5, axis=0, method="lower")
    for feature in model.schema.categories:
        columns = model.encoder.columns["source"] == feature
        levels, counts = np.unique(model.probes[:, columns], axis=0, return_counts=True)
        point[columns] = levels[counts.argmax()]
    return point


def _compute_axis_coordinates(model: Model, feature: int, count: int, evaluation: Evaluation | None) -> np.ndarray:
    (k,) = _find_encoded_columns(model, feature, NUMBER, WARPED_NUMBER)
    values = model.encoder.decode_values(k, model.probes[:, k])
    if evaluation:
        values = np.append(values, evaluation.sample.arrays[0][:, feature])
    return np.linspace(*compute_robust_range(values), count)


def _compute_slice(estimator: StreamSVM, features: list[int], evaluation: Evaluation | None) -> Slice:
    model = estimator._fitted_predictor.model
    coordinates = [
        _compute_axis_coordinates(model, feature, _GRID_SIZES[len(features)], evaluation) for feature in features
    ]
    grid = np.stack(np.meshgrid(*coordinates), axis=-1)
    grid_points, typical, prediction_batches, regions = (
        grid.reshape(-1, len(features)),
        _compute_typical_point(model),
        [],
        [],
    )
    for batch in np.array_split(grid_points, len(grid_points) // _BATCH_SIZE):
        points = np.tile(typical, (len(batch), 1))
        for feature, values in zip(features, batch.T, strict=True):
            (k,) = _find_encoded_columns(model, feature, NUMBER, WARPED_NUMBER)
            points[:, k] = model.encoder.encode_values(k, values)
            points[:, _find_encoded_columns(model, feature, MISSING)] = 0
        predictions = estimator._fitted_predictor.compute_scores(points)
        if model.classes is not None:
            predictions = (
                compute_probabilities(predictions)[:, 1:]
                if model.n_outputs == 1
                else predictions.argmax(axis=1)[:, None]
            )
        prediction_batches.append(predictions)
        regions.append(find_owner_regions(model, points).reshape(len(batch), -1)[:, 0])
    shape = grid.shape[:-1]
    return Slice(
        coordinates, np.concatenate(prediction_batches).reshape(*shape, -1), np.concatenate(regions).reshape(shape)
    )


def _get_output_label(model: Model) -> str:
    if model.classes is None:
        return truncate_text(model.provenance.target or "y")
    return f"probability of {truncate_text(model.classes[1])}" if model.n_outputs == 1 else "class"


def _has_class_labels(model: Model) -> bool:
    return model.classes is not None and 2 < len(model.classes) <= _MAX_LABELLED_CLASSES


def draw_regions(ax: Axes, estimator: StreamSVM, features: list[int], evaluation: Evaluation | None) -> Axes:
    model, grid_slice = estimator._fitted_predictor.model, _compute_slice(estimator, features, evaluation)
    sample_points = None
    if evaluation:
        X, targets, _ = evaluation.sample.arrays
        sample_points = np.column_stack([X[:, features], targets])
    (_draw_line if len(features) == 1 else _draw_map)(ax, model, grid_slice, sample_points)
    ax.set_xlim(grid_slice.coordinates[0][0], grid_slice.coordinates[0][-1])
    names = [*(truncate_text(get_feature_name(model, feature)) for feature in features), _get_output_label(model)]
    title_suffix = ", other features held typical" * (model.schema.n_features > len(features))
    return label_axes(ax, f"Regions and fit{title_suffix}", *names[:2])


def _draw_line(ax: Axes, model: Model, grid_slice: Slice, sample_points: np.ndarray | None) -> None:
    (x,) = grid_slice.coordinates
    borders = ((x[1:] + x[:-1]) / 2)[np.diff(grid_slice.regions) != 0]
    ax.vlines(borders, 0, 1, transform=ax.get_xaxis_transform(), colors=GREY, linewidths=0.5, alpha=0.6, zorder=0)
    if sample_points is not None:
        ax.scatter(sample_points[:, 0], sample_points[:, 1], s=5, color=BLUE, alpha=0.3, linewidths=0, rasterized=True)
    middle_index = find_middle_level(model.levels) if model.classes is None else 0
    ax.plot(x, grid_slice.predictions[:, middle_index], color=ORANGE, linewidth=1.6)
    if grid_slice.predictions.shape[1] > 1:
        band = f"τ from {min(model.levels):g} to {max(model.levels):g}"
        ax.fill_between(
            x,
            grid_slice.predictions.min(axis=1),
            grid_slice.predictions.max(axis=1),
            color=ORANGE,
            alpha=0.2,
            linewidth=0,
            label=band,
        )
        ax.legend(loc="upper right")
    if model.classes is None and sample_points is not None:
        low, high = compute_robust_range(sample_points[:, 1])
        ax.set_ylim(min(low, grid_slice.predictions.min()), max(high, grid_slice.predictions.max()))
    elif model.classes is not None and _has_class_labels(model):
        ax.set_yticks(range(len(model.classes)), map(truncate_text, model.classes), **LITERAL_TEXT)


def _draw_map(ax: Axes, model: Model, grid_slice: Slice, sample_points: np.ndarray | None) -> None:
    matplotlib, (x, y) = import_optional("matplotlib"), grid_slice.coordinates
    predictions = grid_slice.predictions[..., find_middle_level(model.levels) if model.classes is None else 0]
    if model.classes is None:
        colormap, (low, high) = "viridis", compute_robust_range(predictions.ravel())
    elif model.n_outputs == 1:
        colormap, low, high = "coolwarm", 0, 1
    else:
        palette = matplotlib.colormaps["tab10" if len(model.classes) <= 10 else "tab20"].colors
        colormap = matplotlib.colors.ListedColormap([palette[k % len(palette)] for k in range(len(model.classes))])
        low, high = -0.5, len(model.classes) - 0.5
    scale = {"cmap": colormap, "norm": matplotlib.colors.Normalize(low, high)}
    image = ax.pcolormesh(x, y, predictions, rasterized=True, **scale)
    colorbar = ax.figure.colorbar(image, ax=ax)
    colorbar.set_label(_get_output_label(model), **LITERAL_TEXT)
    if model.classes is not None and _has_class_labels(model):
        colorbar.set_ticks(
            range(len(model.classes)), labels=[truncate_text(name, 16) for name in model.classes], **LITERAL_TEXT
        )
    edges = np.asarray(image.get_coordinates())
    vertical_edges = np.stack([edges[:-1, 1:-1], edges[1:, 1:-1]], axis=2)[np.diff(grid_slice.regions, axis=1) != 0]
    horizontal_edges = np.stack([edges[1:-1, :-1], edges[1:-1, 1:]], axis=2)[np.diff(grid_slice.regions, axis=0) != 0]
    borders = import_optional("matplotlib.collections").LineCollection(
        [*vertical_edges, *horizontal_edges], colors="k", linewidths=0.6, zorder=1
    )
    borders.set_rasterized(True)
    ax.add_collection(borders)
    if sample_points is not None:
        sample_x, sample_y, targets = sample_points[:_MAX_SCATTER_POINTS].T
        ax.scatter(sample_x, sample_y, c=targets, s=9, edgecolors="white", linewidths=0.3, rasterized=True, **scale)
    ax.set_ylim(y[0], y[-1])
