"""The axes along which the hyperparameters θ are integrated."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.inference.integration.nodes import WIDE
from fastapprox.kernels.hyper.peak import Peak
from fastapprox.kernels.linalg import eigh

# Each wide axis moves the mode along a narrow one a little. With more than these the moves add up,
# so the narrow ones are integrated too, which by then costs few further fits.
_FEW_WIDE = 4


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

    @property
    def is_wide(self) -> Array:
        """Marks the hyperparameters that the wide axes move far."""
        return np.linalg.norm(self.values[:, self.narrow_count :], axis=1) > WIDE / 2


def _towards_coordinates(axes: Array) -> Array:
    """The rotation that brings orthonormal columns nearest to axes of single hyperparameters.

    Skew lies along those. Principal axes of nearly equal length would also turn at any change.
    """
    nearest = np.sort(np.argsort(np.vecdot(axes, axes))[-axes.shape[1] :])
    left, _, right = np.linalg.svd(axes[nearest])
    return (left @ right).T


def _axes_of(peak: Peak, count: int, chosen: Array | slice, covariance: Array) -> Axes:
    """For the ``chosen`` among the measured ones of ``count``, whose directions have a covariance.

    Its columns are those of the chosen, and its rows those of all directions. None counts as wide.
    """
    steps = peak.steps[chosen]
    with_values = covariance * steps
    variances, turn = eigh(with_values[peak.held_count :][chosen] * steps[:, None])
    sds = np.sqrt(variances)
    values = np.zeros((count, len(sds)))
    values[peak.measured[chosen]] = turn * sds
    # The regression of every direction on an axis says how the others follow it.
    means = peak.mean_rates.T @ (with_values @ turn / sds)
    return Axes(values, means, 0, sum(map(math.log, sds.tolist())))


def _with_wide(axes: Axes) -> Axes:
    """With the wide ones counted, and turned towards single hyperparameters."""
    sds = np.sqrt(np.vecdot(axes.values.T, axes.values.T))
    count = int(np.count_nonzero(sds > WIDE))
    if count > _FEW_WIDE:
        count = len(sds)
    if count > 1:
        wide = slice(-count, None)
        rotation = _towards_coordinates(axes.values[:, wide] / sds[wide])
        axes.values[:, wide] = axes.values[:, wide] @ rotation
        axes.means[:, wide] = axes.means[:, wide] @ rotation
    return Axes(axes.values, axes.means, count, axes.log_volume)


def principal_axes(evidence: Evidence, peak: Peak) -> Axes:
    """For the measured hyperparameters whose uncertainty counts.

    Those with a prior are averaged over, given the others. A flat one has no posterior, and counts
    only if the coefficients maximise one function together with it: its Gaussian then gives their
    standard errors.
    """
    count = len(evidence.table.start)
    measured = len(peak.measured)
    first = peak.held_count
    proper = evidence.table.has_prior[peak.measured]
    proper_count = np.count_nonzero(proper)
    if not (measured if evidence.maximises_jointly else proper_count):
        return Axes(np.empty((count, 0)), np.empty((len(peak.mean), 0)), 0, 0.0)
    with_all = peak.covariance[:, first:]
    if proper_count in (0, measured):
        axes = _axes_of(peak, count, slice(None), with_all)
        return _with_wide(axes) if proper_count else axes

    with_flat = with_all[:, ~proper]
    regression = np.linalg.solve(with_flat[first:][~proper], with_flat[first:][proper].T)
    given_flat = with_all[:, proper] - with_flat @ regression
    axes = _with_wide(_axes_of(peak, count, proper, given_flat))
    if not evidence.maximises_jointly:
        return axes
    flat = _axes_of(peak, count, ~proper, with_flat)
    values = np.hstack([flat.values, axes.values])
    return axes._replace(values=values, means=np.hstack([flat.means, axes.means]))
