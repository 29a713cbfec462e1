"""Timing that treats every contestant alike, and the search for a peer's best setting."""

import multiprocessing
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

ACCURACY = 0.01  # in posterior sds, for the worst coefficient
TOLERANCES = tuple(10 ** (-k / 2) for k in range(-4, 17))  # 100 to 1e-8


@dataclass
class Timing:
    seconds: float
    result: Any = None
    name: str = "fastapprox"
    error: float | None = None
    details: dict = field(default_factory=dict)


@dataclass
class Solver:
    name: str
    run: Callable[[Any], Any]  # takes one of `settings`
    settings: Sequence = TOLERANCES  # from the cheapest to the most accurate


def settle():
    """Wait out the idle BLAS and OpenMP threads of the last call, which spin for about 65 ms."""
    time.sleep(0.1)


def schedule(seconds):
    """How many rounds to time a call of about this length, and what to do before each."""
    if seconds < 0.02:
        return 100, None  # back to back: after a pause, these would mostly time the CPU waking
    return (5 if seconds < 0.5 else 3 if seconds < 5 else 1), settle


def time_once(call, before=settle):
    if before:
        before()
    start = time.perf_counter()
    result = call()
    return Timing(time.perf_counter() - start, result)


def measure(call, seconds=None):
    """The median time of `call`, after a warm-up unless its rough `seconds` are known."""
    rounds, before = schedule(seconds or time_once(call).seconds)
    runs = [time_once(call, before) for _ in range(rounds)]
    return Timing(statistics.median(run.seconds for run in runs), runs[-1].result)


def in_turns(first, second, turns=5):
    """The median times of two of our own calls, which take turns of a tenth of a second or so.

    The machine's speed drifts, and `schedule` might pause before one of them but not the other.
    """
    times = [], []
    for _ in range(turns):
        for call, own in zip((first, second), times, strict=True):
            settle()
            end = time.perf_counter() + 0.1
            while time.perf_counter() < end:
                own.append(time_once(call, before=None).seconds)
    return tuple(Timing(statistics.median(own)) for own in times)


class _TooSlow(BaseException):  # not an Exception, which a solver might catch
    pass


@contextmanager
def _deadline(seconds):
    def stop(*_):
        raise _TooSlow

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _cheapest(solver, error_of, accuracy, patience):
    """Bisect for the cheapest setting that is accurate enough. None if none is, in time."""
    found, low, high = None, 0, len(solver.settings)
    while low < high:
        middle = (low + high) // 2
        setting = solver.settings[middle]
        settle()
        try:
            with _deadline(patience):
                run = time_once(lambda setting=setting: solver.run(setting), before=None)
        except _TooSlow:
            high = middle  # a cheaper setting may still be good enough
            continue
        error = error_of(run.result)
        if error <= accuracy:
            found = Timing(run.seconds, run.result, solver.name, error, {"setting": setting})
            high = middle
        else:
            low = middle + 1
    return found


def fastest(solvers, error_of, *, accuracy=ACCURACY, then=None, patience=60.0):
    """Time the solver that is first to bring ``error_of(result)`` within `accuracy`.

    A run is abandoned once it is clearly slower than the best so far, so list likely winners
    first. ``then(result)`` is further work that the winner's time includes.
    """
    best, winner, tried = None, None, {}
    with warnings.catch_warnings(action="ignore"):  # loose tolerances draw complaints
        for solver in solvers:
            limit = 1.15 * best.seconds + 0.1 if best else patience
            found = _cheapest(solver, error_of, accuracy, limit)
            if found is None:
                tried[solver.name] = f"not accurate enough within {limit:.2g} s"
                continue
            setting = found.details["setting"]
            if found.seconds < 0.1:  # one short run is too noisy to rank by
                found.seconds = measure(lambda s=solver, at=setting: s.run(at)).seconds
            tried[solver.name] = {"seconds": found.seconds, "error": found.error, "at": setting}
            if best is None or found.seconds < best.seconds:
                best, winner = found, solver
        if best is None:
            raise RuntimeError(f"No peer came within {accuracy}: {tried}")

        def whole():
            result = winner.run(best.details["setting"])
            return then(result) if then else result

        timed_once = schedule(best.seconds)[0] == 1
        final = best if timed_once and not then else measure(whole, best.seconds)
        with threadpool_limits(1):  # on small or sparse problems, threads can cost a peer time
            if (alone := time_once(whole)).seconds < final.seconds + 0.01:
                alone = alone if timed_once else measure(whole, final.seconds)
                final = min(final, alone, key=lambda run: run.seconds)
    return Timing(final.seconds, final.result, best.name, best.error, tried)


def memory(name):
    """One of this process's counters in bytes, such as VmRSS, or its peak VmHWM. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


@contextmanager
def new_process(prepare, *args):
    """Run ``work = prepare(*args)`` where no earlier allocation can hide the memory it uses.

    Yields a function that calls `work` there and returns its result, the process's resident bytes
    before it, and their peak.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_prepare, prepare, *args).result()
        yield lambda: pool.submit(_work).result()


_prepared = []


def _prepare(prepare, *args):
    _prepared.append(prepare(*args))


def _work():
    Path("/proc/self/clear_refs").write_text("5")  # restarts the count of the peak
    before = memory("VmRSS")
    return _prepared[0](), before, memory("VmHWM")
