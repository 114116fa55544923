"""Every setting that affects a model: the estimator's parameters, and the learner's own constants with their reasons.

Work is bounded by counts and never by times, so that the machine's load changes no result.
"""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from streamsvm.model.kernels import KERNELS

if TYPE_CHECKING:
    from streamsvm.svm.losses import Loss


PENALTY_STRENGTH = 0.18  # the theory leaves it open; on six real sets this came nearest to validation


@dataclass(frozen=True)
class SampleConfig:
    """The rows that the stages before the partition hold in memory."""

    max_rows: int = 1 << 17
    max_values: int = 1 << 22  # of a sample's features, so that wide rows stay within the smallest memory budget
    statistics_rows: int = 1 << 15  # enough for quantiles, bin edges and centres
    dense_cell_rows: int = 4096  # a dense sample takes whole cells of this size, each several regions wide
    min_cell_count: int = 16  # a small sample takes smaller cells, as a few would not represent the data
    max_expanded_rows: int = 100  # below this total, an integer weight is replaced by that many copies of its row


@dataclass(frozen=True)
class EncoderConfig:
    scaling: str | None = "learned"
    periods: dict[Any, float] = field(default_factory=dict)  # by feature
    coordinates: tuple[Any, ...] | None = None  # the longitude and the latitude; None takes them from their units
    calendar_periods: tuple[float, ...] = (86_400.0, 604_800.0, 31_556_952.0)  # a day, a week and a year of seconds
    min_cycle_count: float = 1.0  # of a calendar period in the data, without which its cycle only restates the time
    max_one_hot_levels: int = 4  # with more levels, a category is described by their effects on the target
    max_indicators: int = 8  # of the most frequent levels, which then still get one
    min_indicator_fraction: float = 0.02
    max_effect_columns: int = 3
    in_fold_level_rows: int = 256  # a row changes the effect of so frequent a level too little to reveal its target
    effect_clip_level: float = 0.002  # of each tail of the target, so that an outlier decides no effect
    novelty_distance: float = 1e3  # for outlier detection: of an unseen level, or a change in a constant feature


@dataclass(frozen=True)
class ProjectionConfig:
    """Wide sparse rows become linear scores, singular vectors and a few of their columns."""

    max_unprojected_columns: int = 512
    max_density: float = 0.05  # above it, the dense rows are hardly larger
    max_scores: int = 32  # more outputs are projected onto random directions
    component_count: int = 8
    frequent_column_count: int = 16
    useful_column_count: int = 24
    min_useful_column_rows: int = 20  # a rarer column that is selected by its effect would mislead validation

    @property
    def max_width(self) -> int:
        return self.max_scores + self.component_count + self.frequent_column_count + self.useful_column_count


@dataclass(frozen=True)
class BoostingConfig:
    max_rounds: int = 400
    learning_rate: float = 0.15
    max_work: float = 4e9  # histogram updates of one member; fewer rounds then take larger steps
    min_round_fraction: float = 0.2
    rows_per_leaf: int = 200
    min_leaves: int = 16
    max_leaves: int = 255
    max_tree_features: int = 32
    split_feature_fraction: float = 0.5  # random subsets decorrelate the trees
    l2_penalty_rows: float = 10.0
    min_leaf_rows: float = 3.0
    added_variance: float = 0.4  # of a gradient sum, by the sampling of the rows that choose the splits
    # The first trees take only significant splits, so that strong effects are fitted before noise stops the boosting.
    min_split_gain: float = 16.0  # in units of one split's gain by chance
    pruned_rounds: int = 40  # over which that minimum falls to 0
    tree_cost: float = 0.05  # in nats: a few held-out rows are often separable, and would reward every further tree
    early_stopping_rounds: int = 12  # or a quarter of the rounds so far, if that is more


