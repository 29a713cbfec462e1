"""The error of expectations taken at fixed points, from other sets of such points."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.fitting.sweeps import Sweep
from fastapprox.glm.objective import Regression


def on_points(objective: Regression, level: int, seed: int = 0) -> Regression:
    """The objective whose family averages on this set of points."""
    of = objective.likelihood
    return replace(objective, likelihood=replace(of, family=of.family.on_points(level, seed)))


class Replicates(NamedTuple):
    """A sweep's expected loss and its gradient, on the fit's own points and then on other sets."""

    losses: Array
    gradients: Array

    @classmethod
    def of(cls, objective: Regression, level: int, sweep: Sweep, others: int) -> "Replicates":
        """In a pass for each set."""
        averaged = objective.averaged(sweep.variances)
        found = [on_points(averaged, level, i).evaluate(sweep.mean) for i in range(others + 1)]
        return cls(np.array([at.loss for at in found]), np.array([at.gradient for at in found]))

    def optimism(self) -> tuple[float, float]:
        """What the ELBO gained by fitting its own points, and the standard error of that."""
        others = self.losses[1:]
        return float(others.mean() - self.losses[0]), math.sqrt(others.var(ddof=1) / len(others))

    def errors(self, objective: Regression, sweep: Sweep) -> tuple[float, float]:
        """The mean's standard error in the full posterior's sds: over all directions, and at worst.

        The worst is a coefficient's, which only a factor tells.
        """
        count, dim = self.gradients.shape
        pulls = (self.gradients - self.gradients.mean(0)).T / math.sqrt(count - 1)
        if sweep.factor is None:
            moves = objective.operator(sweep.proposal).solve(pulls, relative=0.03).x
            worst = 0.0
        else:
            moves = sweep.factor.form.solve(pulls)
            worst = math.sqrt(np.max(np.square(moves).sum(1) / sweep.factor.variances))
            worst /= 1 + math.log(2 * dim) / (count - 1)  # the largest of many estimates overstates
        typical = math.sqrt(max(np.vdot(pulls, moves), 0) / dim)
        return typical, max(typical, worst)
