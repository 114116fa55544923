"""Adding rows to a stored partition, and finding the regions whose training rows stay the same."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamsvm._utils.atomic_write import sync_path
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.checkpoints import Stage, load_checkpoint, save_checkpoint
from streamsvm.execution.memory_plan import compute_target_bucket_rows
from streamsvm.execution.shards import ChainedShard, FileShard, compute_gap_rows
from streamsvm.model.fitted_model import Model
from streamsvm.model.tree import Forest
from streamsvm.model.tree_traversal import UNREACHABLE_DISTANCE, compute_cell_distances
from streamsvm.partitioning.buckets import BucketSegments
from streamsvm.partitioning.overlap import Layout, RegionLocator
from streamsvm.preprocessing.preparation import PreprocessingResult
from streamsvm.training.context import FitContext
from streamsvm.training.partition_stage import route_source, split_buckets, verify_checksums
from streamsvm.training.partition_tasks import Bucket, LeafLayout, graft_leaves
from streamsvm.training.refit_state import RefitState, StoredRows, get_relative_path

RETRAINED = -1


class UpdatedPartition(NamedTuple):
    rows: StoredRows
    previous_regions: np.ndarray  # for each region, its index in the previous model, or RETRAINED


def update_partition(
    context: FitContext,
    work_directory: Path,
    model: Model,
    state: RefitState,
    preprocessed: PreprocessingResult,
    chunk_hashes: dict[int, bytes],
) -> UpdatedPartition:
    """Write the leaves that own new rows to this run's shard. The shards of earlier runs are only read."""
    store, stored, width = context.store, state.rows, preprocessed.width
    if Stage.LAYOUT in store.stages:
        saved = load_checkpoint(store.stages, Stage.LAYOUT, UpdatedPartition)
        if verify_checksums(context, saved.rows.open_shard(work_directory, width), saved.rows.checksums):
            return saved
    previous_shard = stored.open_shard(work_directory, width)
    if not verify_checksums(context, previous_shard, stored.checksums):
        raise ValueError(
            f"The training rows in work_dir {work_directory} are damaged or deleted. To rebuild them, repeat the fit "
            "and each partial_fit since, or call fit on all rows."
        )
    store.require_space(2 * 4 * width * context.source.n_rows * context.config.n_partitions)
    routed = route_source(context, chunk_hashes, preprocessed, stored.layout.forest)
    new_rows = {leaf: segments for leaf, segments in enumerate(routed) if segments.n_rows}
    is_stale = _find_stale_regions(model, stored.layout, new_rows, width)

    shard = store.open_shard("leaves", 0, width)
    assert isinstance(shard, FileShard)
    shard.discard_rows()
    shard.write_rows(0, np.empty((0, width), np.float32))  # an NFS client caches that the file was missing
    offset = int(stored.checksums[:, :2].sum(axis=1).max())
    buckets = _build_buckets(model, state, new_rows, previous_shard.append_shard(offset, routed[0].shard), offset)
    parts = split_buckets(context, buckets, previous_shard.append_shard(offset, shard), width)
    routed[0].shard.discard_rows()
    sync_path(shard.path)  # unlike a fit's shard, this cannot be rebuilt from one call's arguments

    parts_by_leaf = dict(zip(new_rows, parts, strict=True))
    layout, checksums = _graft_changed_leaves(stored, parts_by_leaf)
    leaf_counts = np.ones(len(is_stale), np.intp)
    leaf_counts[list(new_rows)] = [len(part.layout.spans) for part in parts]
    updated = UpdatedPartition(
        StoredRows(layout, checksums, (*stored.paths, get_relative_path(shard)), (*stored.offsets, offset)),
        np.repeat(np.where(is_stale, RETRAINED, np.arange(len(is_stale))), leaf_counts),
    )
    save_checkpoint(store.stages, Stage.LAYOUT, updated)
    return updated


