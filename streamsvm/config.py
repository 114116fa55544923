"""An estimator's parameters, validated and normalised."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from streamsvm.svm.losses import Loss


class Effort(NamedTuple):
    """Bounds on the work of a fit. They are counts and never times, so that the machine's load changes no result."""

    metric_steps: int
    metric_batch_rows: int
    overlap: float
    max_region_size: int
    tuning_regions: int
    calibration_regions: int
    base_model_members: int
    max_base_model_rows: int
    max_boosting_rounds: int
    boosting_work: float  # of one member: rounds times the histogram updates of a round
    learning_rate: float


EFFORTS = {
    "fast": Effort(40, 192, 0.5, 1024, 2, 8, 2, 1 << 16, 100, 3e8, 0.25),
    "balanced": Effort(100, 256, 1.5, 1024, 4, 24, 2, 400_000, 400, 4e9, 0.12),
    "best": Effort(300, 384, 3.0, 4096, 8, 64, 5, 1 << 19, 1000, 2e10, 0.05),
}
PROBE_EFFORT = EFFORTS["fast"]._replace(max_base_model_rows=1 << 15, max_boosting_rounds=50, learning_rate=0.3)


@dataclass(frozen=True)
class FitConfig:
    """The parameters that affect the model. Empty tuples and None stand for "auto"."""

    loss: Loss
    selects_loss: bool  # whether a robust loss may replace `loss`
    has_base_model: bool
    effort: Effort
    levels: tuple[float, ...]
    epsilon: float | None
    kernels: tuple[str, ...]
    costs: tuple[float, ...]
    gammas: tuple[float, ...]
    has_scale_gamma: bool  # gamma="scale": `gammas` is a placeholder until the features are encoded
    scaling: str | None
    selection: str
    voronoi: bool
    boxes: tuple[dict[Any, tuple[float, float]], ...]
    region_size: int | None
    overlap: float | None
    smooth: bool
    n_partitions: int
    class_weight: Any
    tol: float
    seed: int
    parameters: dict[str, Any]  # as the user gave them, in JSON's types
    target_count: int = 1  # with several, `levels` has an entry for each

    @property
    def is_target_unscaled(self) -> bool:
        """Whether the target has no offset, scale or calibration."""
        return self.scaling is None or not self.loss.has_target


@dataclass(frozen=True)
class Resources:
    """The parameters that affect only speed, memory use and checkpointing."""

    memory_budget: int | None
    n_jobs: int
    executor: Any
    work_dir: str | os.PathLike | None
    verbose: Any


_DEFAULT_REGION_SIZE = 1024
_MANY_TARGETS = 5  # these often share a factorisation, whose cost is cubic, so their regions start at half the size


class RegionConfig(NamedTuple):
    region_size: int
    overlap: float


def get_initial_region_config(config: FitConfig) -> RegionConfig:
    overlap = config.effort.overlap if config.overlap is None else config.overlap
    default_size = _DEFAULT_REGION_SIZE // (2 if config.target_count >= _MANY_TARGETS else 1)
    return RegionConfig(config.region_size or default_size, overlap)
