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
from fastapprox.priors.levels import Effects, Levels
from fastapprox.priors.prior import Prior
from fastapprox.priors.terms import Fixed, PriorTerm

_PINNED = 1e-5  # the prior sd that holds a coefficient in place, in its posterior sds
_CONFOUNDED = 2.0  # a level's variance over that given the finer terms, above which they follow


@dataclass(frozen=True, eq=False)
class Move:
    """One term's part in the map from reference coefficients to a chain's own.

    Attributes
    ----------
    block : ndarray of shape (effects, levels)
        Its positions among the coefficients.
    own : ndarray
        Those of its hyperparameters, among all.
    levels : Levels
    forms : tuple of Form
        The covariance with the coarser terms pinned, and with this one too. Empty if none follows.
    finer : ndarray of shape (dim, 1)
        Marks the coefficients that follow.
    """

    block: Array
    own: Array
    levels: Levels
    forms: tuple[Form, ...]
    finer: Array

    def apply(self, theta: Array, values: Array) -> Effects:
        """Move ``theta`` (dim, chains) in place."""
        before = theta[self.block]
        effects = self.levels.at(before, values[self.own])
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
        by_reference, by_own = effects.pull_back(gradient[self.block] - followed)
        gradient[self.block] = by_reference + followed
        by_values[self.own] += by_own


def _coupled_root(term: Any, predictors: int, values: Array) -> Array:
    """The root of the covariance of a level's effects in all the linear predictors."""
    root = term.root(values)
    return root if predictors == 1 else np.kron(np.linalg.cholesky(coupling(predictors)), root)


def _pinned(objective: Regression, values: Array, free: list[PriorTerm], q: Gaussian) -> Form:
    """Laplace's covariance, with the coefficients of all other terms held at the mean of ``q``."""
    terms, kept, sd = [], [], _PINNED * np.sqrt(1 / q._form.precision_diagonal())
    for term, own in objective.terms.split(values):
        held = Fixed(term.positions, np.zeros(len(term.positions)), sd[term.positions])
        terms.append(term if term in free else held)
        kept += own.tolist() * (term in free)
    prior = Prior(tuple(terms), objective.predictors).at(np.array(kept))
    mean = q._theta.reshape(objective.predictors, -1).copy()
    for term in free:
        mean[:, term.positions] = 0
    pinned = replace(objective, prior=replace(prior, mean=mean.ravel()), terms=Prior(()))
    settings = rough_settings(q._theta)
    return choose_solver(pinned, "laplace", settings).run(laplace, pinned, settings, None).fit.form


def moves_of(objective: Regression, values: Array, q: Gaussian) -> Iterator[Move]:
    """For each term whose hyperparameters have a prior; ``q`` is the fit under these ``values``."""
    m, found = objective.predictors, []
    for term, own in objective.terms.split(np.arange(len(values))):
        if len(own) and all(each.prior is not None for each in term.hyperparameters):
            block = term.positions.reshape(-1, len(_coupled_root(term, 1, values[own])))
            found.append((term, own, np.hstack([block + k * objective.rows.p for k in range(m)])))
    found.sort(key=lambda each: len(each[2]))
    terms = [term for term, _, _ in found]
    forms = [_pinned(objective, values, terms[i:], q) for i in range(len(terms))]
    for i, (term, own, block) in enumerate(found):
        (levels, size), form, finer = block.shape, forms[i], np.zeros((q.dim, 1))
        pairs = block.repeat(size, 1).ravel(), np.tile(block, size).ravel()
        covariances = form.entries(*pairs).reshape(levels, size, size)
        for _, _, later in found[i + 1 :]:
            finer[later] = 1
        inflation = covariances.diagonal(0, 1, 2) * form.precision_diagonal()[block]
        follow = finer.any() and inflation.max() > _CONFOUNDED and not form.row_variance_error
        root = partial(_coupled_root, term, m)
        scaled = Levels(root, values[own], q._theta[block], covariances)
        yield Move(block.T, own, scaled, tuple(forms[i : i + 2]) if follow else (), finer)
