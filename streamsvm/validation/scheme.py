"""Folds. A held-out row must relate to the training rows as a new row will."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import hash_keys

FOLD_COUNT = 5
HOLDOUT_FOLD = FOLD_COUNT  # of the rows of `X_val`


class ValidationScheme(NamedTuple):
    """Rows are dealt at random, so that the copies of a duplicate row validate each other, as new copies will.

    The user's groups are dealt whole. With `X_val`, its rows replace the folds wherever a model is judged.
    """

    seed: int
    has_holdout: bool
    group_hashes: np.ndarray  # sorted: the groups of the sample, which are dealt so that the folds are balanced
    group_folds: np.ndarray

    @property
    def has_groups(self) -> bool:
        return len(self.group_hashes) > 0

    @property
    def fold_count(self) -> int:
        return min(len(self.group_hashes) or FOLD_COUNT, FOLD_COUNT)

    def get_held_out_fold(self, member: int) -> int:
        return HOLDOUT_FOLD if self.has_holdout else member

    def assign_folds(self, row_indices: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Each run of `FOLD_COUNT` rows has every fold, in a random rotation, so that no fold of few rows is empty."""
        if groups is None:
            return (
                (hash_keys(row_indices // FOLD_COUNT, self.seed) >> 32) + row_indices.astype(np.uint64)
            ) % FOLD_COUNT
        folds = (hash_keys(groups, self.seed) >> 32) % FOLD_COUNT
        positions = self.group_hashes.searchsorted(groups).clip(max=len(self.group_hashes) - 1)
        return (
            np.where(self.group_hashes[positions] == groups, self.group_folds[positions], folds)
            if self.has_groups
            else folds
        )


def create_validation_scheme(sampled_groups: np.ndarray, has_holdout: bool, seed: int) -> ValidationScheme:
    hashes, counts = np.unique(sampled_groups, return_counts=True)
    if len(hashes) == 1:
        raise ValueError("groups must have at least two different values, so that some rows can be held out")
    folds = np.empty(len(hashes), np.uint8)
    turns = np.arange(len(hashes)) % (2 * FOLD_COUNT)
    folds[np.argsort(-counts, kind="stable")] = np.minimum(turns, 2 * FOLD_COUNT - 1 - turns)
    return ValidationScheme(seed, has_holdout, hashes, folds)
