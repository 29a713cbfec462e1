"""The sums behind Dean's score test: see `glm.diagnosing.overdispersion`."""

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel


@kernel
def score_sums(mean: Array, y: Array, trials: Array, copies: Array) -> tuple[float, float, float]:
    """The counts' variance, their excess over it, and the excess's variance if the model holds.

    With ``trials``, ``mean`` and ``y`` are shares of them. Empty ``copies`` stand for ones.
    """
    variances = excess = excess_variance = 0.0
    for i in range(len(y)):
        count = copies[i] if copies.size else 1.0
        if not count > 0:
            continue
        if trials.size:
            residual = trials[i] * (y[i] - mean[i])
            variance = trials[i] * mean[i] * (1 - mean[i])
            excess += count * (residual**2 - variance - (1 - 2 * mean[i]) * residual)
            excess_variance += count * 2 * variance**2 * (1 - 1 / max(trials[i], 1.0))
        else:
            variance = mean[i]
            excess += count * ((y[i] - mean[i]) ** 2 - y[i])
            excess_variance += count * 2 * variance**2
        variances += count * variance
    return variances, excess, excess_variance
