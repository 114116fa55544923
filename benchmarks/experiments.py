"""The experiments of F. Dumpert's thesis (Bayreuth, 2020). Each prints a table and draws a figure.

Section 5.4 is thirteen_million.py.
"""

import argparse
from pathlib import Path

from measure import add_cores_option, format_markdown_table, use_cores
from thesis import border, contamination, curve, growth, susy

EXPERIMENTS = {"contamination": contamination, "border": border, "curve": curve, "growth": growth, "susy": susy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="experiment", required=True)
    for name, experiment in EXPERIMENTS.items():
        command = commands.add_parser(name, help=experiment.__doc__, description=experiment.__doc__)
        command.add_argument("--figures", type=Path, default=Path(), help="the directory for thesis-NAME.png")
        add_cores_option(command, default=2)
        experiment.add_options(command)
    options = parser.parse_args()
    use_cores(options.cores)
    options.figures.mkdir(parents=True, exist_ok=True)
    header, rows, figure = EXPERIMENTS[options.experiment].run_experiment(options)
    print(format_markdown_table(header, rows))
    figure.savefig(options.figures / f"thesis-{options.experiment}.png", dpi=100)


if __name__ == "__main__":
    main()
