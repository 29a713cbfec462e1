"""How observations scatter around their mean.

A ``mean`` has rows on its first axis and draws on its last; a ``dispersion`` broadcasts with it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy.special import gammaincinv, ndtri

from fastapprox._types import Array
from fastapprox.kernels.counts import poisson_quantiles
from fastapprox.kernels.runtime.jit import frozen

_LARGEST_RATE = 1e18  # whose counts int64 holds


class Noise(ABC):
    """The distribution of y given E[y].

    Attributes
    ----------
    parameter : str or None
        The name of its dispersion, among a fit's hyperparameters.
    dtype : type
        Of a draw.
    is_class : bool
        Whether y is one of two or more classes.
    """

    parameter: ClassVar[str | None] = None
    dtype: ClassVar[type] = np.int64
    is_class: ClassVar[bool] = False

    @property
    def is_continuous(self) -> bool:
        """Whether y has a density, and not probabilities."""
        return self.dtype is np.float64

    @abstractmethod
    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        """One observation for each row and draw; a class is given by its position."""

    def draw_trials(self, mean: Array, trials: Array, rng: np.random.Generator) -> Array:
        """The successes in each row's trials."""
        raise ValueError("trials applies only to a model of two outcomes. Leave it out.")

    def quantiles(self, dispersion: Any, shares: Array) -> Callable[[Array], Array]:
        """A map from means to observations, which takes the place of random numbers.

        ``shares``, of shape (2, draws), are spread evenly over the unit square.
        """
        raise NotImplementedError

    def events(self, share: Array) -> float:
        """The events in an average row, which limit what the rows can tell of the coefficients.

        ``share`` is the mean of y, or each class's share of the rows.
        """
        return 1.0

    def check_numeric(self) -> None:  # noqa: B027
        """Raise unless y is a number, and so has `quantiles`."""


class _Labels(Noise):
    is_class = True

    def events(self, share: Array) -> float:
        if len(share) > 1:
            return 1 - float(share.max())
        return min(float(share[0]), 1 - float(share[0]))

    def check_numeric(self) -> None:
        raise ValueError(
            "predict_interval needs a y that is a number, but this model's is a class. Use "
            "predict_band for an interval of its probability, or simulate for draws of it."
        )


class _Normal(Noise):
    parameter = "noise_sd"
    dtype = np.float64

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        return mean + dispersion * rng.standard_normal(mean.shape)

    def quantiles(self, dispersion: Any, shares: Array) -> Callable[[Array], Array]:
        errors = dispersion * ndtri(shares[0])
        return lambda mean: mean + errors


class _Gamma(Noise):
    parameter = "shape"
    dtype = np.float64

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        return mean * (rng.standard_gamma(dispersion, mean.shape) / dispersion)

    def quantiles(self, dispersion: Any, shares: Array) -> Callable[[Array], Array]:
        factors = gammaincinv(dispersion, shares[0]) / dispersion
        return lambda mean: mean * factors


class _Poisson(Noise):
    def events(self, share: Array) -> float:
        return float(share[0])

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        if (huge := ~(mean < _LARGEST_RATE)).any():
            raise ValueError(
                f"A draw of the rate is {mean[huge][0]:.3g}, too large to count. Leave out rows "
                "that lie far from the data, or use a narrower prior."
            )
        return rng.poisson(mean)

    def quantiles(self, dispersion: Any, shares: Array) -> Callable[[Array], Array]:
        own = frozen(shares[0]), frozen(ndtri(shares[0]))

        def counts(mean: Array) -> Array:
            out = np.empty(mean.shape)
            poisson_quantiles(frozen(np.ascontiguousarray(mean)), *own, out)
            return out

        return counts


class _NegativeBinomial(Noise):
    """A Poisson whose rate has gamma noise."""

    parameter = "shape"

    def events(self, share: Array) -> float:
        return min(float(share[0]), 1.0)

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        return POISSON.draw(GAMMA.draw(mean, dispersion, rng), None, rng)

    def quantiles(self, dispersion: Any, shares: Array) -> Callable[[Array], Array]:
        rates = GAMMA.quantiles(dispersion, shares)
        counts = POISSON.quantiles(None, shares[1:])
        return lambda mean: counts(rates(mean))


class _Binary(_Labels):
    """The mean is the probability of the second class."""

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        return (rng.random(mean.shape) < mean).astype(np.int64)

    def draw_trials(self, mean: Array, trials: Array, rng: np.random.Generator) -> Array:
        return rng.binomial(trials, np.clip(mean, 0, 1))


class _Classes(_Labels):
    """The mean has each class's probability, on its middle axis."""

    def draw(self, mean: Array, dispersion: Any, rng: np.random.Generator) -> Array:
        shares = rng.random((len(mean), 1, mean.shape[2]))
        return (np.cumsum(mean[:, :-1], axis=1) <= shares).sum(1)


NORMAL: Noise = _Normal()
GAMMA: Noise = _Gamma()
POISSON: Noise = _Poisson()
NEGATIVE_BINOMIAL: Noise = _NegativeBinomial()
BINARY: Noise = _Binary()
CLASSES: Noise = _Classes()
