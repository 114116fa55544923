"""The input columns that a model was trained on, and how prediction inputs must be read."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

NUMBER, TIMESTAMP, DURATION = "number", "timestamp", "duration"
MAX_SPARSE_COLUMNS = 1 << 20  # the default width of scikit-learn's HashingVectorizer


class RowProjection(Protocol):
    """What a schema's users need of `model.projection.Projection`, which imports this module."""

    @property
    def offsets(self) -> np.ndarray: ...
    @property
    def copied_columns(self) -> np.ndarray: ...
    @property
    def width(self) -> int: ...
    def project_rows(self, X: Any) -> np.ndarray: ...
    def distribute_importances(self, importances: np.ndarray, input_count: int) -> np.ndarray: ...
    def name_arrays(self) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class Schema:
    """The features of a source or a model. The defaults describe a format-1 model.

    Attributes
    ----------
    n_features : int
    names : tuple of str or None
    categories : dict
        The sorted levels of each categorical feature, by feature index.
    temporal_kinds : dict or None
        `TIMESTAMP` or `DURATION` for each temporal feature, by feature index. None if unknown.
    text_styles : dict
        The decimal mark or date order of each feature that was parsed from text, by feature index.
    missing_fractions : dict or None
        The fraction of missing values in training, by feature index; zeros are omitted. None if unknown.
    target, weight : str, int or None
        The columns of the training table that held the target and the weights.
    column_indices : tuple of int or None
        The features' indices in a training table without names, if it had other columns too.
    column_count : int or None
        The number of columns of a training table without names.
    read_options : dict
        Reader options that training decided, such as `na_values` or LIBSVM's `zero_based`.
    units, target_units : dict
        The CF units of the numeric features and targets that have any, by index. Any spelling of a longitude's or a
        latitude's units is stored as "degrees_east" or "degrees_north".
    longitude_centres : dict
        The middle of each longitude's training range, by feature index. Inputs are shifted to within 180° of it.
    projection : RowProjection or None
        The map from wide sparse input to the features, which are then its coordinates.
    projected_from : Schema or None
        The input columns of `projection`.
    """

    n_features: int
    names: tuple[str, ...] | None = None
    categories: dict[int, tuple] = field(default_factory=dict)
    # These depend on the container. They are not compared, so equal rows in any format have equal schemas.
    temporal_kinds: dict[int, str] | None = field(default=None, compare=False, repr=False)
    text_styles: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    missing_fractions: dict[int, float] | None = field(default=None, compare=False, repr=False)
    target: str | int | None = field(default=None, compare=False, repr=False)
    weight: str | int | None = field(default=None, compare=False, repr=False)
    column_indices: tuple[int, ...] | None = field(default=None, compare=False, repr=False)
    column_count: int | None = field(default=None, compare=False, repr=False)
    read_options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    units: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    target_units: dict[int, str] = field(default_factory=dict, compare=False, repr=False)
    longitude_centres: dict[int, float] = field(default_factory=dict, compare=False, repr=False)
    projection: RowProjection | None = field(default=None, compare=False, repr=False)
    projected_from: Schema | None = field(default=None, repr=False)

    @property
    def input_schema(self) -> Schema:
        """The columns that the user passes."""
        return self.projected_from or self


def project_schema(schema: Schema, projection: RowProjection, score_count: int) -> Schema:
    """Return the schema of the coordinates of `projection`, of which the first `score_count` are linear scores."""
    names = (
        *(f"linear_score({index})" for index in range(score_count)),
        *(f"svd_component({index})" for index in range(len(projection.offsets) - score_count)),
        *(schema.names[index] if schema.names else f"x{index}" for index in projection.copied_columns.tolist()),
    )
    return Schema(len(names), names, temporal_kinds={}, projection=projection, projected_from=schema)


def serialize_schema(schema: Schema) -> dict[str, Any]:
    """Convert `schema` to JSON types. The keys are part of the model file format."""
    inputs = {"projected_from": serialize_schema(schema.projected_from)} if schema.projected_from else {}
    return inputs | {
        "n_features": schema.n_features,
        "names": _convert_to_list(schema.names),
        "categories": [[index, list(levels)] for index, levels in schema.categories.items()],
        "temporal_kinds": _convert_to_pairs(schema.temporal_kinds),
        "text_styles": _convert_to_pairs(schema.text_styles),
        "missing_fractions": _convert_to_pairs(schema.missing_fractions),
        "target_column": schema.target,
        "weight_column": schema.weight,
        "column_indices": _convert_to_list(schema.column_indices),
        "column_count": schema.column_count,
        "units": _convert_to_pairs(schema.units),
        "target_units": _convert_to_pairs(schema.target_units),
        "longitude_centres": _convert_to_pairs(schema.longitude_centres),
        "read_options": {
            name: list(value) if isinstance(value, tuple) else value for name, value in schema.read_options.items()
        },
    }


def deserialize_schema(description: dict[str, Any]) -> Schema:
    """Validate and convert the result of `serialize_schema`. Only format 1's keys are required; others are ignored."""
    n_features = description["n_features"]
    if type(n_features) is not int or n_features < 1:
        raise ValueError(f"n_features={n_features!r} is not a positive integer")

    def get_value(key: str, expected_type: Any) -> Any:
        value = description.get(key)
        if value is not None and not isinstance(value, expected_type):
            raise ValueError(f"{key} has the type {type(value).__name__}")
        return value

    def get_feature_list(key: str, item_type: type) -> tuple | None:
        items = get_value(key, list | tuple)
        if items is not None and len(items) != n_features:
            raise ValueError(f"{key} has {len(items)} entries; expected n_features={n_features}")
        if not all(isinstance(item, item_type) for item in items or ()):
            raise ValueError(f"{key} has an entry that is not of type {item_type.__name__}")
        return None if items is None else tuple(items)

    def get_feature_mapping(key: str, value_type: Any, count: float = n_features) -> dict | None:
        pairs = get_value(key, list | tuple)
        for index, value in pairs or ():
            if type(index) is not int or not 0 <= index < count or not isinstance(value, value_type):
                raise ValueError(f"{key} has an invalid entry for feature {index!r}; n_features={n_features}")
        return None if pairs is None else dict(pairs)

    categories = {index: tuple(item) for index, item in (get_feature_mapping("categories", list | tuple) or {}).items()}
    if not all(isinstance(level, str | int | float) for levels in categories.values() for level in levels):
        raise ValueError("categories has a level that is neither text nor a number")
    temporal_kinds = get_feature_mapping("temporal_kinds", str)
    if unknown_kinds := set((temporal_kinds or {}).values()) - {TIMESTAMP, DURATION}:
        raise ValueError(f"temporal_kinds has the unknown kind {min(unknown_kinds)!r}")
    read_options = get_value("read_options", dict) or {}
    return Schema(
        n_features,
        get_feature_list("names", str),
        categories,
        temporal_kinds,
        get_feature_mapping("text_styles", str) or {},
        get_feature_mapping("missing_fractions", float),
        get_value("target_column", str | int),
        get_value("weight_column", str | int),
        get_feature_list("column_indices", int),
        get_value("column_count", int),
        {name: tuple(value) if isinstance(value, list) else value for name, value in read_options.items()},
        get_feature_mapping("units", str) or {},
        get_feature_mapping("target_units", str, np.inf) or {},
        get_feature_mapping("longitude_centres", float) or {},
    )


def _convert_to_list(items: tuple | None) -> list | None:
    return None if items is None else list(items)


def _convert_to_pairs(mapping: dict | None) -> list | None:
    return None if mapping is None else [list(pair) for pair in mapping.items()]
