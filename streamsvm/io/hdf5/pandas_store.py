"""Data frames written by pandas' `to_hdf`, read without pandas and without unpickling anything."""

import codecs
import pickletools
import re
from functools import cache
from itertools import pairwise, takewhile
from zoneinfo import available_timezones

import h5py
import numpy as np

from streamsvm.io.decoding import CastDecoder, CodeDecoder, TextDecoder, build_column, decode_periods
from streamsvm.io.hdf5.datasets import Layout
from streamsvm.io.hdf5.fields import Field, get_text_attribute, read_rows
from streamsvm.io.hdf5.storage import check_stored
from streamsvm.io.table import Column
from streamsvm.io.values import CodedArray

PICKLE_ADVICE = 'Save the frame with to_hdf(..., format="table") or with to_parquet'
PICKLE_ERROR = f"is stored as a pickle, which is never opened because it can run code. {PICKLE_ADVICE}"
ATOM_OPCODES = ("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "STRING", "INT", "LONG", "BININT", "BININT1", "BININT2")

PERIOD_UNITS = {"YearEnd": "Y", "QuarterEnd": "Q", "MonthEnd": "M", "Week": "W", "Day": "D", "Hour": "h"}
PERIOD_UNITS |= {"Minute": "min", "Second": "s", "Milli": "ms", "Micro": "us", "Nano": "ns"}
EPOCH_ORDINAL = 719_163  # date(1970, 1, 1).toordinal()

_list_time_zones = cache(available_timezones)  # each call scans the time zone database

type Label = str | int


def build_pandas_layout(group: h5py.Group, path: str) -> Layout:
    description, kind = f"{group.file.filename}: {path}", get_text_attribute(group, "pandas_type")
    if kind not in ("frame", "frame_table"):
        raise ValueError(f"{description} holds a pandas {kind!r}, not a data frame")
    try:
        row_count, labels, columns, index = (_read_fixed_format if kind == "frame" else _read_table_format)(group, path)
        by_name = {column.name: column for column in columns}
        if len(by_name) != len(columns) or sorted(by_name) != sorted(map(str, labels)):
            raise ValueError("its column names are repeated or do not match its blocks")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{description} cannot be read as a pandas frame: {error}") from error
    levels = [str(label) for label in read_pickled_atoms(group, "levels")]  # a row MultiIndex, stored as columns
    features = tuple(by_name[str(label)] for label in labels if str(label) not in levels)
    extra_columns = [by_name[name] for name in levels if name in by_name] + [
        row for row in index if row.name not in by_name
    ]
    return Layout(row_count, features, all(isinstance(label, str) for label in labels), tuple(extra_columns))


def read_pickled_atoms(node: h5py.HLObject, name: str) -> list[Label]:
    """Return the strings, integers and frequency names in a pickled attribute, without running the pickle."""
    pickled = node.attrs.get(name)
    if not isinstance(pickled, bytes):
        return []
    atoms: list[Label] = []
    memo: dict = {}
    latest = None
    for opcode, argument, _ in pickletools.genops(bytes(pickled)):
        if opcode.name.endswith("PUT"):
            memo[argument] = latest
            continue
        latest = argument if opcode.name in ATOM_OPCODES else memo.get(argument) if "GET" in opcode.name else None
        if opcode.name == "GLOBAL" and "tslibs.offsets" in str(argument):
            latest = str(argument).split()[-1]
        if latest is not None:
            atoms.append(latest)
    return atoms


def _read_fixed_format(group: h5py.Group, path: str) -> tuple[int, list[Label], list[Column], list[Column]]:
    """Each block of columns with one type is a matrix, beside a vector of their names."""
    if get_text_attribute(group, "axis0_variety") != "regular":
        raise ValueError("its columns have several levels of names")
    text = TextDecoder(_get_encoding(group))
    rows = group["axis1" if "axis1" in group else "axis1_label0"]
    row_count = 0 if "shape" in rows.attrs else len(rows)  # an empty array is stored as one dummy value
    columns = []
    for block in (name.removesuffix("_items") for name in group if re.fullmatch(r"block\d+_items", name)):
        values, labels = group[f"{block}_values"], _read_labels(group[f"{block}_items"], text)
        column = _build_typed_column(
            values.dtype, Field(f"{path}/{block}_values", values.shape), get_text_attribute(values, "value_type"), text
        )
        column = _apply_time_metadata(column, _read_time_atoms(values))
        if values.dtype.hasobject:
            columns += [column._replace(name=str(label), error=PICKLE_ERROR) for label in labels]
            continue
        if values.id.get_type().get_class() == h5py.h5t.BITFIELD:
            column = _cast_column(column, "bool")
        columns += _build_block_columns(column, labels, values.shape[1:] if row_count else (len(labels),))
    if "axis1" in group:
        index = [_build_fixed_index(group, path, "axis1", text)]
    else:
        level_count = int(group.attrs["axis1_nlevels"])
        index = [
            _build_fixed_index(group, path, f"axis1_label{i}", text, f"axis1_level{i}") for i in range(level_count)
        ]
    return row_count, _read_labels(group["axis0"], text), columns, index


def _build_fixed_index(
    group: h5py.Group, path: str, key: str, text: TextDecoder, levels_key: str | None = None
) -> Column:
    """Return an index, or the level of a MultiIndex whose codes are `key` and whose values are `levels_key`."""
    dataset = group[key]
    column = _build_typed_column(
        dataset.dtype, Field(f"{path}/{key}", dataset.shape), get_text_attribute(dataset, "kind"), text
    )
    column = _apply_time_metadata(column, _read_time_atoms(dataset))
    name = get_text_attribute(group[levels_key or key], "name")
    if (levels_key := levels_key or f"{key}_categories") in group:
        levels = _build_fixed_index(group, path, levels_key, text)
        column = (
            column._replace(error=levels.error) if levels.error else _attach_levels(column, levels, group[levels_key])
        )
    return column._replace(name="index" if name in ("", "N.") else name)


def _read_time_atoms(dataset: h5py.Dataset) -> list[Label]:
    """Return the attributes `freq` and `tz` as the table format lists them in its attribute `info`."""
    atoms: list[Label] = []
    for key in ("freq", "tz"):
        if (value := get_text_attribute(dataset, key)) not in ("", "N."):
            atoms += [key, *(read_pickled_atoms(dataset, key) if "\n" in value else [value])]
    return atoms


def _apply_time_metadata(column: Column, atoms: list[Label]) -> Column:
    if column.dtype.kind == "M" and "tz" in atoms:
        zones = _list_time_zones()
        return column._replace(time_zone=next((str(atom) for atom in atoms if atom in zones), "UTC"))
    if column.dtype.kind == "i" and (offset := dict(pairwise(atoms)).get("freq")):
        arguments = [atom for atom in atoms[atoms.index(offset) :] if isinstance(atom, int)]  # count, normalize, anchor
        anchor = arguments[2] if len(arguments) > 2 else None
        if offset == "Week" and anchor is not None:
            anchor = (anchor + 1) % 7
        return decode_periods(column, PERIOD_UNITS.get(str(offset), str(offset)), anchor)
    return column


def _attach_levels(codes: Column, column: Column, dataset: h5py.Dataset) -> Column:
    check_stored(dataset)
    values = column.extract_values({column.field: read_rows(dataset, 0, len(dataset))})
    levels = values.map_levels(values.levels, "") if isinstance(values, CodedArray) else values
    decoder = CodeDecoder(levels, f"{dataset.file.filename}: a categorical column")
    return codes._replace(dtype=levels.dtype, decode=decoder, is_categorical=True, time_zone=column.time_zone)


def _read_table_format(group: h5py.Group, path: str) -> tuple[int, list[Label], list[Column], list[Column]]:
    """Each block is a member of one table's records, and its names are in a pickled attribute."""
    table = group["table"]
    check_stored(table)
    field, columns = Field(f"{path}/table", table.shape), []
    for member in table.dtype.names[1:]:
        column = _build_member_column(group, member, field, get_text_attribute(table, f"{member}_dtype"))
        columns += _build_block_columns(column, read_pickled_atoms(table, f"{member}_kind"), table.dtype[member].shape)
    index = _build_member_column(group, table.dtype.names[0], field, get_text_attribute(table, "index_kind"))
    name = dict(pairwise(read_pickled_atoms(group, "info"))).get("index_name")
    index = index._replace(name=name if isinstance(name, str) and name not in table.dtype.names else "index")
    return len(table), read_pickled_atoms(group, "non_index_axes")[1:], columns, [index]


def _build_member_column(group: h5py.Group, member: str, field: Field | None, declared: str) -> Column:
    table = group["table"]
    # pandas 3.1 chooses a marker for missing text per column; earlier versions have one for the table.
    marker = get_text_attribute(table, f"{member}_nan_rep") or get_text_attribute(group, "nan_rep")
    text = TextDecoder(_get_encoding(group), "" if marker == "N." else marker)
    column = _build_typed_column(table.dtype[member].base, field, declared, text)._replace(member=member)
    if get_text_attribute(table, f"{member}_meta") == "category":
        return _decode_categorical(column, group, member)
    if column.dtype.kind not in "Mi" or member not in (info := read_pickled_atoms(group, "info")):
        return column
    own_atoms = takewhile(lambda atom: atom not in table.dtype.names, info[info.index(member) + 1 :])
    return _apply_time_metadata(column, list(own_atoms))


def _decode_categorical(codes: Column, group: h5py.Group, member: str) -> Column:
    if (meta := group.get(f"meta/{member}/meta")) is None:  # pandas stores nothing for a column without categories
        return codes._replace(
            dtype=np.dtype(float), decode=CodeDecoder(np.empty(0), group.file.filename), is_categorical=True
        )
    levels = _build_member_column(meta, "values", None, get_text_attribute(meta["table"], "values_dtype"))
    return _attach_levels(codes, levels, meta["table"])


def _build_block_columns(template: Column, labels: list[Label], shape: tuple[int, ...]) -> list[Column]:
    if (shape or (1,)) != (len(labels),):
        raise ValueError(f"a block of shape {shape} has {len(labels)} plain names")
    return [template._replace(name=str(label), position=index if shape else None) for index, label in enumerate(labels)]


def _build_typed_column(stored: np.dtype, field: Field | None, declared: str, text: TextDecoder) -> Column:
    column = build_column("", stored, field)
    if stored.kind == "S":
        return column._replace(decode=text)
    if declared == "date":
        return column._replace(dtype=np.dtype("M8[D]"), decode=CastDecoder(np.dtype("M8[D]"), -EPOCH_ORDINAL))
    if declared == "bool":
        return _cast_column(column, "bool")
    if time := re.match(r"(datetime64|timedelta64)(?:\[(s|ms|us|ns)\b)?", declared):
        return _cast_column(column, f"{time[1]}[{time[2] or 'ns'}]")
    return column


def _cast_column(column: Column, dtype: str) -> Column:
    return column._replace(dtype=np.dtype(dtype), decode=CastDecoder(np.dtype(dtype)))


def _read_labels(dataset: h5py.Dataset, text: TextDecoder) -> list[Label]:
    if dataset.dtype.kind not in "Si":
        raise ValueError("its column names are neither all text nor all integers")
    check_stored(dataset)
    return [label.decode(text.encoding) if isinstance(label, bytes) else label for label in dataset[:].tolist()]


def _get_encoding(group: h5py.Group) -> str:
    name = get_text_attribute(group, "encoding")
    name = codecs.lookup("utf-8" if name in ("", "N.") else name).name
    b"a".decode(name, "backslashreplace")  # refuses codecs that are not for text
    return name
