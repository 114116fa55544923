"""A compiled copy of columns into the rows of a matrix, several times as fast as NumPy's strided copy."""

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.simd import interleave_block


@compile_strict
def interleave_vectors(vectors: tuple[np.ndarray, ...], out: np.ndarray, first_column: int) -> None:
    """Copy 8 vectors of at least 8 rows. The last block overlaps the previous one."""
    for row in range(0, len(out), 8):
        interleave_block(vectors, out, min(row, len(out) - 8), first_column)
