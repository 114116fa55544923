"""Multi-output targets, groups and extended categories in a source's chunks."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from streamsvm.estimators.fit_inputs import attach_groups, open_regression_source, open_unlabelled_source
from streamsvm.io import ModelInputs, convert_to_source, open_source

FRAME = pd.DataFrame({"a": np.arange(6.0), "u": np.arange(6) * 2, "v": np.arange(6) / 4, "site": list("pqpqrr")})


def assert_same_partition(hashes, labels):
    assert hashes.dtype == np.uint64
    assert_array_equal(pd.factorize(hashes)[0], pd.factorize(np.asarray(labels))[0])


def test_named_targets_and_groups_are_readable_by_workers(tmp_path):
    FRAME.to_parquet(path := tmp_path / "rows.parquet")
    source = open_regression_source(open_source(path, exclude=["site"]), ["u", "v"], None)
    source = attach_groups(source, source, "site")
    assert (source.target_names, source.has_groups, source.is_readable_by_workers) == (("u", "v"), True, True)
    (chunk,) = pickle.loads(pickle.dumps(source)).iter_blocks(10, start=1)
    assert_array_equal(chunk.features, FRAME[["a"]][1:])
    assert_array_equal(chunk.targets, FRAME[["u", "v"]][1:])
    assert_same_partition(chunk.groups, FRAME["site"][1:])
    assert not attach_groups(source, source, FRAME["site"]).is_readable_by_workers


def test_sparse_rows_have_external_targets_and_groups():
    source = open_regression_source(csr_array(np.eye(6)), FRAME[["u", "v"]].to_numpy(), None)
    (chunk,) = attach_groups(source, source, FRAME["site"]).iter_sparse_blocks(10)
    assert source.target_names == ("y0", "y1")
    assert_array_equal(chunk.targets, FRAME[["u", "v"]])
    assert_same_partition(chunk.groups, FRAME["site"])


def test_unlabelled_source_has_weights_and_no_outputs():
    (chunk,) = open_unlabelled_source(FRAME[["a", "v", "site"]], "site", "v").iter_blocks(10)
    assert (chunk.features.shape, chunk.targets.shape) == ((6, 1), (6, 0))
    assert_array_equal(chunk.weights, FRAME["v"])


def test_extended_categories_are_the_sorted_union():
    schema = open_source({"city": ["b", "d"], "code": [3, 5], "x": [0, 1]}).prepare_training(["city", "code"]).schema
    rows = {"x": [np.nan] * 12, "city": ["a", " c", "d"] * 4, "code": ["4", "5", None] * 4}
    source = convert_to_source(rows, need_target=False, model=ModelInputs(schema)).extend_categories()
    assert source.schema.categories == {0: ("a", "b", "c", "d"), 1: (3, 4, 5)}
    assert source.missing_fractions == {}
    with warnings.catch_warnings(action="error"):
        (chunk,) = source.iter_blocks(20)
    assert_array_equal(chunk.features[:3, :2], [[0, 1], [2, 2], [3, np.nan]])
    with pytest.raises(ValueError, match="'code' holds text such as 'x'"):
        convert_to_source(rows | {"code": ["x"] * 12}, need_target=False, model=ModelInputs(schema)).extend_categories()
