"""Section 5.3: error, time and regions as the 15-feature data grows."""

import argparse

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter
from problems import Problem, fit_and_predict

from streamsvm import StreamSVR
from streamsvm.datasets import make_thesis_data
from streamsvm.diagnostics.figures import BLUE, ORANGE, label_axes
from thesis import TEST_SEED, Result, add_size_options, create_panels

HEADER = ("rows", "RMSE", "seconds", "regions", "smallest", "median", "largest", "global RMSE", "global seconds")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_size_options(parser, rows=(5_000, 10_000, 50_000, 100_000, 500_000, 1_000_000), seeds=3)
    parser.add_argument("--global-rows", type=int, default=10_000, help="the maximum row count for a global SVM")


def measure_fit(problem: Problem, region_size: int | str) -> tuple[float, ...]:
    model = StreamSVR("pinball", base_model=None, region_size=region_size, verbose=False)
    outcome = fit_and_predict(model, problem)
    owned = model.regions_["n_owned"]
    return problem.compute_rmse(outcome.prediction), outcome.fit_seconds, len(owned), *np.quantile(owned, [0, 0.5, 1])


def run_experiment(options: argparse.Namespace) -> Result:
    test = make_thesis_data(20_000, TEST_SEED, noise=False)
    measure_fit(Problem(*make_thesis_data(5_000), *test), "auto")  # compiles
    local_results, global_results = np.full((2, len(options.rows), options.seeds, 6), np.nan)
    for k, n_rows in enumerate(options.rows):
        for seed in range(options.seeds):
            problem = Problem(*make_thesis_data(n_rows, seed), *test)
            local_results[k, seed] = measure_fit(problem, "auto")
            if n_rows <= options.global_rows:
                global_results[k, seed] = measure_fit(problem, n_rows)
    local_results, global_results = local_results.mean(axis=1), global_results.mean(axis=1)[:, :2]

    figure, axes = create_panels(2, 2, height=3.0)
    for column, title in enumerate(["RMSE to the truth", "Seconds to fit", "Regions"]):
        axes[column].loglog(options.rows, local_results[:, column], "o-", color=BLUE, label="regions")
        if column < 2:
            axes[column].loglog(options.rows, global_results[:, column], "s-", color=ORANGE, label="one global SVM")
        axes[column].yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        label_axes(axes[column], title, "training rows", "").yaxis.set_major_formatter("{x:,g}")
    axes[0].legend(frameon=False)
    axes[3].semilogx(options.rows, local_results[:, 4], "o-", color=BLUE)
    axes[3].fill_between(options.rows, local_results[:, 3], local_results[:, 5], color=BLUE, alpha=0.2, lw=0)
    label_axes(axes[3], "Rows that a region owns: least, median, most", "training rows", "").set_ylim(bottom=0)
    rows = [
        (n_rows, *local_row[:2], *map(round, local_row[2:]), *(None if np.isnan(x) else x for x in global_row))
        for n_rows, local_row, global_row in zip(options.rows, local_results, global_results, strict=True)
    ]
    return Result(HEADER, rows, figure)
