"""One interface for running tasks in threads, in local processes or on the user's executor."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from streamsvm._utils.logs import logger
from streamsvm.execution.messages import PickleFile, call_pickle_file, receive_result, run_task, write_pickle_file
from streamsvm.execution.pool import open_process_pool, open_thread_pool
from streamsvm.execution.task_queue import Job, TaskQueue
from streamsvm.execution.work_directory import create_temp_directory, resolve_work_directory
from streamsvm.version import __version__

_TASKS_PER_WORKER = 3
_WORKER_COUNT_TTL_SECONDS = 2.0


class Backend:
    """Owns the local workers of one call, which stop when the block exits, even during a task.

    Tasks run on the user's executor if it shares the run's files or if they carry their data. Other tasks run in local
    processes if those were started, and else in threads.
    """

    def __init__(self, executor: Any = None, initializer: Callable[[], None] | None = None) -> None:
        self.executor, self.process_count, self._initializer = executor, 0, initializer
        self.shares_directory = False  # whether the executor's workers can use work_dir
        self._shared_paths: tuple[Path, ...] = ()
        self._directory: Path | None = None
        self._pool: Any = None
        self._remote_worker_count, self._expiry_time = 1, 0.0
        self._exit_stack, self._pool_stack = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            self.set_process_count(0)

    @property
    def uses_processes(self) -> bool:
        """Whether tasks that need files are pickled."""
        return self.shares_directory or self.process_count > 0

    def can_read(self, paths: Iterable[Path]) -> bool:
        """Whether workers in other processes see the user's files at `paths`."""
        return set(paths) <= set(self._shared_paths) if self.shares_directory else self.process_count > 0

    def count_workers(self, thread_count: int) -> int:
        """Return how many tasks may run at a time, given the number of threads to fall back on."""
        return self._count_remote_workers() if self.executor is not None else self.process_count or thread_count

    def _count_remote_workers(self) -> int:
        """A cluster may grow and shrink during the run."""
        if time.monotonic() >= self._expiry_time:
            if _is_dask_client(self.executor):
                self._remote_worker_count = max(sum(self.executor.nthreads().values()), 1)
            else:
                self._remote_worker_count = getattr(self.executor, "_max_workers", None) or os.process_cpu_count() or 1
            self._expiry_time = time.monotonic() + _WORKER_COUNT_TTL_SECONDS
        return self._remote_worker_count

    def set_process_count(self, count: int) -> None:
        """Start `count` local processes in the background, unless that many are running or there is an executor."""
        if (count := count if self.executor is None else 0) != self.process_count:
            self.process_count = count
            self._restart_pool()

    def _restart_pool(self) -> None:
        self._pool_stack.close()
        if self.process_count:
            self._directory = self._directory or self._create_directory(None)
            self._pool = self._pool_stack.enter_context(open_process_pool(self.process_count, self._initializer))

    def _create_directory(self, parent: str | os.PathLike | None) -> Path:
        return self._exit_stack.enter_context(create_temp_directory(resolve_work_directory(parent)))

    def probe_file_system(self, work_dir: str | os.PathLike | None, paths: Sequence[Path]) -> None:
        """Find out whether the executor's workers can write to `work_dir`, and see the same files at `paths`."""
        if self.executor is None or work_dir is None:
            return
        self._directory, results = self._create_directory(work_dir), []
        probe = partial(_probe_files, self._directory, list(paths), get_file_signatures(paths))
        # A task waits for the first worker, and only Dask can address every worker.
        job = Job([probe], lambda call: call, lambda _, result: results.append(result), lambda _: "The first task")
        self._run_remotely(_create_queue(job), None, 1)
        results += self.run_on_dask_workers(probe)
        self.shares_directory = self.executor is not None and all(can_write for can_write, _ in results)
        self._shared_paths = tuple(paths) if all(can_read for _, can_read in results) else ()
        logger.info(
            "The executor's workers share work_dir: %s; the source: %s", self.shares_directory, bool(self._shared_paths)
        )

    def run_on_dask_workers(self, call: Callable[[], Any]) -> list:
        """Return the result of each worker that responds. Other executors give none."""
        return list(self.executor.run(call, on_error="ignore").values()) if _is_dask_client(self.executor) else []

    def get_shared_path(self, name: str) -> Path:
        """Return a path in a private directory that lasts until the block exits."""
        assert self._directory is not None
        return self._directory / name

    def write_value(self, value: Any) -> PickleFile:
        assert self._directory is not None
        return write_pickle_file(self._directory, value)

    def share_value(self, value: Any) -> Any:
        """Return a small argument for tasks that need files, to be passed to `resolve_shared_value`."""
        return self.write_value(value) if self.uses_processes else value

    def map_tasks(self, job: Job, thread_count: int) -> None:
        """Run the job's tasks. If the executor fails, threads run the rest."""
        if self.executor is not None and not self.shares_directory and job.inline_data is not None:
            queue = _create_queue(job._replace(create_call=job.inline_data.create_call))
            if self._run_remotely(queue, None, job.inline_data.max_pending_tasks):
                return
            return _run_in_threads(queue, thread_count, 1)
        queue = _create_queue(job)
        if self.shares_directory and self._run_remotely(queue, self._directory, None):
            return
        while self.process_count:
            try:
                submit = partial(self._pool.submit, run_task, __version__, self._directory)
                return queue.run_tasks(submit, lambda: _TASKS_PER_WORKER * self.process_count)
            except BrokenExecutor:
                self._restart_pool()
        _run_in_threads(queue, thread_count, _TASKS_PER_WORKER)

    def run_call[Result](self, name: str, call: Callable[[int], Result], thread_count: int) -> Result:
        """Run one task that takes a thread count: on the executor if that shares the run's files, else here."""
        if not self.shares_directory:
            return call(thread_count)
        file, results = self.write_value(partial(call, 1)), []
        create_call, handle_result = lambda _: partial(call_pickle_file, file), lambda _, result: results.append(result)
        self.map_tasks(Job([file], create_call, handle_result, lambda _: name), 1)
        file.path.unlink()
        return results[0]

    def _run_remotely(self, queue: TaskQueue, directory: Path | None, max_pending_tasks: int | None) -> bool:
        """Return False if the executor raised BrokenExecutor."""
        options = {"pure": False} if _is_dask_client(self.executor) else {}

        def submit_call(call: Callable) -> Future:
            # Inside a partial, the arguments are not searched for Dask's own futures.
            return self.executor.submit(partial(run_task, __version__, directory, call), **options)

        def get_max_pending_tasks() -> int:
            count = _TASKS_PER_WORKER * self._count_remote_workers()
            return min(count, max_pending_tasks or count)

        try:
            queue.run_tasks(submit_call, get_max_pending_tasks)
        except BrokenExecutor as error:
            warnings.warn(
                f"The executor raised BrokenExecutor, so the remaining tasks run locally: {error}", stacklevel=2
            )
            self.executor, self.shares_directory = None, False
        return self.executor is not None


def run_job_in_threads(job: Job, thread_count: int) -> None:
    """Run tasks whose items hold rows, of which at most two for each thread are in memory."""
    _run_in_threads(TaskQueue(job), thread_count, 2)


def _run_in_threads(queue: TaskQueue, thread_count: int, tasks_per_thread: int) -> None:
    with open_thread_pool(thread_count) as pool:
        queue.run_tasks(pool.submit, lambda: 1 if thread_count == 1 else tasks_per_thread * thread_count)


def _create_queue(job: Job) -> TaskQueue:
    return TaskQueue(job._replace(handle_result=lambda item, message: job.handle_result(item, receive_result(message))))


def _is_dask_client(executor: Any) -> bool:
    return hasattr(executor, "get_executor")


def get_file_signatures(paths: Sequence[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]


def _probe_files(directory: Path, paths: list[Path], signatures: list[tuple[int, int]]) -> tuple[bool, bool]:
    """Return whether this worker can use `directory`, whose name is unique, and whether it can read `paths`."""
    can_read = all(os.access(path, os.R_OK) for path in paths) and get_file_signatures(paths) == signatures
    return os.access(directory, os.R_OK | os.W_OK | os.X_OK) and directory.stat().st_uid == os.getuid(), can_read
