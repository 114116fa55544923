"""Joining the regions' records and the shared parts into one model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from streamsvm.config import FitConfig
from streamsvm.execution.work_directory import (
    RecordStore,
)
from streamsvm.io import Source
from streamsvm.model.fitted_model import Model, Provenance
from streamsvm.model.predictor import Predictor
from streamsvm.model.region_buffer import collect_region_buffer
from streamsvm.model.tree import build_forest
from streamsvm.model.trend import NO_TREND
from streamsvm.partitioning.overlap import GatheredRows, Layout
from streamsvm.preprocessing.data_profile import DataProfile, get_classes
from streamsvm.preprocessing.preparation import PreprocessingResult
from streamsvm.training.worker import RECORD_HEADER
from streamsvm.tuning.region_training import convert_to_row_batch
from streamsvm.tuning.tuning_stage import TuningResult
from streamsvm.tuning.validation_score import compute_validation_score
from streamsvm.version import __version__


def assemble_model(
    config: FitConfig,
    directory: Path | None,
    source: Source,
    profile: DataProfile,
    preprocessed: PreprocessingResult,
    layout: Layout,
    tuning_result: TuningResult,
    records: RecordStore,
) -> Model:
    n_regions = len(layout.spans)
    headers, checksums = np.empty(n_regions, RECORD_HEADER), np.empty(n_regions, np.uint64)
    starts = np.cumsum([0] + [(records.get_size(region) - RECORD_HEADER.itemsize) // 4 for region in range(n_regions)])

    def iter_packed_models() -> Iterator[bytes]:
        for region in range(n_regions):
            record = records.read_record(region)
            headers[region], words = np.frombuffer(record, RECORD_HEADER, 1)[0], record[RECORD_HEADER.itemsize :]
            checksums[region] = xxhash.xxh3_64_intdigest(words)
            yield words

    region_buffer = collect_region_buffer(iter_packed_models(), int(starts[-1]), directory)
    nodes, row_encoder = layout.forest.nodes.copy(), preprocessed.row_encoder
    nodes["reach"][layout.forest.leaves] = headers["reach"]
    provenance_fields = profile.data_hash, profile.weighted_row_count, source.target_name, config.parameters
    model = Model(
        schema=source.schema,
        classes=get_classes(source, profile),
        loss=preprocessed.task.loss,
        levels=config.levels,
        target_centre=row_encoder.target_centre,
        target_factor=row_encoder.target_factor,
        minimum=row_encoder.target_minimum if -np.inf < row_encoder.target_minimum <= profile.target_range[0] else None,
        encoder=row_encoder.features.encoder,
        base_model=tuning_result.calibration.base_model,
        combination=tuning_result.calibration.combination,
        intervals=tuning_result.calibration.intervals,
        trend=NO_TREND,
        forest=build_forest(nodes, layout.forest.directions),
        boxes=preprocessed.boxes,
        smooth=config.smooth,
        summaries=headers["summary"].copy(),
        starts=starts,
        checksums=checksums,
        blobs=region_buffer,
        probes=preprocessed.probes,
        provenance=Provenance(*provenance_fields, __version__, *tuning_result.region_config),
        validation_score=tuning_result.calibration.validation_score,
        target_names=source.target_names,
        target_scales=row_encoder.target_scales,
    )
    if preprocessed.validation_rows is None:
        return model
    rows = convert_to_row_batch(GatheredRows(preprocessed.validation_rows, 0, 0.0), config.target_count)
    scores = Predictor(model).compute_link_scores(np.ascontiguousarray(rows.features))
    return replace(model, validation_score=compute_validation_score(rows, scores, preprocessed.task, row_encoder))
