"""Section 5.2: median regression on a curve with jumps, an oscillation and four kinds of noise."""

import argparse

import numpy as np
from problems import Problem, fit_and_predict

from streamsvm import StreamSVR
from streamsvm.datasets import CURVE_BREAKS, curve_truth, make_curve
from streamsvm.diagnostics.figures import BLUE, GREY, ORANGE, label_axes
from thesis import TEST_SEED, Result, add_size_options, create_panels

SEGMENTS = [{0: CURVE_BREAKS[k : k + 2]} for k in range(4)]
GRID = np.linspace(0, 33, 6601)[:, None]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_size_options(parser, rows=(600, 4_800, 6_000), seeds=3)


def run_experiment(options: argparse.Namespace) -> Result:
    X_test, truth = make_curve(36_000, TEST_SEED, noise=False)
    rows = []
    for n_rows in options.rows:
        settings = {
            "defaults": {},
            "the four pieces as regions": {"regions": SEGMENTS, "region_size": n_rows},
            "one global SVM": {"region_size": n_rows},
        }
        models = {
            name: StreamSVR("pinball", base_model=None, verbose=False, **parameters)
            for name, parameters in settings.items()
        }
        problems = [Problem(*make_curve(n_rows, seed), X_test, truth) for seed in range(options.seeds)]
        errors = [
            [problem.compute_error(fit_and_predict(model, problem).prediction) for problem in problems]
            for model in models.values()
        ]
        rows.append((n_rows, *np.mean(errors, axis=1)))

    figure, axes = create_panels(1, 2, height=4.2)
    views = {f"{n_rows:,} rows": (0, 33, -42, 32), "The oscillation, enlarged": (2.5, 8, -2, 32)}
    for ax, (title, view) in zip(axes, views.items(), strict=True):
        ax.scatter(problems[-1].X_train, problems[-1].y_train, 2, GREY, alpha=0.3, lw=0)
        ax.plot(GRID, curve_truth(GRID), "k:", label="truth", zorder=3)
        for name, colour in (("one global SVM", ORANGE), ("defaults", BLUE)):
            ax.plot(GRID, models[name].predict(GRID), color=colour, lw=1.1, label=name)
        label_axes(ax, title, "x", "y").axis(view)
    axes[0].legend(frameon=False, loc="lower left")
    return Result(("rows", *(f"MAE, {name}" for name in models)), rows, figure)
