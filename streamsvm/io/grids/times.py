"""CF times and durations as NumPy times. cftime interprets the reference dates and the calendars."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.table import Column
from streamsvm.io.values import convert_to_numbers

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_UNIT_MICROSECONDS = {"day": 86_400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6}
_UNIT_MICROSECONDS |= {"millisecond": 1e3, "microsecond": 1.0, "nanosecond": 1e-3}
# Units that cftime lacks, as multiples of one that it has. Months and years are those of the calendar.
_UNIT_MULTIPLES = {"week": ("days", 7), "month": ("months", 1), "year": ("months", 12)}


@dataclass(frozen=True)
class LinearTimeDecoder:
    """Much faster than `num2date`, which creates an object for each value."""

    dtype: str
    unit: float  # in microseconds, as is `origin`
    origin: int = 0

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        values = convert_to_numbers(raw).astype(np.float64)
        is_missing = ~(np.abs(values) < 2.0**62 / self.unit)  # xarray stores NaT as the lowest int64
        ticks = np.rint(np.where(is_missing, 0, values) * self.unit).astype(np.int64) + self.origin
        return np.where(is_missing, np.iinfo(np.int64).min, ticks).view(self.dtype)


@dataclass(frozen=True)
class CalendarDecoder:
    """Dates of a model calendar, or cftime objects if `units` is None."""

    units: str | None = None
    calendar: str | None = None
    factor: int = 1

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        values = raw if self.units is None else convert_to_numbers(raw)
        is_present = values == values
        dates, codes = np.unique(values[is_present], return_inverse=True)
        if self.units is not None and len(dates):
            dates = import_optional("cftime").num2date(
                dates.astype(np.float64) * self.factor, self.units, self.calendar
            )
        times = np.full(values.shape, "NaT", "datetime64[us]")
        times[is_present] = np.array([_convert_date(date) for date in dates], times.dtype)[codes]
        return times


def _convert_date(date: Any) -> np.datetime64:
    """Keep the year, month and day. A month longer than the real one, as with 30 February, is compressed into it."""
    month = np.datetime64(12 * (date.year - 1970) + date.month - 1, "M")
    real_length = ((month + np.timedelta64(1, "M")).astype("datetime64[D]") - month.astype("datetime64[D]")).astype(int)
    seconds = (date.day - 1) * 86_400 + date.hour * 3600 + date.minute * 60 + date.second + date.microsecond / 1e6
    return month + np.timedelta64(round(seconds * 1e6 * min(1, real_length / date.daysinmonth)), "us")


def decode_durations(column: Column) -> Column:
    if microseconds := _UNIT_MICROSECONDS.get(column.units.strip().lower().removesuffix("s")):
        return column._replace(dtype=np.dtype("m8[us]"), decode=LinearTimeDecoder("m8[us]", microseconds), units="")
    return column


def decode_times(column: Column, attributes: dict[str, Any]) -> Column:
    """Apply the `units` and `calendar` attributes of timestamps, and of durations that xarray marked as such."""
    unit, separator, reference = column.units.strip().partition(" since ")
    if not separator:
        return decode_durations(column) if str(attributes.get("dtype")).startswith("timedelta") else column
    calendar, singular_unit = str(attributes.get("calendar", "standard")).lower(), unit.lower().removesuffix("s")
    microseconds, (unit, factor) = _UNIT_MICROSECONDS.get(singular_unit), _UNIT_MULTIPLES.get(singular_unit, (unit, 1))
    calendar = "360_day" if unit == "months" else calendar  # the only calendar in which cftime counts months
    cftime = import_optional("cftime", "Reading CF times")
    try:
        origin = cftime.num2date(0, f"{'seconds' if microseconds else unit} since {reference}", calendar)
    except ValueError as error:
        return column._replace(error=f"has the time units {column.units!r}, which cftime cannot decode ({error})")
    decoder: Any = CalendarDecoder(f"{unit} since {reference}", calendar, factor)
    if calendar in _REAL_CALENDARS and microseconds:
        origin_microseconds = int(cftime.date2num(origin, "microseconds since 1970-01-01"))
        decoder = LinearTimeDecoder("M8[us]", microseconds, origin_microseconds)
    return column._replace(dtype=np.dtype("M8[us]"), decode=decoder, units="")
