"""The axes along which the hyperparameters θ are integrated."""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.peak import Peak
from fastapprox.inference.integration import WIDE


class Axes(NamedTuple):
    """Independent axes of the Gaussian approximation to θ, as columns that are one sd long.

    Attributes
    ----------
    values, means : ndarray
        How far θ moves along each, and how far the coefficients' mean does.
    wide : ndarray of bool
        Those along which the Gaussian will not do.
    log_volume : float
        The log of the volume that they span.
    """

    values: Array
    means: Array
    wide: Array
    log_volume: float


def _towards_coordinates(axes: Array) -> Array:
    """The rotation that brings orthonormal columns nearest to axes of single hyperparameters.

    Skew lies along those. Principal axes of nearly equal length would also turn at any change.
    """
    nearest = np.sort(np.argsort(np.vecdot(axes, axes))[-axes.shape[1] :])
    left, _, right = np.linalg.svd(axes[nearest])
    return (left @ right).T


def principal_axes(evidence: Evidence, peak: Peak, chosen: Array) -> Axes:
    """For the ``chosen`` among the measured hyperparameters, given the others."""
    first = peak.held_directions
    kept = np.concatenate([np.ones(first, bool), chosen])
    covariance = peak.covariance if chosen.all() else np.linalg.inv(peak.hessian[kept][:, kept])
    with_values = covariance[:, first:] * peak.steps[chosen]
    variances, turn = np.linalg.eigh(with_values[first:] * peak.steps[chosen, None])
    sds = np.sqrt(variances)
    values = np.zeros((len(evidence.table.start), len(sds)))
    values[peak.measured[chosen]] = turn * sds
    # The regression of every direction on an axis says how the held coefficients follow it.
    means = peak.mean_rates[:, kept] @ (with_values @ turn / sds)
    # Without a prior there is no posterior to integrate, and the Gaussian gives standard errors.
    wide = (sds > WIDE) & evidence.table.density[peak.measured[chosen]].all()
    if wide.sum() > 1:
        rotation = _towards_coordinates(turn[:, wide])
        values[:, wide] = values[:, wide] @ rotation
        means[:, wide] = means[:, wide] @ rotation
    return Axes(values, means, wide, float(np.log(sds).sum()))
