"""Choosing the hyperparameters, the region size and the overlap that all regions share."""

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig, RegionConfig, get_initial_region_config
from streamsvm.partitioning.overlap import PartitionedRows
from streamsvm.svm.problem import Hyperparameters
from streamsvm.svm.task import Task
from streamsvm.tuning.region_training import RegionPlan
from streamsvm.tuning.search import (
    AUTOMATIC_KERNELS,
    MODERATE_COST,
    AcceptanceRule,
    Candidate,
    RegionMap,
    Search,
    make_initial_hyperparameters,
)
from streamsvm.tuning.tuning_regions import TuningRegions, get_largest_region_config

_NOISY_COST = 0.25  # at or below this C, noise hides the differences between kernels
_THIN_OVERLAP = 0.5
_MAX_ADAPTED_ROWS = 12_000  # up to this distinct row count, every dense region can afford its own search
_OVERLAP_TUNING_ROW_THRESHOLD = 2_000_000  # above it, overlap="auto" compares the initial overlap with the thin one
_REGION_SIZE_RULE = AcceptanceRule(standard_errors=2.0, cost_penalty=0.03)
_OVERLAP_RULE = AcceptanceRule(standard_errors=0.0, cost_penalty=0.005)
_MIN_DUPLICATE_FRACTION = 0.1
_MAX_DUPLICATE_TOLERANCE = 0.04
_REGION_TOLERANCE_RATIO = 6  # the calibration recovers most of what the regions give up


def search_shared_hyperparameters(
    partitioned: PartitionedRows,
    task: Task,
    config: FitConfig,
    map_regions: RegionMap,
    row_count: int,
    validation_rows: dict[int, np.ndarray],
) -> tuple[RegionPlan, RegionConfig]:
    hyperparameters, region_config = make_initial_hyperparameters(task), get_initial_region_config(config)
    if task.is_fixed:
        return RegionPlan(hyperparameters), region_config
    layout, regions = partitioned.layout, TuningRegions(partitioned, task, config, map_regions, validation_rows)
    if not (search := regions.create_search(region_config)):
        return RegionPlan(hyperparameters, adapts_all=True), region_config
    distinct_count, has_several_regions = layout.row_count // config.n_partitions, len(layout.spans) > 1
    previous = search.search_regularization(search.search_equalization(search.evaluate_candidate(hyperparameters)))
    best = search.search_kernel(previous) if task.kernels or previous.hyperparameters.C > _NOISY_COST else previous
    if (best := search.search_gamma(best)) is not previous:
        best = search.search_regularization(best)
    if has_several_regions and task.selection == "validation":
        largest = get_largest_region_config(config, layout.centroids.shape[1], task.n_outputs)
        may_thin = config.overlap is None and distinct_count > _OVERLAP_TUNING_ROW_THRESHOLD
        hyperparameters = search.estimate_noise(best)
        selected = _search_region_config(regions, hyperparameters, region_config, largest, may_thin)
        if selected != region_config:
            del search, best, previous
            region_config, search = selected, regions.create_search(selected)
            assert search is not None  # it holds out the rows that selected this configuration
            best = search.search_regularization(search.search_gamma(search.evaluate_candidate(hyperparameters)))
    may_use_folds = not regions.validation_rows
    if may_use_folds and not task.costs and (tolerance := compute_duplicate_tolerance(task, distinct_count, row_count)):
        best = _adjust_c_for_duplicates(search, best, _REGION_TOLERANCE_RATIO * tolerance)
    has_grid = max(len(task.kernels), len(task.costs), len(task.gammas)) > 1
    is_small = distinct_count <= _MAX_ADAPTED_ROWS
    may_adapt = has_several_regions and may_use_folds
    plan = RegionPlan(search.estimate_noise(best), may_adapt and has_grid, may_adapt and is_small)
    logger.info("Selected %s and %s", plan, region_config)
    return plan, region_config


def _search_region_config(
    regions: TuningRegions, hyperparameters: Hyperparameters, best: RegionConfig, largest: RegionConfig, may_thin: bool
) -> RegionConfig:
    """Reduce the overlap unless it pays for its time, then double the region size for as long as that does."""

    def evaluate_config(region_config: RegionConfig) -> Candidate | None:
        search = regions.create_search(region_config, leaves_only=True)
        return None if search is None else search.evaluate_candidate(hyperparameters)._replace(fits=[])

    def are_comparable(candidate: Candidate, other: Candidate) -> bool:
        return len(candidate.losses) == len(other.losses)

    if (best == largest and not may_thin) or not (incumbent := evaluate_config(best)):
        return best
    thin = best._replace(overlap=_THIN_OVERLAP)
    candidate = evaluate_config(thin) if may_thin else None
    if candidate and are_comparable(candidate, incumbent) and not _OVERLAP_RULE.accepts_candidate(incumbent, candidate):
        best, incumbent = thin, candidate
    while best.region_size < largest.region_size:
        candidate = evaluate_config(larger := best._replace(region_size=2 * best.region_size))
        if not candidate or not are_comparable(candidate, incumbent):
            break
        if not _REGION_SIZE_RULE.accepts_candidate(candidate, incumbent):
            break
        best, incumbent = larger, candidate
    return best


def compute_duplicate_tolerance(task: Task, distinct_count: int, row_count: int) -> float:
    """Return the fraction of the validation loss that a classifier may give up for a closer fit.

    Where rows repeat, new rows repeat them too. Validation keeps duplicates together and cannot see that gain.
    """
    duplicate_fraction = 1 - distinct_count / row_count
    if not task.n_classes or distinct_count <= _MAX_ADAPTED_ROWS or duplicate_fraction < _MIN_DUPLICATE_FRACTION:
        return 0.0
    return min(duplicate_fraction / 4, _MAX_DUPLICATE_TOLERANCE)


def _adjust_c_for_duplicates(search: Search, best: Candidate, tolerance: float) -> Candidate:
    max_loss = (1 + tolerance) * best.losses.sum()
    hyperparameters = best.hyperparameters
    if not search.task.kernels:  # the roughest kernel passes through single rows with the least effect on the others
        hyperparameters = search.replace_kernel(hyperparameters, AUTOMATIC_KERNELS[0])
    for cost in (16 * MODERATE_COST, 4 * MODERATE_COST, MODERATE_COST):
        if cost > best.hyperparameters.C:
            candidate = search.evaluate_candidate(hyperparameters._replace(C=cost))
            if candidate.losses.sum() <= max_loss:
                return candidate
    return best
