"""Limits on BLAS's threads, which are restored however calls overlap.

MKL and OpenMP builds of OpenBLAS have a limit for each thread. Others have one for the process.
"""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks)
from threadpoolctl import LibController, ThreadpoolController


def _is_per_thread(library: LibController) -> bool:
    if library.internal_api == "openblas":  # Microsoft's OpenMP has one limit for the process
        return library.threading_layer == "openmp" and sys.platform != "win32"
    return library.internal_api == "mkl"


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _libraries(per_thread: bool) -> list[LibController]:
    """The threaded libraries of one kind. A serial build's one thread is no user's limit."""
    return [
        library
        for library in _controller().lib_controllers
        if getattr(library, "threading_layer", None) not in ("disabled", "sequential")
        and _is_per_thread(library) == per_thread
    ]


def _counts(per_thread: bool) -> list[int]:
    return [library.get_num_threads() for library in _libraries(per_thread)]


def _set(per_thread: bool, counts: list[int]) -> None:
    for library, count in zip(_libraries(per_thread), counts, strict=True):
        if library.get_num_threads() != count:
            # A thread that sets OpenBLAS's limit shuts out all others until it leaves such a block.
            with _controller().select(user_api=[]).limit():
                library.set_num_threads(count)


class _SharedLimit:
    """The least limit that any call holds on the whole process; the last to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[object, int] = {}
        self._before: list[int] = []

    def before(self) -> list[int]:
        with self._lock:
            return self._before if self._holders else _counts(False)

    def hold(self, holder: object, count: int) -> None:
        with self._lock:
            if not self._holders:
                self._before = _counts(False)
            self._holders[holder] = count
            self._apply()

    def release(self, holder: object) -> None:
        with self._lock:
            if self._holders.pop(holder, None):
                self._apply()

    def _apply(self) -> None:
        _set(False, [min([count, *self._holders.values()]) for count in self._before])

    def forget(self) -> None:
        """In a forked child, the threads that held the limit are gone."""
        self._lock = threading.Lock()
        for holder in list(self._holders):
            self.release(holder)


_shared = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)


def users_limits() -> list[int]:
    """Each library's number of threads as seen from this thread, before other calls' limits."""
    return _shared.before() + _counts(True)


def limit_this_thread(count: int) -> None:
    """Lower the limits that belong to this thread alone."""
    _set(True, [min(count, now) for now in _counts(True)])


@contextmanager
def limited(count: int) -> Iterator[None]:
    """At most ``count`` BLAS threads for calls from this thread, within the block."""
    holder = object()
    before = _counts(True)
    try:
        _shared.hold(holder, count)
        limit_this_thread(count)
        yield
    finally:
        _set(True, before)
        _shared.release(holder)
