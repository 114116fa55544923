"""Converting an estimator's arguments to a source, with scikit-learn's conventions for arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, column_or_1d

from streamsvm.io import ModelInputs, Source, convert_to_source
from streamsvm.io.grids.stores import is_xarray_dataset
from streamsvm.io.memory import (
    convert_to_matrix,
    get_row_cells,
    get_shape,
    has_named_columns,
    is_arrow_stream,
    is_record_list,
)
from streamsvm.io.opening import is_path_input


def validate_inputs(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    need_target: bool,
    model: ModelInputs | None = None,
    multi_output: bool = False,
) -> Source:
    if not (isinstance(X, Source) or is_path_input(X, need_target) or is_xarray_dataset(X) or is_arrow_stream(X)):
        X, y, sample_weight = _validate_arrays(X, y, sample_weight, model, multi_output)
    source = convert_to_source(X, y, sample_weight, need_target=need_target, model=model)
    if source.target_names and not multi_output:
        shape = (source.n_rows, len(source.target_names))
        raise ValueError(f"y should be a 1d array, got an array of shape {shape} instead.")
    return source


def _validate_arrays(X: Any, y: Any, sample_weight: Any, model: ModelInputs | None, multi_output: bool) -> tuple:
    if model and not issparse(X) and (row := get_row_cells(X, model.schema)) is not None:
        X = [row]
    if not (issparse(X) or has_named_columns(X) or isinstance(X, Mapping) or is_record_list(X)):
        X = _validate_matrix(X)
    if issparse(y):
        raise ValueError("A sparse y is not supported: pass one label or value for each row")
    if y is not None and not isinstance(y, str):
        shape = get_shape(y)
        if len(shape) != 1 and not (multi_output and len(shape) == 2 and shape[1] > 1):
            y = column_or_1d(y, warn=True)
    if np.isscalar(sample_weight) and not isinstance(sample_weight, str):
        sample_weight = np.full(X.shape[0] if issparse(X) else len(X), sample_weight)
    return X, y, sample_weight


def _validate_matrix(X: Any) -> np.ndarray:
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    if isinstance(X, list | tuple):
        X = convert_to_matrix(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "OUmM" and not any(isinstance(cell, dict) for cell in X.flat):
        return X  # converted column by column, as a frame is
    return check_array(X, dtype="numeric", ensure_all_finite=False, input_name="X")
