"""A thread pool that lives for one call, for kernels that release the GIL.

Numba's own ``parallel=True`` aborts under concurrent calls or after a fork, and ignores Ctrl-C.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from fastapprox.kernels.runtime import blas
from fastapprox.kernels.runtime.cores import allowed_cores

T = TypeVar("T")
R = TypeVar("R")


class _Team:
    """The helper threads of one call, and the limits on BLAS that it holds, within a ``with``.

    `ThreadPoolExecutor` would refuse all work once the main thread has ended.
    """

    cancelled = False
    busy = False
    _blas = os.cpu_count() or 1  # the limit that it holds
    # These are made on need, which a small fit never has.
    _at_exit: ExitStack | None = None
    _helpers: list[threading.Thread] | None = None
    jobs: SimpleQueue[Callable[[], None] | None]

    def __init__(self, count: int | None) -> None:
        self._size = count

    def __enter__(self) -> None:
        self.limit_blas(self._size or allowed_cores())
        self._outer = _local.team
        _local.team = self

    def __exit__(self, *_: object) -> None:
        _local.team = self._outer
        self.cancelled = True
        if self._at_exit:
            self._at_exit.close()

    def size(self) -> int:
        """Asked only on need, which a small fit never has."""
        # A limit that the user has put on BLAS, as joblib does, is meant for us too.
        self._size = self._size or min([allowed_cores(), *blas.users_limits()])
        return self._size

    def limit_blas(self, count: int) -> None:
        if count < self._blas:
            self.size()  # before our own limit hides the user's
            self._blas = count
            self._exits().enter_context(blas.limited(count))

    def _exits(self) -> ExitStack:
        self._at_exit = self._at_exit or ExitStack()
        return self._at_exit

    def recruit(self, wanted: int) -> int:
        """Start up to ``wanted`` helpers, and say how many there are."""
        self.limit_blas(1)
        if self._helpers is None:
            self._helpers = []
            self.jobs = SimpleQueue()
            self._exits().callback(self._dismiss, self._helpers)
        with suppress(RuntimeError):  # the system has no thread to spare: the caller does the work
            while len(self._helpers) < wanted:
                helper = threading.Thread(target=self._serve, name="fastapprox", daemon=True)
                helper.start()
                self._helpers.append(helper)
        return min(wanted, len(self._helpers))

    def _dismiss(self, helpers: list[threading.Thread]) -> None:
        self.jobs.put(None)
        for helper in helpers:
            helper.join()

    def _serve(self) -> None:
        _local.team = self
        blas.limit_this_thread(1)
        while job := self.jobs.get():
            job()
        self.jobs.put(None)


class _Local(threading.local):
    team: _Team | None = None


_local = _Local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_local, "team", None))


def using_threads(count: int | None = None) -> AbstractContextManager[None]:
    """Hold `run` and BLAS to ``count`` threads; they start on first need and end with the block."""
    if _local.team is not None and count is None:
        return nullcontext()
    return _Team(count)


def limit_blas() -> None:
    """Keep BLAS to one thread until `using_threads` ends: its idle threads spin on our cores."""
    if _local.team is not None:
        _local.team.limit_blas(1)


def thread_count() -> int:
    """How many threads `run` would use here."""
    team = _local.team
    return 1 if team is None or team.busy else team.size()


def checkpoint() -> None:
    """End this task early if another failed or the user pressed Ctrl-C."""
    if _local.team is not None and _local.team.cancelled:
        raise CancelledError


def run(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply ``task`` to each item, on the calling thread and its team; results keep their order."""
    team = _local.team
    workers = min(thread_count(), len(items)) if len(items) > 1 else 1
    if team is None or workers <= 1:
        return [task(item) for item in items]
    helpers = team.recruit(workers - 1)
    finished: SimpleQueue[None] = SimpleQueue()
    results: list[Any] = [None] * len(items)
    # Unlike an iterator, a deque may be shared where there is no GIL. Each thread stops at a None.
    queue = deque([*range(len(items)), *[None] * (helpers + 1)])
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while (index := queue.popleft()) is not None:
                checkpoint()
                results[index] = task(items[index])
        except BaseException as error:
            errors.append(error)
            team.cancelled = True
        finished.put(None)

    team.busy = True
    for _ in range(helpers):
        team.jobs.put(work)
    work()
    for _ in range(helpers + 1):
        finished.get()
    team.busy = team.cancelled = False
    if errors:
        raise errors[0]
    return results
