"""How each term's group effects move when a sampler changes their hyperparameters.

The terms go from the coarsest to the finest. Each is rescaled by `Levels`, as the data see it with
the coarser terms known and the finer ones integrated out. The finer ones then take up the change,
as their conditional mean would, so that sums which the data pin down stay where they are. That
last step is triangular, and so has no Jacobian.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.levels import Effects, Levels
from fastapprox.priors.prior import Prior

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
    term : LearnedTerm
    matrices : ndarray of shape (count, effects, effects)
        One level's part of the term's matrices, in those units.
    levels : Levels
    forms : tuple of Form
        The covariance with the coarser terms held, and with this one too. Empty if none follows.
    finer : ndarray of shape (dim, 1)
        Marks the coefficients that follow.
    """

    block: Array
    units: Array
    term: LearnedTerm
    matrices: Array
    levels: Levels
    forms: tuple[Form, ...]
    finer: Array

    def apply(self, theta: Array, weights: Array) -> Effects:
        """Move ``theta`` (dim, chains) in place, to suit the term's weights (chains, count)."""
        before = theta[self.block]
        prior = np.einsum("kab,ck->abc", self.matrices, weights, order="C")
        effects = self.levels.at(before / self.units, prior)
        after = effects.values * self.units
        if self.forms:
            change = np.zeros(theta.shape)
            change[self.block] = after - before
            theta -= self.finer * self.forms[1].solve(self.finer * self.forms[0].times(change))
        theta[self.block] = after
        return effects

    def pull_back(self, effects: Effects, gradient: Array) -> Array:
        """Carry ``gradient`` back through `apply` in place, and return that in the weights."""
        followed: Any = 0.0
        if self.forms:
            solved = self.finer * self.forms[1].solve(self.finer * gradient)
            followed = self.forms[0].times(solved)[self.block]
        by_reference, by_prior = effects.pull_back((gradient[self.block] - followed) * self.units)
        gradient[self.block] = by_reference / self.units + followed
        return np.einsum("kab,cab->ck", self.matrices, by_prior)


def _given_others(objective: Regression, free: Sequence[LearnedTerm], q: Gaussian) -> Form:
    """Laplace's covariance, with the coefficients of all other terms held at the mean of ``q``."""
    columns = np.setdiff1d(range(objective.rows.p), np.hstack([term.positions for term in free]))
    held = (columns[:, None] + np.arange(0, objective.dim, objective.rows.p)).ravel()
    holding = replace(objective, prior=objective.prior.holding(held), terms=Prior(()))
    settings = rough_settings(q._theta)
    solver = choose_solver(holding, "laplace", settings)
    return solver.run(laplace, holding, settings, None).fit.form


def moves_of(objective: Regression, values: Array, q: Gaussian) -> Iterator[Move]:
    """For each sampled term that has levels; ``q`` is the fit under these ``values``.

    Any other term's coefficients stay centred, which mixes well where the data inform them.
    """
    m = objective.predictors
    found = [
        (term, own, covariance)
        for term, own in objective.terms.learned()
        if term.is_sampled and (covariance := term.level_covariance)
    ]
    found.sort(key=lambda each: len(each[0].positions) // each[2].effects)
    terms = [term for term, _, _ in found]
    forms = [_given_others(objective, terms[i:], q) for i in range(len(terms))]
    for i, (term, own, covariance) in enumerate(found):
        positions = term.positions.reshape(-1, covariance.effects)
        block = np.hstack([positions + k * objective.rows.p for k in range(m)])
        levels, size = block.shape
        form = forms[i]
        pairs = block.repeat(size, 1).ravel(), np.tile(block, size).ravel()
        covariances = form.entries(*pairs).reshape(levels, size, size)
        finer = np.zeros((m, objective.rows.p))
        for later in terms[i + 1 :]:
            finer[:, later.positions] = 1
        inflation = covariances.diagonal(0, 1, 2) * form.precision_diagonal()[block]
        follow = finer.any() and inflation.max() > _CONFOUNDED and not form.row_variance_error
        following = tuple(forms[i : i + 2]) if follow else ()

        units = np.broadcast_to(covariance.units, term.positions.shape).reshape(levels, -1)
        first_level = np.eye(positions.size, covariance.effects) * units[0]
        matrices = first_level.T @ term.matrices.times(first_level)
        matrices = np.kron(np.linalg.inv(coupling(m)), matrices)
        root = np.kron(np.linalg.cholesky(coupling(m)), covariance.root(values[own]))
        units = np.tile(units, m)
        covariances /= units[:, None] * units[:, :, None]
        scaled = Levels(root, q._theta[block] / units, covariances)
        yield Move(
            block.T, units.T[..., None], term, matrices, scaled, following, finer.reshape(-1, 1)
        )
