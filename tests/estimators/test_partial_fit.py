"""`partial_fit` gives exact regions, leaves earlier runs valid, and reports what it cannot learn."""

import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from faults.harness import force_worker_processes, run_script
from reference import compute_kernel_matrix
from scipy import sparse
from sklearn.metrics import r2_score

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load
from streamsvm.cli import main
from streamsvm.execution.journal import Journal
from streamsvm.model.tree import get_cell
from streamsvm.model.tree_traversal import compute_cell_distances
from streamsvm.training import fitting, refit, worker

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EXACT = {"loss": "squared_error", "kernel": "rbf", "C": 3.0, "gamma": 0.5, "scaling": None, "tol": 1e-6}


def make_rows(row_count, seed, low=-3.0, high=3.0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(low, high, (row_count, 2))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=row_count)


OLD, NEW, LATER = make_rows(900, 0), make_rows(150, 1, 1.5, 2.9), make_rows(30, 2, -2.9, -2)
QUERIES = make_rows(300, 3)[0]


def make_model(work_dir, estimator_class=StreamSVR, **overrides):
    return estimator_class(**{"region_size": 60, "n_jobs": 1, "work_dir": work_dir} | overrides)


def spy_on_training():
    return mock.patch.object(worker, "_train_record", wraps=worker._train_record)


def assert_same_predictions(actual, expected):
    np.testing.assert_array_equal(actual.predict(QUERIES), expected.predict(QUERIES))


@pytest.fixture(scope="module")
def expected_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("expected")).fit(*OLD).partial_fit(*NEW)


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
    points, distances = fitted.encoder.encode(X)[0], np.empty(len(X))
    expected, blend = np.zeros(len(QUERIES)), model.region_weights(QUERIES).toarray()
    for region, leaf in enumerate(fitted.forest.leaves):
        compute_cell_distances(*get_cell(fitted.forest, leaf), points, distances)
        owned_count = regions["n_owned"][region]
        rows = np.argsort(distances)[: owned_count + round(options["overlap"] * owned_count)]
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
    with spy_on_training() as spy:
        model.partial_fit(X, y)
    assert spy.call_count == is_covering.sum() + len(model.regions_) - region_count < region_count / 2
    np.testing.assert_array_equal(model.predict(distant), expected)
    assert model.provenance_["n_rows"] == 903


def test_earlier_runs_and_models_stay_valid(tmp_path, expected_model):
    model = make_model(tmp_path / "work").fit(*OLD)
    original = pickle.loads(pickle.dumps(model))
    model.partial_fit(*LATER).partial_fit(*NEW)
    with spy_on_training() as spy:
        assert_same_predictions(make_model(tmp_path / "work").fit(*OLD), original)
    assert spy.call_count == 0
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    assert_same_predictions(original.set_params(work_dir=moved).partial_fit(*NEW), expected_model)


def test_unfitted_estimator_is_fitted(tmp_path, expected_model):
    assert_same_predictions(make_model(tmp_path).partial_fit(*OLD).partial_fit(*NEW), expected_model)


def test_workers_do_not_change_the_result(tmp_path, expected_model):
    with ThreadPoolExecutor(2) as executor:
        model = make_model(tmp_path / "executor").fit(*OLD).set_params(executor=executor).partial_fit(*NEW)
    assert_same_predictions(model, expected_model)
    model = make_model(tmp_path / "processes").fit(*OLD)
    with force_worker_processes():
        assert_same_predictions(model.set_params(n_jobs=2).partial_fit(*NEW), expected_model)


def test_failure_at_each_commit_keeps_the_model_and_resumes(tmp_path, expected_model):
    model = make_model(tmp_path).fit(*OLD)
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
                model.partial_fit(*NEW)
            except KeyboardInterrupt:
                failure_count += 1
    assert failure_count > 3
    assert_same_predictions(model, expected_model)


def test_killed_update_resumes_after_load(tmp_path, expected_model):
    make_model(tmp_path / "work").fit(*OLD).save(tmp_path / "model.h5")
    np.savez(tmp_path / "new.npz", *NEW)
    code = """
from streamsvm import load
from streamsvm.training import refit_partition
refit_partition.sync_path = lambda path: os.kill(os.getpid(), signal.SIGKILL)
load("model.h5").set_params(work_dir="work").partial_fit(*np.load("new.npz").values())
"""
    with run_script(tmp_path, code) as child:
        assert child.wait(120) == -9
    model = load(tmp_path / "model.h5").set_params(work_dir=tmp_path / "work")
    assert_same_predictions(model.partial_fit(*NEW), expected_model)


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
    (path,) = tmp_path.glob("*/leaves.rows")
    path.write_bytes(b"\1\1" + path.read_bytes()[2:])
    with pytest.raises(ValueError, match="damaged or deleted"):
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
    with pytest.raises(ValueError, match=r"classes that the model was not fitted on: \['?7'?\]"):
        model.partial_fit(X[:1], np.array([7]).astype(classes.dtype))


def test_one_class_model_scores_new_rows_at_its_boundary_or_above(tmp_path):
    model, X = make_model(tmp_path, StreamOneClassSVM).fit(OLD[0]), make_rows(300, 4, 5, 7)[0]
    assert model.score_samples(X).max() < 0.5
    assert np.quantile(model.partial_fit(X).score_samples(X), model.nu) > 0.99


