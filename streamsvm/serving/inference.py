"""The prediction logic that the estimators and `ModelPredictor` share."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from streamsvm._utils.metrics import compute_probabilities
from streamsvm.io import Chunk, ModelInputs, Source
from streamsvm.io.small_batch import SmallBatchConverter
from streamsvm.model.contributions import ContributionExplainer, list_contribution_names
from streamsvm.model.fitted_model import Model, serialize_provenance
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.predictor import Predictor
from streamsvm.serving.job_count import resolve_job_count
from streamsvm.serving.streaming import (
    InferenceFunction,
    compute_block_row_count,
    encode_block,
    infer_in_threads,
    iter_inferences,
)


class InferenceMixin:
    """Batching, and a method `_name` that computes each public method `name` on encoded points."""

    _small_batch_converter: SmallBatchConverter
    n_jobs: int | None
    verbose: Any

    @property
    def _fitted_predictor(self) -> Predictor:
        raise NotImplementedError

    def _create_source(self, X: Any) -> Source:
        raise NotImplementedError

    def _describe_inputs(self) -> ModelInputs:
        model = self._fitted_predictor.model
        labels = None if model.classes is None else tuple(model.classes.tolist())
        projected_schema = None if model.schema.projection is None else model.schema
        target = model.provenance.target
        return ModelInputs(model.schema.input_schema, type(self).__name__, labels, target, projected_schema)

    def _get_encoding_model(self, method: str) -> Model:
        """Return the model, with the encoder whose points `method` takes."""
        predictor = self._fitted_predictor
        is_interval = method == "predict_interval"
        return replace(predictor.model, encoder=predictor.interval_encoder) if is_interval else predictor.model

    def _run_inference(self, X: Any, infer: InferenceFunction, method: str = "") -> np.ndarray:
        model = self._get_encoding_model(method)
        if (matrix := self._small_batch_converter.convert_rows(X)) is not None:
            points, bad_row = model.encoder.encode(matrix)
            if bad_row < 0:
                return infer(points)
        source = self._create_source(X)
        out, start = None, 0
        for _, block in self._iter_inferences(source, infer, method):
            out = np.empty((source.n_rows, *block.shape[1:]), block.dtype) if out is None else out
            out[start : start + len(block)] = block
            start += len(block)
        assert out is not None
        return out

    def _iter_inferences(
        self, source: Source, infer: InferenceFunction, method: str = ""
    ) -> Iterator[tuple[Chunk, np.ndarray]]:
        from streamsvm._utils.progress import create_progress_bar  # deferred, to shorten a server's start-up

        model = self._get_encoding_model(method)
        with create_progress_bar(
            "Predicting", source.n_rows, source.n_rows > compute_block_row_count(model) and self.verbose
        ) as bar:
            for chunk, block in iter_inferences(model, source, infer, resolve_job_count(self.n_jobs)):
                yield chunk, block
                bar.update(len(block))

    def _write_predictions(
        self, X: Any, path: str | os.PathLike, method: str, keep: Sequence[str | int] | str | None, coverage: float
    ) -> None:
        from streamsvm._utils.progress import create_progress_bar  # deferred, as above
        from streamsvm.serving.outputs import write_predictions

        model, source, completed_row_count = self._get_encoding_model(method), self._create_source(X), 0
        infer, n_threads = self._create_column_function(method, coverage), resolve_job_count(self.n_jobs)
        result_shape, block_rows = (
            self._bind_method(method, coverage)(model.probes[:1]).shape[1:],
            compute_block_row_count(model),
        )
        if method == "predict_contributions":
            block_rows = max(1, block_rows // (4 * model.n_outputs))  # each output has a value for each feature

        def predict_block(block: np.ndarray) -> np.ndarray:
            return infer_in_threads(infer, encode_block(model, source, completed_row_count, block), n_threads)

        def update_progress(n_rows: int) -> None:
            nonlocal completed_row_count
            completed_row_count += n_rows
            bar.update(n_rows)

        description = json.dumps([serialize_provenance(model.provenance), method, float(coverage)])
        fingerprint = xxhash.xxh3_128_hexdigest(description.encode() + model.checksums.tobytes())
        with create_progress_bar("Predicting", source.n_rows, self.verbose) as bar:
            write_predictions(
                source,
                path,
                predict_block,
                column_labels=self._list_column_labels(method, result_shape),
                keep=keep,
                fingerprint=fingerprint,
                rows=block_rows,
                progress=update_progress,
                predict_remotely=self._create_remote_predictor(source, path, method, coverage),
            )

    def _bind_method(self, method: str, coverage: float) -> InferenceFunction:
        infer = getattr(self, f"_{method}")
        return partial(infer, coverage=coverage) if method == "predict_interval" else infer

    def _create_column_function(self, method: str, coverage: float) -> InferenceFunction:
        """Return `method` on encoded points, with its results as a vector or a matrix."""
        infer = self._bind_method(method, coverage)

        def compute_columns(points: np.ndarray) -> np.ndarray:
            results = infer(points)
            return results.reshape(len(results), -1) if results.ndim > 2 else results

        return compute_columns

    def _create_remote_predictor(self, source: Source, path: str | os.PathLike, method: str, coverage: float) -> Any:
        """Only an estimator has an executor. Its workers use `work_dir`, or else the output's directory."""
        if (executor := getattr(self, "executor", None)) is None:
            return None
        from streamsvm._utils.atomic_write import resolve_target  # deferred, as above
        from streamsvm.execution.work_directory import create_work_directory
        from streamsvm.serving.remote_prediction import predict_blocks_remotely

        create_work_directory(work_dir := getattr(self, "work_dir", None))
        directory, model = work_dir or resolve_target(path).parent, self._fitted_predictor.model
        return partial(predict_blocks_remotely, executor, directory, model, source, method, coverage)

    def _list_column_labels(self, method: str, result_shape: tuple[int, ...]) -> Sequence | None:
        model = self._fitted_predictor.model
        output_labels = (model.target_names or model.levels) if model.classes is None else model.classes.tolist()
        if method == "predict_interval":
            return ["lower", "upper"]
        if method != "predict_contributions":
            return output_labels if result_shape else None
        names = list_contribution_names(model)
        return names if len(result_shape) == 1 else [f"{label}_{name}" for label in output_labels for name in names]

    def _select_outputs(self, results: np.ndarray) -> np.ndarray:
        """Drop the output axis of a single output, unless `quantile` is a list."""
        has_quantile_list = isinstance(self._fitted_predictor.model.provenance.parameters.get("quantile"), list)
        return results if has_quantile_list or results.shape[1] > 1 else results[:, 0]

    def _decision_function(self, points: np.ndarray) -> np.ndarray:
        return self._select_outputs(self._fitted_predictor.compute_scores(points))

    def _predict(self, points: np.ndarray) -> np.ndarray:
        scores, classes = self._decision_function(points), self._fitted_predictor.model.classes
        if self._fitted_predictor.model.loss.name == ONE_CLASS_LOSS_NAME:
            return np.where(scores < 0, -1, 1)
        if classes is None:
            return scores
        return classes[(scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)]

    def _score_samples(self, points: np.ndarray) -> np.ndarray:
        return self._fitted_predictor.compute_region_scores(points)[:, 0]

    def _predict_proba(self, points: np.ndarray) -> np.ndarray:
        return compute_probabilities(self._fitted_predictor.compute_scores(points))

    def _predict_interval(self, points: np.ndarray, coverage: float) -> np.ndarray:
        return self._fitted_predictor.compute_intervals(points, coverage)

    @cached_property
    def _explainer(self) -> ContributionExplainer:
        if projected_from := self._fitted_predictor.model.schema.projected_from:
            raise ValueError(
                f"predict_contributions is not available for a model that projects its {projected_from.n_features:,} "
                "sparse columns. See feature_importances_"
            )
        return ContributionExplainer(self._fitted_predictor)

    def _predict_contributions(self, points: np.ndarray) -> np.ndarray:
        return self._select_outputs(self._explainer.compute_contributions(points))
