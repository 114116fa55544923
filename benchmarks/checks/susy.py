"""Section 5.5 of the thesis: the SUSY events, beside a random forest."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_header, print_row, time_call
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score
from splits import Split, load_split

from streamsvm import StreamSVC

WARM_UP_ROWS = 2_000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="UCI's SUSY.csv or SUSY.csv.gz, or a Parquet file with a target column")
    parser.add_argument("--rows", type=int, help="train on a random sample of at most this many rows")
    parser.add_argument("--trees", type=int, default=100, help="of the random forest")


def read_events(path: Path) -> Split:
    """The last fifth is the test set. UCI's file has no header, and its first column is 1 for signal."""
    if path.suffix == ".parquet":
        return load_split(path, "forward", seed=0)._replace(is_forward=False)
    X = pd.read_csv(path, header=None, dtype=np.float32).add_prefix("x")
    y, training_count = X.pop("x0").to_numpy(), len(X) * 4 // 5
    if set(np.unique(y)) != {0, 1}:
        raise SystemExit(f"The first column of {path} must hold the labels 0 and 1.")
    y_train, y_test = np.split(y.astype(int), [training_count])
    return Split(X[:training_count], y_train, X[training_count:], y_test, class_count=2)


def run_benchmark(options: argparse.Namespace) -> None:
    split = read_events(options.file).sample_training_rows(options.rows)
    models = {
        "streamsvm": StreamSVC(verbose=False),
        "streamsvm, `base_model=None`": StreamSVC(base_model=None, verbose=False),
        "random forest": RandomForestClassifier(options.trees, n_jobs=options.cores, random_state=0),
    }
    print_header("method", "training rows", "accuracy, %", "sensitivity, %", "specificity, %", "AUC", "fit, s")
    for name, model in models.items():
        model.fit(*split.sample_training_rows(WARM_UP_ROWS)[:2])  # compiles
        _, seconds = time_call(model.fit, split.X_train, split.y_train)
        probabilities = model.predict_proba(split.X_test)
        labels = probabilities.argmax(axis=1)
        # The positive class is the background, label 0, as the thesis's predictive values imply.
        rates = np.mean(labels == split.y_test), *recall_score(split.y_test, labels, average=None)
        auc = 1 - split.compute_error(probabilities)
        print_row(name, len(split.y_train), *(100 * rate for rate in rates), auc, seconds)
