"""Train from a file to a saved model in a new process, whose time and memory can be measured."""

import argparse
from pathlib import Path

from measure import Usage, add_cores_option, run_script


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add_cores_option(parser, default=2)
    parser.add_argument("--budget", default="1GiB", help="memory_budget of a fit from a file (default: 1GiB)")
    parser.add_argument("--temporary-root", type=Path, help="for temporary data and model files; must be on a disk")


def fit_file(estimator_name: str, data_path: Path, model_path: Path, target: str | None = None, **parameters) -> Usage:
    """`estimator_name` names a class of streamsvm, and `parameters` are its arguments."""
    fit = f"streamsvm.{estimator_name}(**{parameters!r}).fit(sys.argv[1], {target!r})"
    return run_script(f"import sys, streamsvm; {fit}.save(sys.argv[2])", data_path, model_path)
