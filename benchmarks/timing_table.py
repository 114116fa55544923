"""The seconds that each feature takes through each interface, on generated rows that no default was tuned to."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from measure import add_cores_option, format_markdown_table, time_call, use_cores
from scipy.sparse import csr_array
from sklearn.datasets import dump_svmlight_file

import streamsvm

INTERFACES = ("arrays", "frames", "files", "command line", "Dask")
FEATURE_NAMES = [f"x{index}" for index in range(10)]
ESTIMATOR_FLAGS = {"StreamSVR": "--regress", "StreamSVC": "--classify", "StreamOneClassSVM": "--one-class"}
WARM_UP_ROWS = 3_000
EXTRA_ROW_FRACTION = 0.01  # of validation, of an update and of contributions
SPARSE_COLUMNS, SPARSE_ROW_ENTRIES = 100_000, 12


class FitCase(NamedTuple):
    estimator: str = "StreamSVR"
    parameters: tuple[tuple[str, Any], ...] = ()
    target: str | tuple[str, ...] | None = "value"
    has_groups: bool = False
    has_validation: bool = False
    is_sparse: bool = False


FIT_CASES = {
    "`StreamSVR()`": FitCase(),
    "`StreamSVC()`": FitCase("StreamSVC", target="label"),
    "`StreamOneClassSVM()`": FitCase("StreamOneClassSVM", target=None),
    "`base_model=None`": FitCase(parameters=(("base_model", None),)),
    '`effort="fast"`': FitCase(parameters=(("effort", "fast"),)),
    '`effort="best"`': FitCase(parameters=(("effort", "best"),)),
    '`loss="poisson"`': FitCase(parameters=(("loss", "poisson"),), target="count"),
    '`loss="gamma"`': FitCase(parameters=(("loss", "gamma"),), target="size"),
    '`loss="tweedie"`': FitCase(parameters=(("loss", "tweedie"),), target="cost"),
    "three targets": FitCase(target=("value", "size", "count")),
    "`groups`": FitCase(has_groups=True),
    "`X_val`": FitCase(has_validation=True),
    "wide and sparse": FitCase("StreamSVC", target="label", is_sparse=True),
}


class Table(NamedTuple):
    frame: pd.DataFrame
    path: Path
    sparse_matrix: csr_array
    sparse_path: Path

    def get_features(self, interface: str, is_sparse: bool = False) -> Any:
        if interface in ("arrays", "frames"):
            frame = self.frame[FEATURE_NAMES]
            return self.sparse_matrix if is_sparse else frame if interface == "frames" else frame.to_numpy()
        return self.sparse_path if is_sparse else streamsvm.open_source(self.path, columns=FEATURE_NAMES)

    def get_column(self, interface: str, name: str | tuple[str, ...] | None) -> Any:
        key = list(name) if isinstance(name, tuple) else name
        if key is None or interface not in ("arrays", "frames"):
            return key
        return self.frame[key] if interface == "frames" else self.frame[key].to_numpy()


def write_table(row_count: int, directory: Path, seed: int) -> Table:
    """Ten features, one of them irrelevant, and noisy targets of one nonlinear function."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (10, row_count)).astype(np.float32)
    f = np.sin(3 * x[0] + x[1]) + 2 * np.exp(-3 * (x[2] ** 2 + x[3] ** 2)) + abs(x[4] - x[5]) + x[6] * x[7] + x[8] / 2
    value, count, size = rng.normal(f, 0.3), rng.poisson(np.exp(f / 2 - 1)), rng.gamma(2, np.exp(f / 2))
    frame = pd.DataFrame(x.T, columns=FEATURE_NAMES).assign(
        value=value, label=value > 1, count=count, size=size, cost=count * size, site=rng.integers(200, size=row_count)
    )
    # Word-like columns: a few frequent ones and a long tail, of which the first two entries depend on the label.
    columns = (SPARSE_COLUMNS ** rng.random((row_count, SPARSE_ROW_ENTRIES))).astype(np.int32) - 1
    columns[:, :2] += columns[:, :2] % 2 != frame["label"].to_numpy()[:, None]
    starts = np.arange(0, columns.size + 1, SPARSE_ROW_ENTRIES, dtype=np.int32)
    matrix = csr_array((np.ones(columns.size), columns.ravel(), starts), (row_count, SPARSE_COLUMNS + 1))
    matrix.sum_duplicates()
    table = Table(frame, directory / f"{seed}-{row_count}.parquet", matrix, directory / f"{seed}-{row_count}.libsvm")
    frame.to_parquet(table.path)
    dump_svmlight_file(matrix, frame["label"], str(table.sparse_path))
    return table


