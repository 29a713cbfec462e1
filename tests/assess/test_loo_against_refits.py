"""Where one Gaussian cannot show what a row does, `loo` still agrees with leaving it out."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fastapprox as fa


def test_a_herd_s_one_outbreak_is_left_out_of_the_group_sd_too():
    counts = np.array([[9, 1], [1, 2], [2, 1], [3, 2], [1, 1], [8, 7], [0, 2], [2, 2]])
    data = pd.DataFrame({"y": counts.ravel(), "g": np.arange(8).repeat(2)})
    priors = {"intercept_prior": fa.Normal(0, 3), "group_prior": fa.GroupPrior(1)}
    model = fa.Logistic.from_formula("y ~ (1 | g)", data, trials=20, **priors)

    a, sd = np.reshape(np.meshgrid(np.linspace(-5, 1, 41), np.linspace(0.04, 3.96, 50)), (2, -1))
    z = np.linspace(-5, 5, 61)
    rows = stats.binom.pmf(counts[..., None, None], 20, special.expit(a + sd * z[:, None]))
    normal = special.softmax(-(z**2) / 2)
    both = normal @ rows.prod(1)
    posterior = special.softmax(np.log(both).sum(0) - a**2 / 18 - sd)
    exact = -np.log((normal @ rows[:, ::-1] / both[:, None]) @ posterior).ravel()

    found = fa.loo(model, fa.fit(model))
    assert found.elpd == pytest.approx(exact.sum(), abs=0.4)
    assert np.allclose(found.pointwise, exact, rtol=0.08)


def test_vi_does_not_flatter_several_classes_on_few_rows():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((24, 3))
    y = np.arange(24) % 3
    priors = {"prior": fa.Normal(0, 2.5), "intercept_prior": fa.Normal(0, 2.5)}
    model = fa.Softmax(X, y, **priors)
    post = fa.fit(model)
    assert post.method == "vi"

    # Importance sampling from a far wider distribution serves every left-out posterior.
    proposal = stats.multivariate_t(post.mean, 1.5 * post.cov, df=6, seed=0)
    draws = proposal.rvs(40_000)
    blocks = draws.reshape(-1, 2, 4)
    scores = np.insert(blocks[..., :1] + blocks[..., 1:] @ X.T, 0, 0, axis=1)
    rows = special.log_softmax(scores, axis=1)[:, y, np.arange(24)]
    logs = -model._objective.at_draws(model._objective.centring.from_user(draws.T).T, False)[0]
    weights = special.log_softmax(logs - proposal.logpdf(draws))
    exact = -special.logsumexp(weights[:, None] - rows, axis=0).sum()
    assert fa.loo(model, post).elpd == pytest.approx(exact, abs=0.4)
