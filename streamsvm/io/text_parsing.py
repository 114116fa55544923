"""Parsing one text value as a number, timestamp or duration. A style resolves what the text leaves ambiguous."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from streamsvm.model.schema import DURATION, NUMBER, TIMESTAMP

CURRENCY_SYMBOLS = "$€£¥"
# For numbers: the decimal mark, then the thousands separator. For timestamps: the field order, or a strptime format.
STYLES = {NUMBER: (".", ".,", ",", ",."), TIMESTAMP: ("", "dmy", "mdy", "ymd"), DURATION: ("",)}

_NUMBER_TRANSLATION = str.maketrans("−–'’", "--  ", CURRENCY_SYMBOLS)
_DIGIT_GROUPS = {"": r"(?: \d{3})+", ".": r"(?:[. ]\d{3})+", ",": r"(?:[, ]\d{3})+|(?:,\d\d)+,\d{3}"}  # last: Indian
_NUMBER_PATTERNS = {
    style: re.compile(rf"([-+]?) ?([1-9]\d?\d?(?:{_DIGIT_GROUPS[style[1:]]})|\d*)(?:[{style[0]}](\d*))?([eE][-+]?\d+)?")
    for style in STYLES[NUMBER]
}
_NAMED_NUMBERS = {"true": 1.0, "false": 0.0} | {name: float(name) for name in ("inf", "-inf", "infinity", "-infinity")}
_CLOCK = r"(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?"
_DURATION = re.compile(rf"(?:(-?\d+) days?,? ?\+?)?(?:{_CLOCK})?")
_DATE_AND_CLOCK = re.compile(rf"(.+?)(?:[ T,]+({_CLOCK}))?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T\d{4}")
_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y")
# With a year of two digits, only these forms are dates: 1.2.10 is a version.
_SHORT_YEAR_DATES = {"mdy": r"\d\d?[-/]\d\d?[-/]\d\d", "ymd": r"\d\d[-/]\d\d[-/]\d\d"}
_SHORT_YEAR_DATES["dmy"] = _SHORT_YEAR_DATES["mdy"] + r"|\d\d\.\d\d\.\d\d"
_ORDERED_DATE_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}


def parse_text(text: str, kind: str, style: str) -> float:
    """Return the number, or the time in seconds. Raise ValueError if `text` is not of this kind and style."""
    if kind == NUMBER:
        return _parse_number(text, style)
    return _parse_timestamp(text, style) if kind == TIMESTAMP else _parse_duration(text)


def parse_unambiguous_text(text: str, kind: str) -> float:
    """Parse `text` if all styles that accept it agree."""
    results = set()
    for style in STYLES[kind]:
        with suppress(ValueError):
            results.add(parse_text(text, kind, style))
    (result,) = results
    return result


def _parse_number(text: str, style: str) -> float:
    if text.lower() in _NAMED_NUMBERS:
        return _NAMED_NUMBERS[text.lower()]
    text = unicodedata.normalize("NFKC", text).translate(_NUMBER_TRANSLATION).strip()
    if text.endswith("-") or (text.startswith("(") and text.endswith(")")):  # accounting notation
        text = "-" + text[:-1].removeprefix("(")
    if "D" in text:  # Fortran's exponent
        text = text.replace("D+", "e+").replace("D-", "e-")
    if not (match := _NUMBER_PATTERNS[style].fullmatch(text)):
        raise ValueError(text)
    sign, integer, fraction, exponent = match.groups("")
    return float(f"{sign}{integer if integer.isdigit() else re.sub(r'\D', '', integer)}.{fraction}{exponent}")


def _parse_duration(text: str) -> float:
    if not text or not (match := _DURATION.fullmatch(text)):
        raise ValueError(text)
    days, hours, minutes, seconds = (float(group or 0) for group in match.groups()[:4])
    if meridiem := match[5]:
        if not 1 <= hours <= 12:
            raise ValueError(text)
        hours = hours % 12 + 12 * (meridiem.lower() == "pm")
    return 86_400 * days + 3600 * hours + 60 * minutes + seconds


def _parse_timestamp(text: str, style: str) -> float:
    if "%" in style:
        with suppress(ValueError):
            return _convert_to_seconds(datetime.strptime(text, style))
    text = text.removesuffix(" UTC").removesuffix(" GMT")
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return _convert_to_seconds(datetime.fromisoformat(text))
    if not re.search(r"\d\d", text) or not (match := _DATE_AND_CLOCK.fullmatch(text)):
        raise ValueError(text)
    return _parse_date(match[1], style) + (_parse_duration(match[2]) if match[2] else 0.0)


@lru_cache(maxsize=1 << 16)
def _parse_date(text: str, style: str) -> float:
    if quarter := re.fullmatch(r"(\d{4})[- ]?Q([1-4])", text):
        text = f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"
    fields = re.sub(r"[-/., ]+", " ", text)
    if not re.search(r"\d{4}", text) and not re.fullmatch(_SHORT_YEAR_DATES.get(style, ""), text):
        style = ""
    formats = ("%Y %m",) if re.fullmatch(r"\d{4}-\d\d", text) else _ORDERED_DATE_FORMATS.get(style, ()) + _DATE_FORMATS
    for date_format in formats:
        with suppress(ValueError):
            return _convert_to_seconds(datetime.strptime(fields, date_format))
    raise ValueError(text)


def _convert_to_seconds(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
