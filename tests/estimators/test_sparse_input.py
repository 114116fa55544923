import pickle
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from faults.harness import assert_single_commits, interrupt_after_stage, lower_thresholds
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import RidgeCV
from sklearn.svm import LinearSVC

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, diagnostics, load, load_predictor, open_source
from streamsvm.cli import main

COLUMN_COUNT = 12_000
OPTIONS = {"effort": "fast", "verbose": False}


def make_documents(row_count, seed, column_count=COLUMN_COUNT):
    """Return word counts with Zipf's frequencies, and a linear function of them."""
    frequencies = 1 / np.arange(1, 1001)
    words = np.random.default_rng(seed).choice(1000, (row_count, 20), p=frequencies / frequencies.sum())
    columns = (column_count - 1 - words * (column_count // 1000)).astype(np.int32)
    rows = np.repeat(np.arange(row_count, dtype=np.int32), 20)
    X = sparse.csr_array((np.ones(words.size), (rows, columns.ravel())), (row_count, column_count))
    values = np.random.default_rng(0).normal(size=1000)[words].sum(axis=1)
    return X, values - np.median(values)


X_TRAIN, VALUES_TRAIN = make_documents(1500, 1)
X_TEST, VALUES_TEST = make_documents(1000, 2)
Y_TRAIN, Y_TEST = (VALUES_TRAIN > 0).astype(int), (VALUES_TEST > 0).astype(int)


@pytest.fixture(scope="module")
def classifier():
    return StreamSVC(**OPTIONS).fit(X_TRAIN, Y_TRAIN)


def write_libsvm(path, X, y):
    dump_svmlight_file(X, y, str(path), zero_based=False)
    return path


def write_anndata(path, X, y, columns=np.s_[:]):
    obs = pd.DataFrame({"label": y}, index=np.arange(len(y)).astype(str))
    names = np.char.add("word", np.arange(X.shape[1]).astype(str))
    anndata.AnnData(X[:, columns], obs, pd.DataFrame(index=names[columns])).write_h5ad(path)
    return path


def test_narrow_sparse_data_gives_the_dense_model():
    X = sparse.random_array((300, 6), density=0.4, rng=0)
    y = np.sin(X @ np.arange(6))
    expected = StreamSVR(**OPTIONS).fit(X.toarray(), y).predict(X.toarray())
    assert_array_equal(StreamSVR(**OPTIONS).fit(X, y).predict(X), expected)


def test_classifier_is_as_accurate_as_a_linear_svm(classifier):
    expected = LinearSVC(C=0.1).fit(X_TRAIN, Y_TRAIN).score(X_TEST, Y_TEST)
    assert classifier.score(X_TEST, Y_TEST) > expected - 0.02


def test_regressor_is_as_accurate_as_ridge_and_has_valid_intervals():
    model = StreamSVR(loss="squared_error", **OPTIONS).fit(X_TRAIN, VALUES_TRAIN)
    expected = RidgeCV(cv=3).fit(X_TRAIN, VALUES_TRAIN).score(X_TEST, VALUES_TEST)
    assert model.score(X_TEST, VALUES_TEST) > expected - 0.03
    lower, upper = model.predict_interval(X_TEST, 0.8).T
    # Calibration sees the scores of single folds, which are less accurate than their mean, so intervals are wide.
    assert 0.78 < np.mean((lower <= VALUES_TEST) & (upper >= VALUES_TEST)) < 0.93


@pytest.mark.parametrize("sample_values", [20_000, 1 << 21])
def test_training_scores_do_not_reveal_the_targets_of_a_group(sample_values, monkeypatch):
    """Each row occurs twice, with a random label."""
    monkeypatch.setattr("streamsvm.preprocessing.projection_fitting._MAX_SAMPLE_VALUES", sample_values)
    y = np.tile(np.random.default_rng(0).integers(2, size=1500), 2)
    model = StreamSVC(**OPTIONS).fit(sparse.vstack([X_TRAIN, X_TRAIN]), y, groups=np.arange(3000) % 1500)
    assert model.validation_score_ == pytest.approx(np.log(2), abs=0.01)
    assert np.abs(model.predict_proba(X_TEST) - 0.5).mean() < 0.05


def test_projection_is_the_stated_product(classifier):
    columns, weights, offsets, factors, _, copied = projection = classifier._fitted_predictor.model.schema.projection
    expected = np.c_[(X_TEST[:, columns].toarray() * factors) @ weights + offsets, X_TEST[:, copied].toarray()]
    assert_allclose(projection.project_rows(X_TEST), expected, atol=1e-9)


@pytest.mark.parametrize(("y", "reference"), [(Y_TRAIN, LinearSVC(C=0.1)), (VALUES_TRAIN, RidgeCV(cv=3))])
def test_scores_use_the_rows_outside_the_sample_whatever_the_chunking(y, reference, monkeypatch):
    monkeypatch.setattr("streamsvm.preprocessing.projection_fitting._MAX_SAMPLE_VALUES", 12_000)
    estimator_class, results = StreamSVC if y is Y_TRAIN else StreamSVR, []
    for batch_values in 3000, 1 << 20:
        monkeypatch.setattr("streamsvm.io.sparse.MAX_BATCH_VALUES", batch_values)
        with lower_thresholds(sample_rows=600, base_model_rows=800):
            model = estimator_class(**OPTIONS).fit(open_source(X_TRAIN, y=y))
        projection = model._fitted_predictor.model.schema.projection
        scores = projection.project_rows(X_TEST)[:, 0]
        results.append((model.provenance_["data_hash"], scores.tolist(), model.predict(X_TEST).tolist()))
    assert results[0] == results[1]
    reference.fit(X_TRAIN[:, projection.columns], y)
    expected = np.corrcoef(X_TEST[:, projection.columns] @ reference.coef_.ravel(), VALUES_TEST)[0, 1]
    assert np.corrcoef(scores, VALUES_TEST)[0, 1] > expected - 0.02


def test_files_give_the_model_of_the_array(classifier, tmp_path):
    expected = classifier.decision_function(X_TEST)
    model = StreamSVC(**OPTIONS).fit(write_libsvm(tmp_path / "train.libsvm", X_TRAIN, Y_TRAIN))
    assert_array_equal(model.decision_function(write_libsvm(tmp_path / "test.libsvm", X_TEST, Y_TEST)), expected)
    model = StreamSVC(**OPTIONS).fit(write_anndata(tmp_path / "train.h5ad", X_TRAIN, Y_TRAIN), "label")
    reversed_path = write_anndata(tmp_path / "test.h5ad", X_TEST, Y_TEST, np.s_[::-1])
    assert_array_equal(model.decision_function(reversed_path), expected)
    assert model.score(reversed_path) == classifier.score(X_TEST, Y_TEST)
    assert model.feature_names_in_[-1] == "word11999"


def test_saved_and_pickled_models_accept_sparse_and_dense_rows(classifier, tmp_path):
    classifier.save(path := tmp_path / "model.h5")
    X = X_TEST[:5]
    expected = classifier.predict_proba(X)
    for model in load(path), load_predictor(path), pickle.loads(pickle.dumps(classifier)):
        assert model.n_features_in_ == COLUMN_COUNT
        for rows in X, X.todok(), X.astype(np.int8).tocsc(), X.toarray():
            assert_array_equal(model.predict_proba(rows), expected)
        assert_array_equal(model.predict_proba(X[0]), expected[:1])
        with pytest.raises(ValueError, match="expecting 12000 features"):
            model.predict(X[:, :-1])


def test_resumed_fit_reuses_the_projection(classifier, tmp_path):
    model = StreamSVC(work_dir=tmp_path, **OPTIONS)
    for stage in "projection", "metric":
        with interrupt_after_stage(stage):
            model.fit(X_TRAIN, Y_TRAIN)
    assert_array_equal(model.fit(X_TRAIN, Y_TRAIN).decision_function(X_TEST), classifier.decision_function(X_TEST))
    assert_single_commits(tmp_path)


def test_command_line_fits_and_predicts(classifier, tmp_path):
    data, model, output = str(write_libsvm(tmp_path / "a.svm", X_TRAIN, Y_TRAIN)), tmp_path / "m.h5", tmp_path / "p.csv"
    assert main(["fit", data, "--classify", "--effort", "fast", "-o", str(model)]) == 0
    assert main(["predict", str(model), data, "-o", str(output)]) == 0
    assert main(["inspect", str(model)]) == 0
    assert_array_equal(pd.read_csv(output)["prediction"], classifier.predict(X_TRAIN))


def test_inspection_refers_to_columns_and_coordinates(classifier, tmp_path):
    importances = classifier.feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert not importances[X_TRAIN.sum(axis=0) == 0].any()
    assert X_TRAIN[:, [importances.argmax()]].nnz > 100
    assert "linear_score(0)" in StreamSVC(region_size=100, **OPTIONS).fit(X_TRAIN, Y_TRAIN).describe_region(0)
    diagnostics.write_report(classifier, tmp_path / "report.html", X_TEST, Y_TEST)
    assert "12,000" in (tmp_path / "report.html").read_text()


def test_contributions_sum_to_the_score_and_follow_the_terms_of_a_linear_function(classifier, tmp_path):
    classifier.save(tmp_path / "model.h5")
    X = X_TEST[:60]
    contributions = load_predictor(tmp_path / "model.h5").predict_contributions(X)
    assert sparse.issparse(contributions) and contributions.shape == (60, COLUMN_COUNT + 1)
    assert_allclose(contributions.sum(axis=1), classifier.decision_function(X), atol=1e-6)
    rows, columns = X.nonzero()
    terms = X[rows, columns] * np.random.default_rng(0).normal(size=1000)[(COLUMN_COUNT - 1 - columns) // 12]
    assert np.corrcoef(contributions[rows, columns], terms)[0, 1] > 0.6
    assert_allclose(classifier.predict_contributions(X[:1].toarray()).toarray(), contributions[:1].toarray())


def test_multi_output_model_matches_ridge_and_has_intervals_and_contributions():
    (y, y_test), X = (np.column_stack([v, 50 - 9 * v]) for v in (VALUES_TRAIN, VALUES_TEST)), X_TEST[:5]
    model = StreamSVR(**OPTIONS).fit(X_TRAIN, y)
    assert model.score(X_TEST, y_test) > RidgeCV(cv=3).fit(X_TRAIN, y).score(X_TEST, y_test) - 0.03
    bounds = model.predict_interval(X_TEST, 0.8)
    assert 0.78 < np.mean((bounds[..., 0] <= y_test) & (y_test <= bounds[..., 1])) < 0.93
    assert_allclose([part.sum(axis=1) for part in model.predict_contributions(X)], model.predict(X).T, atol=1e-6)


def test_infinity_is_located_and_nan_counts_as_zero(classifier):
    X, expected = X_TEST[:3].tolil(), classifier.decision_function(X_TEST[:3])
    X[2, COLUMN_COUNT - 1 - 12 * 200] = np.nan
    assert_array_equal(classifier.decision_function(X), expected)
    X[2, 5] = np.inf
    with pytest.raises(ValueError, match="column 5 holds infinity in row 2"):
        classifier.predict(X)


@pytest.mark.parametrize("model", [StreamSVC(scaling=None), StreamOneClassSVM()])
def test_unprojected_scaling_is_rejected_for_wide_data(model):
    with pytest.raises(ValueError, match="limit is 10,000 with scaling="):
        model.fit(X_TRAIN, Y_TRAIN)


@pytest.mark.parametrize("X", [sparse.csr_array((6, 600)), sparse.eye_array(6, 600), sparse.eye_array(2, 600) * 1e300])
def test_degenerate_rows_give_finite_predictions(X):
    assert np.isfinite(StreamSVR(**OPTIONS).fit(X, np.arange(X.shape[0])).predict(X)).all()


def test_memory_for_a_million_columns_follows_the_nonzeros(classifier):
    X, values = make_documents(300, 3, 1_000_000)
    tracemalloc.start()
    try:
        StreamSVC(**OPTIONS).fit(X, values > 0).predict(X)
        assert tracemalloc.get_traced_memory()[1] < 60 << 20  # the dense matrix has 2.4 GB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row_count", [20, 300], ids=["regions only", "all stages"])
def test_partial_fit_projects_the_new_rows(tmp_path, row_count):
    model = StreamSVC(work_dir=tmp_path, **OPTIONS).fit(X_TRAIN, Y_TRAIN)
    expected = model.score(X_TEST[300:], Y_TEST[300:])
    model.partial_fit(X_TEST[:row_count], Y_TEST[:row_count]).partial_fit(X_TEST[-2:].toarray(), Y_TEST[-2:])
    assert (model.provenance_["n_rows"], model.n_features_in_) == (1502 + row_count, COLUMN_COUNT)
    assert model.score(X_TEST[300:], Y_TEST[300:]) > expected - 0.02


def test_partial_fit_learns_a_column_that_had_no_values(tmp_path):
    model, X = StreamSVR(work_dir=tmp_path, **OPTIONS).fit(X_TRAIN, VALUES_TRAIN), X_TEST.tolil()
    X[:, 0] = 1
    model.partial_fit(X[:60], VALUES_TEST[:60] + 20)
    assert np.mean(model.predict(X[60:]) - model.predict(X_TEST[60:])) == pytest.approx(20, abs=4)
