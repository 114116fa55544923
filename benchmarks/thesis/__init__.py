"""One module for each experiment, with `add_options(parser)` and `run_experiment(options)`."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

TEST_SEED = 1000


class Result(NamedTuple):
    header: Sequence[str]
    rows: list[Sequence[object]]
    figure: Figure


def create_panels(n_rows: int, n_columns: int, height: float = 3.6) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(11, height * n_rows), layout="constrained")
    return figure, figure.subplots(n_rows, n_columns, squeeze=False).ravel()


def add_size_options(parser: argparse.ArgumentParser, rows: Sequence[int], seeds: int) -> None:
    parser.add_argument("--rows", type=int, nargs="+", default=rows, help=f"training rows (default: {rows})")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"data sets of each size (default: {seeds})")
