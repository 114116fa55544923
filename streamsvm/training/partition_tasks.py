"""The workers' part of partitioning: routing a chunk, splitting a bucket and verifying the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from streamsvm._utils.rows import WEIGHT, deduplicate_and_shuffle_rows
from streamsvm.execution.memory_plan import MAX_BUCKETS, compute_max_bucket_rows, compute_target_bucket_rows
from streamsvm.execution.shards import Shard, compute_gap_rows
from streamsvm.execution.work_directory import create_scratch_shard
from streamsvm.io import Chunk
from streamsvm.model.boxes import select_root_rows
from streamsvm.model.tree import Forest, graft_subtrees
from streamsvm.partitioning.buckets import (
    BucketSegments,
    build_bucket_segments,
    find_dominant_row,
    merge_dominant_rows,
    write_sorted_rows,
)
from streamsvm.partitioning.growing import GrownTree, SplitConfig, grow_tree
from streamsvm.partitioning.overlap import Layout, compute_centroids
from streamsvm.preprocessing.data_profile import MAX_CLASSES, hash_chunk
from streamsvm.preprocessing.row_encoder import RowEncoder
from streamsvm.tuning.region_training import is_one_point

_MAX_TARGETS = 1 << 15  # distinct targets kept for a point that dominates a bucket


class LeafLayout(NamedTuple):
    """The layout and shard checksums of one bucket, or of all the data."""

    layout: Layout
    checksums: np.ndarray


class Bucket(NamedTuple):
    path: tuple[int, ...]  # the indices of its ancestor buckets, then its own
    start: int  # in the shard
    segments: BucketSegments
    split_config: SplitConfig
    feature_scores: np.ndarray


def build_buckets(
    path: tuple[int, ...],
    start: int,
    bucket_segments: list[BucketSegments],
    split_configs: list[SplitConfig],
    top_trees: list[GrownTree],
    gap_rows: int = 0,
) -> list[Bucket]:
    inherited = [
        (split_config, feature_scores)
        for split_config, top_tree in zip(split_configs, top_trees, strict=True)
        for feature_scores in top_tree.feature_scores_by_leaf
    ]
    starts = np.cumsum([start] + [segments.n_rows + gap_rows for segments in bucket_segments]).tolist()
    return [Bucket((*path, b), starts[b], segments, *inherited[b]) for b, segments in enumerate(bucket_segments)]


def graft_leaves(top_tree: Forest, parts: list[LeafLayout]) -> LeafLayout:
    trees, spans, centroids = zip(*(part.layout for part in parts), strict=True)
    layout = Layout(graft_subtrees(top_tree, trees), np.concatenate(spans), np.concatenate(centroids))
    return LeafLayout(layout, np.concatenate([part.checksums for part in parts]))


def compute_max_sample_rows(sample: np.ndarray, n_rows: int, leaf_rows: int) -> int:
    """Return the maximum number of `sample` rows per bucket, for a sample drawn from `n_rows` rows."""
    return max(
        2, compute_target_bucket_rows(sample.shape[1], leaf_rows) * len(sample) // n_rows, len(sample) // MAX_BUCKETS
    )


@dataclass(frozen=True)
class ChunkRouter:
    """Writes a chunk sorted by bucket, at an offset that depends on no other chunk."""

    row_encoder: RowEncoder
    boxes: np.ndarray
    top_tree: Forest
    chunk_rows: int
    shard: Shard

    def __call__(self, first_row: int, chunk: Chunk) -> tuple[bytes, np.ndarray]:
        """Return the chunk's hash, and each bucket's row count."""
        rows, roots = self.row_encoder(chunk), self.top_tree.roots.tolist()
        if not rows[:, WEIGHT].all():
            rows = rows[rows[:, WEIGHT] > 0]
        counts, start = np.zeros(len(self.top_tree.leaves), np.int32), self.compute_offset(first_row)
        for root, row_indices in zip(roots, select_root_rows(self.boxes, rows, len(roots)), strict=True):
            counts += write_sorted_rows(self.top_tree, root, rows[row_indices], self.shard, start + int(counts.sum()))
        return hash_chunk(chunk), counts

    def compute_offset(self, first_row: int) -> int:
        gap_rows = first_row // self.chunk_rows * compute_gap_rows(self.row_encoder.width)
        return first_row * len(self.top_tree.roots) + gap_rows


@dataclass(frozen=True)
class BucketSplitter:
    """Splits a bucket into leaves, and writes them to the shard."""

    directory: Path | None  # for scratch files
    shard: Shard
    width: int
    leaf_rows: int
    seed: int

    def __call__(self, bucket: Bucket) -> LeafLayout:
        rng = np.random.default_rng([self.seed, *bucket.path, len(bucket.path)])
        if bucket.segments.n_rows <= compute_max_bucket_rows(self.width, self.leaf_rows):
            return self._split_in_memory(bucket, rng)
        scratch = create_scratch_shard(self.directory, bucket.segments.n_rows, self.width)
        top_tree, sub_buckets = self._subdivide_on_disk(bucket, scratch, rng)
        leaves = graft_leaves(top_tree, [self(part) for part in sub_buckets])
        scratch.discard_rows()
        return leaves

    def split_buckets(self, buckets: list[Bucket]) -> list[LeafLayout]:
        return [self(bucket) for bucket in buckets]

    def _split_in_memory(self, bucket: Bucket, rng: np.random.Generator) -> LeafLayout:
        rows = deduplicate_and_shuffle_rows(bucket.segments.read_rows(), self.seed)
        grown = grow_tree(rows, self.leaf_rows, bucket.split_config, rng, bucket.feature_scores)
        rows = rows.take(grown.order, axis=0)
        self.shard.write_rows(bucket.start, rows)
        ends = np.cumsum(grown.counts)
        spans = np.column_stack([ends - grown.counts, ends])
        centroids = compute_centroids(rows, spans, bucket.split_config.feature_count)
        checksum = np.array([(bucket.start, len(rows), xxhash.xxh3_64_intdigest(rows.data))], np.uint64)
        return LeafLayout(Layout(grown.tree, bucket.start + spans, centroids), checksum)

    def _subdivide_on_disk(
        self, bucket: Bucket, scratch: Shard, rng: np.random.Generator
    ) -> tuple[Forest, list[Bucket]]:
        """Shrink a bucket block by block: merge the rows of a dominant point, or else split it."""
        segments, target_rows = bucket.segments, compute_target_bucket_rows(self.width, self.leaf_rows)
        block_rows, feature_count = target_rows // 2, bucket.split_config.feature_count
        sample = segments.sample_rows(block_rows, rng)
        max_targets = max(min(target_rows // 4, _MAX_TARGETS), MAX_CLASSES * bucket.split_config.is_classification)
        merging_shrinks = segments.n_rows > 4 * max_targets or is_one_point(sample[:, :feature_count])
        point = find_dominant_row(sample, feature_count) if merging_shrinks else None
        max_sample_rows = (
            len(sample) if point is not None else compute_max_sample_rows(sample, segments.n_rows, self.leaf_rows)
        )
        top_tree = grow_tree(sample, max_sample_rows, bucket.split_config, rng, bucket.feature_scores)
        del sample
        if point is not None:
            bucket_segments = [merge_dominant_rows(segments, point, max_targets, block_rows, scratch, feature_count)]
        else:
            blocks = segments.iter_blocks(block_rows)
            bucket_segments = build_bucket_segments(
                scratch,
                [
                    (first_row, write_sorted_rows(top_tree.tree, 0, rows, scratch, first_row))
                    for first_row, rows in blocks
                ],
            )
        return top_tree.tree, build_buckets(
            bucket.path, bucket.start, bucket_segments, [bucket.split_config], [top_tree]
        )


def verify_shard(shard: Shard, checksums: np.ndarray) -> bool:
    """Shards are never synced: after a power failure they fail this check and are rebuilt."""
    try:
        return all(
            xxhash.xxh3_64_intdigest(shard.read_spans(np.array([[start, start + n_rows]])).data) == expected
            for start, n_rows, expected in checksums.tolist()
        )
    except EOFError, FileNotFoundError:
        return False
