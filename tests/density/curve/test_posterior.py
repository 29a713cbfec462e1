"""Priors, VI, checks and predictions, on curves whose posteriors are known exactly."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import fastapprox as fa

X = np.linspace(-1, 2, 40)
Y = 1 + 0.5 * X + 0.3 * np.random.default_rng(0).normal(size=40)
DESIGN = np.column_stack([np.ones(40), X])
MEAN, SD = np.array([0.5, 0.0]), np.array([2.0, 0.05])


def line(x, a, b):
    return a + b * x


def conjugate(noise, sd=SD):
    """The posterior's mean and covariance."""
    cov = np.linalg.inv(DESIGN.T @ DESIGN / noise**2 + np.diag(sd**-2))
    return cov @ (DESIGN.T @ Y / noise**2 + MEAN / sd**2), cov


def log_evidence(noise):
    cov = DESIGN * SD**2 @ DESIGN.T + noise**2 * np.eye(40)
    return stats.multivariate_normal.logpdf(Y, DESIGN @ MEAN, cov)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
@pytest.mark.parametrize(
    "prior",
    [
        fa.Normal(MEAN, SD),
        {"b": fa.Normal(0, 0.05), "a": fa.Normal(0.5, 2)},
        fa.Gaussian(MEAN, scale=SD),
        fa.Normal(MEAN, pd.Series({"b": 0.05, "a": 2.0})),
    ],
)
def test_a_line_with_known_noise_is_conjugate(prior, method):
    model = fa.Curve(line, X, Y, [0, 0], noise_sd=0.3, prior=prior)
    post, (mean, cov) = method(model), conjugate(0.3)
    np.testing.assert_allclose(post.mean, mean, rtol=1e-4)
    np.testing.assert_allclose(post.cov, cov, rtol=1e-3)
    assert post.log_evidence == pytest.approx(log_evidence(0.3), abs=1e-3)
    np.testing.assert_allclose(model.loss_hessian([3, 1]), np.linalg.inv(cov), rtol=1e-5)
    np.testing.assert_allclose(model.loss_gradient(mean + cov[0]), [1, 0], atol=1e-5)
    sd = np.sqrt([1, 5] @ cov @ [1, 5])
    centre = line(5, *mean)
    np.testing.assert_allclose(post.predict(5), [centre], atol=0.07 * sd)
    np.testing.assert_allclose(post.linear_predictor([5])[1], sd, rtol=0.05)
    band = stats.norm.interval(0.9, centre, sd)
    np.testing.assert_allclose(post.predict_band([5, 7], 0.9)[0], band, atol=0.15 * sd)


def test_a_dictionary_leaves_the_rest_flat():
    post = fa.laplace(fa.Curve(line, X, Y, [0, 0], noise_sd=0.3, prior={"b": fa.Normal(0, 0.05)}))
    np.testing.assert_allclose(post.cov, conjugate(0.3, np.array([np.inf, 0.05]))[1], rtol=1e-6)
    assert np.isnan(post.log_evidence)


def test_a_posterior_is_the_next_prior_by_name():
    first = fa.laplace(fa.Curve(line, X[::2], Y[::2], [0, 0], noise_sd=0.3))
    swapped = fa.Curve(
        lambda x, b, a: a + b * x, X[1::2], Y[1::2], [0, 0], noise_sd=0.3, prior=first
    )
    whole, post = fa.laplace(fa.Curve(line, X, Y, [0, 0], noise_sd=0.3)), fa.laplace(swapped)
    np.testing.assert_allclose(post.mean[::-1], whole.mean)
    np.testing.assert_allclose(post.sd[::-1], whole.sd)


def test_a_learned_noise_under_a_prior_maximises_the_evidence():
    model = fa.Curve(line, X, Y, [0, 0], prior=fa.Normal(MEAN, SD))
    post, logs = fa.laplace(model), np.linspace(-2, 0.5, 501)
    curve = np.array([log_evidence(noise) for noise in np.exp(logs)])
    assert np.log(post.hyper.mode[0]) == pytest.approx(logs[curve.argmax()], abs=0.005)
    np.testing.assert_allclose(post.mean, conjugate(post.hyper.mode[0])[0], rtol=1e-3)
    exact = np.log(integrate.trapezoid(np.exp(curve), logs) / np.log(2.0**52))
    assert post.log_evidence == pytest.approx(exact, abs=0.15)
    assert fa.check(model, post).log_evidence == pytest.approx(exact, abs=0.03)


def test_a_learned_noise_under_a_flat_prior_gives_students_t():
    model = fa.Curve(line, X, Y, [0, 0])
    mean, (squares,), *_ = np.linalg.lstsq(DESIGN, Y)
    sd = np.sqrt(np.linalg.inv(DESIGN.T @ DESIGN).diagonal() * squares / 36)
    post = fa.vi(model)
    for found in (post, fa.check(model, post, draws=20_000)):
        assert np.abs((found.mean - mean) / sd).max() < 0.03
        np.testing.assert_allclose(found.sd, sd, rtol=0.02)
    noise = np.sqrt(squares / stats.chi2.ppf([0.95, 0.05], 38))
    np.testing.assert_allclose(post.hyper.interval(0.9)[0], noise, rtol=0.015)
    assert post.hyper.mode[0] == pytest.approx(np.sqrt(squares / 38), rel=0.005)


