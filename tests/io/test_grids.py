"""netCDF files and xarray datasets, compared with netCDF4 and with xarray's `to_dataframe`."""

import json
import math
import os
import pickle

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from output_files import write_function_results

from streamsvm import StreamSVC, StreamSVR, open_source
from streamsvm.io import ModelInputs, convert_to_source
from streamsvm.io.grids.hyperslabs import iter_hyperslabs
from streamsvm.model.schema import Schema


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.nc"


@pytest.fixture
def grid():
    rng, dimensions = np.random.default_rng(0), ("time", "lat", "lon")
    variables = {"wind": (dimensions, rng.normal(size=(4, 5, 7))), "height": (("lon", "lat"), rng.normal(size=(7, 5)))}
    coordinates = {"time": pd.date_range("2021", periods=4), "lat": np.arange(5.0), "lon": np.arange(7.0) * 2}
    dataset = xr.Dataset(variables | {"co2": ("time", rng.normal(size=4))}, coordinates)
    dataset["lat"].attrs["units"] = "degrees_north"
    return dataset.assign(t2m=(dataset["wind"] + dataset["height"]).where(dataset["height"] < 1))


def test_hyperslabs_cover_any_range_in_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(rng.integers(1, 5, rng.integers(1, 5)).tolist())
        start, stop = sorted(rng.choice(math.prod(shape) + 1, 2, replace=False).tolist())
        cells = np.arange(math.prod(shape)).reshape(shape)
        assert [i for slab in iter_hyperslabs(shape, start, stop) for i in cells[slab].flat] == list(range(start, stop))


@pytest.mark.parametrize("container", ["contiguous", "chunked", "xarray", "dask"])
def test_a_grid_has_one_row_for_each_cell(container, grid, path, read_matrix):
    grid.to_netcdf(path, encoding={"wind": {"chunksizes": (3, 2, 2), "zlib": True}} if container == "chunked" else None)
    source = open_source({"xarray": grid, "dask": grid.chunk(time=3)}.get(container, path), y="t2m")
    expected = grid.to_dataframe(["time", "lat", "lon"]).reset_index()
    expected["time"] = (expected["time"] - pd.Timestamp(0)).dt.total_seconds()
    assert source.feature_names == ("time", "lat", "lon", "wind", "height", "co2")
    assert_array_equal(read_matrix(source, 23, start=5), expected.drop(columns="t2m")[5:])
    assert_array_equal(source.prepare_training("from_dtype").read_y(), expected["t2m"].dropna())


@pytest.mark.parametrize("is_file", [True, False])
def test_predictions_are_written_on_the_grid(is_file, grid, path, tmp_path):
    grid = grid.assign_coords(area=grid["height"] ** 2)
    grid.to_netcdf(path)
    frame = grid.to_dataframe(["time", "lat", "lon"]).reset_index()
    model = StreamSVR(n_jobs=1).fit(path if is_file else grid, "t2m")
    assert model.score(grid) == pytest.approx(model.score(frame.dropna()))
    grid.drop_vars("t2m").to_netcdf(path)
    model.predict_to(path if is_file else grid, tmp_path / "out.nc", keep=["wind", "lat"])
    written = xr.load_dataset(tmp_path / "out.nc")
    xr.testing.assert_identical(written["wind"], grid["wind"])
    assert_array_equal(written["prediction"], model.predict(frame).reshape(4, 5, 7))


def test_classes_of_a_split_are_written_on_the_grid(grid, tmp_path):
    grid["t2m"] = xr.where(grid["wind"] > 0, "warm", "cold")
    train, test = open_source(grid, y="t2m").split(0.3)
    model = StreamSVC(n_jobs=1).fit(train)
    model.predict_to(test, tmp_path / "out.nc", method="predict_proba", keep="t2m")
    written = xr.load_dataset(tmp_path / "out.nc")
    cells = [test.row_number(index) for index in range(len(test))]
    assert_array_equal(written["prediction"].sel(output="warm").values.flat[cells], model.predict_proba(test)[:, 1])
    assert written["prediction"].count() == 2 * len(test)
    assert_array_equal(written["t2m"].values.flat[cells], test.read_y())


