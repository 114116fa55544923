"""`partial_fit` gives exact regions, leaves earlier runs valid, and is as accurate as a fit on all rows."""

import pickle
import re
import shutil
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from faults.harness import (
    BASE_MODEL_ALONE,
    PicklingExecutor,
    assert_single_commits,
    call_after_stages,
    count_trained_regions,
    force_worker_processes,
    make_data,
    run_script,
)
from reference import compute_kernel_matrix
from sklearn.metrics import root_mean_squared_error

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load
from streamsvm.cli import main
from streamsvm.execution.journal import Journal
from streamsvm.model.tree import get_cell
from streamsvm.model.tree_traversal import compute_cell_distances

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EXACT = {"loss": "squared_error", "kernel": "rbf", "C": 3.0, "gamma": 0.5, "scaling": None, "tol": 1e-6}


def make_rows(row_count, seed, low=-3.0, high=3.0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(low, high, (row_count, 2))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=row_count)


OLD, NEW, LATER = make_rows(900, 0), make_rows(150, 1, 1.5, 2.9), make_rows(30, 2, -2.9, -2)
FEW = make_rows(12, 5, -2.9, -2)  # too few to require all stages
QUERIES = make_rows(300, 3)[0]


def make_model(work_dir, estimator_class=StreamSVR, **overrides):
    return estimator_class(**{"region_size": 60, "n_jobs": 1, "work_dir": work_dir} | overrides)


def assert_same_predictions(actual, expected):
    np.testing.assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("original")).fit(*OLD)


def copy_model(model, work_dir):
    shutil.copytree(model.work_dir, work_dir, dirs_exist_ok=True)
    return pickle.loads(pickle.dumps(model)).set_params(work_dir=work_dir, n_jobs=1)


@pytest.fixture(scope="module", params=[NEW, FEW], ids=["all stages", "regions only"])
def update(request, original, tmp_path_factory):
    """New rows, and the model that they give."""
    stages = []
    with call_after_stages(stages.append):
        model = copy_model(original, tmp_path_factory.mktemp("updated")).partial_fit(*request.param)
    assert ("metric" in stages) == (request.param is NEW)
    return request.param, model


@pytest.mark.parametrize(
    "options",
    [{"overlap": 0}, {"overlap": 0.5}, {"overlap": 0.5, "regions": "voronoi"}, {"overlap": 0, "n_partitions": 2}],
    ids=str,
)
def test_predictions_equal_a_direct_solve_of_each_region(tmp_path, options):
    model = make_model(tmp_path, blend="average", **EXACT, **options).fit(*OLD)
    weights = np.random.default_rng(0).uniform(0.5, 5, len(NEW[1]))
    model.partial_fit(*NEW, sample_weight=weights).partial_fit(*LATER)
    X, y = map(np.concatenate, zip(OLD, NEW, LATER, strict=True))
    weights = np.concatenate([np.ones(len(OLD[1])), weights, np.ones(len(LATER[1]))])
    regions, fitted = model.regions_, model._fitted_predictor.model
    assert regions["n_owned"].max() <= 60
    np.testing.assert_array_equal(regions["n_owned"], np.bincount(model.apply(X).ravel()))
    points, distances, forest = fitted.encoder.encode_rows(X), np.empty(len(X)), fitted.regions.forest
    expected, blend = np.zeros(len(QUERIES)), model.region_weights(QUERIES).toarray()
    for region, leaf in enumerate(forest.leaves):
        cell = get_cell(forest, leaf)
        compute_cell_distances(cell.nodes, cell.directions, np.arange(len(cell.sides)), cell.sides, points, distances)
        owned_count = regions["n_owned"][region]
        rows = np.argsort(distances)[: owned_count + round(options["overlap"] * max(owned_count, 15))]
        gram = compute_kernel_matrix("rbf", 0.5, X[rows], X[rows])
        alpha = np.linalg.solve(gram + np.diag(1 / (2 * 3.0 * weights[rows])), y[rows])
        expected += blend[:, region] * (compute_kernel_matrix("rbf", 0.5, QUERIES, X[rows]) @ alpha)
    np.testing.assert_allclose(model.predict(QUERIES), expected, atol=3e-3)


