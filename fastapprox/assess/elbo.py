"""The Monte Carlo evidence lower bound of any Gaussian."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import solve_triangular

from fastapprox._arguments import as_count, as_flag, as_rng, check_size
from fastapprox._types import Array, Seed
from fastapprox.assess.importance import target_of, weighed_pairs
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Model, Objective
from fastapprox.kernels.linalg import TILE
from fastapprox.kernels.runtime.threads import limit_blas, using_threads


@dataclass(frozen=True, eq=False)
class Elbo:
    """The result of `elbo`.

    Attributes
    ----------
    value, se : float
        The estimate and its standard error. NaN under a flat prior.
    grad_mean, grad_scale : ndarray or None
        The ELBO's gradient, shaped like ``q.mean`` and ``q.scale``.
    """

    value: float
    se: float
    grad_mean: Array | None = field(default=None, repr=False)
    grad_scale: Array | None = field(default=None, repr=False)

    def __float__(self) -> float:
        return self.value


def elbo(
    model: Model, q: Gaussian, *, draws: int = 1000, seed: Seed = 0, gradient: bool = False
) -> Elbo:
    """An unbiased Monte Carlo estimate of E[log p(y, w) - log q(w)], for w drawn from ``q``.

    Parameters
    ----------
    model : any model
    q : Gaussian or Posterior
    draws : int
        At least 2. They come in antithetic pairs, and ``se`` is from the spread of two or more.
    seed : int or numpy.random.Generator
    gradient : bool
        Also estimate the gradient with respect to ``q.mean`` and ``q.scale``, without bias.

    Returns
    -------
    Elbo
        With ``value``, ``se``, ``grad_mean`` and ``grad_scale``.
    """
    objective = target_of(model, q, "q")
    draws = as_count(draws, "draws", 2)
    check_size((draws,), "elbo", "Use fewer draws: its error falls as their square root.")
    gradient = as_flag(gradient, "gradient")
    rng = as_rng(seed)
    with using_threads():
        if q.dim <= TILE:  # BLAS's own threads would only delay such small products
            limit_blas()
        return _estimate(objective, q, max(2, (draws + 1) // 2), gradient, rng)


def _estimate(
    objective: Objective, q: Gaussian, pairs: int, gradient: bool, rng: np.random.Generator
) -> Elbo:
    scale = q.scale if gradient else None
    values = []
    by_mean = np.zeros(q.dim)
    moment = np.zeros(0 if scale is None else scale.shape)
    for offsets, log_weights, pull, pulls in weighed_pairs(objective, q, pairs, rng, gradient):
        values.append(log_weights.mean(0))
        by_mean -= pull * offsets.shape[1] / pairs
        if scale is not None:
            moment -= (offsets @ pulls.T if scale.ndim == 2 else (offsets * pulls).sum(1)) / pairs
    logs = np.concatenate(values)
    value = float(logs.mean()) if objective.proper else math.nan
    se = abs(value)
    if math.isfinite(value):
        se = math.hypot(logs.std(ddof=1) / math.sqrt(pairs), q._form.log_det_se / 2)
    if scale is None:
        return Elbo(value, se)
    # An offset is scale times standard noise; the entropy adds 1 / scale on the diagonal.
    if scale.ndim == 1:
        return Elbo(value, se, by_mean, (moment + 1) / scale)
    by_scale = np.tril(solve_triangular(scale, moment, lower=True).T)
    return Elbo(value, se, by_mean, by_scale + np.diag(1 / scale.diagonal()))
