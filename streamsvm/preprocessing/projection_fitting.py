"""Fitting the projection of wide sparse rows: linear scores, singular vectors and a few columns as they are."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC
from sklearn.utils.extmath import randomized_svd

from streamsvm._utils.rows import N_FOLDS
from streamsvm.io import Source
from streamsvm.model.projection import Projection, TrainingProjection, assign_sparse_folds
from streamsvm.preprocessing.encoding_stage import winsorize_values
from streamsvm.preprocessing.linear_refinement import LinearProblem
from streamsvm.preprocessing.sparse_sample import SparseSample

_MAX_SCORES = 32  # more classes get random binary codes of this length
_COMPONENT_COUNT = 8
_MAX_COMPONENT_COLUMNS = 1 << 15
_FREQUENT_COLUMN_COUNT = 16
_USEFUL_COLUMN_COUNT = 24
_MIN_USEFUL_COLUMN_ROWS = 20  # a rarer column that is selected by its effect would mislead validation
_MAX_WEIGHTS = 1 << 23
_PENALTIES = (64.0, 16.0, 4.0, 2.0, 1.0, 0.5, 0.25, 2.0**-4, 2.0**-6, 2.0**-8)  # for rows of mean squared norm 1
_MAX_ITERATIONS = 100


def fit_projection(
    source: Source, sample: SparseSample, is_classification: bool, seed: int, verbose: Any
) -> TrainingProjection:
    encode_targets = _fit_target_encoder(sample.y, is_classification, seed)
    responses, folds = encode_targets(sample.y), assign_sparse_folds(sample.X, seed)
    weight_unit = float((sample.weights / len(sample.weights)).sum())
    score_count, weights = responses.shape[1], sample.weights / weight_unit
    counts = np.bincount(sample.X.indices, minlength=sample.X.shape[1])
    column_limit = _MAX_WEIGHTS // ((N_FOLDS + 1) * score_count + _COMPONENT_COUNT)
    columns = np.sort(_find_largest(counts, max(min(column_limit, np.count_nonzero(counts > 1)), 1)))
    counts = counts[columns]
    X, factors = _scale_columns(sample.X[:, columns], counts)
    means = (weights @ X) / len(weights)
    mean_squares = weights @ X.power(2) / len(weights)
    spreads = np.sqrt(np.maximum(mean_squares - np.square(means), 0))
    components = _fit_components(X, counts, seed)
    linear_weights, penalty = _fit_fold_weights(X, responses, weights, folds, is_classification)
    del X
    if len(sample.y) < source.n_rows:
        LinearProblem(
            source, columns, factors, mean_squares, weight_unit, encode_targets, penalty, is_classification, seed
        ).refine_weights(linear_weights, verbose)

    fold_weights = np.ascontiguousarray(linear_weights[:-1].transpose(1, 0, 2))
    score_weights = fold_weights.mean(axis=0)
    frequent = _find_largest(counts, _FREQUENT_COLUMN_COUNT)
    # The smallest effect over the folds, so that no single fold selects a column.
    effects = np.maximum(fold_weights.min(axis=0), -fold_weights.max(axis=0)).max(axis=1) * spreads
    effects[counts < _MIN_USEFUL_COLUMN_ROWS] = effects[frequent] = 0
    useful = _find_largest(effects, min(_USEFUL_COLUMN_COUNT, np.count_nonzero(effects > 0)))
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
    return TrainingProjection(projection, fold_weights, -np.einsum("j,fjk->fk", means, fold_weights), seed)


def _find_largest(values: np.ndarray, count: Any) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]


def _fit_target_encoder(y: np.ndarray, is_classification: bool, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that gives a column for each linear score: ±1 for classes, or the clipped target."""
    if not is_classification:
        return lambda values: winsorize_values(values.astype(np.float64), y.astype(np.float64))[:, None]
    labels = np.unique(y)
    if len(labels) > _MAX_SCORES:
        codes = np.random.default_rng(seed).random((len(labels), _MAX_SCORES)) < 0.5
    else:
        codes = np.eye(len(labels), dtype=bool)[:, int(len(labels) == 2) :]

    def encode_labels(values: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(labels, values).clip(max=len(labels) - 1)
        return np.where(codes[indices] & (labels[indices] == values)[:, None], np.int8(1), np.int8(-1))

    return encode_labels


def _scale_columns(X: Any, counts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Give each column's non-zeros one mean size, so that units do not matter, and rows a mean squared norm of 1."""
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
    fold_weights = np.zeros((X.shape[1] + 1, N_FOLDS, responses.shape[1]), np.float32)
    best_penalty, best_loss = _PENALTIES[0], np.inf
    for fold in range(N_FOLDS):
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


def _fit_components(X: Any, counts: np.ndarray, seed: int) -> np.ndarray:
    """Return the leading right singular vectors of the most frequent columns."""
    frequent = np.sort(_find_largest(counts, _MAX_COMPONENT_COLUMNS))
    count = min(_COMPONENT_COUNT, X.shape[0], len(frequent))
    components = np.zeros((X.shape[1], count), np.float32)
    rows = X[:_MAX_COMPONENT_COLUMNS][:, frequent]
    components[frequent] = randomized_svd(rows, count, n_iter=4, random_state=seed % 2**32)[2].T
    return components
