"""Fitting the projection of wide sparse rows: linear scores, singular vectors and a few columns as they are."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsvm.config import FitConfig
from streamsvm.model.projection import Projection
from streamsvm.preprocessing.category_effects import fit_responses
from streamsvm.preprocessing.encoding import TargetEncoding
from streamsvm.preprocessing.linear_refinement import LinearProblem
from streamsvm.preprocessing.sampling import Sample, take_sample
from streamsvm.preprocessing.target_scaling import fit_target_encoding
from streamsvm.preprocessing.training_data import TrainingData
from streamsvm.validation.scheme import FOLD_COUNT, ValidationScheme

_MAX_SAMPLE_VALUES = 1 << 21
_ROW_OVERHEAD_VALUES = 8  # for a row's target, weight and scores
_MAX_COMPONENT_COLUMNS = 1 << 15
_MAX_WEIGHTS = 1 << 23
_PENALTIES = (64.0, 16.0, 4.0, 2.0, 1.0, 0.5, 0.25, 2.0**-4, 2.0**-6, 2.0**-8)  # for rows of mean squared norm 1
_MAX_ITERATIONS = 100


class TrainingProjection(NamedTuple):
    """A training row's first coordinates, the linear scores, come from a model that was fitted without its fold."""

    projection: Projection
    fold_weights: np.ndarray  # (folds, columns, scores)
    fold_offsets: np.ndarray  # (folds, scores)
    scheme: ValidationScheme

    def project_rows(self, X: Any, folds: np.ndarray | None) -> np.ndarray:
        out = self.projection.project_rows(X)
        for fold in range(FOLD_COUNT * (folds is not None)):
            weights, offsets, rows = self.fold_weights[fold], self.fold_offsets[fold], np.flatnonzero(folds == fold)
            scores = self.projection._replace(weights=weights, offsets=offsets, copied_columns=np.empty(0, np.int64))
            out[rows, : len(offsets)] = scores.project_rows(X[rows])
        return out


def _iter_samples(data: TrainingData, targets: TargetEncoding) -> Iterator[Sample]:
    return (targets.encode_chunk(data.read_chunk(reference), reference.row_indices) for reference in data.list_chunks())


def fit_projection(data: TrainingData, fit_config: FitConfig) -> TrainingProjection:
    config, seed, is_classification = fit_config.projection, fit_config.seed, data.classes is not None
    nonzero_count = sum(data.store.read_chunk(reference.stored).features.size for reference in data.list_chunks())
    chunk, indices = take_sample(
        data, int(_MAX_SAMPLE_VALUES / (nonzero_count / data.row_count + _ROW_OVERHEAD_VALUES)) + 1, seed
    )
    sample = (targets := fit_target_encoding(data, chunk, fit_config)).encode_chunk(chunk, indices)
    encode_targets = _fit_target_encoder(sample, len(targets.class_weights), fit_config)
    responses, folds = encode_targets(sample.targets), sample.folds
    rows: Any = sample.features
    weight_unit = float(np.abs(sample.weights).mean(dtype=np.float64))
    score_count, weights = responses.shape[1], sample.weights.clip(min=0).astype(np.float64) / weight_unit
    counts = np.bincount(rows.indices, minlength=rows.shape[1])
    column_limit = _MAX_WEIGHTS // ((FOLD_COUNT + 1) * score_count + config.component_count)
    columns = np.sort(_find_largest(counts, max(min(column_limit, np.count_nonzero(counts > 1)), 1)))
    counts = counts[columns]
    X, factors = _scale_columns(rows[:, columns], counts)
    means = (weights @ X) / len(weights)
    mean_squares = weights @ X.power(2) / len(weights)
    spreads = np.sqrt(np.maximum(mean_squares - np.square(means), 0))
    components = _fit_components(X, counts, config.component_count, seed)
    linear_weights, penalty = _fit_fold_weights(X, responses, weights, folds, is_classification)
    is_significant = _find_significant_columns(X, responses, weights)
    del X
    if sample.row_count < data.row_count:
        arguments = columns, factors, mean_squares, weight_unit, encode_targets, penalty, is_classification
        problem = LinearProblem(
            partial(_iter_samples, data, targets), data.row_count, data.schema.n_features, *arguments
        )
        problem.refine_weights(linear_weights, data.verbose)

    fold_weights = np.ascontiguousarray(linear_weights[:-1].transpose(1, 0, 2))
    score_weights = fold_weights.mean(axis=0)
    frequent = _find_largest(counts, config.frequent_column_count)
    # The smallest effect over the folds, so that no single fold selects a column.
    effects = np.maximum(fold_weights.min(axis=0), -fold_weights.max(axis=0)).max(axis=1) * spreads
    effects[(counts < config.min_useful_column_rows) | ~is_significant] = effects[frequent] = 0
    useful = _find_largest(effects, min(config.useful_column_count, np.count_nonzero(effects > 0)))
    all_weights = np.hstack([score_weights, components])
    projection = Projection(
        columns.astype(np.int64),
        all_weights,
        -np.einsum("j,jk->k", means, all_weights),
        factors,
        spreads.astype(np.float32),
        columns[np.union1d(frequent, useful)].astype(np.int64),
    )
    # Every fold's scores are centred alike. An intercept would reveal the mean target of the fold that it left out.
    return TrainingProjection(projection, fold_weights, -np.einsum("j,fjk->fk", means, fold_weights), targets.scheme)


