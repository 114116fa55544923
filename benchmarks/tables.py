"""Error, time and size on real tables: streamsvm beside LightGBM, CatBoost and GPBoost."""

import argparse
import ast
import warnings
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from file_fit import add_file_options, fit_file
from measure import MIB, compute_ratio, print_header, print_row, time_call, use_cores
from peers import PEERS, convert_frame
from results import Key, Measurement, Ratios, compute_ratios, read_results, write_results
from splits import Split, SplitKind, add_table_options, find_table, load_split

import streamsvm
from streamsvm._utils.metrics import compute_probabilities

WARM_UP_ROWS = 2_000
ERROR_RATIO_RANGE = (0.5, 2)  # in the geometric mean


class Suite(NamedTuple):
    split_kind: SplitKind
    tables: str
    peers: tuple[str, ...] = ("LightGBM",)
    row_limit: int | None = None
    is_from_file: bool = False


SUITES = {
    "large": Suite(
        "random",
        "lidar_west flight_delay eu_mtpl_claims taxi_duration poker_hand pacific_sst rossmann_sales porto_seguro "
        "beijing_pm25",
        is_from_file=True,
    ),
    "raw": Suite(
        "shuffled",
        "bemtpl97_amount bike_sharing blog_feedback credit_default diabetes130 fashion_mnist fremtpl2_claims "
        "heart_brfss hotel_bookings house_sales kddcup99 pol sleep weather_aus",
    ),
    "extra": Suite("random", "sgemm argo_temperature"),
    "forward": Suite("forward", "electricity rossmann_sales weather_aus beijing_pm25 bike_sharing"),
    "spatial": Suite("random", "argo_temperature pacific_sst", ("LightGBM", "GPBoost"), row_limit=10_000),
}


def measure_base_error(model: streamsvm.StreamSVC | streamsvm.StreamSVR, split: Split) -> float | None:
    """Return the error of the fitted model's base model, without the regions."""
    predictor = model._fitted_predictor
    if predictor.model.base_model.is_empty:
        return None

    def predict_base(X: np.ndarray) -> np.ndarray:
        scores = predictor.compute_base_scores(X, predictor.model.base_model)
        return compute_probabilities(scores.T.copy()) if split.class_count else predictor.decode_scores(scores)

    return split.compute_error(model._run_inference(split.X_test, predict_base))


def write_training_rows(split: Split, path: Path) -> Path:
    split.X_train.assign(target=split.y_train).to_parquet(path, index=False)
    return path


def measure_streamsvm(split: Split, options: argparse.Namespace) -> Measurement:
    estimator_class = streamsvm.StreamSVC if split.class_count else streamsvm.StreamSVR
    parameters, peak_bytes = {"n_jobs": options.cores, "verbose": False} | options.parameters, None
    warm_up_split = split.sample_training_rows(WARM_UP_ROWS)  # a fit on it compiles, and is not timed
    with TemporaryDirectory(dir=options.temporary_root) as directory:
        data_path, model_path = Path(directory, "train.parquet"), Path(directory, "model.h5")
        if SUITES[options.suite].is_from_file:
            parameters = {"memory_budget": options.budget} | parameters
            estimator_class(**parameters).fit(write_training_rows(warm_up_split, data_path), "target")
            write_training_rows(split, data_path)
            usage = fit_file(estimator_class.__name__, data_path, model_path, "target", **parameters)
            model, fit_seconds, peak_bytes = streamsvm.load(model_path), usage.seconds, usage.peak_bytes
        else:
            estimator_class(**parameters).fit(warm_up_split.X_train, warm_up_split.y_train)
            model, fit_seconds = time_call(estimator_class(**parameters).fit, split.X_train, split.y_train)
            model.save(model_path)
        predict = getattr(model, split.prediction_method)
        error = split.compute_error(predict(split.X_test))  # also compiles, and reads a saved model's regions
        _, predict_seconds = time_call(predict, split.X_test)
        model_bytes, base_error = model_path.stat().st_size, measure_base_error(model, split)
    return Measurement(error, fit_seconds, predict_seconds, model_bytes, peak_bytes, base_error)


def measure_peer(name: str, split: Split, options: argparse.Namespace) -> Measurement:
    try:
        peer = PEERS[name](split, options.cores, options.peer_timeout)
    except TimeoutError:
        return Measurement(None, options.peer_timeout)
    predictions, predict_seconds = time_call(peer.predict, convert_frame(split.X_test))
    return Measurement(split.compute_error(predictions), peer.fit_seconds, predict_seconds)


