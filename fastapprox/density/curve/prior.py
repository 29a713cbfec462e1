"""A curve's prior, as further residuals whose squares add to those of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.optimize.line_search import Box
from fastapprox.priors.stated import Flat, Normal


@dataclass(frozen=True, eq=False)
class PriorRows:
    """Minus the log prior is ``constant`` plus half the squares of ``rows @ (theta - mean)``.

    There is a row for each parameter that is not flat. ``stated`` is what a result reports.
    """

    rows: Array
    mean: Array
    constant: float
    stated: object

    def residuals(self, theta: Array) -> Array:
        """At one point, or at each row."""
        return (theta - self.mean) @ self.rows.T


def read_prior(prior: Any, names: tuple[str, ...], box: Box) -> PriorRows:
    """From what `Curve` takes as ``prior``."""
    dim = len(names)
    if prior is None or isinstance(prior, Flat):
        return PriorRows(np.empty((0, dim)), np.zeros(dim), 0.0, Flat())
    if isinstance(prior, Gaussian):
        labels = names if prior._labels is None else tuple(prior._labels)
        if prior.dim != dim or set(labels) != set(names):
            raise ValueError(
                f"prior has {prior.dim} parameters, which are not the curve's {listing(names)}. "
                "Use its marginal, or give the curve those names."
            )
        ordered = prior if labels == names else prior.marginal([labels.index(n) for n in names])
        stated: Any = Gaussian(ordered.mean, scale=ordered.scale)
        mean = stated.mean
        sd = stated.sd
        rows = np.linalg.inv(stated._square_root())
    else:
        mean, sd = _independent(prior, names)
        rows = np.diag(1 / sd)[sd < np.inf]
        stated = Normal._unchecked(mean, sd)
    kept = sd < np.inf
    constant = len(rows) * LOG_2PI / 2 - np.linalg.slogdet(rows[:, kept])[1]
    low, high = ((limit - mean)[kept] / sd[kept] for limit in box)
    return PriorRows(rows, mean, float(constant + _log_probability(low, high).sum()), stated)


def _log_probability(low: Array, high: Array) -> Array:
    """Of a standard normal between limits, by the tail in which it keeps its digits."""
    far, near = log_ndtr(np.where(low > 0, [-high, -low], [low, high]))
    return near + np.log1p(-np.exp(far - near))


def _independent(prior: Any, names: tuple[str, ...]) -> tuple[Array, Array]:
    """Means and sds, which are infinite where the prior is flat."""
    mean = np.zeros(len(names))
    sd = np.full(len(names), np.inf)
    parts = [(np.arange(len(names)), prior)]
    if isinstance(prior, Mapping):
        parts = [(np.array([_position(name, names)]), part) for name, part in prior.items()]
    for at, part in parts:
        if isinstance(part, Flat):
            continue
        if not isinstance(part, Normal) or part.autoscale:
            raise TypeError(
                "A Curve's prior must be fa.Flat, fa.Normal without autoscale, a dictionary of "
                f"those by parameter, or a Gaussian such as an earlier posterior, not {part!r:.80}."
            )
        if not {np.size(part.mean), np.size(part.sd)} <= {1, len(at)}:
            raise ValueError(
                f"prior needs scalars, or one value for each of {listing(names[i] for i in at)}."
            )
        mean[at], sd[at] = (
            part._ordered(each, [names[i] for i in at].copy) for each in ("mean", "sd")
        )
    return mean, sd


def _position(name: Any, names: tuple[str, ...]) -> int:
    if name not in names:
        close = get_close_matches(str(name), names, n=1)
        raise ValueError(
            f"prior has {name!r}, but the parameters are {listing(names)}."
            + (f" Is {close[0]!r} meant?" if close else "")
        )
    return names.index(name)
