"""EP in a mean field, against EP with the full covariance."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse, special

import fastapprox as fa
from fastapprox.glm.mean_field import costs, route, sites


@pytest.fixture
def exactly(monkeypatch):
    """`fit` takes a mean field however small the data, and this gives the full form's answer."""
    monkeypatch.setattr(route, "mended", lambda *_: None)  # which would hide a poor field
    monkeypatch.setattr(costs, "is_small", lambda *_: False)
    monkeypatch.setattr(costs, "is_slow", lambda *_: True)
    monkeypatch.setattr(costs, "has_quick_factor", lambda *_: False)

    def full(model):
        with monkeypatch.context() as patch:
            patch.setattr(costs, "is_slow", lambda *_: False)
            return fa.ep(model)

    return full


def simulate(storage, n=800, p=300):
    """Many slopes that together leave each row's linear predictor uncertain by about 1."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) if storage == "dense" else 1.0 * (rng.random((n, p)) < 0.04)
    eta = X @ rng.normal(size=p)
    eta = 1.5 * (eta - eta.mean()) / eta.std() - 1.5
    return X if storage == "dense" else sparse.csr_array(X), eta, rng


def worst_gap(post, exact, X):
    """In sds: of any coefficient, or of the mean linear predictor."""
    centre = np.append(1, X.mean(0))[None]
    own, other = (each.contrast(centre) for each in (post, exact))
    gaps = np.append((post.mean - exact.mean) / exact.sd, (own.mean - other.mean) / other.sd)
    return abs(gaps).max()


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("family", [fa.Poisson, fa.Probit])
def test_the_scale_means_and_evidence_are_full_ep_s(exactly, storage, family):
    X, eta, rng = simulate(storage)
    y = rng.poisson(np.exp(eta)) if family is fa.Poisson else eta + rng.normal(size=len(eta)) > 0
    model = family(X, y)
    post = fa.fit(model)
    assert (post.method, post.converged) == ("ep", True)
    assert post.hyper.mode == pytest.approx(exactly(family(X, y)).hyper.mode, rel=0.15)
    exact = exactly(family(X, y, prior=post.prior))
    assert worst_gap(post, exact, X) < 0.3
    given_prior = post.log_evidence + model._objective.terms.optimism
    assert given_prior == pytest.approx(exact.log_evidence, abs=0.5)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("counted", ["weights", "trials"])
def test_rows_that_count_for_several(exactly, storage, counted):
    X, eta, rng = simulate(storage)
    counts = rng.integers(0, 4, len(eta))
    y = rng.binomial(counts if counted == "trials" else 1, special.expit(2 * eta))
    options = {counted: counts, "offset": eta / 2}
    model = fa.Logistic(X, y, prior=fa.Normal(0, 0.2 if storage == "dense" else 1), **options)
    post = fa.fit(model)
    assert post.method == "ep"
    assert worst_gap(post, exactly(model), X) < 0.4


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_dask_rows_give_the_same(exactly, storage):
    X, eta, rng = simulate(storage, 400, 150)
    y = rng.poisson(np.exp(eta))
    stored = X if storage == "dense" else sparse.csr_matrix(X)
    lazy = fa.fit(fa.Poisson(da.from_array(stored, (200, -1), asarray=False), y))
    assert lazy.method == "ep"
    assert worst_gap(lazy, fa.fit(fa.Poisson(X, y)), X) < 0.1


def test_vi_takes_over_if_ep_does_not_settle(exactly, monkeypatch):
    X, eta, rng = simulate("dense")
    model = fa.Poisson(X, rng.poisson(np.exp(eta)))
    monkeypatch.setattr(sites.SitePasses, "most_sweeps", 2)
    post = fa.fit(model)
    assert (post.method, post.converged) == ("vi", True)
    assert fa.laplace(model).converged


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_rows_of_zeros_with_no_intercept(exactly, as_features, storage):
    X, eta, rng = simulate(storage, 400, 150)
    X = sparse.diags_array(1.0 * (np.arange(400) > 5)) @ X
    post = fa.fit(fa.Poisson(X, rng.poisson(np.exp(eta + 1)), intercept=False))
    assert (post.method, post.converged) == ("ep", True)


def test_heavily_weighted_rows_settle(exactly):
    X, _, rng = simulate("sparse", 400, 600)
    y = rng.random(400) < 0.5
    post = fa.fit(fa.Logistic(X, y, weights=np.full(400, 100), prior=fa.Normal(0, 3)))
    assert (post.method, post.converged) == ("ep", True)
