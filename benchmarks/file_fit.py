"""Train from a file to a saved model in a process of its own, whose time and memory can be measured."""

import argparse
import sys
from pathlib import Path

from measure import MIB, Usage, add_cores_option, format_markdown_table, run_measured

import streamsvm


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add_cores_option(parser, default=2)
    parser.add_argument("--budget", default="1GiB", help="streamsvm's memory_budget")
    parser.add_argument("--directory", type=Path, help="for temporary data and model files; must be on a disk")


def fit_file(estimator: str, data: Path, model: Path, **parameters: object) -> Usage:
    """`estimator` names a class of streamsvm, and `parameters` are its arguments."""
    # A bare script, so that none of the benchmark's own imports count towards time or memory.
    script = f"import sys, streamsvm; streamsvm.{estimator}(**{parameters!r}).fit(sys.argv[1]).save(sys.argv[2])"
    return run_measured([sys.executable, "-P", "-c", script, data, model])


def format_footprint_table(usage: Usage, data: Path, model_path: Path) -> str:
    model = streamsvm.load(model_path)
    rows = [
        ["file to saved model, s", usage.seconds],
        ["peak memory, MiB", usage.peak_bytes / MIB],
        ["data file, MiB", data.stat().st_size / MIB],
        ["model size / data size", model_path.stat().st_size / data.stat().st_size],
        ["regions", len(model.regions_)],
        ["largest gap", float(model.regions_["gap"].max())],
        ["tol", model.tol],
    ]
    return format_markdown_table(["streamsvm", "value"], rows)
