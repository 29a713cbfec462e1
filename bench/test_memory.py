"""Peak memory, each case in a process of its own."""

import time

import numpy as np
import pytest

import fastapprox as fa
from bench import harness, problems, reference
from bench.peers import scipy_solvers

pytestmark = pytest.mark.linux
LAYOUTS = {"float64": ("f8", "C"), "float32": ("f4", "C"), "Fortran": ("f8", "F")}


def prepare_vi(n, layout):
    def made(rows):
        problem = problems.dense(rows, 100)
        return problems.Problem(np.asarray(problem.X, *LAYOUTS[layout]), problem.y)

    fa.vi(made(20_000).model())  # loading the kernels is not part of a fit's memory
    problem = made(n)
    return lambda: (fa.vi(problem.model()).converged, problem.X.nbytes)


@pytest.mark.parametrize(
    "layout",
    ["float64", *(pytest.param(n, marks=pytest.mark.full) for n in ("float32", "Fortran"))],
)
def test_memory(trial, layout):
    n = trial.size(1_000_000)
    with harness.new_process(prepare_vi, n, layout) as fit:
        (converged, size), before, peak = trial.time(fit, once=True).result
    assert converged
    what = f"Memory that `vi` adds on {n:,} × 100, {layout}, as a share of `X`"
    detail = f"{(peak - before) / 1e6:,.0f} MB / {size / 1e6:,.0f} MB"
    trial.limit(what, 100 * (peak - before) / size, detail, unit="%", at_most=20)


def prepare_million(n):
    def fit(problem):
        # The evidence needs a proper prior on the intercept: the default, too wide to move it.
        post = fa.laplace(problem.model(intercept_prior=None), covariance="implicit")
        return post.mean, post.sd, post.log_evidence

    fit(problems.power_law(5_000, 5_000))
    problem = problems.power_law(n, n)
    return lambda: fit(problem)


def test_million_coefficients(trial):
    n = trial.size(1_000_000, 50_000)
    with harness.new_process(prepare_million, n) as fit:
        ours = trial.time(fit, once=True)
    (mean, sd, log_evidence), _, peak = ours.result
    problem = problems.power_law(n, n)
    # Exact sds would take a solve each, so our estimates are the yardstick for both sides.
    exact = reference.Reference(reference.mode(problem, mean), sd)
    trial.info["error"] = exact.error(mean)
    assert trial.info["error"] <= harness.ACCURACY
    assert np.isfinite(log_evidence)

    what = f"Laplace with every sd and the evidence on sparse {problem.shape}"
    trial.limit(f"{what}: peak memory, data included", peak / 1e9, unit=" GB", at_most=3)
    if trial.peers:
        # The script needs no stopping rule: its clock stops at the first iterate close enough.
        peer, iterates = harness.Timing(0.0, error=np.inf), scipy_solvers.newton_cg(problem)
        while peer.error > harness.ACCURACY:
            start = time.perf_counter()
            w = next(iterates)
            peer.seconds += time.perf_counter() - start
            peer.error = exact.error(w)
        trial.info["peer"] = {"seconds": peer.seconds, "error": peer.error}
        trial.ratio(f"{what}, over SciPy's Newton-CG for the mode alone", ours, peer, at_most=4)
