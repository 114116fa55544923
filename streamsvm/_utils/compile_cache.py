"""A numba cache that recompiles damaged entries. numba's own raises on them, or runs the damaged machine code."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Unpickling damaged bytes can raise any exception, so every exception is a cache miss."""

    def _load_index(self) -> dict:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        with suppress(OSError):  # a full or read-only cache costs only compilation time
            super().save(key, (xxhash.xxh3_64_digest(payload), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if checksum == xxhash.xxh3_64_digest(payload):
                stored_key, data = pickle.loads(payload)
                if stored_key == key:  # a damaged index can name the file of another signature
                    return data
        return None


class ChecksummedFunctionCache(FunctionCache):
    """Raises RuntimeError if no cache directory is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba's version first imports all of its compiler and scipy.linalg, which only a cache miss needs."""
        rtsys.initialize(target_context)  # defines the runtime symbols that cached code may reference
        return self._load_overload(sig, target_context)
