"""What follows from the encoding before any row is routed: the regions' task, the split metric and the boxes."""

from dataclasses import dataclass

import numpy as np

from streamsvm._utils.rows import WEIGHT, deduplicate_and_shuffle_rows, get_features
from streamsvm.config import FitConfig, get_initial_region_config
from streamsvm.model.boxes import make_boxes, make_empty_boxes
from streamsvm.model.encoder import MAX_ENCODED_VALUE, NUMBER, WARPED_NUMBER, Encoder
from streamsvm.model.schema import Schema
from streamsvm.partitioning.growing import SplitConfig
from streamsvm.preprocessing.data_profile import DataProfile
from streamsvm.preprocessing.encoding_stage import Encoding
from streamsvm.preprocessing.feature_encoding import compute_spreads
from streamsvm.preprocessing.row_encoder import RowEncoder
from streamsvm.svm.losses import find_loss
from streamsvm.svm.task import Task

_STATISTICS_ROWS = 16_384
_MAX_PROBES = 256
_MIN_SAMPLE_ROWS, _ROWS_PER_SAMPLE_ROW = 1 << 14, 32
_MIN_STEEPNESS = 1e-6  # relative to the largest


@dataclass(frozen=True)
class PreprocessingResult:
    row_encoder: RowEncoder
    task: Task
    sample: np.ndarray  # training rows in random order, duplicates included
    probes: np.ndarray
    split_config: SplitConfig
    boxes: np.ndarray
    class_priors: np.ndarray  # weighted fractions; empty for regression
    validation_rows: np.ndarray | None = None  # of `X_val`, in random order

    @property
    def width(self) -> int:
        return self.row_encoder.width


def prepare_partitioning(
    schema: Schema, profile: DataProfile, encoding: Encoding, config: FitConfig
) -> PreprocessingResult:
    row_encoder, metric, loss_name = encoding
    # The top of the tree needs few rows for each bucket, unless a parameter depends on all of the sample.
    needs_all = config.boxes or config.has_scale_gamma or not row_encoder.class_weights.all()
    rows = slice(None if needs_all else max(_MIN_SAMPLE_ROWS, profile.weighted_row_count // _ROWS_PER_SAMPLE_ROW))
    sample = row_encoder(profile.sample.select_rows(rows))
    if not sample[:, WEIGHT].all():
        sample = sample[sample[:, WEIGHT] > 0]
    if not len(sample):
        raise ValueError("class_weight gives nearly every row a weight of zero")
    features = get_features(deduplicate_and_shuffle_rows(sample[:_STATISTICS_ROWS], config.seed), config.target_count)
    if metric is None:
        steepness = 1 / compute_spreads(features)
    else:
        steepness = np.linalg.norm(metric.reshape(len(metric), -1).astype(np.float64), axis=1)
        steepness = np.maximum(steepness / steepness.max(), _MIN_STEEPNESS)
    task = Task(
        loss=config.loss if loss_name == config.loss.name else find_loss(loss_name, config.loss.is_classification),
        n_classes=len(row_encoder.labels),
        levels=config.levels,
        epsilon=None if config.epsilon is None else config.epsilon * row_encoder.target_factor,
        kernels=config.kernels,
        costs=config.costs if config.loss.has_target else (_compute_one_class_cost(profile, config),),
        gammas=(_compute_scale_gamma(sample, encoding, config),) if config.has_scale_gamma else config.gammas,
        is_unscaled=config.is_target_unscaled,
        selection=config.selection,
        tol=config.tol,
        weight_unit=row_encoder.weight_unit,
        metric=metric,
        target_count=config.target_count,
    )
    class_totals = profile.label_weights * row_encoder.class_weights
    return PreprocessingResult(
        row_encoder,
        task,
        sample,
        features[: min(_MAX_PROBES, max(16, (1 << 16) // features.shape[1]))].copy(),
        SplitConfig(config.voronoi, config.loss.is_classification, steepness),
        _encode_boxes(config, schema, row_encoder.features.encoder, features),
        class_totals / (class_totals.sum() or 1.0),
        _encode_validation_rows(profile, row_encoder, float(sample[:, WEIGHT].mean(dtype=np.float64))),
    )


def _encode_validation_rows(profile: DataProfile, row_encoder: RowEncoder, mean_weight: float) -> np.ndarray | None:
    """Scale the weights to the training rows' `mean_weight`, as the base model's sample holds both."""
    if (chunk := profile.validation_sample) is None:
        return None
    assert chunk.weights is not None
    weights = chunk.weights / chunk.weights.max() * row_encoder.weight_unit
    rows = row_encoder.encode_validation_rows(chunk._replace(weights=weights))
    if not len(rows := rows[rows[:, WEIGHT] > 0]):
        raise ValueError("class_weight gives every row of X_val a weight of zero")
    rows[:, WEIGHT] *= mean_weight / rows[:, WEIGHT].mean(dtype=np.float64)
    return rows


def _compute_scale_gamma(sample: np.ndarray, encoding: Encoding, config: FitConfig) -> float:
    """Return scikit-learn's 1 / (n_features · X.var()), for the coordinates that the kernel is applied to."""
    if encoding.metric is not None:
        return 1.0  # each region scales its coordinates to a total variance of 1
    points, weights = get_features(sample, config.target_count), sample[:, WEIGHT].astype(np.float64)
    means = np.einsum("i,ij->j", weights, points) / weights.sum()
    variances = np.einsum("i,ij,ij->j", weights, points, points) / weights.sum() - np.square(means)
    if config.scaling is None:  # X.var() includes the differences between the features' uncentred means
        means += encoding.row_encoder.features.encoder.columns["centre"]
    total_variance = variances.sum() + len(means) * means.var()
    return float(np.float32(1 / total_variance)) if total_variance > 1e-30 else 1.0


def _compute_one_class_cost(profile: DataProfile, config: FitConfig) -> float:
    """Return the one-class SVM's 1 / (ν · total weight), for the rows of a full region."""
    assert profile.sample.weights is not None
    region_size, overlap = get_initial_region_config(config)
    row_count = min(profile.weighted_row_count, region_size * (1 + overlap))
    return float(np.float32(1 / (config.levels[0] * row_count * profile.sample.weights.mean())))


def _encode_boxes(config: FitConfig, schema: Schema, encoder: Encoder, features: np.ndarray) -> np.ndarray:
    """Return the user's boxes in encoded features."""
    if not config.boxes:
        return make_empty_boxes(features.shape[1])
    columns = enumerate(encoder.columns.tolist())
    numeric = {source: index for index, (source, kind, *_) in columns if kind in (NUMBER, WARPED_NUMBER)}
    numeric |= {name: numeric[source] for source, name in enumerate(schema.names or ()) if source in numeric}
    bounds = np.tile([-np.inf, np.inf], (len(config.boxes), features.shape[1], 1))
    for index, box in enumerate(config.boxes):
        for key, interval in box.items():
            if key not in numeric:
                raise ValueError(f"regions[{index}] bounds {key!r}, which is not a numeric feature's name or position")
            encoded = encoder.encode_values(numeric[key], np.array(interval))
            finite = encoded.clip(-MAX_ENCODED_VALUE, MAX_ENCODED_VALUE).astype(np.float32)
            bounds[index, numeric[key]] = np.where(np.isinf(encoded), encoded, finite)
    return make_boxes(bounds, compute_spreads(features))
