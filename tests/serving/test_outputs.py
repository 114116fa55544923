import csv
import datetime
import errno
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from output_files import write_function_results

from streamsvm.io import convert_to_source, open_source

X = np.arange(100.0)[:, None]
KILLED_RUN = """
import os, sys, numpy as np
sys.path.append(sys.argv[2])
from streamsvm.io import convert_to_source
from output_files import write_function_results
predict = lambda X: os.kill(os.getpid(), 9) if X[0, 0] == 60 else 2 * X[:, 0]
source = convert_to_source(np.arange(100.0)[:, None], need_target=False)
write_function_results(source, sys.argv[1], predict, fingerprint="model", rows=20)
"""


def write_output(X, path, predict=lambda X: 2 * X[:, 0], fingerprint="model", rows=7, **options):
    write_function_results(
        convert_to_source(X, need_target=False), path, predict, fingerprint=fingerprint, rows=rows, **options
    )


@pytest.mark.parametrize("suffix", ["h5", "nc", "zarr", "parquet", "csv", "csv.gz"])
def test_kept_columns_and_labels_survive(suffix, tmp_path):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None, 3], "Int64"), "town": ['Łódź, "PL"', "b", None]})
    frame["day"] = pd.to_datetime(["2020-01-01", "2020-01-02", None])
    path = tmp_path / f"out.{suffix}"
    write_output(frame, path, lambda X: np.array(["nein", "sí"])[np.isnan(X[:, 0]) * 1], rows=2, keep=list(frame))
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
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, path, Path(__file__).parents[1]]).returncode == -9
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


@pytest.mark.parametrize("container", ["parquet", "arrow", "pandas", "polars"])
def test_keep_copies_any_arrow_type_to_parquet(container, tmp_path):
    columns = {"a": [1.0, 2.0] * 5, "big": pa.array([2**64 - 1, None] * 5, pa.uint64()), "raw": [b"\xff", b""] * 5}
    columns |= {"list": [[1, 2], None] * 5, "record": [{"k": 1}, None] * 5, "price": [Decimal("1.10"), None] * 5}
    if container in ("parquet", "arrow"):
        columns |= {
            "uuid": pa.array([bytes(range(16)), None] * 5, pa.uuid()),
            "view": pa.array(list("abcdefghij"), pa.string_view()),
        }
    pq.write_table(table := pa.table(columns), tmp_path / "in.parquet")
    inputs = {"parquet": tmp_path / "in.parquet", "arrow": table, "pandas": table.to_pandas(integer_object_nulls=True)}
    data = pl.from_arrow(table) if container == "polars" else inputs[container]
    source, _ = open_source(data, columns=["a"]).split(0.3)
    write_output(source, tmp_path / "out.parquet", keep=list(columns), rows=4)
    expected = [table.to_pylist()[source.row_number(index)] for index in range(len(source))]
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction").to_pylist() == expected


def test_keep_copies_csv_cells_as_they_are_spelled(tmp_path):
    columns = {"zip": ["00501", "-1"], "phone": ["+4912", "+12"], "id": [str(2**60 + 1), "0.5"], "land": ["NA", "DE"]}
    respelled = {"code": ["250.10", "-1E5"], "flag": ["TRUE", "false"], "time": ["2024-01-01T10:00:00+02:00"] * 2}
    pd.DataFrame({"a": [1, 2]} | columns | respelled).to_csv(tmp_path / "in.csv", index=False)
    source = open_source(tmp_path / "in.csv", columns=["a"])
    write_output(source, tmp_path / "out.csv", keep=[*columns, *respelled])
    write_output(source, tmp_path / "out.parquet", keep=list(columns))
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert written.drop(columns="prediction").to_dict("list") == columns | respelled
    assert pq.read_table(tmp_path / "out.parquet", columns=list(columns)).to_pydict() == columns


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_keep_rounds_no_64_bit_id(suffix, tmp_path):
    ids, flags = [2**60 + 1, 2**63 - 1], [True, False]
    xr.Dataset({"a": ("obs", [1.0, 2]), "id": ("obs", ids), "flag": ("obs", flags)}).to_netcdf(
        tmp_path / "in.nc", encoding={"id": {"_FillValue": -1}}
    )
    write_output(tmp_path / "in.nc", tmp_path / f"out.{suffix}", keep=["id", "flag"])
    written = xr.load_dataset(tmp_path / f"out.{suffix}")
    assert (written["id"].values.tolist(), written["flag"].values.tolist(), written["flag"].dtype) == (ids, flags, bool)


def test_keep_rounds_no_id_across_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cell in {"0.csv": 2**60 + 1, "1.csv": "", "2.csv": 0.5}.items():
        (tmp_path / name).write_text(f"a,id\n1,{cell}\n")
    write_output("[01].csv", "out.parquet", keep="id")
    assert pq.read_table("out.parquet")["id"].to_pylist() == [2**60 + 1, None]
    with pytest.raises(ValueError, match=r"'id'.*would round its integers"):
        write_output("*.csv", "out.parquet", keep="id")


@pytest.mark.parametrize("suffix", ["h5", "nc", "parquet"])
def test_file_system_without_locks(suffix, tmp_path):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "")):
        write_output(X, tmp_path / f"out.{suffix}")
    assert_array_equal(next(open_source(tmp_path / f"out.{suffix}").iter_chunks()).X, 2 * X)
    assert os.listdir(tmp_path) == [f"out.{suffix}"]


def test_keep_writes_the_objects_of_a_frame_to_csv_as_text(tmp_path):
    cells = {"day": datetime.date(2024, 1, 2), "start": datetime.time(8, 30), "price": Decimal("1.10"), "id": 2**70 + 1}
    for library in pd, pl:
        source = open_source(library.DataFrame([{"a": 1.0} | cells]), columns=["a"])
        write_output(source, tmp_path / "out.csv", keep=list(cells))
        assert pd.read_csv(tmp_path / "out.csv", dtype=str).iloc[0].tolist()[:-1] == list(map(str, cells.values()))
