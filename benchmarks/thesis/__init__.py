"""The subcommands of experiments.py, one module each."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

TEST_SEED = 1000


def add_plot_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="PNG", help="write the experiment's plot to this file")


def add_size_options(parser: argparse.ArgumentParser, rows: Sequence[int], seeds: int) -> None:
    parser.add_argument("--rows", type=int, nargs="+", default=rows, help=f"training rows (default: {rows})")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"data sets of each size (default: {seeds})")


def create_panels(row_count: int, column_count: int, height: float = 3.6) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(11, height * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False).ravel()


def save_plot(figure: Figure, path: Path | None) -> None:
    if path:
        figure.savefig(path, dpi=100)
