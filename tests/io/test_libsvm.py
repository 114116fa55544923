import gzip

import pytest
from numpy.testing import assert_array_equal

from streamsvm.io import Schema, open_source


@pytest.fixture
def write_text(tmp_path):
    def write_file(text, name="data.libsvm"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return write_file


def test_files_share_their_features(write_text, read_matrix):
    paths = [write_text("+1 1:2\n# note\n-1\n"), write_text("1 3:0.5\n", "b.svm.gz")]
    assert_array_equal(read_matrix(open_source(paths)), [[2, 0, 0], [0, 0, 0], [0, 0, 0.5]])
    assert_array_equal(read_matrix(open_source(paths[0], columns=range(3))), [[2, 0, 0], [0, 0, 0]])
    with pytest.raises(ValueError, match="limit is 1,048,576"):
        open_source(write_text("1 2000000:1\n"))


@pytest.mark.parametrize(("training_text", "expected"), [("1 0:1 2:1\n", [[0, 5, 0]]), ("1 1:1 3:1\n", [[5, 0, 0]])])
def test_index_base_and_width_are_those_of_training(training_text, expected, write_text, read_by_schema):
    schema, path = open_source(write_text(training_text, "train.svm")).schema, write_text("1 1:5\n")
    for X in path, open_source(path), open_source(path, columns=range(3)):
        assert_array_equal(read_by_schema(X, schema), expected)


def test_unknown_or_contradictory_index_base_is_rejected(write_text, read_by_schema):
    with pytest.raises(ValueError, match="zero_based="):
        read_by_schema(write_text("1 1:5\n"), Schema(3))
    assert_array_equal(read_by_schema(open_source(write_text("1 1:5\n"), zero_based=True), Schema(3)), [[0, 5, 0]])
    with pytest.raises(ValueError, match="uses index 0"):
        read_by_schema(write_text("1 0:5\n"), open_source(write_text("1 1:1\n", "train.svm")).schema)
