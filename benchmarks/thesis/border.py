"""Section 5.1: two classes with a curved border, under one global SVM and several kinds of region."""

import argparse

import numpy as np
import peers
from problems import Problem, fit_and_predict

from streamsvm import StreamSVC
from streamsvm.datasets import curved_border, make_curved_border
from streamsvm.diagnostics.figures import BLUE, ORANGE, label_axes
from thesis import TEST_SEED, Result, add_size_options, create_panels

THIRDS = [{0: (None, 0.45)}, {0: (0.4, 0.75)}, {0: (0.7, None)}]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_size_options(parser, rows=(750, 10_000, 50_000), seeds=10)
    peers.add_liquid_option(parser)


def make_models(n_rows: int) -> dict[str, StreamSVC]:
    """Few rows get smaller cells, or every partition would be the global SVM."""
    size = "auto" if n_rows > 4096 else n_rows // 3
    settings = {
        "global": {"region_size": n_rows},
        "three boxes": {"regions": THIRDS, "region_size": n_rows},
        "Voronoi, disjoint": {"regions": "voronoi", "overlap": 0, "region_size": size},
        "Voronoi, overlapping": {"regions": "voronoi", "region_size": size},
        "tree": {"region_size": size},
    }
    return {
        name: StreamSVC("hinge", base_model=None, verbose=False, **parameters) for name, parameters in settings.items()
    }


def run_experiment(options: argparse.Namespace) -> Result:
    X_test, y_test = make_curved_border(25_000, TEST_SEED)
    errors: dict[str, dict[int, list[float]]] = {}
    for n_rows in options.rows:
        for seed in range(options.seeds):
            problem, fitted = Problem(*make_curved_border(n_rows, seed), X_test, y_test), make_models(n_rows)
            outcomes = {name: fit_and_predict(model, problem) for name, model in fitted.items()}
            if options.liquid_python:
                outcomes["liquidSVM's cells"] = peers.run_liquid_svm(problem, options.cores, options.liquid_python)
            for name, outcome in outcomes.items():
                errors.setdefault(name, {}).setdefault(n_rows, []).append(problem.compute_error(outcome.prediction))
    bayes_error = problem.compute_error(X_test[:, 1] > curved_border(X_test[:, 0]))

    figure, (border_axes, error_axes) = create_panels(1, 2, height=4.2)
    draw_border(border_axes, fitted["tree"], problem)
    rows = [(name, *(f"{np.mean(e):.2f} ± {np.std(e):.2f}" for e in sizes.values())) for name, sizes in errors.items()]
    for name, sizes in errors.items():
        error_axes.loglog(list(sizes), [np.mean(e) for e in sizes.values()], "o-", label=name)
    error_axes.axhline(bayes_error, color="black", ls=":", label="the true border")
    error_axes.set_yscale("linear")
    label_axes(error_axes, "Test error", "training rows", "%").legend(frameon=False)
    rows.append(("the true border", *[f"{bayes_error:.2f}"] * len(options.rows)))
    return Result(("error %", *(f"{n_rows:,} rows" for n_rows in options.rows)), rows, figure)


def draw_border(ax, model: StreamSVC, problem: Problem) -> None:
    x, y = np.meshgrid(*[np.linspace(0, 1, 400)] * 2)
    grid, shown = np.column_stack([x.ravel(), y.ravel()]), problem.limit_training_rows(3000)
    owners = model.apply(grid).reshape(x.shape)
    edges = (owners != np.roll(owners, 1, axis=0)) | (owners != np.roll(owners, 1, axis=1))
    ax.imshow(edges, cmap="Greys", vmax=2.5, extent=(0, 1, 0, 1), origin="lower", aspect="auto")
    ax.scatter(*shown.X_train.T, 3, np.where(shown.y_train, ORANGE, BLUE), alpha=0.6, lw=0)
    ax.contour(x, y, model.decision_function(grid).reshape(x.shape), [0], colors="black", linewidths=1.2)
    label_axes(ax, f"The tree's cells and learned border, from {len(problem.y_train):,} rows", "x1", "x2")
