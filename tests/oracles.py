"""Slow, plain NumPy versions of the three methods, which share no code with the library."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

_GRID = np.linspace(-9, 9, 1201)
_WEIGHTS = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()


def terms(family, eta, y):
    """Each row's minus log likelihood, with its first two derivatives."""
    if family == "Logistic":
        p = special.expit(eta)
        return np.logaddexp(0, eta) - y * eta, p - y, p * special.expit(-eta)
    if family == "Poisson":
        rate = np.exp(np.minimum(eta, 300))
        return rate - y * eta + special.gammaln(y + 1), rate - y, rate
    sign = 2 * y - 1
    log_cdf = special.log_ndtr(sign * eta)
    ratio = np.exp(stats.norm.logpdf(eta) - log_cdf)
    return -log_cdf, -sign * ratio, ratio * (ratio + sign * eta)


def simulate(family, n, d, seed=0, correlation=0.5, signal=1.0):
    """Correlated columns with unequal means, and a response from the family."""
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.standard_normal((n, d))
    X += np.sqrt(correlation) * rng.standard_normal((n, 1))
    eta = X @ rng.standard_normal((d, 3)) * signal / np.sqrt(d)
    if family == "Softmax":
        y = (eta + rng.gumbel(size=eta.shape)).argmax(1)
    elif family == "Poisson":
        y = rng.poisson(np.exp(0.5 + eta[:, 0] / 2))
    else:
        noise = rng.logistic(size=n) if family == "Logistic" else rng.standard_normal(n)
        y = (eta[:, 0] + 0.3 + noise > 0).astype(int)
    return X + rng.normal(size=d), y


@dataclass
class Answer:
    mean: np.ndarray
    cov: np.ndarray
    log_evidence: float

    @property
    def sd(self):
        return np.sqrt(np.diag(self.cov))