@dataclass(frozen=True)
class LossSelectionConfig:
    """loss="auto" takes the Huber loss for residuals with a gap or a heavy tail."""

    boosting: BoostingConfig = BoostingConfig(max_rounds=30, learning_rate=0.4, max_leaves=16, l2_penalty_rows=1.0)
    min_rows: int = 50
    max_rows: int = 1 << 13
    outlier_gap: float = 50.0  # the two largest values of a Pareto tail of index 1.5 differ so in 0.3% of samples
    max_outlier_fraction: float = 0.05
    min_unexplained_fraction: float = 0.5  # of a target beyond the gap, for it to be an outlier
    tail_level: float = 0.02  # a long tail extends to twice this quantile
    max_tail_index: float = 1.5  # Cauchy noise has 1, and Student's t with 2 degrees of freedom has 2
    max_underfit_score: float = 2.0  # in standard errors, of how often the trees move towards the tail's targets
    min_tail_fraction: float = 0.25  # on each side: costs and counts have a heavy tail on one


@dataclass(frozen=True)
class BaseModelConfig:
    boosting: BoostingConfig = BoostingConfig()
    max_rows: int = 400_000
    max_sample_bytes: int = 40 << 20
    min_rows: int = 20  # fewer leave too few held-out rows to stop the boosting
    max_outputs: int = 64
    min_members: int = 2
    member_work: float = 3e8  # further members are added within this work, as averaging helps small and noisy data
    max_linear_features: int = 512
    linear_extrapolation: float = 3.0  # the linear term continues for this many central ranges on each side
    block_count: int = 10  # of consecutive rows: a far member holds out the first or the last
    min_autocorrelation: float = 0.1  # of the residuals along an order, for a far model to be fitted
    cluster_resolution: float = 4.0  # cells for each standard deviation, within which rows are near-duplicates
    far_work_fraction: float = 0.4
    monotonic: Any = None  # as the estimator's `monotonic_cst`


@dataclass(frozen=True)
class MetricConfig:
    round_count: int = 6  # the neighbourhoods are found again before each round
    steps_per_round: int = 12
    batches_per_step: int = 8
    rows_per_batch: int = 500  # a smaller sample has fewer batches in a step, as they would repeat its rows
    batch_rows: int = 256
    batch_overlap: float = 0.5
    initial_spread: float = 0.5  # of all features together, in kernel widths
    initial_ridge: float = 0.3
    initial_smoothing: float = 0.2
    initial_offset_fraction: float = 0.3
    max_smoothing: float = 8.0  # float32 resolves the kernel up to here, where it is nearly Gaussian
    scale_rate: float = 0.2  # Adam's steps, for the logarithms of the scales, the ridge and the smoothing
    gain_power: float = 0.5  # a feature's first scale follows its gain in the trees, which is a squared effect
    kernel_rate: float = 0.3
    max_precise_loss: float = 3e-3  # of the target's variance: float32 limits a lower one, so it is searched in float64
    min_round_gain: float = 0.06  # after a round that gains this much, one more is added
    max_added_rounds: int = 6
    warp_rate: float = 0.06
    matrix_rate: float = 0.02
    offset_rate: float = 0.05
    moment_decay: float = 0.9
    # With fewer anchors than these for each column, the metric overfits them.
    scale_anchors: float = 100.0  # so the scales take smaller steps
    shape_anchors: float = 1000.0  # so do the warps and the matrix
    low_noise: float = 0.1  # below this unexplained fraction of the variance, those two shrink with it
    validation_anchors: float = 30.0  # with fewer, some folds are reserved for validating the metric
    reserved_fraction: float = 0.4
    min_reserved_rows: int = 40  # fewer could give no interval
    max_rank: int = 64
    max_responses: int = 16  # more outputs are projected onto random directions
    resolved_rows: int = 32  # the second start scales a feature until this many rows share a kernel width
    min_start_score: float = 5.0  # in standard errors, of the autocorrelation that calls for the second start
    knot_count: int = 31
    min_linear_correlation: float = 0.97  # a feature this close to its ranks starts without a warp, and so no kink
    pruned_fractions: tuple[float, ...] = (0.3, 0.1, 0.03, 0.01)  # of a neighbourhood's variance, tried in turn
    check_batches: int = 48  # on which a simpler metric is compared
    simplification_tolerance: float = 0.003  # of the loss, for dropping features, directions or warps


