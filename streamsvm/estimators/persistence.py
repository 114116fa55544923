"""Saving, loading and pickling estimators. A pickle holds the model file's bytes and the parameters."""

import inspect
from typing import Any

from streamsvm.estimators.pickle_migration import migrate_state, register_legacy_modules
from streamsvm.model.fitted_model import Model
from streamsvm.model.model_file import decode_model_file, encode_model_file
from streamsvm.model.serialization import deserialize_model, serialize_model
from streamsvm.model.storage import report_invalid_model

_MODEL_KEY = "model_file"
_PICKLE_NAME = "The pickled model"
_DERIVED_ATTRIBUTES = (
    "_methods",
    "_small_batch_converter",
    "_importances",
    "classes_",
    "feature_names_in_",
    "n_features_in_",
)

register_legacy_modules()


def build_pickle_state(attributes: dict[str, Any], model: Model | None) -> dict[str, Any]:
    """Replace the fitted attributes with the model file's bytes, and omit the training machine's resources."""
    state = {name: value for name, value in attributes.items() if name not in _DERIVED_ATTRIBUTES}
    state["executor"] = None
    if model is not None:
        state.update(memory_budget=None, n_jobs=None, work_dir=None)
        state[_MODEL_KEY] = encode_model_file(serialize_model(model))
    return state


def parse_pickle_state(estimator_class: type, state: dict[str, Any]) -> tuple[dict[str, Any], Model | None]:
    """Return the attributes and the model. Parameters that are newer than the pickle take their defaults."""
    attributes, contents = migrate_state(state)
    if _MODEL_KEY in attributes:
        contents = decode_model_file(attributes.pop(_MODEL_KEY), _PICKLE_NAME)
    for name, parameter in inspect.signature(estimator_class).parameters.items():
        if parameter.default is not parameter.empty:
            attributes.setdefault(name, parameter.default)
    with report_invalid_model(_PICKLE_NAME):
        return attributes, None if contents is None else deserialize_model(contents)
