import datetime
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from streamsvm.io import Schema, convert_to_source, open_source

NAN = np.nan


def create_numbered_source(row_count):
    return open_source(np.arange(row_count, dtype=float)[:, None], y=np.arange(row_count))


def test_importing_loads_no_heavy_library():
    libraries = {"sklearn", "numba", "pandas", "duckdb", "pyarrow", "netCDF4"}
    code = f"import sys, streamsvm.io.small_batch; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("stored_dtype", "expected_dtype"), [("f4", "f4"), (">f4", "f4"), ("i2", "f4"), ("i4", "f8"), ("f8", "f8")]
)
def test_float32_is_used_only_where_lossless(stored_dtype, expected_dtype):
    X = np.arange(6).reshape(3, 2).astype(stored_dtype)
    (chunk,) = open_source(X).iter_blocks(3)
    assert chunk.features.dtype == expected_dtype
    assert np.shares_memory(chunk.features, X) == (stored_dtype == expected_dtype)


@pytest.mark.parametrize("library", [pd, pl])
def test_frames(library, read_matrix):
    days = np.array(["1970-01-02", "NaT", "1970-01-01"], "datetime64[ms]")
    frame = library.DataFrame({"n": [1, None, 3], "text": ["b", None, "a"], "day": days, "ok": [True, None, False]})
    source = convert_to_source(frame, library.Series(["x", None, "w"]), need_target=True)
    assert source.schema == Schema(4, ("n", "text", "day", "ok"), {1: ("a", "b")})
    assert_array_equal(read_matrix(source), [[1, 1, 86400, 1], [NAN] * 4, [3, 0, 0, 0]])
    assert next(source.iter_blocks(3)).targets.tolist() == [[1], [-1], [0]]
    assert source.read_y().tolist() == ["x", None, "w"]


def test_pandas_extension_types(read_matrix):
    frame = pd.DataFrame({"n": pd.array([7, None], "Int64"), "c": pd.Categorical([20, 10], [30, 20, 10])})
    assert_array_equal(read_matrix(open_source(frame)), [[7, 1], [NAN, 0]])
    assert_array_equal(read_matrix(open_source(frame).prepare_training(None)), [[7, 20], [NAN, 10]])


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5, 6], [6, 0, 1, 2, 3, 5], [5, 4, 3, 2, 1], [0, 0, 0, 0]])
def test_columns_of_a_long_matrix_in_any_order(order, read_matrix, tmp_path):
    X = np.random.default_rng(0).random((9000, 7))
    np.save(tmp_path / "X.npy", X)
    assert_array_equal(read_matrix(open_source(tmp_path / "X.npy", columns=order), 8000), X[:, order])


@pytest.mark.parametrize("specification", [["b"], [1], [False, True]])
def test_categorical_features(specification, read_matrix):
    source = open_source(pd.DataFrame({"a": [1, 2, 3], "b": [9.0, NAN, 4.0]})).prepare_training(specification)
    assert source.schema.categories == {1: (4.0, 9.0)}
    assert_array_equal(read_matrix(source), [[1, 1], [2, NAN], [3, 0]])


@pytest.mark.parametrize("specification", [["c"], [2], [True], "auto"])
def test_wrong_categorical_features(specification):
    with pytest.raises(ValueError, match=r"categorical_features.*'a', 'b'"):
        open_source(pd.DataFrame({"a": [1], "b": [2]})).prepare_training(specification)


