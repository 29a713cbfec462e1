"""Small fits of every kind, for the tests of what results answer."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

import fastapprox as fa


@cache
def trial(n=600, clinics=12, seed=0):
    rng = np.random.default_rng(seed)
    clinic = rng.integers(clinics, size=n)
    data = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, n),
            "drug": rng.choice(["none", "low", "high"], n),
            "smokes": rng.random(n) < 0.3,
            "days": rng.uniform(1, 3, n),
            "clinic": [f"c{i}" for i in clinic],
        }
    )
    eta = (data.age - 50) / 30 + data.drug.map({"none": 0.5, "low": 0.0, "high": -0.5})
    eta += rng.normal(0, 0.6, clinics)[clinic] + 0.4 * data.smokes
    return data.assign(
        ill=1 * (rng.random(n) < expit(eta)),
        visits=rng.poisson(data.days * np.exp(eta)),
        grade=np.array(["bad", "fair", "good"])[np.digitize(eta + rng.logistic(size=n), [-1, 1])],
        weight=eta + rng.normal(0, 0.7, n),
        cost=np.exp(eta) * rng.gamma(3, 1 / 3, n),
    )


def arrays(n, d, seed=0, density=None):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (n, d))
    X = X if density is None else sparse.csr_array(X * (rng.random((n, d)) < density))
    return X, 1 * (rng.random(n) < expit(X[:, :2] @ [1.0, -1.0]))


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def curve(n=40, seed=0, **options):
    t = np.linspace(0, 4, n)
    y = decay(t, 8, 0.7) + np.random.default_rng(seed).normal(0, 0.3, n)
    return fa.Curve(decay, t, y, [5, 1], **options)


@cache
def fitted(kind):
    """A result, and rows to ask it about."""
    data = trial()
    grouped = fa.Logistic.from_formula("ill ~ age + drug + (1 | clinic)", data)
    if kind in ("dense", "diagonal", "implicit", "subspace", "sparse"):
        X, y = arrays(*{"subspace": (20, 60), "sparse": (900, 700, 0, 0.003)}.get(kind, (200, 4)))
        covariance = kind if kind in ("diagonal", "implicit") else "full"
        return fa.laplace(fa.Logistic(X, y), covariance=covariance), X[:20]
    if kind.startswith("network"):
        X, y = data[["age", "days"]][:80], data[kind.split()[1]][:80]
        task = "regression" if "weight" in kind else "classification"
        method = fa.vi if "vi" in kind else fa.laplace
        return method(fa.Network(X, y, hidden=(3,), task=task)), X[:20]
    if kind.startswith("curve"):
        return getattr(fa, kind.split()[1])(curve()), np.linspace(0, 4, 20)
    ranked = fa.Ordinal.from_formula(
        "grade ~ age + (1 | clinic)", data, classes=["bad", "fair", "good"]
    )
    build = {
        "groups": lambda: fa.ep(grouped),
        "mcmc": lambda: fa.mcmc(grouped, ess=400),
        "softmax": lambda: fa.laplace(fa.Softmax.from_formula("grade ~ age + (1 | clinic)", data)),
        "two classes": lambda: fa.laplace(fa.Softmax.from_formula("ill ~ age + drug", data)),
        "linear": lambda: fa.laplace(fa.Linear.from_formula("weight ~ age + (1 | clinic)", data)),
        "ordinal": lambda: fa.laplace(ranked),
        "ordinal mcmc": lambda: fa.mcmc(ranked, ess=200),
        "gamma": lambda: fa.ep(fa.Gamma.from_formula("cost ~ age + drug", data)),
        "overdispersed": lambda: fa.vi(fa.NegativeBinomial.from_formula("visits ~ age", data)),
        "poisson": lambda: fa.vi(
            fa.Poisson.from_formula("visits ~ age + offset(log(days)) + (age | clinic)", data)
        ),
    }
    return build[kind](), data[:20]


KINDS = [
    *("dense", "diagonal", "implicit", "subspace", "sparse", "groups", "mcmc"),
    *("softmax", "two classes", "poisson", "curve laplace", "curve mcmc"),
    *("linear", "gamma", "overdispersed", "ordinal", "ordinal mcmc"),
    *("network weight", "network ill", "network grade", "network grade vi"),
]
