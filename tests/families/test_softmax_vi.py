"""VI with over two classes, against Gauss-Hermite quadrature on a product grid."""

import itertools

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.datasets import load_digits

import fastapprox as fa
from fastapprox.design.blocks import read_block
from fastapprox.design.curvature import as_sites, site_variances, weigh
from fastapprox.families.softmax import Multinomial
from fastapprox.glm.fitting import vi
from fastapprox.glm.likelihoods.family import Responses
from tests.oracles import Oracle, assert_close, assert_same, simulate


def expected(mean, cov, y, nodes=24):
    """Each row's loss, gradient and Hessian, averaged over its linear predictors."""
    m, (x, w) = mean.shape[1], np.polynomial.hermite_e.hermegauss(nodes)
    grid, weights = (np.array(list(itertools.product(v, repeat=m))) for v in (x, w / w.sum()))
    values, vectors = np.linalg.eigh(cov)
    eta = mean[..., None] + vectors * np.sqrt(values.clip(0))[:, None] @ grid.T
    logs, weights = special.log_softmax(np.insert(eta, 0, 0, 1), 1), weights.prod(1)
    p = np.exp(logs[:, 1:])
    hessian = (p @ weights)[..., None] * np.eye(m) - p * weights @ p.mT
    return -logs[np.arange(len(y)), y] @ weights, p @ weights - np.eye(m + 1)[y, 1:], hessian


def optimum(oracle, diagonal):
    """Damped natural-gradient steps."""
    theta, design = oracle._mode(), np.array([np.kron(np.eye(oracle.m), z) for z in oracle.Z])
    precision = oracle.derivatives(theta)[2]
    nodes = 10 + 1200 // len(design)  # fewer rows are wider
    for _ in range(300):
        cov = np.diag(1 / np.diag(precision)) if diagonal else np.linalg.inv(precision)
        loss, slope, hessian = expected(design @ theta, design @ cov @ design.mT, oracle.y, nodes)
        target = oracle.prior + (design.mT @ hessian @ design).sum(0)
        step = np.linalg.solve(target, np.tensordot(slope, design, 2) + oracle.prior @ theta)
        if step @ target @ step < 1e-9 and np.allclose(target, precision, 1e-4, 1e-4):
            prior = oracle.prior_loss(theta) + np.sum(oracle.prior * cov) / 2
            entropy = np.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2
            return oracle._answer(theta, cov, entropy - prior - loss.sum())
        theta, precision = theta - 0.7 * step, 0.3 * precision + 0.7 * target
    raise AssertionError("the oracle did not converge")