def test_features_are_matched_by_name_and_recoded(read_by_schema):
    schema = Schema(3, ("a", "text", "code"), {1: ("p", "q"), 2: ("007", "A")})
    frame = pd.DataFrame({"id": [[], []], "code": [7, 8], "text": ["new", " q"], "a": [1, 2]})
    for X in frame, frame.rename(columns=str.upper), frame.to_dict("records"), frame.drop(columns="id").to_dict("list"):
        assert_array_equal(read_by_schema(X, schema), [[1, NAN, 0], [2, 1, NAN]])
    for X, cause in [
        (frame.drop(columns="text"), "lacks features that the model was fitted on: 'text'"),
        (frame.rename(columns={"a": "A"}), "lacks features that the model was fitted on: 'a'"),
        (np.ones((1, 2)), "X has 2 features, but the model is expecting 3 features as input"),
        (np.ones((1, 3)), "holds numbers, but text such as 'p'"),
        (frame.assign(a="x"), "holds text such as 'x'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read_by_schema(X, schema)


def test_an_id_is_rejected_as_a_category():
    with pytest.raises(ValueError, match=r"'id' has more than 100,000.*exclude"):
        _ = open_source(pd.DataFrame({"id": np.arange(100_001).astype(str)})).schema


@pytest.mark.parametrize(
    ("X", "y", "cause"),
    [
        (np.ones((3, 1)), [1, 2], "inconsistent numbers"),
        (np.ones(3), [1, 2, 3], "Expected 2D"),
        (np.ones((0, 2)), [], "0 sample"),
        (np.ones((2, 1)), np.ones((2, 2, 2)), "1d array"),
        (np.ones((2, 1)), None, "requires y"),
    ],
)
def test_wrong_shapes(X, y, cause):
    with pytest.raises(ValueError, match=cause):
        convert_to_source(X, y, need_target=True)


def test_nested_splits_partition_the_rows(read_matrix):
    rest, test = create_numbered_source(150_001).split(0.2)
    train, validation = rest.split(0.25)
    rows = [part.read_y() for part in (train, validation, test)]
    assert_array_equal(np.sort(np.concatenate(rows)), np.arange(150_001))
    assert [len(part) / 150_001 for part in (train, validation, test)] == pytest.approx([0.6, 0.2, 0.2], abs=0.005)
    assert_array_equal(read_matrix(validation, 5000, start=20_000)[:, 0], rows[1][20_000:])
    assert validation.row_number(29_000) == rows[1][29_000]
    assert_array_equal(convert_to_source(test, -rows[2], need_target=True).read_y(), -rows[2])
    assert not np.array_equal(create_numbered_source(150_001).split(0.2, random_state=1)[1].read_y()[:50], rows[2][:50])


def test_groups_stay_together():
    frame = pd.DataFrame({"family": np.arange(3000) % 300})
    source = convert_to_source(frame, frame["family"], need_target=True)
    train, test = source.split(groups="family")
    assert not set(train.read_y()) & set(test.read_y())
    assert_array_equal(source.split(groups=frame["family"].astype(str))[1].read_y(), test.read_y())
    with pytest.raises(ValueError, match="too few groups"):
        source.split(groups=np.zeros(3000))


def test_a_glob_joins_files_in_natural_order_by_column_name(tmp_path, read_matrix):
    pd.DataFrame({"a": [1, 2], "t": ["z", "x"], "y": [1, 2]}).to_parquet(tmp_path / "part2.parquet")
    pd.DataFrame({"y": [3.5], "t": ["y"], "a": [3]}).to_csv(tmp_path / "part10.csv", index=False)
    source = open_source(tmp_path / "part*", sample_weight=[4, 5, 6])
    assert_array_equal(read_matrix(source, start=1), [[2, 0], [3, 1]])
    assert [(*chunk.targets[0], *chunk.weights) for chunk in source.iter_blocks(1)] == [(1, 4), (2, 5), (3.5, 6)]
    (tmp_path / "part11.csv").write_text("a,other,y\n1,2,3\n")
    with pytest.raises(ValueError, match="different columns"):
        open_source(tmp_path / "part*")


def test_threads_share_a_source_and_no_file_stays_open(tmp_path, read_matrix):
    X = np.random.default_rng(0).random((2000, 3))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", data=X, compression="gzip")
    source = open_source(tmp_path / "a.h5")
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(read, X) for read in pool.map(read_matrix, [source] * 8))
    h5py.File(tmp_path / "a.h5", "w").close()
    with pytest.raises(ValueError, match="has changed"):
        read_matrix(source)


ARROW_COLUMNS = {
    "duration": (pa.array([datetime.timedelta(seconds=90), None]), 90),
    "time": (pa.array([datetime.time(0, 1, 30), None]), 90),
    "date": (pa.array([datetime.date(1970, 1, 2), None]), 86_400),
    "zoned": (pa.array([60, None], pa.timestamp("s", "Asia/Tokyo")), 60),
    "boolean": (pa.array([True, None]), 1),
    "decimal": (pa.array(["1.25", None]).cast(pa.decimal128(5, 2)), 1.25),
    "dictionary": (pa.array([500, None]).dictionary_encode(), 0),
}


@pytest.mark.parametrize(
    "convert_table",
    [lambda table: table, pa.Table.to_pandas, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow],
    ids=["arrow", "pandas", "pandas_arrow", "polars"],
)
def test_all_frame_libraries_give_the_same_values(convert_table, read_matrix):
    names = [name for name in ARROW_COLUMNS if name != "dictionary" or convert_table is not pl.from_arrow]
    source = open_source(convert_table(pa.table({name: ARROW_COLUMNS[name][0] for name in names})))
    assert_array_equal(read_matrix(source), [[ARROW_COLUMNS[name][1] for name in names], [NAN] * len(names)])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1.5, "?", 3], [1.5, NAN, 3]),
        (["1.5", "?", "3"], [1.5, NAN, 3]),
        (["1970-01-02", None, "1970-01-01 00:01"], [86_400, NAN, 60]),
        (["30", "10", "20"], [2, 0, 1]),
        (["a ", "a", "b"], [0, 0, 1]),
        (pd.Categorical(["1970-01-02", "?", "?"]), [0, 1, 1]),
        (pd.period_range("1970-01", periods=3, freq="D"), [0, 86_400, 172_800]),
    ],
)
def test_type_of_a_text_column(cells, expected, read_matrix):
    assert_array_equal(read_matrix(open_source(pd.DataFrame({"a": cells})))[:, 0], expected)


def test_a_word_among_many_numbers_is_rejected_unless_they_are_categories():
    source = open_source({"age": [*np.arange(50) + 0.5, "old"]})
    with pytest.raises(ValueError, match=r"'age' holds 'old' in data row 50.*categorical_features"):
        _ = source.schema
    assert len(source.prepare_training(["age"]).schema.categories[0]) == 51


def test_a_column_named_y_is_a_feature_where_it_is_not_the_target(tmp_path, read_by_schema):
    path = tmp_path / "points.parquet"
    pd.DataFrame({"x": [1.0], "y": [2.0], "z": [3.0]}).to_parquet(path)
    assert convert_to_source(open_source(path), "z", need_target=True).feature_names == ("x", "y")
    assert open_source(path, columns=[0, 1]).feature_names == ("x", "y")
    assert_array_equal(read_by_schema(path, Schema(3)), [[1, 2, 3]])
    assert_array_equal(read_by_schema(path, Schema(2)), [[1, 3]])


@pytest.mark.parametrize("column_count", [8, 11])
def test_large_batches_of_columns_are_stacked_in_order(column_count, read_matrix, tmp_path):
    X = np.random.default_rng(0).integers(0, 999, (70_000, column_count))
    columns = {f"c{index}": X[:, index].astype(["f4", "i8", ">f8"][index % 3]) for index in range(column_count)}
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    for data in columns, np.asfortranarray(X), tmp_path / "X.npy":
        assert_array_equal(read_matrix(open_source(data), 66_000), X)
