"""`periodic_features` and `coordinates`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamSVC, StreamSVR, load, load_predictor


def convert_to_vectors(X):
    longitudes, latitudes = np.radians(np.asarray(X)).T
    return np.column_stack(
        [np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)]
    )


def compute_field(X):
    x, y, z = convert_to_vectors(X).T
    return np.sin(4 * y + z) + x * z


def make_stations(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"lon": rng.uniform(-180, 180, row_count), "lat": np.degrees(np.arcsin(rng.uniform(-1, 1, row_count)))}
    )
    return X, compute_field(X) + rng.normal(0, 0.1, row_count)


def measure_largest_jump(model, names=("lon", "lat")):
    """Return the largest difference across the date line, and among the longitudes of a pole."""
    angles = np.linspace(-89, 89, 41)
    lines = [(180, angles), (-180, angles), (2 * angles, 90), (2 * angles, -90)]
    east, west, north, south = (
        model.predict(pd.DataFrame(dict(zip(names, np.broadcast_arrays(*line), strict=True)))) for line in lines
    )
    return max(np.abs(east - west).max(), np.ptp(north), np.ptp(south))


def test_field_on_the_sphere_has_no_jump_and_the_error_of_vectors(tmp_path):
    errors, X_test = [], make_stations(2000, 99)[0]
    for X, y in (make_stations(1000, seed) for seed in range(3)):
        model, reference = StreamSVR(coordinates=("lon", "lat")).fit(X, y), StreamSVR().fit(convert_to_vectors(X), y)
        predictions = model.predict(X_test), reference.predict(convert_to_vectors(X_test))
        errors.append([root_mean_squared_error(compute_field(X_test), one) for one in predictions])
    assert np.divide(*np.mean(errors, axis=0)) < 1.1
    model.save(tmp_path / "model.h5")
    assert measure_largest_jump(load_predictor(tmp_path / "model.h5")) < 1e-6
    assert list(load(tmp_path / "model.h5").coordinates) == ["lon", "lat"]


def test_cf_units_select_the_coordinates_unless_they_are_switched_off(tmp_path):
    longitudes, latitudes = np.arange(-175.0, 180, 10), np.arange(-85.0, 90, 10)
    values = compute_field(np.stack(np.meshgrid(longitudes, latitudes), -1).reshape(-1, 2)).reshape(18, 36)
    axes = {
        "row": ("row", latitudes, {"units": "degrees_north"}),
        "column": ("column", longitudes, {"units": "degrees_east"}),
    }
    xr.Dataset({"field": (("row", "column"), values)}, axes).to_netcdf(tmp_path / "grid.nc")
    automatic, planar = (
        StreamSVR(coordinates=choice, effort="fast").fit(tmp_path / "grid.nc", "field") for choice in ("auto", None)
    )
    assert measure_largest_jump(automatic, ("column", "row")) < 1e-6
    assert measure_largest_jump(planar, ("column", "row")) > 1e-4


def test_regions_are_described_in_the_users_features_and_swapped_coordinates_are_refused():
    X, y = make_stations(400, 0)
    model = StreamSVR(coordinates=("lon", "lat"), region_size=50, effort="fast").fit(X, y)
    rules = " ".join(map(model.describe_region, range(len(model.regions_))))
    assert "lon" in rules and "lat" in rules and "[" not in rules
    with pytest.raises(ValueError, match=r"\(longitude, latitude\)"):
        StreamSVR(coordinates=("lat", "lon")).fit(X, y)


@pytest.mark.parametrize("estimator_class", [StreamSVR, StreamSVC])
def test_periodic_feature_repeats_and_bridges_a_gap_around_its_origin(estimator_class, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"hour": rng.uniform(1.5, 22.5, 800), "load": rng.uniform(-1, 1, 800)})
    y = np.cos(X["hour"] * np.pi / 12) + X["load"] + rng.normal(0, 0.05, 800)
    X.assign(y=y if estimator_class is StreamSVR else y > 0.5).to_csv(tmp_path / "rows.csv", index=False)
    estimator_class(periodic_features={"hour": 24}).fit(tmp_path / "rows.csv").save(tmp_path / "model.h5")
    model, queries = load_predictor(tmp_path / "model.h5"), X.assign(hour=rng.integers(-8, 9, 800) / 8)
    predictions, expected = model.predict(queries), np.cos(queries["hour"] * np.pi / 12) + X["load"]
    errors = np.abs(predictions - expected) if estimator_class is StreamSVR else predictions != (expected > 0.5)
    assert errors.mean() < 0.05
    for shift in -24, 24, 24_000:
        np.testing.assert_allclose(model.predict(queries.assign(hour=queries["hour"] + shift)), predictions, atol=1e-9)
    assert load(tmp_path / "model.h5").periodic_features == {"hour": 24}
