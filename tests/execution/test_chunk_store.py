import numpy as np
import pytest
from scipy import sparse

from streamsvm.execution.chunk_store import ChunkStore
from streamsvm.io import Chunk

FEATURES = {
    "float64": np.array([[1.7e9 + 1e-6, np.nan], [-0.0, 5e-324], [3, 4]]),
    "float32 columns": np.asfortranarray(np.arange(6, dtype=np.float32).reshape(3, 2)),
    "sparse": sparse.csr_array(np.eye(3, 900) * 0.1),
    "sparse zeros": sparse.csr_array((3, 900)),
}


@pytest.mark.parametrize("target_count", [0, 2])
@pytest.mark.parametrize("kind", FEATURES)
def test_chunk_round_trips_without_loss_and_damage_is_repaired(tmp_path, kind, target_count):
    chunk, store = Chunk(FEATURES[kind], np.ones((3, target_count)), None, None), ChunkStore(tmp_path)
    stored = store.write_chunk(chunk)
    content = store.get_path(stored).read_bytes()
    for damaged in b"", content[:10], bytes([content[0] ^ 1]) + content[1:]:
        store.get_path(stored).write_bytes(damaged)
        assert not store.is_intact(stored)
        assert store.write_chunk(chunk) == stored and store.is_intact(stored)
    features, *others = store.read_chunk(stored)
    assert features.dtype == chunk.features.dtype
    np.testing.assert_equal(others, list(chunk[1:]))
    np.testing.assert_equal(*(X.toarray() if sparse.issparse(X) else X for X in (features, chunk.features)))