def test_only_regions_that_cover_a_new_row_are_retrained(tmp_path):
    model = make_model(tmp_path, region_size=100, overlap=0.5).fit(*OLD)
    X, y = LATER[0][:3], LATER[1][:3]
    is_covering, region_count = model.region_weights(X).toarray().any(axis=0), len(model.regions_)
    distant = QUERIES[(QUERIES > 1).all(axis=1)]
    expected = model.predict(distant)
    with count_trained_regions() as trained:
        model.partial_fit(X, y)
    assert trained.call_count == is_covering.sum() + len(model.regions_) - region_count < region_count / 2
    np.testing.assert_array_equal(model.predict(distant), expected)
    assert model.provenance_["n_rows"] == 903


def test_earlier_runs_and_models_stay_valid(tmp_path, original, update):
    copy_model(original, tmp_path / "work").partial_fit(*LATER).partial_fit(*update[0])
    with count_trained_regions() as trained:
        assert_same_predictions(model := make_model(tmp_path / "work").fit(*OLD), original)
    assert trained.call_count == 0
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    assert_same_predictions(model.set_params(work_dir=moved).partial_fit(*update[0]), update[1])


def test_unfitted_estimator_is_fitted_and_all_stages_give_the_fit_on_all_rows(tmp_path):
    expected = make_model(None).fit(*map(np.concatenate, zip(OLD, NEW, strict=True)))
    assert_same_predictions(make_model(tmp_path).partial_fit(*OLD).partial_fit(*NEW), expected)


def test_workers_do_not_change_the_result(tmp_path, original, update):
    rows, expected = update
    with PicklingExecutor() as executor:
        model = copy_model(original, tmp_path / "executor").set_params(executor=executor).partial_fit(*rows)
    assert_same_predictions(model, expected)
    with force_worker_processes():
        model = copy_model(original, tmp_path / "processes").set_params(n_jobs=2).partial_fit(*rows)
    assert_same_predictions(model, expected)


def test_failure_at_each_commit_keeps_the_model_and_resumes(tmp_path, original, update):
    model = copy_model(original, tmp_path)
    expected, append, failure_count = model.predict(QUERIES), Journal.append, 0

    def append_once(journal, *arguments, **options):
        if patched.call_count > 1:
            raise KeyboardInterrupt
        return append(journal, *arguments, **options)

    while model.provenance_["n_rows"] == 900:
        np.testing.assert_array_equal(model.predict(QUERIES), expected)
        assert failure_count < 40
        with mock.patch.object(Journal, "append", autospec=True, side_effect=append_once) as patched:
            try:
                model.partial_fit(*update[0])
            except KeyboardInterrupt:
                failure_count += 1
    assert failure_count > 3
    assert_same_predictions(model, update[1])
    assert_single_commits(tmp_path)


def test_killed_update_resumes_after_load(tmp_path, original, update):
    copy_model(original, tmp_path / "work").save(tmp_path / "model.h5")
    np.savez(tmp_path / "new.npz", *update[0])
    code = """
from streamsvm import load
with call_after_stages(lambda stage: stage == "partition" and os.kill(os.getpid(), signal.SIGKILL)):
    load("model.h5").set_params(work_dir="work").partial_fit(*np.load("new.npz").values())
"""
    with run_script(tmp_path, code) as child:
        assert child.wait(120) == -9
    model = load(tmp_path / "model.h5").set_params(work_dir=tmp_path / "work")
    assert_same_predictions(model.partial_fit(*update[0]), update[1])
    assert_single_commits(tmp_path / "work")


def test_command_line_updates_in_place_and_never_adds_rows_twice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frames = [pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "value": y}) for X, y in (OLD, NEW)]
    frames[0].to_parquet("old.parquet")
    frames[1][["value", "b", "a"]].to_csv("new.csv", index=False)
    fit = ["fit", "old.parquet", "--regress", "--y", "value", "--region-size", "60", "--work-dir", "work"]
    update = ["update", "model.h5", "new.csv", "-q", "-o", "model.h5"]
    assert main([*fit, "-q", "-o", "model.h5"]) == 0
    assert main(update) == 1
    assert "--work-dir" in capsys.readouterr().err
    assert main([*update, "--work-dir", "work"]) == 0
    expected = make_model("other").fit(frames[0], "value").partial_fit(frames[1])
    assert_same_predictions(load("model.h5"), expected)
    with pytest.warns(UserWarning, match="already holds exactly these rows"):
        repeated = load("model.h5").set_params(work_dir="work").partial_fit("new.csv")
    assert repeated.provenance_["n_rows"] == 1050


