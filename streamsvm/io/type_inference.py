"""Deciding, from all its training rows, whether a text column holds categories, numbers or times."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from streamsvm.io.categories import MAX_LEVELS, check_level_count, fold_spelling, normalize_category, sort_levels
from streamsvm.io.options import ReadOptions
from streamsvm.io.rows import TableRows
from streamsvm.io.text_parsing import CURRENCY_SYMBOLS, STYLES, parse_text
from streamsvm.io.values import TEXT, Values, convert_to_codes, convert_to_numbers
from streamsvm.model.schema import NUMBER, TIMESTAMP

_MAX_LEVELS_OF_NUMERIC_CODES = 20  # typed text such as "1.5" with at most this many levels stays categorical
_MAX_LEVELS_FOR_SPELLING_CHECK = 1000

# These also match values that cannot be parsed, which must not become categories silently.
_MONTH = "(?i:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
DATE_LIKE = re.compile(
    rf"(?:[A-Z][a-z]+,? )?(?:(?:\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d\.\d\d\.\d\d(?:\d\d)?"
    rf"|\d\d?\.\d\d?\.\d{{4}}|\d\d?[-/ .]*{_MONTH}[-/ .,]*\d{{2,4}}|{_MONTH}\.? +\d\d?(?:st|nd|rd|th)?,? \d\S+)"
    r"(?:[T ,].*)?|\d\d?:\d\d:\d\d.*|P(?:\d+D)?T\d[\d.HMS]+"
    rf"|{_MONTH}-\d\d)"
)
NUMBER_LIKE = re.compile(
    r"[-+−–('’$€£¥=\"\s]*[.,]?\d(?:[\d.,;:/|'’_\s]|[eE][-+]?\d)*[-%)$€£¥\"\s]*|[-+]?[iI]nf(?:inity)?"
)
_DECIMAL_LIKE = re.compile(r"[-+−($€£¥]*\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)? ?[%)$€£¥]?")
_QUANTITY = re.compile(r"[-+]?\d+(?:[.,]\d+ ?| )[^\d\s]{1,4}")  # a number with a unit
IDENTIFIER = r"^(0[0-9]+|[0-9]{19,})$"  # a number would lose leading zeros, and digits beyond 64 bits


class ColumnType(NamedTuple):
    """Either the distinct `levels` of a categorical column, or the `kind` and `style` to parse its text with."""

    levels: tuple | None = None
    kind: str | None = None
    style: str | None = None


def infer_column_types(rows: TableRows, role: str, infer_by_index: dict[int, bool]) -> dict[int, ColumnType]:
    """Profile some "features" or "targets" in one pass. Text is parsed only if its flag is set."""
    has_types = all(part.table.has_types for part in rows.parts)
    decimal = min(part.table.decimal for part in rows.parts)  # "," if any table uses it
    columns = getattr(rows.parts[0], role)
    profiles = {
        index: ColumnProfile(f"{rows.name}: column {columns[index].name!r}", rows.options, has_types, decimal, infer)
        for index, infer in infer_by_index.items()
    }
    start = 0
    for _, batch in rows.iter_columns(lambda part: [getattr(part, role)[index] for index in profiles]):
        for profile, values in zip(profiles.values(), batch, strict=True):
            profile.add_values(values, start)
        start += len(batch[0])
    return {index: profile.infer_type(rows.row_number) for index, profile in profiles.items()}


class ColumnProfile:
    """Collects a column's levels, and eliminates the kinds and styles that fail to parse its text."""

    def __init__(self, label: str, options: ReadOptions, has_types: bool, decimal: str, infer: bool) -> None:
        self._label, self._has_types, self._infer, self._markers = label, has_types, infer, options.number_markers
        self._date_format, self._decimal = options.date_format, options.stated_decimal or decimal
        candidates = [(TIMESTAMP, options.date_format)] if options.date_format else []
        candidates += [(kind, style) for kind, styles in STYLES.items() for style in styles]
        if stated := options.stated_decimal:
            candidates = [(kind, style) for kind, style in candidates if kind != NUMBER or style[0] == stated]
        # Equal digests show that two styles give equal values.
        self._digests = {candidate: xxhash.xxh3_64() for candidate in candidates if infer}
        self._first_failures: dict[tuple[str, str], tuple[int, str]] = {}
        self._levels: set = set()
        # Each distinct text is parsed once, however many batches hold it.
        self._pending_counts, self._first_rows = Counter[str](), dict[str, int]()
        self._currencies: set[str] = set()
        self._text_count = self._number_like_count = self._date_like_count = self._quantity_count = 0
        self._has_marker = self._has_identifier = self._has_non_digit = False

    def add_values(self, values: Values, start: int) -> None:
        coded = convert_to_codes(values)
        levels = convert_to_numbers(coded.levels).tolist()
        if len(self._levels) <= MAX_LEVELS:
            self._levels.update(levels)
        if self._infer and coded.dtype == TEXT:
            if not self._first_rows.keys() >= set(levels):
                first_rows = np.full(len(levels) + 1, len(coded))
                np.minimum.at(first_rows, coded.codes, np.arange(len(coded)))
                self._first_rows = dict(zip(levels, (start + first_rows).tolist(), strict=False)) | self._first_rows
            self._pending_counts.update(dict(zip(levels, coded.count_levels().tolist(), strict=True)))
        if len(self._levels) > MAX_LEVELS:
            self._profile_pending_texts()
            if not self._digests:
                self.infer_type(int)  # raises

    def _profile_pending_texts(self) -> None:
        levels = sorted(self._pending_counts, key=self._first_rows.__getitem__)
        counts = np.array([self._pending_counts[level] for level in levels], np.int64)
        texts = {
            code: text for code, level in enumerate(levels) if (text := normalize_category(level)) not in self._markers
        }
        self._has_marker |= len(texts) < len(levels)
        self._has_non_digit |= not all(text.isdigit() for text in texts.values())
        self._has_identifier |= any(map(re.compile(IDENTIFIER).match, texts.values()))
        self._currencies.update(set(CURRENCY_SYMBOLS).intersection("".join(texts.values())))
        number_like = _DECIMAL_LIKE if self._has_types else NUMBER_LIKE
        self._text_count += counts[list(texts)].sum().item()
        self._number_like_count += (
            counts[[code for code, text in texts.items() if number_like.fullmatch(text)]].sum().item()
        )
        self._quantity_count += counts[[code for code, text in texts.items() if _QUANTITY.fullmatch(text)]].sum().item()
        self._date_like_count += (
            counts[[code for code, text in texts.items() if DATE_LIKE.fullmatch(text)]].sum().item()
        )
        for candidate, digest in list(self._digests.items()):
            parsed = []
            for code, text in texts.items():
                try:
                    parsed.append(parse_text(text, *candidate))
                except ValueError:
                    self._first_failures[candidate] = (self._first_rows[levels[code]], text)
                    del self._digests[candidate]
                    break
            digest.update(np.array(parsed).tobytes())
        self._pending_counts, self._first_rows = Counter(), {}

    def infer_type(self, get_row_number: Callable[[int], int]) -> ColumnType:
        self._profile_pending_texts()
        is_identifier = self._has_identifier and not self._has_non_digit
        if self._text_count and (TIMESTAMP, self._date_format) in self._digests:
            return ColumnType(None, TIMESTAMP, self._date_format)
        if self._text_count and not is_identifier:
            if not self._digests:
                self._check_not_malformed(get_row_number)
            elif column_type := self._select_candidate():
                return column_type
        check_level_count(len(self._levels), self._label)
        if self._infer and not self._has_types and len(self._levels) <= _MAX_LEVELS_FOR_SPELLING_CHECK:
            self._check_spellings()
        return ColumnType(tuple(self._levels))

    def _select_candidate(self) -> ColumnType | None:
        kind, style = next(iter(self._digests))
        if kind == NUMBER and self._has_types:
            is_continuous = self._has_non_digit and len(self._levels) > _MAX_LEVELS_OF_NUMERIC_CODES
            if not is_continuous and not (self._has_marker and style == "."):
                return None
        if len(self._currencies) > 1:
            raise ValueError(f"{self._label} mixes the currencies {' and '.join(sorted(self._currencies))}")
        is_plain = style == self._decimal == "."
        if not is_plain and len({digest.digest() for digest in self._digests.values()}) > 1:
            examples = [
                level for level in sort_levels(self._levels) if not level.isdigit() and level not in self._markers
            ]
            remedy = "decimal= and thousands=" if kind == NUMBER else "date_format=, such as '%d/%m/%Y'"
            raise ValueError(f"{self._label} holds ambiguous values such as {examples[0]!r}. Pass open_source {remedy}")
        return ColumnType(None, kind, None if is_plain else style or None)

    def _check_not_malformed(self, get_row_number: Callable[[int], int]) -> None:
        number_fraction = self._number_like_count / self._text_count
        if self._has_types:
            is_numeric = number_fraction >= 0.9 and len(self._levels) > _MAX_LEVELS_OF_NUMERIC_CODES
        else:
            is_numeric = number_fraction >= 0.5
        is_numeric |= (
            self._quantity_count >= 0.9 * self._text_count and len(self._levels) > _MAX_LEVELS_OF_NUMERIC_CODES
        )
        if is_numeric or self._date_like_count >= 0.5 * self._text_count:
            row, text = max(self._first_failures.values())  # of the candidate that parsed the most rows
            remedy = "categorical_features=" if self._has_types else "text_columns="
            raise ValueError(
                f"{self._label} holds {text!r} in data row {get_row_number(row)} (counted from 0), where a number or "
                "a date is expected. Correct the data, or pass open_source na_values=, decimal=, thousands=, "
                f"date_format= or delimiter=. If the values are categories, name the column in {remedy}"
            )

    def _check_spellings(self) -> None:
        level_by_key: dict[str, str] = {}
        for level in sort_levels(self._levels):
            if (other := level_by_key.setdefault(fold_spelling(str(level)), level)) != level:
                raise ValueError(
                    f"{self._label} holds both {other!r} and {level!r}. Use one spelling, or name the column in "
                    "text_columns= to keep them distinct"
                )
