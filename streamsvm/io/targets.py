"""Converting target columns to a matrix of numbers or label codes, and back."""

import numpy as np

from streamsvm.io.categories import CategoryEncoder, normalize_category, sort_levels
from streamsvm.io.encoding import parse_column
from streamsvm.io.roles import ExternalField, Part
from streamsvm.io.rows import TableRows
from streamsvm.io.type_inference import ColumnType, infer_column_types
from streamsvm.io.values import Values, convert_to_numbers
from streamsvm.model.schema import NUMBER


class TargetEncoder:
    """Creating one takes a pass over the targets that hold text."""

    def __init__(self, rows: TableRows, model_labels: tuple | None) -> None:
        known_labels, self._options = CategoryEncoder(model_labels or ()), rows.options
        self._types = _infer_target_types(rows, known_labels.is_text)
        self.levels: np.ndarray | None = None  # of a text target: sorted, and spelled as the model spells them
        if self._types and (levels := self._types[0].levels) is not None:
            is_typed = all(part.table.has_types for part in rows.parts)
            labels = {level if isinstance(level, str) and is_typed else normalize_category(level) for level in levels}
            if known_labels.is_text:
                codes = {label: known_labels.find_code(label) for label in labels}
                labels = {known_labels.levels[code] if code >= 0 else label for label, code in codes.items()}
            self.levels = np.array(sorted(labels), str)
            self._label_encoder = CategoryEncoder(self.levels.tolist())
        targets = [target for part in rows.parts for target in part.targets]
        dtypes = {np.float64 if target.is_text or len(self._types) > 1 else target.dtype for target in targets}
        self._dtypes = [convert_to_numbers(np.empty(0, dtype)).dtype for dtype in dtypes]

    def encode_columns(self, part: Part, columns: list[Values]) -> np.ndarray:
        if self.levels is not None:
            coded, codes = self._label_encoder.match_levels(columns[0])
            return coded.map_levels(codes, -1)[:, None]
        vectors = [
            parse_column(values, part.table, column, self._options, kind or NUMBER, style)
            for values, column, (_, kind, style) in zip(columns, part.targets, self._types, strict=True)
        ]
        matrix = np.column_stack(vectors) if len(vectors) > 1 else vectors[0][:, None]
        return np.ascontiguousarray(matrix, np.result_type(*self._dtypes, matrix))

    def decode_matrix(self, targets: np.ndarray) -> np.ndarray:
        """Return scikit-learn's y."""
        y = targets if targets.shape[1] > 1 else targets[:, 0]
        if self.levels is None:
            return y
        return np.append(self.levels.astype(object), [None])[y] if (y < 0).any() else self.levels[y]


def _infer_target_types(rows: TableRows, has_text_labels: bool) -> list[ColumnType]:
    """Text is parsed only in formats without types. Elsewhere it holds the user's labels."""
    infer_by_index: dict[int, bool] = {}
    for part in rows.parts:
        for index, target in enumerate(map(part.table.check_readable, part.targets)):
            if target.is_text:
                is_typed = part.table.has_types or target.is_categorical or isinstance(target.field, ExternalField)
                infer_by_index[index] = infer_by_index.get(index, not has_text_labels) and not is_typed
    targets = rows.parts[0].targets
    types = [ColumnType(kind=NUMBER)] * len(targets)
    for index, column_type in infer_column_types(rows, "targets", infer_by_index).items():
        if len(targets) > 1 and column_type.levels is not None:
            raise ValueError(
                f"{rows.name}: the target {targets[index].name!r} holds text, such as "
                f"{sort_levels(column_type.levels)[:1]}; expected numbers"
            )
        types[index] = column_type
    return types
