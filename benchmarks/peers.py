"""The methods that streamsvm is measured against, with their settings. Converting and splitting rows is not timed."""

import time
from collections.abc import Callable
from functools import partial
from math import inf
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
from measure import time_call
from splits import Split

MAX_ROUNDS = 1500
EARLY_STOPPING_ROUNDS = 30
CATBOOST_EARLY_STOPPING_ROUNDS = 50
LARGE_TABLE_ROWS = 100_000
GPBOOST_COVARIANCE_ROWS = 2_000


class FittedPeer(NamedTuple):
    predict: Callable[[pd.DataFrame], np.ndarray]  # takes the result of `convert_frame`
    fit_seconds: float


def convert_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """The peers take no dates, and CatBoost takes no missing category."""

    def convert_column(column: pd.Series) -> pd.Series:
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.cat.add_categories("(missing)").fillna("(missing)")
        return column.astype("int64") if column.dtype.kind == "M" else column

    return pd.DataFrame({f"x{index}": convert_column(column) for index, (_, column) in enumerate(frame.items())})


def select_validation_rows(split: Split) -> np.ndarray:
    """Return a mask of the training rows for early stopping: a random tenth, or the last of a forward split."""
    row_count = len(split.y_train)
    ranks = np.arange(row_count)[::-1] if split.is_forward else np.random.default_rng(0).permutation(row_count)
    return ranks < row_count // 10


def get_tree_settings(split: Split) -> dict:
    leaf_count, rate = (255, 0.1) if len(split.y_train) > LARGE_TABLE_ROWS else (63, 0.05)
    return {"num_leaves": leaf_count, "learning_rate": rate, "reg_lambda": 1, "verbose": -1}


def create_timeout_callback(timeout: float) -> Callable[[object], None]:
    deadline = time.perf_counter() + timeout

    def check_deadline(_: object) -> None:
        if time.perf_counter() > deadline:
            raise TimeoutError(f"The fit exceeded timeout={timeout} seconds")

    return check_deadline


def fit_lightgbm(
    split: Split, cores: int, timeout: float = inf, weights: np.ndarray | None = None, **parameters: object
) -> FittedPeer:
    import lightgbm

    X, y, is_validation = convert_frame(split.X_train), split.y_train, select_validation_rows(split)
    model_class = lightgbm.LGBMClassifier if split.class_count else lightgbm.LGBMRegressor
    model = model_class(n_estimators=MAX_ROUNDS, n_jobs=cores, **get_tree_settings(split) | parameters)
    arguments = {"eval_X": X[is_validation], "eval_y": y[is_validation]}
    if weights is not None:
        arguments |= {"sample_weight": weights[~is_validation], "eval_sample_weight": [weights[is_validation]]}
    callbacks = [lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False), create_timeout_callback(timeout)]
    _, seconds = time_call(model.fit, X[~is_validation], y[~is_validation], callbacks=callbacks, **arguments)
    return FittedPeer(getattr(model, split.prediction_method), seconds)


def fit_catboost(split: Split, cores: int, timeout: float = inf) -> FittedPeer:
    import catboost

    X, y, is_validation = convert_frame(split.X_train), split.y_train, select_validation_rows(split)
    model = (catboost.CatBoostClassifier if split.class_count else catboost.CatBoostRegressor)(
        cat_features=list(X.select_dtypes("category")), thread_count=cores, verbose=False, allow_writing_files=False
    )
    deadline = time.perf_counter() + timeout
    _, seconds = time_call(
        model.fit,
        X[~is_validation],
        y[~is_validation],
        eval_set=(X[is_validation], y[is_validation]),
        early_stopping_rounds=CATBOOST_EARLY_STOPPING_ROUNDS,
        # CatBoost wraps a callback's exception in its own, and stops if the callback returns False.
        callbacks=[SimpleNamespace(after_iteration=lambda _: time.perf_counter() <= deadline)],
    )
    if time.perf_counter() > deadline:
        raise TimeoutError(f"The fit exceeded timeout={timeout} seconds")
    return FittedPeer(getattr(model, split.prediction_method), seconds)


def fit_gpboost(split: Split, cores: int, timeout: float = inf) -> FittedPeer:
    """Boost trees beside a Vecchia Gaussian process on all features, which must be numeric.

    The covariance is estimated once, on a sample: estimating it in every round takes seconds a round.
    """
    import gpboost

    X, y = convert_frame(split.X_train).to_numpy(float), split.y_train
    is_validation, means, deviations = select_validation_rows(split), X.mean(axis=0), X.std(axis=0)
    X = (X - means) / deviations
    create_process = partial(
        gpboost.GPModel, cov_function="matern_ard", cov_fct_shape=0.5, gp_approx="vecchia", num_parallel_threads=cores
    )
    start_time, timeout_callback = time.perf_counter(), create_timeout_callback(timeout)
    sample = np.random.default_rng(0).permutation(len(y))[:GPBOOST_COVARIANCE_ROWS]
    sample_process = create_process(gp_coords=X[sample])
    sample_process.fit(y[sample] - y.mean())
    process = create_process(gp_coords=X[~is_validation])
    process.set_optim_params({"init_cov_pars": sample_process.get_cov_pars().to_numpy()[0]})
    process.set_prediction_data(gp_coords_pred=X[is_validation])
    training_set = gpboost.Dataset(X[~is_validation], y[~is_validation])
    booster = gpboost.train(
        get_tree_settings(split) | {"num_threads": cores, "metric": "mse"},
        training_set,
        MAX_ROUNDS,
        process,
        train_gp_model_cov_pars=False,
        valid_sets=gpboost.Dataset(X[is_validation], y[is_validation], reference=training_set),
        early_stopping_rounds=EARLY_STOPPING_ROUNDS,
        verbose_eval=False,
        callbacks=[timeout_callback],
    )

    def predict(frame: pd.DataFrame) -> np.ndarray:
        points = (frame.to_numpy(float) - means) / deviations
        return booster.predict(points, gp_coords_pred=points)["response_mean"]

    return FittedPeer(predict, time.perf_counter() - start_time)


PEERS = {"LightGBM": fit_lightgbm, "CatBoost": fit_catboost, "GPBoost": fit_gpboost}