def test_missing_foreign_or_damaged_work_dir_is_an_error(tmp_path):
    model = make_model(None).fit(*OLD)
    with pytest.raises(AttributeError, match="work_dir is None"):
        model.partial_fit(*NEW)
    make_model(tmp_path / "work", random_state=1).fit(*OLD)
    for name in "work", "missing":
        with pytest.raises(ValueError, match="does not hold the training rows of this model"):
            model.set_params(work_dir=tmp_path / name).partial_fit(*NEW)
    shutil.rmtree(tmp_path / "work")
    model = make_model(tmp_path).fit(*OLD)
    (path,) = tmp_path.glob("*/*.chunk")
    path.write_bytes(b"\1\1" + path.read_bytes()[2:])
    with pytest.raises(ValueError, match="lost or damaged"):
        model.partial_fit(*NEW)
    assert model.fit(*OLD).partial_fit(*NEW).provenance_["n_rows"] == 1050


def test_changed_parameter_and_invalid_rows_are_errors(tmp_path):
    model = make_model(tmp_path, loss="poisson", random_state=None).fit(OLD[0], np.exp(OLD[1] / 4).round())
    with pytest.raises(ValueError, match="requires targets of 0 or more"):
        model.partial_fit(NEW[0], -NEW[1])
    with pytest.raises(ValueError, match="expecting 2 features"):
        model.partial_fit(NEW[0][:, :1], NEW[1])
    assert model.partial_fit(NEW[0], 0 * NEW[1]).provenance_["n_rows"] == 1050
    with pytest.raises(ValueError, match=r"C=5, but the model was fitted with 'auto'"):
        model.set_params(C=5).partial_fit(*NEW)


def test_negative_targets_remove_the_lower_bound(tmp_path):
    model = make_model(tmp_path).fit(OLD[0], OLD[1] + 5)
    assert model.partial_fit(LATER[0], np.full(30, -20.0), 100).predict(LATER[0]).mean() < -5


@pytest.mark.parametrize("classes", [np.array(["a", "b", "c"]), np.array([3, 5, 9])], ids=str)
def test_batch_of_one_class_is_learned_and_a_new_class_is_an_error(tmp_path, classes):
    model = make_model(tmp_path, StreamSVC).fit(OLD[0], classes[np.digitize(OLD[1], [-1, 1])])
    X = make_rows(200, 4, -2.9, -2)[0]
    assert np.mean(model.predict(X) == classes[0]) > 0.95  # one edge of this square touches the next class
    assert np.mean(model.partial_fit(X, np.repeat(classes[2], 200)).predict(X) == classes[2]) > 0.9
    with pytest.raises(ValueError, match=r"label '?7'? .* Declare it in classes="):
        model.partial_fit(X[:1], np.array([7]).astype(classes.dtype))


@pytest.mark.parametrize(("row_count", "min_score"), [(40, 0.9), (300, 0.99)], ids=["regions only", "all stages"])
def test_one_class_model_learns_a_new_cluster_and_keeps_its_outlier_fraction(tmp_path, row_count, min_score):
    model, X = make_model(tmp_path, StreamOneClassSVM).fit(OLD[0]), make_rows(row_count, 4, 5, 7)[0]
    assert model.score_samples(X).max() < 0.5
    assert np.quantile(model.partial_fit(X).score_samples(X), model.nu) > min_score
    assert np.mean(model.predict(np.vstack([OLD[0], X])) == -1) == pytest.approx(model.nu, abs=0.005)


