"""What the models with a dispersion share: it is given, learned, or carried from an earlier fit."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._arguments import as_real
from fastapprox._types import Array
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.model import RegressionModel
from fastapprox.priors.dispersion import CarriedDispersion, Dispersion
from fastapprox.priors.stated import Flat, GroupPrior, Normal

_SERIES = 15.0  # from here on, four terms of Stirling's series err by under 1e-13


def stirling_error(x: Any) -> Array:
    """Log Γ(x) less Stirling's formula, with none of the cancellation in that difference."""
    from scipy.special import gammaln

    s = 1 / np.square(x)
    series = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / x
    direct = gammaln(x) - (x - 0.5) * np.log(x) + x - math.log(2 * math.pi) / 2
    return np.where(x < _SERIES, direct, series)


def as_positive(value: Any, name: str) -> float | None:
    """A dispersion that is given as one number, or None."""
    if value is None:
        return None
    number = as_real(value, name)
    if number.ndim or isinstance(value, bool) or not 1e-140 < number < 1e140:
        raise ValueError(
            f"{name} must be a positive number, or None to learn it; not {value!r:.80}."
        )
    return float(number)


def _carried(usual: Dispersion, earlier: Any, like: Likelihood) -> Dispersion:
    """With the posterior of ``earlier`` as its prior, if that learned it too."""
    hyper: Any = getattr(earlier, "hyper", None)
    if not hyper or usual.name not in hyper.names:
        return usual
    values = usual.unconstrained(hyper._draws._points[hyper.names.index(usual.name)])
    mean, sd = values.mean(), values.std()
    if not np.ptp(values):  # held at its mode: so the information of as many rows like these
        share = like.dispersed.typical_share(like.share[0], usual.natural(mean))
        sd = min((2 * earlier.n_obs) ** -0.5 / share, 3.0)
    limits = {"low": min(usual.low, mean - 10), "high": max(usual.high, mean + 10)}
    return CarriedDispersion(**{**vars(usual), **limits, "start": mean, "prior": sd})


class DispersedModel(RegressionModel):
    """A subclass says how its dispersion is learned; ``_known`` has it if it is one number."""

    _known: float | None = None

    @abstractmethod
    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        """The hyperparameter, with its default prior."""

    def _with_dispersion(self, likelihood: Likelihood, prior: Any, vectors: Any) -> Likelihood:
        likelihood = replace(likelihood, observed=likelihood.data)
        if self._known is not None:
            likelihood = replace(likelihood, family=type(likelihood.dispersed)(self._known))
            return likelihood.given(self._known)
        dispersion = _carried(self._dispersion(likelihood), prior, likelihood)
        if isinstance(prior, Flat):
            dispersion = replace(dispersion, prior=None)
        return replace(likelihood, dispersion=dispersion).at(dispersion.start)


class ShapeModel(DispersedModel):
    """A model with a log link, whose variance has the term μ² / shape."""

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        shape: float | None = None,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        self._known, stated = (
            as_positive(shape, "shape"),
            Stated(prior, intercept_prior, group_prior),
        )
        self._build(X, y, intercept, stated, weights=weights, offset=offset)
