"""The default prior on the intercept."""

from fastapprox.glm.likelihoods.likelihood import Likelihood

_WIDTH = 10.0


def default_intercept(likelihood: Likelihood) -> tuple[float, float]:
    """Its mean and sd."""
    return likelihood.location, _WIDTH * likelihood.unit
