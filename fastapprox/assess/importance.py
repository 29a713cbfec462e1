"""Draws from a Gaussian, each weighed against the model that it approximates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Model, Objective, as_model
from fastapprox.kernels.linalg import tiles


class Batch(NamedTuple):
    """Some draws, as columns.

    Attributes
    ----------
    offsets : ndarray of shape (dim, k)
        From the Gaussian's mean, in the user's coordinates.
    log_weights : ndarray of shape (k,)
        log p - log q.
    gradients : ndarray of shape (dim, k) or None
        Of the loss, in the user's coordinates.
    """

    offsets: Array
    log_weights: Array
    gradients: Array | None


def target_of(model: Model, q: Gaussian, name: str) -> Objective:
    """The objective that ``q`` approximates, once the two are seen to belong together."""
    as_model(model)
    if not isinstance(q, Gaussian):
        raise TypeError(f"{name} must be a posterior or a fa.Gaussian, not a {type(q).__name__}.")
    if q.dim != model.dim:
        raise ValueError(
            f"{name} has {q.dim:,} entries, but the model has {model.dim:,} parameters. Pass the "
            "model that it was fitted to."
        )
    ours, theirs = (getattr(each, "columns", None) for each in (model._lazy_names, q._labels))
    if isinstance(q._labels, tuple) and set(q._labels) == set(model._lazy_names):
        ours, theirs = tuple(model._lazy_names), q._labels
    if ours and theirs and ours != theirs:
        raise ValueError(
            f"{name} has the columns {listing(theirs)}, but the model has {listing(ours)}. Pass "
            "the model that it was fitted to."
        )
    q._check_density()
    return model._objective_of(q)


def weighed_draws(
    objective: Objective, q: Gaussian, count: int, rng: np.random.Generator, gradient: bool = False
) -> Iterator[Batch]:
    """Independent draws, as many at a time as make one pass over the data worthwhile."""
    form, between = q._form, objective.centring.seen_from(q._centring)
    for part in tiles(count, step=int(np.clip(2**22 // q.dim, 8, 1024))):
        offsets = form.draw(rng, part.stop - part.start)
        points = between.from_user(offsets + q._theta[:, None])
        with np.errstate(over="ignore", invalid="ignore"):
            losses, gradients = objective.at_draws(np.ascontiguousarray(points.T), gradient)
        if (
            not (losses > -np.inf).all()
            or not np.isfinite(0 if gradients is None else gradients).all()
        ):
            raise ValueError(
                "The log density or its gradient is undefined at some draws. Pass a narrower "
                "Gaussian, or give a Density `bounds` for parameters with a limited range."
            )
        squares = np.einsum("ij,ij->j", offsets, form.times(offsets))
        log_q = (form.log_det - q.dim * LOG_2PI - squares) / 2
        pulls = None if gradients is None else objective.centring.gradient_to_user(gradients.T)
        yield Batch(q._centring.to_user(offsets), -losses - log_q, pulls)
