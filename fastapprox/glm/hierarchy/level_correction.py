"""A correction to the evidence, for the rows that share a level.

Exactly, Z = Z_EP E_q[Π εᵢ(ηᵢ)], where εᵢ is a row's tilted density over q's. Each εᵢ has mean 1, so
only rows whose linear predictors correlate contribute: above all those of one level. With a few
skewed rows each, that makes EP's group sd too small. So each level's product is integrated over the
part of its intercept that no other coefficient explains, and the rest of each ηᵢ is taken to be
independent (the factorised correction of Cseke and Heskes, 2011).

EP does not serve several linear predictors, so there VI is corrected. Its evidence is too low by
its divergence from the posterior, which grows with the group sd, and is mostly a sum over levels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass
from fastapprox.glm.hierarchy.evidence import Correction, Evidence
from fastapprox.glm.hierarchy.level_quadrature import (
    Levels,
    error_bound,
    learned_effects,
    spherical_radial_rule,
)
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.likelihoods.pointwise import Pointwise, cavity
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved
from fastapprox.kernels import quadrature
from fastapprox.kernels.hyper.ascent import Trial

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
_NEGLIGIBLE = 0.1  # standard errors


class _Rows(NamedTuple):
    """Each row's mean linear predictor, response, weight, and site (curvature and slope)."""

    eta: Array
    y: Array
    power: Array
    tau: Array
    slope: Array


def _skewed_intercepts(objective: Regression, variances: Array) -> Iterator[Array]:
    """The positions of each group effect that is 1 in every row, and is worth correcting.

    ``variances`` are given all other coefficients. Against exact quadrature, the bias in a log sd
    grows about as their fourth power, and that sd is known to one over the root of the levels.
    """
    rows = objective.rows
    least = 0.5 + rows.n / 1e5  # the cost grows with the rows
    for positions in learned_effects(objective):
        if variances[positions].mean() ** 4 * len(positions) ** 0.5 > least:
            picks = np.zeros(rows.p)
            picks[positions] = 1
            if not rows.max(lambda x: abs(x[:, 0] - 1), rows.times(picks)):
                yield positions


def correction_for(evidence: Evidence, best: Trial) -> Correction | None:
    """None unless it is the model's best method, and this could move a group sd by enough."""
    objective = evidence.objective
    best_method = "ep" if objective.predictors == 1 else "vi"
    if evidence.method != best_method or not objective.levels or objective.prior.sd is None:
        return None
    if not evidence.smooth:
        return None
    diagonal = evidence.solved(best).fit.form.precision_diagonal()
    of_effect: Callable[[Regression, Solved, Array], float]
    if best_method == "ep":
        effects = list(_skewed_intercepts(objective, 1 / diagonal))
        of_effect = partial(_ep_correction, tol=evidence.settings.tol)
    else:
        effects = [
            effect
            for effect in learned_effects(objective)
            if error_bound(objective, diagonal, effect) > _NEGLIGIBLE
        ]
        of_effect = _vi_divergence
    if not effects:
        return None

    def correction(trial: Trial) -> float:
        given = objective.at(trial.x)
        return sum(of_effect(given, evidence.solved(trial), effect) for effect in effects)

    return correction


def _summed_log_means(logs: Array, weights: Array) -> float:
    """The sum over rows of the log of each one's weighted mean of exp(``logs``)."""
    largest = logs.max(1)
    means = np.exp(logs - largest[:, None]) @ weights / weights.sum()
    return float((largest + np.log(means)).sum())


def _vi_divergence(objective: Regression, solved: Solved, effect: Array) -> float:
    """Σ log E exp(-r) over the levels, where r is what VI's parabola leaves of a level's loss.

    That parabola is the least-squares one under VI's own Gaussian. Finding it again at the points
    takes out what the other coefficients' variance adds to it.
    """
    m = objective.predictors
    # The even part of a parabola has m (m + 1) / 2 terms, and needs more directions than that.
    points, weights = spherical_radial_rule(m, m + 2)
    levels = Levels.of(objective.likelihood, solved.fit.mean, solved.fit.form, effect)
    losses = levels.losses(points)
    i, j = np.tril_indices(m)
    terms = np.column_stack([np.ones(len(points)), points, points[:, i] * points[:, j]])
    weighed = terms * weights[:, None]
    parabolas = terms @ np.linalg.solve(terms.T @ weighed, (losses @ weighed).T)
    return _summed_log_means(parabolas.T - losses, weights)