class Runner:
    """Each method prepares one job, and returns a call that is then timed."""

    def __init__(self, row_count: int, directory: Path, client: Client) -> None:
        self._directory, self._client = directory, client
        self._table = write_table(row_count, directory, 0)
        self._extra = write_table(max(100, int(EXTRA_ROW_FRACTION * row_count)), directory, 1)
        self._model_path, self._work_directory = directory / f"{row_count}.h5", mkdtemp(dir=directory)
        model = streamsvm.StreamSVR(base_model=None, work_dir=self._work_directory, verbose=False)
        model.fit(self._table.frame[FEATURE_NAMES], self._table.frame["value"]).save(self._model_path)

    def iter_jobs(self) -> Iterator[tuple[str, str, Callable[[str], Callable | None]]]:
        for name, case in FIT_CASES.items():
            yield "fit", name, partial(self._prepare_fit, case)
        yield "update", "`partial_fit` of 1% more rows", self._prepare_update
        yield "prediction", "`predict`", partial(self._prepare_prediction, "predict", self._table)
        yield "prediction", "`predict_interval`", partial(self._prepare_prediction, "predict_interval", self._table)
        contributions = partial(self._prepare_prediction, "predict_contributions", self._extra)
        yield "prediction", "`predict_contributions`, 1% of the rows", contributions
        yield "prediction", "`load_predictor` and `predict`", self._prepare_predictor

    def _prepare_command(self, *arguments: object) -> Callable:
        command = [sys.executable, "-P", "-m", "streamsvm", *map(str, arguments), "--quiet"]
        return partial(subprocess.run, command, check=True)

    def _prepare_fit(self, case: FitCase, interface: str) -> Callable | None:
        table, is_file = self._table, interface not in ("arrays", "frames")
        if interface == "command line":
            options = [word for name, value in case.parameters for word in (f"--{name.replace('_', '-')}", value)]
            options += ["--groups", "site"] * case.has_groups + ["--validation", self._extra.path] * case.has_validation
            if not case.is_sparse:
                target = ["--targets", *case.target] if isinstance(case.target, tuple) else ["--y", case.target]
                options += ["--columns", *FEATURE_NAMES, *target * bool(case.target)]
            data, output = table.sparse_path if case.is_sparse else table.path, self._directory / "fitted.h5"
            return self._prepare_command("fit", data, ESTIMATOR_FLAGS[case.estimator], "-o", output, *options)
        if case.is_sparse and interface == "frames":
            return None
        resources = {"executor": self._client, "work_dir": mkdtemp(dir=self._directory)} if interface == "Dask" else {}
        model = getattr(streamsvm, case.estimator)(verbose=False, **dict(case.parameters), **resources)
        arguments = {"groups": table.get_column(interface, "site")} if case.has_groups else {}
        if case.has_validation:
            arguments = {
                "X_val": self._extra.get_features(interface),
                "y_val": self._extra.get_column(interface, "value"),
            }
        y = None if case.is_sparse and is_file else table.get_column(interface, case.target)
        return partial(model.fit, table.get_features(interface, case.is_sparse), y, **arguments)

    def _load_model(self, interface: str, work_directory: str | None = None) -> streamsvm.StreamSVR:
        executor = self._client if interface == "Dask" else None
        return streamsvm.load(self._model_path).set_params(executor=executor, work_dir=work_directory, verbose=False)

    def _prepare_update(self, interface: str) -> Callable:
        # A batch that was added before would resume, so each interface gets its own.
        batch = write_table(len(self._extra.frame), self._directory, 2 + INTERFACES.index(interface))
        if interface == "command line":
            options = "--y", "value", "--work-dir", self._work_directory, "-o", self._directory / "updated.h5"
            return self._prepare_command("update", self._model_path, batch.path, *options)
        model = self._load_model(interface, self._work_directory)
        return partial(model.partial_fit, batch.get_features(interface), batch.get_column(interface, "value"))

    def _prepare_prediction(self, method: str, table: Table, interface: str) -> Callable:
        output = self._directory / "predicted.parquet"
        if interface == "command line":
            return self._prepare_command("predict", self._model_path, table.path, "--method", method, "-o", output)
        model, X = self._load_model(interface), table.get_features(interface)
        if interface in ("arrays", "frames"):
            return partial(getattr(model, method), X)
        return partial(model.predict_to, X, output, method=method)

    def _prepare_predictor(self, interface: str) -> Callable | None:
        X = self._table.get_features(interface)
        return (lambda: streamsvm.load_predictor(self._model_path).predict(X)) if interface in INTERFACES[:2] else None


def time_jobs(runner: Runner, pattern: str, interfaces: tuple[str, ...]) -> str:
    timings = {}
    for group, name, prepare_call in runner.iter_jobs():
        if re.search(pattern, name):
            calls = map(prepare_call, interfaces)
            timings[group, name] = [call and time_call(call)[1] for call in calls]
            print(name, timings[group, name], file=sys.stderr)
    rows = []
    for (group, name), seconds in timings.items():
        members = [times for (other, _), times in timings.items() if other == group]
        medians = [median(filter(None, column)) if any(column) else None for column in zip(*members, strict=True)]
        worst = max(own / typical for own, typical in zip(seconds, medians, strict=True) if own)
        rows.append([group, name, *seconds, worst])
    return format_markdown_table(["group", "job", *interfaces, "largest over the group's median"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--only", default="", help="run the jobs whose names match this regular expression")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    add_cores_option(parser, default=2)
    options = parser.parse_args()
    use_cores(options.cores)
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=options.cores, **settings) as cluster, Client(cluster) as client:
        for row_count in WARM_UP_ROWS, *options.rows:
            with TemporaryDirectory() as directory:
                runner = Runner(row_count, Path(directory), client)
                if row_count == WARM_UP_ROWS:  # compiles, and loads the code in each worker
                    time_jobs(runner, options.only, ("frames", "files", "Dask"))
                else:
                    print(
                        f"Rows: {row_count:,}\n\n{time_jobs(runner, options.only, tuple(options.interfaces))}\n",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
