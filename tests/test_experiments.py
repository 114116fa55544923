"""The scripts of docs/experiments.md run, at small sizes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")


def run_benchmark(script, *arguments):
    """Return the cells of each row of the Markdown table that the script prints."""
    command = [sys.executable, BENCHMARK_DIRECTORY / script, *arguments, "--cores", "1"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]


def test_susy_experiment_reads_label_from_first_column(tmp_path):
    X = np.random.default_rng(0).normal(size=(500, 18)).astype(np.float32)
    np.savetxt(path := tmp_path / "SUSY.csv.gz", np.column_stack([X[:, 17] > 0, X]), "%.18e", ",")
    rows = run_benchmark("accuracy.py", "susy", path, "--trees", "20")
    assert [row[1] for row in rows] == ["400"] * 3
    assert all(float(row[2]) > 90 for row in rows)


def test_contamination_experiment_stays_within_its_bound_and_writes_a_plot(tmp_path):
    rows = run_benchmark("experiments.py", "contamination", "--plot", tmp_path / "plot.png")
    assert [row[0] for row in rows] == ["two regions", "one global SVM"]
    assert all(0 < float(row[1]) < float(row[2].replace(",", "")) for row in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
