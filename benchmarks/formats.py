"""Time and peak memory of one pass over the same table in each file format, against that format's own library.

    python benchmarks/formats.py DIRECTORY --rows 1000000
    python benchmarks/formats.py DIRECTORY --table lidar_west.parquet --y target

The table is the thesis's data: 15 float32 features and a target. Missing files are written to DIRECTORY. Each file is
read in its own process, from the page cache, and each time is the minimum over the repeats.

There are two baselines, both on one thread and in batches of the source's size. "read" is the library's read alone.
"matrix" also converts each batch to the C-contiguous native matrix that a model needs, with NumPy.

With --table, a Parquet file of numbers is read from the file, from an S3 server on loopback, from a copy in each of
ROOT's two formats and from a polars LazyFrame. Each also trains a model within --budget, unless --no-fit is given, and
the last column says whether its predictions equal those of the file's model. The S3 server's memory is not counted.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from measure import MIB, run_measured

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


def write_zarr(path, X, y):
    import xarray as xr

    dataset = xr.Dataset({name: ("row", values) for name, values in split_columns(X, y).items()})
    dataset.to_zarr(path, consolidated=False)


def write_root(method, path, batches):
    import awkward as ak
    import uproot

    batches = map(ak.Array, batches)  # uproot would sort the keys of a dict for an RNTuple
    with uproot.recreate(path) as file:
        tree = getattr(file, method)("events", next(batches))
        for batch in batches:
            tree.extend(batch)


def write_tree(path, X, y):
    write_root("mktree", path, (split_columns(X[rows], y[rows]) for rows in iter_slices(len(y))))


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


def read_zarr(path):
    import xarray as xr

    with xr.open_zarr(path, chunks=None, consolidated=False) as dataset:
        step = dataset["y"].encoding["chunks"][0]  # whole chunks, so that each is decompressed once
        for start in range(0, dataset.sizes["row"], step):
            yield [dataset.variables[name][start : start + step].values for name in sorted(dataset)][:-1]


def read_root(path, target="y"):
    import uproot

    with uproot.open(path, array_cache=None) as file:
        for arrays in file["events"].iterate(step_size=BATCH_ROWS, library="np"):
            names = arrays.keys() if isinstance(arrays, dict) else arrays.dtype.names
            yield [arrays[name] for name in names if name != target]


def read_parquet(path, target="y"):
    import pyarrow.parquet

    filesystem = None
    if str(path).startswith("s3://"):
        import s3fs

        path, filesystem = path.removeprefix("s3://"), s3fs.S3FileSystem()
    with pyarrow.parquet.ParquetFile(path, filesystem=filesystem) as file:
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            yield [np.from_dlpack(column) for column in batch.drop_columns(target).columns]


def read_lazy_frame(frame, target):
    for batch in frame.collect_batches(chunk_size=BATCH_ROWS, engine="streaming"):
        yield [column.to_numpy() for column in batch.drop(target)]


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
    "table.zarr": (write_zarr, read_zarr),
    "tree.root": (write_tree, read_root),
    "matrix.npy": (lambda path, X, y: np.save(path, X), read_npy),
    "table.parquet": (partial(write_frame, "to_parquet"), read_parquet),
    "table.csv": (write_csv, None),
    "table.libsvm": (write_libsvm, None),
}


def convert_to_matrix(features):
    if isinstance(features, list):  # float32 where that is lossless, as in a source
        return np.stack(features, axis=1, dtype=np.result_type(np.float32, *features))
    return np.ascontiguousarray(features, np.float32)


def time_pass(iter_batches):
    """Return the CPU time and the wall time of one pass, in seconds."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for _ in iter_batches():
        pass
    return time.process_time() - cpu_start, time.perf_counter() - wall_start


def measure_source(data, read_data, repeat_count, y=None):
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    source = open_source(data, y=y)
    results = {"open": [time.process_time() - cpu_start, time.perf_counter() - wall_start]}
    time_pass(source.iter_chunks)
    # Read before the baselines import their libraries. ru_maxrss would include the parent's memory at the fork.
    results["peak"] = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    passes = {"source": source.iter_chunks}
    if read_data:
        passes |= {"read": lambda: read_data(data), "matrix": lambda: map(convert_to_matrix, read_data(data))}
    times = np.min([[time_pass(function) for function in passes.values()] for _ in range(repeat_count)], axis=0)
    return results | dict(zip(passes, times.tolist(), strict=True))


