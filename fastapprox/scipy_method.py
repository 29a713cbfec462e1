"""Laplace's method as a ``method`` for `scipy.optimize.minimize`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_count, as_vector
from fastapprox._errors import FitError, warn
from fastapprox._types import Array
from fastapprox.density.bounds import Bounds, read_pairs
from fastapprox.density.mode import gaussian_at_mode
from fastapprox.density.model import Density
from fastapprox.density.user_function import as_dense
from fastapprox.gaussian.dense import Dense
from fastapprox.inference.model import Fit
from fastapprox.methods import build_posterior
from fastapprox.optimize.line_search import Box, Point
from fastapprox.optimize.minimum import Minimiser

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

# In sds: as near as numerical gradients can place a minimum.
_FINEST_TOL = 1e-6


def scipy_laplace(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    maxiter: float | None = None,
    gtol: float | None = None,
    disp: bool = False,
    **unknown_options: Any,
) -> "OptimizeResult":
    """Minimise a negative log density, and return its true inverse Hessian.

    Pass this function as ``method`` to `scipy.optimize.minimize`, which calls it.

    Parameters
    ----------
    fun : callable
        Minus the log likelihood or log posterior, summed (not averaged) over the observations.
    x0, args, jac, hess, callback
        As in ``minimize``. A ``jac`` or ``hess`` that is a function is checked once near ``x0``;
        any other is found numerically.
    hessp
        Not used.
    bounds : sequence of (low, high) or scipy.optimize.Bounds, optional
        They only limit the search, and ``fun`` is never called outside them. A minimum on one has
        no Gaussian approximation, and gives ``success=False``. One pair serves for all parameters.
        Equal limits hold a parameter, whose variance is then 0.
    constraints
        Refused.
    tol : float
        Distance to the minimum, in posterior sds; 1e-4 by default. Below 1e-6 it counts as 1e-6.
    maxiter : int or float, optional
        The most steps to take.
    gtol : float, optional
        If given, success also needs every entry of the gradient to be this small.
    disp : bool
        Print the outcome.

    Returns
    -------
    scipy.optimize.OptimizeResult
        With ``x``, ``fun``, ``jac``, ``hess_inv``, ``success``, ``status``, ``message``, ``nit``,
        ``nfev``, ``njev``, ``nhev`` and ``posterior``. ``status`` is 0 on success, 1 at
        ``maxiter``, 2 if rounding stopped the search, 3 if there is no Gaussian approximation and
        99 if ``callback`` stopped it. In the last two cases ``hess_inv`` is NaN and ``posterior``
        is None.

    Examples
    --------
    >>> import fastapprox as fa
    >>> from scipy.optimize import minimize
    >>> result = minimize(lambda x: (x[0] - 3) ** 2 / 8, [0.0], method=fa.scipy_laplace)
    >>> result.x.round(3), result.hess_inv.round(3)
    (array([3.]), array([[4.]]))
    """
    from scipy.optimize import OptimizeResult, OptimizeWarning

    if not (constraints is None or (isinstance(constraints, list | tuple) and not constraints)):
        raise ValueError(
            "constraints are not supported, as a Gaussian has mass everywhere. Rewrite fun in "
            "free parameters, or use fa.Density with bounds."
        )
    if unknown_options:
        warn(f"Unknown solver options: {', '.join(unknown_options)}", OptimizeWarning)
    for name, limit in (("tol", tol), ("gtol", gtol)):
        if limit is not None and not limit >= 0:
            raise ValueError(f"{name} must not be negative, but it is {limit}.")
    start = as_vector(np.atleast_1d(x0), "x0")
    dim = len(start)
    low, high = _read_box(bounds, dim)
    start = np.clip(start, low, high)
    free = np.flatnonzero(low < high)
    if not free.size:
        raise ValueError("bounds hold every parameter, so there is nothing to fit. Free one.")
    box = (low[free], high[free])
    names = tuple(f"x{i}" for i in range(dim))
    value, gradient, hessian = (
        _Negated(function, ndim, start, free, box) for ndim, function in enumerate((fun, jac, hess))
    )
    model = _Minimised(
        value,
        start[free],
        grad=gradient if callable(jac) else None,
        hess=hessian if callable(hess) else None,
        args=args,
        names=[names[i] for i in free],
    )
    notify = _notifier(callback)
    trace = []

    def on_step(point: Point, length: float) -> None:
        trace.append(length)
        notify(_among(start, free, point.x), point.loss)

    search = Minimiser(
        model._objective,
        start[free],
        1e-4 if tol is None else max(tol, _FINEST_TOL),
        _read_maxiter(maxiter),
        on_step,
        box,
        np.inf if gtol is None else gtol,
    )
    posterior = None
    try:
        fit = gaussian_at_mode(model._objective, search, "full")
    except FitError as error:
        status = 3
        message = str(error)
    except _Stopped:
        status = 99
        message = "`callback` raised `StopIteration`."
    else:
        model.names = names
        posterior = build_posterior(model, "laplace", _with_held(fit, start, free, names), trace)
        if fit.converged:
            status = 0
            message = "Optimization terminated successfully."
        elif search.exhausted:
            status = 1
            message = "Maximum number of iterations has been exceeded."
        else:
            status = 2
            message = "Desired error not achieved, due to precision loss."
    point = search.point
    if disp:
        print(f"{message}\n  Function value: {point.loss:.6f}\n  Iterations: {search.steps}")
    return OptimizeResult(
        x=_among(start, free, point.x),
        fun=point.loss,
        jac=_among(np.full(dim, np.nan), free, point.gradient),
        hess_inv=np.full((dim, dim), np.nan) if posterior is None else np.array(posterior.cov),
        success=status == 0,
        status=status,
        message=message,
        nit=search.steps,
        nfev=value.calls,
        njev=gradient.calls,
        nhev=hessian.calls,
        posterior=posterior,
    )


def _read_box(bounds: Any, dim: int) -> Box:
    low, high = read_pairs(bounds, dim)
    if len(low) not in (1, dim):
        raise ValueError(
            f"bounds has {len(low)} pairs for {dim} parameters. Give one for each, or one for all."
        )
    return np.broadcast_to(low, dim), np.broadcast_to(high, dim)


def _read_maxiter(maxiter: Any) -> int | None:
    """SciPy only compares it with a count, so any number will do."""
    if isinstance(maxiter, Real):
        maxiter = int(np.ceil(min(float(maxiter), 2.0**62)))
    return None if maxiter is None else as_count(maxiter, "maxiter", 0)


def _among(whole: Array, free: Array, values: Array) -> Array:
    """A copy of ``whole``, with these values at the free positions."""
    result = whole.copy()
    result[free] = values
    return result


def _with_held(fit: Fit, start: Array, free: Array, names: tuple[str, ...]) -> Fit:
    """A fit of the free parameters as one of all, in which the others have no variance."""
    assert isinstance(fit.form, Dense)
    root = np.zeros((len(start), len(start)))
    root[np.ix_(free, free)] = fit.form.root
    return replace(
        fit,
        mean=_among(start, free, fit.mean),
        form=Dense(root, fit.form.lower),
        predictor=Bounds(*read_pairs(None, len(start)), names),
    )


class _Minimised(Density):
    _arguments = ("fun", "jac", "hess")


class _Negated:
    """Minus a function or its derivative in the free parameters; counted, and NaN off the box."""

    def __init__(self, function: Any, ndim: int, start: Array, free: Array, box: Box) -> None:
        self.function = function
        self.ndim = ndim
        self.calls = 0
        self.start = start
        self.free = free
        self.box = box

    def __call__(self, x: Array, *args: Any) -> Array:
        if not ((self.box[0] <= x) & (x <= self.box[1])).all():
            return np.full(x.shape * self.ndim, np.nan)
        self.calls += 1
        result = -np.asarray(as_dense(self.function(_among(self.start, self.free, x), *args)))
        if result.size != self.start.size**self.ndim:
            return result  # For `Density` to refuse.
        return result.reshape(self.start.shape * self.ndim)[np.ix_(*[self.free] * self.ndim)]


class _Stopped(Exception):
    """The callback asked to stop."""


def _notifier(callback: Callable[..., Any] | None) -> Callable[[Array, float], None]:
    """Call ``callback`` by whichever of SciPy's two conventions its signature asks for."""
    from scipy.optimize import OptimizeResult

    if callback is None:
        return lambda x, loss: None
    try:
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # Some built-ins have no signature.
        wants_result = False

    def notify(x: Array, loss: float) -> None:
        try:
            if wants_result:
                callback(intermediate_result=OptimizeResult(x=x, fun=loss))
            else:
                callback(x)
        except StopIteration:
            raise _Stopped from None

    return notify
