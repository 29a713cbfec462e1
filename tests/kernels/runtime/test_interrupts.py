"""Ctrl-C stops any long call at once."""

import json
import signal
import sys
import time

import psutil
import pytest

from tests.processes import FIT, start

# Each maker takes a size: 0 loads the kernels, and 1 gives a call of many seconds.
LONG_CALLS = """
import signal, sys, time
from functools import partial
from scipy import sparse

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
# Python drops an interrupt that lands in a finaliser, such as LLVM's. A user would press again.
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.01)
rng = np.random.default_rng(0)

def dense(n, d, classes=2):
    X = np.lib.stride_tricks.sliding_window_view(rng.standard_normal(n + d - 1), d)
    return X, np.digitize(X[:, 0] + rng.normal(size=n), np.arange(classes - 1))

def tall(size):
    return partial(fa.ep, fa.Logistic(*dense(20_000 + size * 200_000, 20 + size * 370)), tol=1e-9)

def square(size):
    return partial(fa.laplace, fa.Logistic(*dense(600 + size * 5400, 500 + size * 4500)))

def wide(size):
    return partial(fa.vi, fa.Logistic(*dense(100 + size * 3000, 2000 + size * 10_000)))

def implicit(size):
    n = 2000 + size * 300_000
    X = sparse.csr_array((np.ones(10 * n), rng.integers(n, size=10 * n), np.arange(n + 1) * 10))
    model = fa.Logistic(X, rng.random(n) < 0.5, prior=fa.Normal(0, 1 + 4 * size))
    return partial(fa.vi, model, covariance="implicit")

def monte_carlo(size):
    model = fa.Softmax(*dense(2000 + size * 20_000, 10, 4))
    return partial(fa.vi, model, draws=100 + size * 20_000)

def network(size):
    return partial(fa.laplace, fa.Network(*dense(40 + size * 50_000, 10), hidden=(2 + size * 60,)))

def density(size):
    model = fa.Density(lambda w: -np.cosh(w - w[::-1] / 2).sum(), np.ones(2 + size * 1500))
    return partial(fa.laplace, model)

def check(size):
    model = fa.Logistic(*dense(20_000 + size * 100_000, 10))
    post = fa.laplace(model)  # a good fit would be passed after a few draws
    poor = fa.Gaussian(post.mean, scale=post.sd / 3)
    return partial(fa.check, model, poor, draws=200 + size * 50_000)

def on_dask(size):
    import dask.array as da

    X, y = dense(2000 + size * 200_000, 20 + size * 370)
    parts = [da.from_delayed(da.core.delayed(X[i : i + 2000], "X%d" % i), (2000, X.shape[1]), float)
             for i in range(0, len(X), 2000)]
    return partial(fa.ep, fa.Logistic(da.concatenate(parts), y), tol=1e-9)

expected = fit()
for line in sys.stdin:
    make = globals()[line.strip()]
    make(0)()
    call, before = make(1), set(threading.enumerate())
    try:
        print(time.process_time(), flush=True)
        call()
        print("null", flush=True)
        time.sleep(40)
        sys.exit("the signal was swallowed")
    except KeyboardInterrupt:
        stopped = time.process_time()
    if make is on_dask:  # Dask lets the tasks that have begun run on, and they hold BLAS's limit
        from dask.threaded import default_pool as pool

        barrier = threading.Barrier(pool._max_workers, timeout=20)
        list(pool.map(lambda _: barrier.wait(), range(barrier.parties)))
    left = [thread.name for thread in set(threading.enumerate()) - before]
    print(json.dumps([stopped, left, blas() == BLAS, fit() == expected]), flush=True)
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """An interpreter that, like a user's, lives on after each Ctrl-C."""
    folder = tmp_path_factory.mktemp("interrupted")
    with start(FIT + LONG_CALLS, folder, NUMBA_NUM_THREADS=2) as process:
        yield process
        process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    "kind",
    ["tall", "square", "wide", "implicit", "monte_carlo", "network", "density", "check", "on_dask"],
)
def test_ctrl_c_stops_a_long_call_and_leaves_nothing_behind(session, kind):
    def reply():
        line = session.stdout.readline()
        assert line, session.stderr.read()
        return json.loads(line)

    def used():
        """CPU seconds, which unlike the clock's do not depend on what else the machine is doing."""
        return sum(psutil.Process(session.pid).cpu_times()[:2])

    print(kind, file=session.stdin, flush=True)
    begun, deadline = reply(), time.monotonic() + 30
    while (sent := used()) < begun + 0.5 and time.monotonic() < deadline:
        time.sleep(0.01)
    session.send_signal(signal.SIGINT)
    if (outcome := reply()) is None:
        reply()
        pytest.fail("the call ended before the signal, or swallowed it")
    stopped, left, blas_as_before, fits_as_before = outcome
    assert stopped - sent < 1
    assert left == [] and blas_as_before and fits_as_before
