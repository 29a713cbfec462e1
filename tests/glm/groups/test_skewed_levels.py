"""With thousands of levels, the posterior is the likelihood's Gaussian, which quadrature gives.

EP's bias then spans many sds, unless its correction is right.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastapprox as fa

pytestmark = pytest.mark.filterwarnings("ignore:The posterior of 'g.* is too skewed")


def panel(levels, size, sd, slope_sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    g = np.arange(levels).repeat(size)
    x = rng.normal(size=len(g))
    own = rng.normal(size=(2, levels))[:, g]
    eta = -1.5 + x / 2 + sd * own[0] + slope_sd * own[1] * x
    latent = eta + rng.logistic(size=len(g))
    counts = rng.poisson(np.exp(eta.clip(max=10)))
    rank = np.digitize(latent, [0, 1])
    return pd.DataFrame({"g": g, "x": x, "y": 1 * (latent > 0), "rank": rank, "k": counts})


NODES = np.linspace(-5, 5, 51)


def logistic(data, t):
    """Each row's log likelihood at each node of its level's effects, and the nodes' log weights."""
    x = data.x.to_numpy()[:, None]
    u, v = NODES, np.zeros(1)
    if len(t) == 4:
        u, v = (each.ravel() for each in np.meshgrid(*[NODES[::2]] * 2))
    eta = t[0] + t[1] * x + t[2] * u + t[-1] * v * x
    return special.log_expit((2 * data.y.to_numpy()[:, None] - 1) * eta), -(u * u + v * v) / 2


def poisson(data, t):
    eta = t[0] + t[1] * data.x.to_numpy()[:, None] + t[2] * NODES
    k = data.k.to_numpy()[:, None]
    return k * eta - np.exp(eta) - special.gammaln(k + 1), -(NODES**2) / 2


def ordinal(data, t):
    eta = t[2] * data.x.to_numpy()[:, None] + t[3] * NODES
    edges = np.r_[-np.inf, t[:2], np.inf]
    rank = data["rank"].to_numpy()[:, None]
    share = special.expit(edges[rank + 1] - eta) - special.expit(edges[rank] - eta)
    return np.log(share), -(NODES**2) / 2


def by_level(oracle, data, t):
    logs, log_weights = oracle(data, t)
    return logs.reshape(data.g.nunique(), -1, logs.shape[1]).sum(1) + log_weights


def estimates(post):
    fixed = np.array(["g[" not in name for name in post.names])
    return np.r_[post.mean[fixed], post.hyper.mean], np.r_[post.sd[fixed], post.hyper.sd]


def step_to_maximum(oracle, data, t, sds):
    """In sds, by the outer product of the levels' scores."""
    moves = 0.1 * np.diag(sds)
    above, below = (
        np.array([special.logsumexp(by_level(oracle, data, point), 1) for point in points])
        for points in (t + moves, t - moves)
    )
    scores = (above - below) / 0.2
    return np.linalg.solve(scores @ scores.T, scores.sum(1))


