"""Pools of threads and of worker processes."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import loky
from threadpoolctl import ThreadpoolController

from streamsvm._utils.threads import CancellableThreadPool


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _SingleBlasThreadLimit:
    """Workers share the cores already, and a threaded sum has no fixed order.

    The limit belongs to the process, so it lasts until the last thread that asked for it is done.
    """

    def __init__(self) -> None:
        self._lock, self._holder_count, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holder_count:
                self._limit.enter_context(_get_blas_controller().limit(limits=1))
            self._holder_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._limit.close()


single_blas_thread = _SingleBlasThreadLimit()


class _InlineExecutor(Executor):
    def submit(self, function: Callable, /, *arguments: Any) -> Future:  # type: ignore[override]
        future: Future = Future()
        future.set_result(function(*arguments))
        return future


def open_thread_pool(count: int) -> AbstractContextManager[Executor]:
    return CancellableThreadPool(count) if count > 1 else _InlineExecutor()


@contextmanager
def open_process_pool(count: int, initializer: Callable[[], None] | None) -> Iterator[Executor]:
    """Unlike the standard library's, loky's workers do not run the user's script again."""
    pool = loky.ProcessPoolExecutor(
        count, initializer=_initialize_worker, initargs=(os.getpid(), initializer), env={"OPENBLAS_NUM_THREADS": "1"}
    )
    try:
        pool.submit(int)  # starts the processes
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int, initializer: Callable[[], None] | None) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to every process, and the parent acts on it
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if initializer:
        initializer()


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process at once, let the block clean up first."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def raise_system_exit(*_: object) -> None:
        nonlocal received
        received = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise SystemExit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
