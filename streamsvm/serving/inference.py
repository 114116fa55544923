"""The batching of predictions, which the estimators and `ModelPredictor` share."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import xxhash

from streamsvm.io import Chunk, ModelInputs, Source
from streamsvm.io.small_batch import SmallBatchConverter
from streamsvm.model.predictor import Predictor
from streamsvm.serving.job_count import resolve_job_count
from streamsvm.serving.methods import ModelMethods
from streamsvm.serving.streaming import (
    InferenceFunction,
    check_finite,
    compute_block_row_count,
    infer_in_threads,
    iter_inferences,
)


class InferenceMixin:
    _small_batch_converter: SmallBatchConverter
    n_jobs: int | None
    verbose: Any

    @property
    def _fitted_methods(self) -> ModelMethods:
        raise NotImplementedError

    @property
    def _fitted_predictor(self) -> Predictor:
        return self._fitted_methods.predictor

    def _create_source(self, X: Any) -> Source:
        raise NotImplementedError

    def _describe_inputs(self) -> ModelInputs:
        model = self._fitted_methods.model
        labels = None if model.classes is None else tuple(model.classes.tolist())
        projected_schema = None if model.schema.projection is None else model.schema
        target = model.provenance.target
        return ModelInputs(model.schema.input_schema, type(self).__name__, labels, target, projected_schema)

    def _run_method(self, X: Any, name: str, coverage: float = 0.9) -> np.ndarray:
        return self._run_inference(X, self._fitted_methods.get_method(name, coverage))

    def _predict_values(self, X: Any, return_std: bool) -> Any:
        if not return_std:
            return self._run_method(X, "predict")
        (methods := self._fitted_methods).get_method("predict_std")  # raises for a model that has none
        return methods.split_std(self._run_inference(X, methods.predict_with_std))

    def _predict_contributions(self, X: Any) -> Any:
        """Each projected coordinate's contribution is divided among the columns that a row has."""
        methods = self._fitted_methods
        if methods.model.schema.projection is None:
            return self._run_method(X, "predict_contributions")
        from streamsvm.serving.sparse_contributions import compute_sparse_contributions  # deferred: it imports SciPy

        return compute_sparse_contributions(methods, self._create_source(X), resolve_job_count(self.n_jobs))

    def _run_inference(self, X: Any, infer: InferenceFunction) -> np.ndarray:
        if (matrix := self._small_batch_converter.convert_rows(X)) is not None and not np.isinf(matrix).any():
            return infer(matrix)
        source = self._create_source(X)
        out, start = None, 0
        for _, block in self._iter_inferences(source, infer):
            out = np.empty((source.n_rows, *block.shape[1:]), block.dtype) if out is None else out
            out[start : start + len(block)] = block
            start += len(block)
        assert out is not None
        return out

    def _iter_inferences(self, source: Source, infer: InferenceFunction) -> Iterator[tuple[Chunk, np.ndarray]]:
        from streamsvm._utils.progress import create_progress_bar  # deferred, to shorten a server's start-up

        model = self._fitted_methods.model
        with create_progress_bar(
            "Predicting", source.n_rows, source.n_rows > compute_block_row_count(model) and self.verbose
        ) as bar:
            for chunk, block in iter_inferences(model, source, infer, resolve_job_count(self.n_jobs)):
                yield chunk, block
                bar.update(len(block))

    def _write_predictions(
        self,
        X: Any,
        path: str | os.PathLike,
        method: str | Sequence[str],
        keep: Sequence[str | int] | str | None,
        coverage: float,
    ) -> None:
        from streamsvm._utils.progress import create_progress_bar  # deferred, as above
        from streamsvm.serving.outputs import ResultField, write_predictions

        methods, names = self._fitted_methods, [method] if isinstance(method, str) else list(method)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"method must be a name, or a list of different names; got {method!r}")
        model, infer = methods.model, partial(methods.compute_records, names, coverage)
        if model.schema.projection is not None and "predict_contributions" in names:
            raise ValueError("The contributions of wide sparse rows are a sparse array: call predict_contributions")
        row_bytes = infer(model.background.values[:, :1].T.copy()).itemsize  # which also checks the names
        source, completed_row_count, thread_count = self._create_source(X), 0, resolve_job_count(self.n_jobs)

        def predict_block(block: np.ndarray) -> np.ndarray:
            check_finite(source, completed_row_count, block)
            return infer_in_threads(infer, block, thread_count)

        def update_progress(row_count: int) -> None:
            nonlocal completed_row_count
            completed_row_count += row_count
            bar.update(row_count)

        description = json.dumps([asdict(model.provenance), names, float(coverage)])
        columns = ["prediction"] if isinstance(method, str) else names
        with create_progress_bar("Predicting", source.n_rows, self.verbose) as bar:
            write_predictions(
                source,
                path,
                predict_block,
                [
                    ResultField(name, column, methods.list_column_labels(name))
                    for name, column in zip(names, columns, strict=True)
                ],
                keep=keep,
                fingerprint=xxhash.xxh3_128_hexdigest(description.encode() + model.regions.checksums.tobytes()),
                rows=compute_block_row_count(model, 4 * row_bytes),
                progress=update_progress,
                predict_remotely=self._create_remote_predictor(source, path, names, coverage),
            )

    def _create_remote_predictor(
        self, source: Source, path: str | os.PathLike, names: list[str], coverage: float
    ) -> Any:
        """Only an estimator has an executor. Its workers use `work_dir`, or else the output's directory."""
        if (executor := getattr(self, "executor", None)) is None:
            return None
        from streamsvm._utils.atomic_write import resolve_target  # deferred, as above
        from streamsvm.execution.work_directory import create_work_directory
        from streamsvm.serving.remote_prediction import predict_blocks_remotely

        create_work_directory(work_dir := getattr(self, "work_dir", None))
        directory, model = work_dir or resolve_target(path).parent, self._fitted_methods.model
        return partial(predict_blocks_remotely, executor, directory, model, source, names, coverage)