@pytest.mark.parametrize("direction", [1, -1])
def test_rows_beyond_the_training_range_are_learned(tmp_path, direction):
    days = np.arange(1500.0)
    X, y = np.column_stack([direction * days, days % 7]), np.sin(days / 40) + (days % 7 > 4)
    model = make_model(tmp_path, base_model=None, region_size=200).fit(X[:900], y[:900])
    for start in range(900, 1500, 200):
        model.partial_fit(X[start : start + 200 : 2], y[start : start + 200 : 2])
    model.save(tmp_path / "model.h5")
    np.testing.assert_allclose(load(tmp_path / "model.h5").predict(X[1:-10:2]), y[1:-10:2], atol=0.15)
    model.partial_fit([[direction * 1e9, 0]], [0.0])
    np.testing.assert_allclose(model.predict(X[1:-10:2]), y[1:-10:2], atol=0.15)


@pytest.mark.parametrize("change", ["category", "missing value", "range", "relevant feature"])
def test_few_rows_of_a_new_kind_are_learned_as_by_a_fit_on_all_rows(tmp_path, change):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.random(1300), "b": rng.random(1300), "shop": rng.choice(["north", "south"], 1300)})
    y, is_new = 2 * X.a + (X.shop == "north") + rng.normal(0, 0.1, 1300), X.index >= 1000
    y[is_new] += 6 * X.b[is_new] if change == "relevant feature" else 4
    column, values = {"category": ("shop", "east"), "missing value": ("b", np.nan)}.get(change, ("a", X.a + 2))
    X.loc[is_new, column] = values
    StreamSVR(work_dir=tmp_path).fit(X[:1000], y[:1000]).save(tmp_path / "model.h5")
    model = load(tmp_path / "model.h5").set_params(work_dir=tmp_path).partial_fit(X[1000:1045], y[1000:1045])
    warnings.filterwarnings("ignore", ".*counts as missing")  # as it is in every new row
    error, expected_error = (
        root_mean_squared_error(y[1045:], one.predict(X[1045:])) for one in (model, StreamSVR().fit(X[:1045], y[:1045]))
    )
    assert error <= 1.05 * expected_error < 1.5


def test_one_gross_outlier_changes_the_loss_and_no_prediction_much(tmp_path, original):
    model = copy_model(original, tmp_path)
    with pytest.warns(UserWarning, match="gross outliers"):
        model.partial_fit(FEW[0], np.append(FEW[1][:-1], -3e8))
    assert model.loss_ == "huber"
    assert root_mean_squared_error(original.predict(QUERIES), model.predict(QUERIES)) < 0.1


def test_declared_class_is_learned_when_its_rows_arrive(tmp_path):
    labels, classes = np.where(OLD[1] > 0, "high", "low"), ["high", "low", "extra"]
    model, X = StreamSVC(work_dir=tmp_path).partial_fit(OLD[0], labels, classes=classes), make_rows(140, 4, 4, 5)[0]
    assert model.classes_.tolist() == sorted(classes) and model.predict_proba(QUERIES)[:, 0].mean() < 0.005
    assert model.partial_fit(X[:40], ["extra"] * 40, classes=classes).score(X[40:], ["extra"] * 100) > 0.95
    assert model.score(OLD[0], labels) > 0.95
    with pytest.raises(ValueError, match="differs from the model's classes"):
        model.partial_fit(X[:2], labels[:2], classes=["high", "low"])


def test_first_batch_may_hold_one_of_the_declared_classes(tmp_path):
    (X, y), model = OLD, StreamSVC(work_dir=tmp_path)
    assert model.partial_fit(X[y > 0], np.ones(np.sum(y > 0), int), classes=[0, 1]).predict(QUERIES).all()
    assert model.partial_fit(X[y <= 0], np.zeros(np.sum(y <= 0), int)).score(X, y > 0) > 0.95