@dataclass(frozen=True)
class PartitionConfig:
    region_size: int | None = None
    overlap: float | None = None
    is_voronoi: bool = False
    boxes: tuple[dict[Any, tuple[float, float]], ...] = ()
    partition_count: int = 1
    is_smooth: bool = True
    gain_weight: float = 5.0  # of the residual variance that a split explains, beside its feature's relative variance


@dataclass(frozen=True)
class SvmConfig:
    """Empty tuples stand for "auto"."""

    kernels: tuple[str, ...] = ()
    c_values: tuple[float, ...] = ()
    gammas: tuple[float, ...] = ()
    has_scale_gamma: bool = False  # gamma="scale": `gammas` is a placeholder until the features are encoded
    degree: int = 3
    coef0: float = 1.0
    epsilon: float | None = None
    tol: float = 1e-3
    is_learned: bool = True  # scaling="learned"
    is_unscaled: bool = False  # the target has no intercept, scale or calibration
    max_rounding_step: float = 0.02  # of stored coordinates, relative to the noise in units of the kernel's amplitude
    penalty_strength: float = 0.0  # on ‖f‖, for selection="penalty"

    @property
    def is_stationary(self) -> bool:
        return all(KERNELS[kernel].stationary for kernel in self.kernels)

    @property
    def is_automatic(self) -> bool:
        return self.is_learned and not (self.kernels or self.c_values or self.gammas)

    @property
    def is_fixed(self) -> bool:
        """Whether the user left nothing to select."""
        has_one_gamma = len(self.gammas) == 1 or all(not KERNELS[kernel].gamma_power for kernel in self.kernels)
        return len(self.kernels) == len(self.c_values) == 1 and has_one_gamma

    @property
    def has_lists(self) -> bool:
        return max(len(self.kernels), len(self.c_values), len(self.gammas)) > 1

    @property
    def normalizes_regions(self) -> bool:
        """Whether `gamma` applies to coordinates that have a total variance of 1 in each region."""
        return self.is_learned and (bool(self.gammas) or not self.is_stationary)


@dataclass(frozen=True)
class SearchConfig:
    region_shapes: tuple[tuple[int, float], ...] = ((256, 0.25), (256, 1.0), (512, 1.0), (1024, 1.0), (1024, 2.0))
    # The work of an iterative solver grows only with the square of the rows, and its losses need more of them.
    iterative_shapes: tuple[tuple[int, float], ...] = ((1024, 0.5), (1024, 2.0))
    max_region_count: int = 1 << 16  # more rows take larger regions, so that their index stays small
    free_work: float = 3e7  # in kernel entries: the search starts at the largest shape that needs no more
    fixed_work: float = 3e8  # of the other stages, in the same units
    row_work: float = 1e3  # the same, for each row
    node_work: float = 0.02  # for each row and each node of the base model, where the regions have offsets
    work_penalty: float = 0.01  # the fraction of the loss that a doubling of the work has to gain
    min_score: float = 1.0  # in standard errors, of a gain that replaces a candidate
    search_rows: int = 1 << 14  # that train the regions of one candidate
    search_fraction: float = 0.02  # of all rows, if that is more: a larger fit repays a finer search
    calibration_rows: int = 1 << 17  # the same, for the combination and the intervals
    search_gap: float = 0.005
    c_step: float = 4.0
    width_step: float = 2.0
    precise_steps: tuple[tuple[float, float], ...] = (
        (64.0, 2.0),
        (8.0, 1.4),
    )  # the error is then sensitive to the width
    large_region_size: int = 512
    max_trained_c: float = 500.0  # float32 limits the metric's training to about this C, so a larger one is searched
    precise_c: float = 1e9  # where the search starts for nearly noise-free data
    min_c: float = 1e-4
    max_direct_c: float = 1e10  # beyond it, the rounding errors of a prediction spoil its finite differences
    max_iterative_c: float = 1e4
    min_region_score: float = 2.0  # higher than `min_score`, as the combination was fitted to the same rows
    min_region_gain: float = 0.001  # of the loss, without which the base model predicts alone