def test_a_dimension_that_the_target_lacks_gives_columns(grid, path, read_matrix, read_by_schema):
    grid = grid[["t2m"]].assign(u=grid["wind"] * xr.DataArray([1, 2], {"level": [500, 850]}))
    source = open_source(grid, y="t2m")
    assert source.feature_names == ("time", "lat", "lon", "u_500", "u_850")
    grid.drop_vars("t2m").sel(level=[850, 500]).to_netcdf(path)
    assert_array_equal(read_by_schema(path, source.schema), read_matrix(source))
    assert_array_equal(read_by_schema(grid.isel(time=1), source.schema), read_matrix(source)[35:70])


def test_a_matrix_is_named_by_its_coordinate(path, read_by_schema):
    dataset = xr.Dataset(
        {"data": (("obs", "k"), [[1.0, 2], [3, 4], [5, 6]]), "y": ("obs", [0, 1, 0])}, {"k": ["a", "b"]}
    )
    schema = open_source(dataset).schema
    dataset.drop_vars("y").sel(k=["b", "a"]).transpose().to_netcdf(path)
    assert schema.names == ("a", "b")
    assert_array_equal(read_by_schema(path, schema), dataset["data"])


def test_coordinates_and_bounds_are_not_the_target_or_a_matrix(path):
    variables = {"a": ("time", [1.0, 2]), "time_bnds": (("time", "nv"), [[0, 1], [1, 2]])}
    xr.Dataset(variables, {"time": ("time", [0, 1], {"bounds": "time_bnds"}), "y": ("time", [5, 6])}).to_netcdf(path)
    assert (open_source(path).feature_names, open_source(path).has_target) == (("a", "y"), False)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"missing_value": np.float32(-9)}),
        ("i2", {"valid_range": np.int16([0, 2]), "scale_factor": 0.5, "add_offset": 1.0}),
        ("i2", {"_Unsigned": "true", "scale_factor": np.float32(0.1)}),
        ("i4", {}),
    ],
)
def test_packed_and_missing_values_match_netcdf4(dtype, attributes, path, read_matrix):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("obs", 6)
        variable = file.createVariable("v", dtype, ("obs",), chunksizes=(2,))
        variable[:3] = [1, -9, 3]
        variable.setncatts(attributes)
        expected = variable[:].astype(float).filled(np.nan)
    assert_array_equal(read_matrix(open_source(path))[:, 0], expected)


def test_packed_hdf5_is_read_as_netcdf(tmp_path, read_matrix):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=np.int16([2, 4])).attrs["scale_factor"] = 0.5
    assert_array_equal(read_matrix(open_source(tmp_path / "a.h5")), [[1], [2]])


@pytest.mark.parametrize(
    ("units", "calendar", "value", "expected"),
    [
        ("hours since 2020-01-01 00:00:00 +02:00", "standard", 26, "2020-01-02"),
        ("days since 0001-01-01", "standard", 737_426, "2020-01-01"),  # includes the Julian calendar's two days
        ("nanoseconds since 2020-01-01", "proleptic_gregorian", 10**9, "2020-01-01 00:00:01"),
        ("days since 2000-01-01", "noleap", 365 * 20 + 59, "2020-03-01"),
        ("days since 2021-01-01", "360_day", 45, "2021-02-15"),  # half of February
    ],
)
def test_times_are_seconds_since_1970(units, calendar, value, expected, path, read_matrix):
    xr.Dataset({"t": ("obs", [value, value], {"units": units, "calendar": calendar})}).to_netcdf(path)
    decoded = xr.load_dataset(path, decode_times=calendar in ("noleap", "360_day"))
    for data in path, decoded:
        assert_allclose(read_matrix(open_source(data)), pd.Timestamp(expected).timestamp(), rtol=0)


def test_durations_are_seconds_but_a_target_keeps_its_units(path, read_matrix):
    xr.Dataset({name: ("obs", [2.0, np.nan], {"units": "hours"}) for name in ("lead", "y")}).to_netcdf(path)
    assert_array_equal(read_matrix(open_source(path))[:, 0], [7200, np.nan])
    assert_array_equal(open_source(path).read_y(), [2, np.nan])


def test_groups(path):
    for group in ("train", "test"):
        xr.Dataset({"a": ("obs", [1]), "b": ("obs", [len(group)])}).to_netcdf(
            path, "a" if path.exists() else "w", group=group
        )
    with pytest.raises(ValueError, match=r"X=.*'/train'"):
        open_source(path)
    assert open_source(path, X="test", y="test/b").read_y().tolist() == [4]


def test_format_1_models_read_the_stored_numbers_of_times(path, read_by_schema):
    xr.Dataset({"t": ("obs", [3.0], {"units": "days since 2020-01-01"})}).to_netcdf(path)
    assert_array_equal(read_by_schema(path, Schema(1, ("t",))), [[3]])


