"""Thread pools with cooperative cancellation."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

type MapFunction = Callable[[Callable, Iterable], Iterator]


class _ThreadState(threading.local):
    cancel_event: threading.Event | None = None


_thread_state = _ThreadState()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the calling thread's pool is shutting down.

    Only the main thread receives Ctrl-C, so long loops call this between compiled calls.
    """
    if (event := _thread_state.cancel_event) is not None and event.is_set():
        raise CancelledError


def _set_cancel_event(event: threading.Event) -> None:
    _thread_state.cancel_event = event


class CancellableThreadPool(ThreadPoolExecutor):
    """Leaving the `with` block drops queued tasks and ends running ones at their next `raise_if_cancelled()`."""

    def __init__(self, thread_count: int) -> None:
        self._cancel_event = threading.Event()
        super().__init__(thread_count, "streamsvm", _set_cancel_event, (self._cancel_event,))

    def __exit__(self, *exception: object) -> None:
        self._cancel_event.set()
        self.shutdown(cancel_futures=True)


@contextmanager
def open_thread_map(thread_count: int, queue_size: int | None = None) -> Iterator[MapFunction]:
    """Yield an ordered `map` that holds at most `thread_count + queue_size` items at a time."""
    if thread_count == 1:
        yield map
        return
    max_pending = thread_count + (3 * thread_count if queue_size is None else queue_size)
    with CancellableThreadPool(thread_count) as executor:
        # Executor.map submits one more item before it waits for a result.
        yield partial(executor.map, buffersize=max_pending - 1)
