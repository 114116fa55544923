import threading
import time
from concurrent.futures import CancelledError

import pytest

from streamsvm._utils.threads import CancellableThreadPool, open_thread_map, raise_if_cancelled


def test_leaving_a_pool_cancels_only_its_own_tasks():
    started = threading.Event()

    def poll_for_cancellation():
        started.set()
        for _ in range(1000):
            raise_if_cancelled()
            time.sleep(0.01)

    with CancellableThreadPool(1) as other_pool:
        with CancellableThreadPool(1) as pool:
            running, queued = pool.submit(poll_for_cancellation), pool.submit(int)
            started.wait()
        with pytest.raises(CancelledError):
            running.result()
        assert queued.cancelled()
        other_pool.submit(raise_if_cancelled).result()
        raise_if_cancelled()


def test_thread_map_is_ordered_and_bounds_pending_items():
    items = iter(range(100))
    with open_thread_map(2, queue_size=3) as thread_map:
        results = thread_map(str, items)
        assert next(results) == "0"
        assert next(items) == 5
        assert list(results) == [str(item) for item in range(1, 100) if item != 5]
