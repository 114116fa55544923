"""A fitted model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamsvm.model.background import Background
from streamsvm.model.base_model import BaseModel
from streamsvm.model.combination import Combination, count_outputs
from streamsvm.model.encoder import Encoder
from streamsvm.model.intervals import IntervalModel
from streamsvm.model.links import LossDescription
from streamsvm.model.regions import Regions
from streamsvm.model.schema import Schema
from streamsvm.model.target_scales import TargetScales
from streamsvm.model.trend import NO_TREND, Trend


@dataclass(frozen=True)
class Provenance:
    """What a model was trained from. Model files store the field names, and `provenance_` shows them."""

    data_hash: str
    n_rows: int
    target: str | None
    parameters: dict[str, Any]
    version: str
    region_size: int
    overlap: float


@dataclass(frozen=True, eq=False)
class Model:
    schema: Schema
    classes: np.ndarray | None
    loss: LossDescription
    levels: tuple[float, ...]  # a multi-output model has 0.5 for each target
    target_names: tuple[str, ...]  # of a multi-output model
    target_scales: TargetScales
    encoder: Encoder  # of the regions
    regions: Regions
    base_encoder: Encoder  # of the base model, the far model and the noise model
    base_model: BaseModel
    far_model: BaseModel  # for rows outside the regions' support; empty where the base model serves those too
    combination: Combination
    intervals: IntervalModel
    background: Background
    provenance: Provenance
    validation_score: float  # NaN if no rows were held out
    trend: Trend = NO_TREND
    format2_points: np.ndarray | None = (
        None  # the background rows of a migrated model, as they were encoded in training
    )

    @property
    def n_outputs(self) -> int:
        return count_outputs(0 if self.classes is None else len(self.classes), self.levels)

    def get_far_model(self) -> BaseModel:
        return self.base_model if self.far_model.is_empty else self.far_model

    def check_single_target(self, operation: str) -> None:
        if self.target_names:
            raise ValueError(
                f"{operation} requires a model of one target, and this one has {len(self.target_names)}. "
                "Fit a model for each target."
            )
