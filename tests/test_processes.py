"""Threads, forks, the compile cache, Ctrl-C and missing extras, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import fastapprox as fa

ROOT = Path(fa.__file__).parents[1]
PATIENCE = 600  # seconds, so that a hang fails the test

# A problem large enough to use threads. `blas()` must come out as `BLAS`, what it was at first.
FIT = """
import json, os, threading
import numpy as np, threadpoolctl
import fastapprox as fa

def fit(_=None):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 10))
    post = fa.laplace(fa.Logistic(X, rng.logistic(size=len(X)) < X[:, 0]), threads=2)
    return [*post.mean.tolist(), *post.sd.tolist()]

def blas():
    found = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in found if library["user_api"] == "blas"}

BLAS = blas()
"""


def start(code, folder, path=ROOT, **variables):
    script = folder / "script.py"
    script.write_text(code)
    variables |= {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": 2}
    env = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, script], cwd=folder, env=env, text=True, **pipes)


def run(code, folder, **options):
    """The JSON that the script prints."""
    with start(code, folder, **options) as process:
        try:
            out, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return json.loads(out)


@pytest.fixture(scope="module")
def answer():
    namespace = {}
    exec(FIT, namespace)
    return namespace["fit"]()


@pytest.fixture(scope="module")
def cold_workers(tmp_path_factory):
    """What two joblib workers find while they race to fill one empty cache, and that cache."""
    folder = tmp_path_factory.mktemp("joblib")
    code = """
import joblib, time

def together(index):
    open(f"ready{index}", "w").close()
    while not os.path.exists(f"ready{1 - index}"):
        time.sleep(0.01)
    before = blas()
    return fit(), blas() == before

print(json.dumps(joblib.Parallel(2)(joblib.delayed(together)(index) for index in range(2))))
"""
    return run(FIT + code, folder, NUMBA_CACHE_DIR=folder / "cache"), folder / "cache"


def test_joblib_workers_with_a_cold_cache(cold_workers, answer):
    results, cache = cold_workers
    for found, blas_as_before in results:  # joblib changes the number of threads, so the last bits
        np.testing.assert_allclose(found, answer, 1e-9)
        assert blas_as_before
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {".nbc"}


def test_damaged_cache_files_are_replaced_and_sound_ones_are_used(cold_workers, answer, tmp_path):
    cache = shutil.copytree(cold_workers[1], tmp_path / "cache")
    files = sorted(cache.rglob("*.nbc"), key=lambda path: path.stat().st_size)
    damages = [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes(100) + content[5100:],
    ]
    assert len(files) > len(damages)
    for path, damage in zip(files, damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    before = [path.read_bytes() for path in files]
    written = [path.stat().st_mtime_ns for path in files]
    assert run(FIT + "print(json.dumps(fit()))", tmp_path, NUMBA_CACHE_DIR=cache) == answer
    for i, path in enumerate(files):
        assert (path.read_bytes() != before[i]) == (i < len(damages))
        assert (path.stat().st_mtime_ns != written[i]) == (i < len(damages))


def test_four_threads_compile_and_fit_at_once_with_no_writable_cache(answer, tmp_path):
    # A file where each folder would go stops even root, whom permissions do not.
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "fastapprox", tmp_path / "fastapprox", ignore=ignore)
    for module in package.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    (blocked := tmp_path / "file").touch()
    code = """
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(fit, range(16)))
print(json.dumps([results, fa.__file__, blas() == BLAS, threading.active_count()]))
"""
    folders = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], blocked / "inside")
    found = run(FIT + code, tmp_path, path=tmp_path, **folders)
    assert found == [[answer] * 16, str(package / "__init__.py"), True, 1]
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_and_blas_settings(answer, tmp_path):
    code = """
import multiprocessing
from fastapprox.kernels.runtime.threads import limit_blas, using_threads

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
from fastapprox.kernels.runtime.threads import limit_blas, using_threads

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


