"""Converting the arguments of `fit` to a training source and a validation source, with groups or multi-output."""

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np

from streamsvm.config import FitConfig
from streamsvm.estimators.inputs import validate_inputs
from streamsvm.io import ModelInputs, Source, open_source
from streamsvm.io.memory import is_frame
from streamsvm.io.opening import is_path_input
from streamsvm.io.table import MAX_TARGETS


def open_regression_source(X: Any, y: Any, sample_weight: Any, model: ModelInputs | None = None) -> Source:
    """As `validate_inputs`, and `y` may also be a matrix, a frame or a list of column names."""
    names = tuple(y) if _is_name_list(X, y) else ()
    if len(set(names)) < len(names):
        raise ValueError(f"y names a column more than once: {list(names)}")
    source = validate_inputs(
        X, names[0] if names else y, sample_weight, need_target=True, model=model, multi_output=True
    )
    if len(names) > 1:
        source = source.assign_roles(replace(source.roles, targets=names), model)
        if not source.n_features:
            raise ValueError(f"{source.name} has no features besides the targets {list(names)}")
    if len(source.target_names) > MAX_TARGETS:
        raise ValueError(f"y has {len(source.target_names):,} targets, and the limit is {MAX_TARGETS}")
    return source


def open_unlabelled_source(X: Any, y: Any, sample_weight: Any, model: ModelInputs | None = None) -> Source:
    """Return weighted rows without targets. A column that `y` names, or a file's "y", is not a feature."""
    X = open_source(X) if is_path_input(X, need_target=True) else X
    source = validate_inputs(X, y if isinstance(y, str) else None, sample_weight, need_target=False, model=model)
    # The target is not read, but it still selects the cells of a grid.
    source = source.assign_roles(replace(source.roles, reads_targets=True), model).drop_unlabelled_rows()
    return source.assign_roles(replace(source.roles, reads_targets=False, reads_weights=True), model)


def _is_name_list(X: Any, y: Any) -> bool:
    if not (isinstance(y, list | tuple) and y and all(isinstance(name, str) for name in y)):
        return False
    if is_frame(X):
        return len(X) != len(y) or y[0] in nw.from_native(X, eager_only=True).columns
    return not isinstance(X, np.ndarray) or bool(X.dtype.names)


def open_scoring_source(X: Any, y: Any, sample_weight: Any, model: ModelInputs, names: tuple[str, ...]) -> Source:
    """Return labelled rows for a multi-output model of the targets `names`. Named columns are matched by name."""
    source_names = X.target_names if isinstance(X, Source) and X.roles.targets else ()
    has_own_targets = source_names and (source_names == names or sorted(source_names) != sorted(names))
    if (y is None and not has_own_targets) or (_is_name_list(X, y) and sorted(y) == sorted(names)):
        y = list(names)
    elif is_frame(y) and set(names) <= set((frame := nw.from_native(y, eager_only=True)).columns):
        y = frame.select(names).to_native()
    source = open_regression_source(X, y, sample_weight, model)
    if (count := max(len(source.target_names), 1)) != len(names):
        raise ValueError(f"y has {count} columns, and the model has {len(names)} targets")
    return source


def apply_target_count(config: FitConfig, source: Source) -> FitConfig:
    if not (count := len(source.target_names)):
        return config
    if not config.loss.is_least_squares:
        raise ValueError(
            f'Several targets require loss="squared_error"; got loss="{config.loss.name}" '
            f"and {count} targets. Fit a model for each, for example with scikit-learn's MultiOutputRegressor."
        )
    return replace(config, levels=config.levels * count, selects_loss=False)


def attach_groups(source: Source, unfiltered: Source, groups: Any) -> Source:
    """`source` is `unfiltered` without its unlabelled rows. An array may match the rows of either."""
    if isinstance(groups, str | int | np.integer):
        return source.attach_groups(groups if isinstance(groups, str) else int(groups))
    aligned = source if hasattr(groups, "__len__") and len(groups) == source.n_rows else unfiltered
    return source.attach_groups(*aligned.build_external_columns(groups, "groups"))


def open_validation_source(source: Source, name: str, X_val: Any, y_val: Any, weights: Any) -> Source | None:
    """Return the validation rows, read as a model that is trained on `source` reads its inputs."""
    if X_val is None:
        if y_val is not None or weights is not None:
            raise ValueError("y_val and sample_weight_val require X_val, which is None")
        return None
    labels = None if source.target_levels is None else tuple(source.target_levels.tolist())
    model = ModelInputs(source.schema, name, labels, source.target_name)
    try:
        if target_names := source.target_names:
            return open_scoring_source(X_val, y_val, weights, model, target_names)
        return validate_inputs(X_val, y_val, weights, need_target=True, model=model).drop_unlabelled_rows()
    except ValueError as error:
        raise ValueError(f"Invalid X_val, y_val or sample_weight_val: {error}") from error
