import os
import stat
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from streamsvm.execution.work_directory import create_work_directory, open_checkpoint_store, write_result_file

KILLED_RUN_SCRIPT = """
import os
from streamsvm.execution.work_directory import open_checkpoint_store
with open_checkpoint_store(None, "f", False) as run:
    os.kill(os.getpid(), 9)
"""


def test_records_persist_and_scratch_files_are_removed(tmp_path):
    with open_checkpoint_store(tmp_path, "f", False) as run:
        run.open_records("regions").commit_records({3: b"three"})
        run.stages.commit_arrays(0, {"a": np.arange(3)})
        write_result_file(run.directory, [(1, b"never collected")])
    assert sorted(os.listdir(run.directory)) == ["regions.journal", "stages.journal"]
    with open_checkpoint_store(tmp_path, "f", False) as run, open_checkpoint_store(tmp_path, "g", False) as other:
        assert run.open_records("regions").read_record(3) == b"three" and run.stages.read_arrays(0)["a"].tolist() == [
            0,
            1,
            2,
        ]
        assert 3 not in other.open_records("regions")
        assert stat.S_IMODE(run.directory.stat().st_mode) == 0o700  # it holds training rows


def test_result_file_is_committed_unless_truncated(tmp_path):
    expected = {5: b"five", 2: b"", 8: bytes(range(256)) * 9000}
    with open_checkpoint_store(tmp_path, "f", False) as run:
        records, truncated = run.open_records("regions"), write_result_file(run.directory, [(1, b"one")])
        os.truncate(truncated.path, truncated.path.stat().st_size - 1)
        with pytest.raises(EOFError, match="has 42 bytes, expected 43"):
            records.commit_records(truncated)
        records.commit_records(complete := write_result_file(run.directory, expected.items()))
        records.commit_records({3: b"three"})
        expected[3] = b"three"
        assert {key: records.read_record(key) for key in expected} == expected and not complete.path.exists()
    with open_checkpoint_store(tmp_path, "f", False) as run:
        records = run.open_records("regions")
        assert {key: records.read_record(key) for key in range(10) if key in records} == expected


def test_only_runs_with_equal_fingerprints_exclude_each_other(tmp_path):
    with open_checkpoint_store(tmp_path, "f", False) as run, open_checkpoint_store(tmp_path, "g", False):
        result_file = write_result_file(run.directory, [(1, b"one")])
        with pytest.raises(RuntimeError, match="Another run"), open_checkpoint_store(tmp_path, "f", False):
            pass
        run.stages.commit_records(result_file)
        assert run.stages.read_record(1) == b"one"
    with open_checkpoint_store(tmp_path, "f", False):
        pass
    assert not list(tmp_path.rglob("*lock"))


def test_work_directory_below_a_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        create_work_directory(tmp_path / "file" / "run")


def test_next_run_removes_killed_run_directory_and_keeps_active_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "streamsvm-mine").mkdir()
    with open_checkpoint_store(None, "f", False) as active_store:
        if active_store.directory.parent != tmp_path.resolve():
            pytest.skip("the test directory is in memory, so runs avoid it")
        before = set(os.listdir(tmp_path))
        subprocess.run(
            [sys.executable, "-c", KILLED_RUN_SCRIPT], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False
        )
        assert set(os.listdir(tmp_path)) > before
        with open_checkpoint_store(None, "f", False):
            pass
        assert set(os.listdir(tmp_path)) == before
    assert os.listdir(tmp_path) == ["streamsvm-mine"]
