"""With lowered thresholds, a few thousand rows take the path of millions. Every option gives one result on it."""

from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from faults.harness import (
    PicklingExecutor,
    assert_single_commits,
    call_after_stages,
    force_worker_processes,
    interrupt_after_stage,
    lower_thresholds,
)
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load_predictor, open_source
from streamsvm.training import partition_stage, samples, shared_stages

FEATURES = ["a", "b", "hour", "shop"]


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform([-3, -3, 0], [3, 3, 24], (row_count, 3)), columns=FEATURES[:3])
    shops, noise = rng.integers(12, size=row_count), rng.normal(0, 0.1, row_count)
    table["mean"] = np.sin(table.a + table.b) + 0.3 * table.b + 0.5 * np.cos(table.hour * np.pi / 12) + shops % 3 / 4
    return table.assign(
        shop=[f"shop {code}" for code in shops],
        y=table["mean"] + noise,
        noise=noise,
        size=np.exp(table["mean"] + noise),
        label=np.array(["low", "middle", "high"])[np.digitize(table["mean"] + noise, [-0.3, 0.7])],
        event_weight=rng.choice([-1.0, 1.0], row_count, p=[0.1, 0.9]),
        site=np.arange(row_count) % 40,
    )


TABLE, HOLDOUT = make_table(5000, 0), make_table(400, 1)
VALIDATION = {"X_val": HOLDOUT[FEATURES], "y_val": HOLDOUT.y}
FastSVR, FastSVC = partial(StreamSVR, effort="fast"), partial(StreamSVC, effort="fast")
CASES = {  # the estimator, and the arguments of fit
    "default": (StreamSVR, {"y": "y"}),
    "base model alone": (StreamSVR, {"y": "noise"}),
    "groups": (FastSVR, {"y": "y", "groups": "site"}),
    "multi-output": (FastSVR, {"y": ["y", "size"]}),
    "X_val": (FastSVR, {"y": "y", **VALIDATION}),
    "refit": (FastSVR, {"y": "y", "refit": True, **VALIDATION}),
    "poisson": (partial(FastSVR, "poisson", region_size=100, overlap=0.5), {"y": "size"}),
    "negative weights": (FastSVC, {"y": "label", "sample_weight": "event_weight"}),
    "constraint and period": (
        partial(FastSVR, monotonic_cst={"a": 1}, region_size=200, periodic_features={"hour": 24}),
        {"y": "y"},
    ),
    "coordinates": (partial(FastSVR, coordinates=("hour", "a")), {"y": "y"}),
    "one-class": (partial(StreamOneClassSVM, region_size=100), {}),
}


@pytest.fixture(autouse=True)
def use_low_thresholds():
    with lower_thresholds():
        yield


def compute_outputs(model):
    X = HOLDOUT[FEATURES]
    if isinstance(model, StreamSVR):
        return np.append(model.predict(X), model.predict_interval(X)).tobytes()
    return model.decision_function(X).tobytes()


def test_every_threshold_is_exceeded_and_the_model_is_as_accurate_as_boosting_on_all_rows(tmp_path):
    def spy_on_function(module, name):
        return mock.patch.object(module, name, wraps=getattr(module, name))

    with (
        spy_on_function(samples, "draw_dense_sample") as draw_dense_sample,
        spy_on_function(shared_stages, "fit_base_models") as fit_base_models,
        spy_on_function(partition_stage, "graft_leaves") as graft_leaves,
    ):
        model = StreamSVR(region_size=200, work_dir=tmp_path).fit(TABLE[FEATURES], TABLE.y)
    assert len(list(tmp_path.rglob("*.chunk"))) > 3 and draw_dense_sample.call_count == 1
    assert len(fit_base_models.call_args.args[0].bins) < len(TABLE) / 2 and len(graft_leaves.call_args.args[1]) > 3
    assert model.regions_["n_owned"].sum() == len(TABLE)
    X, X_test = (table[FEATURES].astype({"shop": "category"}) for table in (TABLE, HOLDOUT))
    boosting = HistGradientBoostingRegressor(random_state=0).fit(X, TABLE.y)
    error, boosting_error = (root_mean_squared_error(HOLDOUT["mean"], one.predict(X_test)) for one in (model, boosting))
    assert error < boosting_error


@pytest.mark.parametrize("case", CASES)
def test_workers_budget_executor_and_interruptions_change_no_bit(tmp_path, case):
    (create_estimator, arguments), stages = CASES[case], []
    TABLE.to_parquet(path := tmp_path / "table.parquet", row_group_size=700)

    def fit_file(**resources):
        return create_estimator(**{"n_jobs": 1} | resources).fit(open_source(path, columns=FEATURES), **arguments)

    columns = {name: TABLE[value] if isinstance(value, str | list) else value for name, value in arguments.items()}
    with call_after_stages(stages.append):
        model = create_estimator(n_jobs=1).fit(TABLE[FEATURES], **columns)
    assert model.regions_["base_model_only"].all() == (case == "base model alone")
    expected = compute_outputs(model)
    with PicklingExecutor() as executor:
        assert compute_outputs(fit_file(executor=executor, work_dir=tmp_path / "shared")) == expected
    for index, stage in enumerate(stages):
        with interrupt_after_stage(stage):
            fit_file(work_dir=tmp_path / "resumed", n_jobs=1 + index % 3, memory_budget=f"{700 + 500 * index}MiB")
    (model := fit_file(work_dir=tmp_path / "resumed")).save(tmp_path / "model.h5")
    assert compute_outputs(model) == expected
    assert_single_commits(tmp_path / "resumed")
    np.testing.assert_array_equal(load_predictor(tmp_path / "model.h5").predict(HOLDOUT), model.predict(HOLDOUT))
    if case in ("default", "base model alone"):
        with force_worker_processes():
            assert compute_outputs(fit_file(n_jobs=2, memory_budget="2GiB")) == expected
