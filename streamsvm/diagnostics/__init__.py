"""Bounds, metrics, plots and the report."""

from streamsvm.diagnostics.bounds import influence_bound, maxbias_bound, tree_error_bound
from streamsvm.diagnostics.evaluation import evaluate
from streamsvm.diagnostics.influence import influence_function
from streamsvm.diagnostics.plots import (
    plot_calibration,
    plot_importances,
    plot_predictions,
    plot_region_errors,
    plot_region_sizes,
    plot_regions,
    plot_roc,
)
from streamsvm.diagnostics.report import write_report

__all__ = [
    "evaluate",
    "influence_bound",
    "influence_function",
    "maxbias_bound",
    "plot_calibration",
    "plot_importances",
    "plot_predictions",
    "plot_region_errors",
    "plot_region_sizes",
    "plot_regions",
    "plot_roc",
    "tree_error_bound",
    "write_report",
]
