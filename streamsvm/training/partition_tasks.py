"""The workers' part of partitioning: routing a chunk, splitting a bucket and verifying the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamsvm._utils.rows import deduplicate_and_shuffle_rows
from streamsvm.execution.memory_plan import MAX_BUCKETS, compute_max_bucket_rows, compute_target_bucket_rows
from streamsvm.execution.messages import resolve_shared_value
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
from streamsvm.partitioning.overlap import LeafLayout, build_leaf_layout
from streamsvm.preprocessing.profile import MAX_CLASSES
from streamsvm.preprocessing.training_data import ChunkReference
from streamsvm.svm.problem import is_one_point
from streamsvm.tuning.region_rows import RowBuilder, RowPartitioner

_MAX_TARGETS = 1 << 15  # distinct targets kept for a point that dominates a bucket


class Partition(NamedTuple):
    """The leaves of one bucket or of all rows, and the checksums of their spans in the shard."""

    layout: LeafLayout
    checksums: np.ndarray


class Bucket(NamedTuple):
    start: int  # in the shard
    segments: BucketSegments
    root: int
    template_node: int


def build_buckets(
    start: int, segments: list[BucketSegments], roots: Any, template_nodes: Any, gap_rows: int = 0
) -> list[Bucket]:
    starts = np.cumsum([start] + [one.n_rows + gap_rows for one in segments[:-1]]).tolist()
    return list(map(Bucket, starts, segments, roots, template_nodes, strict=True))


def graft_leaves(top_tree: Forest, parts: list[Partition]) -> Partition:
    trees, spans, centroids = zip(*(part.layout for part in parts), strict=True)
    layout = LeafLayout(graft_subtrees(top_tree, trees), np.concatenate(spans), np.concatenate(centroids))
    return Partition(layout, np.concatenate([part.checksums for part in parts]))


def compute_max_sample_rows(sample: np.ndarray, row_count: int, leaf_rows: int) -> int:
    """Return the maximum number of `sample` rows per bucket, for a sample drawn from `row_count` rows."""
    bucket_rows = compute_target_bucket_rows(sample.shape[1], leaf_rows)
    return max(2, bucket_rows * len(sample) // row_count, len(sample) // MAX_BUCKETS)


@dataclass(frozen=True)
class ChunkRouter:
    """Writes a chunk sorted by bucket, at an offset that depends on no other chunk."""

    builder: RowBuilder
    boxes: np.ndarray
    top_tree: Forest
    shard: Shard

    def __call__(self, reference: ChunkReference, chunk: Chunk) -> tuple[int, np.ndarray]:
        """Return the offset, and each bucket's row count."""
        rows = self.builder.build_rows(self.builder.targets.encode_chunk(chunk, reference.row_indices))
        roots, counts = self.top_tree.roots.tolist(), np.zeros(len(self.top_tree.leaves), np.int32)
        start = reference.first_row * len(roots) + reference.number * compute_gap_rows(rows.shape[1])
        for root, selection in zip(roots, select_root_rows(self.boxes, rows, len(roots)), strict=True):
            counts += write_sorted_rows(self.top_tree, root, rows[selection], self.shard, start + int(counts.sum()))
        return start, counts


@dataclass(frozen=True)
class BucketSplitter:
    """Splits a bucket into leaves, and writes them to the shard."""

    partitioners: list[RowPartitioner]  # of each root
    template: Forest | None
    directory: Path | None  # for scratch files
    shard: Shard
    leaf_rows: int
    seed: int

    def split_bucket(self, bucket: Bucket) -> Partition:
        partitioner = self.partitioners[bucket.root]
        if bucket.segments.n_rows > compute_max_bucket_rows(partitioner.layout.width, self.leaf_rows):
            scratch = create_scratch_shard(self.directory, bucket.segments.n_rows, partitioner.layout.width)
            top_tree, parts = self._subdivide_on_disk(bucket, scratch)
            partition = graft_leaves(top_tree, list(map(self.split_bucket, parts)))
            scratch.discard_rows()
            return partition
        rows = deduplicate_and_shuffle_rows(bucket.segments.read_rows(), self.seed)
        tree, order, spans, _ = partitioner.grow_tree(rows, self.leaf_rows, self.template, bucket.template_node)
        self.shard.write_rows(bucket.start, rows := rows.take(order, axis=0))
        checksum = np.array([(bucket.start, len(rows), xxhash.xxh3_64_intdigest(rows.data))], np.uint64)
        return Partition(build_leaf_layout(tree, spans, rows)._replace(spans=bucket.start + spans), checksum)

    def _subdivide_on_disk(self, bucket: Bucket, scratch: Shard) -> tuple[Forest, list[Bucket]]:
        """Shrink a bucket block by block: merge the rows of a dominant point, or else split it."""
        segments, partitioner = bucket.segments, self.partitioners[bucket.root]
        layout, task = partitioner.layout, partitioner.task
        block_rows = compute_target_bucket_rows(layout.width, self.leaf_rows) // 2
        sample = segments.sample_rows(block_rows, np.random.default_rng([self.seed, segments.n_rows]))
        max_targets = max(min(block_rows // 2, _MAX_TARGETS), MAX_CLASSES * bool(task.class_count))
        merging_shrinks = segments.n_rows > 4 * max_targets or is_one_point(layout.get_features(sample))
        point = find_dominant_row(sample, layout.feature_count) if merging_shrinks else None
        max_rows = compute_max_sample_rows(sample, segments.n_rows, self.leaf_rows) if point is None else len(sample)
        tree, _, _, template_nodes = partitioner.grow_tree(sample, max_rows, self.template, bucket.template_node)
        del sample
        if point is None:
            blocks = segments.iter_blocks(block_rows)
            parts = build_bucket_segments(
                scratch, [(first, write_sorted_rows(tree, 0, rows, scratch, first)) for first, rows in blocks]
            )
        else:
            fraction = partitioner.offset_fraction * task.has_residuals
            parts = [merge_dominant_rows(segments, point, max_targets, block_rows, scratch, layout, fraction)]
        return tree, build_buckets(bucket.start, parts, [bucket.root] * len(parts), template_nodes.tolist())


def split_buckets(shared_splitter: Any, buckets: list[Bucket]) -> list[Partition]:
    return list(map(resolve_shared_value(shared_splitter).split_bucket, buckets))


def verify_shard(shard: Shard, checksums: np.ndarray) -> bool:
    """Shards are never synced: after a power failure they fail this check and are rebuilt."""
    try:
        return all(
            xxhash.xxh3_64_intdigest(shard.read_spans(np.array([[start, start + row_count]])).data) == expected
            for start, row_count, expected in checksums.tolist()
        )
    except EOFError, FileNotFoundError:
        return False
