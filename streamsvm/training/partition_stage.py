"""Routing rows into buckets, then splitting each bucket into leaves, so that every region is one slice of a shard."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm._utils.progress import create_progress_bar
from streamsvm.execution.memory_plan import compute_max_bucket_rows
from streamsvm.execution.shards import Shard, compute_gap_rows
from streamsvm.execution.system_memory import release_freed_memory
from streamsvm.execution.task_queue import Job, iter_shrinking_batches
from streamsvm.execution.work_directory import RecordStore, create_scratch_shard
from streamsvm.model.boxes import select_root_rows
from streamsvm.model.tree import Forest, join_trees
from streamsvm.partitioning.buckets import build_bucket_segments
from streamsvm.partitioning.growing import NO_TEMPLATE, GrownTree
from streamsvm.training.context import FitContext, extend_digest, stage
from streamsvm.training.partition_tasks import (
    Bucket,
    BucketSplitter,
    ChunkRouter,
    Partition,
    build_buckets,
    compute_max_sample_rows,
    graft_leaves,
    split_buckets,
    verify_shard,
)
from streamsvm.training.samples import Samples
from streamsvm.tuning.region_rows import RowBuilder, RowPartitioner

_TASKS_PER_WORKER = 4
_MAX_BUCKETS_PER_TASK = 8
_MIN_SAMPLE_ROWS, _ROWS_PER_SAMPLE_ROW = 1 << 14, 256  # the top of the tree needs few rows for each bucket


class PartitionPlan(NamedTuple):
    builder: RowBuilder
    partitioner: RowPartitioner
    boxes: np.ndarray
    leaf_rows: int
    template: Forest | None  # the tree before an update, whose splits stay
    shard: Shard  # for the leaves


def open_region_records(context: FitContext, digest: str) -> RecordStore:
    return context.store.open_records(f"regions-{digest}")


def _is_usable(context: FitContext, partition: Partition, _: Samples, plan: PartitionPlan) -> bool:
    """A finished run has no more use for its shard, and has removed it."""
    records, backend, results = (
        open_region_records(context, extend_digest(context, partition)),
        context.data.backend,
        [],
    )
    if all(region in records for region in range(len(partition.layout.spans))):
        return True
    task_count = min(len(partition.checksums), _TASKS_PER_WORKER * backend.count_workers(context.data.thread_count))
    job: Job[np.ndarray] = Job(
        np.array_split(partition.checksums, task_count),
        lambda checksums: partial(verify_shard, plan.shard, checksums),
        lambda _, is_intact: results.append(is_intact),
        lambda _: "Verifying the sorted rows",
    )
    backend.map_tasks(job, context.data.thread_count)
    return all(results)


@stage("partition", _is_usable)
def partition_rows(context: FitContext, samples: Samples, plan: PartitionPlan) -> Partition:
    data, store, width, box_count = context.data, context.store, plan.partitioner.layout.width, max(len(plan.boxes), 1)
    # Each partition after the first is randomised.
    seeds = [
        (context.config.seed + root) * (root >= box_count)
        for root in range(box_count * context.config.partition.partition_count)
    ]
    partitioners = [replace(plan.partitioner, rule=plan.partitioner.rule._replace(seed=seed)) for seed in seeds]
    trees = _grow_top_trees(samples, plan, partitioners, data.row_count)
    top_tree, gap_rows, chunks = (
        join_trees([grown.tree for grown in trees]),
        compute_gap_rows(width),
        data.list_chunks(),
    )
    plan.shard.discard_rows()
    store.require_space(2 * 4 * width * data.row_count * context.config.partition.partition_count)

    scratch = create_scratch_shard(store.directory, data.row_count * len(trees) + len(chunks) * gap_rows, width)
    segments = build_bucket_segments(
        scratch, data.map_chunks("Routing", ChunkRouter(plan.builder, plan.boxes, top_tree, scratch))
    )
    roots = np.repeat(np.arange(len(trees)), [len(grown.spans) for grown in trees])
    if not all(sizes := [bucket.n_rows for bucket in segments]):
        raise ValueError(f"regions[{roots[np.argmin(sizes)] % box_count}] holds no training row")
    release_freed_memory(context.resources.memory_budget)

    template_nodes = np.concatenate([grown.template_nodes for grown in trees]).tolist()
    buckets = build_buckets(0, segments, roots.tolist(), template_nodes, gap_rows)
    plan.shard.reserve_rows(buckets[-1].start + sizes[-1])
    splitter = BucketSplitter(
        partitioners, plan.template, store.directory, plan.shard, plan.leaf_rows, context.config.seed
    )
    partition = graft_leaves(top_tree, _split_all_buckets(context, splitter, buckets))
    scratch.discard_rows()
    return partition


def _grow_top_trees(
    samples: Samples, plan: PartitionPlan, partitioners: list[RowPartitioner], row_count: int
) -> list[GrownTree]:
    """Split the sample into buckets. Their size follows from the data alone, so that the budget changes no result."""
    is_one_bucket = row_count <= compute_max_bucket_rows(plan.partitioner.layout.width, plan.leaf_rows) // 8
    rows = plan.builder.build_rows(
        samples.uniform.select_rows(
            slice(1 if is_one_bucket else max(_MIN_SAMPLE_ROWS, row_count // _ROWS_PER_SAMPLE_ROW))
        )
    )
    max_rows = compute_max_sample_rows(rows, row_count, plan.leaf_rows)
    nodes = plan.template.roots.tolist() if plan.template else [NO_TEMPLATE] * len(partitioners)
    selections = select_root_rows(plan.boxes, rows, len(partitioners))
    return [
        partitioner.grow_tree(rows[selection], max_rows, plan.template, node)
        for partitioner, selection, node in zip(partitioners, selections, nodes, strict=True)
    ]


def _split_all_buckets(context: FitContext, splitter: BucketSplitter, buckets: list[Bucket]) -> list[Partition]:
    backend, parts, sizes = context.data.backend, dict[int, Partition](), [bucket.segments.n_rows for bucket in buckets]
    thread_count = min(context.plan.count_threads(context.plan.workload.splitting_bytes), len(buckets))
    shared_splitter, order = backend.share_value(splitter), np.argsort(sizes)[::-1].tolist()

    def add_parts(indices: list[int], results: list[Partition]) -> None:
        parts.update(zip(indices, results, strict=True))
        bar.update(sum(sizes[index] for index in indices))

    job: Job[list[int]] = Job(
        iter_shrinking_batches(order, lambda: backend.count_workers(thread_count), lambda: _MAX_BUCKETS_PER_TASK),
        lambda indices: partial(split_buckets, shared_splitter, [buckets[index] for index in indices]),
        add_parts,
        lambda indices: f"Bucket {indices[0]}, of {sizes[indices[0]]:,} rows,",
        lambda indices: [[index] for index in indices],
    )
    with create_progress_bar("Splitting", sum(sizes), context.resources.verbose) as bar:
        backend.map_tasks(job, thread_count)
    return [parts[index] for index in range(len(buckets))]
