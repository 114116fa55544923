"""A numba cache that recompiles damaged and outdated entries. numba's own raises on them, or runs them."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


@cache
def _hash_package_source() -> str:
    """numba's stamp covers only a function's own file, but its machine code includes the functions that it calls."""
    root, digest = Path(__file__).parents[1], xxhash.xxh3_128()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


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
        self._cache_file = _ChecksummedCacheFile(self.cache_path, self._impl.filename_base, _hash_package_source())

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba's version first imports all of its compiler and scipy.linalg, which only a cache miss needs."""
        rtsys.initialize(target_context)  # defines the runtime symbols that cached code may reference
        return self._load_overload(sig, target_context)