CASES = {
    "binary": (fa.Logistic, "y ~ x + (1 | g)", logistic, (2000, 4, 2)),
    "ordinal": (fa.Ordinal, "rank ~ x + (1 | g)", ordinal, (2000, 4, 2)),
    "slopes": (fa.Logistic, "y ~ x + (x || g)", logistic, (1000, 6, 1.5, 1.5)),
    "rare counts": (fa.Poisson, "k ~ x + (1 | g)", poisson, (5000, 4, 0.6)),
    "a far step": (fa.Logistic, "y ~ x + (1 | g)", logistic, (10_000, 2, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_is_at_the_exact_maximum(case):
    family, formula, oracle, shape = CASES[case]
    data = panel(*shape)
    post = fa.fit(family.from_formula(formula, data))
    assert abs(step_to_maximum(oracle, data, *estimates(post))).max() < 0.2


WIDE = {
    "wide binary": (fa.Logistic, "y ~ x + (1 | g)", logistic, (1000, 4, 5)),
    "pairs of counts": (fa.Poisson, "k ~ x + (1 | g)", poisson, (2000, 2, 1.3)),
}


@pytest.mark.parametrize("case", ["binary", "ordinal", "slopes", *WIDE])
def test_loo_is_that_of_exact_quadrature(case):
    """Held at their estimates, the parameters flatter the oracle by about a nat each."""
    family, formula, oracle, shape = (CASES | WIDE)[case]
    data = panel(*shape)
    model = family.from_formula(formula, data)
    post = fa.fit(model)
    t = estimates(post)[0]
    levels = by_level(oracle, data, t)[data.g]
    exact = special.logsumexp(levels, 1) - special.logsumexp(levels - oracle(data, t)[0], 1)
    result = fa.loo(model, post)
    assert result.elpd == pytest.approx(exact.sum() - len(t), abs=3)
    assert np.std(result.pointwise - exact) < 0.02


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("case", ["binary", "rare counts"])
def test_a_chain_without_its_rows_ends_at_the_exact_maximum(case, shuffled):
    family, formula, oracle, shape = CASES[case]
    data = panel(*shape)
    rows = data.sample(frac=1, random_state=0) if shuffled else data
    post = None
    for batch in np.array_split(np.arange(len(data)), 3):
        post = fa.fit(family.from_formula(formula, rows.iloc[batch], prior=post)).without_rows()
    assert abs(step_to_maximum(oracle, data, *estimates(post))).max() < 0.3


# By fa.mcmc with ess=3000: the means and sds of the fixed effects and the group sds.
SAMPLED = {
    2000: [[-0.945, 0.555, -1.862, 0.956, 2.795], [0.077, 0.042, 0.087, 0.05, 0.079]],
    300: [[-1.274, 0.502, -1.858, 0.956, 2.978, 1.436], [0.201, 0.13, 0.216, 0.142, 0.176, 0.126]],
}


@pytest.mark.parametrize(("levels", "slope_sd"), [(2000, 0.0), (300, 1.0)])
def test_a_softmax_has_the_sampler_s_means(levels, slope_sd):
    rng = np.random.default_rng(0)
    g = np.arange(levels).repeat(8 if slope_sd else 4)
    x = rng.normal(size=(len(g), 1))
    own = rng.normal(size=(2, levels, 3))[:, g]
    scores = [0, -1, -2] + x * [0, 0.5, 1] + 2 * own[0] + slope_sd * x * own[1]
    data = {"g": g, "x": x[:, 0], "y": (scores + rng.gumbel(size=scores.shape)).argmax(1)}
    formula = "y ~ x + (x || g)" if slope_sd else "y ~ x + (1 | g)"
    mean, sd = np.array(SAMPLED[levels])
    errors = (estimates(fa.fit(fa.Softmax.from_formula(formula, data)))[0] - mean) / sd
    assert abs(errors[:4]).max() < 0.15
    assert abs(errors[4:]).max() < 0.4


def test_loo_with_two_skewed_factors():
    """The reference is from the sampler's draws, with each row's two levels integrated out."""
    rng = np.random.default_rng(14)
    g = np.arange(2400) // 8
    x = rng.normal(size=2400)
    h = rng.integers(300, size=2400)
    eta = x - 2 + 2 * rng.normal(size=300)[g] + 2 * rng.normal(size=300)[h]
    data = {"y": 1 * (eta + rng.logistic(size=2400) > 0), "x": x, "g": g, "h": h}
    model = fa.Logistic.from_formula("y ~ x + (1 | g) + (1 | h)", data)
    assert fa.loo(model, fa.fit(model)).elpd == pytest.approx(-940.1, abs=4)


def test_the_origin_of_a_slope_changes_no_prediction():
    data = panel(150, 6, 2.5, 1.5)
    found = []
    for rows in data, data.assign(x=12 * data.x + 2000):
        post = fa.fit(fa.Logistic.from_formula("y ~ x + (x | g)", rows))
        found.append(post.linear_predictor(rows))
    assert_allclose(found[0], found[1], atol=0.02)


def test_weights_and_trials_stand_for_their_rows():
    data = panel(300, 6, 2.5)
    data["x"] = 1 * (data.x > 0)
    counted = data.groupby(["g", "x", "y"]).size().reset_index(name="n")
    ignored = counted[:5].assign(n=0, x=1e4)
    totals = data.groupby(["g", "x"]).y.agg(y="sum", n="size").reset_index()
    models = [
        fa.Logistic.from_formula("y ~ x + (1 | g)", rows, prior=fa.Normal(0, 2), **options)
        for rows, options in [
            (data, {}),
            (pd.concat([counted, ignored]), {"weights": "n"}),
            (totals, {"trials": "n"}),
        ]
    ]
    posts = [fa.fit(model) for model in models]
    (mean, sd), *others = map(estimates, posts)
    for other, _ in others:
        assert_allclose((other - mean) / sd, 0, atol=0.05)
    assert fa.loo(models[1], posts[1]).elpd == pytest.approx(
        fa.loo(models[0], posts[0]).elpd, abs=1
    )
