"""Subsets of rows, stored as one bit per row, and the hashes that choose them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from streamsvm.io.categories import convert_to_categories, normalize_category
from streamsvm.io.values import Values

BLOCK_ROWS = 1 << 16


class Selection:
    def __init__(self, bits: np.ndarray, depth: int) -> None:
        self.bits = bits
        self.depth = depth  # the number of splits that produced it
        step = BLOCK_ROWS // 8
        counts = [int(np.bitwise_count(bits[start : start + step]).sum()) for start in range(0, len(bits), step)]
        self._block_offsets = np.cumsum([0, *counts])
        self.n_rows = int(self._block_offsets[-1])

    def get_mask(self, start: int, stop: int) -> np.ndarray:
        return np.unpackbits(self.bits[start // 8 : (stop + 7) // 8])[start % 8 :][: stop - start].view(bool)

    def find_row_number(self, index: int) -> int:
        """Return the index among all rows of the selected row `index`."""
        block = int(np.searchsorted(self._block_offsets, index, side="right")) - 1
        start = block * BLOCK_ROWS
        return start + int(np.flatnonzero(self.get_mask(start, start + BLOCK_ROWS))[index - self._block_offsets[block]])


def select_rows(masks: Iterable[np.ndarray], parent: Selection | None) -> Selection:
    """Select the rows of `parent` that are true in `masks`, which cover all rows in order."""
    packed, pending = [], np.empty(0, bool)
    for mask in masks:
        pending = np.concatenate([pending, mask])
        aligned_length = len(pending) // 8 * 8
        packed.append(np.packbits(pending[:aligned_length]))
        pending = pending[aligned_length:]
    bits = np.concatenate([*packed, np.packbits(pending)])
    return Selection(bits & parent.bits, parent.depth) if parent else Selection(bits, 0)


def split_rows(
    keys: Iterable[np.ndarray], parent: Selection, test_size: float, random_state: Any
) -> tuple[Selection, Selection]:
    """Split `parent` into (train, test) by the hash of `keys`, which cover all rows in order."""
    depth = parent.depth + 1
    # The depth changes the salt. Otherwise a second split with the same seed would leave one side empty.
    salt = np.random.default_rng(random_state).integers(2**64, size=depth, dtype=np.uint64)[-1]
    test = select_rows((_mix_bits(_mix_bits(block) + salt) < np.uint64(test_size * 2.0**64) for block in keys), parent)
    return Selection(parent.bits & ~test.bits, depth), Selection(test.bits, depth)


def hash_groups(values: Values) -> np.ndarray:
    """Return a 64-bit key for each row, equal for equal values of any type."""
    coded = convert_to_categories(values)
    keys = [xxhash.xxh3_64_intdigest(normalize_category(level).encode()) for level in coded.levels.tolist()]
    return coded.map_levels(np.array(keys, np.uint64), 0)


def _mix_bits(keys: np.ndarray) -> np.ndarray:
    """The finaliser of the SplitMix64 generator."""
    keys = (keys ^ (keys >> 30)) * 0xBF58476D1CE4E5B9
    keys = (keys ^ (keys >> 27)) * 0x94D049BB133111EB
    return keys ^ (keys >> 31)
