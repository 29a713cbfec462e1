"""The Poisson likelihood with a log link."""

from fastapprox.kernels.elementary import exp
from fastapprox.kernels.simd import Vector


def poisson(eta: Vector, y: Vector) -> tuple[Vector, Vector, Vector]:
    """The loss without log y!."""
    rate = exp(eta)
    return rate - y * eta, rate - y, rate


def poisson_derivatives(eta: Vector, y: Vector) -> tuple[Vector]:
    """The third derivative is the rate too."""
    return (exp(eta),)
