"""Section 5.1: two classes with a curved border, under one global SVM and several kinds of region."""

import argparse

import numpy as np
from measure import print_header, print_row

from streamsvm import StreamSVC
from streamsvm.datasets import curved_border, make_curved_border
from streamsvm.diagnostics.figures import BLUE, ORANGE, label_axes
from thesis import TEST_SEED, add_plot_option, add_size_options, create_panels, save_plot

PLOTTED_ROWS = 3_000
THIRDS = [{0: (None, 0.45)}, {0: (0.4, 0.75)}, {0: (0.7, None)}]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_plot_option(parser)
    add_size_options(parser, rows=(750, 10_000, 50_000), seeds=10)


def make_models(row_count: int) -> dict[str, StreamSVC]:
    """Few rows get smaller cells, or every partition would be the global SVM."""
    size = "auto" if row_count > 4096 else row_count // 3
    settings = {
        "global": {"region_size": row_count},
        "three boxes": {"regions": THIRDS, "region_size": row_count},
        "Voronoi, disjoint": {"regions": "voronoi", "overlap": 0, "region_size": size},
        "Voronoi, overlapping": {"regions": "voronoi", "region_size": size},
        "tree": {"region_size": size},
    }
    return {
        name: StreamSVC("hinge", base_model=None, verbose=False, **parameters) for name, parameters in settings.items()
    }


def run_benchmark(options: argparse.Namespace) -> None:
    X_test, y_test = make_curved_border(25_000, TEST_SEED)
    bayes_error = 100 * np.mean((X_test[:, 1] > curved_border(X_test[:, 0])) != y_test)
    print(f"Error, %. The true border has {bayes_error:.2f}.")
    print_header("rows", *make_models(options.rows[0]))
    mean_errors = []
    for row_count in options.rows:
        models, errors = make_models(row_count), []
        for seed in range(options.seeds):
            X, y = make_curved_border(row_count, seed)
            errors.append([100 * (1 - model.fit(X, y).score(X_test, y_test)) for model in models.values()])
        print_row(row_count, *(f"{column.mean():.2f} ± {column.std():.2f}" for column in np.transpose(errors)))
        mean_errors.append(np.mean(errors, axis=0))

    figure, (border_axes, error_axes) = create_panels(1, 2, height=4.2)
    draw_border(border_axes, models["tree"], X, y)
    error_axes.semilogx(options.rows, mean_errors, "o-", label=list(models))
    error_axes.axhline(bayes_error, color="black", ls=":", label="the true border")
    label_axes(error_axes, "Test error", "training rows", "%").legend(frameon=False)
    save_plot(figure, options.plot)


def draw_border(ax, model: StreamSVC, X: np.ndarray, labels: np.ndarray) -> None:
    x, y = np.meshgrid(*[np.linspace(0, 1, 400)] * 2)
    grid = np.column_stack([x.ravel(), y.ravel()])
    owners = model.apply(grid).reshape(x.shape)
    edges = (owners != np.roll(owners, 1, axis=0)) | (owners != np.roll(owners, 1, axis=1))
    ax.imshow(edges, cmap="Greys", vmax=2.5, extent=(0, 1, 0, 1), origin="lower", aspect="auto")
    ax.scatter(*X[:PLOTTED_ROWS].T, 3, np.where(labels[:PLOTTED_ROWS], ORANGE, BLUE), alpha=0.6, lw=0)
    ax.contour(x, y, model.decision_function(grid).reshape(x.shape), [0], colors="black", linewidths=1.2)
    label_axes(ax, f"The tree's cells and learned border, from {len(X):,} rows", "x1", "x2")
