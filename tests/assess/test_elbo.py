import numpy as np
import pytest
from scipy import sparse, stats

import fastapprox as fa
from tests.oracles import Oracle, by_quadrature, simulate

X, Y = simulate("Logistic", 60, 2)
MODEL, ORACLE = fa.Logistic(X, Y, prior=fa.Normal()), Oracle("Logistic", X, Y)
MEAN = np.array([0.3, -0.2, 0.5])
ROOT = np.array([[0.5, 0, 0], [0.2, 0.3, 0], [-0.1, 0.1, 0.4]])


def exact(mean, scale):
    return ORACLE.elbo(mean, scale @ scale.T if scale.ndim == 2 else np.diag(scale**2))


def differences(function, at, free):
    out = np.zeros(at.shape)
    for index in zip(*np.nonzero(free), strict=True):
        step = np.zeros(at.shape)
        step[index] = 1e-5
        out[index] = (function(at + step) - function(at - step)) / 2e-5
    return out


@pytest.mark.parametrize("scale", [ROOT, ROOT.diagonal()], ids=["full", "diagonal"])
def test_value_and_gradient_are_unbiased_even_with_few_draws(scale):
    q = fa.Gaussian(MEAN, scale=scale)
    runs = [fa.elbo(MODEL, q, draws=3, seed=seed, gradient=True) for seed in range(2000)]
    expected = {
        "value": exact(MEAN, scale),
        "grad_mean": differences(lambda m: exact(m, scale), MEAN, MEAN),
        "grad_scale": differences(lambda s: exact(MEAN, s), scale, scale),
    }
    for name, truth in expected.items():
        values = np.array([getattr(run, name) for run in runs])
        assert np.all(np.abs(values.mean(0) - truth) <= 4 * stats.sem(values)), name


def test_se_matches_the_spread_over_seeds():
    runs = [fa.elbo(MODEL, fa.Gaussian(MEAN, scale=ROOT), draws=200, seed=s) for s in range(400)]
    spread = np.std([run.value for run in runs])
    assert np.mean([run.se for run in runs]) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("covariance", ["full", "diagonal", "implicit"])
@pytest.mark.parametrize("shape", [(300, 6), (20, 50)])
def test_it_agrees_with_the_deterministic_elbo(covariance, shape):
    X, y = simulate("Logistic", *shape)
    model = fa.Logistic(sparse.csr_array(X), y)
    post = fa.vi(model, covariance=covariance)
    result = fa.elbo(model, post, draws=2500, gradient=True)
    assert abs(result.value - post.log_evidence) < 4 * np.hypot(result.se, post.log_evidence_se)
    assert result.grad_scale.shape == post.scale.shape
    assert result.value == fa.elbo(model, post, draws=2500).value


def test_log_evidence_is_elbo_plus_kl():
    X, y = simulate("Logistic", 25, 1, signal=8)
    truth = by_quadrature(Oracle("Logistic", X, y, 2.0))
    model = fa.Logistic(X, y, prior=fa.Normal(0, 2))
    post = fa.vi(model)
    log_q, log_p = post.logpdf(truth.points), np.log(truth.weights / truth.cell + 1e-300)
    kl = truth.cell * np.exp(log_q) @ (log_q - log_p)
    assert post.log_evidence + kl == pytest.approx(truth.log_evidence, abs=1e-4)
    assert fa.check(model, post, draws=40_000).kl == pytest.approx(kl, abs=0.006)


def test_a_flat_prior_has_a_gradient_but_no_value():
    result = fa.elbo(
        fa.Logistic(X, Y, prior=fa.Flat()), fa.Gaussian(MEAN, scale=0.1), gradient=True
    )
    assert np.isnan(result.value) and np.isfinite(result.grad_mean).all()


def test_refusals():
    with pytest.raises(ValueError, match="q has 1 entries"):
        fa.elbo(MODEL, fa.Gaussian([0], scale=1))
    with pytest.raises(TypeError, match="q must be"):
        fa.elbo(MODEL, MEAN)
    with pytest.raises(ValueError, match="draws"):
        fa.elbo(MODEL, fa.Gaussian(MEAN, scale=1), draws=0)
