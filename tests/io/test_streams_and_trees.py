"""Lazy frames, structured arrays and ROOT trees."""

import pickle

import awkward as ak
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import uproot
from numpy.testing import assert_array_equal

from streamsvm.estimators.fit_inputs import open_regression_source
from streamsvm.io import open_source


def test_query_runs_once_so_that_every_pass_has_the_same_order(read_matrix, read_kept):
    relation = duckdb.sql("SELECT range AS a, -range AS b, range::VARCHAR AS id FROM range(500) ORDER BY random()")
    source = open_source(relation, y="b", exclude=["id"])
    assert_array_equal(read_matrix(source)[:, 0], -source.read_y())
    assert read_kept(source, "id") == (-source.read_y()).astype(str).tolist()
    assert not source.is_readable_by_workers
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(source)


def test_lazy_frame_and_records_take_a_list_of_targets():
    frame = pl.DataFrame({"a": [1.0, 2], "u": [3.0, 4], "v": [5.0, 6]})
    for X in frame.lazy(), frame.to_numpy(structured=True), frame.to_arrow().to_reader():
        assert_array_equal(open_regression_source(X, ["v", "u"], None).read_y(), [[5, 3], [6, 4]])


def test_failed_or_empty_stream_is_an_error():
    def iter_batches():
        yield pa.record_batch({"a": [1]})
        raise ConnectionError("the database went away")

    with pytest.raises((OSError, ValueError), match="went away"):
        open_source(pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), iter_batches()))
    with pytest.raises(ValueError, match=r"without rows|0 sample"):
        open_source(pl.LazyFrame({"a": [1]}).filter(pl.col("a") > 1))


@pytest.fixture(params=["mktree", "mkrntuple"])
def root_path(request, tmp_path):
    def build_rows(start):
        energy = np.arange(start, start + 40.0)
        return {"energy": energy, "p": np.column_stack([energy, -energy]), "jets": ak.Array([[1.0], []] * 20)}

    with uproot.recreate(tmp_path / "events.root") as file:
        tree = getattr(file, request.param)("events", build_rows(0))
        for start in 40, 80:
            tree.extend(build_rows(start))
        file["other"] = {"a": np.ones(2)}
    return tmp_path / "events.root"


def test_tree_is_read_across_baskets(root_path, read_matrix, monkeypatch):
    monkeypatch.setattr("streamsvm.io.root.CHUNK_VALUES", 2)
    source = pickle.loads(pickle.dumps(open_source(root_path, X="events", columns=["energy", "p_1"])))
    assert source.is_readable_by_workers
    assert_array_equal(read_matrix(source, 27, start=35), np.arange(35, 120)[:, None] * [1, -1])


def test_tree_errors_name_their_cause(root_path, read_matrix):
    with pytest.raises(ValueError, match=r"choose a tree with X=, from 'events', 'other'"):
        open_source(root_path)
    with pytest.raises(ValueError, match="'jets' is a jagged branch"):
        read_matrix(open_source(root_path, X="events"))
    root_path.write_bytes(root_path.read_bytes()[:1500])
    with pytest.raises(ValueError, match=r"events\.root"):
        read_matrix(open_source(root_path, X="events", columns=["energy"]))
