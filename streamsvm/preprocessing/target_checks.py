"""Validating a chunk's targets and weights, with errors that name the first bad row."""

import numpy as np

from streamsvm.io import Chunk, Source


def check_targets(source: Source, first_row: int, chunk: Chunk, is_classification: bool) -> None:
    """A row of weight 0 may lack its target. Only a classifier takes negative weights."""

    def raise_if_any(is_invalid: np.ndarray, problem: str, advice: str, prefix: str = "") -> None:
        if is_invalid.any():
            row = source.row_number(first_row + int(np.argmax(is_invalid)))
            raise ValueError(f"{prefix}{source.name}: {problem} in row {row}. {advice}")

    if source.has_exposure and chunk.weights is not None:
        if is_classification:
            raise ValueError(f"{source.name}: exposure applies only to StreamSVR. For classes, use sample_weight.")
        problem = "the exposure or its sample_weight is negative, missing or infinite"
        raise_if_any(~np.isfinite(chunk.weights), problem, "An exposure of 0 excludes a row.")
    is_counted = True if chunk.weights is None else chunk.weights != 0
    removal_advice = "Remove such rows, or give them a weight of 0."
    for name, y in zip(source.target_names or [source.target_name], chunk.targets.T, strict=False):
        target = f"the target {name!r}"
        if source.target_levels is not None:
            if not is_classification:
                raise ValueError(
                    f"{source.name}: {target} holds text, such as {source.target_levels[0]!s}. Use StreamSVC."
                )
            raise_if_any((y < 0) & is_counted, f"{target} is missing", removal_advice)
        elif y.dtype.kind == "f":
            raise_if_any(np.isnan(y) & is_counted, f"{target} is missing (NaN)", removal_advice)
            raise_if_any(np.isinf(y), f"{target} holds infinity", "Remove such rows.")
            if is_classification:
                problem, prefix = f"{target} is not an integer", "Unknown label type: continuous. "
                raise_if_any(np.abs(y - np.rint(y)) > 0, problem, "Use StreamSVR to predict values.", prefix)
    if (weights := chunk.weights) is not None:
        raise_if_any(~np.isfinite(weights), "sample_weight is NaN or infinity", "Give such rows a weight of 0.")
        if not is_classification:
            raise_if_any(weights < 0, "sample_weight is negative", "Negative values are allowed only in StreamSVC.")
