"""Routing rows into buckets, then splitting each bucket into leaves, so that every region is one slice of a shard."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm.config import FitConfig, get_initial_region_config
from streamsvm.execution.checkpoints import Stage, compute_digest, load_checkpoint, save_checkpoint
from streamsvm.execution.shards import MemoryShard, Shard, compute_gap_rows
from streamsvm.execution.source_passes import SourceReader
from streamsvm.execution.stage_timing import log_stage_time
from streamsvm.execution.system_memory import release_freed_memory
from streamsvm.execution.task_queue import Job, iter_shrinking_batches
from streamsvm.execution.work_directory import create_scratch_shard
from streamsvm.model.boxes import select_root_rows
from streamsvm.model.tree import Forest, join_trees
from streamsvm.partitioning.buckets import BucketSegments, build_bucket_segments
from streamsvm.partitioning.growing import GrownTree, SplitConfig, grow_tree
from streamsvm.partitioning.overlap import PartitionedRows
from streamsvm.preprocessing.preparation import PreprocessingResult
from streamsvm.training.context import FitContext
from streamsvm.training.partition_tasks import (
    Bucket,
    BucketSplitter,
    ChunkRouter,
    LeafLayout,
    build_buckets,
    compute_max_sample_rows,
    graft_leaves,
    verify_shard,
)

_TASKS_PER_WORKER = 4
_MAX_BUCKETS_PER_TASK = 8


class _LayoutCheckpoint(NamedTuple):
    encoding: str  # the digest of the row encoder
    leaves: LeafLayout


class TopTrees(NamedTuple):
    """For each root, the tree whose leaves are the buckets."""

    split_configs: list[SplitConfig]
    trees: list[GrownTree]


def grow_top_trees(row_count: int, preprocessed: PreprocessingResult, config: FitConfig) -> TopTrees:
    """Split the sample into buckets. Their size follows from the data alone, so that the budget changes no result."""
    sample, box_count = preprocessed.sample, max(len(preprocessed.boxes), 1)
    roots = range(box_count * config.n_partitions)
    split_config = preprocessed.split_config.mark_relevant_features(sample)
    split_configs = [replace(split_config, randomized=root >= box_count) for root in roots]
    max_sample_rows = compute_max_sample_rows(sample, row_count, get_initial_region_config(config).region_size)
    trees = [
        grow_tree(sample[rows], max_sample_rows, split_configs[root], np.random.default_rng([config.seed, root]))
        for root, rows in enumerate(select_root_rows(preprocessed.boxes, sample, len(roots)))
    ]
    return TopTrees(split_configs, [tree._replace(order=tree.order[:0].copy()) for tree in trees])


def partition_rows(
    context: FitContext, chunk_hashes: dict[int, bytes], preprocessed: PreprocessingResult, top_trees: TopTrees
) -> PartitionedRows:
    store, width, row_count = context.store, preprocessed.width, context.source.n_rows
    encoding, shard = compute_digest(preprocessed.row_encoder), store.open_shard("leaves", 0, width)
    if Stage.LAYOUT in store.stages:
        saved_encoding, saved = load_checkpoint(store.stages, Stage.LAYOUT, _LayoutCheckpoint)
        if saved_encoding == encoding and verify_checksums(context, shard, saved.checksums):
            return PartitionedRows(saved.layout, shard, saved.checksums)
    shard.discard_rows()
    store.require_space(2 * 4 * width * row_count * context.config.n_partitions)

    top_tree = join_trees([grown.tree for grown in top_trees.trees])
    with log_stage_time("routing"):
        segments = route_source(context, chunk_hashes, preprocessed, top_tree)
    if not all(sizes := [bucket.n_rows for bucket in segments]):
        root = np.searchsorted(top_tree.roots, top_tree.leaves[np.argmin(sizes)], side="right") - 1
        raise ValueError(f"regions[{root % max(len(preprocessed.boxes), 1)}] holds no training row")
    release_freed_memory(context.resources.memory_budget)

    with log_stage_time("splitting"):
        buckets = build_buckets((), 0, segments, *top_trees, compute_gap_rows(width))
        shard = store.open_shard("leaves", buckets[-1].start + sizes[-1], width)
        shard.write_rows(0, np.empty((0, width), np.float32))  # an NFS client caches that the file was missing
        leaves = graft_leaves(top_tree, split_buckets(context, buckets, shard, width))
        segments[0].shard.discard_rows()
        if store.resumable:
            save_checkpoint(store.stages, Stage.LAYOUT, _LayoutCheckpoint(encoding, leaves))
    release_freed_memory(context.resources.memory_budget)
    return PartitionedRows(leaves.layout, shard, leaves.checksums)


def route_source(
    context: FitContext, chunk_hashes: dict[int, bytes], preprocessed: PreprocessingResult, top_tree: Forest
) -> list[BucketSegments]:
    source, runner, width = context.source, context.runner, preprocessed.width
    thread_count = context.memory_plan.count_reading_threads(runner.process_count)
    reader = SourceReader(source, runner, thread_count, context.resources.verbose)
    router = ChunkRouter(
        preprocessed.row_encoder,
        preprocessed.boxes,
        top_tree,
        reader.first_rows.step,
        MemoryShard(len(top_tree.roots), width),
    )
    if runner.process_count:
        router(0, next(source.iter_blocks(1)))  # compiles once what every worker would compile
    shard = create_scratch_shard(context.store.directory, router.compute_offset(source.n_rows), width)
    chunks = {}

    def add_chunk(first_row: int, result: tuple[bytes, np.ndarray]) -> None:
        if result[0] != chunk_hashes[first_row]:
            raise RuntimeError(f"{source.name} changed while it was being read. Fit again once nothing writes to it.")
        chunks[first_row] = router.compute_offset(first_row), result[1]

    reader.run_pass("Routing", replace(router, shard=shard), add_chunk)
    return build_bucket_segments(shard, [chunks[first_row] for first_row in reader.first_rows])


def split_buckets(context: FitContext, buckets: list[Bucket], shard: Shard, width: int) -> list[LeafLayout]:
    config, parts = context.config, dict[int, LeafLayout]()
    leaf_rows = get_initial_region_config(config).region_size
    splitter = BucketSplitter(context.store.directory, shard, width, leaf_rows, config.seed)
    thread_count = min(context.memory_plan.splitting_thread_count, len(buckets))
    sizes = [bucket.segments.n_rows for bucket in buckets]

    def add_parts(indices: list[int], results: list[LeafLayout]) -> None:
        parts.update(zip(indices, results, strict=True))
        bar.update(sum(sizes[index] for index in indices))

    job: Job[list[int]] = Job(
        iter_shrinking_batches(
            np.argsort(sizes)[::-1].tolist(),
            lambda: context.runner.count_workers(thread_count),
            lambda: _MAX_BUCKETS_PER_TASK,
        ),
        lambda indices: partial(splitter.split_buckets, [buckets[index] for index in indices]),
        add_parts,
        lambda indices: f"Bucket {indices[0]}, of {sizes[indices[0]]:,} rows,",
        lambda indices: [[index] for index in indices],
    )
    with create_progress_bar("Splitting", sum(sizes), context.resources.verbose) as bar:
        context.runner.run_job(job, thread_count)
    return [parts[index] for index in range(len(buckets))]


def verify_checksums(context: FitContext, shard: Shard, checksums: np.ndarray) -> bool:
    thread_count, results = min(context.memory_plan.splitting_thread_count, len(checksums)), []
    job: Job[np.ndarray] = Job(
        np.array_split(checksums, min(len(checksums), _TASKS_PER_WORKER * context.runner.count_workers(thread_count))),
        lambda part: partial(verify_shard, shard, part),
        lambda _, is_intact: results.append(is_intact),
        lambda _: "Verifying the sorted rows",
    )
    context.runner.run_job(job, thread_count)
    return all(results)
