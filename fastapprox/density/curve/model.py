"""A model for points scattered about a curve."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_vector, check_size, refuse_where
from fastapprox._labelled import by_label
from fastapprox._types import Array
from fastapprox.density.bounds import read_bounds
from fastapprox.density.curve import approximations
from fastapprox.density.curve.function import CurveFunction, parameter_names, read_x
from fastapprox.density.curve.noise_prior import NoisePrior
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.density.curve.predictor import CurvePredictor
from fastapprox.density.curve.prior import PriorRows, read_prior
from fastapprox.density.curve.target import Freed
from fastapprox.density.model import read_names
from fastapprox.design.inputs import check_indexes
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.conflict import Conflict, conflict_with
from fastapprox.inference.given_dispersion import given_before
from fastapprox.inference.model import Fit, Model
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Target
from fastapprox.optimize.line_search import Box
from fastapprox.priors.first import FirstPrior, first_of
from fastapprox.priors.prior import GaussianPrior

_PAIRS = "Unlike curve_fit's (lows, highs), a Curve's bounds are a (low, high) for each parameter."


class Curve(Model):
    """The model ``y = f(x, *params) + noise``, with independent Gaussian noise.

    Under the default flat prior, `laplace` gives the least-squares values and their usual
    standard errors.

    Parameters
    ----------
    f : callable
        ``f(x, *params)``, as `scipy.optimize.curve_fit` takes it: one value for each point.
    x : array_like or object
        Passed to ``f``: arrays as float64, and frames or other objects as they are.
    y : array_like of shape (n,)
    start : array_like of shape (dim,)
        Where the search begins, which selects the mode.
    noise_sd : float or array_like of shape (n,), optional
        The known sd of the noise. By default one sd is learned, and given in ``post.hyper``.
    prior : Normal, Flat, dict or Gaussian, optional
        A dictionary goes by name, and leaves the other parameters flat. A `Gaussian` may be an
        earlier posterior.
    bounds : sequence of (low, high), or scipy.optimize.Bounds, optional
        One pair for each parameter, with None for an open end. They cut the prior off, and ``f``
        is never called outside them. Parameters keep their own scale and names.
    jac : callable, optional
        ``jac(x, *params)``, of shape (n, dim). It is checked once, at ``start``.
    names : sequence of str, optional
        By default, those in the signature of ``f``.

    Notes
    -----
    ``post.save`` writes all but ``f``, so a posterior from `load` cannot predict.

    Examples
    --------
    >>> import numpy as np, fastapprox as fa
    >>> def decay(t, size, rate):
    ...     return size * np.exp(-rate * t)
    >>> post = fa.laplace(fa.Curve(decay, [0, 1, 2, 3], [8.1, 3.9, 2.1, 0.9], start=[1, 1]))
    >>> post.names, post.mean.round(1)
    (['size', 'rate'], array([8.1, 0.7]))
    """

    _objective: CurveObjective

    def __init__(
        self,
        f: Callable[..., Any],
        x: Any,
        y: ArrayLike,
        start: ArrayLike,
        *,
        noise_sd: ArrayLike | None = None,
        prior: Any = None,
        bounds: Any = None,
        jac: Callable[..., Any] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        for name, given in (("f", f), ("jac", f if jac is None else jac)):
            if not callable(given):
                raise TypeError(f"{name} must be a function, not {type(given).__name__}.")
        check_indexes(x=x, y=y, noise_sd=noise_sd)
        values = as_vector(y, "y")
        self.dim = len(as_vector(start, "start"))
        if not (self.dim and len(values)):
            raise ValueError("A Curve needs at least one value in y, and one in start.")
        check_size((len(values), self.dim), "A Curve's Jacobian", "Fit fewer points.")
        own = parameter_names(f, self.dim)
        self.names = labels = read_names(own if names is None else names, self.dim)
        point = np.array(by_label(start, labels, "start"), np.float64, ndmin=1)
        box = _read_box(bounds, point, labels)
        rows = read_prior(prior, labels, box)
        earlier = getattr(prior, "_predictor", None)
        noise_prior = NoisePrior()
        if noise_sd is None and isinstance(earlier, CurvePredictor):
            noise_sd = given_before(prior, "noise_sd", earlier.noise_sd)
            if noise_sd is None:
                noise_prior = NoisePrior.like(prior.hyper._draws._points[0])
        noise = _read_noise(noise_sd, len(values))
        flat = self.dim - len(rows.rows)
        if len(values) < flat + (noise is None):
            raise ValueError(
                f"{len(values)} points cannot determine {flat} parameters"
                f"{' and the noise' * (noise is None)}. Give more points, a prior or noise_sd."
            )
        with np.errstate(all="ignore"):
            function = CurveFunction.checked(f, jac, read_x(x), box, point, len(values))
            if jac is not None:
                function.check_jac(point, labels)
        self._objective = CurveObjective(function, values, noise, rows, point, labels, noise_prior)
        self._predictor = CurvePredictor(*box, f=f, noise_sd=self._objective.common_noise)
        self._prior = rows.stated
        self._n_obs = len(values)
        self._first = _first_prior(prior, rows, labels)

    def __repr__(self) -> str:
        return f"Curve({self._n_obs} points, parameters {', '.join(self.names)})"

    def _fit(self, method: str, settings: Settings) -> Fit:
        approximate = approximations.vi if method == "vi" else approximations.laplace
        fit = approximate(self._objective, settings)
        if (
            isinstance(self._prior, Gaussian)
            and (conflict := self._conflict(self._prior, fit)).is_gross
        ):
            return replace(fit, warnings=(*fit.warnings, conflict.message))
        return fit

    def _conflict(self, prior: Gaussian, fit: Fit) -> Conflict:
        """In the parameters; or in a learned noise sd, which can take up all of a contradiction."""
        if fit.hyper:
            conflict = Conflict(self._objective.noise_prior.distance(fit.hyper.mode[0]), 1)
            if conflict.is_gross:
                return conflict
        seen = GaussianPrior.from_gaussian(prior, Centring())
        solve = None if fit.form.independent else fit.form.solve
        return conflict_with(seen, fit.mean, solve, len(self._objective.y))

    def _target(self, q: Gaussian, rng: np.random.Generator, marginalise: bool) -> Target:
        bounded = self._objective.function.is_bounded
        return Freed(self._objective, q) if bounded else super()._target(q, rng, marginalise)


def _first_prior(prior: Any, rows: PriorRows, names: tuple[str, ...]) -> Any:
    if not isinstance(prior, Gaussian):
        return FirstPrior(rows.mean, getattr(rows.stated, "sd", np.full(len(names), np.inf)))
    if not hasattr(prior, "_record"):
        return rows.stated
    return first_of(prior) if tuple(prior._record.names) == names else None


def _read_box(bounds: Any, start: Array, names: tuple[str, ...]) -> Box:
    try:
        low, high = read_bounds(bounds, len(start))
    except ValueError as error:
        raise ValueError(f"{error} {_PAIRS}") from None
    for i in np.flatnonzero((start < low) | (start > high)):
        raise ValueError(
            f"start has {names[i]} = {start[i]:g}, outside its bounds ({low[i]:g}, {high[i]:g}). "
            f"Move it inside. {_PAIRS}"
        )
    if len(start) == 2 and isinstance(bounds, Sequence | np.ndarray):
        _refuse_two_readings(bounds, start)
    return low, high


def _refuse_two_readings(bounds: Any, start: Array) -> None:
    """Two pairs are also ``curve_fit``'s lows and highs, unless ``start`` lies outside those."""
    limits = [v for pair in bounds if pair is not None for v in pair]
    if len(limits) < 4 or any(limit is None for limit in limits):
        return
    rows = np.reshape(np.array(limits, np.float64), (2, 2))
    lows, highs = rows
    is_possible = np.all((lows < highs) & (lows <= start) & (start <= highs))
    if is_possible and not np.array_equal(rows, rows.T):
        as_pairs = ", ".join(str(column.tolist()) for column in rows.T)
        raise ValueError(
            "bounds may be a (low, high) pair for each parameter, or curve_fit's (lows, highs). "
            f"For pairs, pass scipy.optimize.Bounds({as_pairs}); for lows and highs, "
            f"scipy.optimize.Bounds({lows.tolist()}, {highs.tolist()})."
        )


def _read_noise(noise_sd: Any, n: int) -> Array | None:
    if noise_sd is None:
        return None
    noise = as_vector(noise_sd, "noise_sd", n if np.ndim(noise_sd) else 1)
    refuse_where(noise <= 0, noise, "noise_sd", "It must be positive, or None to learn it.")
    return np.broadcast_to(noise, n)
