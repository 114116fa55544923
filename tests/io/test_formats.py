"""One table, written in each format by that format's library or in its program's layout."""

import pickle

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file

from streamsvm import StreamSVR, open_source

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")

RNG = np.random.default_rng(0)
NUMERIC_NAMES = ["age", "hours", "score"]
TABLE = pd.DataFrame(
    {
        "age": RNG.integers(18, 80, 300),
        "hours": RNG.normal(40, 5, 300).round(2),
        "score": RNG.normal(size=300).round(3),
        "region": RNG.choice(["Skåne", "Tirol", "Łódzkie"], 300),
        "label": RNG.choice(["high", "low"], 300),
        "income": RNG.uniform(1, 9, 300).round(2),
    }
)
X, Y = TABLE[NUMERIC_NAMES].to_numpy(), TABLE["income"].to_numpy()


def write_datasets(path, datasets, attributes=(), **storage):
    with h5py.File(path, "w", track_order=True) as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **storage).attrs.update(attributes)


def convert_to_arrays(frame):
    return {
        name: np.char.encode(values.tolist()) if values.dtype == "str" else values for name, values in frame.items()
    }


def write_compound(frame, path):
    arrays = convert_to_arrays(frame)
    write_datasets(path, {"table": np.rec.fromarrays(list(arrays.values()), names=list(arrays))})


def write_anndata(frame, path):
    observations = frame.drop(columns=NUMERIC_NAMES).rename(index=str)
    anndata.AnnData(frame[NUMERIC_NAMES].to_numpy(), observations, pd.DataFrame(index=NUMERIC_NAMES)).write_h5ad(path)
    with h5py.File(path, "a") as file:
        file["X"].attrs["rhdf5-NA.OK"] = 1  # as anndataR leaves it


def write_vaex(frame, path):
    write_datasets(path, {f"table/columns/{name}/data": values for name, values in convert_to_arrays(frame).items()})
    with h5py.File(path, "a") as file:
        file["table"].attrs["type"] = "table"


MATRIX_WRITERS = {
    "plain.h5": lambda path: write_datasets(path, {"X": X, "y": Y}),
    "column_target.h5": lambda path: write_datasets(path, {"X": X, "y": Y[:, None]}),
    "big_endian.h5": lambda path: write_datasets(path, {"X": X, "y": Y}, dtype=">f8"),
    "blosc.h5": lambda path: write_datasets(path, {"X": X, "y": Y}, **hdf5plugin.Blosc()),
    "zstd.h5": lambda path: write_datasets(path, {"X": X, "y": Y}, **hdf5plugin.Zstd()),
    "matlab.mat": lambda path: write_datasets(path, {"X": X.T, "y": Y[None]}, {"MATLAB_class": "double"}),
    "rhdf5.h5": lambda path: write_datasets(path, {"X": X.T, "y": Y}, {"rhdf5-NA.OK": 1}),
    "rhdf5_native.h5": lambda path: write_datasets(path, {"X": X, "y": Y}, {"rhdf5-NA.OK": 1}),
    "hdf5r.h5": lambda path: write_datasets(path, {"X": X.T, "y": Y}),
    "table.libsvm": lambda path: dump_svmlight_file(X, Y, str(path), zero_based=False),
    "X.npy": lambda path: np.save(path, X),
}
TABLE_WRITERS = {
    "compound.h5": write_compound,
    "columns.h5": lambda frame, path: write_datasets(path, convert_to_arrays(frame)),
    "pandas.h5": lambda frame, path: frame.to_hdf(path, key="df", format="table", index=False),
    "table.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=70, index=False),
    "table.csv": lambda frame, path: frame.to_csv(path, index=False),
    "table.csv.gz": lambda frame, path: frame.to_csv(path, index=False, sep=";"),
    "table.nc": lambda frame, path: frame.to_xarray().to_netcdf(path),
}
OTHER_TABLE_WRITERS = {
    "anndata.h5ad": write_anndata,
    "vaex.hdf5": write_vaex,
    "categorical.h5": lambda frame, path: frame.astype({"region": "category"}).to_hdf(path, key="df", format="table"),
    "classic.nc": lambda frame, path: frame.to_xarray().to_netcdf(path, format="NETCDF3_CLASSIC"),
}