def five_classes(n=120, d=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return X, (2 * X @ rng.normal(size=(d, 5)) + rng.gumbel(size=(n, 5))).argmax(1)


@pytest.mark.parametrize("m", [2, 3])
def test_the_kernel_averages_rows_of_every_width_and_rank(m):
    rng, n = np.random.default_rng(m), 40
    roots = rng.normal(size=(n, m, m)) * np.geomspace(0.01, 1, n)[:, None, None]
    roots[0], roots[1::5, :, 1:], roots[2::5, 0] = 0, 0, 0
    mean, cov, y = 2 * rng.normal(size=(n, m)), roots @ roots.mT, rng.integers(m + 1, size=n)
    mean[3, 0], weight, slopes = 900, np.arange(1.0, n + 1) % 3, np.zeros((n + 1, m))
    loss, tau = Multinomial(m, level=2).on_average(
        read_block(np.eye(n)), mean, site_variances(cov), Responses(1.0 * y, weight), slopes
    )
    losses, slope, hessian = expected(mean, cov, y)
    assert loss == pytest.approx(losses @ weight, abs=5e-3)
    np.testing.assert_allclose(slopes[1:], slope * weight[:, None], atol=3e-3)
    matrices = weigh(tau, np.tile(np.eye(m).ravel(), (n, 1))).reshape(n, m, m)
    np.testing.assert_allclose(matrices, hessian * weight[:, None, None], atol=3e-3)


def test_sites_for_pairs_hold_the_curvature_at_a_point():
    rng = np.random.default_rng(0)
    tau, products = rng.random((7, 5)), rng.normal(size=(7, 8))
    np.testing.assert_allclose(weigh(as_sites(tau), products.copy()), weigh(tau, products))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("shape", [(1500, 2), (60, 3), (12, 25)])
def test_the_fit_is_the_optimum(shape, covariance):
    X, y = simulate("Softmax", *shape, signal=2)
    post = fa.vi(fa.Softmax(X, y, prior=fa.Normal()), covariance=covariance)
    best = optimum(Oracle("Softmax", X, y), covariance == "diagonal")
    assert post.converged
    assert_close(post, best, 0.02, 4 * post.log_evidence_se + 1e-3)


def test_a_smaller_tol_takes_more_points():
    X, y = simulate("Softmax", 60, 3, signal=3)
    post = fa.vi(fa.Softmax(X, y, prior=fa.Normal()), tol=1e-5)
    assert_close(post, optimum(Oracle("Softmax", X, y), False), 5e-4, 5e-4)


def test_the_elbo_is_honest_and_no_lower_than_monte_carlo_finds():
    model = fa.Softmax(*five_classes(), prior=fa.Normal(0, 3))
    post, sampled = fa.vi(model), fa.vi(model, draws=64, seed=0)
    ours, theirs = (fa.elbo(model, q, draws=40_000, seed=1) for q in (post, sampled))
    assert abs(post.log_evidence - ours.value) < 4 * np.hypot(ours.se, post.log_evidence_se)
    assert ours.value > theirs.value - 3 * np.hypot(ours.se, theirs.se)
    assert "Quadrature error" in str(post) and "Monte Carlo error" in str(sampled)


def test_the_order_of_the_classes_is_within_the_error():
    (X, y), order = five_classes(), [3, 0, 4, 2, 1]
    prior = fa.Normal(0, 3)
    first, second = (fa.vi(fa.Softmax(X, y, prior=prior, classes=c)) for c in (None, order))
    error = np.hypot(first.log_evidence_se, second.log_evidence_se)
    assert abs(first.log_evidence - second.log_evidence) < 4 * error
    np.testing.assert_allclose(first.predict(X)[:, order], second.predict(X), atol=0.01)


def test_weights_repeat_rows_and_storage_changes_nothing():
    (X, y), weights = five_classes(), np.arange(120) % 3
    repeated = fa.vi(fa.Softmax(X.repeat(weights, 0), y.repeat(weights), prior=fa.Normal()))
    for stored in (X, sparse.csr_array(X)):
        assert_same(fa.vi(fa.Softmax(stored, y, prior=fa.Normal(), weights=weights)), repeated)


def test_the_sparse_form_serves():
    rng = np.random.default_rng(0)
    X, y = sparse.eye_array(250).tocsr()[rng.integers(250, size=700)], rng.integers(3, size=700)
    post, dense = (fa.vi(fa.Softmax(x, y, prior=fa.Normal())) for x in (X, X.toarray()))
    assert type(post._form) is not type(dense._form)
    assert_same(post, dense)


def test_too_many_sites_leave_it_to_monte_carlo(monkeypatch):
    monkeypatch.setattr(vi, "_MOST_SITES", 100)
    assert "Monte Carlo error" in str(fa.vi(fa.Softmax(*simulate("Softmax", 60, 2))))


def test_monte_carlo_finishes_sweeps_that_do_not_settle(monkeypatch):
    monkeypatch.setattr(vi, "_SWEEPS_A_LEVEL", 1)
    X, y = simulate("Softmax", 60, 3, signal=2)
    post = fa.vi(fa.Softmax(X, y, prior=fa.Normal()), seed=0)
    assert post.converged and "Monte Carlo error" in str(post)
    assert_close(post, optimum(Oracle("Softmax", X, y), False), 0.06, 0.1)


def test_pairs_of_little_weight_do_not_hold_up_the_sweeps():
    X, y = load_digits(n_class=6, return_X_y=True)
    assert fa.vi(fa.Softmax(X[:150, ::2], y[:150], prior=fa.Normal()), max_iter=25).converged
