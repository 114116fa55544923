"""Section 5.3: error, time and regions as the 15-feature data grows."""

import argparse

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter
from measure import print_header, print_row, time_call
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamSVR
from streamsvm.datasets import Dataset, make_thesis_data
from streamsvm.diagnostics.figures import BLUE, ORANGE, label_axes
from thesis import TEST_SEED, add_plot_option, add_size_options, create_panels, save_plot

HEADER = ("rows", "RMSE", "seconds", "regions", "smallest", "median", "largest", "global RMSE", "global seconds")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_plot_option(parser)
    add_size_options(parser, rows=(5_000, 10_000, 50_000, 100_000, 500_000, 1_000_000), seeds=3)
    parser.add_argument("--global-rows", type=int, default=10_000, help="the maximum row count for a global SVM")


def measure_fit(training: Dataset, test: Dataset, region_size: int | str) -> tuple[float, ...]:
    model = StreamSVR("pinball", base_model=None, region_size=region_size, verbose=False)
    _, seconds = time_call(model.fit, *training)
    owned, error = model.regions_["n_owned"], root_mean_squared_error(test[1], model.predict(test[0]))
    return error, seconds, len(owned), *np.quantile(owned, [0, 0.5, 1])


def run_benchmark(options: argparse.Namespace) -> None:
    test = make_thesis_data(20_000, TEST_SEED, noise=False)

    def measure_mean(row_count: int, region_size: int | str) -> np.ndarray:
        data_sets = (make_thesis_data(row_count, seed) for seed in range(options.seeds))
        return np.mean([measure_fit(training, test, region_size) for training in data_sets], axis=0)

    measure_fit(make_thesis_data(min(options.rows)), test, "auto")  # compiles
    local_results, global_results = np.full((2, len(options.rows), 6), np.nan)
    print_header(*HEADER)
    for index, row_count in enumerate(options.rows):
        local_results[index], global_cells = measure_mean(row_count, "auto"), [None, None]
        if row_count <= options.global_rows:
            global_results[index] = measure_mean(row_count, row_count)
            global_cells = global_results[index, :2]
        print_row(row_count, *local_results[index, :2], *map(round, local_results[index, 2:]), *global_cells)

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
    save_plot(figure, options.plot)
