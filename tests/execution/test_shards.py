import pickle

import numpy as np
import pytest

from streamsvm.execution import shards
from streamsvm.execution.shards import FileShard, MemoryShard

ROWS = np.arange(300, dtype=np.float32).reshape(100, 3)


@pytest.mark.parametrize("on_disk", [False, True])
def test_rows_written_in_any_order_round_trip(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(shards, "MAX_MAPPED_BYTES", 100)
    shard = FileShard(tmp_path / "rows", 3) if on_disk else MemoryShard(100, 3)
    for start, stop in ((60, 100), (60, 60), (0, 60)):
        shard.write_rows(start, ROWS[start:stop])
    assert np.array_equal(shard.read_spans(np.array([[90, 95], [3, 3], [1, 4]])), ROWS[[90, 91, 92, 93, 94, 1, 2, 3]])
    for start in range(0, 100, 10):
        assert np.array_equal(shard.map_rows(10)[start : start + 10], ROWS[start : start + 10])


def test_file_shard_pickles_as_path_and_truncation_raises(tmp_path):
    shard = FileShard(tmp_path / "rows", 3)
    shard.write_rows(0, ROWS)
    payload = pickle.dumps(shard)
    assert len(payload) < ROWS.nbytes / 2 and np.array_equal(pickle.loads(payload).map_rows(100), ROWS)
    with pytest.raises(EOFError):
        shard.read_spans(np.array([[99, 101]]))
    shard.discard_rows()
    assert not list(tmp_path.iterdir())


def test_writing_to_mapped_rows_leaves_the_file_unchanged(tmp_path):
    shard = FileShard(tmp_path / "rows", 3)
    shard.write_rows(0, ROWS)
    shard.map_rows(100)[:] = 0
    assert (tmp_path / "rows").read_bytes() == ROWS.tobytes()
