"""A posterior in which the data count for less."""

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.threads import using_threads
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
    keep, first = float(keep), record.first_prior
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
        prior = record.predictor.first_gaussian(first) if isinstance(first, FirstPrior) else first
        # A diagonal form could not hold the prior in any coordinates but the prior's own.
        q = prior if not keep and isinstance(prior._form, Form) else _blended(q, prior, keep)
    return replace(
        record,
        distribution=q,
        covariance=q._form.name,
        hyper=_widened(record.hyper, record.predictor.dispersion_name, keep),
        log_evidence=math.nan,
        log_evidence_se=math.nan,
        kept=record.kept * keep,
    )


def _blended(q: Gaussian, first: Gaussian, keep: float) -> Gaussian:
    prior = GaussianPrior.from_gaussian(first, q._centring)
    try:
        form, precision = q._form.blended(prior.precision, keep)
        move = form.solve(precision.times(prior.mean - q._theta))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"With keep={keep:g}, too little is left of the data to make up for a flat or very "
            "wide prior. Raise keep, or start the chain from a narrower prior."
        ) from None
    return Gaussian._of(q._theta + (1 - keep) * move, form, q._centring)


def _widened(hyper: Hyper, name: str | None, keep: float) -> Hyper:
    """With the dispersion's log spread out likewise, since updates go on learning it."""
    if name not in hyper.names or not hyper.sd[at := hyper.names.index(name)]:
        return hyper
    points = hyper._draws._points.copy()
    logs = np.log(points[at])
    stretch = max(1.0, (keep + (1 - keep) * logs.var() / _LOG_VARIANCE) ** -0.5)
    points[at] = np.exp(logs.mean() + stretch * (logs - logs.mean()))
    return Hyper(hyper.names, hyper.mode, points.T)
