"""CF units: comparing them, and the range of longitudes."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from streamsvm.io.table import Column, Table

DEGREES_EAST, DEGREES_NORTH = "degrees_east", "degrees_north"
_SPELLINGS = {
    DEGREES_EAST: r"degrees?[_ ]?e(ast)?",
    DEGREES_NORTH: r"degrees?[_ ]?n(orth)?",
    "K": r"kelvins?|deg(rees?)?[_ ]?k(elvin)?",
    "degC": r"celsius|°c|deg(rees?)?[_ ]?c(elsius)?",
    "m": r"met(er|re)s?",
    "s": r"sec(ond)?s?",
    "h": r"h(ou)?rs?",
    "d": r"days?",
    "%": r"percent",
    "1": r"dimensionless|unitless|none",
}
_FACTOR = re.compile(r"(/?) *([^\s\d/.*^-]+|[\d.]+)(?:\^|\*\*)?(-?\d+)?")


def normalize_units(units: str) -> str:
    """Return the usual spelling of one unit, such as degrees_east for degree_E. Others are unchanged."""
    return next((name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, units, re.IGNORECASE)), units)


def _parse_factors(units: str) -> Counter:
    """Give equal results for m/s, m s-1 and meters second**-1."""
    exponents = Counter[str]()
    for slash, symbol, exponent in _FACTOR.findall(normalize_units(units)):
        exponents[normalize_units(symbol)] += int(exponent or 1) * (-1 if slash else 1)
    del exponents["1"]
    return exponents


def merge_units(expected: dict[int, str], table: Table, columns: Iterable[tuple[int, Column]]) -> None:
    """Add the units of the indexed `columns` to `expected`. Raise if a column has other units than are there."""
    for index, column in columns:
        units = normalize_units(column.units.strip())
        if units and _parse_factors(expected.setdefault(index, units)) != _parse_factors(units):
            raise ValueError(
                f"{table.name}: column {column.name!r} has the units {column.units!r}, but the training data has "
                f"{expected[index]!r}. Convert its values, and set its units attribute"
            )


def wrap_longitudes(longitudes: np.ndarray, centre: float) -> np.ndarray:
    """Shift by multiples of 360 degrees to within 180 degrees of `centre`."""
    turns = np.round((longitudes.astype(np.float64) - centre) / 360)
    return longitudes - 360 * np.nan_to_num(turns, posinf=0, neginf=0)
