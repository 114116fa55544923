"""Predicting blocks on the user's executor, whose workers read the model and the blocks from a shared directory."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm.execution.backend import Backend
from streamsvm.execution.messages import PickleFile
from streamsvm.execution.task_queue import Job
from streamsvm.io import Source
from streamsvm.model.fitted_model import Model
from streamsvm.model.storage import load_model, save_model
from streamsvm.serving.methods import ModelMethods
from streamsvm.serving.outputs import BlockKey
from streamsvm.serving.streaming import check_finite


@lru_cache(maxsize=1)
def _load_predictor(path: Path) -> ModelMethods:
    return ModelMethods(load_model(path))


def _clear_predictor_cache() -> None:
    _load_predictor.cache_clear()


def _predict_block(model_path: Path, names: list[str], coverage: float, block_file: PickleFile) -> np.ndarray:
    return _load_predictor(model_path).compute_records(names, coverage, block_file.load_value())


def predict_blocks_remotely(
    executor: Any,
    directory: str | os.PathLike,
    model: Model,
    source: Source,
    names: list[str],
    coverage: float,
    blocks: Iterable[tuple[BlockKey, np.ndarray]],
    commit_block: Callable[[BlockKey, np.ndarray], None],
) -> None:
    """Consume `blocks`, unless the executor's workers cannot use `directory`."""
    with Backend(executor) as backend:
        backend.probe_file_system(directory, ())
        if not backend.shares_directory:
            logger.info("The executor's workers cannot use %s, so predict_to runs locally", directory)
            return
        model_path = backend.get_shared_path("model.h5")
        save_model(model, model_path)

        def iter_block_files() -> Iterator[tuple[BlockKey, PickleFile]]:
            for key, X in blocks:
                check_finite(source, key.first_row, X)
                yield key, backend.write_value(X)

        def handle_result(item: tuple[BlockKey, PickleFile], predictions: np.ndarray) -> None:
            commit_block(item[0], predictions)
            item[1].path.unlink()

        job = Job(
            iter_block_files(),
            lambda item: partial(_predict_block, model_path, names, coverage, item[1]),
            handle_result,
            lambda item: f"Predicting from row {item[0].first_row:,} of {source.name}",
        )
        backend.map_tasks(job, 1)
        backend.run_on_dask_workers(_clear_predictor_cache)
        _clear_predictor_cache()