def test_groups_of_an_update_are_held_out_whole(tmp_path):
    rng = np.random.default_rng(0)
    groups = np.append(np.arange(2400) // 12, 200 + np.arange(3000))
    X = np.column_stack([rng.normal(size=(3200, 2))[groups], rng.normal(size=len(groups))])
    y = 2 * X[:, 2] + rng.normal(size=3200)[groups] + rng.normal(0, 0.1, len(X))
    model = StreamSVR(work_dir=tmp_path).fit(X[:600], y[:600], groups=groups[:600])
    lower, upper = model.partial_fit(X[600:2400], y[600:2400], groups=groups[600:2400]).predict_interval(X[2400:]).T
    assert np.mean((lower <= y[2400:]) & (y[2400:] <= upper)) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("has_drift", [False, True])
def test_sequence_of_updates_has_the_error_of_a_fit_on_all_rows_and_calibrated_intervals(tmp_path, has_drift):
    def make_period(row_count, period, seed):
        rng = np.random.default_rng([period, seed])
        X = np.column_stack([rng.uniform(-3, 3, (row_count, 2)), np.full(row_count, period) * has_drift])
        return X, np.sin(2 * X[:, 0]) + (1 + X[:, 2] / 20) * X[:, 1] + rng.normal(0, 0.3 + X[:, 2] / 100)

    batch_rows = 500 if has_drift else 30  # fewer rows could not measure a new coverage to 0.03
    batches = [make_period(batch_rows if period else 1400, period, 0) for period in range(7)]
    model, (X_test, y_test) = StreamSVR(work_dir=tmp_path), make_period(4000, 6, 1)
    for batch in batches:
        model.partial_fit(*batch)
    expected = StreamSVR().fit(*map(np.concatenate, zip(*batches, strict=True)))
    error, expected_error = (root_mean_squared_error(y_test, one.predict(X_test)) for one in (model, expected))
    lower, upper = model.predict_interval(X_test).T
    assert error < 1.05 * expected_error
    assert np.mean((lower <= y_test) & (y_test <= upper)) == pytest.approx(0.9, abs=0.03)


def test_base_model_that_predicts_alone_is_fitted_again(tmp_path):
    (X, y), model = make_data(BASE_MODEL_ALONE), StreamSVR(work_dir=tmp_path)
    assert model.fit(X, y).regions_["base_model_only"].all()
    assert model.partial_fit(X[:2], y[:2]).regions_["n_owned"].sum() == len(X) + 2
    previous, X_new = model.predict(X), X + np.array([20, 0, 0])
    model.partial_fit(X_new[:25], np.full(25, 8.0)).save(tmp_path / "model.h5")
    expected = StreamSVR().fit(np.vstack([X, X[:2], X_new[:25]]), np.concatenate([y, y[:2], np.full(25, 8.0)]))
    error, expected_error = (
        np.abs(one.predict(X_new[25:]) - 8).mean() for one in (load(tmp_path / "model.h5"), expected)
    )
    assert error <= 1.05 * expected_error < 1
    assert root_mean_squared_error(previous, model.predict(X)) < 0.3


def test_multi_output_updates_equal_separate_updates(tmp_path):
    targets, new_targets = (np.column_stack([y, np.cos(X[:, 0])]) for X, y in (OLD, NEW))
    options = EXACT | {"region_size": 2000}
    model = make_model(tmp_path, **options).fit(OLD[0], targets).partial_fit(NEW[0], new_targets)
    for index, actual in enumerate(model.predict(QUERIES).T):
        expected = make_model(None, **options).fit(
            np.vstack([OLD[0], NEW[0]]), np.vstack([targets, new_targets])[:, index]
        )
        np.testing.assert_allclose(actual, expected.predict(QUERIES), atol=3e-3)
    model = make_model(tmp_path).fit(OLD[0], targets + 5).partial_fit(NEW[0], new_targets * [0, 1] - [20, 0], 100)
    assert model.predict(NEW[0])[:, 0].mean() < -5


def test_model_with_groups_and_validation_rows_is_updated(tmp_path):
    model = make_model(tmp_path, base_model=None).fit(
        *OLD, groups=np.arange(900) // 10, X_val=LATER[0].repeat(2, 0), y_val=LATER[1].repeat(2)
    )
    previous, score = model.predict(NEW[0]), model.validation_score_
    assert (model.partial_fit(NEW[0], NEW[1] + 2).predict(NEW[0]) - previous).mean() > 1
    assert score != model.validation_score_ > 0 and model.provenance_["n_rows"] == 1050


def test_documented_example_tracks_the_level_shift(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "updates.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables := {})
    assert variables["errors"][-1] < variables["errors"][0] / 2