def _find_significant_columns(X: Any, responses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A column that is selected for a chance correlation with the target would mislead validation."""
    terms = weights[:, None] * (responses - np.average(responses, 0, weights))
    scores = np.square(X.T @ terms) / (X.power(2).T @ np.square(terms) + 1e-300)
    return scores.max(axis=1) > 2 * np.log(scores.size)


def _find_largest(values: np.ndarray, count: Any) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]


def _fit_target_encoder(sample: Sample, class_count: int, config: FitConfig) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that gives a column for each linear score: ±1 for classes, or the clipped targets."""
    max_count = config.projection.max_scores
    if not class_count:
        return fit_responses(sample, 0, max_count, config.encoder.effect_clip_level, config.seed).compute_values
    codes = np.eye(class_count, dtype=bool)[:, int(class_count == 2) :]
    if class_count > max_count:
        codes = np.random.default_rng(config.seed).random((class_count, max_count)) < 0.5
    signs = np.where(codes, np.int8(1), np.int8(-1))
    return lambda targets: signs[targets[:, 0].astype(np.intp)]


def _scale_columns(X: Any, counts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Give each column's non-zeros one mean size, so that units do not matter, and rows a mean squared norm of 1."""
    from scipy.sparse import csr_array  # deferred, as is scikit-learn below: a fit on dense rows has no use for them

    sizes = np.bincount(X.indices, np.abs(X.data) / counts[X.indices], len(counts))
    factors = 1 / np.where(sizes > 1e-300, sizes, 1)
    values = X.data * factors[X.indices]
    norm = np.sqrt(values @ values / X.shape[0]) or 1.0
    values /= norm
    return csr_array((values, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape), factors / norm


def _fit_fold_weights(
    X: Any, responses: np.ndarray, weights: np.ndarray, folds: np.ndarray, is_classification: bool
) -> tuple[np.ndarray, float]:
    """Return the weights and the penalty of a `LinearProblem`. The first fold selects the penalty."""
    fold_weights = np.zeros((X.shape[1] + 1, FOLD_COUNT, responses.shape[1]), np.float32)
    best_penalty, best_loss = _PENALTIES[0], np.inf
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        if is_held_out.all():
            continue
        training = X[~is_held_out], responses[~is_held_out], weights[~is_held_out]
        if fold:
            fold_weights[:, fold] = _fit_linear_models(*training, best_penalty, is_classification)
            continue
        for penalty in _PENALTIES:
            coefficients = _fit_linear_models(*training, penalty, is_classification)
            scores, expected = X[is_held_out] @ coefficients[:-1] + coefficients[-1], responses[is_held_out]
            errors = np.maximum(1 - expected * scores, 0) if is_classification else scores - expected
            if (loss := weights[is_held_out] @ np.square(errors).sum(axis=1)) >= best_loss:
                break
            fold_weights[:, fold], best_penalty, best_loss = coefficients, penalty, loss
    return fold_weights, best_penalty


def _fit_linear_models(
    X: Any, responses: np.ndarray, weights: np.ndarray, penalty: float, is_classification: bool
) -> np.ndarray:
    """Return a column of coefficients for each response, with the intercept last."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    coefficients = np.zeros((X.shape[1] + 1, responses.shape[1]), np.float32)
    for index, response in enumerate(responses.T):
        if response.min() == response.max():
            continue
        if is_classification:  # the primal solver uses no global random state
            model = LinearSVC(C=0.5 / penalty, dual=False, tol=1e-3, max_iter=_MAX_ITERATIONS)
        else:
            model = Ridge(penalty, solver="lsqr", max_iter=_MAX_ITERATIONS)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # any weights are valid coordinates
            model.fit(X, response, weights)
        coefficients[:, index] = np.append(model.coef_, model.intercept_)
    return coefficients


def _fit_components(X: Any, counts: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return the leading right singular vectors of the most frequent columns."""
    from sklearn.utils.extmath import randomized_svd

    frequent = np.sort(_find_largest(counts, _MAX_COMPONENT_COLUMNS))
    count = min(max_count, X.shape[0], len(frequent))
    components = np.zeros((X.shape[1], count), np.float32)
    rows = X[:_MAX_COMPONENT_COLUMNS][:, frequent]
    components[frequent] = randomized_svd(rows, count, n_iter=4, random_state=seed % 2**32)[2].T
    return components
