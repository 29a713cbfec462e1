"""The Poisson likelihood with a log link."""

from typing import Any

from fastapprox.kernels.elementary import exp


def poisson(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """The loss without log y!."""
    rate = exp(eta)
    return rate - y * eta, rate - y, rate


def poisson_derivatives(eta: Any, y: Any) -> tuple[Any]:
    """The third derivative is the rate too."""
    return (exp(eta),)
