"""What the models with a dispersion share: it is given, learned, or carried from an earlier fit."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._arguments import as_real
from fastapprox._later import changed
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.model import RegressionModel
from fastapprox.inference.given_dispersion import given_before
from fastapprox.kernels.hyper.scoring import NORMAL
from fastapprox.priors.dispersion import Dispersion
from fastapprox.priors.stated import Flat, GroupPrior, Normal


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
    mean = values.mean()
    sd = values.std()
    if not np.ptp(values):  # held at its mode: so the information of as many rows like these
        share = like.dispersed.at(max(mean, usual.low)).typical_share(like.share[0])
        sd = min((2 * earlier.n_obs) ** -0.5 / share, 3.0)
    low = min(usual.low, mean - 10)
    high = max(usual.high, mean + 10)
    return replace(usual, start=mean, low=low, high=high, prior=sd, density=NORMAL)


class DispersedModel(RegressionModel):
    """A subclass says how its dispersion is learned; ``_known`` has it if it is one number."""

    _known: float | None = None

    @abstractmethod
    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        """The hyperparameter, with its default prior."""

    def _continue_from(self, posterior: Any, vectors: dict[str, Any]) -> None:
        super()._continue_from(posterior, vectors)
        earlier = posterior._predictor
        name = earlier.dispersion_name
        if self._known is None and vectors.get(name) is None:
            self._known = given_before(posterior, name, earlier.family.dispersion)

    def _with_dispersion(self, likelihood: Likelihood, prior: Any, vectors: Any) -> Likelihood:
        if self._known is not None:
            return likelihood.with_family(type(likelihood.dispersed)(self._known))
        dispersion = _carried(self._dispersion(likelihood), prior, likelihood)
        if isinstance(prior, Flat):
            dispersion = changed(dispersion, prior=None)
        return likelihood.with_family(likelihood.dispersed.at(dispersion.start), dispersion)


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
        self._known = as_positive(shape, "shape")
        stated = Stated(prior, intercept_prior, group_prior)
        self._build(X, y, intercept, stated, weights=weights, offset=offset)
