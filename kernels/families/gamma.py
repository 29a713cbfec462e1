"""The gamma likelihood with a log link, for a shape of 1."""

from typing import Any

from fastapprox.kernels.elementary import exp, log


def gamma(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """Half the deviance, which stays small when a large shape multiplies it."""
    log_ratio = log(y) - eta
    ratio = exp(log_ratio)
    return (ratio - 1.0) - log_ratio, 1.0 - ratio, ratio
