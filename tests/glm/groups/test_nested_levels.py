"""Nested factors with small levels, against exact quadrature and long Markov chains."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastapprox as fa
from fastapprox.glm.hierarchy.level_quadrature import hermite_rule
from fastapprox.glm.hierarchy.mehler import log_means_given

pytestmark = pytest.mark.filterwarnings("ignore:The posterior of '[gh].* is too skewed")


def families(parents, children, size, sds, slope_sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    row = np.arange(parents * children * size)
    g = row // (children * size)
    h = row // size
    x, of_parent, of_child, slope = rng.normal(size=(4, len(row)))
    eta = x / 2 - 1 + sds[0] * of_parent[g] + sds[1] * of_child[h] + slope_sd * slope[g] * x
    return pd.DataFrame({"g": g, "h": h, "x": x, "y": 1 * (eta + rng.logistic(size=len(x)) > 0)})


def estimates(post):
    return np.r_[post.mean[:2], post.hyper.mean], np.r_[post.sd[:2], post.hyper.sd]


def log_evidences(data, t, leave_out=False):
    """Each parent's, by sums over a grid of totals; or that without each of its rows."""
    totals = np.linspace(-5.5, 5.5, 121) * np.hypot(t[2], t[3])
    step = totals[1] - totals[0]
    eta = t[0] + t[1] * data.x.to_numpy()[:, None] + totals
    rows = special.expit((2 * data.y.to_numpy()[:, None] - 1) * eta)
    rows = rows.reshape(data.g.nunique(), data.h.nunique() // data.g.nunique(), -1, len(totals))
    given_parent = step * stats.norm.pdf(totals[:, None], totals, t[3])
    children = rows.prod(2) @ given_parent
    parents = children.prod(1) * step * stats.norm.pdf(totals, 0, t[2])
    if not leave_out:
        return np.log(parents.sum(1))
    without = (rows.prod(2, keepdims=True) / rows) @ given_parent
    return np.log(((parents[:, None] / children)[:, :, None] * without).sum(-1))


@pytest.mark.parametrize("shape", [(1500, 2, 2, (3, 3)), (600, 8, 2, (2, 2))])
def test_fit_and_loo_are_those_of_exact_quadrature(shape):
    data = families(*shape)
    model = fa.Logistic.from_formula("y ~ x + (1 | g) + (1 | h)", data)
    post = fa.fit(model)
    t, sds = estimates(post)
    moves = 0.1 * np.diag(sds)
    scores = (
        np.array([log_evidences(data, t + m) - log_evidences(data, t - m) for m in moves]) / 0.2
    )
    assert abs(np.linalg.solve(scores @ scores.T, scores.sum(1))).max() < 0.3

    exact = log_evidences(data, t)[:, None, None] - log_evidences(data, t, leave_out=True)
    assert fa.loo(model, post).elpd == pytest.approx(exact.sum() - len(t), abs=3)


# By fa.mcmc with ess=3000: the means and sds of the fixed effects and the hyperparameters.
SAMPLED = {
    "(x | g) + (1 | h)": [
        [-2.062, 0.551, 2.88, 1.002, 0.225, 1.977],
        [0.169, 0.087, 0.175, 0.097, 0.114, 0.121],
    ],
    "(1 | top) + (1 | g) + (1 | h)": [
        [-1.933, 0.523, 2.053, 1.727, 1.735],
        [0.178, 0.047, 0.195, 0.145, 0.099],
    ],
}


@pytest.mark.parametrize("terms", SAMPLED)
def test_slopes_and_deeper_nests_have_the_sampler_s_means(terms):
    data = families(500, 4, 3, (2, 2), slope_sd=1).assign(top=lambda rows: rows.g // 2)
    data["y"] = np.where(data.top % 5 == 0, 0, data.y)
    mean, sd = np.array(SAMPLED[terms])
    post = fa.fit(fa.Logistic.from_formula(f"y ~ x + {terms}", data))
    assert abs((estimates(post)[0] - mean) / sd).max() < 0.2


def test_the_order_of_terms_and_rows_and_their_storage_change_nothing():
    data = families(600, 3, 2, (2.5, 2.5))
    mean, sd = estimates(fa.fit(fa.Logistic.from_formula("y ~ x + (1 | g) + (1 | h)", data)))
    lazy = dd.from_pandas(data.sample(frac=1, random_state=0).reset_index(), npartitions=2)
    other = estimates(fa.fit(fa.Logistic.from_formula("y ~ x + (1 | h) + (1 | g)", lazy)))[0]
    assert_allclose((other[[0, 1, 3, 2]] - mean) / sd, 0, atol=0.05)


@pytest.mark.parametrize("axes", [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_the_mean_of_an_exponential_given_a_correlated_vector(axes):
    rng = np.random.default_rng(0)
    correlations = rng.uniform(-0.4, 0.4, (5, *axes))
    rates = rng.uniform(-0.4, 0.4, (5, axes[0]))
    own, other = (hermite_rule(count, 10)[0] for count in axes)
    through = np.einsum("ra,rab->rb", rates, correlations)
    exact = through @ other.T + ((rates**2).sum(1) - (through**2).sum(1))[:, None] / 2
    assert_allclose(log_means_given(rates @ own.T, correlations, 10), exact, atol=1e-4)
