"""The objectives of an update that goes on learning its prior's sds."""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.drift import Step
from fastapprox.glm.updating.level_rows import LevelRows
from fastapprox.glm.updating.quadratic import mean_of
from fastapprox.inference.model import Fit
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.hyper import Hyper

_NO_WEIGHT = 1e-30


@dataclass(frozen=True, eq=False)
class Learning:
    """The batch and the earlier rows, under the chain's first priors.

    Attributes
    ----------
    quadratic : Regression
        The batch's rows, with all the earlier ones in a `CarriedPrior`.
    rows : LevelRows or None
        What stands better for a part of that.
    informed : float
        How many coefficients the other part decided.
    """

    quadratic: Regression
    rows: LevelRows | None
    informed: float

    @cached
    def whole(self) -> Regression:
        """The objective to fit: the levels' rows, the batch, and the rest of the quadratic."""
        return self._completed(self.quadratic)

    def earlier(self) -> Regression:
        """That of the earlier rows alone."""
        return self._completed(_without_batch(self.quadratic))

    def step(self, fit: Fit, leading: int) -> Step:
        """From the earlier fit to this one, as far as a quadratic had to follow it."""
        step = Step.of(self.quadratic, fit, leading)
        rest = _carried(self.whole)
        move = mean_of(step.objective, step.fit) - rest.posterior.mean
        parts = step.objective, step.fit, move, step.noise_move, step.intercepts, step.origin
        return _RelearnedStep(*parts, rest, self.informed)

    def given_earlier(self, hyper: Hyper) -> Regression:
        """`whole`, over the earlier rows' evidence at these sds, so its ELBO is the batch's."""
        whole = self.whole
        log_evidence = _carried(self.quadratic).log_mass(whole.central_values(hyper))
        return under(_carried(whole).varied(log_divisor=log_evidence), whole)

    def _completed(self, objective: Regression) -> Regression:
        if self.rows:
            objective = self.rows.before(objective)
        prior = _carried(objective)
        if weighs_by_noise(objective) and not objective.likelihood.family.quadratic:
            prior = prior.varied(deficit=_deficit(prior))
        return under(prior, objective)


@dataclass(frozen=True, eq=False)
class _RelearnedStep(Step):
    """Only the quadratic of ``rest`` can be off: not the group priors, and not the levels' rows."""

    rest: CarriedPrior
    informed: float

    @cached
    def gradient(self) -> Array:
        """That of the quadratic, after the move."""
        return self.rest.hessian_times(self.move)

    @cached
    def chance(self) -> float:
        """For rows in random order, whose precision grows alike in all directions."""
        return self.informed * self.batch_share

    @property
    def leverage(self) -> float:
        """The levels' rows do not mend a vague fixed effect, since they take it at their means."""
        return self.directions

    @property
    def directions(self) -> float:
        """At least the fixed effects."""
        return max(self.informed, len(self.objective.fixed_effects), 1)


def under(prior: CarriedPrior, objective: Regression) -> Regression:
    """With this prior, at the start of a search."""
    noise = objective.likelihood.dispersion
    start = np.append(prior.start, [noise.start] if noise else [])
    return replace(objective, prior=prior.at(start), terms=prior)


def weighs_by_noise(objective: Regression) -> bool:
    """Whether the dispersion that it learns is the earlier rows' too."""
    return isinstance(objective.terms, CarriedPrior) and objective.terms.log_noise is not None


def _carried(objective: Regression) -> CarriedPrior:
    assert isinstance(objective.terms, CarriedPrior)
    return objective.terms


def _deficit(prior: CarriedPrior) -> float:
    """How far the rows' quadratic falls below zero with free group effects. No deviance does."""
    assert prior.log_noise is not None
    wide = [each.high if each.is_scale else 0.0 for each in prior.hyperparameters]
    return max(-prior.loss_at(prior.at(np.array([*wide, prior.log_noise])).mean)[0], 0.0)


def _without_batch(objective: Regression) -> Regression:
    """The objective of the earlier rows alone, less a dispersion whose prior has a mass of 1."""
    likelihood = objective.likelihood
    rows = likelihood.rows
    weight = rows.place(rows.map(lambda y: np.full(len(y), _NO_WEIGHT), (), likelihood.data.y))
    likelihood = changed(
        likelihood,
        data=likelihood.data._replace(weight=weight),
        frequencies=weight,
        total=_NO_WEIGHT * rows.n,
        constant=0.0,
        merged=None,
        dispersion=likelihood.dispersion if weighs_by_noise(objective) else None,
    )
    return replace(objective, likelihood=likelihood)
