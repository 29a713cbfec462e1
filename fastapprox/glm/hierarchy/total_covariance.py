"""The evidence's shape in a balanced normal model, from which an emulator starts.

The data see a term's covariance Σ only through the total C = Σ + V, where V is the sampling
covariance of one level's effects. The log evidence is then Wishart's,

    -½ ν (log det C + tr C⁻¹ S),

and so is linear in log det C and C⁻¹, even where an sd may be zero. The levels' means and variances
are linear in C⁻¹, and the fixed effects' covariance in C. A dispersion is much like a term.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.confidence import Information
from fastapprox.inference.integration.emulation import Shape, ShapeAt
from fastapprox.priors.hyperparameters import log_hyperprior
from fastapprox.priors.level_covariance import LevelCovariance

_SAMPLED_LEVELS = 32
_SHARES = 1e-3, 1 - 1e-6  # the limits on Σ / C


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses and the pivots of many small matrices, which lie along the last axis.

    Gauss and Jordan's elimination takes them all at once, where LAPACK takes a call for each.
    """
    inverse = matrices.copy()
    pivots = np.empty(matrices.shape[1:])
    for k in range(len(inverse)):
        pivots[k] = inverse[k, k]
        column = inverse[:, k].copy()
        inverse[:, k] = np.eye(len(inverse))[:, k, None]
        inverse[k] /= pivots[k]
        column[k] = 0
        inverse -= column[:, None] * inverse[k]
    if not (pivots > 0).all():
        raise np.linalg.LinAlgError("a matrix is not positive definite")
    return inverse, pivots


class _Total(NamedTuple):
    """One term's C, for standardised covariates. ``own`` has its hyperparameters' positions."""

    covariance: LevelCovariance
    own: Array
    sampling: Array

    def functions(self, values: Array) -> tuple[Array, Array, Array]:
        """For rows of θ: the entries of C⁻¹, the logs whose sum is ½ log det C, and those of C."""
        q = self.covariance.effects
        factor = self.covariance.factor(values[:, self.own]).transpose(1, 2, 0).copy()
        total = np.einsum("acn,bcn->abn", factor, factor) + self.sampling[:, :, None]
        inverse, pivots = _inverted(total)
        a, b = np.tril_indices(q) if len(self.own) > q else np.diag_indices(q)
        return inverse[a, b].T, np.log(pivots).T / 2, total[a, b].T


def _sampling_covariance(
    components: Components, covariance: LevelCovariance, positions: Array, values: Array
) -> Array:
    """V, from how much of their prior covariance the data remove in a sample of the levels."""
    q = covariance.effects
    levels = np.arange(len(positions)).reshape(-1, q)
    levels = levels[:: -(-len(levels) // _SAMPLED_LEVELS)]
    count = len(levels)
    units = np.broadcast_to(covariance.units, positions.shape)[levels.ravel()]
    joint = components.evidence.covariance(components.top, positions[levels.ravel()])
    joint = (joint / np.outer(units, units)).reshape(count, q, count, q)
    own = np.einsum("jajb->jab", joint)
    # What all levels have in common is the fixed effects' uncertainty.
    common = (joint.sum((0, 2)) - own.sum(0)) / max(count * (count - 1), 1)

    factor = covariance.factor(values)
    whiten = np.linalg.solve(factor, covariance.inverse_basis)
    shares = np.eye(q) - whiten @ (own - common) @ whiten.T
    # As in Fisher's information, each level counts by its own share.
    typical = np.linalg.lstsq(shares.sum(0), (shares @ shares).sum(0))[0]
    sizes, turn = np.linalg.eigh((typical + typical.T) / 2)
    root = factor @ turn * np.sqrt(1 / sizes.clip(*_SHARES) - 1)
    return root @ root.T


def balanced_shape(components: Components, axes: Axes, found: Information) -> ShapeAt | None:
    """Along all these axes. None if a θ is flat, or belongs to a term whose levels are unlike."""
    evidence = components.evidence
    table = evidence.table
    if evidence.has_flat:
        return None
    top = evidence.hyperparameters_in(components.peak.x)
    totals = []
    for term, own in evidence.objective.terms.learned():
        if table.empirical[own].all():
            continue
        if not (covariance := term.level_covariance):
            return None
        sampling = _sampling_covariance(components, covariance, term.positions, top[own])
        totals.append(_Total(covariance, own, sampling))
    if found.dispersion:
        # A count's noise is the Poisson's in part, which stands as V.
        sampling = np.exp(2 * top[-1:, None]) * (1 / found.shares()[-1].clip(*_SHARES) - 1)
        scalar = LevelCovariance(np.eye(1), np.eye(1))
        totals.append(_Total(scalar, np.array([len(top) - 1]), sampling))

    def shape_at(places: Array) -> Shape:
        values = top + places @ axes.values.T
        inside = values.clip(table.low, table.high)  # past a limit, only the hyperprior changes
        known = log_hyperprior(table, values.T)[0].sum(0) + inside @ components.correction_slopes
        functions = zip(*(total.functions(inside) for total in totals), strict=True)
        inverses, logs, entries = map(np.hstack, functions)
        return Shape(known, coordinates=inverses, trends=logs, moments=entries)

    return shape_at
