"""StreamSVC, StreamSVR and load, as users call them."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from sklearn import metrics
from sklearn.exceptions import NotFittedError

from streamsvm import StreamSVC, StreamSVR, __version__, load, load_predictor, open_source

N_TRAIN = 6000


@pytest.fixture(scope="module")
def survey_data():
    """Numbers, text of 3 and of 400 levels, and missing values that carry information."""
    rng, n = np.random.default_rng(0), 8000
    town, sector, hours = rng.integers(400, size=n), rng.integers(3, size=n), rng.uniform(0, 60, n)
    hours[rng.random(n) < 0.2] = np.nan
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "hours": hours,
            "sector": pd.Categorical(np.array(["farm", "shop", "mill"])[sector]),
            "town": [f"town {k}" for k in town],
            "union": rng.random(n) < 0.5,
        }
    )
    y = X["age"] / 20 + np.nan_to_num(hours / 30, nan=5) + sector + rng.normal(size=400)[town]
    return X, (y + rng.normal(0, 0.2, n)).rename("income")


@pytest.fixture(scope="module")
def regressor(survey_data):
    X, y = survey_data
    return StreamSVR().fit(X[:N_TRAIN], y[:N_TRAIN])


@pytest.fixture(scope="module")
def noisy_data():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 3))
    return X, (X[:, 0] + X[:, 1] ** 2 + rng.logistic(0, 0.5, len(X)) > 2).astype(int), rng.uniform(0, 2, len(X))


@pytest.fixture(scope="module")
def classifier(noisy_data):
    X, y, _ = noisy_data
    return StreamSVC().fit(X[:3000], y[:3000])


@pytest.fixture(scope="module")
def held_out(noisy_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("held") / "test.h5"
    with h5py.File(path, "w") as file:
        file["X"], file["y"], file["w"] = (array[3000:] for array in noisy_data)
    return open_source(path, X="X", sample_weight="w")


def test_categories_and_missing_values_are_learned(survey_data, regressor):
    X, y = survey_data
    assert regressor.score(X[N_TRAIN:], y[N_TRAIN:]) > 0.93  # without the towns it would be 0.81
    assert regressor.regions_["n_features"].max() < 20


def test_unseen_category_counts_as_missing(survey_data, regressor):
    rows = survey_data[0][:5]
    unseen = regressor.predict(rows.assign(town="Atlantis", sector="space"))
    np.testing.assert_array_equal(unseen, regressor.predict(rows.assign(town=None, sector=None)))
    assert np.isfinite(unseen).all()


def convert_to_polars(frame):
    return pl.from_pandas(frame)


FORMS = {
    "pandas": lambda X: X,
    "reordered": lambda X: X[X.columns[::-1]].assign(extra="x"),
    "upper case": lambda X: X.rename(columns=str.upper),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow": lambda X: X.astype({"sector": str}).convert_dtypes(dtype_backend="pyarrow"),
    "arrow table": pa.Table.from_pandas,
    "polars": convert_to_polars,
    "polars reordered": lambda X: convert_to_polars(X[X.columns[::-1]]),
    "objects": lambda X: X.to_numpy(),
    "lists": lambda X: X.to_numpy().tolist(),
    "tuples": lambda X: convert_to_polars(X).rows(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_batch_size_predicts_identically(survey_data, regressor, form):
    X = survey_data[0][:1500].copy()
    X.loc[1, "town"], X.loc[2, "town"], X.loc[3, "sector"] = "Atlantis", None, None
    expected = regressor.predict(X)
    np.testing.assert_array_equal(regressor.predict(FORMS[form](X)), expected)
    singly = [regressor.predict(FORMS[form](X[row : row + 1]))[0] for row in range(12)]
    np.testing.assert_array_equal(singly, expected[:12])


def test_polars_trains_the_same_model(survey_data):
    X, y = survey_data[0][:500], survey_data[1][:500]
    model = StreamSVR().fit(convert_to_polars(X), pl.from_pandas(y))
    np.testing.assert_array_equal(model.predict(X), StreamSVR().fit(X, y).predict(X))
    assert model.feature_names_in_.tolist() == X.columns.tolist()


def test_numbers_as_categories():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 30, 1500), rng.integers(0, 9, 1500)])
    model = StreamSVR(categorical_features=[0]).fit(X, X[:, 0] % 2)
    expected = model.predict(X)
    assert np.abs(expected - X[:, 0] % 2).max() < 0.1
    for rows in X[:3], X[:3].astype(np.float32), X[:3].tolist():
        np.testing.assert_array_equal(model.predict(rows), expected[:3])


@pytest.mark.parametrize("n_rows", [1, 2000])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X: X.drop(columns="age"), "lacks features.*'age'"),
        (lambda X: X.assign(age="old"), "'age' holds text"),
        (lambda X: X.assign(sector=3), "'sector' holds numbers"),
        (lambda X: X.assign(hours=np.inf), "'hours' holds infinity"),
        (lambda X: X.to_numpy()[:, :4], "expecting 5 features"),
        (lambda X: X.to_numpy()[0], "2D array"),
    ],
)
def test_invalid_rows_are_rejected(survey_data, regressor, n_rows, corrupt, message):
    with pytest.raises(ValueError, match=message):
        regressor.predict(corrupt(survey_data[0][:n_rows]))


@pytest.mark.parametrize(
    "corrupt", [lambda X: type("OtherFrame", (), {"columns": X.columns})(), lambda X: X.rename(columns={"age": 0})]
)
def test_names_are_never_dropped_silently(survey_data, regressor, corrupt):
    with pytest.raises(TypeError, match="name"):
        regressor.predict(corrupt(survey_data[0][:2]))


def test_pandas_missing_marker_among_numbers(classifier):
    assert classifier.decision_function([[pd.NA, 1, 2]]) == classifier.decision_function([[np.nan, 1, 2]])


def test_dates_are_not_turned_into_numeric_classes():
    with pytest.raises(ValueError, match="convert them to strings"):
        StreamSVC().fit(np.eye(2), np.array(["2020", "2021"], "datetime64[D]"))


LABELS = {
    "text": lambda y: np.array(["no", "yes"])[y],
    "list": lambda y: np.array(["no", "yes"])[y].tolist(),
    "objects": lambda y: np.array(["no", "yes"], object)[y],
    "bool": lambda y: y == 1,
    "float": lambda y: 2.0 * y - 1,
    "large": lambda y: 2**60 + y,
    "categorical": lambda y: pd.Series(pd.Categorical.from_codes(y + 1, ["unused", "a", "b"])),
    "bare categorical": lambda y: pd.Categorical.from_codes(y, [10, 20]),
    "nullable": lambda y: pd.Series(y == 1, dtype="boolean"),
    "polars": lambda y: pl.Series(np.array(["no", "yes"])[y], dtype=pl.Categorical),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_round_trip(noisy_data, kind, tmp_path):
    X, y = noisy_data[0][:200], noisy_data[1][:200]
    codes = StreamSVC().fit(X, y).predict(X)
    StreamSVC().fit(X, LABELS[kind](y)).save(tmp_path / "model.h5")
    model = load(tmp_path / "model.h5")
    expected = np.array(list(LABELS[kind](codes)))
    assert model.predict(X).dtype.kind == expected.dtype.kind
    assert model.predict(X).tolist() == expected.tolist()
    assert model.score(X, LABELS[kind](y)) == pytest.approx(np.mean(codes == y))


@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_label_is_no_class(missing):
    with pytest.raises(ValueError, match="missing in row 2"):
        StreamSVC().fit(np.eye(4), ["a", "b", missing, "a"])


def test_labels_of_another_kind_are_not_scored(noisy_data, classifier):
    with pytest.raises(ValueError, match="labels such as 0, but y has labels such as 'a'"):
        classifier.score(noisy_data[0][:2], ["a", "b"])


@pytest.mark.parametrize("loss", ["hinge", "squared_error", "logistic"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_predict_is_the_argmax(noisy_data, loss, n_classes):
    X = noisy_data[0]
    y = np.digitize(X[:, 0] + 0.3 * X[:, 1], np.linspace(-1, 1, n_classes - 1))
    model = StreamSVC(loss, region_size=200).fit(X[:800], y[:800])
    queries = np.vstack([X[800:2000], 100 * X[:100]])
    scores, probabilities, predicted = (
        getattr(model, m)(queries) for m in ("decision_function", "predict_proba", "predict")
    )
    np.testing.assert_array_equal(predicted, scores > 0 if n_classes == 2 else scores.argmax(axis=1))
    np.testing.assert_array_equal(predicted, probabilities.argmax(axis=1))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(queries)), probabilities, atol=1e-12)
    assert np.mean(predicted[:1200] == y[800:2000]) > 0.9


def test_class_weight_is_a_weight_on_rows(noisy_data, classifier):
    X, y = noisy_data[0][:3000], noisy_data[1][:3000]
    weighted = StreamSVC(class_weight={1: 4}).fit(X, y)
    by_rows = StreamSVC().fit(X, y, sample_weight=1 + 3 * y)
    assert np.mean(weighted.predict(X) == by_rows.predict(X)) > 0.97
    recalls = [model.predict(X)[y == 1].mean() for model in (classifier, StreamSVC(class_weight="balanced").fit(X, y))]
    assert min(recalls[1], weighted.predict(X)[y == 1].mean()) > recalls[0] + 0.05


def test_quantiles_keep_their_order(noisy_data):
    X, y = noisy_data[0][:, :1], noisy_data[0][:, 0] + noisy_data[0][:, 1]
    model = StreamSVR("pinball", quantile=[0.9, 0.1, 0.5]).fit(X[:3000], y[:3000])
    predicted = model.predict(X[3000:])
    np.testing.assert_allclose(np.mean(y[3000:, None] <= predicted, axis=0), [0.9, 0.1, 0.5], atol=0.04)
    assert (np.diff(predicted[:, [1, 2, 0]]) >= 0).all()
    assert model.score(X[3000:], y[3000:]) == pytest.approx(metrics.r2_score(y[3000:], predicted[:, 2]))
    assert StreamSVR("pinball", quantile=[0.5]).fit(X[:50], y[:50]).predict(X[:2]).shape == (2, 1)


def test_streamed_scores_match_scikit_learn(noisy_data, classifier, held_out):
    X, y, weights = (array[3000:] for array in noisy_data)
    scores = classifier.decision_function(X)
    assert classifier.score(held_out) == pytest.approx(metrics.accuracy_score(y, scores > 0, sample_weight=weights))
    false, true, thresholds = classifier.roc_curve(held_out)
    assert metrics.auc(false, true) == pytest.approx(metrics.roc_auc_score(y, scores, sample_weight=weights), abs=1e-4)
    expected_false, expected_true, expected_thresholds = metrics.roc_curve(
        y, scores, sample_weight=weights, drop_intermediate=False
    )
    same = np.searchsorted(-expected_thresholds, -thresholds, "right") - 1
    np.testing.assert_allclose([false, true], [expected_false[same], expected_true[same]], atol=1e-12)
    for rate in 0, 0.01, 0.2, 1:
        passed = scores >= classifier.threshold_for_fpr(rate, held_out)
        assert np.average(passed[y == 0], weights=weights[y == 0]) <= rate
        best = expected_true[expected_false <= rate].max()
        assert np.average(passed[y == 1], weights=weights[y == 1]) == pytest.approx(best, abs=0.005)


@pytest.mark.parametrize(
    "parameters",
    [
        {"categorical_features": ["age", "sector"], "class_weight": {True: 2.0, False: 1}, "kernel": ["rbf", "poly"]},
        {"regions": [{"age": (None, 50)}, {"age": (40, np.inf), 1: (0, 60)}], "class_weight": "balanced"},
        {"categorical_features": [True, False, True, True, False], "C": [1, 10.0], "scaling": None, "random_state": 7},
    ],
)
def test_saved_model_keeps_its_parameters(survey_data, parameters, tmp_path):
    X, y = survey_data[0][:300], survey_data[1][:300] > 5
    model = StreamSVC(**parameters).fit(X, y)
    model.save(tmp_path / "model.h5")
    loaded = load(tmp_path / "model.h5")
    assert loaded.get_params() == model.get_params()
    assert loaded.provenance_ == model.provenance_
    assert loaded.provenance_["parameters"].items() >= parameters.items()
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(loaded.fit(X, y).predict_proba(X), model.predict_proba(X))


def test_provenance(survey_data, regressor):
    provenance = regressor.provenance_
    assert (provenance["n_rows"], provenance["target"], provenance["version"]) == (N_TRAIN, "income", __version__)
    X, y = survey_data[0][:50], survey_data[1][:50]
    hashes = [StreamSVR().fit(X, target).provenance_["data_hash"] for target in (y, y.copy(), y + (y.index == 7))]
    assert hashes[0] == hashes[1] != hashes[2]


def test_predict_to_writes_a_method_beside_kept_columns(survey_data, tmp_path):
    X, y = survey_data
    model = StreamSVC().fit(X[:300], np.where(y[:300] > 5, "rich", "poor"))
    X.assign(id=X.index + 10**15).to_parquet(tmp_path / "new.parquet")
    model.predict_to(tmp_path / "new.parquet", tmp_path / "out.parquet", method="predict_proba", keep=["id", "town"])
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert written.columns.tolist() == ["id", "town", "prediction_poor", "prediction_rich"]
    assert written["id"].tolist() == (X.index + 10**15).tolist()
    np.testing.assert_array_equal(written.iloc[:, 2:], model.predict_proba(X))
    model.predict_to(X, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == model.predict(X).tolist()
    with pytest.raises(ValueError, match="method must be one of"):
        model.predict_to(X, tmp_path / "out.csv", method="fit")


def test_log_probabilities_stay_finite_where_a_probability_underflows(noisy_data):
    X, y, _ = noisy_data
    model = StreamSVC("logistic", kernel="linear", C=1, scaling=None).fit(X[:200], y[:200])
    (score,) = model.decision_function([[1e4, 0, 0]])
    assert score > 1000 and model.predict_log_proba([[1e4, 0, 0]]).tolist() == [[-score, 0]]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "h5", "nc", "zarr"])
def test_predict_to_writes_a_list_of_methods(survey_data, regressor, tmp_path, suffix):
    X, methods = survey_data[0][:40], ["predict", "predict_std", "predict_interval", "predict_gradient"]
    regressor.save(tmp_path / "model.h5")
    load_predictor(tmp_path / "model.h5").predict_to(
        X, path := tmp_path / f"out.{suffix}", methods, "age", coverage=0.8
    )
    results = [
        *regressor.predict(X, return_std=True),
        regressor.predict_interval(X, 0.8),
        regressor.predict_gradient(X),
    ]
    if suffix in ("parquet", "csv"):
        written = pd.read_parquet(path) if suffix == "parquet" else pd.read_csv(path)
        vector_names = ["predict_interval_lower", "predict_interval_upper", *("predict_gradient_" + X.columns)]
        assert list(written) == ["age", *methods[:2], *vector_names]
        np.testing.assert_allclose(written, np.column_stack([X.age, *results]), atol=1e-12)
    else:
        with h5py.File(path) if suffix == "h5" else xr.open_dataset(path) as written:
            np.testing.assert_equal([np.asarray(written[name]) for name in methods], results)
    for invalid in [], ["predict", "predict"], ["predict", "predict_proba"]:
        with pytest.raises(ValueError, match="method must be"):
            regressor.predict_to(X, path, invalid)


def test_file_is_scored_on_the_column_the_model_learned(noisy_data, tmp_path):
    frame, path = (
        pd.DataFrame(noisy_data[0][:300, :2], columns=["x", "y"]).eval("height = x * y"),
        tmp_path / "map.parquet",
    )
    frame.to_parquet(path)
    model = StreamSVR().fit(path, y="height")
    expected = metrics.r2_score(frame["height"], model.predict(frame))
    assert [model.score(path), model.score(open_source(path))] == pytest.approx([expected, expected])
    assert model.score(path, y="x") < 0.5 < expected


def test_threads_share_a_loaded_model(survey_data, regressor, tmp_path):
    regressor.save(tmp_path / "model.h5")
    model, X = load(tmp_path / "model.h5"), survey_data[0][:400]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda row: model.predict([row])[0], X.to_numpy().tolist()))
    np.testing.assert_array_equal(results, regressor.predict(X))


def test_refitting_replaces_the_old_model(survey_data, noisy_data):
    model = StreamSVR().fit(survey_data[0][:50], survey_data[1][:50])
    assert len(model.feature_importances_) == 5
    model.fit(noisy_data[0][:50], noisy_data[2][:50])
    assert len(model.feature_importances_) == 3
    assert not hasattr(model, "feature_names_in_")


@pytest.mark.parametrize("use", [lambda m: m.save("m.h5"), lambda m: m.regions_, lambda m: m.score([[0]], [0])])
@pytest.mark.parametrize("kind", [StreamSVC, StreamSVR])
def test_unfitted_model_raises_not_fitted_error(kind, use):
    with pytest.raises(NotFittedError):
        use(kind())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", "hinge"),
        ("quantile", 0.9),
        ("epsilon", -1),
        ("effort", "high"),
        ("base_model", True),
        ("kernel", "sigmoid"),
        ("C", 0),
        ("gamma", "wide"),
        ("scaling", True),
        ("regions", [{0: (2, 1)}]),
        ("region_size", 1.5),
        ("overlap", -1),
        ("n_partitions", 0),
        ("categorical_features", ["absent"]),
        ("categorical_features", 3),
        ("degree", 2.5),
        ("coef0", -1),
        ("monotonic_cst", [1, 0]),
        ("monotonic_cst", [2, 0, 0]),
        ("monotonic_cst", {"absent": 1}),
        ("periodic_features", {0: 0}),
        ("periodic_features", {3: 24}),
        ("coordinates", (0,)),
        ("coordinates", (0, 0)),
        ("tol", np.nan),
        ("memory_budget", "plenty"),
        ("n_jobs", 0),
        ("executor", "dask"),
        ("random_state", -1),
        ("random_state", "seed"),
        ("verbose", "loud"),
    ],
)
def test_error_names_the_invalid_parameter(noisy_data, name, value):
    with pytest.raises(ValueError, match=name):
        StreamSVR(**{name: value}).fit(noisy_data[0][:20], noisy_data[2][:20])


def test_boolean_category_may_come_as_numbers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "flag": rng.random(300) < 0.5})
    model = StreamSVR(categorical_features=["flag"]).fit(frame, frame.x + 5 * frame.flag)
    np.testing.assert_array_equal(model.predict(frame.to_numpy(float)), model.predict(frame))


def test_numbers_are_rejected_for_text_levels_that_end_in_digits():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "town": rng.choice(["town 1", "town 2"], 300)})
    model = StreamSVR().fit(frame, frame.x)
    with pytest.raises(ValueError, match="holds numbers, but text"):
        model.predict(frame.assign(town=1))
