"""The normal likelihood, for noise of unit variance."""

from typing import Any

from fastapprox.kernels.simd import full


def linear(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """Half the squared residual."""
    residual = eta - y
    return 0.5 * residual * residual, residual, full(1.0)