def _find_stale_regions(model: Model, layout: Layout, new_rows: dict[int, BucketSegments], width: int) -> np.ndarray:
    """Return whether each region owns a new row, or would borrow one."""
    region_size = model.provenance.region_size
    locator, block_rows = (
        RegionLocator(layout, region_size, model.provenance.overlap),
        compute_target_bucket_rows(width, 0),
    )
    segments_by_start = {int(layout.spans[leaf, 0]): segments for leaf, segments in new_rows.items()}
    reaches = model.forest.nodes["reach"][model.forest.leaves]
    borrowed_counts = model.summaries["n_rows"] - model.summaries["n_owned"]

    def borrows_new_row(region: int) -> bool:
        raise_if_cancelled()
        descriptor = locator.get_descriptor(region)
        # A region that found fewer overlap rows than it may have takes any row that it can reach.
        reach = reaches[region] if borrowed_counts[region] >= descriptor.overlap_row_count else UNREACHABLE_DISTANCE
        for start in descriptor.neighbor_spans[descriptor.distance_bounds <= reach, 0].tolist():
            for _, rows in segments_by_start[start].iter_blocks(block_rows) if start in segments_by_start else ():
                assert descriptor.cell is not None
                rows.flags.writeable = False  # as a shard's view is, so that one compiled signature serves both
                compute_cell_distances(*descriptor.cell, rows, distances := np.empty(len(rows)))
                if distances.min() <= reach:
                    return True
        return False

    return np.array([region in new_rows or borrows_new_row(region) for region in range(len(locator))])


def _build_buckets(
    model: Model, state: RefitState, new_rows: dict[int, BucketSegments], shard: ChainedShard, offset: int
) -> list[Bucket]:
    """Return a bucket of each leaf's earlier and new rows. The new rows lie in `shard` from `offset` on."""
    (forest, spans, _), split_config = state.rows.layout, state.preprocessed.split_config
    is_randomized = np.searchsorted(forest.roots, forest.leaves, side="right") > max(len(model.boxes), 1)
    feature_scores, buckets, start = np.zeros(len(split_config.steepness)), [], offset
    for leaf, routed in new_rows.items():
        is_used = routed.bounds[:, 1] > routed.bounds[:, 0]
        segments = BucketSegments(
            shard,
            np.append(spans[leaf, 0], routed.chunk_starts[is_used] + offset),
            np.vstack([spans[leaf] - spans[leaf, 0], routed.bounds[is_used]]),
        )
        leaf_config = replace(split_config, randomized=bool(is_randomized[leaf]))
        buckets.append(Bucket((leaf,), start, segments, leaf_config, feature_scores))
        start += segments.n_rows + compute_gap_rows(state.preprocessed.width)
    return buckets


def _graft_changed_leaves(stored: StoredRows, parts_by_leaf: dict[int, LeafLayout]) -> LeafLayout:
    """Replace the leaves in `parts_by_leaf`, and drop the checksums of the shard ranges that no leaf uses any more."""
    forest, spans, centroids = stored.layout

    def slice_leaf(leaf: int, node: int) -> LeafLayout:
        tree = Forest(forest.nodes[node : node + 1], forest.directions[node : node + 1], forest.roots[:1])
        return LeafLayout(Layout(tree, spans[leaf : leaf + 1], centroids[leaf : leaf + 1]), stored.checksums[:0])

    parts = [parts_by_leaf.get(leaf) or slice_leaf(leaf, node) for leaf, node in enumerate(forest.leaves.tolist())]
    layout, checksums = graft_leaves(forest, parts)
    starts, stops = np.sort(layout.spans, axis=0).T
    first_rows, row_counts = stored.checksums[:, :2].astype(np.int64).T
    is_used = np.searchsorted(starts, first_rows + row_counts) > np.searchsorted(stops, first_rows, side="right")
    return LeafLayout(layout, np.concatenate([stored.checksums[is_used], checksums]))
