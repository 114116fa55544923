"""The measurements of tables.py, and the JSON file that merges them over runs."""

import json
from pathlib import Path
from typing import NamedTuple

CLASSIFICATION_ERROR_OFFSET = 0.002  # so that a nearly separable table does not decide the geometric mean


class Key(NamedTuple):
    suite: str
    table: str
    method: str
    seed: int
    row_limit: int | None = None
    parameters: str = "{}"  # of streamsvm


class Measurement(NamedTuple):
    error: float | None  # None if the fit timed out
    fit_seconds: float  # or the timeout
    predict_seconds: float | None = None
    model_bytes: int | None = None
    peak_bytes: int | None = None
    base_error: float | None = None
    is_classification: bool = False
    run_time: str = ""  # when the run started, as times are comparable only within one


class Ratios(NamedTuple):
    error: float | None = None
    fit_time: float | None = None
    prediction_time: float | None = None


def compute_ratios(measurement: Measurement | None, peer: Measurement | None) -> Ratios:
    """The ratios are None unless both sides finished."""
    if measurement is None or peer is None or peer.error is None:
        return Ratios()
    offset = CLASSIFICATION_ERROR_OFFSET * measurement.is_classification
    return Ratios(
        (measurement.error + offset) / (peer.error + offset),
        measurement.fit_seconds / peer.fit_seconds,
        measurement.predict_seconds / peer.predict_seconds,
    )


def read_results(path: Path) -> dict[Key, Measurement]:
    entries = json.loads(path.read_text())
    return {Key(**entry["key"]): Measurement(**entry["measurement"]) for entry in entries}


def write_results(path: Path, results: dict[Key, Measurement]) -> None:
    entries = [{"key": key._asdict(), "measurement": value._asdict()} for key, value in results.items()]
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.write_text(json.dumps(entries, indent=1))
    temporary_path.replace(path)
