"""The states in which a crash could leave a directory, at each write, sync, rename and removal."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

MUTATING_CALLS = ("pwrite", "fsync", "replace", "unlink", "mkdir")


class CrashSimulator:
    """Tracks durable state: a file's bytes as of its last fsync, and a directory's entries as of its own."""

    def __init__(self, root, get_progress=lambda: None):
        self.root, self._get_progress = root, get_progress
        self.crash_states = {}  # (name, bytes or None for a directory) pairs -> the latest progress in that state
        self.calls = dict.fromkeys(MUTATING_CALLS, 0)
        self._bytes, self._names, self._exit_stack = {}, {}, ExitStack()
        for path in (root, *root.rglob("*")):
            self._record_sync(path)

    def _pin_inode(self, path):
        self._exit_stack.callback(os.close, os.open(path, os.O_RDONLY))  # so that no other file reuses its inode
        return path.stat().st_ino

    def _record_sync(self, path):
        if path.is_dir():
            self._names[path.stat().st_ino] = {
                child.name: (self._pin_inode(child), child.is_dir()) for child in path.iterdir()
            }
        else:
            self._bytes[self._pin_inode(path)] = path.read_bytes()

    def _iter_durable_entries(self, directory, prefix):
        for name, (inode, is_directory) in self._names.get(directory, {}).items():
            yield prefix / name, None if is_directory else self._bytes.get(inode, b"")
            if is_directory:
                yield from self._iter_durable_entries(inode, prefix / name)

    def _record_crash_states(self):
        killed, unsynced_lost, torn = [], [], []
        for path in self.root.rglob("*"):
            name = path.relative_to(self.root)
            content, synced = (
                (None, None) if path.is_dir() else (path.read_bytes(), self._bytes.get(path.stat().st_ino, b""))
            )
            killed.append((name, content))
            unsynced_lost.append((name, synced))
            torn.append(
                (
                    name,
                    content
                    if content == synced
                    else content[: (len(synced) + len(content)) // 2].ljust(len(content), b"\0"),
                )
            )
        for state in (killed, unsynced_lost, torn, self._iter_durable_entries(self.root.stat().st_ino, Path())):
            self.crash_states[tuple(sorted(state))] = self._get_progress()

    def _patch_call(self, name):
        original = getattr(os, name)

        def record_call(*arguments, **options):
            self.calls[name] += 1
            self._record_crash_states()
            result = original(*arguments, **options)
            if name == "fsync":
                inode = os.fstat(arguments[0]).st_ino
                for path in (self.root, *self.root.rglob("*")):
                    if path.stat().st_ino == inode:
                        self._record_sync(path)
            return result

        return mock.patch.object(os, name, record_call)

    @contextmanager
    def intercept_calls(self):
        with self._exit_stack, ExitStack() as stack:
            for name in MUTATING_CALLS:
                stack.enter_context(self._patch_call(name))
            yield self
            self._record_crash_states()

    def get_durable_state(self):
        return dict(self._iter_durable_entries(self.root.stat().st_ino, Path()))


def restore_state(state, directory):
    directory.mkdir()
    for name, content in state:
        if content is None:
            (directory / name).mkdir()
        else:
            (directory / name).write_bytes(content)
    return directory
