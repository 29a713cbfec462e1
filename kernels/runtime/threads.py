"""A thread pool that lives for one call, for kernels that release the GIL.

Numba's own ``parallel=True`` aborts under concurrent calls or after a fork, and ignores Ctrl-C.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numba
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _briefly() -> Any:
    """A ``with`` block of limits on no library, which lets another thread do the restoring.

    Since threadpoolctl 3.8, a thread that sets a limit shuts out all others until it leaves one.
    """
    return _blas().select(user_api=[]).limit()


class _BlasLimit:
    """One BLAS thread while any call holds this; overlapping limits would never restore."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._limit: Any = None

    def hold(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                with _briefly():
                    self._limit = _blas().limit(limits=1)
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        with self._lock:
            if self._holders == {holder}:
                with _briefly():
                    self._limit.restore_original_limits()
            self._holders.discard(holder)

    def forget(self) -> None:
        """In a forked child, the threads that held the limit are gone."""
        self._lock = threading.Lock()
        for holder in list(self._holders):
            self.release(holder)


class _Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self.pool: ThreadPoolExecutor | None = None
        self.cancelled = False
        self.busy = False


class _Local(threading.local):
    team: _Team | None = None


_local = _Local()
_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.forget)


@contextmanager
def using_threads(count: int | None = None) -> Iterator[None]:
    """Let `run` use ``count`` threads; they start on first need and end with the block."""
    outer = _local.team
    if outer is not None and count is None:
        yield
        return
    team = _local.team = _Team(count or numba.config.NUMBA_NUM_THREADS)
    try:
        yield
    finally:
        _local.team = outer
        team.cancelled = True
        try:
            if team.pool is not None:
                team.pool.shutdown(cancel_futures=True)
        finally:
            _limit.release(team)


def limit_blas() -> None:
    """Keep BLAS to one thread until `using_threads` ends: its idle threads spin on our cores."""
    if _local.team is not None:
        _limit.hold(_local.team)


def thread_count() -> int:
    """How many threads `run` would use here."""
    team = _local.team
    return 1 if team is None or team.busy else team.size


def checkpoint() -> None:
    """End this task early if another failed or the user pressed Ctrl-C."""
    if _local.team is not None and _local.team.cancelled:
        raise CancelledError


def run(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply ``task`` to each item, on the calling thread and its team; results keep their order."""
    team, workers = _local.team, min(thread_count(), len(items))
    if team is None or workers <= 1:
        return [task(item) for item in items]
    if team.pool is None:
        limit_blas()
        team.pool = ThreadPoolExecutor(team.size - 1, thread_name_prefix="fastapprox")
    results: list[Any] = [None] * len(items)
    queue = iter(range(len(items)))
    errors: list[BaseException] = []

    def work() -> None:
        _local.team = team
        try:
            for index in queue:
                checkpoint()
                results[index] = task(items[index])
        except BaseException as error:
            errors.append(error)
            team.cancelled = True

    team.busy = True
    futures = [team.pool.submit(work) for _ in range(workers - 1)]
    work()
    for future in futures:
        future.result()
    team.busy = team.cancelled = False
    if errors:
        raise errors[0]
    return results
