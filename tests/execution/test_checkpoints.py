from typing import NamedTuple

import numpy as np
import pytest

from streamsvm.execution import work_directory
from streamsvm.execution.checkpoints import compute_digest, load_checkpoint, save_checkpoint
from streamsvm.execution.work_directory import open_checkpoint_store

KEY = 2


class Original(NamedTuple):
    size: int
    weights: np.ndarray | None


class Renamed(NamedTuple):
    size: int
    sample_weights: np.ndarray | None


@pytest.mark.parametrize("weights", [None, np.ones(2)])
def test_missing_field_raises_and_stored_none_loads(tmp_path, weights):
    with open_checkpoint_store(tmp_path, "f", False) as store:
        save_checkpoint(store.stages, KEY, Original(3, weights))
    with open_checkpoint_store(tmp_path, "f", False) as store:
        np.testing.assert_equal(load_checkpoint(store.stages, KEY, Original), (3, weights))
        with pytest.raises(ValueError, match=r"no field 'value\.sample_weights'"):
            load_checkpoint(store.stages, KEY, Renamed)


def test_checkpoint_of_another_version_is_neither_read_nor_deleted(tmp_path, monkeypatch):
    with open_checkpoint_store(tmp_path, "f", False) as store:
        save_checkpoint(store.stages, KEY, Original(3, None))
    monkeypatch.setattr(work_directory, "CHECKPOINT_VERSION", work_directory.CHECKPOINT_VERSION + 1)
    with open_checkpoint_store(tmp_path, "f", False) as store:
        assert KEY not in store.stages
    monkeypatch.undo()
    with open_checkpoint_store(tmp_path, "f", False) as store:
        assert KEY in store.stages


def test_digests_of_different_values_differ():
    assert len({compute_digest(value) for value in (1, 2, 1.0, (1, 2), np.ones(2), "1", None)}) == 7
