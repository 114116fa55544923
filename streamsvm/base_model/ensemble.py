"""The base model: an average of members, each a linear term and boosted trees that were fitted without some rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.threads import MapFunction, open_thread_map
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.base_model.blocks import FAR_MEMBER_COUNT, ORDER_NAMES, BlockKeys, Blocks, detect_blocks
from streamsvm.base_model.boosting import fit_boosted_trees, plan_boosting
from streamsvm.base_model.linear import fit_linear_term
from streamsvm.base_model.sampling import BinnedSample
from streamsvm.config import BaseModelConfig, FitConfig
from streamsvm.model.base_model import BaseModel, make_constant_base_model, sum_base_models
from streamsvm.svm.task import Task
from streamsvm.validation.scheme import HOLDOUT_FOLD, ValidationScheme
from streamsvm.validation.stacking import Stack, Stacker, match_totals

_MAX_STACKING_VALUES = 1 << 16


class Member(NamedTuple):
    model: BaseModel
    fold: int  # that it held out, or its index among the far members
    round_count: int
    linear_penalty: float
    split_gains: np.ndarray  # of each feature


class Ensemble(NamedTuple):
    members: tuple[Member, ...]
    weight: float  # of the members' scores, which held-out rows calibrate
    intercepts: np.ndarray

    def compute_member_scores(self, member: int, points: np.ndarray) -> np.ndarray:
        return self.weight * self.members[member].model.compute_scores(points) + self.intercepts[:, None]

    def merge_members(self) -> Ensemble:
        """Return an ensemble whose one member is the average."""
        model = sum_base_models([member.model for member in self.members], [1 / len(self.members)] * len(self.members))
        return self._replace(members=(self.members[0]._replace(model=model),))

    def build_model(self) -> BaseModel:
        models = [make_constant_base_model(self.intercepts), self.merge_members().members[0].model]
        return sum_base_models(models, [1.0, self.weight])


class BaseModels(NamedTuple):
    near: Ensemble
    far: Ensemble | None = None
    blocks: Blocks | None = None


def fit_base_models(
    sample: BinnedSample,
    block_keys: BlockKeys,
    task: Task,
    scheme: ValidationScheme,
    config: FitConfig,
    thread_count: int,
) -> BaseModels:
    """Where the user gave no groups and the residuals reveal some, also fit a model that holds for new blocks."""
    assert config.base_model is not None
    rows, base_config = sample.rows, config.base_model
    with open_thread_map(thread_count) as thread_map:
        fitter = _EnsembleFitter(sample, task, config, thread_map)
        masks = [(fold, rows.folds == fold) for fold in map(scheme.get_held_out_fold, range(scheme.fold_count))]
        masks = [(fold, mask) for fold, mask in masks if 0 < np.count_nonzero(mask) < np.count_nonzero(rows.weights)]
        if not masks:
            raise ValueError("All sampled rows of non-zero weight are in one group, so none can be held out")
        fitter.add_members(masks[: base_config.min_members], base_config)
        fitter.add_members(masks[base_config.min_members : fitter.count_affordable_members()], base_config)
        near, (held_out, scores) = fitter.build_ensemble(), fitter.get_held_out_scores()
        if scheme.has_holdout or scheme.has_groups:
            return BaseModels(near)
        residuals = task.expand_targets(rows.y[:, held_out]) - task.compute_expected_targets(scores)
        blocks = detect_blocks(block_keys, rows.block_keys[:, held_out], rows.y[0, held_out], residuals, base_config)
        if blocks is None:
            return BaseModels(near)
        logger.info(
            "The residuals are correlated along %s, so a far model is validated on blocks", ORDER_NAMES[blocks.order]
        )
        fitter, boosting = _EnsembleFitter(sample, task, config, thread_map), base_config.boosting
        boosting = replace(boosting, max_work=base_config.far_work_fraction * boosting.max_work)
        masks = [(k, blocks.is_held_out(rows.block_keys, k) & (rows.weights != 0)) for k in range(FAR_MEMBER_COUNT)]
        fitter.add_members(masks, replace(base_config, boosting=boosting))
        return BaseModels(near, fitter.build_ensemble(), blocks)


def refit_ensemble(
    sample: BinnedSample, ensemble: Ensemble, task: Task, config: FitConfig, thread_count: int
) -> Ensemble:
    """Fit each member again on all rows, with the rounds and the penalty that were selected for it."""
    no_rows = np.zeros(len(sample.bins), bool)

    def fit_member(index: int) -> Member:
        assert config.base_model is not None
        rng, previous = np.random.default_rng([config.seed, index]), ensemble.members[index]
        return _fit_member(sample, task, config.base_model, previous.fold, no_rows, rng, previous)[0]

    with open_thread_map(thread_count) as thread_map:
        return ensemble._replace(members=tuple(thread_map(fit_member, range(len(ensemble.members)))))


def _fit_member(
    sample: BinnedSample,
    task: Task,
    config: BaseModelConfig,
    fold: int,
    is_held_out: np.ndarray,
    rng: np.random.Generator,
    previous: Member | None = None,
) -> tuple[Member, np.ndarray]:
    """Also return its scores for the sample."""
    linear, scores, penalty = fit_linear_term(sample, task, is_held_out, config, previous and previous.linear_penalty)
    trees, gains = fit_boosted_trees(
        sample, task, config.boosting, is_held_out, scores, rng, previous and previous.round_count
    )
    return Member(sum_base_models([linear, trees], [1, 1]), fold, len(trees.roots), penalty, gains), scores


def _estimate_shrunken_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each row of `values`, as far as it exceeds two standard errors."""
    fractions = weights / np.abs(weights).sum(dtype=np.float64)
    means = values @ fractions
    variances = np.square(values - means[:, None]) @ np.square(fractions)
    return means * (1 - 4 * variances / (np.square(means) + 1e-300)).clip(min=0)


