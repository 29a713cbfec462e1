"""Whether an approximation can be trusted, by importance sampling from it."""

import math
from dataclasses import dataclass

import numpy as np

from fastapprox._arguments import as_count, as_fraction, as_rng, check_size
from fastapprox._layout import paragraphs
from fastapprox._types import Array, Seed
from fastapprox.assess.importance import target_of, weighed_draws
from fastapprox.assess.pareto import smooth
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Model
from fastapprox.kernels.runtime.threads import using_threads

_MANY = 100  # dimensions, in which small errors add up to very unequal weights


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The result of `check`. Printing it gives a verdict.

    Attributes
    ----------
    khat : float
        Shape of the weights' tail. Above 0.7, no practical number of draws would do.
    ess : float
        Effective number of draws.
    reliable : bool
        Whether the approximation is near enough for the other attributes to be trusted.
    log_evidence, log_evidence_se : float
        The corrected evidence and its standard error. NaN under a flat prior.
    kl : float
        KL divergence from the approximation to the posterior: evidence minus ELBO.
    mean, sd : ndarray of shape (dim,)
        Corrected moments.
    """

    khat: float
    ess: float
    reliable: bool
    log_evidence: float
    log_evidence_se: float
    kl: float
    mean: Array
    sd: Array
    _draws: Array
    _weights: Array
    _verdict: tuple[str, ...]

    def __repr__(self) -> str:
        return paragraphs(self._verdict)

    def interval(self, level: float = 0.95) -> Array:
        """Corrected central intervals, which follow any skew.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (dim, 2)
        """
        ends = 0.5 + as_fraction(level, "level") * np.array([-0.5, 0.5])
        return np.quantile(self._draws, ends, 1, method="inverted_cdf", weights=self._weights).T

    def sample(self, size: int, seed: Seed = None) -> Array:
        """Corrected draws, resampled with replacement from those that were weighed.

        Parameters
        ----------
        size : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray of shape (size, dim)
        """
        size = as_count(size, "size", 0)
        check_size((size, len(self.mean)), "sample", "Draw fewer at a time.")
        return self._draws.T[as_rng(seed).choice(len(self._weights), size, p=self._weights)]


def _next_step(model: Model, q: Gaussian) -> str:
    method = getattr(q, "method", None)
    if q._form.independent and q.dim > 1:
        return 'A diagonal covariance ignores correlations. Try fa.vi with covariance="full".'
    if method in ("laplace", None):
        ep = " or fa.ep" if "ep" in model._served else ""
        return f"Try fa.vi{ep}: unlike Laplace's method, it looks beyond the mode."
    ep = (
        "Try fa.ep, whose sds are often better. "
        if method == "vi" and "ep" in model._served
        else ""
    )
    return (
        f"{ep}No Gaussian may be close: use a narrower prior, reparameterise, or run MCMC if tails "
        "or the evidence matter."
    )


def _reading(
    model: Model, q: Gaussian, reliable: bool, enough: bool, mean: Array, sd: Array
) -> list[str]:
    """What the weights show, and what to do about it."""
    if not reliable:
        many = (
            "In this many dimensions small errors add up, so single means and sds may still be "
            "good. Where two methods agree, they probably are."
        )
        cause = (
            "The weights have a heavy tail, so the posterior may reach further than the Gaussian, "
            "and the corrected figures are in doubt too. A k-hat near 0.7 varies with the seed, "
            "and more draws settle it."
            if enough
            else "A few draws carry the weight, so the Gaussian is far from the joint posterior, "
            "and the corrected figures are not to be trusted either."
        )
        return [
            cause,
            _next_step(model, q),
            *[many] * (q.dim >= _MANY),
        ]
    shift, stretch = np.abs((mean - q.mean) / sd).max(), np.abs(sd / q.sd - 1).max()
    moved = f"Correction moves the means by at most {shift:.2f} sd, and the sds by {stretch:.0%}. "
    if getattr(q, "method", None) in ("vi", "ep"):
        return [moved + "It helps the sds of a skewed posterior, but only adds noise to the means."]
    return [moved + "If that matters, use this result's mean, sd and interval(), or fa.vi."]


def check(model: Model, post: Gaussian, *, draws: int = 4000, seed: Seed = 0) -> Check:
    """Judge and correct an approximation by Pareto-smoothed importance sampling.

    It is reliable if k-hat is at most 0.7 (less with few draws) and a tenth of the draws are
    effective. It is so too if four fifths are: nearly equal weights have no tail to judge.

    Parameters
    ----------
    model : any model
    post : Posterior or Gaussian
    draws : int
        At least 100. All are kept, for `Check.interval` and `Check.sample`.
    seed : int or numpy.random.Generator

    Returns
    -------
    Check
        Print it for a verdict in words.
    """
    objective, draws = target_of(model, post, "post"), as_count(draws, "draws", 100)
    check_size((draws, post.dim), "check", "Use fewer draws, or judge the fit by fa.loo.")
    points, raw, done = np.empty((post.dim, draws)), np.empty(draws), 0
    with using_threads():
        for offsets, log_weights, _ in weighed_draws(objective, post, draws, as_rng(seed)):
            part = slice(done, done := done + len(log_weights))
            points[:, part], raw[part] = offsets, log_weights
    if raw.max() == -np.inf:
        raise ValueError("The model's density is zero at every draw. Was post fitted to it?")

    logs, khat = smooth(raw)
    weights = np.exp(logs - logs.max())
    log_mean = float(logs.max() + math.log(weights.mean()))
    weights /= weights.sum()
    ess = float(1 / (weights @ weights))
    light_tail = khat <= min(1 - 1 / math.log10(draws), 0.7)
    enough = ess >= 0.1 * draws
    reliable = bool((light_tail and enough) or ess >= 0.8 * draws)
    shift = points @ weights
    points -= shift[:, None]
    mean, sd = post.mean + shift, np.sqrt(np.einsum("ij,ij,j->i", points, points, weights))
    points += mean[:, None]
    kl, evidence, se = max(log_mean - float(raw.mean()), 0.0), math.nan, math.nan

    verdict = [
        f"{'Reliable' if reliable else 'Unreliable'}: k-hat is {khat:.2f}, and {ess:,.0f} of "
        f"{draws:,} draws are effective."
        + " The weights are nearly equal, so k-hat says little."
        * (reliable and not light_tail),
        *_reading(model, post, reliable, enough, mean, sd),
    ]
    if objective.proper:
        evidence = log_mean
        se = math.sqrt(max(1 / ess - 1 / draws, 0) + (post._form.log_det_se / 2) ** 2)
        verdict += [f"Log evidence {evidence:.3f} ± {se:.3f}; KL divergence {kl:.3g}."] * reliable
    verdict.append("This check cannot see a mode that the fit missed.")
    return Check(khat, ess, reliable, evidence, se, kl, mean, sd, points, weights, tuple(verdict))
