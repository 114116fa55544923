import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from streamsvm.io import open_source


@pytest.fixture
def dataset(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2, 3], "town": ["New York/NY", "Ulm", None], "year": [2020, 2021, 2021]})
    frame.to_parquet(tmp_path / "dataset", partition_cols=["year", "town"], index=False)
    (tmp_path / "dataset" / "_SUCCESS").touch()
    return tmp_path / "dataset"


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_partition_keys_are_categorical_features(pattern, dataset, read_matrix):
    source = open_source(dataset / pattern)
    assert source.schema.categories == {1: (2020, 2021), 2: ("New York/NY", "Ulm")}
    assert_array_equal(read_matrix(source), [[1, 0, 0], [2, 1, 1], [3, 1, np.nan]])


def test_keys_above_the_named_path_are_read_only_on_request(dataset, read_by_schema, read_kept):
    partition = dataset / "year=2021" / "town=Ulm"
    assert open_source(partition).feature_names == ("a",)
    assert read_kept(open_source(partition, columns=["year"]), "town") == ["Ulm"]
    assert_array_equal(read_by_schema(partition, open_source(dataset).schema), [[2, 1, 1]])


def test_directories_that_are_not_plain_datasets_are_rejected(dataset):
    (dataset / "notes.csv").write_text("a\n1\n")
    with pytest.raises(IsADirectoryError, match=r"notes\.csv"):
        open_source(dataset)
    (dataset / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        open_source(dataset)


def test_int96_timestamps_do_not_overflow(tmp_path, read_matrix):
    times, path = [datetime(9999, 12, 31, tzinfo=UTC), datetime(1500, 1, 1, tzinfo=UTC)], tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": times}), path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_matrix(open_source(path))[:, 0].tolist() == [time.timestamp() for time in times]


def test_integer_categoricals_stay_categorical(tmp_path):
    frame = pd.DataFrame({"store": pd.Categorical([500, 10, None])})
    frame.to_parquet(tmp_path / "a.parquet")
    assert open_source(tmp_path / "a.parquet").schema == open_source(frame).schema


def test_a_key_that_the_files_also_store_is_read_from_the_files(tmp_path, read_matrix):
    (tmp_path / "year=2020").mkdir()
    pd.DataFrame({"year": [2020.5]}).to_parquet(tmp_path / "year=2020" / "a.parquet")
    assert_array_equal(read_matrix(open_source(tmp_path)), [[2020.5]])


def test_keys_keep_leading_zeros_and_dates_are_times(tmp_path, read_kept, read_matrix, read_by_schema):
    frame = pd.DataFrame({"a": [1.0, 2], "zip": ["00501", "90210"], "day": pd.date_range("1970-01-02", periods=2).date})
    frame.to_parquet(tmp_path, partition_cols=["zip", "day"], index=False)
    source = open_source(tmp_path)
    assert read_kept(source, "zip") == ["00501", "90210"]
    for X in source, frame:
        assert_array_equal(read_by_schema(X, source.schema), [[1, 0, 86_400], [2, 1, 172_800]])


def test_keys_of_csv_files_are_features(tmp_path, read_matrix):
    for region in "north", "south":
        (tmp_path / f"region={region}").mkdir()
        (tmp_path / f"region={region}" / "part.csv").write_text("a,y\n7,1\n")
    assert_array_equal(read_matrix(open_source(tmp_path / "*" / "*.csv")), [[7, 0], [7, 1]])


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.binary(), pa.binary(4), pa.string_view()])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_text_in_any_encoding_is_categorical(arrow_type, use_dictionary, tmp_path, read_matrix):
    table = pa.table({"city": pa.array([b"Rome"] * 150 + [b"Oslo", None] * 75, arrow_type)})
    pq.write_table(table, tmp_path / "a.parquet", 120, use_dictionary=use_dictionary)
    assert_array_equal(read_matrix(open_source(tmp_path / "a.parquet"), start=130)[:, 0], [1] * 20 + [0, np.nan] * 75)


def test_reading_does_not_import_pandas(dataset):
    code = "import sys, streamsvm; list(streamsvm.open_source(sys.argv[1]).iter_chunks()); print(*sys.modules)"
    assert "pandas" not in subprocess.check_output([sys.executable, "-c", code, dataset], text=True).split()
