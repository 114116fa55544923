import errno
import os
import subprocess
import sys
from unittest import mock

import pytest

from streamsvm._utils.atomic_write import (
    get_sidecar_path,
    hold_file_lock,
    replace_file_atomically,
    require_space,
    sync_path,
)


def test_the_file_is_synced_then_renamed_then_its_directory_synced(tmp_path, monkeypatch):
    target, synced = tmp_path / "a", []
    target.write_text("old")
    target.chmod(0o600)
    get_sidecar_path(target, "partial").write_text("left by a killed run")
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.read_text()))
    )
    with replace_file_atomically(target) as partial, open(partial, "x") as file:
        file.write("new")
    assert synced == [(target.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]
    assert (os.listdir(tmp_path), target.stat().st_mode & 0o777) == (["a"], 0o600)


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (tmp_path / "a").write_text("old")
    with (
        pytest.raises(OSError, match=f"No space.*{tmp_path / 'a'}"),
        replace_file_atomically(tmp_path / "a") as partial,
    ):
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_write_that_fails_inside_hdf5_names_the_file(tmp_path):
    code = """
import resource, sys
from streamsvm.datasets import write_thesis_data
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
write_thesis_data(sys.argv[1], 10_000)
"""
    run = subprocess.run([sys.executable, "-c", code, tmp_path / "a.h5"], capture_output=True, text=True)
    assert run.stderr.splitlines()[-1] == f"OSError: [Errno 27] File too large: '{tmp_path / 'a.h5'}'"
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES])
def test_directory_that_refuses_fsync_is_accepted(tmp_path, code):
    with (
        mock.patch.object(os, "fsync", side_effect=[None, OSError(code, "refused")]),
        replace_file_atomically(tmp_path / "a") as partial,
    ):
        partial.write_text("new")
    assert (tmp_path / "a").read_text() == "new"


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_write_error_from_fsync_is_raised(tmp_path, code):
    with mock.patch.object(os, "fsync", side_effect=OSError(code, "failed")), pytest.raises(OSError, match="failed"):
        sync_path(tmp_path)


def test_space_is_checked_for_a_nonexistent_directory(tmp_path):
    require_space(tmp_path / "new", 1)
    with pytest.raises(OSError, match=r"1 EB needed.*new"):
        require_space(tmp_path / "new", 10**18)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_locks_is_written_and_still_excludes_a_second_writer(tmp_path, code):
    with mock.patch("fcntl.flock", side_effect=OSError(code, "")), replace_file_atomically(tmp_path / "a") as partial:
        partial.write_text("new")
        with pytest.raises(TimeoutError), hold_file_lock(get_sidecar_path(tmp_path / "a", "lock"), timeout=0):
            pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_lock_of_a_killed_process_is_broken_on_a_file_system_without_locks(tmp_path):
    code = """
import os, pathlib, sys
from streamsvm._utils import atomic_write
atomic_write.supports_file_locks = lambda directory: False
with atomic_write.hold_file_lock(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "lock"], check=True)
    assert (tmp_path / "lock").exists()
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "")), hold_file_lock(tmp_path / "lock", timeout=0):
        assert str(os.getpid()) in (tmp_path / "lock").read_text()


def test_only_a_directory_that_is_a_zarr_store_is_replaced(tmp_path):
    (target := tmp_path / "a.zarr").mkdir()
    (target / "notes").touch()
    with pytest.raises(IsADirectoryError), replace_file_atomically(target):
        pass
    (target / "zarr.json").write_text("old")
    with replace_file_atomically(target) as partial:
        partial.mkdir()
        (partial / "zarr.json").write_text("new")
    assert (os.listdir(tmp_path), [path.read_text() for path in target.iterdir()]) == (["a.zarr"], ["new"])
