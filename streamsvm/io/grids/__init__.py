"""Gridded data, with one row for each cell. xarray reads netCDF files, Zarr stores and its own datasets alike."""
