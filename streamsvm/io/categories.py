"""Category levels: their canonical spelling, and their codes."""

import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from streamsvm.io.values import TEXT, CodedArray, Values, convert_to_codes, convert_to_numbers

MAX_LEVELS = 100_000
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_RESPELLED = re.compile(r"-?[0-9]+\.0|(?i:true|false)")
_BOOLEAN_KEYS = {"true": "1", "false": "0"}


def normalize_category(level: Any) -> str:
    """Return one spelling for 7, 7.0, "7" and " 7", and for composed and decomposed accents."""
    if isinstance(level, str):
        return unicodedata.normalize("NFC", level.strip().rstrip("\0"))
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def fold_spelling(level: str) -> str:
    """Return a key that is equal for levels that may be typing variants of each other."""
    return unicodedata.normalize("NFKC", level).casefold().removesuffix(".")


def sort_levels(levels: Collection) -> tuple:
    """Sort distinct levels. If any is text, as when files disagree on a column's type, all become text."""
    is_text = any(isinstance(level, str) for level in levels)
    return tuple(sorted(set(map(normalize_category, levels)) - {""} if is_text else levels))


def merge_levels(levels: tuple, new_levels: Collection, label: str) -> tuple:
    """Return the sorted union. `levels` keep their type and spelling, so that their new codes can be looked up."""
    if not levels:
        return sort_levels(new_levels)
    spellings = set(map(normalize_category, new_levels)) - {""}
    if isinstance(levels[0], str):
        return tuple(sorted(spellings.union(levels)))
    keys = {text: _get_numeric_key(text) for text in sorted(spellings)}
    if words := [text for text, key in keys.items() if key is None]:
        raise ValueError(f"{label} holds text such as {words[0]!r}, but numbers such as {levels[0]!r} are expected")
    return tuple(sorted({*levels, *map(json.loads, filter(None, keys.values()))}))


def check_level_count(level_count: int, label: str) -> None:
    if level_count > MAX_LEVELS:
        raise ValueError(
            f"{label} has more than {MAX_LEVELS:,} different values, the limit for categories. "
            "If it is an id or free text, omit it with open_source(..., exclude=[...])"
        )


def convert_to_categories(values: Values) -> CodedArray:
    """Convert a column to codes into levels of JSON types."""
    coded = convert_to_codes(values)
    return CodedArray(coded.codes, convert_to_numbers(coded.levels))


class CategoryEncoder:
    """Maps values to their indices among fixed levels."""

    def __init__(self, levels: Sequence) -> None:
        self.levels = levels
        self.is_text = bool(levels) and isinstance(levels[0], str)
        self._code_by_text = {normalize_category(level): code for code, level in enumerate(levels)}
        self._code_by_text |= {level: code for code, level in enumerate(levels) if isinstance(level, str)}
        # Another reader may have parsed "250.10" as 250.1, or "true" as True.
        self._code_by_number: dict[str, int] = {}
        for code, level in enumerate(levels):
            if (key := _get_numeric_key(level)) is not None:
                self._code_by_number[key] = -1 if key in self._code_by_number else code

    @property
    def accepts_numbers(self) -> bool:
        return not self.levels or bool(self._code_by_number)

    def find_code(self, value: Any) -> int:
        """Return the code of `value`, or -1 if it is unknown."""
        is_text = isinstance(value, str)
        if is_text and value in self._code_by_text:
            return self._code_by_text[value]
        code = self._code_by_text.get(normalize_category(value), -1)
        # Between texts, only a spreadsheet's or pandas' respelling is undone: "250.1" is not "250.10".
        if code >= 0 or (is_text and self.is_text and not _RESPELLED.fullmatch(value)):
            return code
        return self._code_by_number.get(_get_numeric_key(value) or "", -1)

    def find_codes(self, levels: np.ndarray) -> np.ndarray:
        return np.array([self.find_code(level) for level in levels.tolist()], np.int32)

    def match_levels(self, values: Values) -> tuple[CodedArray, np.ndarray]:
        """Return the values as categories, and the code of each level. All levels with the code -1 occur."""
        if isinstance(values, CodedArray) and values.dtype == TEXT:  # known levels need no pass over the rows
            codes = list(map(self._code_by_text.get, values.levels.tolist()))
            if None not in codes and "" not in self._code_by_text:
                return values, np.array(codes, np.int32)
        coded = convert_to_categories(values)
        return coded, self.find_codes(coded.levels)


def _get_numeric_key(level: Any) -> str | None:
    text = normalize_category(level)
    if not _DECIMAL.fullmatch(text):
        return _BOOLEAN_KEYS.get(text.lower())
    return text.lstrip("0") or "0" if text.isdigit() else normalize_category(float(text))