# Each maker takes a size: 0 loads the kernels, and 1 gives a call of many seconds.
LONG_CALLS = """
import signal, sys, time
from functools import partial
from scipy import sparse

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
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
    return partial(fa.check, model, fa.laplace(model), draws=200 + size * 50_000)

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
        time.sleep(600)
    except KeyboardInterrupt:
        stopped = time.process_time()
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


WITHOUT_EXTRAS = """
import json, sys, sysconfig
from importlib.machinery import PathFinder

installed = {"fastapprox", "llvmlite", "numba", "numpy", "scipy", "threadpoolctl"}
packages = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))

class OnlyInstalled(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        foreign = any(place.startswith(packages) for place in places)
        return None if foreign and name.partition(".")[0] not in installed else spec

sys.meta_path[sys.meta_path.index(PathFinder)] = OnlyInstalled

import numpy as np
from scipy import optimize, sparse
import fastapprox as fa

X = np.random.default_rng(0).standard_normal((80, 2))
y = np.where(X[:, 0] > X[::-1, 1], "yes", "no")
model = fa.Logistic(X, y)
fits = [method(model) for method in (fa.laplace, fa.vi, fa.ep)]
post = fits[0]
post.save("post.npz")
assert np.allclose(fa.load("post.npz").predict(sparse.csr_array(X)), post.predict(X))
table = fa.compare({"one": (model, post)})
shown = [post, table, fa.check(model, post), fa.loo(model, post), fa.elbo(model, post)]
assert all(map(repr, shown)) and post._repr_html_()
assert fa.vi(fa.Density(lambda w: -w @ w, [1.0])).converged
assert fa.laplace(fa.Network(X, y, hidden=(2,), prior=fa.Normal())).predict(X).shape == (80,)
assert optimize.minimize(lambda w: w @ w, [1.0], method=fa.scipy_laplace).success

errors = {}

def attempt(*sources):
    for source in sources:
        try:
            exec(source)
        except ImportError as error:
            errors[source] = str(error)

attempt(*json.load(open("bare.json")))
installed |= {"pandas", "dateutil", "six", "pytz", "tzdata"}
import pandas as pd
frame = pd.DataFrame({"x": X[:, 0], "y": y})
attempt("fa.Logistic(frame[['x']], y)")
installed.add("narwhals")
assert fa.laplace(fa.Logistic(frame[["x"]], frame.y)).names[1] == "x"
attempt("fa.Logistic.from_formula('y ~ x', frame)")
print(json.dumps([[fit.mean.tolist() for fit in fits], errors]))
"""


def test_the_core_needs_no_extra_and_each_extra_says_what_to_install(tmp_path):
    bare = {
        "post.summary().to_pandas()": "frames",
        "table.to_pandas()": "frames",
        "post.to_xarray()": "xarray",
        "fa.laplace(model, progress=True)": "progress",
        "import fastapprox.sklearn": "sklearn",
        "from fastapprox import plot; plot.coefficients(post)": "plot",
        "from fastapprox import plot; plot.convergence(post)": "plot",
        "fa.Logistic.from_formula('y ~ x', {'x': X[:, 0], 'y': y})": "formula",
    }
    (tmp_path / "bare.json").write_text(json.dumps(list(bare)))
    means, errors = run(WITHOUT_EXTRAS, tmp_path)
    X = np.random.default_rng(0).standard_normal((80, 2))
    model = fa.Logistic(X, X[:, 0] > X[::-1, 1])
    assert means == [method(model).mean.tolist() for method in (fa.laplace, fa.vi, fa.ep)]
    extras = {
        **bare,
        "fa.Logistic(frame[['x']], y)": "frames",
        "fa.Logistic.from_formula('y ~ x', frame)": "formula",
    }
    for source, extra in extras.items():
        assert f"fastapprox[{extra}]" in errors[source], source
