"""Time and peak memory of one pass over the same table in each file format, against that format's own library.

    python benchmarks/formats.py DIRECTORY --rows 1000000

The table is the thesis's data: 15 float32 features and a target. Missing files are written to DIRECTORY. Each file is
read in its own process, from the page cache, and each time is the minimum over the repeats.

There are two baselines, both on one thread and in batches of the source's size. "read" is the library's read alone.
"matrix" also converts each batch to the C-contiguous native matrix that a model needs, with NumPy.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from streamsvm.datasets import make_thesis_data
from streamsvm.io import open_source

BATCH_ROWS = 65_536


def split_columns(X, y):
    return {**{f"x{index:02}": np.ascontiguousarray(column) for index, column in enumerate(X.T)}, "y": y}


def write_hdf5(path, datasets, attributes=(), **storage):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **storage).attrs.update(attributes)


def write_compressed(filter_name, path, X, y):
    import hdf5plugin

    write_hdf5(path, {"X": X, "y": y}, chunks=True, **getattr(hdf5plugin, filter_name)())


def write_compound(path, X, y):
    columns = split_columns(X, y)
    write_hdf5(path, {"table": np.rec.fromarrays(list(columns.values()), names=list(columns))})


def write_frame(method, path, X, y, **options):
    import pandas as pd

    getattr(pd.DataFrame(split_columns(X, y)), method)(path, **options)


def write_netcdf(path, X, y):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", len(y))
        for name, values in split_columns(X, y).items():
            variable = file.createVariable(name, "i2", ("row",), fill_value=-32_767)
            variable.scale_factor = np.float32(np.abs(values).max() / 32_000)
            variable[:] = values


def write_csv(path, X, y):
    import pyarrow as pa
    import pyarrow.csv

    pyarrow.csv.write_csv(pa.table(split_columns(X, y)), path)


def write_libsvm(path, X, y):
    from sklearn.datasets import dump_svmlight_file

    dump_svmlight_file(X, y, str(path), zero_based=False)


def iter_slices(row_count):
    return (slice(start, start + BATCH_ROWS) for start in range(0, row_count, BATCH_ROWS))


# Each library reader yields a batch's features, as a matrix or a list of vectors, after also reading its target.


def read_hdf5_matrix(path):
    with h5py.File(path) as file:
        X, y = file["X"], file["y"]
        for rows in iter_slices(len(X)):
            yield (X[rows], y[rows])[0]


def read_matlab(path):
    with h5py.File(path) as file:
        X, y = file["X"], file["y"]
        for rows in iter_slices(y.size):
            yield (X[:, rows], y[:, rows])[0].T


def read_compound(path):
    with h5py.File(path) as file:
        table = file["table"]
        for rows in iter_slices(len(table)):
            records = table[rows]
            yield [records[name] for name in records.dtype.names[:-1]]


def read_hdf5_columns(path):
    with h5py.File(path) as file:
        datasets = list(file.values())
        for rows in iter_slices(len(datasets[0])):
            yield [dataset[rows] for dataset in datasets][:-1]


def read_pandas_store(path):
    import pandas as pd

    with pd.HDFStore(path, "r") as store:
        storer = store.get_storer("df")
        for rows in iter_slices(storer.nrows or storer.shape[0]):
            yield store.select("df", start=rows.start, stop=rows.stop).iloc[:, :-1].to_numpy()


def read_netcdf(path):
    import netCDF4

    with netCDF4.Dataset(path) as file:
        for rows in iter_slices(file.dimensions["row"].size):
            yield [variable[rows].filled(np.nan) for variable in file.variables.values()][:-1]


def read_npy(path):
    matrix = np.load(path, mmap_mode="r")
    for rows in iter_slices(len(matrix)):
        yield np.array(matrix[rows])


def read_parquet(path):
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            yield [np.from_dlpack(column) for column in batch.columns[:-1]]


FORMATS = {  # the writer, and the library's reader for a binary format
    "plain.h5": (lambda path, X, y: write_hdf5(path, {"X": X, "y": y}), read_hdf5_matrix),
    "big_endian.h5": (lambda path, X, y: write_hdf5(path, {"X": X, "y": y}, dtype=">f4"), read_hdf5_matrix),
    "blosc.h5": (partial(write_compressed, "Blosc"), read_hdf5_matrix),
    "zstd.h5": (partial(write_compressed, "Zstd"), read_hdf5_matrix),
    "compound.h5": (write_compound, read_compound),
    "columns.h5": (lambda path, X, y: write_hdf5(path, split_columns(X, y)), read_hdf5_columns),
    "pandas_fixed.h5": (partial(write_frame, "to_hdf", key="df"), read_pandas_store),
    "pandas_table.h5": (partial(write_frame, "to_hdf", key="df", format="table", index=False), read_pandas_store),
    "matlab.mat": (
        lambda path, X, y: write_hdf5(path, {"X": X.T, "y": y[None]}, {"MATLAB_class": "single"}),
        read_matlab,
    ),
    "packed.nc": (write_netcdf, read_netcdf),
    "matrix.npy": (lambda path, X, y: np.save(path, X), read_npy),
    "table.parquet": (partial(write_frame, "to_parquet"), read_parquet),
    "table.csv": (write_csv, None),
    "table.libsvm": (write_libsvm, None),
}


def convert_to_matrix(features):
    return np.column_stack(features) if isinstance(features, list) else np.ascontiguousarray(features, np.float32)


def time_pass(iter_batches):
    """Return the CPU time and the wall time of one pass, in seconds."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for _ in iter_batches():
        pass
    return time.process_time() - cpu_start, time.perf_counter() - wall_start


def measure_file(name, path, repeat_count):
    start = time.process_time()
    source = open_source(path)
    results = {"open": time.process_time() - start}
    time_pass(source.iter_chunks)
    # Read before the baselines import their libraries. ru_maxrss would include the parent's memory at the fork.
    results["peak"] = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    passes = {"source": source.iter_chunks}
    if read_file := FORMATS[name][1]:
        passes |= {"read": lambda: read_file(path), "matrix": lambda: map(convert_to_matrix, read_file(path))}
    times = np.min([[time_pass(function) for function in passes.values()] for _ in range(repeat_count)], axis=0)
    return results | dict(zip(passes, times.tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--write-only", action="store_true", help="write the files and measure nothing")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    paths = {name: arguments.directory / f"{arguments.rows}_{name}" for name in arguments.only}
    if arguments.measure:
        print(json.dumps(measure_file(arguments.measure, paths[arguments.measure], arguments.repeats)))
        return
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if missing_names := [name for name, path in paths.items() if not path.exists()]:
        X, y = make_thesis_data(arguments.rows)
        for name in missing_names:
            FORMATS[name][0](paths[name], X, y)
    if arguments.write_only:
        return
    print("| file | open, CPU s | pass, CPU ms | ÷ read: CPU, wall | ÷ matrix: CPU, wall | peak, MiB |")
    print("| --- " * 6 + "|")
    for name in paths:
        results = json.loads(subprocess.check_output([sys.executable, *sys.argv, "--measure", name]))
        ratios = [
            "{:.2f}, {:.2f}".format(*np.divide(results["source"], results[key])) if key in results else ""
            for key in ("read", "matrix")
        ]
        cells = [
            name,
            f"{results['open']:.2f}",
            f"{results['source'][0] * 1000:.0f}",
            *ratios,
            f"{results['peak']:.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
