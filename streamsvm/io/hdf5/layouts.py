"""Finding the table in an HDF5 file."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import h5py

from streamsvm.io.decoding import build_record_columns
from streamsvm.io.hdf5.anndata_elements import (
    build_frame_layout,
    build_sparse_layout,
    is_frame_group,
    is_sparse_group,
    read_index,
)
from streamsvm.io.hdf5.datasets import (
    Layout,
    build_matrix_layout,
    build_target_matrix,
    build_vector_column,
    is_anndata,
    is_matrix,
    is_records,
    mask_sentinels,
)
from streamsvm.io.hdf5.fields import Field, get_text_attribute
from streamsvm.io.hdf5.pandas_store import build_pandas_layout
from streamsvm.io.hdf5.storage import check_stored
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import Column, MatrixColumns, format_names, get_column_names


def find_layout(file: h5py.File, options: ReadOptions) -> Layout:
    """Return the columns of the matrix, table or group `options.X`, or of the only one there is."""
    path = options.X or ("X" if file.get("X", getlink=True) is not None else _find_only_table(file))
    node = file.get(path)
    if node is None:
        link = file.get(path, getlink=True) if path in file else None
        if isinstance(link, h5py.ExternalLink):
            raise ValueError(f"{file.filename}: {path} links to {link.path} in {link.filename}, which is missing")
        raise ValueError(f"{file.filename} has no dataset or group {path!r}. It holds: {_format_contents(file)}")
    directory = posixpath.dirname(path) or "/"
    if is_sparse_group(node):
        layout = build_sparse_layout(node, path)
    elif is_frame_group(node):
        return build_frame_layout(node, path)
    elif isinstance(node, h5py.Group):
        return _build_group_layout(node, path)
    else:
        layout = _build_dataset_layout(node, path, _find_target_length(file, directory, options.target or "y"), options)
        check_stored(node)
    if is_anndata(file):
        return _attach_annotations(layout, file, path)
    names = {posixpath.basename(path), *(get_column_names(layout.columns) if layout.has_names else ())}
    siblings = _list_vector_columns(file[directory], directory)
    matrices = {
        name: build_target_matrix(node, member_path, name, layout.n_rows)
        for name, member_path, node in _iter_members(file[directory], directory)
        if is_matrix(node) and name not in names
    }
    extra_columns = tuple(column for column in siblings if column.name not in names)
    return layout._replace(extra_columns=extra_columns, matrices={key: item for key, item in matrices.items() if item})


def _find_target_length(file: h5py.File, directory: str, name: str) -> int | None:
    nodes = (file.get(path) for path in (posixpath.join(directory, name), name))
    column = next((build_vector_column(node, name, name) for node in nodes if node is not None), None)
    return _get_length(column) if column else None


def _find_only_table(file: h5py.File) -> str:
    candidates = list(_iter_table_paths(file, "/", {file.id}))
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise ValueError(f"{file.filename} holds several tables: choose one with X=, from {format_names(candidates)}")
    raise ValueError(f"{file.filename} has no matrix, table or group of columns. It holds: {_format_contents(file)}")


def _iter_table_paths(group: h5py.Group, path: str, visited: set) -> Iterator[str]:
    if "pandas_type" in group.attrs or is_sparse_group(group):
        yield path
        return
    members = list(_iter_members(group, path))
    tables = [member_path for _, member_path, node in members if is_matrix(node) or is_records(node)]
    yield from tables or ([path] if _list_vector_columns(group, path) else [])
    for name, member_path, node in members:
        if isinstance(node, h5py.Group) and node.id not in visited and not build_vector_column(node, member_path, name):
            visited.add(node.id)
            yield from _iter_table_paths(node, member_path, visited)


def _iter_members(group: h5py.Group, path: str) -> Iterator[tuple[str, str, h5py.HLObject]]:
    """Yield (name, path, node), without broken links, MATLAB's internal groups and PyTables' search indexes."""
    for name in group:
        if not name.startswith(("#", "_i_")) and (node := group.get(name)) is not None:
            yield name, posixpath.join(path, name).lstrip("/"), node


def _list_vector_columns(group: h5py.Group, path: str) -> list[Column]:
    return [
        column
        for name, member_path, node in _iter_members(group, path)
        if (column := build_vector_column(node, member_path, name))
    ]


def _format_contents(file: h5py.File) -> str:
    names: list[str] = []
    file.visit(names.append)
    return format_names(name for name in names if "_i_" not in name and not name.startswith("#"))


def _build_dataset_layout(dataset: h5py.HLObject, path: str, target_length: int | None, options: ReadOptions) -> Layout:
    label = f"{dataset.file.filename}: {path}"
    if not isinstance(dataset, h5py.Dataset) or dataset.ndim not in (1, 2):
        raise ValueError(f"{label} has shape {getattr(dataset, 'shape', None)}, but features are a matrix or a table")
    if is_records(dataset):
        field = Field(path, dataset.shape)
        columns = build_record_columns(dataset.dtype, field)
        return Layout(field.n_rows, tuple(mask_sentinels(column, dataset) for column in columns))
    column = build_vector_column(dataset, path, posixpath.basename(path))
    if column and column.error:
        raise ValueError(f"{label} {column.error}")
    if dataset.ndim == 2 and not (column and column.is_text):
        return build_matrix_layout(dataset, path, target_length, options)
    if not column:
        raise ValueError(f"{label} is a netCDF dimension and holds no data")
    return Layout(_get_length(column), (column,), has_names=False)


def _build_group_layout(group: h5py.Group, path: str) -> Layout:
    label = f"{group.file.filename}: {path}"
    if "pandas_type" in group.attrs:
        return build_pandas_layout(group, path)
    if get_text_attribute(group, "type") == "table" and "columns" in group:  # vaex
        return _build_group_layout(group["columns"], f"{path}/columns")
    vectors = _sort_by_stored_order(_list_vector_columns(group, path), group)
    if matrices := [
        member_path for _, member_path, node in _iter_members(group, path) if is_matrix(node) or is_records(node)
    ]:
        raise ValueError(
            f"{label} is a group that holds tables of its own: choose one with X=, from {format_names(matrices)}"
        )
    if not vectors:
        raise ValueError(f"{label} is a group with no columns. It holds: {format_names(group)}")
    features = tuple(column for column in vectors if not _is_index(group, column.name))
    labels = tuple(column for column in vectors if _is_index(group, column.name))
    ((n_rows, _),) = Counter(map(_get_length, features or labels)).most_common(1)
    return Layout(n_rows, features, extra_columns=labels)


def _get_length(column: Column) -> int:
    return getattr(column.field, "n_rows", 0)


def _is_index(group: h5py.Group, name: str) -> bool:
    """A dimension scale is not a feature."""
    return get_text_attribute(group[name], "CLASS") == "DIMENSION_SCALE"


def _sort_by_stored_order(columns: list[Column], group: h5py.Group) -> list[Column]:
    names = get_text_attribute(group, "column_order").split(",")  # of vaex
    rank = {name: position for position, name in enumerate(names)}
    return sorted(columns, key=lambda column: rank.get(column.name, len(rank)))


def _attach_annotations(layout: Layout, file: h5py.File, path: str) -> Layout:
    """AnnData's `obs` holds further columns, and its `var` names those of X and of the layers."""
    observations = build_frame_layout(file["obs"], "obs")
    layout = layout._replace(extra_columns=(*observations.columns, *observations.extra_columns))
    if path.strip("/").split("/")[0] not in ("X", "layers"):
        return layout
    if len(names := read_index(file["var"])) != len(layout.columns):
        raise ValueError(f"{file.filename}: var has {len(names)} names, but {path} has {len(layout.columns)} columns")
    if isinstance(layout.columns, MatrixColumns):
        return layout._replace(columns=replace(layout.columns, names=names), has_names=True)
    columns = (column._replace(name=name) for column, name in zip(layout.columns, names, strict=True))
    return layout._replace(columns=tuple(columns), has_names=True)
