"""Starting points for many outputs of a quadratic loss, from one Cholesky factorisation that they share.

The factorisation is blocked into matrix products, which release the GIL and allow cancellation between them. It reads
the Gram matrix in fixed blocks, so the size of the kernel cache does not change the result.
"""

import numpy as np

from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.svm.gram import Gram, copy_gram_block
from streamsvm.svm.solver import Solution

_BLOCK_ROWS = 96
_MIN_CHOLESKY_OUTPUTS, _MAX_CHOLESKY_ROWS = 5, 2560


def get_max_cholesky_rows(output_count: int) -> int:
    """Return the row count up to which the outputs may share a factorisation, whose matrix every plan reserves."""
    return 0 if output_count < _MIN_CHOLESKY_OUTPUTS else _MAX_CHOLESKY_ROWS


def estimate_factorization_rounds(row_count: int) -> float:
    """Return the number of coordinate descent rounds that take as long as `solve_ridge_systems`, as measured."""
    return row_count * (14 + row_count / 280) / 1.1


def solve_ridge_systems(gram: Gram, rows: np.ndarray, ridges: np.ndarray, targets: np.ndarray) -> list[Solution] | None:
    """Solve (K + diag(ridges))·α = target on `rows` in float32, for `targets` of shape (outputs, len(rows)).

    Return None if float32 is too imprecise for the matrix.
    """
    factor, inverses = np.empty((len(rows), len(rows)), np.float32), []  # upper triangular, and its diagonal blocks'
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(rows), _BLOCK_ROWS)]
    solution = targets.T.astype(np.float32, order="C")
    for block in blocks:
        raise_if_cancelled()
        panel, above = copy_gram_block(gram, rows[block], rows[block.start :]), factor[: block.start, block]
        panel -= above.T @ factor[: block.start, block.start :]
        try:
            lower = np.linalg.cholesky(panel[:, : len(panel)] + np.diag(ridges[block]))
        except np.linalg.LinAlgError:
            return None
        inverses.append(inverse := np.linalg.inv(lower).astype(np.float32))
        np.matmul(inverse, panel[:, len(panel) :], out=factor[block, block.stop :])
        solution[block] = inverse @ (solution[block] - above.T @ solution[: block.start])
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        solution[block] = inverse.T @ (solution[block] - factor[block, block.stop :] @ solution[block.stop :])
    del factor
    alpha, fitted = np.zeros((2, len(targets), len(gram.diagonal)))
    alpha[:, rows], columns = solution.T, np.arange(len(gram.diagonal))
    for block in blocks:
        raise_if_cancelled()
        fitted += solution[block].T @ copy_gram_block(gram, rows[block], columns)
    if not np.isfinite(fitted).all():
        return None
    return [Solution(coefficients, values, 1.0, 0) for coefficients, values in zip(alpha, fitted, strict=True)]
