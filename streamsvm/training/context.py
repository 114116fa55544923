"""What every stage of a fit receives, and the wrapper that times and checkpoints a stage."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, get_type_hints

import psutil

from streamsvm._utils.logs import logger
from streamsvm.config import FitConfig, Resources
from streamsvm.execution.checkpoints import compute_digest, load_checkpoint, normalize_value, save_checkpoint
from streamsvm.execution.memory_plan import MemoryPlan
from streamsvm.execution.system_memory import release_freed_memory
from streamsvm.execution.work_directory import CheckpointStore
from streamsvm.preprocessing.training_data import TrainingData


@dataclass(eq=False)
class FitContext:
    data: TrainingData
    config: FitConfig
    resources: Resources
    plan: MemoryPlan
    store: CheckpointStore
    digest: str = ""  # of the stages' results so far, so that no checkpoint follows other results than its own

    def run_call[Result](self, name: str, call: Callable[[int], Result]) -> Result:
        """Run a computation on samples. It takes its thread count."""
        return self.data.backend.run_call(name, call, self.data.thread_count)


type Stage[**Arguments, Result] = Callable[Concatenate[FitContext, Arguments], Result]


def stage[**Arguments, Result](
    name: str, is_usable: Callable[..., bool] = lambda *_: True
) -> Callable[[Stage[Arguments, Result]], Stage[Arguments, Result]]:
    """A resumed run reads the stage's result from its checkpoint, if `is_usable(context, result, *arguments)`."""

    def wrap_function(compute: Stage[Arguments, Result]) -> Stage[Arguments, Result]:
        result_type = get_type_hints(compute)["return"]

        @wraps(compute)
        def run_stage(context: FitContext, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            records, key = context.store.stages, int(compute_digest(context.digest, name), 16) >> 1
            with log_stage_time(name, context.resources):
                if key not in records or not is_usable(
                    context, result := load_checkpoint(records, key, result_type), *arguments
                ):
                    result = normalize_value(compute(context, *arguments, **keywords), result_type)
                    if context.store.resumable:
                        save_checkpoint(records, key, result)
                context.digest = extend_digest(context, result)
            return result

        return run_stage

    return wrap_function


def extend_digest(context: FitContext, result: object) -> str:
    return compute_digest(context.digest, result) if context.store.resumable else ""


@contextmanager
def log_stage_time(name: str, resources: Resources) -> Iterator[None]:
    """Also release the stage's memory. The log record's `args` are the name, the wall seconds and the CPU seconds."""
    is_logged = logger.isEnabledFor(logging.INFO)
    start_time, start_cpu_seconds = time.perf_counter(), is_logged and _measure_cpu_seconds()
    yield
    release_freed_memory(resources.memory_budget)
    if is_logged:
        wall_seconds, cpu_seconds = time.perf_counter() - start_time, _measure_cpu_seconds() - start_cpu_seconds
        logger.info("Stage %s took %.3f s, and %.3f s of local CPU time", name, wall_seconds, cpu_seconds)


def _measure_cpu_seconds() -> float:
    """Return the CPU time of this process and its children, running or finished."""
    times, children = psutil.Process().cpu_times(), psutil.Process().children()
    seconds = time.process_time() + times.children_user + times.children_system
    for child in children:
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds
