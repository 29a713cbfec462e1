"""What a service pays for each request, and a chain of updates for each step."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import fastapprox as fa
from bench import harness

FORMULAS = {
    "factors": "y ~ age + log(price) + device + region + ad",
    "factors and groups": "y ~ age + log(price) + device + region + (1 | ad)",
}
CALLS = 200  # in each timing


def visits(n, seed=0):
    rng = np.random.default_rng(seed)
    age, ad = rng.uniform(18, 80, n), rng.integers(100, size=n)
    return pd.DataFrame(
        {
            "y": rng.logistic(size=n) < (age - 50) / 30 + np.sin(ad),
            "age": age,
            "price": rng.lognormal(size=n),
            "device": rng.choice(["phone", "tablet", "desktop"], n),
            "region": rng.choice(list("ABCDEFGH"), n),
            "ad": [f"ad{k}" for k in ad],
        }
    )


def each_call(trial, what, call, at_most):
    timing = trial.time(lambda: [call() for _ in range(CALLS)])
    trial.limit(what, 1e3 * timing.seconds / CALLS, unit=" ms", at_most=at_most)


@pytest.fixture(scope="module", params=FORMULAS)
def served(request):
    return request.param, fa.laplace(
        fa.Logistic.from_formula(FORMULAS[request.param], visits(5000))
    )


def test_one_row(trial, served):
    (name, post), (row,) = served, visits(1).to_dict("records")
    each_call(trial, f"`predict` for one row, through {name}", lambda: post.predict(row), 0.3)


def test_one_thompson_draw(trial, served):
    (name, post), (row,), rng = served, visits(1).to_dict("records"), np.random.default_rng(0)
    rows = row | {"ad": [f"ad{k}" for k in range(100)]}
    what = f"One draw for 100 rows, through {name}"
    each_call(trial, what, lambda: post.predict_draws(rows, 1, seed=rng), 0.5)


def test_a_chain_with_forgetting(trial):
    rng, steps = np.random.default_rng(0), trial.size(10_000)
    X = rng.standard_normal((100, 20, 10))
    y = X[..., 0] > rng.logistic(size=(100, 20))

    def advance(post, count):
        for step in range(count):
            post = fa.laplace(fa.Logistic(X[step % 100], y[step % 100], prior=post.forget(0.99)))
        return post

    early = advance(fa.laplace(fa.Logistic(X[0], y[0])), 100)
    late = advance(early, steps)
    assert np.linalg.eigvalsh(late.cov).min() > 0
    before, after = (
        harness.measure(lambda: advance(early, 100)),
        trial.time(lambda: advance(late, 100)),
    )
    what = f"An update with forgetting after {steps:,}, over one after 100"
    trial.ratio(f"{what}: time", after, before, at_most=1.2)
    trial.limit(f"{what}: size", len(pickle.dumps(late)) / len(pickle.dumps(early)), at_most=1.05)


def test_many_classes(trial):
    rng, n = np.random.default_rng(0), trial.size(60_000, 2000)
    X = rng.standard_normal((n, 5))
    y = (X @ rng.standard_normal((5, 100)) + rng.gumbel(size=(n, 100))).argmax(1)
    post = fa.laplace(fa.Softmax(X, y))
    tracemalloc.start()
    post.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    what, timing = (
        f"`predict` for {n:,} rows of 100 classes",
        trial.time(lambda: post.predict(X), once=True),
    )
    trial.limit(
        f"{what}: memory", peak / 2**20, f"in {timing.seconds:.2g} s", unit=" MiB", at_most=250
    )