def _log_ratios(
    family: Pointwise, rows: _Rows, nodes: Array, sd: Array, variance: Array, error: float
) -> Array:
    """For each node and row, log E[likelihood / site], where η less its posterior mean is Gaussian.

    That Gaussian has the mean node × ``sd``, and this ``variance``. Over the site it is a cavity
    times a constant, and the likelihood's mean over a cavity is what EP calls the tilted mass.
    """
    gap, cavity_variance = cavity(variance, rows.tau, rows.slope)
    log_det = np.log1p(-np.minimum(rows.tau * variance, 1 - 1e-8))
    # The cavity's mean is linear in the node, and the constant's log is quadratic.
    rate = sd * (1 + cavity_variance * rows.tau)
    at_zero = (gap * rows.slope - log_det) / 2
    linear = rate * rows.slope
    quadratic = rate * rows.tau * sd / 2
    nodes = nodes[:, None]
    means = rows.eta + gap + nodes * rate
    variances = np.concatenate([cavity_variance] * len(nodes))
    y = np.concatenate([rows.y] * len(nodes))
    powers = np.concatenate([rows.power] * len(nodes))
    link = family.integrand
    log_masses = quadrature.tilted(link, means.ravel(), variances, y, powers, error=error)[0]
    return log_masses.reshape(means.shape) + at_zero + nodes * (linear + nodes * quadratic)


def _log_products(objective: Regression, solved: Solved, positions: Array, tol: float) -> Array:
    """The log of Π εᵢ over each level's rows, at each node of that level's own part."""
    fit, warm = solved
    rows = objective.rows
    likelihood = objective.likelihood
    at_mean = rows.inward(fit.mean)
    own_sds = np.zeros(objective.dim)
    own_sds[positions] = fit.form.precision_diagonal()[positions] ** -0.5
    at_own_sd = rows.inward(own_sds)
    error = quadrature.row_error(tol, likelihood.total)

    def add(
        sums: Array,
        block: Block,
        sites: Array,
        variance: Array,
        frequency: Array | None,
        y: Array,
        weight: Array | None,
        offset: Array | None,
    ) -> None:
        # A row that stands for several has a site for each of them.
        copies = np.ones(len(y)) if frequency is None else np.maximum(frequency, 1)
        power = copies if weight is None else weight / copies
        tau, slope = sites.T / copies
        these = _Rows(linear_predictor(block, *at_mean, offset), y, power, tau, slope)
        shared_sd = linear_predictor(block, *at_own_sd, None)
        rest = np.maximum(variance - shared_sd**2, 0)
        family = likelihood.pointwise
        with np.errstate(all="ignore"):
            logs = _log_ratios(family, these, _NODES, shared_sd, rest, error)
            logs -= _log_ratios(family, these, np.zeros(1), shared_sd, variance, error)
        block.add_transposed(weighted(np.fmax(logs, -1e3), np.where(power > 0, copies, 0)).T, sums)

    shape = rows.d + 1, len(_NODES)
    work = Pass(add, lambda: np.zeros(shape), cost=40, entries=4 * CACHED, extra=180)
    variances = fit.form.row_variances(rows)
    sums = rows.scan(work, warm.sites(), variances, likelihood.frequencies, *likelihood.data)[0]
    return rows.outward(sums)[positions]


def _ep_correction(objective: Regression, solved: Solved, effect: Array, tol: float) -> float:
    """Σ log E[Π εᵢ] over all levels."""
    return _summed_log_means(_log_products(objective, solved, effect, tol), _WEIGHTS)
