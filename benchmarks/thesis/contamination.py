"""Section 4.5: how far raising nearly half of the targets moves a model, beside the maxbias bound."""

import argparse

import numpy as np
from measure import print_header, print_row

from streamsvm import StreamSVR
from streamsvm.datasets import make_contaminated
from streamsvm.diagnostics import maxbias_bound
from streamsvm.diagnostics.figures import BLUE, GREY, ORANGE, label_axes
from thesis import add_plot_option, create_panels, save_plot

BORDER = 100
GRID = np.linspace(0.1, 149.9, 750)[:, None]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_plot_option(parser)
    parser.add_argument("-C", type=float, default=4.0, help="fixed, as the bound assumes")
    parser.add_argument("--gamma", type=float, default=0.1)


def run_benchmark(options: argparse.Namespace) -> None:
    X, clean, contaminated = make_contaminated()
    partitions = {"two regions": [{0: (None, BORDER)}, {0: (BORDER, None)}], "one global SVM": [{}]}
    figure, axes = create_panels(1, 2)
    print_header("model", "largest change", "bound", "largest bound at a point")
    for ax, (name, regions) in zip(axes, partitions.items(), strict=True):
        model = StreamSVR(
            "epsilon_insensitive",
            epsilon=0.1,
            kernel="rbf",
            C=options.C,
            gamma=options.gamma,
            scaling=None,
            regions=regions,
        )
        after, before = (model.fit(X, y).predict(GRID) for y in (contaminated, clean))
        owners = model.apply(X)
        fractions = np.bincount(owners, contaminated != clean) / np.bincount(owners)
        bounds = maxbias_bound(model, fractions), maxbias_bound(model, fractions, GRID).max()
        print_row(name, np.abs(after - before).max(), *bounds)
        ax.scatter(X[contaminated == clean], clean[contaminated == clean], 9, GREY, label="unchanged rows")
        ax.scatter(
            X[contaminated != clean],
            contaminated[contaminated != clean],
            12,
            ORANGE,
            marker="x",
            lw=0.8,
            label="raised by 8",
        )
        ax.plot(GRID, before, color=BLUE, label="fit before")
        ax.plot(GRID, after, color=ORANGE, label="fit after")
        label_axes(ax, name, "x", "y")
    axes[0].legend(frameon=False, ncols=2, loc="upper left", fontsize=9)
    save_plot(figure, options.plot)
