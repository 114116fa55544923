import threading
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import partial

import pytest

from streamsvm.execution.task_queue import MAX_WORKER_FAILURES, Job, TaskQueue, iter_shrinking_batches


class KilledWorker(Exception):
    """As Dask names it."""


def create_queue(batches, results, function=list):
    return TaskQueue(
        Job(
            batches,
            lambda batch: partial(function, batch),
            lambda _, result: results.extend(result),
            lambda batch: f"Region {batch[0]},",
            lambda batch: [[region] for region in batch],
        )
    )


@pytest.mark.parametrize("error", [KilledWorker, BrokenExecutor])
def test_only_the_failing_region_of_a_batch_is_named(error):
    def submit_call(call):
        future = Future()
        future.set_exception(error()) if 7 in call() else future.set_result(call())
        return future

    queue = create_queue([range(5), range(5, 10), range(10, 12)], results := [])
    with pytest.raises(RuntimeError, match="Region 7,"):
        for _ in range(MAX_WORKER_FAILURES):
            with pytest.raises(BrokenExecutor):
                queue.run_tasks(submit_call, lambda: 4)
    assert len(results) == len(set(results)) and {0, 4, 5, 6} <= set(results)


def test_the_error_of_the_first_item_is_raised_though_a_later_one_fails_earlier():
    later_item_failed = threading.Event()

    def raise_error(item):
        if item == 0:
            later_item_failed.wait(60)
        raise ValueError(f"item {item}")

    def submit_call(call):
        future = pool.submit(call)
        future.add_done_callback(lambda _: threading.Timer(0.05, later_item_failed.set).start())
        return future

    with ThreadPoolExecutor(2) as pool, pytest.raises(ValueError, match="item 0"):
        create_queue(range(5), [], raise_error).run_tasks(submit_call, lambda: 2)


def test_batches_cover_every_index_once_and_shrink_to_one():
    batches = list(iter_shrinking_batches(list(range(500)), lambda: 2, lambda: 20))
    assert [index for batch in batches for index in batch] == list(range(500))
    assert max(map(len, batches)) == len(batches[0]) == 20 and len(batches[-1]) == 1
