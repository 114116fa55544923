"""Conversion of version 0.1.0 pickles, which name internal classes, to the contents of a format-1 model file.

The class names resolve to inert records, so the conversion depends on no current class. The only live name that such
a pickle calls is `streamsvm.svm.losses.find_loss(name, is_classification)`, and its result is not used.
"""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, Self

from streamsvm.model.model_file import ModelFileContents
from streamsvm.model.region_buffer import copy_region_buffer


class _AttributeRecord:
    """Receives the attributes of a pickled instance."""


class _ArgumentRecord(tuple):
    """Receives the fields of a pickled named tuple, or the arguments of a pickled call."""

    def __new__(cls, *arguments: Any) -> Self:
        return super().__new__(cls, arguments)


_LEGACY_MODULES: dict[str, dict[str, type]] = {
    "streamsvm.features.encoder": {"Encoder": _ArgumentRecord},
    "streamsvm.features.trend": {"Trend": _ArgumentRecord},
    "streamsvm.inputs": {"Shortcut": _AttributeRecord},
    "streamsvm.prediction.model": {"Model": _AttributeRecord, "Provenance": _AttributeRecord},
    "streamsvm.prediction.predictor": {"Predictor": _ArgumentRecord},
    "streamsvm.regions.tree": {"Forest": _ArgumentRecord},
    "streamsvm.sources.source": {"Schema": _AttributeRecord},
    "streamsvm.storage.blobs": {"_from_bytes": _ArgumentRecord},
}


def register_legacy_modules() -> None:
    """Make the module names resolvable. A pickle imports `streamsvm.estimators`, which calls this, before them."""
    for name, records in _LEGACY_MODULES.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(module).update(records)


def migrate_state(state: dict[str, Any]) -> tuple[dict[str, Any], ModelFileContents | None]:
    """Split an estimator's state into its other attributes and its 0.1.0 model, if it has one."""
    attributes = {name: value for name, value in state.items() if name not in ("_predictor", "_shortcut")}
    return attributes, _convert_model(*state["_predictor"]) if "_predictor" in state else None


def _convert_model(model: Any) -> ModelFileContents:
    schema, classes = model.schema, model.classes
    description = {
        "n_features": schema.n_features,
        "names": schema.names,
        "categories": list(schema.categories.items()),
        "classes": None if classes is None else {"dtype": classes.dtype.str, "labels": classes.tolist()},
        "loss": model.provenance.parameters["loss"],
        "levels": model.levels,
        "target": [model.target_centre, model.target_factor],
        "smooth": model.smooth,
        "provenance": vars(model.provenance),
    }
    arrays = {name: getattr(model, name) for name in ("boxes", "summaries", "starts", "checksums", "probes")}
    arrays["encoder_columns"], arrays["encoder_table"] = model.encoder
    arrays["trend_lines"], arrays["trend_knots"], arrays["trend_heights"] = model.trend
    arrays["nodes"], arrays["directions"], _ = model.forest
    # The JSON round trip gives the description the types that a file gives it.
    return ModelFileContents(json.loads(json.dumps(description)), arrays, copy_region_buffer(*model.blobs), 1)
