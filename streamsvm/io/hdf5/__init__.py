"""HDF5 files, in the layouts of h5py, pandas, PyTables, MATLAB, AnnData, vaex and R."""

from streamsvm.io.hdf5.table import Hdf5Table, has_netcdf_metadata

__all__ = ["Hdf5Table", "has_netcdf_metadata"]
