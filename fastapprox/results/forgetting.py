"""A posterior in which the data count for less."""

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.pending import PendingRows
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.blending import blended
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior

_LOG_VARIANCE = math.pi**2 / 6  # of an exponential variable, as a dispersion is beforehand


def forget(record: FitRecord, keep: Any) -> FitRecord:
    """Average the natural parameters of the posterior and of the chain's first prior."""
    if isinstance(keep, bool) or not isinstance(keep, numbers.Real) or not 0 <= float(keep) <= 1:
        raise ValueError(f"keep must be a number from 0 to 1, such as 0.99, not {keep!r:.60}.")
    if keep == 1:
        return record
    keep = float(keep)
    first = record.first_prior
    if first is None:
        raise ValueError(
            "forget needs a Gaussian prior to return to, and this posterior knows none: it is that "
            "of a Density, of fa.SpikeSlab, or from a file of an earlier release. Fit a model with "
            "a normal prior, or give old rows smaller weights."
        )
    q: Any = record.distribution
    if not keep and isinstance(first, FirstPrior) and np.isinf(first.sd).any():
        raise ValueError(
            "The first prior is flat, so keep=0 would leave no distribution. Raise keep."
        )
    with using_threads():
        prior = _first_gaussian(record)
        # A diagonal form could not hold the prior in any coordinates but the prior's own.
        q = prior if not keep and isinstance(prior._form, Form) else blended(q, prior, keep)
        pending = record.pending if keep else None
        if isinstance(pending, PendingRows):
            pending = _lightened(pending, _log_overlap(record, q, keep), keep)
    return replace(
        record,
        distribution=q,
        covariance=q._form.name,
        hyper=_widened(record.hyper, record.predictor.dispersion_name, keep),
        log_evidence=math.nan,
        log_evidence_se=math.nan,
        kept=record.kept * keep,
        pending=pending,
    )


def _first_gaussian(record: FitRecord) -> Gaussian:
    first = record.first_prior
    assert first is not None
    return record.predictor.first_gaussian(first) if isinstance(first, FirstPrior) else first


def _lightened(pending: PendingRows, log_overlap: float, keep: float) -> PendingRows:
    """With their weights times ``keep``, and likewise the data behind their prior."""
    prior = pending.prior
    log_evidence = keep * pending.log_evidence + log_overlap
    if isinstance(prior, FitRecord):
        prior = forget(prior, keep)
        log_evidence -= _log_overlap(pending.prior, prior.distribution, keep)
    frequencies = np.ones(len(pending.y)) if pending.frequencies is None else pending.frequencies
    return replace(
        pending, frequencies=frozen(keep * frequencies), prior=prior, log_evidence=log_evidence
    )


def _log_overlap(record: FitRecord, blend: Any, keep: float) -> float:
    """The log integral of posteriorᵏ × first prior¹⁻ᵏ, which normalises their ``blend``.

    A likelihood with the evidence Z has, at the power k, the evidence Zᵏ times that integral.
    """

    def loss(q: Any) -> float:
        seen = GaussianPrior.from_gaussian(q, blend._centring)
        return float(seen.penalty(blend._theta)[0] + seen.constant)

    return (
        loss(blend) - keep * loss(record.distribution) - (1 - keep) * loss(_first_gaussian(record))
    )


def _widened(hyper: Hyper, name: str | None, keep: float) -> Hyper:
    """With the dispersion's log spread out likewise, since updates go on learning it."""
    if name not in hyper.names or not hyper.sd[at := hyper.names.index(name)]:
        return hyper
    points = hyper._draws._points.copy()
    logs = np.log(points[at])
    stretch = max(1.0, (keep + (1 - keep) * logs.var() / _LOG_VARIANCE) ** -0.5)
    points[at] = np.exp(logs.mean() + stretch * (logs - logs.mean()))
    return Hyper(hyper.names, hyper.mode, points.T)
