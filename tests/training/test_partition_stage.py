"""Buckets, and one result for one input however the rows arrive."""

from unittest import mock

import numpy as np
import pytest
from faults.harness import (
    get_prediction_bytes,
    is_same,
    make_data,
    make_estimator,
    make_wave_data,
    write_data,
)

from streamsvm import StreamSVC
from streamsvm._utils.rows import RowLayout
from streamsvm.execution import memory_plan, source_passes
from streamsvm.execution.shards import MemoryShard
from streamsvm.partitioning.buckets import build_bucket_segments, find_dominant_row, merge_dominant_rows
from streamsvm.training import partition_tasks


@pytest.fixture
def get_max_bucket_rows(monkeypatch):
    """Limit buckets to about 500 rows, so that those of the first pass are subdivided."""
    monkeypatch.setattr(memory_plan, "_BUCKET_BYTES", 20_000)
    monkeypatch.setattr(partition_tasks, "MAX_BUCKETS", 2)
    with mock.patch.object(
        partition_tasks, "deduplicate_and_shuffle_rows", wraps=partition_tasks.deduplicate_and_shuffle_rows
    ) as read:
        yield lambda: max(len(call.args[0]) for call in read.call_args_list)


@pytest.mark.parametrize("layout", [{}, {"chunks": (37, 2), "compression": "gzip"}])
def test_a_file_gives_the_model_of_its_arrays(tmp_path, layout):
    assert is_same(make_estimator().fit(write_data(tmp_path / "data.h5", *make_data(), **layout)))


@pytest.mark.parametrize("changes", [{}, {"n_partitions": 2}, {"regions": [{0: (None, 0.5)}, {0: (-0.5, None)}]}])
def test_chunks_threads_and_the_disk_change_nothing(tmp_path, monkeypatch, get_max_bucket_rows, changes):
    X, y = make_wave_data(3000)
    weights = (np.arange(len(y)) % 7) * (np.arange(len(y)) > 200)
    expected = make_estimator(**changes).fit(X, y, weights)
    monkeypatch.setattr(source_passes, "CHUNK_BYTES", 3000)
    assert get_prediction_bytes(
        make_estimator(n_jobs=3, work_dir=tmp_path, **changes).fit(X, y, weights)
    ) == get_prediction_bytes(expected)
    assert get_max_bucket_rows() <= 750 and expected.score(X, y) > 0.97
    assert not list(tmp_path.rglob("*.scratch"))


def test_large_buckets_keep_every_row(get_max_bucket_rows):
    regions = make_estimator(overlap=0).fit(*make_wave_data(4000)).regions_
    assert regions["n_rows"].sum() == 4000 and regions["n_rows"].max() <= 100 and get_max_bucket_rows() <= 750


def test_a_point_that_fills_buckets_keeps_its_median_and_its_neighbours(get_max_bucket_rows):
    rng, (X, y) = np.random.default_rng(1), make_data()
    duplicate_targets, order = 5 + rng.exponential(size=30_000), rng.permutation(30_600)
    X_all, y_all = np.vstack([X, np.zeros((len(duplicate_targets), 3))])[order], np.append(y, duplicate_targets)[order]
    model = make_estimator(loss="pinball", overlap=0).fit(X_all, y_all)
    assert np.mean(duplicate_targets <= model.predict(np.zeros((1, 3)))) == pytest.approx(0.5, abs=0.01)
    assert np.median(np.abs(model.predict(X) - y)) < 0.3 and get_max_bucket_rows() <= 750


def test_a_point_with_many_classes_keeps_their_weights(get_max_bucket_rows):
    y = np.random.default_rng(0).choice(3, 20_000, p=[0.2, 0.5, 0.3])
    model = StreamSVC(region_size=100, scaling=None, kernel="rbf", C=1, gamma=1).fit(np.ones((len(y), 3)), y)
    np.testing.assert_allclose(model.decision_function([[1, 1, 1]])[0], 2 * np.bincount(y) / len(y) - 1, atol=1e-3)
    assert get_max_bucket_rows() == 3
    probabilities = StreamSVC(region_size=100).fit(np.ones((len(y), 3)), y).predict_proba([[1, 1, 1]])
    np.testing.assert_allclose(probabilities[0], np.bincount(y) / len(y), atol=0.005)


def test_bucket_reads_any_range_of_its_segments():
    rng, shard = np.random.default_rng(0), MemoryShard(400, 1)
    leaves = np.sort(rng.integers(5, size=(20, 20)))
    shard.write_rows(0, np.arange(400.0)[:, None])
    chunks = [(20 * index, np.bincount(chunk, minlength=5)) for index, chunk in enumerate(leaves)]
    for leaf, segments in enumerate(build_bucket_segments(shard, chunks)):
        expected = np.flatnonzero(leaves == leaf).tolist()
        assert segments.read_rows()[:, 0].tolist() == expected
        assert [row for _, rows in segments.iter_blocks(7) for row in rows[:, 0].tolist()] == expected


def test_merging_dominant_rows_keeps_the_weight_and_the_mean():
    rows, shard = np.random.default_rng(0).random((5000, 5), np.float32), MemoryShard(5000, 5)
    assert find_dominant_row(rows, 2) is None
    rows[10:, :2] = 2
    shard.write_rows(0, rows)
    (segments,) = build_bucket_segments(shard, [(0, np.array([5000]))])
    kept = merge_dominant_rows(
        segments, find_dominant_row(rows, 2), 50, 300, MemoryShard(5000, 5), RowLayout(2, 1), 0
    ).read_rows()
    assert len(kept) <= 60 and np.array_equal(kept[:10], rows[:10])
    assert [kept[:, 3].sum(), kept[:, 2] @ kept[:, 3]] == pytest.approx(
        [rows[:, 3].sum(), rows[:, 2] @ rows[:, 3]], 1e-5
    )
