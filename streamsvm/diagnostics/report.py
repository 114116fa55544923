"""A model's summary, metrics and plots in one self-contained HTML file."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamsvm._utils.atomic_write import replace_file_atomically, resolve_target
from streamsvm._utils.optional_imports import import_optional
from streamsvm.diagnostics import charts, slices
from streamsvm.diagnostics.docstrings import expand_docstring
from streamsvm.diagnostics.evaluation import ClassEvaluation, Evaluation, evaluate_targets
from streamsvm.diagnostics.figures import FIGURE_SIZE, escape_control_characters, truncate_text
from streamsvm.estimators.base import StreamSVM
from streamsvm.model.inspection import compute_base_model_fraction, describe_base_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WORST_REGION_COUNT = 10
_MAX_LISTED_ITEMS = 40
_MAX_PLOTTED_TARGETS = 8


class RenderedPlot(NamedTuple):
    title: str
    caption: str
    svg: str  # base64-encoded


class RegionRow(NamedTuple):
    region: int
    n_owned: int
    error: float
    rule: str


class TargetSection(NamedTuple):
    name: str | None  # None unless the model is multi-output
    evaluation: Evaluation | None
    plots: list[RenderedPlot]
    worst_regions: list[RegionRow]


def summarize_model(model: StreamSVM) -> dict[str, Any]:
    """Return a JSON-serializable summary of `model`."""
    regions, provenance = model.regions_, model.provenance_
    kernels, counts = np.unique(regions["kernel"], return_counts=True)
    return {
        "estimator": type(model).__name__,
        "loss": model.loss_,
        "target": list(model._fitted_predictor.model.target_names) or provenance["target"],
        **({"classes": model.classes_.tolist()} if hasattr(model, "classes_") else {}),
        "training_rows": provenance["n_rows"],
        "features": model.n_features_in_,
        "base_model": describe_base_model(model._fitted_predictor.model),
        "base_model_share": compute_base_model_fraction(model._fitted_predictor),
        "base_model_only": bool(regions["base_model_only"].all()),
        "validation_score": model.validation_score_,
        "regions": len(regions),
        "region_size": provenance["region_size"],
        "overlap": provenance["overlap"],
        "kernels": dict(zip(kernels.tolist(), counts.tolist(), strict=True)),
        "support_vectors": int(regions["n_support"].sum()),
        "largest_gap": float(regions["gap"].max()),
        "data_hash": provenance["data_hash"],
        "version": provenance["version"],
    }


def format_value(value: Any) -> str:
    """Format a summary field or a metric on one line."""
    if isinstance(value, dict):
        return ", ".join(f"{format_value(key)}: {format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        suffix = f" and {len(value) - _MAX_LISTED_ITEMS:,} more" * (len(value) > _MAX_LISTED_ITEMS)
        return ", ".join(map(format_value, value[:_MAX_LISTED_ITEMS])) + suffix
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else escape_control_characters(value)


@expand_docstring
def write_report(
    model: StreamSVM,
    path: str | os.PathLike,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    *,
    features: Sequence[str | int] | str | int | None = None,
    by: str | int | None = None,
    coverage: float | str | None = "auto",
) -> None:
    """Write a model's summary, metrics, plots and highest-error regions to one HTML file.

    The page has no scripts and no links. It shows values from the data. `X` is optional. With it, the metrics are
    shown beside those of the base model alone. A multi-output model has a section for each target, with plots for the
    first 8.

    Parameters
    ----------
    $model
    path : str or path-like
        The output file, ending in .html or .htm. It is replaced atomically.
    $rows
    $features
    $evaluation_options

    $classifier_example
    >>> from pathlib import Path
    >>> diagnostics.write_report(model, "report.html", X, y)
    >>> "ROC curve" in Path("report.html").read_text("utf-8")
    True
    """
    jinja2, _ = import_optional("jinja2", "The report"), import_optional("matplotlib", "The report")
    output_path = resolve_target(path)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report's path ends in .html; got {os.fspath(path)!r}")
    if by is not None and X is None:
        raise ValueError(f"by={by!r} requires labelled rows as X")
    has_features = features is not None or slices.rank_numeric_features(model)
    feature_indices = slices.resolve_features(model, features) if has_features else []
    fitted, sections = model._fitted_predictor.model, []
    evaluations = X is not None and evaluate_targets(model, (X, y, sample_weight), by, coverage, with_base_model=True)
    for index, name in enumerate(fitted.target_names or [None]):
        evaluation = evaluations[index] if evaluations else None
        plots = _iter_target_plots(model, feature_indices, index, evaluation) if index < _MAX_PLOTTED_TARGETS else ()
        worst_regions = _find_worst_regions(model, evaluation) if evaluation else []
        sections.append(TargetSection(name, evaluation, [_render_plot(*plot) for plot in plots], worst_regions))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = format_value
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        summary=summarize_model(model),
        parameters={name: truncate_text(repr(value), 400) for name, value in model.provenance_["parameters"].items()},
        sections=sections,
        model_plots=[_render_plot(*plot) for plot in _iter_model_plots(model, has_rows=X is not None)],
    )
    with replace_file_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _iter_model_plots(model: StreamSVM, has_rows: bool) -> Iterator[tuple[str, Callable]]:
    yield "How far the model relies on each feature.", partial(charts.draw_importances, estimator=model)
    if model._fitted_predictor.model.combination.uses_regions:
        caption = "A region trains on its own rows and some of its neighbours'."
        yield caption, partial(charts.draw_region_sizes, estimator=model)
    if not has_rows and charts.has_validation_losses(model):
        yield "Each dot is a region.", partial(charts.draw_region_errors, estimator=model, evaluation=None)


def _iter_target_plots(
    model: StreamSVM, features: list[int], target_index: int, evaluation: Evaluation | None
) -> Iterator[tuple[str, Callable]]:
    if evaluation:
        yield "A perfect model has every row on the diagonal.", partial(charts.draw_predictions, evaluation=evaluation)
    if isinstance(evaluation, ClassEvaluation):
        if evaluation.roc.has_both_classes:
            yield "The dashed line is a random classifier.", partial(charts.draw_roc, evaluation=evaluation)
            yield "The dashed line is a constant.", partial(charts.draw_precision_recall, evaluation=evaluation)
        yield "The dashed line is perfect calibration.", partial(charts.draw_calibration, evaluation=evaluation)
    if features:
        caption = "Thin lines are the borders of regions." + " Dots are a sample of the rows." * bool(evaluation)
        yield caption, lambda ax: slices.draw_regions(ax, model, features, target_index, evaluation)
    if evaluation:
        yield "Each dot is a region.", partial(charts.draw_region_errors, estimator=model, evaluation=evaluation)


def _render_plot(caption: str, draw: Callable[[Axes], Axes]) -> RenderedPlot:
    """Render to SVG with text elements, so that the browser's fonts cover any writing system."""
    matplotlib, svg = import_optional("matplotlib"), io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "streamsvm"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = import_optional("matplotlib.figure").Figure(FIGURE_SIZE, layout="constrained")
        ax = draw(figure.subplots())
        figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    return RenderedPlot(ax.get_title("left"), caption, base64.b64encode(svg.getvalue()).decode())


def _find_worst_regions(model: StreamSVM, evaluation: Evaluation) -> list[RegionRow]:
    """Rank regions by their contribution to the total error, since a region with one test row may have any mean."""
    errors, owned_counts = evaluation.region_errors.means, model.regions_["n_owned"]
    totals = np.where(np.isnan(errors), 0, evaluation.region_errors.sums)
    return [
        RegionRow(k, int(owned_counts[k]), float(errors[k]), truncate_text(model.describe_region(k), 600))
        for k in np.argsort(-totals, kind="stable")[:_WORST_REGION_COUNT].tolist()
        if totals[k] > 0
    ]
