"""Coverage and width of 90% intervals on random, forward and spatial-block splits of real tables."""

import argparse

import numpy as np
from measure import print_header, print_row
from splits import SPATIAL_COLUMNS, add_table_options, find_table, load_split

from checks import INTERVAL_COVERAGE, compute_coverage
from streamsvm import StreamSVR

TABLES_BY_SPLIT = {
    "random": ("bike_sharing", "house_sales", "pol", "argo_temperature"),
    "forward": ("bike_sharing", "beijing_pm25", "rossmann_sales"),
    "spatial blocks": tuple(SPATIAL_COLUMNS),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_table_options(parser)
    parser.add_argument("--splits", nargs="+", choices=TABLES_BY_SPLIT, default=list(TABLES_BY_SPLIT))
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument("--rows", type=int, default=50_000, help="train on a random sample of at most this many rows")


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("split", "table", "training rows", "coverage, %", "mean width", "width / oracle constant width")
    for kind in options.splits:
        for table in TABLES_BY_SPLIT[kind]:
            if options.tables and table not in options.tables:
                continue
            path = find_table(options.directories, table)
            split = load_split(path, kind, options.seed).sample_training_rows(options.rows)
            model = StreamSVR(verbose=False).fit(split.X_train, split.y_train)
            bounds = model.predict_interval(split.X_test, INTERVAL_COVERAGE)
            width = np.diff(bounds).mean()
            oracle_width = 2 * np.quantile(np.abs(split.y_test - model.predict(split.X_test)), INTERVAL_COVERAGE)
            coverage = compute_coverage(bounds, split.y_test)
            print_row(kind, table, len(split.y_train), coverage, width, width / oracle_width)
