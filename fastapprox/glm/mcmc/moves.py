"""How each term's group effects move when a sampler changes their hyperparameters.

The terms go from the coarsest to the finest. Each is rescaled by `Levels`, as the data see it with
the coarser terms known and the finer ones integrated out. The finer ones then take up the change,
as their conditional mean would, so that sums which the data pin down stay where they are. That
last step is triangular, and so has no Jacobian.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.mcmc.targets import rough_settings
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.priors.level_covariance import LevelCovariance
from fastapprox.priors.levels import Effects, Levels
from fastapprox.priors.prior import Prior
from fastapprox.priors.terms import PriorTerm

_CONFOUNDED = 2.0  # a level's variance over that given the finer terms, above which they follow


@dataclass(frozen=True, eq=False)
class Move:
    """One term's part in the map from reference coefficients to a chain's own.

    Attributes
    ----------
    block : ndarray of shape (effects, levels)
        Its positions among the coefficients.
    units : ndarray of shape (effects, levels, 1)
        In which ``levels`` sees them.
    own : ndarray
        Those of its hyperparameters, among all.
    levels : Levels
    forms : tuple of Form
        The covariance with the coarser terms held, and with this one too. Empty if none follows.
    finer : ndarray of shape (dim, 1)
        Marks the coefficients that follow.
    """

    block: Array
    units: Array
    own: Array
    levels: Levels
    forms: tuple[Form, ...]
    finer: Array

    def apply(self, theta: Array, values: Array) -> Effects:
        """Move ``theta`` (dim, chains) in place."""
        before = theta[self.block]
        effects = self.levels.at(before / self.units, values[self.own])
        effects = effects._replace(
            values=effects.values * self.units, pull=effects.pull / self.units
        )
        if self.forms:
            change = np.zeros(theta.shape)
            change[self.block] = effects.values - before
            theta -= self.finer * self.forms[1].solve(self.finer * self.forms[0].times(change))
        theta[self.block] = effects.values
        return effects

    def pull_back(self, effects: Effects, gradient: Array, by_values: Array) -> None:
        """Carry ``gradient`` back through `apply` in place, and add to the hyperparameters'."""
        followed: Any = 0.0
        if self.forms:
            solved = self.finer * self.forms[1].solve(self.finer * gradient)
            followed = self.forms[0].times(solved)[self.block]
        by_reference, by_own = effects.pull_back((gradient[self.block] - followed) * self.units)
        gradient[self.block] = by_reference / self.units + followed
        by_values[self.own] += by_own


def _coupled_roots(
    covariance: LevelCovariance, predictors: int, values: Array
) -> tuple[Array, Array]:
    """As `LevelCovariance.root_and_derivatives`, for a level's effects in all linear predictors."""
    root, derivatives = covariance.root_and_derivatives(values)
    if predictors == 1:
        return root, derivatives
    coupled = np.linalg.cholesky(coupling(predictors))
    return np.kron(coupled, root), np.kron(coupled, derivatives)


def _given_others(objective: Regression, free: list[PriorTerm], q: Gaussian) -> Form:
    """Laplace's covariance, with the coefficients of all other terms held at the mean of ``q``."""
    columns = np.setdiff1d(range(objective.rows.p), np.hstack([term.positions for term in free]))
    held = (columns[:, None] + np.arange(0, objective.dim, objective.rows.p)).ravel()
    holding = replace(objective, prior=objective.prior.holding(held), terms=Prior(()))
    settings = rough_settings(q._theta)
    solver = choose_solver(holding, "laplace", settings)
    return solver.run(laplace, holding, settings, None).fit.form


def moves_of(objective: Regression, values: Array, q: Gaussian) -> Iterator[Move]:
    """For each term whose hyperparameters have a prior; ``q`` is the fit under these ``values``."""
    m = objective.predictors
    found = []
    for term, own in objective.terms.split(np.arange(len(values))):
        if term.level_covariance and all(each.prior is not None for each in term.hyperparameters):
            block = term.positions.reshape(-1, term.level_covariance.effects)
            found.append((term, own, np.hstack([block + k * objective.rows.p for k in range(m)])))
    found.sort(key=lambda each: len(each[2]))
    terms = [term for term, _, _ in found]
    forms = [_given_others(objective, terms[i:], q) for i in range(len(terms))]
    for i, (term, own, block) in enumerate(found):
        levels, size = block.shape
        form = forms[i]
        pairs = block.repeat(size, 1).ravel(), np.tile(block, size).ravel()
        covariances = form.entries(*pairs).reshape(levels, size, size)
        finer = np.zeros((q.dim, 1))
        for _, _, later in found[i + 1 :]:
            finer[later] = 1
        inflation = covariances.diagonal(0, 1, 2) * form.precision_diagonal()[block]
        follow = finer.any() and inflation.max() > _CONFOUNDED and not form.row_variance_error

        assert term.level_covariance is not None
        units = np.tile(
            np.broadcast_to(term.level_covariance.units, term.positions.shape).reshape(levels, -1),
            m,
        )
        covariances /= units[:, None] * units[:, :, None]
        roots = partial(_coupled_roots, term.level_covariance, m)
        scaled = Levels(roots, values[own], q._theta[block] / units, covariances)
        following = tuple(forms[i : i + 2]) if follow else ()
        yield Move(block.T, units.T[..., None], own, scaled, following, finer)