def create_key(table: str, method: str, options: argparse.Namespace) -> Key:
    parameters = options.parameters if method == "streamsvm" else {}
    return Key(options.suite, table, method, options.seed, options.rows, repr(dict(sorted(parameters.items()))))


def format_error(error: float | None) -> str | None:
    return None if error is None else np.format_float_positional(error, 4, fractional=False, trim="-")


def print_comparison(table: str, measurement: Measurement | None, peers: list[Measurement | None]) -> None:
    cells: list = [None] * 5
    if measurement:
        cells = [format_error(measurement.error), format_error(measurement.base_error), measurement.fit_seconds]
        cells += [measurement.model_bytes / 1e6, compute_ratio(measurement.peak_bytes, MIB)]
    for peer in peers:
        if peer and peer.error is None:
            cells += ["not finished", f"over {peer.fit_seconds:g}", *Ratios()]
        else:
            cells += [peer and format_error(peer.error), peer and peer.fit_seconds, *compute_ratios(measurement, peer)]
    has_mixed_runs = len({entry.run_time for entry in (measurement, *peers) if entry}) > 1
    print_row(table + " (separate runs)" * has_mixed_runs, *cells)


def print_summary(comparisons: list[list[Measurement | None]]) -> None:
    """Each comparison holds streamsvm's measurement and then each peer's."""
    measurements, *peer_columns = zip(*comparisons, strict=True)
    means, maxima = [], []
    for peers in peer_columns:
        all_ratios = map(compute_ratios, measurements, peers, strict=True)
        ratios = np.array([entry for entry in all_ratios if entry.error is not None])
        if not len(ratios):
            means, maxima = means + [None] * 5, maxima + [None] * 5
            continue
        maxima += [None, None, *ratios.max(axis=0)]
        ratios[:, 0] = ratios[:, 0].clip(*ERROR_RATIO_RANGE)
        means += [f"{len(ratios)} of {len(peers)} tables", None, *map(geometric_mean, ratios.T)]
    total_megabytes = sum(measurement.model_bytes for measurement in measurements if measurement) / 1e6
    print_row("geometric mean", *[None] * 5, *means)
    print_row("maximum", *[None] * 5, *maxima)
    print_row("total", *[None] * 3, total_megabytes, None, *[None] * len(means))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    add_table_options(parser)
    add_file_options(parser)
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="default: all of the suite")
    parser.add_argument("--methods", nargs="*", choices=["streamsvm", *PEERS], help="none prints the --json file")
    parser.add_argument("--parameters", type=ast.literal_eval, default={}, help="a dict for streamsvm's constructor")
    parser.add_argument("--rows", type=int, help="train on a random sample of at most this many rows")
    parser.add_argument("--peer-timeout", type=float, default=inf, metavar="SECONDS", help="of each fit of a peer")
    parser.add_argument("--json", type=Path, help="merge each result into this file, which supplies methods not run")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    options.tables, options.rows = options.tables or suite.tables.split(), options.rows or suite.row_limit
    options.methods = ["streamsvm", *suite.peers] if options.methods is None else options.methods
    return options


def main() -> None:
    options = parse_options()
    use_cores(options.cores)
    warnings.filterwarnings("ignore", ".*counts as missing")  # a test row may have an unseen category
    suite, run_time = SUITES[options.suite], datetime.now(UTC).isoformat(timespec="seconds")
    paths = {table: find_table(options.directories, table) for table in options.tables}
    results = read_results(options.json) if options.json and options.json.exists() else {}
    peer_names = [
        name
        for name in PEERS
        if name in options.methods or any(create_key(table, name, options) in results for table in paths)
    ]
    peer_header = ["{} error", "{} fit, s", "error / {}", "fit time / {}", "prediction time / {}"]
    header = ["table", "error", "base model alone", "fit, s", "model, MB", "peak, MiB"]
    print_header(*header, *(column.format(name) for name in peer_names for column in peer_header))
    comparisons = []
    for table, path in paths.items():
        if options.methods:
            split = load_split(path, suite.split_kind, options.seed).sample_training_rows(options.rows)
        for method in options.methods:
            measurement = measure_peer(method, split, options) if method in PEERS else measure_streamsvm(split, options)
            measurement = measurement._replace(is_classification=split.class_count > 0, run_time=run_time)
            results[create_key(table, method, options)] = measurement
            if options.json:
                write_results(options.json, results)
        comparisons.append([results.get(create_key(table, method, options)) for method in ("streamsvm", *peer_names)])
        print_comparison(table, comparisons[-1][0], comparisons[-1][1:])
    print_summary(comparisons)


if __name__ == "__main__":
    main()