@pytest.mark.parametrize("name", MATRIX_WRITERS)
def test_matrices_equal_the_reference(name, tmp_path, read_matrix):
    MATRIX_WRITERS[name](tmp_path / name)
    np.save(tmp_path / "y.npy", Y)
    source = open_source(tmp_path / name, y=tmp_path / "y.npy" if name == "X.npy" else None)
    assert_array_equal(read_matrix(source), X)
    assert_array_equal(read_matrix(pickle.loads(pickle.dumps(source)), start=133), X[133:])
    assert_array_equal(source.read_y(), Y)
    assert all(chunk.X.flags.c_contiguous and chunk.X.dtype.isnative for chunk in source.iter_chunks(50))


@pytest.mark.parametrize("name", TABLE_WRITERS | OTHER_TABLE_WRITERS)
def test_tables_equal_the_reference(name, tmp_path, read_matrix):
    (TABLE_WRITERS | OTHER_TABLE_WRITERS)[name](TABLE, tmp_path / name)
    source = open_source(tmp_path / name, y="label", columns=[*NUMERIC_NAMES, "region"], sample_weight="income")
    codes, levels = pd.factorize(TABLE["region"], sort=True)
    expected = np.column_stack([X, codes])
    assert source.schema.categories == {3: tuple(levels)}
    assert_array_equal(read_matrix(source), expected)
    assert_array_equal(read_matrix(pickle.loads(pickle.dumps(source)), start=133), expected[133:])
    assert_array_equal(source.read_y(), TABLE["label"])
    assert_array_equal(next(source.iter_chunks(50)).sample_weight, Y[:50])


@pytest.fixture(scope="module")
def ambiguous_table():
    """Columns whose type a small file could guess differently from the whole table."""
    rng = np.random.default_rng(1)
    frame = TABLE[["hours"]][:120].assign(
        code=rng.choice(["250.10", "V45", "E880", "1E5", "X1"], 120),
        severity=rng.choice(["none", "-", "true", "mild"], 120),
        zip=rng.choice(["007", "120", "345"], 120),
        day=(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 120), "D")).strftime("%Y-%m-%d"),
    )
    frame.loc[::9, "hours"] = np.nan
    frame["y"] = frame["code"].str.len() + frame["severity"].str.len() + rng.normal(size=120).round(2)
    model = StreamSVR(n_jobs=1).fit(frame, "y")
    return frame, model, model.predict(frame)


@pytest.mark.parametrize("seed", range(5))
def test_splitting_into_files_of_any_format_changes_no_prediction(seed, ambiguous_table, tmp_path, read_matrix):
    (frame, model, expected), rng = ambiguous_table, np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 7)
    starts, paths = [0, *np.cumsum(sizes)], []
    for index, name in enumerate(rng.choice(list(TABLE_WRITERS), 8, p=[0.1, 0.1, 0.1, 0.1, 0.3, 0.2, 0.1])):
        rows = slice(starts[index], starts[index + 1] if index < 7 else None)
        paths.append(tmp_path / f"{index}-{name}")
        names = frame.columns if index == 0 else rng.permutation(frame.columns)
        TABLE_WRITERS[name](frame[rows][names], paths[-1])
        assert_array_equal(model.predict(paths[-1]), expected[rows])
    assert_array_equal(model.predict(paths), expected)
    source, reference = open_source(paths, columns=frame.columns[:-1]), open_source(pl.from_pandas(frame), y="y")
    assert source.schema == reference.schema == open_source(frame, y="y").schema
    assert_array_equal(read_matrix(source), read_matrix(open_source(frame, y="y")))
    assert_array_equal(source.read_y(), frame["y"])
    assert_array_equal(model.predict(reference), expected)


@pytest.mark.parametrize("name", ["table.parquet", "table.csv.gz", "pandas.h5", "table.nc", "classic.nc", "X.npy"])
def test_truncated_files_are_named(name, tmp_path, read_matrix):
    path, frame = tmp_path / name, pd.DataFrame(np.random.default_rng(0).random((5000, 2)), columns=["a", "b"])
    (TABLE_WRITERS | OTHER_TABLE_WRITERS | {"X.npy": lambda frame, path: np.save(path, frame)})[name](frame, path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=name):
        read_matrix(open_source(path))


def test_format_option_overrides_the_extension(tmp_path, read_matrix):
    (tmp_path / "a9a").write_text("1 1:2 2:3\n")
    assert_array_equal(read_matrix(open_source(tmp_path / "a9a", format="libsvm")), [[2, 3]])
    with pytest.raises(ValueError, match="pass format="):
        open_source(tmp_path / "a9a")
