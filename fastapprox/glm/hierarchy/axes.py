"""The axes along which the hyperparameters θ are integrated."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.inference.integration import WIDE
from fastapprox.kernels.hyper.peak import Peak
from fastapprox.kernels.hyper.scoring import FLAT
from fastapprox.kernels.linalg import eigh


class Axes(NamedTuple):
    """Independent axes of the Gaussian approximation to θ, as columns that are one sd long.

    Attributes
    ----------
    values, means : ndarray
        How far θ moves along each, and how far the coefficients' mean does.
    wide_count : int
        Along this many, which come last, the Gaussian will not do.
    log_volume : float
        The log of the volume that they span.
    """

    values: Array
    means: Array
    wide_count: int
    log_volume: float

    @property
    def narrow_count(self) -> int:
        """How many come before the wide ones."""
        return self.values.shape[1] - self.wide_count


def _towards_coordinates(axes: Array) -> Array:
    """The rotation that brings orthonormal columns nearest to axes of single hyperparameters.

    Skew lies along those. Principal axes of nearly equal length would also turn at any change.
    """
    nearest = np.sort(np.argsort(np.vecdot(axes, axes))[-axes.shape[1] :])
    left, _, right = np.linalg.svd(axes[nearest])
    return (left @ right).T


def principal_axes(evidence: Evidence, peak: Peak) -> Axes:
    """For the measured hyperparameters whose uncertainty counts, given the others.

    It counts if there is a prior to average over, or if the coefficients maximise one function
    together with them.
    """
    count = len(evidence.table.start)
    densities = evidence.table.density[peak.measured]
    proper_count = np.count_nonzero(densities)
    if not (len(densities) if evidence.maximises_jointly else proper_count):
        return Axes(np.empty((count, 0)), np.empty((len(peak.mean), 0)), 0, 0.0)

    first = peak.held_directions
    positions = peak.measured
    steps = peak.steps
    covariance = peak.covariance
    mean_rates = peak.mean_rates
    if proper_count < len(positions) and not evidence.maximises_jointly:
        chosen = densities != FLAT
        positions = positions[chosen]
        steps = steps[chosen]
        kept = np.concatenate([np.ones(first, bool), chosen])
        covariance = np.linalg.inv(peak.hessian[kept][:, kept])
        mean_rates = mean_rates[kept]
    with_values = covariance[:, first:] * steps
    variances, turn = eigh(with_values[first:] * steps[:, None])
    sds = np.sqrt(variances)
    values = np.zeros((count, len(sds)))
    values[positions] = turn * sds
    # The regression of every direction on an axis says how the held coefficients follow it.
    means = mean_rates.T @ (with_values @ turn / sds)
    # Without a prior there is no posterior to integrate, and the Gaussian gives standard errors.
    wide_count = int(np.count_nonzero(sds > WIDE)) if proper_count == len(positions) else 0
    if wide_count > 1:
        wide = slice(-wide_count, None)
        rotation = _towards_coordinates(turn[:, wide])
        values[:, wide] = values[:, wide] @ rotation
        means[:, wide] = means[:, wide] @ rotation
    return Axes(values, means, wide_count, sum(map(math.log, sds.tolist())))
