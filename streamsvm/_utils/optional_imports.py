"""Optional libraries, and the command that installs each."""

from importlib import import_module
from types import ModuleType

EXTRA_OF_LIBRARY = {
    "duckdb": "tables",
    "pyarrow": "tables",
    "netCDF4": "netcdf",
    "cftime": "netcdf",
    "xarray": "netcdf",
    "zarr": "zarr",
    "uproot": "root",
    "anndata": "anndata",
    "pandas": "anndata",
    "fsspec": "remote",
    "s3fs": "remote",
    "hdf5plugin": "compression",
    "matplotlib": "plot",
    "jinja2": "plot",
    "dask": "dask",
    "distributed": "dask",
}


def import_optional(module: str, purpose: str = "This") -> ModuleType:
    """Import an optional module; `purpose` is the subject of the ImportError's message."""
    library = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        command = f'pip install ".[{EXTRA_OF_LIBRARY[library]}]"'
        raise ImportError(f"{purpose} needs {library}. In the streamsvm directory, run: {command}") from error