class _EnsembleFitter:
    def __init__(self, sample: BinnedSample, task: Task, config: FitConfig, thread_map: MapFunction) -> None:
        self._sample, self._task, self._config, self._thread_map = sample, task, config, thread_map
        self._members: list[Member] = []
        self._held_out: list[tuple[np.ndarray, np.ndarray]] = []  # each member's rows, and its scores for them
        self._score_sums = np.zeros((task.output_count, len(sample.bins)), np.float32)

    def add_members(self, masks: list[tuple[int, np.ndarray]], config: BaseModelConfig) -> None:
        def fit_member(item: tuple[int, tuple[int, np.ndarray]]) -> tuple[Member, np.ndarray]:
            index, (fold, mask) = item
            return _fit_member(
                self._sample, self._task, config, fold, mask, np.random.default_rng([self._config.seed, index])
            )

        for (_, mask), (member, scores) in zip(
            masks, self._thread_map(fit_member, enumerate(masks, len(self._members))), strict=True
        ):
            self._members.append(member)
            self._held_out.append((rows := np.flatnonzero(mask), scores[:, rows]))
            self._score_sums += scores

    def count_affordable_members(self) -> int:
        config = self._config.base_model
        assert config is not None
        round_count = np.mean([member.round_count for member in self._members]) + config.boosting.early_stopping_rounds
        round_work = plan_boosting(self._sample, self._task.output_count, config.boosting).round_work
        return int(config.member_work / (round_count * round_work))

    def get_held_out_scores(self) -> tuple[np.ndarray, np.ndarray]:
        rows, scores = zip(*self._held_out, strict=True)
        return np.concatenate(rows), np.hstack(scores, dtype=np.float64)

    def build_ensemble(self) -> Ensemble:
        """Held-out rows give the weight of the members. The intercepts reproduce the training rows' totals."""
        task, rows, (held_out, scores) = self._task, self._sample.rows, self.get_held_out_scores()
        is_training, stride = (
            (rows.folds != HOLDOUT_FOLD) & (rows.weights != 0),
            -(-scores.size // _MAX_STACKING_VALUES),
        )
        y, weights = rows.y[:, is_training], rows.weights[is_training].astype(np.float64)
        constant = task.fit_link_constant(y, weights)
        inputs, indices = (scores[:, ::stride] - constant[:, None])[None], held_out[::stride]
        stacker = Stacker(
            task, self._config.combination, inputs, rows.y[:, indices], rows.weights[indices], constant[:, None]
        )
        stack = stacker.fit_stack([Stack(np.ones(1), np.zeros(task.output_count))])
        weight = float(stack.weights[0])
        intercepts = (1 - weight) * constant + stack.intercepts
        mean_scores = weight / len(self._members) * self._score_sums + intercepts[:, None]
        held_out_scores, held_out_weights = weight * scores + intercepts[:, None], rows.weights[held_out]
        if task.loss.estimates_mean:
            totals = task.expand_targets(y) @ weights
            if not task.has_residuals:  # a nonlinear link gives new rows other totals than the rows that trees fit
                # The reflection cancels the gain in the expected target that a single member's variance causes.
                reflected_scores = 2 * mean_scores[:, held_out] - held_out_scores
                excess = np.subtract(*map(task.compute_expected_targets, (held_out_scores, reflected_scores))) / 2
                totals -= weights.sum() * _estimate_shrunken_means(excess, held_out_weights)
            intercepts += match_totals(task, mean_scores[:, is_training], weights, totals, self._config.combination)
        elif task.loss.has_level and task.loss.is_robust:  # the smoothing of the loss shifts a quantile
            for output, residuals in enumerate(rows.y[:, held_out] - held_out_scores):
                intercepts[output] += compute_weighted_quantiles(residuals, held_out_weights, task.levels)[output]
        logger.info(
            "Fitted members of %s trees, with a weight of %.3f", [one.round_count for one in self._members], weight
        )
        return Ensemble(tuple(self._members), weight, intercepts)
