"""Converting the arguments of `fit` to a training source and a validation source, with groups or several targets."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from streamsvm.config import FitConfig
from streamsvm.estimators.inputs import validate_inputs
from streamsvm.io import ModelInputs, Source, convert_to_source
from streamsvm.io.joined_source import get_target_names, join_sources
from streamsvm.io.memory import has_named_columns
from streamsvm.io.roles import Part, Roles, select_named_columns

MAX_TARGETS = 256


def open_regression_source(X: Any, y: Any, sample_weight: Any, model: ModelInputs | None = None) -> Source:
    """As `validate_inputs`, and `y` may also be a matrix, a frame or a list of column names."""
    if _is_name_list(X, y):
        source = validate_inputs(X, y[0], sample_weight, need_target=True, model=model)
        if len(y) == 1:
            return source
        if len(set(y)) < len(y):
            raise ValueError(f"y names a column more than once: {list(y)}")
        roles = replace(source.roles, exclude=(*source.roles.exclude, *y[1:]))
        source = source.assign_roles(roles, model).drop_unlabelled_rows()
        if not source.n_features:
            raise ValueError(f"{source.name} has no features besides the targets {list(y)}")
        targets = source.assign_roles(Roles(columns=tuple(y), reads_target=False))
    elif y is not None and not issparse(y) and len(shape := _get_shape(y)) == 2 and shape[1] > 1:
        source = validate_inputs(X, np.zeros(shape[0], np.float32), sample_weight, need_target=True, model=model)
        targets = convert_to_source(y, need_target=False)
    else:
        return validate_inputs(X, y, sample_weight, need_target=True, model=model)
    if targets.n_features > MAX_TARGETS:
        raise ValueError(f"y has {targets.n_features:,} targets, and the limit is {MAX_TARGETS}")
    joined = join_sources(source, target_source=(targets := replace(targets, categorical_indices=frozenset())))
    for index, levels in targets.schema.categories.items():
        name = get_target_names(joined)[index]
        raise ValueError(f"{source.name}: the target {name!r} holds text, such as {levels[:1]}; expected numbers")
    return joined


def _get_shape(y: Any) -> tuple[int, ...]:
    return y.shape if hasattr(y, "shape") else np.asarray(y).shape


def _is_name_list(X: Any, y: Any) -> bool:
    if not (isinstance(y, list | tuple) and y and all(isinstance(name, str) for name in y)):
        return False
    return not (isinstance(X, np.ndarray) or (has_named_columns(X) and len(X) == len(y) and y[0] not in X.columns))


def open_scoring_source(X: Any, y: Any, sample_weight: Any, model: ModelInputs, names: tuple[str, ...]) -> Source:
    """Return labelled rows for a model of the several targets `names`. Named columns are matched by name."""
    if y is None or (_is_name_list(X, y) and sorted(y) == sorted(names)):
        y = list(names)
    elif has_named_columns(y) and set(getattr(y, "columns", ())) == set(names):
        y = y[list(names)]
    source = open_regression_source(X, y, sample_weight, model)
    if (count := max(len(get_target_names(source)), 1)) != len(names):
        raise ValueError(f"y has {count} columns, and the model has {len(names)} targets")
    return source


def apply_target_count(config: FitConfig, source: Source) -> FitConfig:
    if not (count := len(get_target_names(source))):
        return config
    if not config.loss.is_least_squares:
        raise ValueError(
            f'Several targets require loss="squared_error"; got loss="{config.loss.name}" '
            f"and {count} targets. Fit a model for each, for example with scikit-learn's MultiOutputRegressor."
        )
    return replace(config, levels=config.levels * count, target_count=count, selects_loss=False)


def attach_groups(source: Source, unfiltered: Source, groups: Any) -> Source:
    """`source` is `unfiltered` without its unlabelled rows. An array may match the rows of either."""
    if isinstance(groups, str | int | np.integer):
        parts = select_named_columns(source.parts, [groups if isinstance(groups, str) else int(groups)])
    else:
        aligned = source if hasattr(groups, "__len__") and len(groups) == source.n_rows else unfiltered
        column = aligned.build_external_column(groups, "groups")
        parts = tuple(Part(part.table, (column,)) for part in source.parts)
    return join_sources(source, group_source=Source(parts, selection=source.selection))


def open_validation_source(source: Source, name: str, X_val: Any, y_val: Any, weights: Any) -> Source | None:
    """Return the validation rows, read as a model that is trained on `source` reads its inputs."""
    if X_val is None:
        if y_val is not None or weights is not None:
            raise ValueError("y_val and sample_weight_val require X_val, which is None")
        return None
    labels = None if source.target_levels is None else tuple(source.target_levels.tolist())
    model = ModelInputs(source.schema, name, labels, source.target_name)
    try:
        if target_names := get_target_names(source):
            return open_scoring_source(X_val, y_val, weights, model, target_names)
        return validate_inputs(X_val, y_val, weights, need_target=True, model=model).drop_unlabelled_rows()
    except ValueError as error:
        raise ValueError(f"Invalid X_val, y_val or sample_weight_val: {error}") from error
