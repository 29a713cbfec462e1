"""The rough fits that whiten a regression for a sampler, and the target of a wide one."""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.ep import ep
from fastapprox.glm.laplace import laplace
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.glm.solvers.solver import Solved
from fastapprox.glm.solvers.subspace import SubspaceSolver, rows_spanned
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Whitened
from fastapprox.kernels.linalg import tiles

_MOST_FOR_EP = 2000  # coefficients; beyond, its sweeps cost more than they save the sampler


def starts_by_ep(objective: Regression) -> bool:
    """Whether EP's Gaussian is worth its cost, where the target fits none of its own."""
    plain = not objective.hyperparameters and not is_wide(objective)
    return plain and objective.rows.in_memory and objective.dim <= _MOST_FOR_EP


def rough_settings(start: Array | None = None) -> Settings:
    """For a fit that need only come near."""
    return Settings("auto", 0.05, 50, start, np.random.default_rng(0))


def rough_fit(objective: Regression) -> Gaussian:
    """A Gaussian that is good enough to whiten by."""
    solver = choose_solver(objective, "laplace", rough_settings())
    by_ep = objective.predictors == 1 and objective.dim - objective.levels <= _MOST_FOR_EP
    fit = solver.run(
        ep if by_ep and solver.exact else laplace, objective, rough_settings(), None
    ).fit
    return Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring)


class Marginalised(Whitened):
    """The data see only the span of the rows, so chains run there; the rest is the prior's."""

    def __init__(self, objective: Regression) -> None:
        def method(small: Regression, *rest: Any) -> Solved:
            solved = (ep if small.predictors == 1 else laplace)(small, *rest)
            Whitened.__init__(
                self, small, Gaussian._of(solved.fit.mean, solved.fit.form, Centring())
            )
            return solved

        self._lifted: Any = SubspaceSolver().run(method, objective, rough_settings(), None).fit
        self.size, self._predictors = objective.dim, objective.predictors

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """Lift each draw, and add an independent one of what the data cannot see."""
        fit, basis = self._lifted, self._lifted.form.basis
        columns = draws.reshape(len(draws), -1) - self._q._theta[:, None]
        unseen = Subspace(basis, Dense(np.zeros((len(draws), len(draws))), True))
        lifted = np.empty((self.size, columns.shape[1]))
        for part in tiles(columns.shape[1], step=max(64, 2**18 // self.size)):
            theta = unseen.draw(rng, part.stop - part.start) + fit.mean[:, None]
            theta += basis.lift(columns[:, part], basis.sd**2, self._predictors)
            lifted[:, part] = fit.centring.to_user(theta)
        return lifted.reshape(self.size, *draws.shape[1:])


def is_wide(objective: Regression) -> bool:
    """Whether `Marginalised` would save much."""
    spanned = None if objective.flat_slopes else rows_spanned(objective)
    return spanned is not None and 2 * spanned <= objective.rows.d and spanned <= _MOST_FOR_EP