def test_string_variables_of_a_file_that_xarray_holds_open(grid, path, read_matrix):
    grid.assign_coords(expver=("time", list("aabb")), source="model").to_netcdf(path)
    with xr.open_dataset(path) as dataset:
        assert_array_equal(read_matrix(open_source(path, y="t2m")), read_matrix(open_source(dataset, y="t2m")))


@pytest.mark.parametrize(
    ("valid_range", "expected"),
    [
        (np.float32([150, 400]), [160, 300, np.nan]),
        (np.int16([-1000, 2000]), [np.nan, 300, np.nan]),
        ([150, 400], [160, 300, np.nan]),
    ],
)
def test_valid_range_in_packed_or_unpacked_units(valid_range, expected, path, read_matrix):
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    xr.Dataset({"a": ("obs", [160.0, 300, 450], {"valid_range": valid_range})}).to_netcdf(path, encoding={"a": packing})
    with xr.open_dataset(path) as dataset, xr.open_dataset(path, mask_and_scale=False) as packed:
        for data in path, dataset, packed:
            assert_allclose(read_matrix(open_source(data))[:, 0], expected)
        assert_allclose(read_matrix(open_source(dataset - 300))[:, 0], [-140, 0, 150])


@pytest.mark.parametrize(("unit", "expected"), [("months", "1980-02"), ("years", "1992-01"), ("weeks", "1979-04-02")])
def test_times_in_calendar_units(unit, expected, read_matrix):
    dataset = xr.Dataset({"t": ("obs", [13], {"units": f"{unit} since 1979-01-01"})})
    assert read_matrix(open_source(dataset)).item() == pd.Timestamp(expected).timestamp()


def test_static_layers_are_broadcast_and_staggered_variables_rejected(grid, read_matrix):
    clay = np.random.default_rng(0).random((7, 2, 5))
    grid = grid.assign(clay=(("lon", "depth", "lat"), clay), u=(("time", "lat", "lon_u"), np.ones((4, 5, 6))))
    expected = np.tile(clay.transpose(2, 0, 1).reshape(-1, 2), (4, 1))
    assert_array_equal(read_matrix(open_source(grid, y="t2m", columns=["clay_0", "clay_1"])), expected)
    with pytest.raises(ValueError, match="'u' has the dimensions"):
        read_matrix(open_source(grid, y="t2m"))


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
def test_coordinates_alone_are_a_grid_to_predict_on(name, grid, tmp_path, monkeypatch):
    monkeypatch.setattr("streamsvm.serving.grid_writer._CHUNK_VALUES", 6)  # so that lon counts as large
    model = ModelInputs(open_source(grid[["t2m"]], y="t2m").schema)
    coordinates = xr.Dataset(coords={key: grid[key] for key in ("lon", "time", "lat")})
    source = convert_to_source(coordinates, need_target=False, model=model)
    for _ in range(2):  # the second call replaces the output
        write_function_results(source, tmp_path / name, lambda X: X[:, 1] + 10 * X[:, 2], fingerprint="", rows=50)
    expected = (grid["lat"] + 10 * grid["lon"]).broadcast_like(grid["t2m"]).drop_attrs(deep=False)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / name)["prediction"], expected.rename("prediction"))
    assert os.listdir(tmp_path) == [name]


def test_zarr_codec_that_unpickles_is_refused(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    xr.Dataset({"a": ("obs", [1.0])}, {"obs": [0]}).to_zarr(
        store := tmp_path / "a.zarr", zarr_format=2, consolidated=False
    )
    metadata = json.loads((store / "obs/.zarray").read_text()) | {"compressor": {"id": "pickle"}}
    metadata |= {"dtype": "|O", "filters": [{"id": "vlen-utf8"}], "fill_value": None}  # zarr itself refuses numbers
    (store / "obs/.zarray").write_text(json.dumps(metadata))
    (store / "obs/0").write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(ValueError, match="'obs' is a pickle"):
        open_source(store).read_y()
    assert not (tmp_path / "ran").exists()


def test_zarr_variables_are_ordered_by_name(tmp_path):
    xr.Dataset({name: ("obs", [1.0]) for name in "hgfedcba"}).to_zarr(tmp_path / "a.zarr", consolidated=False)
    assert open_source(tmp_path / "a.zarr").feature_names == tuple("abcdefgh")
