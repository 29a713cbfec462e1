"""The default prior learns its scale where the data cannot pin each coefficient."""

import numpy as np
import pytest

import fastapprox as fa

RESPONSES = {
    fa.Logistic: lambda eta, rng: eta + rng.logistic(size=len(eta)) > 0,
    fa.Probit: lambda eta, rng: eta + rng.normal(size=len(eta)) > 0,
    fa.Linear: lambda eta, rng: eta + rng.normal(size=len(eta)),
    fa.Poisson: lambda eta, rng: rng.poisson(np.exp(eta)),
    fa.NegativeBinomial: lambda eta, rng: rng.poisson(np.exp(eta) * rng.gamma(5, 0.2, len(eta))),
    fa.Gamma: lambda eta, rng: np.exp(eta) * rng.gamma(5, 0.2, len(eta)),
    fa.Ordinal: lambda eta, rng: np.digitize(eta + rng.logistic(size=len(eta)), [-1, 1]),
}


def simulate(kind, n, d, sd):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return X, RESPONSES[kind](X @ rng.normal(0, sd, d), rng)


@pytest.mark.parametrize("kind", RESPONSES)
def test_every_family_finds_the_slopes_sd(kind):
    post = fa.laplace(kind(*simulate(kind, 1200, 400, 0.08)))
    assert post.hyper.names[0] == "sd(slopes)"
    assert np.median(post.prior.sd) == pytest.approx(0.08, rel=0.3)
    assert "shrinks them together" in str(post)


@pytest.mark.parametrize(("n", "d"), [(30, 20), (400, 40), (3000, 150)])
def test_few_columns_or_many_rows_learn_nothing(n, d):
    assert not len(fa.laplace(fa.Logistic(*simulate(fa.Logistic, n, d, 0.1))).hyper)


def test_the_prior_has_no_jump_as_columns_are_added():
    X, y = simulate(fa.Logistic, 100, 150, 0.02)
    widths = range(8, 46)
    sds = np.array([fa.laplace(fa.Logistic(X[:, :d], y)).prior.sd[0] for d in widths])
    assert np.abs(np.diff(np.log(sds)) / np.diff(np.log(widths))).max() < 6
    assert sds[-1] < sds[0] / 10


@pytest.mark.parametrize("d", [30, 45, 60])
def test_tens_of_weak_columns_on_few_rows_predict_about_as_well_as_a_constant(d):
    X, y = simulate(fa.Logistic, 3100, d, d**-0.5)
    post = fa.fit(fa.Logistic(X[:100], y[:100]))
    assert -post.log_predictive(X[100:], y[100:]).mean() < np.log(2) + 0.03


@pytest.mark.parametrize("kind", [fa.Linear, fa.Poisson])
def test_one_clear_slope_among_tens_of_columns_keeps_its_size(kind):
    X = simulate(kind, 150, 50, 0)[0]
    post = fa.fit(kind(X, RESPONSES[kind](X[:, 0] - 1, np.random.default_rng(1))))
    assert abs(post.mean[1] - 1) < 2.5 * post.sd[1]


def test_intervals_do_not_collapse_when_no_column_matters():
    X, y = simulate(fa.Logistic, 300, 150, 0)
    post = fa.fit(fa.Logistic(X, y))
    assert 0.01 < np.median(post.sd) < 0.1


def test_the_units_of_columns_still_change_nothing():
    X, y = simulate(fa.Logistic, 300, 150, 0.2)
    moved = X * np.geomspace(1e-3, 1e3, 150) + 7
    plain = fa.fit(fa.Logistic(X, y)).predict(X)
    assert fa.fit(fa.Logistic(moved, y)).predict(moved) == pytest.approx(plain, abs=0.005)


def test_the_loss_is_least_at_laplaces_mean():
    model = fa.Logistic(*simulate(fa.Logistic, 300, 150, 0.2))
    post = fa.laplace(model)
    assert np.abs(model.loss_gradient(post.mean) * post.sd).max() < 0.01
