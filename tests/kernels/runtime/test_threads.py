"""Threads, forks and limits on BLAS, each in a process of its own."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from fastapprox.kernels.runtime import blas, threads
from tests.processes import FIT, PATIENCE, run


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_and_blas_settings(answer, tmp_path):
    code = """
import multiprocessing

def report(_=None):
    return [blas() == BLAS, fit(), blas() == BLAS, threading.active_count()]

def in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(report)

def in_the_middle_of_a_fit():
    with using_threads(2):
        limit_blas()
        inside.set()
        over.wait()

results = [report(), in_a_child()]
inside, over = threading.Event(), threading.Event()
(thread := threading.Thread(target=in_the_middle_of_a_fit, daemon=True)).start()
inside.wait()
results.append(in_a_child())
over.set()
thread.join()

X = np.random.default_rng(0).standard_normal((40_000, 10))
try:
    fa.laplace(fa.Logistic(X[:, [0, *range(10)]], X[:, 0] > X[::-1, 1], prior=fa.Flat()))
except fa.FitError:
    results.append(report())
print(json.dumps(results))
"""
    assert run(FIT + code, tmp_path) == [[True, answer, True, 1]] * 4


def test_blas_settings_when_the_first_fit_to_start_is_not_the_last_to_end(tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor

first, second, seen = using_threads(2), using_threads(2), []
with ThreadPoolExecutor(1) as other:
    other.submit(lambda: (first.__enter__(), limit_blas())).result()
    with second:
        limit_blas()
        other.submit(first.__exit__, None, None, None).result()
        seen.append(blas() == {1})
    seen.append(blas() == BLAS)
    with threadpoolctl.threadpool_limits(3, "blas"):  # and the user is still in control
        seen.append(blas() == {3})
print(json.dumps(seen))
"""
    assert run(FIT + code, tmp_path) == [True] * 3


def test_a_fit_on_a_thread_that_outlives_the_main_one(answer, tmp_path):
    code = """
def late():
    threading.main_thread().join()
    print(json.dumps(fit()))

threading.Thread(target=late).start()
"""
    assert run(FIT + code, tmp_path) == answer


def test_work_is_done_when_the_system_has_no_thread_to_spare(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with threads.using_threads(3):
        assert threads.run(abs, [-1, -2, -3]) == [1, 2, 3]


class PerThread(threading.local):
    """Stands for MKL, whose limit belongs to the calling thread."""

    internal_api, count = "mkl", 4

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


@pytest.mark.parametrize("library", ["installed", "per thread"])
def test_each_thread_limits_and_restores_its_own_blas(library, monkeypatch):
    if library == "per thread":
        stand_in = PerThread()
        monkeypatch.setattr(blas, "_libraries", lambda per_thread: [stand_in] * per_thread)
    together = threading.Barrier(2, timeout=PATIENCE)

    def counts():
        return set(blas._counts(True) + blas._counts(False))

    def task(_):
        together.wait()  # so that a helper takes one of the two
        return counts()

    first, before = threads.using_threads(2), counts()
    with ThreadPoolExecutor(1) as other:
        theirs = other.submit(counts).result()
        other.submit(lambda: (first.__enter__(), threads.limit_blas())).result()
        with threads.using_threads(2):
            assert all(seen <= {1} for seen in threads.run(task, range(2)))
            other.submit(first.__exit__, None, None, None).result()
            assert counts() <= {1}
        assert counts() == before and other.submit(counts).result() == theirs


def test_limits_on_threads_govern_a_call_that_names_none(monkeypatch):
    monkeypatch.setattr(threads, "allowed_cores", lambda: 2)

    def used(count=None):
        with threads.using_threads(count):
            return threads.thread_count(), max(blas._counts(True) + blas._counts(False))

    with threadpool_limits(2):
        assert used()[0] == 2 and used(1) == (1, 1)
        with threads.using_threads(1), ThreadPoolExecutor(1) as other:
            assert other.submit(used).result()[0] == 2  # another call's limit is not the user's
        with threadpool_limits(1):
            assert used() == (1, 1) and used(2)[0] == 2
        monkeypatch.setattr(threads, "allowed_cores", lambda: 1)
        assert used() == (1, 1)
