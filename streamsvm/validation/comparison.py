"""The one rule by which a candidate replaces another."""

import numpy as np

from streamsvm.config import SearchConfig

_TOTAL_CLIP_LEVEL = 0.99  # an outlier's loss, which no candidate changes much, must not dwarf every gain


def is_improvement(new_losses: np.ndarray, old_losses: np.ndarray, work_ratio: float, config: SearchConfig) -> bool:
    """Whether the loss on the same rows falls by more than its noise plus the penalty for more work.

    Less work earns the same amount as a credit.
    """
    gains = old_losses - new_losses
    if not len(gains) or not np.isfinite(gain := gains.sum()):
        return False
    sizes = np.abs(old_losses)
    limit = np.partition(sizes, rank := int(_TOTAL_CLIP_LEVEL * (len(sizes) - 1)))[rank] or np.inf
    penalty = config.work_penalty * np.log2(work_ratio) * np.minimum(sizes, limit).sum()
    return bool(gain > config.min_score * np.sqrt(len(gains)) * gains.std() + penalty)
