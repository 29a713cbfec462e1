"""A new kind of learned term is its matrices and weights, and then serves every use."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import fastapprox as fa
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.kernels.hyper.scoring import BETA
from fastapprox.priors.hyperparameters import Hyperparameter, Scale
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.matrices import Matrices
from fastapprox.priors.prior import Prior
from fastapprox.priors.terms import Fixed, Moments


@dataclass(frozen=True, eq=False)
class AR1(LearnedTerm):
    @cached_property
    def matrices(self):
        """The identity, the same without its ends, and ones beside the diagonal."""
        t = np.arange(len(self.positions))
        i, j = np.r_[t, t[1:-1], t[1:]], np.r_[t, t[1:-1], t[:-1]]
        owners = np.repeat([0, 1, 2], [len(t), len(t) - 2, len(t) - 1])
        return Matrices(3, len(t), Entries(i, j, np.ones(len(i))), owners)

    def weights(self, values):
        variance, rho = np.exp(2 * values[..., 0]), np.tanh(values[..., 1])
        step = variance * (1 - rho**2)
        log_det = -np.log(variance) - (len(self.positions) - 1) * np.log(step)
        return np.stack([1 / step, rho**2 / step, -rho / step], -1), log_det

    def natural(self, values):
        return np.stack([np.exp(values[..., 0]), np.tanh(values[..., 1])], -1)

    def unconstrained(self, natural):
        return np.stack([np.log(natural[..., 0]), np.arctanh(natural[..., 1])], -1)


TIMES = 30
HYPERPARAMETERS = Scale.around("sd", 1.0, 1.0), Hyperparameter("rho", 0, -5, 5, 2.0, density=BETA)
PRIOR = Prior(
    (Fixed(np.arange(1), np.zeros(1), np.ones(1)), AR1(1 + np.arange(TIMES), HYPERPARAMETERS))
)
X = np.eye(TIMES)[np.arange(TIMES - 2).repeat(3)]  # the last two times are forecast
LATEST = np.eye(TIMES)[-3:]
Z = np.c_[np.ones(len(X)), X - X.mean(0)]


def covariance(sd, rho):
    """Of the intercept at the columns' means, and the series."""
    out = np.eye(1 + TIMES)
    out[1:, 1:] = sd**2 * rho ** abs(np.subtract.outer(np.arange(TIMES), np.arange(TIMES)))
    return out


RNG = np.random.default_rng(1)
SERIES = np.linalg.cholesky(covariance(0.8, 0.6))[1:] @ RNG.standard_normal(1 + TIMES)
Y = RNG.poisson(np.exp(1.5 + X @ SERIES))


def model(matrix=X):
    made = fa.Poisson(matrix, Y, prior=fa.Normal(), intercept_prior=fa.Normal())
    made._fitter.objective = made._objective.under(PRIOR)
    return made


def log_joint(points, values):
    sd, rho = np.exp(values[0]), np.tanh(values[1])
    log_hyperprior = (
        values[0] - sd + stats.beta.logpdf((1 + rho) / 2, 2, 2) + np.log((1 - rho**2) / 2)
    )
    eta = points @ Z.T
    log_likelihood = (Y * eta - np.exp(eta) - special.gammaln(Y + 1)).sum(-1)
    root = np.linalg.cholesky(covariance(sd, rho))
    white = points @ np.linalg.inv(root).T
    log_prior = -(white**2).sum(-1) / 2 - np.log(root.diagonal()).sum()
    return log_likelihood + log_prior + log_hyperprior


def laplace_given(values):
    """The mode, and a root of the covariance."""
    precision = np.linalg.inv(covariance(np.exp(values[0]), np.tanh(values[1])))
    w = np.linalg.solve(Z.T @ Z + precision, Z.T @ np.log(Y + 0.5))
    for _ in range(8):
        rate = np.exp(Z @ w)
        hessian = Z.T * rate @ Z + precision
        w += np.linalg.solve(hessian, Z.T @ (Y - rate) - precision @ w)
    return w, np.linalg.cholesky(np.linalg.inv(hessian))


