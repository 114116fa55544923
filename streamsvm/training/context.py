"""What every stage of a fit receives."""

from typing import NamedTuple

from streamsvm.config import FitConfig, Resources
from streamsvm.execution.memory_plan import MemoryPlan
from streamsvm.execution.task_runner import TaskRunner
from streamsvm.execution.work_directory import CheckpointStore
from streamsvm.io import Source


class FitContext(NamedTuple):
    source: Source
    config: FitConfig
    resources: Resources
    memory_plan: MemoryPlan
    store: CheckpointStore
    runner: TaskRunner
