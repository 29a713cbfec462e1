"""A correction to the evidence, for the rows that share a level.

With a few skewed rows in each level, EP's group sds are too small. `factorised.py` has what its
evidence and its mean lack.

EP does not serve several linear predictors, so there VI is corrected. Its evidence is too low by
its divergence from the posterior, which grows with the group sd, and is mostly a sum over levels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Correction, Evidence
from fastapprox.glm.hierarchy.factorised import (
    Factorised,
    SiteFit,
    corrections,
    log_means,
    normalised,
)
from fastapprox.glm.hierarchy.level_quadrature import (
    Levels,
    error_bound,
    learned_effects,
    spherical_radial_rule,
)
from fastapprox.kernels.hyper.ascent import Trial

_NEGLIGIBLE = 0.1  # standard errors


def correction_for(evidence: Evidence, best: Trial) -> Correction:
    """It is zero unless this is the model's best method, and could move a group sd by enough."""
    objective = evidence.objective
    best_method = "ep" if objective.predictors == 1 else "vi"
    if evidence.method != best_method or not objective.levels:
        return Correction()
    if not evidence.smooth:
        return Correction()
    return _OfEp(evidence, best) if best_method == "ep" else _OfVi(evidence, best)


class _OfEp(Correction):
    """A sum over the factors that need it at the mode ``best``."""

    def __init__(self, evidence: Evidence, best: Trial) -> None:
        self._evidence = evidence
        self._latest = best, corrections(evidence.objective, self._site_fit(best))

    def __call__(self, trial: Trial) -> float:
        return sum(each.log_correction() for each in self._at(trial))

    def mean_shift(self, trial: Trial) -> Array | float:
        gradients = [each.gradient() for each in self._at(trial)]
        return self._evidence.covariance_times(trial, np.sum(gradients, 0)) if gradients else 0.0

    def _at(self, trial: Trial) -> list[Factorised]:
        latest, terms = self._latest
        if terms and trial is not latest:
            fit = self._site_fit(trial)
            terms = [each.at(fit) for each in terms]
            self._latest = trial, terms
        return terms

    def _site_fit(self, trial: Trial) -> SiteFit:
        given = self._evidence.objective.at(trial.x)
        fit, warm = self._evidence.solved(trial)
        variances = fit.form.row_variances(given.rows)
        tol = self._evidence.settings.tol
        return SiteFit(
            given.likelihood, given.prior.precision, fit.mean, warm.sites(), variances, tol
        )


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
        return sum(each.divergence() for each in self._at(trial))

    def mean_shift(self, trial: Trial) -> Array | float:
        gradients = [each.gradient() for each in self._at(trial)]
        return self._evidence.covariance_times(trial, np.sum(gradients, 0)) if gradients else 0.0

    def _at(self, trial: Trial) -> Iterator["_Remainders"]:
        for effect in self._effects:
            likelihood = self._evidence.objective.likelihood
            fit = self._evidence.solved(trial).fit
            yield _Remainders.of(Levels.of(likelihood, fit.mean, fit.form, effect))


class _Remainders(NamedTuple):
    """What VI's parabola leaves of each level's loss: r, of shape (levels, points).

    The exact posterior is proportional to VI's Gaussian times exp(-r). That parabola is the
    least-squares one under the Gaussian. Finding it again at the points takes out what the other
    coefficients' variance adds to it.
    """

    levels: Levels
    points: Array
    weights: Array
    values: Array

    @classmethod
    def of(cls, levels: Levels) -> "_Remainders":
        m = levels.positions.shape[1]
        # The even part of a parabola has m (m + 1) / 2 terms, and needs more directions than that.
        points, weights = spherical_radial_rule(m, m + 2)
        losses = levels.losses(points)
        i, j = np.tril_indices(m)
        terms = np.column_stack([np.ones(len(points)), points, points[:, i] * points[:, j]])
        weighed = terms * weights[:, None]
        parabolas = terms @ np.linalg.solve(terms.T @ weighed, (losses @ weighed).T)
        return cls(levels, points, weights, losses - parabolas.T)

    def divergence(self) -> float:
        """Σ log E exp(-r) over the levels."""
        return float(log_means(-self.values, self.weights).sum())

    def gradient(self) -> Array:
        """The posterior mean of that of -Σ r: of the parabolas' gradient, less the loss's.

        The first is linear, so its mean is that of the loss's under weights with the same mean.
        """
        posterior = normalised(-self.values, self.weights)
        linear = self.weights * (1 + posterior @ self.points @ self.points.T)
        return self.levels.gradient(self.points, linear - posterior)