@cache
def exact():
    """Means and sds, and the log evidence. They are the series', the hyperparameters', and those
    of the linear predictors at the last three times.

    By a grid over the hyperparameters, and importance sampling at each of its points.
    """
    rng = np.random.default_rng(0)
    draws, logs = [], []
    for values in product(np.arange(-1.4, 1.3, 0.15), np.arange(-0.6, 2.7, 0.2)):
        mode, root = laplace_given(values)
        white = rng.standard_normal((150, len(mode)))
        white = np.r_[white, -white]
        points = mode + white @ root.T
        log_proposal = -(white**2).sum(1) / 2 - np.log(root.diagonal()).sum()
        logs.append(log_joint(points, values) - log_proposal)
        natural = np.tile([np.exp(values[0]), np.tanh(values[1])], (len(white), 1))
        latest = points[:, :1] + points[:, 1:] @ (LATEST - X.mean(0)).T
        draws.append(np.c_[points[:, 1:], natural, latest])
    draws, logs = np.vstack(draws), np.concatenate(logs)
    weights = special.softmax(logs)
    mean = weights @ draws
    log_evidence = special.logsumexp(logs) + np.log(0.15 * 0.2 / 300)
    return mean, np.sqrt(weights @ (draws - mean) ** 2), log_evidence


def assert_near_exact(post, error):
    mean, sd, _ = exact()
    eta, eta_sd = post.linear_predictor(LATEST)
    assert_allclose((np.r_[post.mean[1:], post.hyper.mean, eta] - mean) / sd, 0, atol=error)
    assert_allclose(np.r_[post.sd[1:], post.hyper.sd, eta_sd], sd, rtol=error)


@pytest.mark.parametrize("predictors", [1, 3])
def test_the_score_is_that_of_a_linear_models_evidence(predictors):
    rng = np.random.default_rng(0)
    dim = predictors * (1 + TIMES)
    design, values = rng.normal(size=(dim, dim)) / 4, np.array([-0.2, 0.7])

    def prior(values):
        return np.kron(coupling(predictors), covariance(np.exp(values[0]), np.tanh(values[1])))

    def marginal(values):
        return design @ prior(values) @ design.T + np.eye(dim)

    y = np.linalg.cholesky(marginal(values)) @ rng.standard_normal(dim)
    form = Dense.from_precision(np.linalg.inv(prior(values)) + design.T @ design)
    mean = form.solve(design.T @ y)
    score = PRIOR.score(values, Moments(mean, form, mean, predictors, dim))

    inverse = np.linalg.inv(marginal(values))
    changes = [(marginal(values + h) - marginal(values - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    moves = np.array(changes) @ inverse @ y
    gradient = (moves @ inverse @ y - np.einsum("kij,ij", changes, inverse)) / 2
    assert_allclose(score.gradient, gradient, atol=1e-6)
    assert_allclose(
        np.diag(score.information) + score.coupling, moves @ inverse @ moves.T / 2, 1e-6
    )


@pytest.mark.parametrize("matrix", [X, sparse.csr_array(X)])
def test_laplace_finds_the_mode_of_its_evidence(matrix, monkeypatch):
    monkeypatch.setattr("fastapprox.glm.solvers.choice._SPARSE_OVERHEAD", -1e9)

    def loss(values):
        mode, root = laplace_given(values)
        return -log_joint(mode, values) - np.log(root.diagonal()).sum()

    best = optimize.minimize(loss, [0.0, 0.0]).x
    post = fa.laplace(model(matrix))
    assert_allclose(post.hyper.mode, [np.exp(best[0]), np.tanh(best[1])], atol=0.003)
    assert post.log_evidence == pytest.approx(exact()[2], abs=0.3)


def test_ep_and_check():
    post = fa.ep(model())
    assert_near_exact(post, 0.1)
    assert post.log_evidence == pytest.approx(exact()[2], abs=0.1)
    assert fa.check(model(), post, seed=0).mean_error < 0.1


def test_mcmc():
    assert_near_exact(fa.mcmc(model(), seed=0), 0.15)


def test_a_saved_fit_returns_to_its_prior_and_passes_it_on(tmp_path):
    fa.ep(model()).save(tmp_path / "post.npz")
    post = fa.load(tmp_path / "post.npz")
    assert_near_exact(post, 0.1)
    first = post.forget(0).cov[1:, 1:]
    sd, rho = np.sqrt(first[0, 0]), first[0, 1] / first[0, 0]
    assert_allclose([sd, rho], post.hyper.mean, atol=0.07)
    assert_allclose(first, covariance(sd, rho)[1:, 1:], atol=1e-9)

    halfway = (np.linalg.inv(post.cov) + np.linalg.inv(post.forget(0).cov)) / 2
    assert_allclose(post.forget(0.5).cov, np.linalg.inv(halfway), atol=1e-9)

    again = fa.laplace(fa.Poisson(X, Y, prior=post.prior, intercept_prior=fa.Normal()), tol=1e-6)
    mode, root = laplace_given([np.log(sd), np.arctanh(rho)])
    assert_allclose(again.mean[1:], mode[1:], atol=1e-5)
    assert_allclose(again.cov[1:, 1:], (root @ root.T)[1:, 1:], atol=1e-5)
