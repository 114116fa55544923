"""The seconds that each feature takes through each interface, on generated rows that no default was tuned to."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from measure import add_cores_option, open_dask_client, print_header, print_row, time_call, use_cores
from scipy.sparse import csr_array
from sklearn.datasets import dump_svmlight_file

import streamsvm

MEMORY_INTERFACES = ("arrays", "frames")
INTERFACES = (*MEMORY_INTERFACES, "files", "command line", "Dask")
FEATURE_NAMES = [f"x{index}" for index in range(10)]
ESTIMATOR_FLAGS = {"StreamSVR": "--regress", "StreamSVC": "--classify", "StreamOneClassSVM": "--one-class"}
WARM_UP_ROWS = 2_000
SEVERAL_METHODS = ["predict", "predict_interval", "predict_std"]
EXTRA_ROW_FRACTION = 0.01  # of validation, of an update and of contributions
SLOW_JOB_FACTOR = 3
SPARSE_COLUMNS, SPARSE_ROW_ENTRIES = 100_000, 12


class FitCase(NamedTuple):
    estimator: str = "StreamSVR"
    parameters: tuple[tuple[str, Any], ...] = ()
    target: str | tuple[str, ...] | None = "value"
    has_groups: bool = False
    has_validation: bool = False
    refits: bool = False
    has_negative_weights: bool = False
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
    "`X_val` and `refit`": FitCase(has_validation=True, refits=True),
    "`monotonic_cst`": FitCase(parameters=(("monotonic_cst", {8: 1}),)),
    "`periodic_features`": FitCase(parameters=(("periodic_features", {0: 2 * np.pi / 3}),)),
    "`coordinates`": FitCase(parameters=(("coordinates", (2, 3)),)),
    "negative weights": FitCase("StreamSVC", target="label", has_negative_weights=True),
    "wide and sparse": FitCase("StreamSVC", target="label", is_sparse=True),
}


class Table(NamedTuple):
    frame: pd.DataFrame
    path: Path
    sparse_matrix: csr_array
    sparse_path: Path

    def get_features(self, interface: str, is_sparse: bool = False) -> Any:
        if interface in MEMORY_INTERFACES:
            frame = self.frame[FEATURE_NAMES]
            return self.sparse_matrix if is_sparse else frame if interface == "frames" else frame.to_numpy()
        return self.sparse_path if is_sparse else streamsvm.open_source(self.path, columns=FEATURE_NAMES)

    def get_column(self, interface: str, name: str | tuple[str, ...] | None) -> Any:
        key = list(name) if isinstance(name, tuple) else name
        if key is None or interface not in MEMORY_INTERFACES:
            return key
        return self.frame[key] if interface == "frames" else self.frame[key].to_numpy()


def write_table(row_count: int, directory: Path, seed: int, needs_libsvm: bool = False) -> Table:
    """Ten features, one of them irrelevant, and noisy targets of one nonlinear function."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (10, row_count)).astype(np.float32)
    f = np.sin(3 * x[0] + x[1]) + 2 * np.exp(-3 * (x[2] ** 2 + x[3] ** 2)) + abs(x[4] - x[5]) + x[6] * x[7] + x[8] / 2
    value, count, size = rng.normal(f, 0.3), rng.poisson(np.exp(f / 2 - 1)), rng.gamma(2, np.exp(f / 2))
    frame = pd.DataFrame(x.T, columns=FEATURE_NAMES).assign(
        value=value, label=value > 1, count=count, size=size, cost=count * size, site=rng.integers(200, size=row_count)
    )
    frame["weight"] = rng.choice([1.0, -1.0], row_count, p=[0.85, 0.15])
    # Word-like columns: a few frequent ones and a long tail, of which the first two entries depend on the label.
    columns = (SPARSE_COLUMNS ** rng.random((row_count, SPARSE_ROW_ENTRIES))).astype(np.int32) - 1
    columns[:, :2] += columns[:, :2] % 2 != frame["label"].to_numpy()[:, None]
    starts = np.arange(0, columns.size + 1, SPARSE_ROW_ENTRIES, dtype=np.int32)
    matrix = csr_array((np.ones(columns.size), columns.ravel(), starts), (row_count, SPARSE_COLUMNS + 1))
    matrix.sum_duplicates()
    table = Table(frame, directory / f"{seed}-{row_count}.parquet", matrix, directory / f"{seed}-{row_count}.libsvm")
    frame.to_parquet(table.path)
    if needs_libsvm:
        dump_svmlight_file(matrix, frame["label"], str(table.sparse_path))
    return table


