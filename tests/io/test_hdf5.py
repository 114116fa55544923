import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal
from output_files import write_function_results

from streamsvm.io import open_source

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle", "ignore:object name is not")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture
def frame():
    times = pd.to_datetime(["2020-01-01", None, "2021-01-01 12:00"], format="ISO8601")
    columns = {"größe": [1.5, np.nan, 3], "n": [1, 2, 2**40], "ok": [True, False, True], "time": times}
    columns |= {"zoned": times.tz_localize("Europe/Berlin"), "span": times - times[0], "text": ["a", None, "nan"]}
    columns |= {"kind": pd.Categorical(["u", "v", None], ["w", "v", "u"])}
    return pd.DataFrame(columns, pd.Index([5, 6, 7], name="id"))


@pytest.mark.parametrize("layout", ["fixed", "table", "data_columns", "parquet"])
def test_a_stored_frame_equals_the_frame(layout, frame, path, read_matrix):
    if layout == "parquet":
        frame.set_axis(pd.Index([5, 6, 8], name="id")).to_parquet(path)
    elif layout == "fixed":
        frame = frame.drop(columns=["text", "kind"])
        frame.to_hdf(path, key="df")
    else:
        frame.to_hdf(path, key="df", format="table", data_columns=layout == "data_columns" or None)
    source, expected = open_source(path), open_source(frame)
    assert source.schema == expected.schema
    assert_array_equal(read_matrix(source), read_matrix(expected))
    assert next(source.iter_kept_columns(["id"], 2))[0].tolist() == [5, 6]


def test_wrong_names_and_lengths(path):
    with h5py.File(path, "w") as file:
        file["train/features"], file["train/labels"], file["short"] = np.ones((4, 2)), np.ones(4), np.ones(3)
    with pytest.raises(ValueError, match="It holds: 'short', 'train', 'train/features'"):
        open_source(path, X="feature")
    with pytest.raises(ValueError, match=r"no column 'label'.*'labels'"):
        open_source(path, X="train/features", y="label")
    with pytest.raises(ValueError, match="'short' has 3 rows, but the features have 4"):
        open_source(path, X="train/features", y="short")


@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_unwritten_data_is_an_error(chunks, path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("X", (6, 2), "f4", chunks=chunks)
        if chunks:
            dataset[:4] = 1
    with pytest.raises(ValueError, match="never written"):
        open_source(path)


def test_virtual_datasets(path, tmp_path, read_matrix):
    layout = h5py.VirtualLayout((4, 2), "f4")
    for start in (0, 2):
        with h5py.File(tmp_path / f"{start}.h5", "w") as file:
            file["X"] = np.full((2, 2), start + 1, "f4")
        layout[start : start + 2] = h5py.VirtualSource(f"{start}.h5", "X", (2, 2))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("X", layout)
    source = open_source(path)
    assert_array_equal(read_matrix(source)[:, 0], [1, 1, 3, 3])
    (tmp_path / "2.h5").unlink()
    with pytest.raises(ValueError, match=r"source file 2\.h5 is missing"):
        read_matrix(source)


def test_an_unknown_filter_and_a_missing_library_are_named(path, monkeypatch):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("X", (2, 2), "f4", chunks=(2, 2), compression=300, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0, 0), bytes(16))
    with pytest.raises(ValueError, match="needs HDF5 filter 300"):
        open_source(path)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[compression\]"'):
        open_source(path)


def test_enums_are_their_names(path):
    with h5py.File(path, "w") as file:
        file["X"] = np.ones((3, 2))
        file.create_dataset("y", data=[7, 1, 7], dtype=h5py.enum_dtype({"cat": 7, "dog": 1}))
    assert open_source(path).read_y().tolist() == ["cat", "dog", "cat"]


class FileCreatingPickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickle_is_run(frame, path, tmp_path):
    payload = FileCreatingPickle(tmp_path / "ran")
    np.save(tmp_path / "a.npy", np.array([payload]))
    frame.to_hdf(path, key="df", format="table")
    with h5py.File(path, "a") as file:
        file["df/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(payload, 0))
    for file, cause in [(tmp_path / "a.npy", "pickled"), (path, "cannot be read as a pandas frame")]:
        with pytest.raises(ValueError, match=cause):
            open_source(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_damaged_pandas_metadata_is_read_or_rejected(layout, frame, path, tmp_path, read_matrix):
    (frame if layout == "table" else frame.iloc[:, :6]).to_hdf(path, key="df", format=layout, index=False)
    with h5py.File(path) as file:
        nodes = []
        file.visit(nodes.append)
        targets = [
            (node, name)
            for node in nodes
            for name in file[node].attrs
            if name.islower()
            and file[node].attrs.get_id(name).dtype.kind == "S"
            and file[node].attrs.get_id(name).shape == ()
        ]
    rng, rejected_count = np.random.default_rng(0), 0
    for node, name in targets * 4:
        copy = shutil.copy(path, tmp_path / "copy.h5")
        with h5py.File(copy, "a") as file:
            damaged = bytearray(file[node].attrs.pop(name))
            damaged[rng.integers(len(damaged))] = rng.integers(1, 256)
            replacements = [np.bytes_(damaged), np.bytes_(damaged[: len(damaged) // 2 + 1]), 7, np.arange(3.0)]
            if (choice := rng.integers(5)) < 4:
                file[node].attrs[name] = replacements[choice]
        try:
            assert len(read_matrix(open_source(copy))) == 3
        except ValueError as error:
            assert "copy.h5" in str(error)
            rejected_count += 1
    assert rejected_count > 5


def write_datasets(path, attributes=(), **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values).attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("mappings", "cause"),
    [
        ([(np.s_[:2], "part.h5", np.s_[:2]), (np.s_[2:], "part.h5", np.s_[2:])], "mapping does not fit"),
        ([(np.s_[:2], "part.h5", np.s_[:2]), (np.s_[1:3], "part.h5", np.s_[:2])], "cover only 6 of its 8"),
        ([(np.s_[:2], "moved/part.h5", np.s_[:2])], "moved/part.h5 is missing"),
    ],
)
def test_partly_mapped_virtual_datasets_are_rejected(mappings, cause, path, tmp_path):
    write_datasets(tmp_path / "part.h5", X=np.ones((3, 2)))
    layout = h5py.VirtualLayout((4, 2), "f8")
    for rows, file_name, source_rows in mappings:
        layout[rows] = h5py.VirtualSource(file_name, "X", (4, 2))[source_rows]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("X", layout)
    with pytest.raises(ValueError, match=cause):
        open_source(path)


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_unfinished_contiguous_datasets_are_rejected(fill_value, path, read_matrix):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (900, 2), "f4", fillvalue=fill_value)[:333] = 1
        file.create_dataset("y", (900,), "f8", fillvalue=fill_value)[:300] = 1
        file["labels"] = np.arange(900)
    with pytest.raises(ValueError, match=r"from row 333 on.*allow_fill_rows"):
        read_matrix(open_source(path))
    assert len(read_matrix(open_source(path, allow_fill_rows=True))) == 900
    assert len(read_matrix(open_source(path, y="labels"))) == 900


def test_r_missing_values(path, read_matrix):
    integers = np.array([1, -(2**31)], "i4")
    assert_array_equal(read_matrix(open_source(write_datasets(path, X=[integers] * 3))), [[1, np.nan]] * 3)
    assert_array_equal(read_matrix(open_source(write_datasets(path, X=np.rec.fromarrays([integers])))), [[1], [np.nan]])
    assert_array_equal(read_matrix(open_source(write_datasets(path, {"as.na": 1}, g=[b"NA", b"a"]))), [[np.nan], [0]])


def test_matrix_orientation_of_training_applies_without_a_target(path, read_by_schema):
    X = np.arange(18.0).reshape(6, 3)
    schema = open_source(write_datasets(path, X=X.T, y=np.ones(6))).schema
    assert_array_equal(read_by_schema(write_datasets(path, X=X[:3].T), schema), X[:3])


def test_matlab_text_and_unsupported_arrays(path):
    labels = np.array([list(b"high"), list(b"low ")], "u2").T
    with h5py.File(
        write_datasets(path, {"MATLAB_class": "double"}, X=np.ones((3, 2)), cube=np.ones((2, 2, 2))), "a"
    ) as file:
        file.create_dataset("y", data=labels).attrs["MATLAB_class"] = "char"
        file.create_dataset("empty", data=[0, 10]).attrs.update(MATLAB_class="double", MATLAB_empty=1)
        file.create_dataset("cell", (1, 2), h5py.ref_dtype).attrs["MATLAB_class"] = "cell"
        file.create_group("csc").attrs["MATLAB_sparse"] = 3
    assert open_source(path).read_y().tolist() == ["high", "low"]
    for name, cause in {"cube": "has shape", "empty": "empty MATLAB", "cell": "MATLAB cell", "csc": "sparse"}.items():
        with pytest.raises(ValueError, match=cause):
            open_source(path, X=name)


def test_several_tables_require_a_choice(path):
    with pytest.raises(ValueError, match=r"several tables.*'a', 'b'"):
        open_source(write_datasets(path, a=np.ones((2, 2)), b=np.ones((2, 2))))


def test_pickled_text_is_rejected_with_the_remedy(frame, path, read_matrix):
    frame[["n", "text"]].astype({"text": object}).to_hdf(path, key="df")
    with pytest.raises(ValueError, match=r"'text' is stored as a pickle.*format=\"table\""):
        read_matrix(open_source(path))


WRITER_SCRIPT = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    X = file.create_dataset("X", data=[[1.0, 2.0]] * 2, maxshape=(None, 2))
    if sys.argv[2] == "True":
        file.swmr_mode = True
    while True:
        file.flush()
        print(flush=True)
        if not sys.stdin.readline():
            break
        X.resize(len(X) + 1, 0)
        X[-1] = 7
"""


@pytest.mark.parametrize("is_swmr", [True, False])
def test_files_with_a_writer(is_swmr, path, read_matrix):
    command = [sys.executable, "-c", WRITER_SCRIPT, path, str(is_swmr)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        writer.stdout.readline()
        if is_swmr:
            source = open_source(path)
            print(file=writer.stdin, flush=True)
            writer.stdout.readline()
            assert_array_equal(read_matrix(source), [[1, 2]] * 2)
        else:
            with pytest.raises(ValueError, match="open for writing"):
                open_source(path)


def test_file_that_this_process_opened_without_locking(path, read_matrix):
    with h5py.File(write_datasets(path, X=np.eye(2)), locking=False):
        assert_array_equal(read_matrix(open_source(path)), np.eye(2))


@pytest.mark.parametrize(("chunks", "max_reads"), [((20_000, 4), 1.5), ((20_000, 1), 4.5)])
def test_chunks_larger_than_the_cache_are_not_read_for_each_batch(chunks, max_reads, path, read_matrix, monkeypatch):
    monkeypatch.setattr("streamsvm.io.hdf5.fields.MAX_CACHE_BYTES", 1000)
    X = np.random.default_rng(0).random((20_000, 4))
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, chunks=chunks, compression="gzip")
    source, process = open_source(path), psutil.Process()
    if not hasattr(process, "io_counters"):
        pytest.skip("the system does not count the bytes read")
    start = process.io_counters().read_chars
    assert_array_equal(read_matrix(source, 500), X)
    assert process.io_counters().read_chars - start < max_reads * path.stat().st_size


PERIOD_FREQUENCIES = ["Y-JUN", "Q-MAR", "M", "W-TUE", "D", "min"]
INDEXES = [pd.period_range("2020-02-03", periods=3, freq=frequency, name="id") for frequency in PERIOD_FREQUENCIES]
INDEXES += [pd.CategoricalIndex(["b", "a", "b"], name="id"), pd.RangeIndex(5, 11, 2, name="id")]
INDEXES += [pd.MultiIndex.from_arrays([[9, 4, 9], [1, 2, 3]], names=["id", "visit"])]
INDEXES += [pd.date_range("2021-01-01 09:00", periods=3, tz="Asia/Tokyo", name="id")]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
@pytest.mark.parametrize("container", ["frame", "parquet", "fixed", "table"])
def test_keep_copies_an_index_with_its_type(index, container, path, tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0]}, index)
    if container == "parquet":
        frame.to_parquet(path)
    elif container != "frame":
        frame.to_hdf(path, key="df", format=container, index=False)
    source, output = open_source(frame if container == "frame" else path), tmp_path / "out.parquet"
    write_function_results(source, output, lambda X: X[:, 0], keep="id", fingerprint="", rows=2)
    is_converted = isinstance(index, pd.PeriodIndex) and container in ("fixed", "table")
    expected = index.start_time if is_converted else index.get_level_values("id")
    assert list(map(str, pd.read_parquet(output)["id"])) == list(map(str, expected))
