"""The parameters that refer to features by name or position, resolved against a schema."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from streamsvm.config import FitConfig
from streamsvm.model.boxes import make_boxes
from streamsvm.model.encoder import MAX_ENCODED_VALUE, Encoder
from streamsvm.model.schema import Schema

_MAX_LATITUDE = 90.0


class FeatureOptions(NamedTuple):
    periods: dict[int, float]
    coordinates: tuple[int, ...]  # the longitude and the latitude, or empty
    signs: np.ndarray  # of each feature: the direction of its monotonic constraint, or 0
    box_features: list[int]  # that the user's regions bound


def find_numeric_feature(schema: Schema, key: Any, parameter: str) -> int:
    names = schema.names or ()
    index = names.index(key) if key in names else int(key) if isinstance(key, Integral) else -1
    if not 0 <= index < schema.n_features or index in schema.categories:
        raise ValueError(f"{parameter} refers to {key!r}, which is not a numeric feature's name or position")
    return index


def resolve_feature_options(schema: Schema, config: FitConfig) -> FeatureOptions:
    periods = {
        find_numeric_feature(schema, key, "periodic_features"): period for key, period in config.encoder.periods.items()
    }
    signs, constraints = (
        np.zeros(schema.n_features, np.int64),
        config.base_model.monotonic if config.base_model else None,
    )
    if not isinstance(constraints, Mapping | None):
        if len(constraints) != schema.n_features:
            raise ValueError(
                f"monotonic_cst has {len(constraints)} entries; expected one for each of {schema.n_features} features"
            )
        constraints = dict(enumerate(constraints))
    for key, sign in (constraints or {}).items():
        if sign or (key not in range(schema.n_features) and key not in (schema.names or ())):
            signs[find_numeric_feature(schema, key, "monotonic_cst")] = sign
    box_features = {
        find_numeric_feature(schema, key, f"regions[{index}]")
        for index, box in enumerate(config.partition.boxes)
        for key in box
    }
    special = [*periods, *np.flatnonzero(signs).tolist(), *box_features]
    if config.encoder.coordinates is None:
        coordinates = _find_cf_coordinates(schema, special) if config.svm.is_learned else ()
    else:
        coordinates = tuple(find_numeric_feature(schema, key, "coordinates") for key in config.encoder.coordinates)
    indices, counts = np.unique(np.array([*special, *coordinates], np.intp), return_counts=True)
    if (counts > 1).any():
        index = int(indices[counts.argmax()])
        raise ValueError(
            f"The feature {schema.names[index] if schema.names else index!r} is named more than once in "
            "periodic_features, coordinates, monotonic_cst and regions"
        )
    return FeatureOptions(periods, coordinates, signs, sorted(box_features))


def _find_cf_coordinates(schema: Schema, excluded: list[int]) -> tuple[int, ...]:
    longitudes, latitudes = (
        [index for index, units in schema.units.items() if units == expected and index not in excluded]
        for expected in ("degrees_east", "degrees_north")
    )
    return (*longitudes, *latitudes) if len(longitudes) == len(latitudes) == 1 else ()


def encode_boxes(config: FitConfig, schema: Schema, encoder: Encoder, points: np.ndarray) -> np.ndarray:
    """Return the user's regions in the coordinates of `points`."""
    bounds, spreads = (
        np.tile([-np.inf, np.inf], (len(config.partition.boxes), points.shape[1], 1)),
        points.std(axis=0, dtype=np.float64),
    )
    for box, box_bounds in zip(config.partition.boxes, bounds, strict=True):
        for key, interval in box.items():
            column = int(np.argmax(encoder.columns["source"] == find_numeric_feature(schema, key, "regions")))
            encoded = encoder.encode_values(column, np.array(interval))
            finite = encoded.clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE).astype(np.float32)
            box_bounds[column] = np.where(np.isinf(encoded), encoded, finite)
    return make_boxes(bounds, np.where(spreads > 0, spreads, 1))


def check_latitudes(options: FeatureOptions, features: np.ndarray) -> None:
    if options.coordinates and (largest := np.fmax.reduce(np.abs(features[:, options.coordinates[1]]))) > _MAX_LATITUDE:
        raise ValueError(
            f"coordinates must be (longitude, latitude) in degrees, and the second has a value of size {largest:g}"
        )
