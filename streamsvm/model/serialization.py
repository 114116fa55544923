"""The conversion between a fitted model and the contents of a model file."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from streamsvm.model.background import SUMMARY_SIZE, Background
from streamsvm.model.base_model import TREE_NODE, BaseModel
from streamsvm.model.combination import Combination, count_outputs
from streamsvm.model.encoder import read_encoder
from streamsvm.model.fitted_model import Model, Provenance
from streamsvm.model.intervals import IntervalModel
from streamsvm.model.links import LINKS, StoredLoss
from streamsvm.model.migration import migrate_contents
from streamsvm.model.model_file import FORMAT_VERSION, ModelFileContents
from streamsvm.model.packing import SUMMARY
from streamsvm.model.projection import attach_projection
from streamsvm.model.region_evaluation import KernelConstants
from streamsvm.model.regions import Regions
from streamsvm.model.schema import deserialize_schema, serialize_schema
from streamsvm.model.target_scales import TargetScales
from streamsvm.model.tree import NODE, build_forest
from streamsvm.model.trend import Trend

MAX_REGIONS = 1 << 23
MAX_DEGREE = 32
_COMBINATION_WEIGHTS = ("offset_fraction", "base_weight", "region_weight", "log_probability_weight")


def _name_arrays(prefix: str, arrays: Any) -> dict[str, np.ndarray]:
    return {f"{prefix}_{name}": array for name, array in arrays._asdict().items()}


def _convert_nan_to_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def serialize_model(model: Model) -> ModelFileContents:
    schema, classes, regions, combination = model.schema, model.classes, model.regions, model.combination
    description = {
        **serialize_schema(schema),
        "classes": None if classes is None else {"dtype": classes.dtype.str, "labels": classes.tolist()},
        "loss": model.loss.name,
        "link": model.loss.link.name,
        "error_degree": model.loss.error_degree,
        "levels": model.levels,
        "target_names": model.target_names,
        **{name: getattr(combination, name) for name in _COMBINATION_WEIGHTS},
        **regions.kernel_constants._asdict(),
        "smooth": regions.smooth,
        "min_support": _convert_nan_to_none(model.intervals.min_support),
        "validation_score": _convert_nan_to_none(model.validation_score),
        "provenance": asdict(model.provenance),
    }
    arrays = {
        **_name_arrays("encoder", model.encoder),
        **_name_arrays("base_encoder", model.base_encoder),
        **_name_arrays("background", model.background),
        **_name_arrays("trend", model.trend),
        **model.base_model.name_arrays("base"),
        **model.far_model.name_arrays("far"),
        **model.intervals.noise_model.name_arrays("noise"),
        "residuals": model.intervals.residuals,
        "spreads": model.intervals.spreads,
        **{name: getattr(combination, name) for name in ("probability_scales", "intercepts", "gate")},
        "target_scales": np.array(model.target_scales),
        "nodes": regions.forest.nodes,
        "directions": regions.forest.directions,
        **{name: getattr(regions, name) for name in ("boxes", "metric", "summaries", "starts", "checksums")},
        **({} if model.format2_points is None else {"probes": model.format2_points}),
        **(schema.projection.name_arrays() if schema.projection else {}),
    }
    return ModelFileContents(description, arrays, regions.buffer, FORMAT_VERSION)


def deserialize_model(contents: ModelFileContents) -> Model:
    """Rebuild a model, checking every size and index that compiled code will follow."""
    contents = migrate_contents(contents)
    description, get_array = contents.description, contents.get_array
    schema = attach_projection(deserialize_schema(description), description, get_array)
    encoder, base_encoder = (read_encoder(contents, name, schema.n_features) for name in ("encoder", "base_encoder"))
    classes = None if description["classes"] is None else _parse_labels(**description["classes"])
    if not (levels := tuple(map(float, description["levels"]))):
        raise ValueError("levels is empty")
    output_count = count_outputs(0 if classes is None else len(classes), levels)
    target_names, base_width = tuple(map(str, description["target_names"])), len(base_encoder.columns)
    if len(target_names) not in (0, output_count):
        raise ValueError(f"target_names has {len(target_names)} entries; expected {output_count}")
    target_count = max(len(target_names), 1)
    trend = Trend(
        get_array("trend_lines", "i8", None, 3), *(get_array(f"trend_{k}", "f8", None) for k in ("knots", "heights"))
    )
    trend.validate_indices(len(encoder.columns))
    stored_rows = get_array("background_stored_rows", "f8", None, schema.n_features)
    is_migrated = description["min_support"] is None
    has_log_term = description["log_probability_weight"] and classes is not None
    return Model(
        schema=schema,
        classes=classes,
        loss=_parse_loss(description),
        levels=levels,
        target_names=target_names,
        target_scales=TargetScales(*get_array("target_scales", "f8", 3, target_count)),
        encoder=encoder,
        regions=_read_regions(contents, len(encoder.columns)),
        base_encoder=base_encoder,
        base_model=_read_base_model(contents, "base", base_width, output_count),
        far_model=_read_base_model(contents, "far", base_width, output_count),
        combination=Combination(
            **{name: float(description[name]) for name in _COMBINATION_WEIGHTS},
            probability_scales=get_array("probability_scales", "f8", max(output_count, 2) if has_log_term else None),
            intercepts=get_array("intercepts", "f8", output_count),
            gate=get_array("gate", "f8", 2, None),
        ),
        intervals=IntervalModel(
            _read_base_model(contents, "noise", base_width + target_count + (not is_migrated), target_count),
            get_array("residuals", "f8", target_count, None),
            get_array("spreads", "f8", target_count),
            _parse_optional_number(description["min_support"]),
        ),
        background=Background(
            get_array("background_values", "f8", schema.n_features, SUMMARY_SIZE),
            get_array("background_probabilities", "f8", schema.n_features, SUMMARY_SIZE),
            stored_rows,
        ),
        provenance=Provenance(*(description["provenance"][field.name] for field in fields(Provenance))),
        validation_score=_parse_optional_number(description["validation_score"]),
        trend=trend,
        format2_points=get_array("probes", "f4", len(stored_rows), len(encoder.columns)) if is_migrated else None,
    )


def _parse_optional_number(value: Any) -> float:
    return np.nan if value is None else float(value)


def _parse_loss(description: dict[str, Any]) -> StoredLoss:
    name = description["loss"]
    if not isinstance(name, str):
        raise ValueError(f"loss must be a string; got {name!r}")
    if not 0 <= (degree := description["error_degree"]) <= 2:
        raise ValueError(f"error_degree must be from 0 to 2; got {degree!r}")
    return StoredLoss(name, LINKS[description["link"]], degree)


def _parse_labels(dtype: str, labels: list) -> np.ndarray:
    """Text takes the width of its longest label: a stated width could ask for any amount of memory."""
    kind = np.dtype(dtype).kind
    if kind not in "biufmMU":
        raise ValueError(f"classes has the unsupported dtype {dtype}")
    classes = np.array(labels, str if kind == "U" else dtype)
    if classes.ndim != 1 or len(classes) < 2:
        raise ValueError(f"classes has shape {classes.shape}; expected at least 2 labels")
    return classes


def _read_base_model(contents: ModelFileContents, prefix: str, feature_count: int, output_count: int) -> BaseModel:
    base_model = BaseModel(
        contents.get_array(f"{prefix}_nodes", TREE_NODE, None),
        contents.get_array(f"{prefix}_roots", "u4", None),
        contents.get_array(f"{prefix}_values", "f4", None, output_count),
        contents.get_array(f"{prefix}_coefficients", "f4", None, output_count),
        contents.get_array(f"{prefix}_bounds", "f4", None, 2),
    )
    base_model.validate_indices(feature_count, prefix)
    return base_model


def _read_regions(contents: ModelFileContents, width: int) -> Regions:
    description, get_array = contents.description, contents.get_array
    forest = build_forest(get_array("nodes", NODE, None), get_array("directions", "f4", None, width))
    if (region_count := len(forest.leaves)) > MAX_REGIONS:
        raise ValueError(f"region_count={region_count:,} exceeds the limit of {MAX_REGIONS:,}")
    starts, boxes = get_array("starts", "i8", region_count + 1), get_array("boxes", "f8", None, width, 3)
    if starts.min() != 0 or starts.max() != len(contents.blobs.words) or (np.diff(starts) <= 0).any():
        raise ValueError(f"starts must increase strictly from 0 to the word count, {len(contents.blobs.words)}")
    if len(forest.roots) % max(len(boxes), 1):
        raise ValueError(f"root_count={len(forest.roots)} is not a multiple of box_count={len(boxes)}")
    if len(metric := get_array("metric", "f4", None, None)) not in (0, width):
        raise ValueError(f"metric has {len(metric)} rows; expected 0 or {width}")
    if type(degree := description["degree"]) is not int or not 1 <= degree <= MAX_DEGREE:
        raise ValueError(f"degree must be an integer from 1 to {MAX_DEGREE}; got {degree!r}")
    return Regions(
        forest,
        boxes,
        bool(description["smooth"]),
        metric,
        KernelConstants(float(description["smoothing"]), float(description["coef0"]), degree),
        get_array("summaries", SUMMARY, region_count),
        starts,
        get_array("checksums", "u8", region_count),
        contents.blobs,
    )
