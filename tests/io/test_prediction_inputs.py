"""A fitted model reads every input by its stored schema."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import accuracy_score, r2_score

from streamsvm import StreamSVC, StreamSVR, load, open_source
from streamsvm.model.schema import Schema, deserialize_schema, serialize_schema


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(size=80), "town": rng.choice(["NA", "DE"], 80)})
    frame["wait"], frame["rare"] = pd.to_timedelta(rng.integers(0, 99, 80), "min"), [1.0] + [np.nan] * 79
    return frame.assign(income=frame["age"] + (frame["town"] == "NA"), weight=rng.random(80))


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.h5"
    StreamSVR(n_jobs=1).fit(frame, "income", "weight").save(path)
    return load(path)


@pytest.mark.parametrize("wait", [True, False])
def test_a_single_row_is_encoded_as_in_a_batch(wait, frame, model):
    frame = frame if wait else frame.assign(wait=None)  # without a duration, the row takes the fast path
    row, expected = frame.iloc[3], model.predict(frame[:9])[[3]]
    for X in row, row[::-1].to_dict(), [row.to_dict()], row.tolist()[:4], [row.tolist()[:4]]:
        assert_array_equal(model.predict(X), expected)


def test_a_list_of_strings_is_a_row_and_not_a_list_of_files(frame, model, tmp_path):
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    assert_array_equal(model.predict([path]), model.predict(frame))
    for X in [str(path)], [str(path)] * 4:
        with pytest.raises(ValueError, match=r"2D array|holds text"):
            model.predict(X)


def test_score_uses_the_stored_target_and_weights(frame, model, tmp_path):
    frame = frame.assign(y=1.0, income=frame["income"] + frame["weight"])
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    expected = r2_score(frame["income"], model.predict(frame), sample_weight=frame["weight"])
    assert [model.score(X) for X in (frame, path, open_source(path))] == pytest.approx([expected] * 3)
    frame.drop(columns="income").to_csv(path, index=False)
    with pytest.raises(ValueError, match="in training, 'income'"):
        model.score(path)


def test_labels_in_a_file_are_spelled_as_in_training(frame, tmp_path):
    frame = frame[["age"]].assign(y=np.select([frame["age"] < 0, frame["age"] < 1], [" 1.10", "NA"], "x"))
    model = StreamSVC(n_jobs=1).fit(frame, "y")
    for rows in frame, frame[frame["age"] < 0]:
        rows.to_csv(tmp_path / "rows.csv", index=False)
        assert model.score(tmp_path / "rows.csv") == accuracy_score(rows["y"], model.predict(rows)) > 0.8


@pytest.mark.parametrize(("changes", "message"), [({"age": np.nan}, "'age'.*100%"), ({"town": "FR"}, "'town'.*'FR'")])
def test_columns_that_became_mostly_missing_are_reported(changes, message, frame, model):
    with warnings.catch_warnings(action="error"):
        model.predict(frame)  # "rare" was mostly missing in training too
    with pytest.warns(UserWarning, match=message):
        model.predict(frame.assign(**changes))


def test_rows_without_a_target_reach_training_if_they_are_not_empty(tmp_path):
    (tmp_path / "rows.csv").write_text("a,y,w\n1,2,1\n,,\n3,,0\n")
    (chunk,) = open_source(tmp_path / "rows.csv", sample_weight="w").prepare_training(None).iter_chunks()
    assert_array_equal([chunk.y, chunk.sample_weight], [[2, np.nan], [1, 0]])


def test_schema_survives_json(model):
    schema = model._fitted_predictor.model.schema
    assert (schema.temporal_kinds, schema.missing_fractions) == ({2: "duration"}, {3: 79 / 80})
    assert vars(deserialize_schema(json.loads(json.dumps(serialize_schema(schema))))) == vars(schema)
    assert vars(deserialize_schema({"n_features": 1, "names": None, "categories": []})) == vars(Schema(1))


@pytest.mark.parametrize(
    "change", [{"n_features": 0}, {"names": ["a"]}, {"categories": [[2, ["a"]]]}, {"temporal_kinds": [[0, "era"]]}]
)
def test_invalid_schemas_are_rejected(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        deserialize_schema(serialize_schema(Schema(2)) | change)
