"""`Curve` against `scipy.optimize.curve_fit`, on NIST's problems from both of their starts.

A fit is right if its values are within 0.01 certified sds, and its sds within 1%. It is a false
success if it is not right, and neither raised nor warned. Our time includes building the model.
"""

import statistics
import warnings
from functools import partial

import numpy as np
from scipy.optimize import OptimizeWarning, curve_fit

import fastapprox as fa
from bench import harness, report
from tests.nist import PROBLEMS

CASES = [(problem, start) for problem in PROBLEMS.values() for start in (problem.far, problem.near)]


def ours(problem, start):
    post = fa.laplace(fa.Curve(problem.f, problem.x, problem.y, start))
    return post.mean, post.sd


def scipys(problem, start):
    values, cov = curve_fit(problem.f, problem.x, problem.y, start)
    return values, np.sqrt(cov.diagonal())


def outcome(solver, problem, start):
    try:
        return "right" if problem.error(*solver(problem, start)) < harness.ACCURACY else "false"
    except (RuntimeError, OptimizeWarning, fa.FitError, fa.ConvergenceWarning):
        return "failed"


def test_nist(trial):
    solvers = {"`fa.Curve`": ours} | ({"`curve_fit`": scipys} if trial.peers else {})
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Laplace's approximation is biased")  # of the mean alone
        trial.time(lambda: [outcome(ours, *case) for case in CASES])
        for name, solver in solvers.items():
            runs = [harness.measure(partial(outcome, solver, *case)) for case in CASES]
            outcomes = [run.result for run in runs]
            seconds = statistics.median(run.seconds for run in runs)
            cells = {
                "Solver": name,
                "Right": f"{outcomes.count('right')} of {len(CASES)}",
                "False successes": str(outcomes.count("false")),
                "Median time": report.duration(seconds),
            }
            trial.row("curves", cells, seconds=seconds)
