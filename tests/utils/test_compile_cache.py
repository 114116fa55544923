import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import streamsvm
from streamsvm._utils.compiled import compile_strict


def add_one(value):
    return value + 1


def flip_machine_code_bit(content):
    index = content.find(b"\x7fELF") + 100
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def count_cache_hits():
    dispatcher = compile_strict(add_one)
    assert dispatcher(1) == 2
    return dispatcher.stats.cache_hits.total()


@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: content[:-20]),
        ("nbc", lambda content: bytes(len(content))),
        ("nbc", flip_machine_code_bit),
    ],
)
def test_damaged_cache_file_is_recompiled_and_repaired(tmp_path, suffix, corrupt):
    assert count_cache_hits() == 0
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_cache_on_a_full_disk_is_skipped(monkeypatch):
    def fail_replace(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", fail_replace)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_upgrade_that_changes_only_a_callee_runs_no_old_machine_code(tmp_path):
    """numba's own cache checks only the file of the function that it loads."""
    package = tmp_path / "installation" / "streamsvm"
    shutil.copytree(Path(streamsvm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    template = "from streamsvm._utils.compiled import compile_strict\n{}\n@compile_strict\ndef {}():\n    return {}\n"
    imports = "from streamsvm.callee import get_value"
    (package / "caller.py").write_text(template.format(imports, "double_value", "2 * get_value()"))
    code = "from streamsvm.caller import double_value as f; print(f(), f.stats.cache_hits.total())"

    def run_installation(value):
        (package / "callee.py").write_text(template.format("", "get_value", value))
        options = {"cwd": package.parent, "env": os.environ | {"PYTHONPATH": str(package.parent)}, "text": True}
        return subprocess.check_output([sys.executable, "-B", "-c", code], **options).split()

    assert [run_installation(value) for value in (1, 1, 4)] == [["2", "0"], ["2", "1"], ["8", "0"]]