@pytest.mark.parametrize(
    ("ends", "covariance"),
    [((0.0, np.inf), "full"), ((-np.inf, -1.0), "full"), ((-0.5, 1.0), "diagonal")],
)
def test_vi_beside_a_bound_is_near_the_truncated_normal(ends, covariance):
    centre, sd = Y.mean(), 0.3 / 40**0.5
    bounds = centre + sd * np.array(ends)
    start = [np.clip(0.0, *bounds)]
    post = fa.vi(
        fa.Curve(lambda x, a: a, X, Y, start, noise_sd=0.3, bounds=[bounds]), covariance=covariance
    )
    exact = stats.truncnorm(*ends, centre, sd)
    assert post.names == ["a"] and "A bound is near a" in " ".join(str(post).split())
    assert post.mean[0] == pytest.approx(exact.mean(), abs=0.15 * exact.std())
    assert post.sd[0] == pytest.approx(exact.std(), rel=0.2)


def test_bounds_rescale_the_prior_that_they_cut():
    options = {"noise_sd": 0.3, "prior": fa.Normal(0, 2)}
    whole, half = (
        fa.laplace(fa.Curve(line, X, Y, [1, 1], bounds=bounds, **options))
        for bounds in (None, [(0, None), None])
    )
    assert half.log_evidence - whole.log_evidence == pytest.approx(np.log(2))


def test_check_sees_a_curved_posterior():
    rng, x = np.random.default_rng(0), np.linspace(0.1, 1, 12)
    y = 10 * x / (3 + x) + 0.1 * rng.normal(size=12)
    model = fa.Curve(lambda x, top, half: top * x / (half + x), x, y, [5, 1], noise_sd=0.1)
    assert not fa.check(model, fa.laplace(model)).reliable


def test_mcmc_gives_students_t_and_the_noise():
    post = fa.mcmc(fa.Curve(line, X[::5], Y[::5], [0, 0]), ess=4000)
    mean, (squares,), *_ = np.linalg.lstsq(DESIGN[::5], Y[::5])
    scale = np.sqrt(np.linalg.inv(DESIGN[::5].T @ DESIGN[::5]).diagonal() * squares / 6)
    ends = (post.interval(0.8) - mean[:, None]) / scale[:, None]
    np.testing.assert_allclose(ends, [stats.t.interval(0.8, 6)] * 2, atol=0.13)
    noise = np.sqrt(squares / stats.chi2.ppf([0.9, 0.1], 6))
    np.testing.assert_allclose(post.hyper.interval(0.8)[0], noise, rtol=0.05)


def test_mcmc_keeps_within_a_bound():
    centre, sd = Y.mean(), 0.3 / 40**0.5
    post = fa.mcmc(fa.Curve(lambda x, a: a, X, Y, [5], noise_sd=0.3, bounds=[(centre + sd, None)]))
    exact = stats.truncnorm(1, np.inf, centre, sd)
    np.testing.assert_allclose(post.interval(0.8)[0], exact.interval(0.8), atol=0.2 * exact.std())


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_an_update_on_two_points_goes_on_from_the_earlier_noise(method):
    x = np.arange(42.0)
    y = 1 + x / 2 + np.random.default_rng(0).normal(size=42)
    prior = fa.Normal(0, 10)
    first = method(fa.Curve(line, x[2:], y[2:], [0, 0], prior=prior))
    post = method(fa.Curve(line, x[:2], y[:2], [0, 0], prior=first))
    whole = method(fa.Curve(line, x, y, [0, 0], prior=prior))
    np.testing.assert_allclose(post.hyper.mean, whole.hyper.mean, rtol=0.015)
    np.testing.assert_allclose(post.hyper.sd, whole.hyper.sd, rtol=0.1)
    np.testing.assert_allclose((post.mean - whole.mean) / whole.sd, 0, atol=0.05)
    evidence = first.log_evidence + post.log_evidence
    assert evidence == pytest.approx(whole.log_evidence, abs=0.1)


@pytest.mark.parametrize("noise_sd", [None, 1.0])
def test_points_that_contradict_the_earlier_ones_are_warned_of(noise_sd):
    x = np.arange(40.0)
    y = x + np.random.default_rng(0).normal(size=40)
    first = fa.laplace(fa.Curve(line, x, y, [0, 0], noise_sd=noise_sd))
    with pytest.warns(UserWarning, match="contradict the prior"):
        fa.laplace(fa.Curve(line, x[:5], y[:5] + 100, [0, 0], prior=first))
