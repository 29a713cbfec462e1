"""Antithetic draws from a Gaussian, each weighed against the model that it approximates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Model, Objective, check_pair
from fastapprox.kernels.linalg import tiles


class Batch(NamedTuple):
    """Some pairs of draws, the Gaussian's mean ± each offset, in the user's coordinates.

    Attributes
    ----------
    offsets : ndarray of shape (dim, k)
    log_weights : ndarray of shape (2, k)
        log p - log q.
    mean_gradient, odd_gradients : ndarray
        Of the loss, as in `Pairs`; zero unless asked for.
    """

    offsets: Array
    log_weights: Array
    mean_gradient: Array
    odd_gradients: Array


def target_of(model: Model, q: Gaussian, name: str) -> Objective:
    """The objective that ``q`` approximates, once the two are seen to belong together."""
    check_pair(model, q, name)
    q._check_density()
    return model._whole()._objective_of(q)


def weighed_pairs(
    objective: Objective, q: Gaussian, count: int, rng: np.random.Generator, gradient: bool = False
) -> Iterator[Batch]:
    """Independent pairs, as many at a time as make one pass over the data worthwhile."""
    form = q._form
    between = objective.centring.seen_from(q._centring)
    mean = between.from_user(q._theta)
    to_user = objective.centring.gradient_to_user
    for part in tiles(count, step=int(np.clip(2**21 // q.dim, 8, 576))):
        offsets = form.draw(rng, part.stop - part.start)
        with np.errstate(over="ignore", invalid="ignore"):
            losses, *gradients = objective.at_pairs(mean, between.from_user(offsets), gradient)
        if not ((losses > -np.inf).all() and all(np.isfinite(g).all() for g in gradients)):
            raise ValueError(
                "The log density or its gradient is undefined at some draws. Pass a narrower "
                "Gaussian, or give a Density `bounds` for parameters with a limited range."
            )
        squares = np.einsum("ij,ij->j", offsets, form.times(offsets))
        log_q = (form.log_det - q.dim * LOG_2PI - squares) / 2
        log_weights = -losses - log_q - objective.optimism
        yield Batch(q._centring.to_user(offsets), log_weights, *map(to_user, gradients))
