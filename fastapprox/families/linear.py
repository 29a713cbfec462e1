"""Linear regression."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._arguments import is_dask, refuse_where
from fastapprox._types import Array, PerRow
from fastapprox.design.extremes import extremes
from fastapprox.design.inputs import per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.design.touched import touched_marks
from fastapprox.families.dispersed import DispersedModel, as_positive
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import Responses, response_column, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.inference.noise import NORMAL
from fastapprox.kernels.families.linear import (
    known_sds,
    known_sds_derivatives,
    linear,
    linear_constant,
    linear_derivatives,
)
from fastapprox.kernels.link import Link
from fastapprox.kernels.responses import moments
from fastapprox.priors.dispersion import Dispersion
from fastapprox.priors.stated import Flat, GroupPrior, LearnedNormal, Normal

_PERFECT = (
    "The columns predict y exactly, so {} is zero and there is no posterior. Drop any column that "
    "is made from y, add rows, or give noise_sd."
)


# Floors on the noise's sd, over that of y. Below the first a dense factor's rounding passes tol.
# Solves with sparse rows take steps in proportion to one over it, and at the second the noise has a
# ten-thousandth of the variance.
_LEAST_NOISE = 1e-4
_LEAST_SPARSE_NOISE = 1e-2


def _is_wide(rows: Rows) -> bool:
    """Whether the columns that have an entry are no fewer than the rows."""
    return rows.d >= rows.n and int(touched_marks(rows).sum()) >= rows.n


def _may_interpolate(rows: Rows, prior: Any) -> bool:
    """Whether the columns could fit any y, in a first fit under a normal prior.

    An exact fit then shows no mistake. A few repeated rows are enough to ask for no noise.
    """
    return isinstance(prior, Normal | LearnedNormal | None) and _is_wide(rows)


def with_noise_floor(noise: Dispersion, likelihood: Likelihood) -> Dispersion:
    """Held at a floor, and not refused, if the columns predict y exactly."""
    rows = likelihood.rows
    least = _LEAST_SPARSE_NOISE if rows.sparse and _is_wide(rows) else _LEAST_NOISE
    return replace(
        noise,
        low=math.log(least * likelihood.unit),
        vanishing="The columns all but predict y exactly, so {} is held at its floor.",
        essential=False,
    )


def _moments(rows: Rows, data: Responses, total: float, about: float) -> tuple[float, float]:
    """The mean and the mean square of ``y``, less its offset and ``about``."""

    def sums(y: Array, weight: Array | None, offset: Array | None) -> tuple[float, float]:
        return moments(*Responses(response_column(y), weight, offset).arrays, about)

    mean = 0.0
    mean_square = 0.0
    for first, second in rows.each(sums, *data):
        mean += first / total
        mean_square += second / total
    return mean, mean_square


class NormalNoise(Pointwise):
    """y is normal about η."""

    noise = NORMAL
    prior_caps = 2.5, 2.5
    crowded = 25, 144
    quadratic = True

    def units(self, rows: Rows, data: Responses, share: Array, total: float) -> tuple[float, float]:
        """The mean and sd of ``y``; with no intercept, zero and its root mean square."""
        if not rows.intercept:
            return 0.0, math.sqrt(_moments(rows, data, total, 0.0)[1]) or 1.0
        # The corrected two-pass algorithm: the second pass also finds the first one's rounding.
        rough = self.intercepts(rows, data, share, total).item()
        rounding, mean_square = _moments(rows, data, total, rough)
        mean = rough + rounding
        sd = math.sqrt(max(mean_square - rounding * rounding, 0.0))
        return mean, sd if sd > 1e-14 * abs(mean) else abs(mean) or 1.0

    def spread(self, rows: Rows, data: Responses, total: float, about: float) -> float:
        """That of ``y``, less its offset."""
        return math.sqrt(_moments(rows, data, total, about)[1])

    def intercepts(self, rows: Rows, data: Responses, share: Array, total: float) -> Array:
        """The mean."""
        return share if data.offset is None else np.array([_moments(rows, data, total, 0.0)[0]])

    def response(self, eta: Array) -> Array:
        """η itself."""
        return eta

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The mean of η."""
        return mean

    def predictor_for(self, share: float, weight: float) -> float:
        """The mean."""
        return share

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """In closed form."""
        out = self.terms(mean, y)
        out[0] += out[2] * variance / 2
        return out

    def tilted(self, mean: Array, variance: Array, y: Array, power: Array) -> Array:
        """In closed form."""
        loss, slope, precision = power * self.terms(mean, y)
        ratio = precision * variance
        return np.stack([-np.log1p(ratio) / 2 - loss / (1 + ratio), slope / (1 + ratio), precision])


class LinearFamily(NormalNoise, Dispersed):
    """All rows have the same noise sd."""

    name = "Linear"
    exponent = 1.0
    scales_loss = True
    link = Link(linear, linear_derivatives, own=1, constant=linear_constant)

    def merged(self, y: Array, frequency: Array | None) -> Array:
        """Only their number matters."""
        return np.array([[0.0], [len(y) if frequency is None else frequency.sum()]])


