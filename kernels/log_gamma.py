"""Log Γ and its two derivatives, arranged so that large arguments cancel no digits."""

import math

from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper

_SERIES = 15.0  # from here on, four terms of Stirling's series err by under 1e-13
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


@kernel
def stirling_error(x: float) -> tuple[float, float, float]:
    """Log Γ(x) less Stirling's formula, and the first two derivatives of that difference."""
    # Γ(z + 1) = z Γ(z) carries the derivatives up to where the series is good.
    z = x
    digamma = 0.0
    trigamma = 0.0
    while z < _SERIES:
        digamma -= 1 / z
        trigamma += 1 / (z * z)
        z += 1
    s = 1 / (z * z)
    value = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / z
    first = -s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s / 240)))
    second = s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s / 30))) / z
    if x < _SERIES:
        value = math.lgamma(x) - (x - 0.5) * math.log(x) + x - LOG_ROOT_2PI
        first += digamma + math.log(z / x) + 0.5 / x - 0.5 / z
        second += trigamma + 1 / z + 0.5 * s - 1 / x - 0.5 / (x * x)
    return value, first, second


@helper
def log_ways(count: float, shape: float) -> tuple[float, float, float]:
    """Log Γ(count + shape) / (Γ(shape) count!), and its first two derivatives in log(shape)."""
    if count == 0:
        return 0.0, 0.0, 0.0
    base, base_first, base_second = stirling_error(shape)
    error, first, second = stirling_error(count + shape)
    log_ratio = math.log1p(count / shape)
    share = count / (count + shape)
    rising = (shape - 0.5) * log_ratio + count * math.log1p((shape - 1) / (count + 1))
    errors = error - base - stirling_error(count + 1)[0]
    value = rising + errors + 1 - LOG_ROOT_2PI - 0.5 * math.log1p(count)
    slope = shape * (log_ratio + (first - base_first)) + 0.5 * share
    curvature_less_slope = shape * (shape * (second - base_second) - share) - share * (
        1 - 0.5 * share
    )
    return value, slope, slope + curvature_less_slope
