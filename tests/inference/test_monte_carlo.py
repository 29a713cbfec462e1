"""Monte Carlo VI against targets whose best Gaussian is known, or found by quadrature."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.datasets import load_iris

import fastapprox as fa


def gaussian(mean, precision, constant=0.0):
    return fa.Density(
        lambda w: constant - 0.5 * np.einsum("ki,ki->k", (w - mean) @ precision, w - mean),
        np.zeros(len(mean)),
        grad=lambda w: (mean - w) @ precision,
        vectorized=True,
    )


def correlated(dim, rho):
    sd = np.geomspace(0.01, 100, dim)
    return (rho + (1 - rho) * np.eye(dim)) * sd * sd[:, None]


def logistic(X, y, prior_sd):
    signed = X * (2 * y - 1)[:, None]
    return fa.Density(
        lambda w: log_expit(w @ signed.T).sum(axis=1) - 0.5 * (w**2).sum(axis=1) / prior_sd**2,
        np.zeros(X.shape[1]),
        grad=lambda w: expit(-w @ signed.T) @ signed - w / prior_sd**2,
        vectorized=True,
    )


def best_logistic_gaussian(X, y, prior_sd, diagonal):
    """Mean, sd and ELBO, by BFGS on an ELBO that a fine grid makes exact."""
    signed, dim = X * (2 * y - 1)[:, None], X.shape[1]
    free = np.diag_indices(dim) if diagonal else np.tril_indices(dim)
    z = np.linspace(-8, 8, 1601)
    weights = np.exp(-0.5 * z**2) / np.exp(-0.5 * z**2).sum()

    def unpack(x):
        root = np.zeros((dim, dim))
        root[free] = x[dim:]
        return x[:dim], root

    def loss(x):
        mean, root = unpack(x)
        sd = np.linalg.norm(signed @ root, axis=1)
        eta = (signed @ mean)[:, None] + sd[:, None] * z
        value = (log_expit(eta) @ weights).sum() - 0.5 * (x @ x) / prior_sd**2
        value += np.log(np.abs(root.diagonal())).sum() + 0.5 * dim * np.log(2 * np.pi * np.e)
        slope = expit(-eta)
        by_root = (signed.T * (slope @ (z * weights) / sd)) @ signed @ root
        by_root += np.diag(1 / root.diagonal())
        return -value, x / prior_sd**2 - np.append(signed.T @ (slope @ weights), by_root[free])

    result = minimize(loss, np.append(np.zeros(dim), 0.1 * np.eye(dim)[free]), jac=True)
    mean, root = unpack(result.x)
    return mean, np.linalg.norm(root, axis=1), -result.fun


def assert_near(post, mean, sd, elbo, within=0.04):
    assert post.converged
    assert np.abs((post.mean - mean) / sd).max() < within
    assert np.abs(post.sd / sd - 1).max() < within
    assert abs(post.log_evidence - elbo) < 4 * post.log_evidence_se + 0.01


def test_a_gaussian_is_recovered_with_its_exact_log_z():
    cov, mean = correlated(6, 0.9), np.arange(6.0)
    post = fa.vi(gaussian(mean, np.linalg.inv(cov), constant=3.0))
    np.testing.assert_allclose(post.mean, mean, atol=1e-6)
    np.testing.assert_allclose(post.cov, cov, rtol=1e-6)
    assert post.log_evidence == pytest.approx(3 + 0.5 * np.linalg.slogdet(2 * np.pi * cov)[1])
    assert post.log_evidence_se < 1e-6


@pytest.mark.parametrize("dim", [2, 40])
def test_diagonal_fit_to_a_narrow_ridge_has_the_conditional_sds(dim):
    precision, mean = np.linalg.inv(correlated(dim, 0.999)), np.arange(float(dim))
    post = fa.vi(gaussian(mean, precision), covariance="diagonal")
    sd = precision.diagonal() ** -0.5
    assert_near(post, mean, sd, np.log(np.sqrt(2 * np.pi) * sd).sum(), within=1e-3)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("draws", [None, 1, 500])
def test_correlated_logistic_regression(covariance, draws):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 1)) + 0.2 * rng.normal(size=(60, 6))
    y = rng.random(60) < expit(2 * X[:, 0])
    post = fa.vi(logistic(X, y, 3.0), covariance=covariance, draws=draws)
    assert_near(post, *best_logistic_gaussian(X, y, 3.0, covariance == "diagonal"))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_separated_data_where_laplace_is_a_poor_start(covariance):
    X = np.column_stack([np.ones(8), np.linspace(-2, 2, 8)])
    y = X[:, 1] > 0
    post = fa.vi(logistic(X, y, 20.0), covariance=covariance)
    assert_near(post, *best_logistic_gaussian(X, y, 20.0, covariance == "diagonal"), within=0.06)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("shape", [(150, 4), (20, 60)])
def test_draws_and_two_class_softmax_agree_with_deterministic_vi(covariance, shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) + rng.normal(size=(shape[0], 1)) + 3
    y = rng.random(shape[0]) < expit(X[:, 0] - X[:, 1])
    prior = fa.Normal(0, min(2.5, 10 / shape[1] ** 0.5), autoscale=True)
    exact = fa.vi(fa.Logistic(X, y, prior=prior), covariance=covariance)
    for family, draws in [(fa.Logistic, 64), (fa.Softmax, None)]:
        post = fa.vi(family(X, y, prior=prior), covariance=covariance, draws=draws)
        assert_near(post, exact.mean, exact.sd, exact.log_evidence)


@pytest.mark.parametrize("seed", [0, 1])
def test_softmax_with_a_separated_class_is_stationary(seed):
    # Rare draws shape this ELBO. At its maximum, E[gradient] = 0 and E[Hessian] = precision.
    X, y = load_iris(return_X_y=True)
    prior = fa.Gaussian(np.zeros(10), scale=np.full(10, 10.0))
    post = fa.vi(fa.Softmax(X, y, prior=prior), seed=seed)
    assert post.converged
    Z, white = (
        np.column_stack([np.ones(150), X]),
        np.random.default_rng(2).normal(size=(20_000, 10)),
    )
    white = np.vstack([white, -white])
    draws = post.mean + white @ post.scale.T
    logits = np.pad(draws.reshape(-1, 2, 5) @ Z.T, [(0, 0), (1, 0), (0, 0)])
    slopes = softmax(logits, axis=1) - np.eye(3)[y].T
    gradients = ((slopes[:, 1:] @ Z).reshape(-1, 10) + draws / 100) @ post.scale
    assert np.abs(gradients.mean(axis=0)).max() < 0.1
    assert np.abs(np.tril(gradients.T @ white / len(white)) - np.eye(10)).max() < 0.25
    joint = log_softmax(logits, axis=1)[:, y, np.arange(150)].sum(axis=1) + prior.logpdf(draws)
    assert post.log_evidence == pytest.approx(joint.mean() + post.entropy(), abs=0.1)


def test_softmax_learns_its_prior():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    y = (X @ rng.normal(size=(5, 3)) + rng.gumbel(size=(200, 3))).argmax(axis=1)
    (sd,) = fa.vi(fa.Softmax(X, y, prior=fa.LearnedNormal())).hyper.mode
    post = fa.vi(fa.Softmax(X, y, prior=fa.Normal(0, sd)))
    for factor in (0.7, 1.4):
        other = fa.vi(fa.Softmax(X, y, prior=fa.Normal(0, factor * sd)))
        assert other.log_evidence < post.log_evidence - 0.3


def test_a_large_diagonal_fit_takes_linear_memory():
    # For exp(a w - exp(w)) the best Gaussian has variance 1 / a and mean log a - 1 / (2 a).
    dim = 12_000
    a = np.linspace(50, 500, dim)
    model = fa.Density(
        lambda w: w @ a - np.exp(w).sum(axis=1),
        np.full(dim, 4.0),
        grad=lambda w: a - np.exp(w),
        vectorized=True,
    )
    tracemalloc.start()
    post = fa.vi(model, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert post.covariance == "diagonal"
    assert peak < 200e6
    mean = np.log(a) - 0.5 / a
    assert np.abs((post.mean - mean) * np.sqrt(a)).max() < 0.04
    assert np.abs(post.sd * np.sqrt(a) - 1).max() < 0.04


def test_tol_sets_the_error_and_the_stated_se_is_honest():
    model = fa.Density(
        lambda w: 2 * w[:, 0] - np.exp(w[:, 0]), 0.0, grad=lambda w: 2 - np.exp(w), vectorized=True
    )
    mean, sd = np.log(2) - 0.25, np.sqrt(0.5)
    elbo = 2 * mean - 2 + np.log(sd * np.sqrt(2 * np.pi * np.e))
    for tol in (1e-3, 2e-4):
        fits = [fa.vi(model, seed=seed, tol=tol) for seed in range(20)]
        errors = np.array([[(p.mean[0] - mean) / sd, p.sd[0] / sd - 1] for p in fits])
        assert np.sqrt((errors**2).mean(axis=0)).max() < 15 * tol
        scores = [(p.log_evidence - elbo) / p.log_evidence_se for p in fits]
        assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 2


def test_a_density_with_a_kink_and_one_with_no_mode():
    post = fa.vi(fa.Density(lambda w: -abs(w[0] - 1), 0.0))
    sd = np.sqrt(np.pi / 2)
    assert_near(post, 1.0, sd, np.log(sd * np.sqrt(2 * np.pi * np.e)) - 1)

    # Neal's funnel: the best Gaussian has v ~ N(0, 1 / (1/9 + 5/2)), and its mode is at v = -22.5.
    def funnel(w):
        v, x = w[:, 0], w[:, 1:]
        return -(v**2) / 18 - 2.5 * v - 0.5 * (x**2).sum(axis=1) * np.exp(-v)

    post = fa.vi(fa.Density(funnel, np.ones(6), vectorized=True))
    assert post.sd[0] == pytest.approx((1 / 9 + 2.5) ** -0.5, rel=0.04)
    assert abs(post.mean[0]) < 0.15


def test_the_same_seed_gives_the_same_bits():
    model = fa.Density(lambda w: 5 * w[0] - np.exp(w[0]), 0.0)
    first, again, other = (fa.vi(model, seed=seed) for seed in (1, 1, 2))
    assert (first.mean, first.log_evidence) == (again.mean, again.log_evidence)
    assert first.mean != other.mean


def test_max_iter_warns():
    with pytest.warns(fa.ConvergenceWarning):
        post = fa.vi(fa.Density(lambda w: w[0] - np.exp(w[0]), 0.0), max_iter=1)
    assert not post.converged
    assert post.n_iter == 1


def test_a_limited_range_without_bounds_raises():
    with pytest.raises(fa.FitError, match="bounds"):
        fa.vi(fa.Density(lambda w: np.log(w[0]) - w[0], 1.0))


@pytest.mark.parametrize("rest", [lambda b: 0, lambda b: b, np.square, np.exp, log_expit])
def test_an_improper_density_raises(rest):
    with pytest.raises(fa.FitError, match="proper prior"):
        fa.vi(fa.Density(lambda w: rest(w[1]) - w[0] ** 2, [1.0, 1.0]))


def test_too_many_draws_are_refused():
    with pytest.raises(ValueError, match=r"GB.*fewer draws"):
        fa.vi(fa.Density(lambda w: -w @ w, [0.0, 0.0]), draws=10**9)
