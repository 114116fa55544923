"""The bounded sample of the base model, and the linear term."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from streamsvm._utils.rows import TARGET, WEIGHT
from streamsvm.base_model.linear import fit_linear_model
from streamsvm.base_model.sampling import RowSampler
from streamsvm.execution.shards import MemoryShard
from streamsvm.svm.losses import LinkParameters, find_loss
from streamsvm.svm.task import Task


def make_task(class_count):
    loss = find_loss("squared_error", class_count > 0)
    return Task(loss, class_count, (0.5,), None, (), (), (), False, "validation", 1e-3, 1.0)


def make_rows(X, y):
    return np.column_stack([X, y, np.ones(len(y)), np.arange(len(y)) % 5]).astype(np.float32)


def make_sampler(rows, class_count, leaf_count=20):
    borders = np.linspace(0, len(rows), leaf_count + 1).astype(np.int64)
    forest = SimpleNamespace(
        roots=np.zeros(1, int), nodes=range(leaf_count), leaves=np.arange(leaf_count), directions=rows[:0, :TARGET]
    )
    layout = SimpleNamespace(forest=forest, spans=np.column_stack([borders[:-1], borders[1:]]))
    shard = MemoryShard(*rows.shape)
    shard.write_rows(0, rows)
    return RowSampler(SimpleNamespace(layout=layout, shard=shard), make_task(class_count), 1, 0)


def test_sample_keeps_every_row_of_a_rare_class_and_its_weights_undo_the_sampling():
    rng, class_counts = np.random.default_rng(0), [40_000, 9_000, 30]
    rows = make_rows(rng.normal(size=(49_030, 2)), rng.permutation(np.repeat([0, 1, 2], class_counts)))
    sample = make_sampler(rows, 3).draw_rows(4000)
    codes = sample[:, TARGET].astype(int)
    assert len(sample) == pytest.approx(4000, rel=0.05)
    np.testing.assert_array_equal(sample[codes == 2], rows[rows[:, TARGET] == 2])
    np.testing.assert_allclose(np.bincount(codes, sample[:, WEIGHT]), class_counts, rtol=0.07)


def test_bins_agree_with_their_edges_and_separate_a_rare_value():
    rng = np.random.default_rng(0)
    rows = make_rows(np.column_stack([rng.lognormal(0, 3, 5000), np.arange(5000) < 3, np.ones(5000)]), np.zeros(5000))
    sample = make_sampler(rows, 0).draw_binned_sample(5000, rows)
    for feature, edges in enumerate(sample.bin_edges):
        np.testing.assert_array_equal(sample.bins[:, feature], np.searchsorted(edges, rows[:, feature]))
    assert sample.bin_counts[0] > 50
    assert sample.bin_counts[1:].tolist() == [2, 1]


@pytest.mark.parametrize("class_count", [0, 2])
def test_linear_term_matches_scikit_learn_without_the_held_out_fold(class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3)) * [1, 50, 0.1] + [0, 300, 0]
    y = (X - X.mean(axis=0)) @ [1, -0.01, 3] + 0.5 + rng.logistic(size=len(X))
    y, is_training = y > 0 if class_count else y, np.arange(len(X)) % 5 != 2
    rows = make_rows(X, y * is_training)
    model = fit_linear_model(rows, make_task(class_count), LinkParameters(np.array([0.5]), None, 1.0), 2)
    reference = LogisticRegression(alpha=0, solver="newton-cholesky") if class_count else LinearRegression()
    reference.fit(X[is_training], y[is_training])
    expected = reference.decision_function(X) if class_count else reference.predict(X)
    np.testing.assert_allclose(model.compute_scores(rows)[:, 0], expected, atol=0.03)
