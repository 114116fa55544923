import csv
import errno
import os
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from streamsvm.io import convert_to_source, open_source
from streamsvm.serving.outputs import write_predictions

X = np.arange(100.0)[:, None]
KILLED_RUN = """
import os, sys, numpy as np
from streamsvm.io import convert_to_source
from streamsvm.serving.outputs import write_predictions
predict = lambda X: os.kill(os.getpid(), 9) if X[0, 0] == 60 else 2 * X[:, 0]
source = convert_to_source(np.arange(100.0)[:, None], need_target=False)
write_predictions(source, sys.argv[1], predict, fingerprint="model", rows=20)
"""


def write_output(X, path, predict=lambda X: 2 * X[:, 0], fingerprint="model", rows=7, **options):
    write_predictions(
        convert_to_source(X, need_target=False), path, predict, fingerprint=fingerprint, rows=rows, **options
    )


@pytest.mark.parametrize("suffix", ["h5", "nc", "parquet", "csv", "csv.gz"])
def test_kept_columns_and_labels_survive(suffix, tmp_path):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None, 3], "Int64"), "town": ['Łódź, "PL"', "b", None]})
    frame["day"] = pd.to_datetime(["2020-01-01", "2020-01-02", None])
    path = tmp_path / f"out.{suffix}"
    write_output(
        frame, path, lambda X: np.array(["nein", "sí"], object)[np.isnan(X[:, 0]) * 1], rows=2, keep=list(frame)
    )
    written = open_source(path)
    ids, towns, labels = (
        column.tolist() for column in next(written.iter_kept_columns(["id", "town", "prediction"], 9))
    )
    assert (ids, towns, labels) == ([2**60 + 1, None, 3], ['Łódź, "PL"', "b", None], ["nein", "sí", "nein"])
    assert_array_equal(open_source(path, y="day").read_y(), [1577836800, 1577923200, np.nan])
    assert os.listdir(tmp_path) == [path.name]


def test_matrices_have_labelled_columns(tmp_path):
    for name in ("out.h5", "out.parquet"):
        write_output(X, tmp_path / name, lambda X: X * [1, 3], column_labels=[0.05, 0.95])
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet")[["prediction_0.05", "prediction_0.95"]], X * [1, 3])
    with h5py.File(tmp_path / "out.h5") as file:
        assert_array_equal(file["prediction"], X * [1, 3])
        assert list(file["prediction"].attrs["columns"]) == ["0.05", "0.95"]


def test_csv_text_is_never_a_formula(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", " @SUM(A1)", "-1", "-1+2", "a=b"]})
    write_output(frame, tmp_path / "out.csv", lambda X: np.full(len(X), "+x"), keep="=name")
    with open(tmp_path / "out.csv") as file:
        names, labels = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", "'=1+1", "' @SUM(A1)", "-1", "'-1+2", "a=b")
    assert set(labels[1:]) == {"'+x"}


@pytest.mark.parametrize(
    ("changed_row", "fingerprint", "first_predicted"), [(99, "model", 60), (45, "model", 40), (99, "other", 0)]
)
def test_a_killed_run_resumes_from_its_valid_blocks(changed_row, fingerprint, first_predicted, tmp_path):
    path, predicted, reported = tmp_path / "out.h5", [], []
    path.write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, path]).returncode == -9
    assert path.read_text() == "old"
    changed = np.where(changed_row == X, -1, X)
    write_output(
        changed, path, lambda X: predicted.extend(X[:, 0]) or 2 * X[:, 0], fingerprint, progress=reported.append
    )
    assert (predicted, sum(reported)) == (changed[first_predicted:, 0].tolist(), 100)
    with h5py.File(path) as file:
        assert_array_equal(file["prediction"], 2 * changed[:, 0])
    assert os.listdir(tmp_path) == ["out.h5"]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(os, "pwrite", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*out\.h5"):
        write_output(X, tmp_path / "out.h5")
    assert not os.listdir(tmp_path)


def test_invalid_outputs_are_rejected_before_predicting(tmp_path):
    (tmp_path / "in.csv").write_text("prediction\n1\n")
    (tmp_path / "link.csv").symlink_to(tmp_path / "in.csv")
    cases = [("link.csv", None, "input itself"), ("a.xlsx", None, "which format")]
    for name, keep, cause in [*cases, ("a.h5", "id", "no column 'id'"), ("a.h5", "prediction", "two columns")]:
        with pytest.raises(ValueError, match=cause):
            write_output(tmp_path / "in.csv", tmp_path / name, predict=None, keep=keep)
    with pytest.raises(RuntimeError, match="Another run"):
        write_output(X, tmp_path / "a.h5", lambda X: write_output(X, tmp_path / "a.h5"))
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "link.csv"]


def test_keep_preserves_arrow_types(tmp_path):
    columns = {"id": pa.array([str(10**30 + 1), None]).cast(pa.decimal128(38, 0)), "a": [1.0, 2.0]}
    columns |= {"start": pa.array([1500, None], pa.time32("ms")), "kind": pa.array(["=a", None]).dictionary_encode()}
    pq.write_table(table := pa.table(columns), tmp_path / "in.parquet")
    for name in "out.parquet", "out.csv":
        write_output(tmp_path / "in.parquet", tmp_path / name, keep=table.column_names)
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction").equals(table)
    assert pd.read_csv(tmp_path / "out.csv")["kind"][0] == "'=a"
