"""Converting the contents of a model file of an earlier format to the present one."""

import numpy as np

from streamsvm.model.background import summarize_features
from streamsvm.model.base_model import make_empty_base_model
from streamsvm.model.combination import count_outputs
from streamsvm.model.encoder import CATEGORY, MISSING, Encoder, read_encoder
from streamsvm.model.model_file import ModelFileContents
from streamsvm.model.region_evaluation import KernelConstants
from streamsvm.model.schema import deserialize_schema


def migrate_contents(contents: ModelFileContents) -> ModelFileContents:
    for migrate in (_migrate_format_1, _migrate_format_2)[max(contents.format_version, 1) - 1 :]:
        contents = migrate(contents)
    return contents


def _count_outputs(description: dict) -> int:
    classes = description["classes"]
    return count_outputs(0 if classes is None else len(classes["labels"]), description["levels"])


def _migrate_format_1(contents: ModelFileContents) -> ModelFileContents:
    """A format-1 model has no base model and no intervals, and its regions give the final scores."""
    description = contents.description
    loss_name, output_count = description["loss"], _count_outputs(description)
    additions = {
        "link": "identity" if description["classes"] is None else "logit" if loss_name == "logistic" else "margin",
        "error_degree": 2 if loss_name in ("squared_error", "expectile") else 1,
        "minimum": None,
        "target_spread": 0.0,
        "region_weight": 1.0,
        "log_probability_weight": 0.0,
    }
    arrays = make_empty_base_model(output_count).name_arrays("base") | make_empty_base_model(1).name_arrays("noise")
    arrays |= {"residuals": np.empty(0), "probability_scales": np.empty(0), "intercepts": np.zeros(output_count)}
    return ModelFileContents(description | additions, arrays | dict(contents.arrays), contents.blobs, 2)


def _migrate_format_2(contents: ModelFileContents) -> ModelFileContents:
    """A format-2 model has one encoder, a metric in each region, no offsets and no gate."""
    description, arrays, schema = contents.description, dict(contents.arrays), deserialize_schema(contents.description)
    encoder, target_count = (
        read_encoder(contents, "encoder", schema.n_features),
        len(description.get("target_names", ())),
    )
    rows = decode_points(encoder, contents.get_array("probes", "f4", None, len(encoder.columns)), schema.n_features)
    if not len(rows):
        raise ValueError("probes is empty")
    background = summarize_features(rows, schema)
    if target_count:  # such a model has no intervals
        arrays |= make_empty_base_model(target_count).name_arrays("noise") | {"residuals": np.empty((target_count, 0))}
    else:
        minimum = -np.inf if description["minimum"] is None else description["minimum"]
        arrays["target_scales"] = np.array([*description["target"], minimum], np.float64)[:, None]
        arrays["residuals"] = arrays["residuals"][None]
    for prefix in ("base", "noise"):
        arrays[f"{prefix}_bounds"] = np.tile(
            np.array([-np.inf, np.inf], np.float32), (len(arrays[f"{prefix}_coefficients"]), 1)
        )
    arrays |= make_empty_base_model(_count_outputs(description)).name_arrays("far")
    arrays |= {f"background_{name}": array for name, array in background._replace(stored_rows=rows)._asdict().items()}
    arrays |= {
        "base_encoder_columns": encoder.columns,
        "base_encoder_table": encoder.table,
        "spreads": np.full(max(target_count, 1), float(description["target_spread"])),
        "gate": np.empty((2, 0)),
        "metric": np.empty((0, 0), np.float32),
    }
    defaults = {"target_names": (), "validation_score": None}
    additions = {"offset_fraction": 0.0, "base_weight": 1.0, "min_support": None, **KernelConstants()._asdict()}
    return ModelFileContents(defaults | description | additions, arrays, contents.blobs, 3)


def decode_points(encoder: Encoder, points: np.ndarray, feature_count: int) -> np.ndarray:
    """Invert an encoder of format 1 or 2. A category becomes the level with the nearest coordinates."""
    X, columns = np.zeros((len(points), feature_count)), encoder.columns
    for feature in np.unique(columns["source"]).tolist():
        (indices,) = np.nonzero(columns["source"] == feature)
        if (columns["kind"][indices] == CATEGORY).all():
            from scipy.spatial import KDTree  # deferred, to shorten the start-up of a server

            level_count = columns["levels"][indices].min()
            coordinates = encoder.table[np.arange(level_count + 1)[:, None] + columns["start"][indices]]
            distinct, first_codes = np.unique(coordinates, axis=0, return_index=True)
            codes = first_codes[KDTree(distinct).query(points[:, indices])[1]]
            X[:, feature] = np.where(codes < level_count, codes, np.nan)
        else:
            X[:, feature] = encoder.decode_values(indices[0], points[:, indices[0]])
            if columns["kind"][indices[-1]] == MISSING:
                X[points[:, indices[-1]] > 0.5, feature] = np.nan
    return X
