"""An update of a group model with no rows kept is sampled and assessed as one fit would be."""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa

pytestmark = pytest.mark.filterwarnings("ignore:.*(is biased|too skewed)")


def table(sd):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(15, size=300), "x": rng.normal(size=300)})
    eta = 0.5 * data.x + rng.normal(0, sd, 15)[data.g]
    return data.assign(
        Linear=eta + rng.normal(size=300),
        Gamma=rng.gamma(3, np.exp(eta) / 3),
        Poisson=rng.poisson(np.exp(eta)),
        NegativeBinomial=rng.poisson(rng.gamma(2, np.exp(2 + eta) / 2)),
        Ordinal=np.digitize(eta + rng.logistic(size=300), [-1, 1]),
    )


def update_and_whole(family, data, keep=1.0):
    build, formula = getattr(fa, family).from_formula, f"{family} ~ x + (1 | g)"
    first = fa.fit(build(formula, data[:200])).without_rows().forget(keep)
    weights = np.where(np.arange(300) < 200, keep, 1.0)
    return build(formula, data[200:], prior=first), build(formula, data, weights=weights)


@pytest.mark.parametrize("keep", [1.0, 0.5])
@pytest.mark.parametrize("family", ["Linear", "Gamma", "Poisson", "NegativeBinomial", "Ordinal"])
def test_the_chains_draw_the_group_sd_too(family, keep):
    # An sd near zero is the most uncertain. Held at its mean, it left the levels 25% too narrow.
    update, whole = update_and_whole(family, table(0.1), keep)
    sample, expected = fa.mcmc(update, ess=3000), fa.mcmc(whole, ess=3000)
    assert sample.converged
    assert_allclose((sample.mean - expected.mean) / expected.sd, 0, atol=0.2)
    assert_allclose(sample.sd, expected.sd, rtol=0.12)
    assert_allclose((sample.hyper.mean - expected.hyper.mean) / expected.hyper.sd, 0, atol=0.25)
    new = {"x": [0.0], "g": [-1]}
    assert_allclose(sample.linear_predictor(new)[1], expected.linear_predictor(new)[1], rtol=0.12)


@pytest.mark.parametrize("family", ["Linear", "Gamma"])
def test_check_does_not_fault_a_good_update(family):
    update, _ = update_and_whole(family, table(0.1))
    found = fa.check(update, fa.fit(update))
    assert found.sd_error < 0.1
    assert found.mean_error < 0.1


@pytest.mark.parametrize("family", ["Gamma", "Poisson"])
def test_the_elbo_is_that_of_the_batch(family):
    update, _ = update_and_whole(family, table(0.5))
    post = fa.fit(update)
    assert fa.elbo(update, post).value == pytest.approx(post.log_evidence, abs=1)


def test_the_levels_rows_do_not_hide_overdispersion():
    data = table(0.5).assign(Poisson=lambda frame: frame.NegativeBinomial)
    update, _ = update_and_whole("Poisson", data)
    post = fa.fit(update)
    mean, y = post.predict(data[200:]), data.Poisson[200:]
    expected = 1 + ((y - mean) ** 2 - y).sum() / mean.sum()
    for result in post, fa.loo(update, post), fa.mcmc(update, ess=200):
        ratio = re.search(r"variance\sis\s([\d.]+)\stimes", str(result))
        assert float(ratio[1]) == pytest.approx(expected, rel=0.1)


@pytest.mark.filterwarnings("ignore:This update")
@pytest.mark.parametrize("seed", [3, 8])
def test_loo_takes_a_probit_update_for_its_own(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=200), "g": rng.integers(20, size=200)})
    data["y"] = 0.3 * data.x + rng.normal(0, 0.4, 20)[data.g] - 1.5 > rng.normal(size=200)
    build = partial(fa.Probit.from_formula, "y ~ x + (1 | g)", classes=[False, True])
    first = fa.fit(build(data[:100]))
    with_rows, without = (build(data[100:], prior=each) for each in (first, first.without_rows()))
    expected = fa.loo(with_rows, fa.fit(with_rows))
    assert fa.loo(without, fa.fit(without)).elpd == pytest.approx(expected.elpd, abs=1.5)


@pytest.mark.parametrize("family", ["Linear", "Gamma", "Poisson"])
def test_loo_of_an_update_allows_for_what_each_row_says_of_the_sds(family):
    data = table(0.3)[:80].copy()
    data.loc[79, family] = 3 * data[family].max()
    build = partial(getattr(fa, family).from_formula, f"{family} ~ x + (1 | g)")
    first = fa.fit(build(data[:40]))
    with_rows, without = (build(data[40:], prior=each) for each in (first, first.without_rows()))
    with warnings.catch_warnings(action="ignore"):
        expected = fa.loo(with_rows, fa.fit(with_rows))
        assert fa.loo(without, fa.fit(without)).elpd == pytest.approx(expected.elpd, abs=1)


def test_draws_as_a_prior_are_refused_with_the_remedy():
    sample = fa.mcmc(fa.Logistic([1, 2, 3, 4], [0, 1, 0, 1]), ess=100)
    with pytest.raises(TypeError, match=r"draws of fa\.mcmc\. Pass the result of fa\.fit"):
        fa.Logistic([1, 2], [0, 1], prior=sample)
