"""How time grows, how long start-up takes, and the cost of smaller jobs."""

import os
import subprocess
import sys

import pytest

import fastapprox as fa
from bench import harness, problems

SCRIPT = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.standard_normal((5000, 10))
y = X[:, 0] + rng.logistic(size=5000) > 0
"""
OURS = SCRIPT + "import fastapprox as fa; fa.laplace(fa.Logistic(X, y)).sd"
THEIRS = SCRIPT + "import sklearn.linear_model as lm; lm.LogisticRegression().fit(X, y)"


def fit(problem, **options):
    return lambda: fa.laplace(problem.model(), **options).sd


def test_growth_in_rows(trial):
    small, large = (problems.dense(trial.size(n), 100) for n in (100_000, 1_000_000))
    what = f"Laplace on {large.shape}, over a tenth of the rows"
    trial.ratio(what, trial.time(fit(large)), harness.measure(fit(small)), at_most=12)


def test_growth_in_threads(trial):
    problem = problems.dense(trial.size(1_000_000), 100)
    one, two = harness.measure(fit(problem, threads=1)), trial.time(fit(problem, threads=2))
    trial.ratio(f"Laplace on {problem.shape}: one thread over two", one, two, at_least=1.5)


@pytest.mark.full
@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_start_up(trial, cache, tmp_path):
    def process(script, **variables):
        command = [sys.executable, "-c", script]
        return lambda: subprocess.run(command, env=os.environ | variables, check=True)

    if cache == "warm":
        ours, when, bound = trial.time(process(OURS)), "A new process", 1.2
    else:
        ours = trial.time(process(OURS, NUMBA_CACHE_DIR=str(tmp_path)), once=True)
        when, bound = "The first process ever, which compiles,", 10
    if trial.peers:
        what = f"{when} fits 5,000 × 10, over one with scikit-learn"
        trial.ratio(what, ours, harness.measure(process(THEIRS)), at_most=bound)


@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
def test_learned_prior(trial, method):
    problem, approximate = problems.dense(trial.size(20_000), 200), getattr(fa, method)

    def fit_with(prior):
        # The evidence needs a proper prior on the intercept: the default.
        return approximate(problem.model(prior=prior, intercept_prior=None))

    learned = trial.time(lambda: fit_with(fa.LearnedNormal()))
    fixed = harness.measure(lambda: fit_with(learned.result.prior))
    assert learned.result.converged
    what = f"`{method}` with `LearnedNormal` on {problem.shape}, over one fit"
    trial.ratio(what, learned, fixed, at_most=5)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_predict_one_row(trial, covariance):
    problem = problems.dense(5_000, 100)
    post, row = fa.laplace(problem.model(), covariance=covariance), problem.X[:1]
    timing = trial.time(lambda: post.predict(row))
    assert timing.result == pytest.approx(post.predict(problem.X)[:1])
    what = f"`predict` for one row of 100 columns, {covariance} covariance"
    trial.limit(what, timing.seconds * 1e6, unit=" µs", at_most=100)
