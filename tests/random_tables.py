"""Random tables that mix discrete, continuous, duplicated, weighted and missing columns.

`measure_errors(make_table(seed))` compares the default model with histogram boosting and with a constant. This module
does not need pytest, so that a benchmark can run it on many seeds.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from streamsvm import StreamSVC, StreamSVR

COLUMN_KINDS = ("normal", "skewed", "integer", "category", "rare flag", "constant")
MISSING_KINDS = ("complete", "complete", "missing", "informatively missing", "sentinel")
ROW_KINDS = ("distinct", "distinct", "duplicated", "one frequent row")
WEIGHT_KINDS = ("unweighted", "unweighted", "counts", "lognormal", "heavy stratum")
TEST_ROW_COUNT = 3000


class Table(NamedTuple):
    """The first `training_count` rows are for training. The others are drawn alike."""

    description: str
    X: pd.DataFrame
    y: np.ndarray
    weights: np.ndarray
    is_classification: bool
    training_count: int


class Errors(NamedTuple):
    """The weighted RMSE or log loss on the test rows."""

    streamsvm: float
    boosting: float
    constant: float


def make_table(seed, max_row_count=8000):
    rng = np.random.default_rng(seed)
    training_count, class_count = round(np.geomspace(400, max_row_count)[rng.integers(50)]), rng.choice([0, 0, 2, 4])
    row_count, row_kind = training_count + TEST_ROW_COUNT, rng.choice(ROW_KINDS)
    pool_size = int(rng.integers(10, training_count // 4)) if row_kind == "duplicated" else row_count
    rows = rng.integers(pool_size, size=row_count) if row_kind == "duplicated" else np.arange(row_count)
    if row_kind == "one frequent row":
        rows[rng.random(row_count) < 0.7] = 0
    output_count = max(class_count, 1)
    names, columns, effects = zip(
        *(_draw_column(rng, pool_size, output_count) for _ in range(rng.integers(1, 7))), strict=True
    )
    X = pd.DataFrame({f"x{index}": column[rows] for index, column in enumerate(columns)})
    factors = rng.choice([0, 0.3, 1, 1], len(effects))
    scores = (np.tensordot(factors, effects, 1) + rng.integers(2) * effects[0] * effects[-1])[rows]
    weights = _draw_weights(rng, weight_kind := rng.choice(WEIGHT_KINDS), row_count)
    scores += (weight_kind == "heavy stratum") * (weights > 1)[:, None] * rng.normal(0, 1.5, output_count)
    if class_count:
        y = rng.multinomial(1, softmax(rng.choice([1, 3]) * scores, axis=1)).argmax(axis=1)
        y[: 2 * class_count] = np.arange(2 * class_count) // 2
    else:
        y = scores[:, 0] + rng.normal(0, rng.choice([0.1, 0.5, 2]), row_count)
    description = f"{training_count} rows, {class_count} classes, {row_kind}, {weight_kind}: {', '.join(names)}"
    return Table(description, X, y, weights, bool(class_count), training_count)


def _draw_column(rng, row_count, output_count):
    """Return a description, the values, and their effect on each output."""
    kind, missing_kind, latent = rng.choice(COLUMN_KINDS), rng.choice(MISSING_KINDS), rng.normal(size=row_count)
    level_count = int(rng.choice([2, 3, 12, 40, 200]))
    codes = rng.choice(level_count, row_count, p=rng.dirichlet(np.full(level_count, rng.choice([0.5, 20]))))
    if kind in ("integer", "category"):
        values, effects = codes.astype(float), rng.normal(size=(level_count, output_count))[codes]
    elif kind in ("normal", "skewed"):
        values = latent * 10.0 ** rng.integers(-3, 4) if kind == "normal" else np.exp(2 * latent)
        angles = rng.uniform(0.3, 3) * latent[:, None] + rng.uniform(0, 6, output_count)
        effects = np.sin(angles) if rng.random() < 0.6 else np.sign(np.sin(angles))
    else:
        values = (latent > 2) * float(kind == "rare flag")
        effects = values[:, None] * rng.normal(0, 4, output_count)
    is_missing = rng.random(row_count) < rng.choice([0.05, 0.3, 0.8]) * (missing_kind != "complete")
    values[is_missing] = -99999 if missing_kind == "sentinel" else np.nan
    if missing_kind != "missing":
        effects[is_missing] = rng.normal(size=output_count)
    if kind == "category":
        values = pd.Categorical([None if np.isnan(value) else f"level {value:.0f}" for value in values])
    return f"{missing_kind} {kind}" + f" of {level_count}" * (kind in ("integer", "category")), values, effects


def _draw_weights(rng, kind, row_count):
    return {
        "unweighted": np.ones(row_count),
        "counts": rng.geometric(0.2, row_count).astype(float),
        "lognormal": 500 * rng.lognormal(size=row_count),
        "heavy stratum": np.where(rng.random(row_count) < 0.05, 19.0, 1.0),
    }[kind]


def measure_errors(table, **parameters):
    """`parameters` are passed to streamsvm's estimator."""
    if table.is_classification:
        models = StreamSVC(**parameters), HistGradientBoostingClassifier(random_state=0), DummyClassifier()
    else:
        models = StreamSVR(**parameters), HistGradientBoostingRegressor(random_state=0), DummyRegressor()
    training, (X, y, weights) = (
        [array[rows] for array in (table.X, table.y, table.weights)]
        for rows in (slice(table.training_count), slice(table.training_count, None))
    )

    def measure_error(model):
        model.fit(*training[:2], sample_weight=training[2])
        if table.is_classification:
            return log_loss(y, model.predict_proba(X), sample_weight=weights, labels=model.classes_)
        return root_mean_squared_error(y, model.predict(X), sample_weight=weights)

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about unseen categories
        return Errors(*map(measure_error, models))
