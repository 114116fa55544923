"""Section 5.2: median regression on a curve with jumps, an oscillation and four kinds of noise."""

import argparse

import numpy as np
from measure import print_header, print_row

from streamsvm import StreamSVR
from streamsvm.datasets import CURVE_BREAKS, curve_truth, make_curve
from streamsvm.diagnostics.figures import BLUE, GREY, ORANGE, label_axes
from thesis import TEST_SEED, add_plot_option, add_size_options, create_panels, save_plot

SEGMENTS = [{0: CURVE_BREAKS[k : k + 2]} for k in range(4)]
GRID = np.linspace(0, 33, 6601)[:, None]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_plot_option(parser)
    add_size_options(parser, rows=(600, 4_800, 6_000), seeds=3)


def make_models(row_count: int) -> dict[str, StreamSVR]:
    settings = {
        "tree": {},
        "the four pieces as regions": {"regions": SEGMENTS, "region_size": row_count},
        "one global SVM": {"region_size": row_count},
    }
    return {name: StreamSVR("pinball", base_model=None, verbose=False, **extra) for name, extra in settings.items()}


def run_benchmark(options: argparse.Namespace) -> None:
    X_test, y_true = make_curve(36_000, TEST_SEED, noise=False)
    print_header("rows", *(f"MAE, {name}" for name in make_models(options.rows[0])))
    for row_count in options.rows:
        models, errors = make_models(row_count), []
        for seed in range(options.seeds):
            X, y = make_curve(row_count, seed)
            errors.append([np.abs(model.fit(X, y).predict(X_test) - y_true).mean() for model in models.values()])
        print_row(row_count, *np.mean(errors, axis=0))

    figure, axes = create_panels(1, 2, height=4.2)
    views = {f"{row_count:,} rows": (0, 33, -42, 32), "The oscillation, enlarged": (2.5, 8, -2, 32)}
    for ax, (title, view) in zip(axes, views.items(), strict=True):
        ax.scatter(X, y, 2, GREY, alpha=0.3, lw=0)
        ax.plot(GRID, curve_truth(GRID), "k:", label="truth", zorder=3)
        for name, colour in (("one global SVM", ORANGE), ("tree", BLUE)):
            ax.plot(GRID, models[name].predict(GRID), color=colour, lw=1.1, label=name)
        label_axes(ax, title, "x", "y").axis(view)
    axes[0].legend(frameon=False, loc="lower left")
    save_plot(figure, options.plot)
