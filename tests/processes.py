"""Scripts that run in an interpreter of their own, and print JSON."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fastapprox as fa
from fastapprox import kernels

ROOT = Path(fa.__file__).parents[1]
PATIENCE = 600  # seconds, so that a hang fails the test

# A problem large enough to use threads. `blas()` must come out as `BLAS`, what it was at first.
FIT = """
import json, os, threading
import numpy as np, threadpoolctl
import fastapprox as fa
from fastapprox.kernels.runtime.threads import limit_blas, using_threads

def fit(_=None):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 10))
    with using_threads(2):
        post = fa.laplace(fa.Logistic(X, rng.logistic(size=len(X)) < X[:, 0]))
    return [*post.mean.tolist(), *post.sd.tolist()]

def blas():
    found = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in found if library["user_api"] == "blas"}

BLAS = blas()
"""


def copy_package(site):
    """The package, without its caches, as it would be installed in the folder `site`."""
    package = site / "fastapprox"
    ignore = shutil.ignore_patterns("__pycache__", "kernels")
    shutil.copytree(ROOT / "fastapprox", package, ignore=ignore)
    shutil.copytree(Path(kernels.__file__).parent, package / "kernels", ignore=ignore)
    return package


def start(code, folder, path=ROOT, **variables):
    script = folder / "script.py"
    script.write_text(code)
    variables = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": 2, "OMP_NUM_THREADS": 2} | variables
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
