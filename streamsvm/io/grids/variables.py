"""xarray variables as columns. xarray unpacks their values; it ignores valid ranges and netCDF's default fill."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.decoding import EnumDecoder, build_column
from streamsvm.io.grids.times import CalendarDecoder
from streamsvm.io.table import Column
from streamsvm.io.units import DEGREES_EAST, DEGREES_NORTH
from streamsvm.io.values import TEXT, apply_mask, convert_objects

FILL_ATTRIBUTES = ("_FillValue", "missing_value")
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
# netCDF's value of a cell that was never written. Its guide exempts the one-byte types.
_DEFAULT_FILL_VALUES: dict[str, float] = {
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
}
_DEFAULT_FILL_VALUES |= {"u8": 2**64 - 2, "f4": 15 * 2.0**119, "f8": 15 * 2.0**119}
_COORDINATE_UNITS = {"longitude": DEGREES_EAST, "latitude": DEGREES_NORTH}  # by standard_name


class Contents(NamedTuple):
    """A dataset without indexes, for which xarray would load every dimension's coordinate."""

    variables: dict[str, Any]
    coordinate_names: frozenset[str]


@dataclass(frozen=True)
class ValidityMask:
    """In unpacked units. A value is valid if it is in any of `ranges`, and is none of `fill_values`."""

    ranges: tuple[tuple[float, float], ...] = ()
    fill_values: tuple[float, ...] = ()
    tolerance: float = 0  # half a step of packed integers

    def __call__(self, values: np.ndarray) -> np.ndarray:
        margin = self.tolerance
        masks = [np.abs(values - fill) <= margin if margin else values == fill for fill in self.fill_values]
        if self.ranges:
            masks.append(np.all([(values < low - margin) | (values > high + margin) for low, high in self.ranges], 0))
        return apply_mask(values, np.any(masks, axis=0)) if masks else values


class Variable(NamedTuple):
    column: Column  # its field is the variable's name
    sizes: dict[str, int]
    dimensions: tuple[str, ...]
    attributes: dict[str, Any]
    chunk_shape: tuple[int, ...] | None
    mask_invalid: ValidityMask


def decode_store(store: Any) -> Contents:
    variables, attributes = store.load()
    return _decode_variables(variables, attributes)


def decode_dataset(dataset: Any) -> Contents:
    """Unpack the variables that xarray has not unpacked."""
    keys = {*FILL_ATTRIBUTES, *_PACKING_ATTRIBUTES}
    packed = {name: variable for name, variable in dataset.variables.items() if keys & variable.attrs.keys()}
    return Contents(dict(dataset.variables) | _decode_variables(packed, {}).variables, frozenset(dataset.coords))


def _decode_variables(variables: Any, attributes: Any) -> Contents:
    copies = {name: variable.copy(deep=False) for name, variable in variables.items()}
    for variable in copies.values():
        if variable.encoding.get("dtype") is str:  # xarray would load it, to find the longest string
            variable.encoding["dtype"] = TEXT
        if variable.dtype.kind in "iu" and variable.attrs.keys().isdisjoint(_PACKING_ATTRIBUTES):
            # xarray would mask these as floats, which round 64-bit ids.
            variable.encoding |= {key: variable.attrs.pop(key) for key in FILL_ATTRIBUTES if key in variable.attrs}
    decoded, _, coordinate_names = import_optional("xarray.conventions").decode_cf_variables(
        copies, dict(attributes), decode_times=False, decode_timedelta=False
    )
    return Contents(decoded, frozenset(coordinate_names))


def describe_variable(name: str, variable: Any) -> Variable:
    encoding, mask_invalid = variable.encoding, ValidityMask()
    attributes = variable.attrs | {key: encoding[key] for key in ("bounds", "grid_mapping") if key in encoding}
    if enum := (getattr(encoding.get("dtype"), "metadata", None) or {}).get("enum"):
        column = Column(name, TEXT, name, decode=EnumDecoder(enum), is_categorical=True)
    elif isinstance(variable.dtype, np.dtype) and variable.dtype.kind not in "OT":
        column = build_column(name, variable.dtype, name)
    elif variable.size and hasattr(variable[(0,) * variable.ndim].values.item(), "calendar"):
        column = Column(name, np.dtype("datetime64[us]"), name, decode=CalendarDecoder())
    else:
        column = Column(name, TEXT, name, decode=convert_objects, missing_markers=frozenset([""]))
    if column.dtype.kind in "iuf":
        units = str(attributes.get("units", ""))
        if units in ("", "degree", "degrees"):
            units = _COORDINATE_UNITS.get(str(attributes.get("standard_name")), units)
        column, mask_invalid = column._replace(units=units), _build_validity_mask(variable)
    chunk_shape = [sizes[0] for sizes in variable.chunks or ()] or encoding.get("chunksizes") or encoding.get("chunks")
    is_regular = len(chunk_shape or ()) == variable.ndim and all(isinstance(size, int) for size in chunk_shape or ())
    chunk_shape = tuple(chunk_shape) if chunk_shape and is_regular else None
    return Variable(column, dict(variable.sizes), variable.dims, attributes, chunk_shape, mask_invalid)


def _build_validity_mask(variable: Any) -> ValidityMask:
    """Arithmetic keeps a variable's attributes but drops its encoding, so only stored values are masked."""
    encoding, attributes = variable.encoding, variable.attrs
    if "dtype" not in encoding:
        return ValidityMask()
    stored = np.dtype(encoding["dtype"]).newbyteorder("=")
    scale, offset = (
        np.ravel(encoding.get(key, default))[0].item() for key, default in (("scale_factor", 1), ("add_offset", 0))
    )
    is_packed = (scale, offset) != (1, 0)
    fill_values = []
    if variable.dtype.kind in "iu":
        fill_values = [value for key in FILL_ATTRIBUTES for value in np.ravel(encoding.get(key, [])).tolist()]
    is_unsigned = str(encoding.get("_Unsigned")).lower() == "true"
    if "source" in encoding and "_FillValue" not in encoding and (fill := _DEFAULT_FILL_VALUES.get(stored.str[1:])):
        fill_values.append((fill % 256**stored.itemsize if is_unsigned else fill) * scale + offset)
    limits = [attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)]
    limits = list(np.ravel(attributes["valid_range"])) if np.size(attributes.get("valid_range")) == 2 else limits
    dtypes = {np.asarray(limit).dtype for limit in limits if isinstance(limit, str) or np.isfinite(limit)}
    ranges = []
    if dtypes and all(dtype.kind in "iuf" for dtype in dtypes):
        low, high = (np.ravel(limit)[0].item() for limit in limits)
        if dtypes != {stored}:  # CF requires the packed type and units, but many writers use unpacked ones
            ranges.append((low, high))
        elif is_unsigned:
            low, high = (limit % 256**stored.itemsize if np.isfinite(limit) else limit for limit in (low, high))
        ranges.append(tuple(sorted((low * scale + offset, high * scale + offset))))
    return ValidityMask(tuple(ranges), tuple(fill_values), abs(scale) / 2 if is_packed and stored.kind != "f" else 0)