class KnownSdsFamily(NormalNoise):
    """Each row has a known noise sd, in the second column of ``y``."""

    name = "Linear"
    link = Link(known_sds, known_sds_derivatives, width=2)

    def __init__(self, mean_precision: float) -> None:
        self._mean_precision = mean_precision

    @property
    def loss_scale(self) -> float:
        """The rows' mean precision."""
        return self._mean_precision


def _is_one_number(value: Any) -> bool:
    return not (isinstance(value, str) or is_dask(value) or np.ndim(value))


def _known_sd_constants(y: Array, trials: None) -> Array:
    return np.log(y[:, 1]) + LOG_2PI / 2


def _no_narrower_than(likelihood: Likelihood, noise_sd: float) -> Likelihood:
    """A few responses may agree by chance, far better than their known noise lets them."""
    return replace(likelihood, unit=max(likelihood.unit, noise_sd))


def _with_known_sds(likelihood: Likelihood, sd: PerRow) -> Likelihood:
    rows = likelihood.rows
    y = rows.place(rows.map(lambda *columns: np.column_stack(columns), (2,), likelihood.data.y, sd))

    def sums(y: Array, frequency: Array | None) -> Array:
        return weighted(np.stack([y[:, 1] ** -2, _known_sd_constants(y, None)]), frequency).sum(1)

    precision, constant = rows.sum(sums, y, likelihood.frequencies).tolist()
    # The geometric mean, which neither a very precise row nor a very vague one can dominate.
    typical = math.exp(constant / likelihood.total - LOG_2PI / 2)
    return replace(
        _no_narrower_than(likelihood, typical),
        family=KnownSdsFamily(precision / likelihood.total),
        data=likelihood.data._replace(y=y),
        constant=constant,
        constants=_known_sd_constants,
    )


class Linear(DispersedModel):
    """Linear regression with normal noise. Laplace, VI and EP all give its exact posterior.

    The default priors, and any with ``autoscale``, are in units of the sd of ``y``, or of a known
    ``noise_sd`` if that is larger.

    Parameters
    ----------
    X, intercept, weights, offset, group_prior
        As for `Logistic`.
    y : array_like of shape (n,)
    noise_sd : float, array_like of shape (n,) or str, optional
        The noise's known sd, for all rows or each; or the name of a column. By default it is
        learned, under an exponential prior whose mean is the sd of ``y``, or flat if ``prior`` is.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        As for `Logistic`, with a narrower default where rows are few. `Flat` gives ordinary
        least squares, and with group effects REML.
    intercept_prior : Normal or Flat, optional
        By default, normal about the mean of ``y`` with 10 times its sd, or flat if ``prior`` is.
    """

    _family = LinearFamily

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        noise_sd: Any = None,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        if noise_sd is not None and (without_rows := getattr(prior, "without_rows", None)):
            prior = without_rows()  # a noise sd that is given is that of these rows alone
        if noise_sd is not None and _is_one_number(noise_sd):
            self._known = as_positive(noise_sd, "noise_sd")
            noise_sd = None
        vectors = {"weights": weights, "offset": offset, "noise_sd": noise_sd}
        self._build(X, y, intercept, Stated(prior, intercept_prior, group_prior), **vectors)

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        y = per_row_numbers(y, "y", rows, signed=True)
        low, high, _ = extremes(y)
        largest = max(-low, high)
        if not (largest == 0 or 1e-100 < largest < 1e100):
            raise ValueError("y is too large or too small to square. Rescale it.")
        return Outcome(rows.place(y))

    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        unit = likelihood.unit
        floor = max(1e-10 * unit, 1e-15 * abs(likelihood.location))  # below which is rounding
        limits = math.log(floor), math.log(1e3 * unit)
        start = math.log(unit / 2)
        return Dispersion("noise_sd", start, *limits, unit, vanishing=_PERFECT, essential=True)

    def _with_dispersion(self, likelihood: Likelihood, prior: Any, vectors: Any) -> Likelihood:
        if vectors.get("noise_sd") is None:
            if self._known is not None:
                likelihood = _no_narrower_than(likelihood, self._known)
            likelihood = super()._with_dispersion(likelihood, prior, vectors)
            if likelihood.dispersion and _may_interpolate(likelihood.rows, prior):
                floored = with_noise_floor(likelihood.dispersion, likelihood)
                return likelihood.with_family(likelihood.dispersed, floored)
            return likelihood
        sd = per_row_numbers(vectors["noise_sd"], "noise_sd", likelihood.rows, signed=True)
        refuse_where((sd < 1e-140) | (sd > 1e140), sd, "noise_sd", "It must be positive.")
        return _with_known_sds(likelihood, likelihood.rows.place(sd))