def format_pass_cells(name):
    """Measure the source `name` in a process of its own."""
    results = json.loads(subprocess.check_output([sys.executable, *sys.argv, "--measure", name]))
    ratios = [
        "{:.2f}, {:.2f}".format(*np.divide(results["source"], results[key])) if key in results else ""
        for key in ("read", "matrix")
    ]
    times = ["{:.0f}, {:.0f}".format(*np.multiply(results[key], 1000)) for key in ("open", "source")]
    return [name, *times, *ratios, f"{results['peak']:.0f}"]


def print_row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*extra_names):
    names = ["source", "open, ms: CPU, wall", "pass, ms: CPU, wall", "÷ read: CPU, wall", "÷ matrix: CPU, wall"]
    print_row(names := [*names, "peak, MiB", *extra_names])
    print_row(["---"] * len(names))


def compare_formats(arguments):
    paths = {name: arguments.directory / f"{arguments.rows}_{name}" for name in arguments.only}
    if name := arguments.measure:
        print(json.dumps(measure_source(paths[name], FORMATS[name][1], arguments.repeats)))
        return
    if missing_names := [name for name, path in paths.items() if not path.exists()]:
        X, y = make_thesis_data(arguments.rows)
        for name in missing_names:
            FORMATS[name][0](paths[name], X, y)
    if not arguments.write_only:
        print_header()
        for name in paths:
            print_row(format_pass_cells(name))


@contextmanager
def serve_from_s3(path):
    """Run moto's server with `path` in its bucket, and direct the S3 clients of child processes to it alone."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "DEFAULT_REGION": "us-east-1"}
    variables |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
    os.environ.update({f"AWS_{name}": value for name, value in variables.items()})
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    raise SystemExit("moto's server did not start: install the benchmarks extra.")
                time.sleep(0.1)
            s3fs.S3FileSystem().mkdir("bucket")
            s3fs.S3FileSystem().put(str(path), f"bucket/{path.name}")
            yield
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def compare_table_sources(arguments):
    table, target = arguments.table, arguments.y
    inputs = {  # each source's path, and its library's reader
        "file": (table, read_parquet),
        "S3": (f"s3://bucket/{table.name}", read_parquet),
        "TTree": (arguments.directory / f"{table.stem}_tree.root", read_root),
        "RNTuple": (arguments.directory / f"{table.stem}_ntuple.root", read_root),
        "LazyFrame": (table, read_lazy_frame),
    }
    if name := arguments.measure:
        data, read_data = inputs[name]
        if name == "LazyFrame":
            import polars as pl

            data = pl.scan_parquet(data)
        print(json.dumps(measure_source(data, partial(read_data, target=target), arguments.repeats, target)))
        return
    import pyarrow.parquet

    from streamsvm import load_predictor

    for name, method in ("TTree", "mktree"), ("RNTuple", "mkrntuple"):
        if not inputs[name][0].exists():
            batches = pyarrow.parquet.ParquetFile(table).iter_batches(BATCH_ROWS)
            write_root(method, inputs[name][0], ({k: b[k].to_numpy() for k in b.column_names} for b in batches))
    print_header(*([] if arguments.no_fit else ["fit, s", "fit's peak, MiB", "same model"]))
    queries, predictions = next(open_source(table, y=target).iter_chunks()).X, {}
    with serve_from_s3(table):
        for name, (path, _) in inputs.items():
            cells = format_pass_cells(name)
            if not arguments.no_fit:
                model_path = arguments.directory / f"{name}_model.h5"
                usage = fit_table(name, path, model_path, arguments)
                predictions[name] = load_predictor(model_path).predict(queries)
                is_same = np.array_equal(predictions[name], predictions["file"])
                cells += [f"{usage.seconds:.1f}", f"{usage.peak_bytes / MIB:.0f}", "yes" if is_same else "no"]
            print_row(cells)


def fit_table(name, path, model_path, arguments):
    """A bare script, so that none of the benchmark's own imports count towards time or memory."""
    opening = "import polars; X = polars.scan_parquet(sys.argv[1])" if name == "LazyFrame" else "X = sys.argv[1]"
    parameters = {"memory_budget": arguments.budget, "n_jobs": arguments.cores, "effort": arguments.effort}
    fit = f"streamsvm.StreamSVR(verbose=False, **{parameters!r}).fit(X, {arguments.y!r}).save(sys.argv[2])"
    return run_measured([sys.executable, "-P", "-c", f"import sys, streamsvm; {opening}; {fit}", path, model_path])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--write-only", action="store_true", help="write the files and measure nothing")
    parser.add_argument("--table", type=Path, help="a Parquet file of numbers, to read from each kind of source")
    parser.add_argument("--y", default="target", help="the target of --table")
    parser.add_argument("--budget", default="1GiB")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--effort", default="balanced")
    parser.add_argument("--no-fit", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    (compare_table_sources if arguments.table else compare_formats)(arguments)


if __name__ == "__main__":
    main()
