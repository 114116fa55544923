"""numba compilation decorators, and arrays that suit vector instructions."""

import ctypes
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from streamsvm._utils.compile_cache import ChecksummedFunctionCache

LANES = 64
"""Vector loops run over multiples of this length, so that no scalar tail is left."""


def _make_compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    # Callers own all memory: without numba's runtime, array views cost no atomic reference counts.
    options |= {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

    def compile_function(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # raised where no cache directory is writable
            dispatcher._cache = ChecksummedFunctionCache(function)
        return dispatcher

    return compile_function


compile_strict = _make_compiler(fastmath=False)
"""IEEE arithmetic, for code that must detect NaN or give identical results wherever it is inlined."""

compile_vectorized = _make_compiler(fastmath=True)
"""Reordered arithmetic, for loops over finite numbers."""

compile_inlined = _make_compiler(fastmath=False, forceinline=True)
"""IEEE arithmetic, for functions of vectors, which a call would pass through memory."""


def define_intrinsic(generate_code: Callable[..., Any]) -> Any:
    """numba's annotation of its own decorator counts the typing context among a call's arguments."""
    return intrinsic(generate_code)


@define_intrinsic
def float_to_bits(_context: Any, _value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return numba.int32(numba.float32), generate


def pad_length(length: int) -> int:
    """The next multiple of LANES."""
    return -(-length // LANES) * LANES


def allocate_aligned_zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % 64 // 4
    return buffer[start : start + size].reshape(shape)
