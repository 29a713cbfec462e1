"""Tight answers in plain NumPy and SciPy, against which every contestant's error is measured."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import cg
from scipy.special import expit

from bench.peers import numpy_steps as steps
from bench.peers.scipy_solvers import hessian_operators


@dataclass
class Reference:
    mean: np.ndarray
    sd: np.ndarray

    def error(self, mean):
        """Of the worst coefficient, in posterior sds."""
        return float(np.max(np.abs(mean - self.mean) / self.sd))

    def sd_error(self, sd):
        return float(np.max(np.abs(sd / self.sd - 1)))


def _gradient(problem, w):
    if problem.family != "Softmax":
        residuals = steps.moments(problem, w)[0] - problem.y
        return steps.pull_back(problem.X, residuals) + np.r_[0, w[1:]]
    P = steps.class_probabilities(problem, w)
    residuals = P - (problem.y[:, None] == 1 + np.arange(P.shape[1]))
    prior = steps.prior_precision(problem, P.shape[1]) @ w
    return steps.pull_back(problem.X, residuals).T.ravel() + prior


def mode(problem, start):
    """Newton's method, ending with a step under 0.001 posterior sds, which leaves far less.

    The problem is convex, so the start decides only how long this takes.
    """
    w = np.array(start)
    for _ in range(20):
        gradient = _gradient(problem, w)
        if problem.hessian_fits:
            step = linalg.cho_solve(linalg.cho_factor(steps.hessian(problem, w)), gradient)
        else:
            H, preconditioner = hessian_operators(problem.X, steps.moments(problem, w)[1])
            step, _ = cg(H, gradient, M=preconditioner, rtol=1e-3)
        w -= step
        if step @ gradient < 1e-6:
            return w
    raise RuntimeError("Newton's method did not converge, so the start was far from the mode.")


def laplace(problem, start):
    w = mode(problem, start)
    return Reference(w, steps.sds(problem, w))


def _expect(function, problem, mean, scale):
    """E[function(η)] in each row, by Gauss-Hermite quadrature: rows must have sds well under 1."""
    eta = steps.predictor(problem.X, mean)
    sd = np.linalg.norm(steps.predictor(problem.X, scale), axis=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    return function(eta[:, None] + sd[:, None] * nodes) @ weights / weights.sum()


def elbo(problem, mean, scale):
    """The logistic ELBO of N(mean, scale scaleᵀ) under N(0, 1) priors on every coefficient."""
    mean, scale = np.asarray(mean, float), np.asarray(scale, float)
    softplus = _expect(lambda eta: np.logaddexp(0, eta), problem, mean, scale)
    kl = (np.sum(scale**2) + mean @ mean - len(mean)) / 2 - np.log(np.diag(scale)).sum()
    return float(problem.y @ steps.predictor(problem.X, mean) - softplus.sum() - kl)


def best_elbo(problem, mean, scale):
    """The highest `elbo` of any Gaussian, by natural-gradient steps from a start nearby."""
    for _ in range(4):
        residuals = problem.y - _expect(expit, problem, mean, scale)
        weights = _expect(lambda eta: expit(eta) * expit(-eta), problem, mean, scale)
        cov = np.linalg.inv(steps.gram(problem.X, weights) + np.eye(len(mean)))
        mean = mean + cov @ (steps.pull_back(problem.X, residuals) - mean)
        scale = np.linalg.cholesky(cov)
    return elbo(problem, mean, scale)
