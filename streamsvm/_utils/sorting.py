"""Sorting faster than `np.argsort`, and selection for compiled code."""

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_strict


def argsort_hashes(hashes: np.ndarray) -> np.ndarray:
    """A stable argsort of uint64 values, which is fast if their high bits seldom tie."""
    mask = u64((1 << len(hashes).bit_length()) - 1)
    keys = hashes & ~mask | np.arange(len(hashes), dtype=u64)
    keys.sort()
    order = (keys & mask).view(np.int64)
    return order.take(np.argsort(hashes.take(order), kind="stable"))  # linear on sorted runs


@compile_strict
def select_value(values: np.ndarray, rank: int) -> float:
    """Return the value at index `rank` of the sorted `values`, which are reordered (Hoare's selection)."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while pivot < values[right]:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        low, high = left if right < rank else low, right if rank < left else high
    return values[rank]
