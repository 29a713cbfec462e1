"""A correction to EP's evidence, for the rows that share a level.

Exactly, Z = Z_EP E_q[Π εᵢ(ηᵢ)], where εᵢ is a row's tilted density over q's. Each εᵢ has mean 1, so
only rows whose linear predictors correlate contribute: above all those of one level. With a few
skewed rows each, that makes EP's group sd too small. So each level's product is integrated over the
part of its intercept that no other coefficient explains, and the rest of each ηᵢ is taken to be
independent (the factorised correction of Cseke and Heskes, 2011).
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.peak import Correction
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.likelihoods.pointwise import cavity
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved
from fastapprox.optimize.ascent import Trial

_NODES = 16


def _skewed_intercepts(objective: Regression, variances: Array) -> Iterator[Array]:
    """The positions of each group effect that is 1 in every row, and is worth correcting.

    ``variances`` are given all other coefficients. Against exact quadrature, the bias in a log sd
    grows about as their fourth power, and that sd is known to one over the root of the levels.
    """
    rows = objective.rows
    least = 0.5 + rows.n / 1e5  # the cost grows with the rows
    for term in objective.terms.terms:
        if not (term.is_group_term and term.level_covariance):
            continue
        for positions in term.positions.reshape(-1, term.level_covariance.effects).T:
            if variances[positions].mean() ** 4 * len(positions) ** 0.5 > least:
                picks = np.zeros(rows.p)
                picks[positions] = 1
                if not rows.max(lambda x: abs(x[:, 0] - 1), rows.times(picks)):
                    yield positions


def correction_for(evidence: Evidence, best: Trial) -> Correction | None:
    """None unless the method is EP, and this could move a group sd by enough to pay for it."""
    objective = evidence.objective
    if evidence.method != "ep" or not objective.levels or objective.prior.sd is None:
        return None
    variances = 1 / evidence.solved(best).fit.form.precision_diagonal()
    if not (blocks := list(_skewed_intercepts(objective, variances))):
        return None
    return lambda trial: _correction(objective.at(trial.x), evidence.solved(trial), blocks)


def _correction(objective: Regression, solved: Solved, blocks: Sequence[Array]) -> float:
    (fit, warm), rows, likelihood = solved, objective.rows, objective.likelihood
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    family, at_mean, total = likelihood.pointwise, rows.inward(fit.mean), 0.0
    vectors = warm.sites(), fit.form.row_variances(rows), likelihood.frequencies, *likelihood.data

    def step(
        own: tuple[Array, Array],
        sums: Array,
        block: Block,
        sites: Array,
        v: Array,
        count: Any,
        *data: Any,
    ) -> None:
        y, weight, offset = data
        eta, shared = linear_predictor(block, *at_mean, offset), linear_predictor(block, *own, None)
        copies = np.ones(len(y)) if count is None else np.maximum(count, 1)
        power, (tau, slope) = copies if weight is None else weight / copies, sites.T / copies

        def log_ratio(move: Any, variance: Array) -> Array:
            """The log mean of likelihood over site, where η - ``eta`` is N(move, variance)."""
            pull = slope + tau * move
            gap, spread = cavity(variance, tau, pull)
            site = (
                move * (slope + pull) + gap * pull - np.log1p(-np.minimum(tau * variance, 1 - 1e-8))
            )
            return family.tilted(eta + move + gap, spread, y, power)[0] + site / 2

        rest = np.maximum(v - shared**2, 0)
        with np.errstate(all="ignore"):
            logs = np.array([log_ratio(node * shared, rest) for node in nodes]) - log_ratio(0.0, v)
        block.add_transposed(weighted(np.fmax(logs, -1e3), copies * (power > 0)).T, sums)

    for positions in blocks:
        sds = np.zeros(objective.dim)
        sds[positions] = fit.form.precision_diagonal()[positions] ** -0.5
        work = Pass(
            partial(step, rows.inward(sds)),
            lambda: np.zeros((rows.d + 1, _NODES)),
            cost=40,
            extra=50,
        )
        by_level = rows.outward(rows.scan(work, *vectors)[0])[positions]
        top = by_level.max(1, keepdims=True)
        total += float(top.sum() + np.log(np.exp(by_level - top) @ (weights / weights.sum())).sum())
    return total