class Runner:
    """Each method prepares one job, and returns a call that is then timed."""

    def __init__(self, row_count: int, directory: Path, client: Any, interfaces: list[str]) -> None:
        self._directory, self._client, self._work_directory = directory, client, mkdtemp(dir=directory)
        self._table = write_table(row_count, directory, 0, needs_libsvm=not set(interfaces) <= set(MEMORY_INTERFACES))
        self._extra = write_table(max(100, int(EXTRA_ROW_FRACTION * row_count)), directory, 1)

    def _save_model(self, model: Any, target: str) -> Path:
        model.fit(self._table.frame[FEATURE_NAMES], self._table.frame[target]).save(path := self._directory / target)
        return path

    @cached_property
    def _regressor_path(self) -> Path:
        return self._save_model(streamsvm.StreamSVR(work_dir=self._work_directory, verbose=False), "value")

    @cached_property
    def _classifier_path(self) -> Path:
        return self._save_model(streamsvm.StreamSVC(verbose=False), "label")

    def iter_jobs(self) -> Iterator[tuple[str, str, Callable[[str], Callable | None]]]:
        for name, case in FIT_CASES.items():
            yield "fit", name, partial(self._prepare_fit, case)
        yield "update", "`partial_fit` of 1% more rows", self._prepare_update
        for method in "predict", "predict_interval", "predict_gradient", "predict_proba", "predict_log_proba":
            yield "prediction", f"`{method}`", partial(self._prepare_prediction, [method], self._table)
        for name, methods, table in (
            ("`return_std`", ["predict_std"], self._table),
            ("three methods in one call", SEVERAL_METHODS, self._table),
            ("`predict_contributions`, 1% of the rows", ["predict_contributions"], self._extra),
        ):
            yield "prediction", name, partial(self._prepare_prediction, methods, table)
        yield "prediction", "`load_predictor` and `predict`", self._prepare_predictor

    def _prepare_command(self, *arguments: object) -> Callable:
        command = [sys.executable, "-P", "-m", "streamsvm", *map(str, arguments), "--quiet"]
        return partial(subprocess.run, command, check=True)

    def _prepare_fit(self, case: FitCase, interface: str) -> Callable | None:
        table, is_file = self._table, interface not in MEMORY_INTERFACES
        if interface == "command line":
            options = [word for name, value in case.parameters for word in (f"--{name.replace('_', '-')}", value)]
            options += ["--groups", "site"] * case.has_groups + ["--validation", self._extra.path] * case.has_validation
            options += ["--refit"] * case.refits + ["--sample-weight", "weight"] * case.has_negative_weights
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
                "refit": case.refits,
            }
        if case.has_negative_weights:
            arguments["sample_weight"] = table.get_column(interface, "weight")
        y = None if case.is_sparse and is_file else table.get_column(interface, case.target)
        return partial(model.fit, table.get_features(interface, case.is_sparse), y, **arguments)

    def _load_model(self, path: Path, interface: str, work_directory: str | None = None) -> Any:
        executor = self._client if interface == "Dask" else None
        return streamsvm.load(path).set_params(executor=executor, work_dir=work_directory, verbose=False)

    def _prepare_update(self, interface: str) -> Callable:
        # A batch that was added before would resume, so each interface gets its own.
        batch = write_table(len(self._extra.frame), self._directory, 2 + INTERFACES.index(interface))
        if interface == "command line":
            options = "--y", "value", "--work-dir", self._work_directory, "-o", self._directory / "updated.h5"
            return self._prepare_command("update", self._regressor_path, batch.path, *options)
        model = self._load_model(self._regressor_path, interface, self._work_directory)
        return partial(model.partial_fit, batch.get_features(interface), batch.get_column(interface, "value"))

    def _prepare_prediction(self, methods: list[str], table: Table, interface: str) -> Callable:
        output = self._directory / "predicted.parquet"
        path = self._classifier_path if methods[0].endswith("proba") else self._regressor_path
        if interface == "command line":
            return self._prepare_command("predict", path, table.path, "--method", *methods, "-o", output)
        model, X = self._load_model(path, interface), table.get_features(interface)
        if interface not in MEMORY_INTERFACES or len(methods) > 1:
            return partial(model.predict_to, X, output, method=methods)
        if methods == ["predict_std"]:
            return partial(model.predict, X, return_std=True)
        return partial(getattr(model, methods[0]), X)

    def _prepare_predictor(self, interface: str) -> Callable | None:
        if interface not in MEMORY_INTERFACES:
            return None
        path, X = self._regressor_path, self._table.get_features(interface)
        return lambda: streamsvm.load_predictor(path).predict(X)


class Timing(NamedTuple):
    group: str
    job: str
    seconds: list[float | None]  # for each interface, or None where the job does not apply


def iter_timings(row_count: int, interfaces: list[str], client: Any, options: argparse.Namespace) -> Iterator[Timing]:
    with TemporaryDirectory() as directory:
        runner = Runner(row_count, Path(directory), client, interfaces)
        for group, name, prepare_call in runner.iter_jobs():
            label = f"{group} {name}"
            if re.search(options.only, label) and not (options.skip and re.search(options.skip, label)):
                yield Timing(group, name, [call and time_call(call)[1] for call in map(prepare_call, interfaces)])


def print_slow_jobs(timings: list[Timing], interfaces: list[str]) -> None:
    print(f"\nJobs that take more than {SLOW_JOB_FACTOR} times the median of their group and interface:")
    print_header("job", "interface", "time / median")
    for group, job, seconds in timings:
        for index, interface in enumerate(interfaces):
            group_seconds = filter(None, (timing.seconds[index] for timing in timings if timing.group == group))
            if seconds[index] and (ratio := seconds[index] / median(group_seconds)) > SLOW_JOB_FACTOR:
                print_row(job, interface, ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--only", default="", help="run the jobs whose group and name match this regular expression")
    parser.add_argument("--skip", help="omit those that match this one")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add_cores_option(parser, default=2)
    options = parser.parse_args()
    use_cores(options.cores)
    uses_dask = "Dask" in options.interfaces
    with open_dask_client(options.cores) if uses_dask else nullcontext() as client:
        # Compiles, and loads the code in each worker.
        list(iter_timings(min(WARM_UP_ROWS, *options.rows), ["arrays"] + ["Dask"] * uses_dask, client, options))
        for row_count in options.rows:
            print(f"\nSeconds for {row_count:,} rows:")
            print_header("group", "job", *options.interfaces)
            timings = []
            for timing in iter_timings(row_count, options.interfaces, client, options):
                timings.append(timing)
                print_row(timing.group, timing.job, *timing.seconds)
            print_slow_jobs(timings, options.interfaces)


if __name__ == "__main__":
    main()
