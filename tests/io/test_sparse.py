import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from streamsvm.io import Schema, open_source

MATRIX = sparse.random_array((300, 7), density=0.3, format="csr", rng=0)
GENES = [f"gene{index}" for index in range(7)]


@pytest.fixture
def write_anndata(tmp_path):
    def write_file(X):
        obs = pd.DataFrame({"age": np.arange(300.0)}, index=[f"cell{index}" for index in range(300)])
        anndata.AnnData(X, obs, pd.DataFrame(index=GENES)).write_h5ad(tmp_path / "cells.h5ad")
        return tmp_path / "cells.h5ad"

    return write_file


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.dok_array])
def test_every_sparse_container_gives_the_dense_rows(container, read_matrix):
    assert_array_equal(read_matrix(open_source(container(MATRIX))), MATRIX.toarray())


def test_anndata_columns_are_selected_and_matched_by_name(write_anndata, read_matrix, read_by_schema, read_kept):
    path, expected = write_anndata(MATRIX), MATRIX.toarray()
    source = open_source(path, y="age")
    assert source.feature_names == tuple(GENES)
    assert_array_equal(read_matrix(source, start=5), expected[5:])
    assert_array_equal(open_source(path, y="gene2").read_y(), expected[:, 2])
    assert_array_equal(read_matrix(open_source(path, columns=["gene3", "age"])), np.c_[expected[:, 3], :300])
    assert_array_equal(read_by_schema(path, Schema(7, tuple(GENES[::-1]))), expected[:, ::-1])
    assert read_kept(source, "gene1") == expected[:, 1].tolist()


def test_batches_are_bounded_by_their_stored_values(write_anndata, monkeypatch):
    monkeypatch.setattr("streamsvm.io.sparse.MAX_BATCH_VALUES", 50)
    for data in MATRIX, write_anndata(MATRIX):
        blocks = [chunk.features for chunk in open_source(data).iter_sparse_blocks(300)]
        assert max(block.nnz for block in blocks) <= 50 + 7
        assert_array_equal(sparse.vstack(blocks).toarray(), MATRIX.toarray())


def test_column_major_and_damaged_anndata_are_rejected(write_anndata, read_matrix):
    with pytest.raises(ValueError, match="tocsr"):
        open_source(write_anndata(MATRIX.tocsc()))
    for name, message in {"indices": "not valid CSR", "indptr": "indptr must increase"}.items():
        with h5py.File(path := write_anndata(MATRIX), "a") as file:
            file["X"][name][3] = 100_000
        with pytest.raises(ValueError, match=message):
            read_matrix(open_source(path))


def test_column_limit_is_stated():
    assert open_source(sparse.csr_array((2, 1 << 20))).n_features == 1 << 20
    with pytest.raises(ValueError, match="limit is 1,048,576"):
        open_source(sparse.coo_array((2, 1 << 40)))