class Oracle:
    """N(0, sd²) slopes, and N(0, 10²) on the linear predictor at the column means."""

    def __init__(self, family, X, y, sd=1.0, offset=0.0):
        self.family, self.y, self.offset = family, y, offset
        self.Z = np.column_stack([np.ones(len(X)), X - X.mean(0)])
        self.m = int(y.max()) if family == "Softmax" else 1
        variances = np.r_[100.0, np.broadcast_to(sd, X.shape[1]) ** 2]
        self.prior = np.kron(np.linalg.inv((np.eye(self.m) + 1) / 2), np.diag(1 / variances))
        shear = np.eye(X.shape[1] + 1)
        shear[0, 1:] = -X.mean(0)
        self.shear = np.kron(np.eye(self.m), shear)

    def prior_loss(self, theta):
        return (theta @ self.prior @ theta - np.linalg.slogdet(self.prior / (2 * np.pi))[1]) / 2

    def derivatives(self, theta):
        Z, y = self.Z, self.y
        if self.family == "Softmax":
            eta = np.column_stack([np.zeros(len(Z)), Z @ theta.reshape(self.m, -1).T])
            p = special.softmax(eta, 1)[:, 1:]
            loss = special.logsumexp(eta, 1) - eta[np.arange(len(y)), y]
            gradient = ((p - np.eye(self.m + 1)[y, 1:]).T @ Z).ravel()
            W = p[:, :, None] * (np.eye(self.m) - p[:, None, :])
            hessian = np.einsum("iab,ij,ik->ajbk", W, Z, Z, optimize=True).reshape(len(theta), -1)
        else:
            loss, slope, tau = terms(self.family, Z @ theta + self.offset, y)
            gradient, hessian = Z.T @ slope, (Z.T * tau) @ Z
        loss = loss.sum() + self.prior_loss(theta)
        return loss, gradient + self.prior @ theta, hessian + self.prior

    def _answer(self, theta, cov, log_evidence):
        return Answer(self.shear @ theta, self.shear @ cov @ self.shear.T, log_evidence)

    def _mode(self):
        theta = optimize.minimize(
            lambda t: self.derivatives(t)[:2],
            np.zeros(len(self.prior)),
            jac=True,
            method="L-BFGS-B",
        ).x
        for _ in range(8):
            _, gradient, hessian = self.derivatives(theta)
            theta = theta - np.linalg.solve(hessian, gradient)
        return theta

    def laplace(self, diagonal=False):
        theta = self._mode()
        loss, _, hessian = self.derivatives(theta)
        cov = np.diag(1 / np.diag(hessian)) if diagonal else np.linalg.inv(hessian)
        return self._answer(theta, cov, np.linalg.slogdet(2 * np.pi * cov)[1] / 2 - loss)

    def _expected(self, theta, cov):
        sd = np.sqrt(np.einsum("ij,ij->i", self.Z @ cov, self.Z))
        eta = (self.Z @ theta + self.offset)[:, None] + sd[:, None] * _GRID
        return [term @ _WEIGHTS for term in terms(self.family, eta, self.y[:, None])]

    def _elbo(self, theta, cov):
        entropy = np.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2
        prior = self.prior_loss(theta) + np.sum(self.prior * cov) / 2
        return entropy - prior - self._expected(theta, cov)[0].sum()

    def elbo(self, mean, cov):
        back = np.linalg.inv(self.shear)
        return self._elbo(back @ mean, back @ cov @ back.T)

    def vi(self, diagonal=False):
        theta, Z = self._mode(), self.Z
        precision = self.derivatives(theta)[2]
        for _ in range(2000):
            cov = np.diag(1 / np.diag(precision)) if diagonal else np.linalg.inv(precision)
            _, slope, tau = self._expected(theta, cov)
            target = self.prior + (Z.T * tau) @ Z
            step = np.linalg.solve(target, Z.T @ slope + self.prior @ theta)
            if step @ target @ step < 1e-12 and np.allclose(target, precision, 1e-6, 1e-6):
                return self._answer(theta, cov, self._elbo(theta, cov))
            theta, precision = theta - step / 2, (precision + target) / 2
        raise AssertionError("the oracle did not converge")

    def ep(self):
        theta, Z = self._mode(), self.Z
        _, slope, tau = terms(self.family, Z @ theta + self.offset, self.y)
        nu = tau * (Z @ theta) - slope
        for _ in range(2000):
            cov = np.linalg.inv(self.prior + (Z.T * tau) @ Z)
            theta, v = cov @ (Z.T @ nu), np.einsum("ij,ij->i", Z @ cov, Z)
            spread = 1 / (1 / v - tau)
            centre = spread * (Z @ theta / v - nu)
            eta = centre[:, None] + np.sqrt(spread)[:, None] * _GRID
            shifted = eta + np.reshape(self.offset, (-1, 1))
            mass = np.exp(-terms(self.family, shifted, self.y[:, None])[0]) * _WEIGHTS
            total = mass.sum(1)
            mean = (mass * eta).sum(1) / total
            variance = (mass * (eta - mean[:, None]) ** 2).sum(1) / total
            new_tau, new_nu = 1 / variance - 1 / spread, mean / variance - centre / spread
            if max(np.abs(new_tau - tau).max(), np.abs(new_nu - nu).max()) < 1e-7:
                sites = np.log(total * np.sqrt(spread / v))
                sites += (centre**2 / spread - (Z @ theta) ** 2 / v) / 2
                whole = (np.linalg.slogdet(cov @ self.prior)[1] + theta @ Z.T @ nu) / 2
                return self._answer(theta, cov, sites.sum() + whole)
            tau, nu = (tau + new_tau) / 2, (nu + new_nu) / 2
        raise AssertionError("the oracle did not converge")


def assert_close(post, expected, tol=1e-3, evidence=5e-3):
    """Means within ``tol`` sds, and sds within a fraction ``tol``."""
    assert np.max(np.abs(post.mean - expected.mean) / expected.sd) <= tol
    assert np.max(np.abs(post.sd / expected.sd - 1)) <= tol
    if evidence is not None:
        np.testing.assert_allclose(post.log_evidence, expected.log_evidence, rtol=0, atol=evidence)


def by_quadrature(oracle, points=301):
    """The exact posterior of a one-column model, on a grid around Laplace's answer."""
    mode = oracle._mode()
    root = np.linalg.cholesky(np.linalg.inv(oracle.derivatives(mode)[2]))
    axis = np.linspace(-12, 12, points)
    grid = mode + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2) @ root.T
    loss = terms(oracle.family, grid @ oracle.Z.T + oracle.offset, oracle.y)[0].sum(1)
    loss += np.einsum("ij,jk,ik->i", grid, oracle.prior, grid) / 2 + oracle.prior_loss(0 * mode)
    weights, cell = special.softmax(-loss), np.linalg.det(root) * (axis[1] - axis[0]) ** 2
    cov = np.cov(grid.T, aweights=weights, ddof=0)
    exact = oracle._answer(weights @ grid, cov, special.logsumexp(-loss) + np.log(cell))
    exact.points, exact.weights, exact.cell = grid @ oracle.shear.T, weights, cell
    return exact


def assert_same(post, other, tol=2e-3):
    """Two fits agree, each being within half of ``tol`` of the exact answer."""
    assert post.converged
    assert_close(post, other, tol, 1e-2)
