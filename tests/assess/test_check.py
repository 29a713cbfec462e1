import arviz
import numpy as np
import pytest

import fastapprox as fa
from fastapprox.assess.pareto import smooth
from tests import real
from tests.oracles import Oracle, assert_close, by_quadrature, simulate


def text(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("spread", [0.1, 1, 3, 20])
@pytest.mark.parametrize("draws", [100, 3600])  # squares: ArviZ 0.x and 1.x round 3√n differently
def test_smoothing_matches_arviz(spread, draws):
    logs = spread * np.random.default_rng(draws).standard_normal(draws) - 1000
    ours, khat = smooth(logs)
    if hasattr(arviz, "psislw"):
        theirs, their_khat = arviz.psislw(logs.copy())
    else:  # ArviZ 1 takes log likelihoods, which have the other sign
        from arviz_stats.base import array_stats

        theirs, their_khat = array_stats.psislw(-logs)
    assert khat == pytest.approx(float(their_khat), abs=1e-8)
    np.testing.assert_allclose(ours - np.logaddexp.reduce(ours), theirs, atol=1e-8)


def test_pima_evidence_is_corrected_to_the_published_one():
    model = real.pima(real.PIMA_M1, 0.01)
    result = fa.check(model, fa.laplace(model))
    assert result.reliable
    assert result.log_evidence == pytest.approx(-257.23, abs=0.03)


def test_nearly_equal_weights_are_reliable_whatever_khat_says():
    model = real.wells()
    post = fa.vi(model)
    results = [fa.check(model, post, seed=seed) for seed in range(4)]
    assert all(result.reliable for result in results)
    assert "weights are nearly" in text(max(results, key=lambda result: result.khat))


def test_laplace_with_many_columns_and_a_wide_prior_is_unreliable():
    model = fa.Logistic(*simulate("Logistic", 330, 130), prior=fa.Normal(0, 10))
    result = fa.check(model, fa.laplace(model))
    assert not result.reliable
    assert str(result).startswith("Poor") and "fa.vi" in str(result)
    assert text(result).endswith("fa.mcmc(model, start=post).") and result.mean_error > 2
    assert "A few draws" in text(result)


def test_a_heavy_tail_is_not_blamed_on_few_draws():
    cauchy = fa.Density(
        lambda w: -np.log1p(w[:, 0] ** 2), 0.0, grad=lambda w: -2 * w / (1 + w * w), vectorized=True
    )
    q = fa.Gaussian([0.0], scale=[[1.5]])
    results = [fa.check(cauchy, q, seed=seed) for seed in range(10)]
    tailed = [text(result) for result in results if not result.reliable and result.ess > 400]
    assert tailed
    assert all("heavy tail" in each and "A few draws" not in each for each in tailed)


def test_correction_reaches_the_exact_posterior():
    X, y = simulate("Logistic", 25, 1, signal=8)
    truth = by_quadrature(Oracle("Logistic", X, y, 2.0))
    model = fa.Logistic(X, y, prior=fa.Normal(0, 2))
    post = fa.laplace(model)
    result = fa.check(model, post, draws=100_000)
    assert np.max(np.abs(post.mean - truth.mean) / truth.sd) > 0.1
    assert_close(result, truth, 0.03, 0.01)
    ends = np.quantile(truth.points, [0.1, 0.9], 0, weights=truth.weights, method="inverted_cdf")
    assert np.all(np.abs(result.interval(0.8) - ends.T) < 0.08 * truth.sd[:, None])
    assert np.all(np.abs(result.sample(20_000, seed=0).mean(0) - truth.mean) < 0.05 * truth.sd)


def test_an_exact_approximation_has_equal_weights():
    model = fa.Density(lambda w: -0.5 * (w**2).sum(-1), np.zeros(3), vectorized=True)
    result = fa.check(model, fa.Gaussian(np.zeros(3), scale=1))
    assert result.reliable and result.ess == pytest.approx(4000)
    assert result.log_evidence == pytest.approx(1.5 * np.log(2 * np.pi))


def test_a_diagonal_fit_is_steered_to_a_full_one():
    model = fa.Logistic(*simulate("Logistic", 500, 10, correlation=0.98))
    assert 'covariance="full"' in str(fa.check(model, fa.vi(model, covariance="diagonal")))


def test_too_many_draws_are_refused_at_once():
    model = real.wells()
    with pytest.raises(ValueError, match="GB"):
        fa.check(model, fa.laplace(model), draws=10**10)
