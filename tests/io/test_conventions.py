"""Units, longitudes, missing markers and names mean the same in every input of a model."""

import json

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from streamsvm.estimators.fit_inputs import open_regression_source, open_scoring_source
from streamsvm.io import ModelInputs, Schema, convert_to_source, open_source
from streamsvm.io.small_batch import SmallBatchConverter
from streamsvm.model.schema import deserialize_schema, serialize_schema


def build_table(**variables):
    return xr.Dataset({name: ("obs", values, {"units": units}) for name, (values, units) in variables.items()})


def store_schema(source):
    return deserialize_schema(json.loads(json.dumps(serialize_schema(source.schema))))


@pytest.mark.parametrize(
    ("training", "longitudes", "expected"),
    [([0, 360], [-20, 0, 360], [340, 0, 360]), ([-180, 170], [340, 20], [-20, 20]), ([10, 30], [350, 15], [-10, 15])],
)
def test_longitudes_are_shifted_to_the_training_range(training, longitudes, expected, read_by_schema):
    schema = store_schema(open_source(build_table(lon=(training, "degree_E"))))
    matrix = np.array(longitudes, float)[:, None]
    assert schema.units == {0: "degrees_east"}
    for X in build_table(lon=(longitudes, "degrees_east")), pd.DataFrame({"lon": longitudes}), matrix:
        assert_array_equal(read_by_schema(X, schema)[:, 0], expected)
    assert_array_equal(matrix[:, 0], longitudes)
    assert SmallBatchConverter(schema).convert_rows(matrix) is None


@pytest.mark.parametrize(("units", "other"), [("m s-1", "m/s"), ("kg m**-2", "kg/m^2"), ("K", "kelvin"), ("K", "")])
def test_other_spelling_of_the_units_is_accepted(units, other, read_by_schema):
    schema = store_schema(open_source(build_table(a=([1.0], units))))
    assert_array_equal(read_by_schema(build_table(a=([2.0], other)), schema), [[2]])


@pytest.mark.parametrize(
    ("units", "other"), [("K", "degC"), ("m s-1", "m s-2"), ("mm", "Mm"), ("1", "%"), ("1e-3", "1")]
)
def test_other_units_are_an_error_in_any_format(units, other, read_by_schema, tmp_path):
    schema = store_schema(open_source(training := build_table(a=([1.0], units))))
    pq.write_table(
        pa.table([[2.0]], pa.schema([pa.field("a", "f8", metadata={"units": other})])), tmp_path / "a.parquet"
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=[2.0]).attrs["units"] = other
    for X in build_table(a=([2.0], other)), tmp_path / "a.parquet", tmp_path / "a.h5":
        with pytest.raises(ValueError, match=f"'a' has the units '{other}'"):
            read_by_schema(X, schema)
    training.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="'a' has the units"):
        _ = open_source([tmp_path / "a.nc", tmp_path / "a.h5"]).schema


def test_targets_and_weights_keep_their_units():
    table = build_table(lead=([2.0], "hours"), wet=([3.0], "days"), dry=([4.0], "days"), exposure=([5.0], "days"))
    source = open_regression_source(table, ["wet", "dry"], "exposure")
    model = ModelInputs(store_schema(source))
    for rows in source, open_scoring_source(table, None, None, model, source.target_names):
        assert [array.tolist() for array in next(rows.iter_chunks())] == [[[7200]], [[3, 4]], [5]]
    assert convert_to_source(table, need_target=True, model=model).read_y().tolist() == [3]
    for wet in ("obs", [72.0], {"units": "hours"}), ("obs", pd.to_timedelta([3], "D")):
        with pytest.raises(ValueError, match="'wet' has the units"):
            next(convert_to_source(table.assign(wet=wet), need_target=True, model=model).iter_chunks())


def test_na_values_apply_to_every_container(read_by_schema, read_matrix, read_kept, tmp_path):
    frame = pd.DataFrame({"a": np.float32([-99.9, 1]), "b": [2, -999], "c": ["unknown", "x"]})
    source = open_source(frame, na_values=["-99.9", -999, "unknown"])
    schema, expected = store_schema(source), np.array([[np.nan, 2, np.nan], [1, np.nan, 0]])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    for X in source, frame, frame.to_xarray(), tmp_path / "a.parquet", tmp_path / "a.csv":
        assert_array_equal(read_by_schema(X, schema), expected)
    assert SmallBatchConverter(schema).convert_rows([1, -999, "x"]) is None
    assert read_kept(open_source(tmp_path / "a.csv", na_values=[-999]), "b") == read_kept(source, "b") == [2, -999]
    matrix = np.array([[-999.0, 1]])
    assert_array_equal(read_matrix(open_source(matrix, na_values=[-999])), [[np.nan, 1]])
    assert next(open_source(csr_array(matrix), na_values=[-999]).iter_sparse_blocks(1)).features.sum() == 1


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_names_are_never_matched_by_position(read_by_schema, tmp_path):
    names, X = ["b", "a", "a"], np.ones((4, 3))
    anndata.AnnData(csr_array(X), var=pd.DataFrame(index=names)).write_h5ad(tmp_path / "a.h5ad")
    pq.write_table(pa.table(list(X.T), names), tmp_path / "a.parquet")
    dataset = xr.Dataset({"X": (("obs", "k"), X)}, {"k": names})
    for data in tmp_path / "a.h5ad", tmp_path / "a.parquet", dataset, pd.DataFrame(X, columns=names):
        with pytest.raises(ValueError, match=r"'a' shares its name|unique column names"):
            read_by_schema(data, Schema(2, ("a", "b")))
        with pytest.raises(ValueError, match=r"'a' shares its name|unique column names"):
            _ = open_source(data).schema


@pytest.mark.parametrize("name", ["a.h5", "matlab.h5", "a.nc"])
def test_matrix_named_y_is_a_multi_output_target(name, tmp_path):
    X, path = np.arange(15.0).reshape(5, 3), tmp_path / name
    if name == "a.nc":
        xr.Dataset({"X": (("obs", "k"), X), "y": (("obs", "output"), -X[:, :2])}).to_netcdf(path)
    else:
        with h5py.File(path, "w") as file:
            for key, values in {"X": X, "y": -X[:, :2]}.items():
                file[key] = values if name == "a.h5" else values.T
                file[key].attrs.update({} if name == "a.h5" else {"MATLAB_class": "double"})
    np.save(tmp_path / "y.npy", -X[:, :2])
    source = open_source(path)
    scored = open_scoring_source(path, None, None, ModelInputs(source.schema), source.target_names)
    for rows in source, scored, open_source(path, y="y"), open_source(path, y=tmp_path / "y.npy"):
        assert_array_equal(np.hstack(next(rows.iter_chunks())[:2]), np.hstack([X, -X[:, :2]]))


def test_arrow_table_of_targets_is_matched_by_name():
    targets = pa.table({"v": [1.0], "u": [2.0]})
    assert open_scoring_source([[0.0]], targets, None, ModelInputs(Schema(1)), ("u", "v")).read_y().tolist() == [[2, 1]]
