"""Corrections to the evidence and the mean, for the rows that share a level.

With a few skewed rows in each level, EP's group sds are too small. `factorised.py` has what its
evidence and its mean lack.

EP does not serve several linear predictors, so there VI is corrected. Its evidence is too low by
its divergence from the posterior, which grows with the group sd, and is mostly a sum over levels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Corrector, Evidence
from fastapprox.glm.hierarchy.factorised import Factorised, SiteFit, corrections
from fastapprox.glm.hierarchy.groupings import learned_groupings
from fastapprox.glm.hierarchy.level_quadrature import (
    Levels,
    error_bound,
    log_means,
    normalised,
    spherical_radial_rule,
)
from fastapprox.glm.objective import Regression
from fastapprox.kernels.hyper.ascent import Trial

_NEGLIGIBLE = 0.1  # standard errors
_MOST_TOGETHER = 8  # coefficients of a level. The rule has about 8 points for each pair of them.


def corrector_for(evidence: Evidence, best: Trial) -> Corrector | None:
    """None unless this is the model's best method, and that is off by enough at the mode."""
    objective = evidence.objective
    best_method = "ep" if objective.predictors == 1 else "vi"
    if evidence.method != best_method or not objective.levels or not evidence.smooth:
        return None
    if best_method == "ep":
        terms = corrections(objective, _site_fit(evidence, best))
        return _OfEp((best, terms)) if terms else None
    diagonal = evidence.solved(best).fit.form.precision_diagonal()
    skewed = [
        effects
        for effects in _integrated_together(objective)
        if error_bound(objective, diagonal, effects.ravel()) > _NEGLIGIBLE
    ]
    return partial(_of_vi, skewed) if skewed else None


@dataclass(eq=False)
class _OfEp:
    """The last two trials with their terms. Differences ask about the mode's again and again."""

    latest: tuple[Trial, list[Factorised]]
    earlier: tuple[Trial, list[Factorised]] | None = None

    def __call__(self, evidence: Evidence, trial: Trial) -> list[Factorised]:
        if trial is not self.latest[0]:
            asked = self.earlier
            if asked is None or trial is not asked[0]:
                fit = _site_fit(evidence, trial)
                asked = trial, [each.at(fit) for each in self.latest[1]]
            self.earlier = self.latest
            self.latest = asked
        return self.latest[1]


def _site_fit(evidence: Evidence, trial: Trial) -> SiteFit:
    given = evidence.objective.at(trial.x)
    fit, warm = evidence.solved(trial)
    variances = evidence.row_variances(trial)
    tol = evidence.settings.tol
    return SiteFit(given.likelihood, given.prior.precision, fit.mean, warm.sites(), variances, tol)


def _integrated_together(objective: Regression) -> Iterator[Array]:
    """Positions (levels, effects): a term's intercepts with its few slopes, or else each alone."""
    rows = objective.rows
    for positions, picks, *_ in learned_groupings(objective):
        effects = positions.shape[1]
        is_few = effects > 1 and effects * objective.predictors <= _MOST_TOGETHER
        if is_few and not rows.max(lambda x: abs(x[:, 0] - 1), rows.times(picks[: rows.p, 0])):
            yield positions
        else:
            yield from positions.T[:, :, None]


def _of_vi(skewed: Sequence[Array], evidence: Evidence, trial: Trial) -> list["_Remainders"]:
    fit = evidence.solved(trial).fit
    likelihood = evidence.objective.likelihood
    return [_Remainders.of(Levels.of(likelihood, fit.mean, fit.form, each)) for each in skewed]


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

    def log_correction(self) -> float:
        """Σ log E exp(-r) over the levels."""
        return float(log_means(-self.values, self.weights).sum())

    def gradient(self) -> Array:
        """The posterior mean of that of -Σ r: of the parabolas' gradient, less the loss's.

        The first is linear, so its mean is that of the loss's under weights with the same mean.
        """
        posterior = normalised(-self.values, self.weights)
        linear = self.weights * (1 + posterior @ self.points @ self.points.T)
        return self.levels.gradient(self.points, linear - posterior)