@pytest.mark.parametrize("direction", [1, -1])
def test_rows_beyond_the_training_range_are_learned(tmp_path, direction):
    days = np.arange(1500.0)
    X, y = np.column_stack([direction * days, days % 7]), np.sin(days / 40) + (days % 7 > 4)
    model = make_model(tmp_path, base_model=None, region_size=200).fit(X[:900], y[:900])
    for start in range(900, 1500, 200):
        model.partial_fit(X[start : start + 200 : 2], y[start : start + 200 : 2])
    model.save(tmp_path / "model.h5")
    np.testing.assert_allclose(load(tmp_path / "model.h5").predict(X[1:-10:2]), y[1:-10:2], atol=0.15)
    with pytest.warns(UserWarning, match="farther from its training range"):
        model.partial_fit([[direction * 1e9, 0]], [0.0])


def test_values_that_the_encoder_cannot_express_give_warnings(tmp_path):
    frame = pd.DataFrame({"a": OLD[0][:, 0], "shop": np.where(OLD[0][:, 1] > 0, "north", "south")})
    model = make_model(tmp_path).fit(frame, OLD[1])
    model.partial_fit(pd.DataFrame({"a": [0.0, 1.0], "shop": ["north", None]}), [1.0, 2.0])
    with pytest.warns(UserWarning, match="'shop' has categories .* such as 'west'"):
        model.partial_fit(pd.DataFrame({"a": [0.0, 1.0], "shop": ["north", "west"]}), [1.0, 3.0])
    with pytest.warns(UserWarning, match="'a' has missing values"):
        model.partial_fit(pd.DataFrame({"a": [np.nan], "shop": ["north"]}), [1.0])
    with pytest.warns(UserWarning, match="more than doubled the 900 rows"):
        model.partial_fit(frame, OLD[1] + 1)


@pytest.fixture(scope="module")
def steps():
    """A target which trees fit, and kernels do not."""
    X = np.random.default_rng(0).uniform(-3, 3, (3000, 6))
    return X, (np.floor(2 * X) % 2).sum(axis=1)


def test_base_model_that_predicts_alone_is_fitted_again(tmp_path, steps):
    (X, y), options = steps, {"region_size": "auto", "effort": "fast"}
    model, is_new = make_model(tmp_path, **options), X[:, 0] > 2.5
    assert model.fit(X[~is_new], y[~is_new]).regions_["base_model_only"].all()
    previous_score, new_y = model.validation_score_, y[is_new] + 4
    model.partial_fit(X[is_new][:200], new_y[:200]).save(tmp_path / "model.h5")
    assert np.abs(load(tmp_path / "model.h5").predict(X[is_new][200:]) - new_y[200:]).mean() < 0.5
    assert model.score(X[~is_new], y[~is_new]) > 0.9 and model.validation_score_ != previous_score
    assert model.partial_fit(X[is_new][200:], new_y[200:]).regions_["n_owned"].sum() == len(X)


def test_base_model_stays_where_the_regions_outweigh_it_and_few_rows_are_new(tmp_path, steps):
    X, y = steps[0], steps[1] + 3 * np.sin(steps[0][:, :3].sum(axis=1))
    model = make_model(tmp_path, region_size="auto", effort="fast").fit(X, y)
    score = model.validation_score_
    with pytest.warns(UserWarning, match="does not update the base model"):
        assert model.partial_fit(X[:50] + np.eye(6)[0], y[:50]).validation_score_ == score
    assert model.partial_fit(X[:400] + 1e-3, y[:400]).validation_score_ != score


def test_several_targets_equal_separate_updates(tmp_path):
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
    assert model.validation_score_ == score


def test_wide_sparse_rows_are_added_with_a_warning(tmp_path):
    X = sparse.random_array((400, 20_000), density=0.002, format="csr", rng=0)
    y = X @ np.random.default_rng(0).normal(size=20_000)
    model = make_model(tmp_path, region_size=200, base_model=None, effort="fast").fit(X[:300], y[:300])
    with pytest.warns(UserWarning, match="keeps the projection"):
        model.partial_fit(X[300:], y[300:])
    np.testing.assert_array_equal(np.unique(model.apply(X)), np.arange(len(model.regions_)))
    assert model.regions_["n_owned"].sum() == 400


def test_documented_example_tracks_the_level_shift(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "updates.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables := {})
    assert variables["errors"][-1] < variables["errors"][0] / 2


def test_interrupted_update_that_tunes_again_resumes_from_its_tuning(tmp_path, steps):
    (X, y), options = steps, {"region_size": "auto", "effort": "fast"}
    expected, model = (make_model(tmp_path / name, **options).fit(X[:1000], y[:1000]) for name in "ab")
    previous, new_rows = model.predict(X), (X[1000:1500], y[1000:1500])
    with mock.patch.object(refit, "train_regions", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.partial_fit(*new_rows)
    np.testing.assert_array_equal(model.predict(X), previous)
    with mock.patch.object(fitting, "tune_model", side_effect=AssertionError("the checkpoint was not used")):
        model.partial_fit(*new_rows)
    np.testing.assert_array_equal(model.predict(X), expected.partial_fit(*new_rows).predict(X))
    assert model.score(X[1500:], y[1500:]) > r2_score(y[1500:], previous[1500:])