@dataclass(frozen=True)
class CombinationConfig:
    # Of normal priors around the start, without which nearly separable classes would make a classifier overconfident.
    weight_precision: float = 10.0
    intercept_precision: float = 1.0
    probability_scale: float = 0.1  # of a class's frequency: the local probability's logarithm is linear below it
    gate_levels: tuple[float, ...] = (0.05, 0.25, 0.45, 0.55, 0.75)  # quantiles of the support, as the gate's knots
    min_support_level: float = 0.01  # the quantile below which held-out rows say nothing
    max_fading_support: float = 0.5  # without evidence, the regions keep their weight above this support


@dataclass(frozen=True)
class IntervalConfig:
    boosting: BoostingConfig = BoostingConfig(max_rounds=40, learning_rate=0.2, min_leaves=8, max_leaves=8)
    max_residuals: int = 19_999
    min_noise_rows: int = 200
    min_drift_rows: int = 50  # held out from an update, whose residuals may then replace the earlier ones
    error_clip_level: float = 0.98  # so that outliers do not decide the local noise
    min_error_fraction: float = 0.02  # of the mean error


@dataclass(frozen=True)
class UpdateConfig:
    max_growth: float = 0.05  # of the rows since the shared stages were fitted: more would lower the error noticeably
    max_score: float = 2.0  # in standard errors, of the new rows' excess loss or of their intervals' coverage
    latest_rows: int = 200  # of the updates, that stand for new rows where the last batch has fewer
    coverage: float = 0.9  # at which the intervals are tested


@dataclass(frozen=True)
class FitConfig:
    loss: Loss
    selects_loss: bool  # whether a robust loss may replace `loss`
    levels: tuple[float, ...]
    class_weight: Any
    seed: int
    parameters: dict[str, Any]  # as the user gave them, in JSON's types
    encoder: EncoderConfig
    base_model: BaseModelConfig | None
    metric: MetricConfig
    partition: PartitionConfig
    svm: SvmConfig
    search: SearchConfig
    refits: bool = False  # whether the final model also trains on the rows of X_val
    sample: SampleConfig = SampleConfig()
    projection: ProjectionConfig = ProjectionConfig()
    loss_selection: LossSelectionConfig = LossSelectionConfig()
    combination: CombinationConfig = CombinationConfig()
    intervals: IntervalConfig = IntervalConfig()
    update: UpdateConfig = UpdateConfig()

    @property
    def requires_regions(self) -> bool:
        """Whether the user specified a property of the regions, which then stay even without a gain."""
        return not self.svm.is_automatic or bool(self.partition.region_size or self.partition.boxes)


@dataclass(frozen=True)
class Effort:
    base_model: BaseModelConfig = BaseModelConfig()
    metric: MetricConfig = MetricConfig()
    search: SearchConfig = SearchConfig()


EFFORTS = {
    "fast": Effort(
        BaseModelConfig(BoostingConfig(100, 0.3, 3e8), max_rows=1 << 16, member_work=0),
        MetricConfig(round_count=4, steps_per_round=8, batches_per_step=4, scale_rate=0.25),
        SearchConfig(free_work=3e6, work_penalty=0.05, search_rows=1 << 13, calibration_rows=1 << 15),
    ),
    "balanced": Effort(),
    "best": Effort(
        replace(BaseModelConfig(BoostingConfig(1000, 0.06, 2e10)), max_rows=1 << 20, min_members=5),
        MetricConfig(round_count=12, steps_per_round=16, batches_per_step=16, scale_rate=0.1),
        SearchConfig(free_work=3e8, work_penalty=0.002, search_rows=1 << 15, calibration_rows=1 << 18),
    ),
}


@dataclass(frozen=True)
class Resources:
    """The parameters that affect only speed, memory use and checkpointing."""

    memory_budget: int | None
    n_jobs: int
    executor: Any
    work_dir: str | os.PathLike | None
    verbose: Any
