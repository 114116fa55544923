"""Submitting tasks to an executor, and retrying those of lost workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

MAX_WORKER_FAILURES = 3
_BATCH_SIZE_RATIO = 6  # of the largest batch to the smallest: a scheduler spends milliseconds on every task


class InlineData[Item](NamedTuple):
    """Tasks that carry their rows, for workers that cannot read the run's files."""

    create_call: Callable[[Item], Callable[[], Any]]
    max_pending_tasks: int  # the coordinator holds their rows


class Job[Item](NamedTuple):
    """One task for each item. A task may run more than once, and `handle_result` gets one result for each."""

    items: Iterable[Item]
    create_call: Callable[[Item], Callable[[], Any]]
    handle_result: Callable[[Item, Any], object]  # in order of completion
    describe_item: Callable[[Item], str]
    split_item: Callable[[Item], Iterable[Item]] = lambda item: [item]
    inline_data: InlineData[Item] | None = None


def iter_shrinking_batches(
    indices: list[int], count_workers: Callable[[], int], get_max_size: Callable[[], int]
) -> Iterator[list[int]]:
    """Large batches amortize the cost of a task, and small ones at the end let the workers finish together."""
    start = 0
    while start < len(indices):
        max_size, remaining_size = get_max_size(), (len(indices) - start) // (4 * count_workers())
        size = max(1, max_size // _BATCH_SIZE_RATIO, min(max_size, remaining_size))
        yield indices[start : start + size]
        start += size


class _Attempt(NamedTuple):
    item_index: int
    item: Any
    failure_count: int = 0


class TaskQueue:
    """The unfinished tasks of a job. After a worker failure each is split and retried; the last retry runs alone."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._attempts = (_Attempt(index, item) for index, item in enumerate(job.items))
        self._retries: deque[_Attempt] = deque()
        self._errors: dict[int, Exception] = {}

    def run_tasks(self, submit: Callable[[Callable], Future], get_max_pending_tasks: Callable[[], int]) -> None:
        """Run all remaining tasks. After a BrokenExecutor, call again with another executor to continue.

        Of several errors, that of the first item is raised, so that the message does not depend on the scheduling.
        """
        pending: dict[Future, _Attempt] = {}
        done_futures: SimpleQueue[Future] = SimpleQueue()  # Dask's futures do not support concurrent.futures.wait
        try:
            while True:
                while len(pending) < get_max_pending_tasks() and (attempt := self._take_attempt(pending.values())):
                    try:
                        future = submit(self._job.create_call(attempt.item))
                    except BrokenExecutor:
                        self._schedule_retry(attempt, failure_count=int(not pending))
                        raise
                    pending[future] = attempt
                    future.add_done_callback(done_futures.put)
                if self._errors:
                    first_index = min(self._errors)
                    if all(attempt.item_index >= first_index for attempt in pending.values()):
                        raise self._errors[first_index]
                if not pending:
                    return
                try:
                    future = done_futures.get(timeout=1)  # the cluster may grow meanwhile
                except Empty:
                    continue
                self._collect_result(future, pending[future])
                del pending[future]
        except BrokenExecutor:
            for attempt in pending.values():
                self._schedule_retry(attempt, failure_count=1)
            raise
        finally:
            for future in pending:
                future.cancel()

    def _take_attempt(self, pending: Iterable[_Attempt]) -> _Attempt | None:
        failure_counts = [attempt.failure_count for attempt in pending]
        next_count = self._retries[0].failure_count if self._retries else 0
        if self._errors or (failure_counts and max(*failure_counts, next_count) == MAX_WORKER_FAILURES - 1):
            return None
        return self._retries.popleft() if self._retries else next(self._attempts, None)

    def _collect_result(self, future: Future, attempt: _Attempt) -> None:
        try:
            result = future.result()
        except BrokenExecutor:
            raise
        except CancelledError:  # by Dask's client.restart()
            self._retries.append(attempt)
        except Exception as error:
            if type(error).__name__ == "KilledWorker":  # Dask has already tried several workers
                self._schedule_retry(attempt, failure_count=MAX_WORKER_FAILURES - 1)
            else:
                self._errors[attempt.item_index] = error
        else:
            self._job.handle_result(attempt.item, result)

    def _schedule_retry(self, attempt: _Attempt, failure_count: int) -> None:
        failure_count += attempt.failure_count
        if failure_count >= MAX_WORKER_FAILURES:
            raise RuntimeError(
                f"{self._job.describe_item(attempt.item)} has killed {MAX_WORKER_FAILURES} workers. "
                "They may have run out of memory: lower memory_budget or n_jobs, "
                "or give the cluster's workers more memory. With work_dir set, finished regions are kept."
            )
        self._retries.extend(
            _Attempt(attempt.item_index, item, failure_count) for item in self._job.split_item(attempt.item)
        )
