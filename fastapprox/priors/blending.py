"""A Gaussian part of the way back from a posterior to its prior."""

import numpy as np

from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.priors.prior import GaussianPrior


def blended(q: Gaussian, first: Gaussian, keep: float) -> Gaussian:
    """The average of their natural parameters, with the weight ``keep`` on those of ``q``."""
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
