"""Small auxiliary models: boosted trees on each half of a sample, which score the other half."""

import numpy as np

from streamsvm._utils.threads import open_thread_map
from streamsvm.base_model.boosting import fit_boosted_trees
from streamsvm.base_model.sampling import BinnedRows, fit_binning, join_binned_rows
from streamsvm.config import BoostingConfig
from streamsvm.model.base_model import BaseModel, sum_base_models
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.task import Task

_BINNING_ROWS = 4096


def assign_halves(rows: Sample) -> np.ndarray:
    """Different folds hold different groups. Rows of one fold are divided at random."""
    halves = rows.folds % 2
    is_balanced = np.bincount(halves, minlength=2).min() >= rows.row_count / 4
    return halves if is_balanced else (rows.indices % 2).astype(np.uint8)


def cross_fit_trees(
    inputs: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    halves: np.ndarray,
    task: Task,
    config: BoostingConfig,
    thread_count: int,
) -> tuple[BaseModel, np.ndarray]:
    """Return the mean of the two models, which start from a score of 0, and each row's held-out scores."""
    binning, no_keys = fit_binning(inputs[:: -(-len(inputs) // _BINNING_ROWS)]), np.empty((0, len(halves)), np.float32)
    rows = BinnedRows(binning.assign_bins(inputs), y.astype(np.float32), weights.astype(np.float32), halves, no_keys)
    sample, held_out_scores = join_binned_rows([rows], binning, np.zeros(inputs.shape[1], np.int64)), np.empty(y.shape)

    def fit_member(half: int) -> BaseModel:
        scores, is_held_out = np.zeros(sample.rows.y.shape, np.float32), sample.rows.folds == half
        member, _ = fit_boosted_trees(sample, task, config, is_held_out, scores, np.random.default_rng(half))
        held_out_scores[:, halves == half] = scores[:, is_held_out]
        return member

    with open_thread_map(min(thread_count, 2)) as thread_map:
        return sum_base_models(list(thread_map(fit_member, (0, 1))), [0.5, 0.5]), held_out_scores
