"""Error on the generated tables of tests/random_tables.py, beside scikit-learn's histogram boosting."""

import argparse
import runpy
from pathlib import Path
from statistics import geometric_mean

from measure import print_header, print_row

GENERATOR_PATH = Path(__file__).parents[2] / "tests" / "random_tables.py"
WORST_TABLE_COUNT = 5
HEADER = ("seed", "error / boosting", "error / constant", "table")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=200, help="of tables")
    parser.add_argument("--first-seed", type=int, default=1000, help="the default excludes the seeds of the tests")
    parser.add_argument("--max-rows", type=int, default=8_000)


def run_benchmark(options: argparse.Namespace) -> None:
    generator, rows = runpy.run_path(str(GENERATOR_PATH)), []
    print_header(*HEADER)
    for seed in range(options.first_seed, options.first_seed + options.count):
        table = generator["make_table"](seed, options.max_rows)
        error, boosting_error, constant_error = generator["measure_errors"](table, verbose=False)
        rows.append((str(seed), error / boosting_error, error / constant_error, table.description))
        print_row(*rows[-1])
    print(f"\nThe worst of {len(rows)} tables:")
    print_header(*HEADER)
    for row in sorted(rows, key=lambda row: -row[1])[:WORST_TABLE_COUNT]:
        print_row(*row)
    print_row("geometric mean of all", *(geometric_mean(row[index] for row in rows) for index in (1, 2)), None)
