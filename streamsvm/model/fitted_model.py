"""A fitted model, and its form in a model file."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvm.model.base_model import TREE_NODE, BaseModel
from streamsvm.model.combination import Combination, count_outputs
from streamsvm.model.encoder import COLUMN, Encoder
from streamsvm.model.intervals import IntervalModel
from streamsvm.model.links import LINKS, LossDescription, StoredLoss
from streamsvm.model.migration import migrate_contents
from streamsvm.model.model_file import FORMAT_VERSION, ModelFileContents
from streamsvm.model.packing import SUMMARY
from streamsvm.model.projection import attach_projection
from streamsvm.model.region_buffer import RegionBuffer
from streamsvm.model.schema import Schema, deserialize_schema, serialize_schema
from streamsvm.model.target_scales import NO_TARGET_SCALES, TargetScales
from streamsvm.model.tree import NODE, Forest, build_forest
from streamsvm.model.trend import Trend

MAX_REGIONS = 1 << 23


@dataclass(frozen=True)
class Provenance:
    """What a model was trained from."""

    data_hash: str
    n_rows: int
    target: str | None
    parameters: dict[str, Any]
    version: str
    region_size: int
    overlap: float


@dataclass(frozen=True, eq=False)
class Model:
    schema: Schema
    classes: np.ndarray | None
    loss: LossDescription
    levels: tuple[float, ...]
    target_centre: float  # a value is target_centre + link.compute_means(score) / target_factor
    target_factor: float
    minimum: float | None  # of a predicted value
    encoder: Encoder
    base_model: BaseModel
    combination: Combination
    intervals: IntervalModel
    trend: Trend
    forest: Forest
    boxes: np.ndarray
    smooth: bool
    summaries: np.ndarray
    starts: np.ndarray  # of each region's words, and their end
    checksums: np.ndarray
    blobs: RegionBuffer
    probes: np.ndarray  # a few encoded training rows, for explaining the model
    provenance: Provenance
    validation_score: float = np.nan  # NaN if no rows were held out
    target_names: tuple[str, ...] = ()  # of several targets, for which `levels` has an entry each
    target_scales: TargetScales = NO_TARGET_SCALES  # these replace the centre, factor and minimum of one target

    @property
    def n_outputs(self) -> int:
        return count_outputs(0 if self.classes is None else len(self.classes), self.levels)

    def check_single_target(self, operation: str) -> None:
        if self.target_names:
            raise ValueError(
                f"{operation} requires a model of one target, and this one has {len(self.target_names)}. "
                "Fit a model for each target."
            )


def serialize_provenance(provenance: Provenance) -> dict[str, Any]:
    """The keys are stored in model files and shown in `provenance_`, so they must not change."""
    return {
        "data_hash": provenance.data_hash,
        "n_rows": provenance.n_rows,
        "target": provenance.target,
        "parameters": provenance.parameters,
        "version": provenance.version,
        "region_size": provenance.region_size,
        "overlap": provenance.overlap,
    }


def _deserialize_provenance(stored: dict[str, Any]) -> Provenance:
    return Provenance(
        data_hash=stored["data_hash"],
        n_rows=stored["n_rows"],
        target=stored["target"],
        parameters=stored["parameters"],
        version=stored["version"],
        region_size=stored["region_size"],
        overlap=stored["overlap"],
    )


def _parse_loss(description: dict[str, Any]) -> StoredLoss:
    name = description["loss"]
    if not isinstance(name, str):
        raise ValueError(f"loss must be a string; got {name!r}")
    if not 0 <= (degree := description["error_degree"]) <= 2:
        raise ValueError(f"error_degree must be from 0 to 2; got {degree!r}")
    return StoredLoss(name, LINKS[description["link"]], degree)


def serialize_model(model: Model) -> ModelFileContents:
    schema, classes = model.schema, model.classes
    description = {
        **serialize_schema(schema),
        "classes": None if classes is None else {"dtype": classes.dtype.str, "labels": classes.tolist()},
        "loss": model.loss.name,
        "link": model.loss.link.name,
        "error_degree": model.loss.error_degree,
        "levels": model.levels,
        "target": [model.target_centre, model.target_factor],
        "minimum": model.minimum,
        "region_weight": model.combination.region_weight,
        "log_probability_weight": model.combination.log_probability_weight,
        "target_spread": model.intervals.spread,
        "smooth": model.smooth,
        "validation_score": model.validation_score if np.isfinite(model.validation_score) else None,
        "provenance": serialize_provenance(model.provenance),
    }
    arrays = {
        "encoder_columns": model.encoder.columns,
        "encoder_table": model.encoder.table,
        **model.base_model.name_arrays("base"),
        **model.intervals.noise_model.name_arrays("noise"),
        "residuals": model.intervals.residuals,
        "probability_scales": model.combination.probability_scales,
        "intercepts": model.combination.intercepts,
        "trend_lines": model.trend.lines,
        "trend_knots": model.trend.knots,
        "trend_heights": model.trend.heights,
        "nodes": model.forest.nodes,
        "directions": model.forest.directions,
        "boxes": model.boxes,
        "summaries": model.summaries,
        "starts": model.starts,
        "checksums": model.checksums,
        "probes": model.probes,
        **(schema.projection.name_arrays() if schema.projection else {}),
    }
    if model.target_names:
        description["target_names"], arrays["target_scales"] = list(model.target_names), np.array(model.target_scales)
    return ModelFileContents(description, arrays, model.blobs, FORMAT_VERSION)


def _parse_labels(dtype: str, labels: list) -> np.ndarray:
    """Text takes the width of its longest label: a stated width could ask for any amount of memory."""
    kind = np.dtype(dtype).kind
    if kind not in "biufmMU":
        raise ValueError(f"classes has the unsupported dtype {dtype}")
    return np.array(labels, str if kind == "U" else dtype)


def deserialize_model(contents: ModelFileContents) -> Model:
    """Rebuild a model, checking every size and index that compiled code will follow."""
    contents = migrate_contents(contents)
    description = contents.description

    def get_array(name: str, dtype: Any, *shape: int | None) -> np.ndarray:
        stored = contents.arrays[name]
        has_shape = stored.ndim == len(shape) and all(a in (b, None) for a, b in zip(shape, stored.shape, strict=True))
        if stored.dtype != dtype or not has_shape:
            raise ValueError(f"{name} has dtype {stored.dtype} and shape {stored.shape}; expected {dtype} and {shape}")
        return np.ascontiguousarray(stored, dtype)

    schema = attach_projection(deserialize_schema(description), description, get_array)
    encoder = Encoder(get_array("encoder_columns", COLUMN, None), get_array("encoder_table", "f8", None))
    encoder.validate_indices(schema.n_features)
    width = len(encoder.columns)
    trend = Trend(
        get_array("trend_lines", "i8", None, 3), *(get_array(f"trend_{k}", "f8", None) for k in ("knots", "heights"))
    )
    trend.validate_indices(width)
    forest = build_forest(get_array("nodes", NODE, None), get_array("directions", "f4", None, width))
    n_regions = len(forest.leaves)
    starts = get_array("starts", "i8", n_regions + 1)
    if n_regions > MAX_REGIONS:
        raise ValueError(f"n_regions={n_regions:,} exceeds the limit of {MAX_REGIONS:,}")
    if starts.min() != 0 or starts.max() != len(contents.blobs.words) or (np.diff(starts) <= 0).any():
        raise ValueError(f"starts must increase strictly from 0 to the word count, {len(contents.blobs.words)}")
    classes = None if description["classes"] is None else _parse_labels(**description["classes"])
    centre, factor = map(float, description["target"])
    levels, boxes = tuple(map(float, description["levels"])), get_array("boxes", "f8", None, width, 3)
    if not levels:
        raise ValueError("levels is empty")
    if classes is not None and (classes.ndim != 1 or len(classes) < 2):
        raise ValueError(f"classes has shape {classes.shape}; expected at least 2 labels")
    if len(forest.roots) % max(len(boxes), 1):
        raise ValueError(f"root_count={len(forest.roots)} is not a multiple of box_count={len(boxes)}")
    output_count = count_outputs(0 if classes is None else len(classes), levels)

    def get_base_model(prefix: str, feature_count: int, column_count: int) -> BaseModel:
        base_model = BaseModel(
            get_array(f"{prefix}_nodes", TREE_NODE, None),
            get_array(f"{prefix}_roots", "u4", None),
            get_array(f"{prefix}_values", "f4", None, column_count),
            get_array(f"{prefix}_coefficients", "f4", None, column_count),
        )
        base_model.validate_indices(feature_count, prefix)
        return base_model

    intervals = IntervalModel(
        get_base_model("noise", width + 1, 1), get_array("residuals", "f8", None), float(description["target_spread"])
    )
    log_weight = float(description["log_probability_weight"])
    combination = Combination(
        float(description["region_weight"]),
        log_weight,
        get_array("probability_scales", "f8", len(classes) if log_weight and classes is not None else None),
        get_array("intercepts", "f8", output_count),
    )
    target_names, target_scales = tuple(map(str, description.get("target_names", ()))), NO_TARGET_SCALES
    if target_names:
        if len(target_names) != output_count:
            raise ValueError(f"target_names has {len(target_names)} entries; expected {output_count}")
        target_scales = TargetScales(*get_array("target_scales", "f8", 3, output_count))
    return Model(
        schema,
        classes,
        _parse_loss(description),
        levels,
        centre,
        factor,
        None if description["minimum"] is None else float(description["minimum"]),
        encoder,
        get_base_model("base", width, output_count),
        combination,
        intervals,
        trend,
        forest,
        boxes,
        bool(description["smooth"]),
        get_array("summaries", SUMMARY, n_regions),
        starts,
        get_array("checksums", "u8", n_regions),
        contents.blobs,
        get_array("probes", "f4", None, width),
        _deserialize_provenance(description["provenance"]),
        np.nan if (score := description.get("validation_score")) is None else float(score),
        target_names,
        target_scales,
    )
