"""Threads for NumPy's blocks, with BLAS held to one thread while they run."""

import collections
import contextlib
import contextvars
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)


@contextlib.contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Use at most this many threads for NumPy work inside a `with` block.

    The default is the environment variable `MANYFIT_THREADS`, or else every core.

    >>> import manyfit as mf
    >>> with mf.thread_limit(1):
    ...     fit = mf.line([1, 2, 3], [2, 4, 7])
    """
    if operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)


def thread_count() -> int:
    """How many threads the current call may use."""
    if limit := _limit.get():
        return limit
    if setting := os.environ.get("MANYFIT_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"MANYFIT_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """BLAS settings are global, so the first caller in changes them and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._limiter = _blas().limit(limits=1)
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limiter.restore_original_limits()

    def forget_callers(self) -> None:
        """A forked child inherits the settings of running calls, but not their threads."""
        if self._callers:
            self._limiter.restore_original_limits()
        self._lock, self._callers = threading.Lock(), 0


_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_serial_blas.forget_callers)


def map_threaded(function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
    """`function` of each item, on this thread and on helpers that end with the call."""
    if len(items) < 2:
        return [function(item) for item in items]
    waiting = collections.deque(enumerate(items))
    results: dict[int, Item] = {}

    def work() -> None:
        try:
            while True:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                results[place] = function(item)
        finally:
            # After an error or an interrupt, the other threads stop at their next item.
            waiting.clear()

    from concurrent.futures import ThreadPoolExecutor

    helpers = min(thread_count(), len(items)) - 1
    # Threads that outnumber the items are shared out among them.
    share = thread_limit(thread_count() // (helpers + 1))
    with _serial_blas, share, ThreadPoolExecutor(max(helpers, 1), "manyfit") as pool:
        try:
            # The context carries the limit above and NumPy's error state into the helpers.
            futures = [pool.submit(contextvars.copy_context().run, work) for _ in range(helpers)]
            work()
        finally:
            waiting.clear()
        for future in futures:
            future.result()
    return [results[place] for place in range(len(items))]
