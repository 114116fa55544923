"""The SUSY experiment, on generated rows in the format of UCI's file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "experiments.py"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")
def test_susy_experiment_reads_label_from_first_column(tmp_path):
    X = np.random.default_rng(0).normal(size=(1000, 18)).astype(np.float32)
    np.savetxt(path := tmp_path / "SUSY.csv.gz", np.column_stack([X[:, 17] > 0, X]), "%.18e", ",")
    command = [sys.executable, SCRIPT, "susy", "--file", path, "--figures", tmp_path, "--cores", "1", "--trees", "20"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[2:]
    cells = [line.split(" | ") for line in lines]
    assert [row[1:3] for row in cells] == [["800", "streamsvm"], ["800", "random forest"]]
    assert all(float(row[3]) > 95 for row in cells)
    assert (tmp_path / "thesis-susy.png").read_bytes().startswith(b"\x89PNG")
