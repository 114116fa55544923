"""The real tables, their train/test splits and their error metrics."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

MIN_CLASS_ROWS = 50
MIN_SAMPLED_CLASS_ROWS = 12
MAX_TEST_ROWS = 50_000
BLOCKS_PER_AXIS = 10
# The other tables with a forward split are stored in time order.
TIME_COLUMNS = {"rossmann_sales": "Date", "weather_aus": "Date", "beijing_pm25": "time"}
SPATIAL_COLUMNS = {
    "argo_temperature": ("lon", "lat"),
    "house_sales": ("long", "lat"),
    "taxi_duration": ("pickup_longitude", "pickup_latitude"),
}

# "shuffled" and "random" have the same test rows, and "random" keeps the training rows in the file's order.
type SplitKind = Literal["shuffled", "random", "forward", "spatial blocks"]


class Split(NamedTuple):
    X_train: pd.DataFrame
    y_train: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    class_count: int = 0  # 0 for regression
    is_forward: bool = False

    @property
    def prediction_method(self) -> str:
        return "predict_proba" if self.class_count else "predict"

    def compute_error(self, predictions: np.ndarray) -> float:
        """Return the RMSE, 1 − AUC for two classes unless the split is forward in time, or else the log loss."""
        if not self.class_count:
            return float(root_mean_squared_error(self.y_test, predictions))
        if self.class_count == 2 and not self.is_forward:
            return float(1 - roc_auc_score(self.y_test, predictions[:, 1]))
        return float(log_loss(self.y_test, predictions, labels=range(self.class_count)))

    def sample_training_rows(self, row_count: int | None) -> Split:
        """Keep at most `row_count` random training rows in their order, and the classes that have enough of them."""
        if row_count is None or row_count >= len(self.y_train):
            return self
        is_sampled = np.random.default_rng(0).permutation(len(self.y_train)) < row_count
        X, y = self.X_train[is_sampled], self.y_train[is_sampled]
        if not self.class_count:
            return self._replace(X_train=X, y_train=y)
        classes = np.flatnonzero(np.bincount(y) >= MIN_SAMPLED_CLASS_ROWS)
        train, test = np.isin(y, classes), np.isin(self.y_test, classes)
        codes, test_codes = classes.searchsorted(y[train]), classes.searchsorted(self.y_test[test])
        return Split(X[train], codes, self.X_test[test], test_codes, len(classes), self.is_forward)


def add_table_options(parser: argparse.ArgumentParser, directory_count: str = "+") -> None:
    parser.add_argument("directories", type=Path, nargs=directory_count, help="searched for each table's NAME.parquet")
    parser.add_argument("--seed", type=int, default=29, help="of the train/test split (default: 29)")


def find_table(directories: Sequence[Path], name: str) -> Path:
    for directory in directories:
        if (path := directory / f"{name}.parquet").is_file():
            return path
    raise SystemExit(f"{name}.parquet is in none of the directories {list(map(str, directories))}.")


def select_test_blocks(coordinates: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the rows in a random fifth of the cells of a grid over the two columns' quantiles."""
    columns, rows = (pd.qcut(values, BLOCKS_PER_AXIS, labels=False).to_numpy() for _, values in coordinates.items())
    return rng.permutation(BLOCKS_PER_AXIS**2)[columns * BLOCKS_PER_AXIS + rows] < BLOCKS_PER_AXIS**2 // 5


def load_split(path: Path, kind: SplitKind, seed: int) -> Split:
    """The `target` column holds floats for regression, and labels otherwise."""
    frame, rng = pd.read_parquet(path), np.random.default_rng(seed)
    if kind == "forward" and path.stem in TIME_COLUMNS:
        frame = frame.sort_values(TIME_COLUMNS[path.stem], kind="stable")
    target, class_count = frame.pop("target"), 0
    if target.dtype.kind == "f":
        y = target.to_numpy()
    else:
        is_frequent = target.map(target.value_counts()).astype(int) >= MIN_CLASS_ROWS
        classes, y = np.unique(target[is_frequent].to_numpy(str), return_inverse=True)
        frame, class_count = frame[is_frequent], len(classes)
    frame = frame.astype({column: "category" for column in frame if frame[column].dtype.kind == "O"})
    if kind == "forward":
        train, test = np.split(np.arange(len(y)), [len(y) * 4 // 5])
    elif kind == "spatial blocks":
        is_test = select_test_blocks(frame[list(SPATIAL_COLUMNS[path.stem])], rng)
        train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    else:
        test, train = np.split(rng.permutation(len(y)), [min(len(y) // 5, MAX_TEST_ROWS)])
        train = train if kind == "shuffled" else np.sort(train)
    return Split(frame.iloc[train], y[train], frame.iloc[test], y[test], class_count, kind == "forward")
