"""A correction to the evidence, for the rows that share a level.

With a few skewed rows in each level, EP's group sds are too small. `factorised.py` has what its
evidence and its mean lack.

EP does not serve several linear predictors, so there VI is corrected. Its evidence is too low by
its divergence from the posterior, which grows with the group sd, and is mostly a sum over levels.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Correction, Evidence
from fastapprox.glm.hierarchy.factorised import (
    FOR_EVIDENCE,
    Factorised,
    is_worth_correcting,
    log_means,
)
from fastapprox.glm.hierarchy.level_quadrature import (
    Levels,
    error_bound,
    learned_effects,
    spherical_radial_rule,
)
from fastapprox.glm.hierarchy.own_parts import OwnParts, learned_factors
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved
from fastapprox.kernels.hyper.ascent import Trial

_NEGLIGIBLE = 0.1  # standard errors


def correction_for(evidence: Evidence, best: Trial) -> Correction:
    """It is zero unless this is the model's best method, and could move a group sd by enough."""
    objective = evidence.objective
    best_method = "ep" if objective.predictors == 1 else "vi"
    if evidence.method != best_method or not objective.levels or objective.prior.sd is None:
        return Correction()
    if not evidence.smooth:
        return Correction()
    return _OfEp(evidence, best) if best_method == "ep" else _OfVi(evidence, best)


class _OfEp(Correction):
    """A sum over the factors that need it at the mode ``best``."""

    def __init__(self, evidence: Evidence, best: Trial) -> None:
        self._evidence = evidence
        self._factors = list(learned_factors(evidence.objective))
        rows = evidence.objective.rows.n
        parts = self._own_parts(best)[1]
        self._factors = [each.factor for each in parts if is_worth_correcting(each, rows)]

    def __call__(self, trial: Trial) -> float:
        return sum(each.log_correction() for each in self._factorised(trial))

    def mean_shift(self, trial: Trial) -> Array | float:
        if not self._factors:
            return 0.0
        gradient = np.sum([each.gradient() for each in self._factorised(trial)], 0)
        return self._evidence.covariance_times(trial, gradient)

    def _own_parts(self, trial: Trial) -> tuple[Likelihood, list[OwnParts]]:
        given = self._evidence.objective.at(trial.x)
        sites = self._evidence.solved(trial).warm.sites()
        arguments = given.likelihood, given.prior.precision, sites
        return given.likelihood, [OwnParts.of(factor, *arguments) for factor in self._factors]

    def _factorised(self, trial: Trial) -> list[Factorised]:
        if not self._factors:
            return []
        fit, warm = self._evidence.solved(trial)
        likelihood, parts = self._own_parts(trial)
        fitted = likelihood, fit.mean, warm.sites(), fit.form.row_variances(likelihood.rows)
        tol = self._evidence.settings.tol
        return [Factorised(*fitted, each, FOR_EVIDENCE, tol) for each in parts]


class _OfVi(Correction):
    """A sum over the group effects that need it at the mode ``best``."""

    def __init__(self, evidence: Evidence, best: Trial) -> None:
        self._evidence = evidence
        objective = evidence.objective
        diagonal = evidence.solved(best).fit.form.precision_diagonal()
        self._effects = [
            effect
            for effect in learned_effects(objective)
            if error_bound(objective, diagonal, effect) > _NEGLIGIBLE
        ]

    def __call__(self, trial: Trial) -> float:
        if not self._effects:
            return 0.0
        given = self._evidence.objective.at(trial.x)
        solved = self._evidence.solved(trial)
        return sum(_vi_divergence(given, solved, effect) for effect in self._effects)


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
    return float(log_means(parabolas.T - losses, weights).sum())
