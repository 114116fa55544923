import os

import pytest

from streamsvm.execution.journal import Journal

PAYLOADS = {3: b"first", -1: b"", 7: b"third one"}


def read_payloads(path):
    with Journal(path) as journal:
        return {key: journal.read(offset, size) for key, offset, size in journal.records()}


@pytest.fixture
def path(tmp_path, monkeypatch):
    original_pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: original_pwrite(descriptor, data[:7], offset))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with Journal(tmp_path / "journal") as journal:
        for key, payload in PAYLOADS.items():
            journal.append(key, payload)
    return journal.path


def test_truncated_tail_is_dropped_and_append_succeeds(path):
    content = path.read_bytes()
    with Journal(path) as journal:
        ends = {key: offset + size for key, offset, size in journal.records()}
    assert read_payloads(path) == PAYLOADS
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with Journal(path) as journal:
            journal.append(9, b"new")
        assert read_payloads(path) == {key: PAYLOADS[key] for key in ends if ends[key] <= length} | {9: b"new"}


def test_any_flipped_byte_invalidates_exactly_one_record(path):
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :])
        payloads = read_payloads(path)
        assert len(payloads) == 2
        assert payloads.items() <= PAYLOADS.items()
