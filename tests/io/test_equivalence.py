"""Generated tables and grids give the same rows and predictions from every container."""

import itertools

import anndata
import dask.dataframe as dd
import duckdb
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import uproot
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from streamsvm import StreamSVR, open_source

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")
seeded = settings(max_examples=4, derandomize=True, deadline=None, database=None)

LEVELS = ["Skåne", 'a, "b"', "x1", "Łódź"]
NAMES = ["size", "count", "kind"]
DIMENSIONS = ("time", "lat", "lon")
PACKINGS = [
    {"dtype": "f4"},
    {"dtype": "f8", "_FillValue": -999.0},
    {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -32767},
    {"dtype": "i4", "scale_factor": np.float32(0.125), "_FillValue": -1_000_000},
    {"dtype": "i1", "scale_factor": 0.25, "add_offset": -16.0, "_Unsigned": "true", "_FillValue": -1},
]


def convert_to_records(frame):
    return np.rec.fromarrays(
        [frame[name].to_numpy() if name != "kind" else np.char.encode(frame[name].tolist()) for name in frame],
        names=list(frame),
    )


def write_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def write_root(path, frame, method):
    with uproot.recreate(path) as file:
        getattr(file, method)(
            "events",
            {name: np.array(frame[name].tolist(), "U" if name == "kind" else frame[name].dtype) for name in frame},
        )


def write_anndata(path, frame):
    frame = frame.rename(index=str)
    anndata.AnnData(frame[["size"]].to_numpy(), frame.drop(columns="size"), pd.DataFrame(index=["size"])).write_h5ad(
        path
    )


WRITERS = {
    "a.parquet": lambda path, frame: frame.to_parquet(path, row_group_size=7),
    "a.csv": lambda path, frame: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda path, frame: frame.to_csv(path, index=False, sep="\t"),
    "a.npy": lambda path, frame: np.save(path, convert_to_records(frame)),
    "records.h5": lambda path, frame: write_hdf5(path, {"table": convert_to_records(frame)}),
    "columns.h5": lambda path, frame: write_hdf5(path, {name: convert_to_records(frame)[name] for name in frame}),
    "pandas.h5": lambda path, frame: frame.to_hdf(path, key="df", format="table", index=False),
    "a.h5ad": write_anndata,
    "a.nc": lambda path, frame: frame.to_xarray().to_netcdf(path),
    "classic.nc": lambda path, frame: frame.to_xarray().to_netcdf(path, format="NETCDF3_64BIT"),
    "a.zarr": lambda path, frame: frame.to_xarray().to_zarr(path, consolidated=False),
    "v2.zarr": lambda path, frame: frame.to_xarray().to_zarr(path, zarr_format=2),
    "tree.root": lambda path, frame: write_root(path, frame, "mktree"),
    "ntuple.root": lambda path, frame: write_root(path, frame, "mkrntuple"),
}
CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "records": convert_to_records,
    "dataset": pd.DataFrame.to_xarray,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "duckdb": lambda frame: duckdb.from_arrow(pa.table(frame)),
}


@st.composite
def draw_table(draw):
    row_count = draw(st.integers(5, 30))
    columns = {
        "size": arrays("f8", row_count, elements=st.floats(-1e9, 1e9) | st.just(np.nan), unique=True),
        "count": arrays(draw(st.sampled_from(["i2", "i4", "i8"])), row_count, elements=st.integers(-999, 999)),
        "kind": st.lists(st.sampled_from(LEVELS), min_size=row_count, max_size=row_count),
        "y": arrays("f8", row_count, elements=st.floats(-9, 9), unique=True),
    }
    return pd.DataFrame({name: draw(strategy) for name, strategy in columns.items()})


@pytest.fixture(scope="module")
def table_model():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"size": rng.normal(size=99), "count": rng.integers(-999, 999, 99), "kind": rng.choice(LEVELS, 99)}
    )
    return StreamSVR(n_jobs=1, effort="fast").fit(frame, frame["size"] + frame["count"] / 500 + frame["kind"].str.len())


@seeded
@given(frame=draw_table())
@pytest.mark.filterwarnings("ignore:.*counts as missing")
def test_table_is_the_same_in_every_container(frame, table_model, tmp_path_factory):
    directory, (codes, levels) = tmp_path_factory.mktemp("table"), pd.factorize(frame["kind"], sort=True)
    for name, write_file in WRITERS.items():
        write_file(directory / name, frame)
    containers = {name: directory / name for name in WRITERS} | {
        name: convert(frame) for name, convert in CONVERTERS.items()
    }
    expected_predictions = table_model.predict(frame[NAMES].to_numpy().tolist())
    for name, container in containers.items():
        source = open_source(container, y="y", columns=NAMES)
        X, y, _ = map(np.concatenate, zip(*((X, y, y) for X, y, _ in source.iter_chunks(11)), strict=True))
        assert source.schema.categories == {2: tuple(levels)}, name
        assert_array_equal(X, np.column_stack([frame["size"], frame["count"], codes]), name)
        assert_array_equal(y, frame["y"], name)
        assert_array_equal(table_model.predict(source), expected_predictions, name)


def build_grid(air):
    coordinates = {name: np.arange(size) * 1.5 for name, size in zip(DIMENSIONS, air.shape, strict=True)}
    dataset = xr.Dataset({"air": (DIMENSIONS, air)}, coordinates)
    return dataset.assign(y=dataset["air"].fillna(0) + dataset["lat"] - dataset["lon"] + dataset["time"])


@pytest.fixture(scope="module")
def grid_model():
    return StreamSVR(n_jobs=1, effort="fast").fit(build_grid(np.random.default_rng(0).uniform(-15, 15, (4, 4, 4))), "y")


@settings(seeded, max_examples=2)
@given(seed=st.integers(1, 2**16), shape=st.permutations([2, 3, 4]))
def test_grid_is_the_same_in_every_dimension_order_and_packing(seed, shape, grid_model, tmp_path_factory):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("grid")
    grid = build_grid(np.where(rng.random(shape) < 0.2, np.nan, rng.integers(-60, 140, shape) / 4))
    frame = grid.to_dataframe(DIMENSIONS).reset_index()
    expected_predictions = grid_model.predict(frame)
    for index, (order, packing) in enumerate(itertools.product(itertools.permutations(DIMENSIONS), PACKINGS)):
        stored = grid.assign(air=grid["air"].transpose(*order))
        stored["air"].encoding = dict(packing)
        if (index + seed) % 4:
            stored.to_netcdf(path := directory / f"{index}.nc")
        else:
            stored.to_zarr(path := directory / f"{index}.zarr", zarr_format=2)
        with xr.open_dataset(path) as dataset:
            for container in path, dataset:
                assert_allclose(next(open_source(container).iter_chunks()).X, frame.drop(columns="y"), rtol=0)
            for container in path, dataset.drop_vars("y"):
                assert_array_equal(grid_model.predict(container), expected_predictions)
