"""Laplace's method as a ``method`` for `scipy.optimize.minimize`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_count, as_vector
from fastapprox._errors import FitError, warn
from fastapprox._types import Array
from fastapprox.density.approximations import laplace_from
from fastapprox.density.bounds import read_bounds
from fastapprox.density.mode import ModeSearch
from fastapprox.density.model import Density
from fastapprox.density.objective import Opaque
from fastapprox.methods import build_posterior
from fastapprox.optimize.line_search import Box, Point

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
    maxiter: int | None = None,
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
        no Gaussian approximation, and gives ``success=False``.
    constraints
        Refused.
    tol : float
        Distance to the minimum, in posterior sds; 1e-4 by default. Below 1e-6 it counts as 1e-6.
    maxiter : int, optional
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
    box = None if bounds is None else read_bounds(bounds, dim)
    start = start if box is None else np.clip(start, *box)
    value, gradient, hessian = (
        _Negated(function, (dim,) * ndim, box) for ndim, function in enumerate((fun, jac, hess))
    )
    model = _Minimised(
        value,
        start,
        grad=gradient if callable(jac) else None,
        hess=hessian if callable(hess) else None,
        args=args,
        names=[f"x{i}" for i in range(dim)],
    )
    assert isinstance(model._objective, Opaque)
    notify, trace = _notifier(callback), []

    def on_step(point: Point, length: float) -> None:
        trace.append(length)
        notify(point)

    search = ModeSearch(
        model._objective,
        start,
        1e-4 if tol is None else max(tol, _FINEST_TOL),
        None if maxiter is None else as_count(maxiter, "maxiter"),
        on_step,
        box,
        np.inf if gtol is None else gtol,
    )
    posterior = None
    try:
        fit = laplace_from(search, "full")
    except FitError as error:
        status, message = 3, str(error)
    except _Stopped:
        status, message = 99, "`callback` raised `StopIteration`."
    else:
        posterior = build_posterior(model, "laplace", fit, trace)
        if fit.converged:
            status, message = 0, "Optimization terminated successfully."
        elif search.exhausted:
            status, message = 1, "Maximum number of iterations has been exceeded."
        else:
            status, message = 2, "Desired error not achieved, due to precision loss."
    point = search.point
    if disp:
        print(f"{message}\n  Function value: {point.loss:.6f}\n  Iterations: {search.steps}")
    return OptimizeResult(
        x=point.x.copy(),
        fun=point.loss,
        jac=point.gradient,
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


class _Minimised(Density):
    _arguments = ("fun", "jac", "hess")


class _Negated:
    """Minus a function, counted, and undefined outside a box."""

    def __init__(self, function: Any, shape: tuple[int, ...], box: Box | None) -> None:
        self.function, self.shape, self.box, self.calls = function, shape, box, 0

    def __call__(self, x: Array, *args: Any) -> Array:
        if self.box is not None and not ((self.box[0] <= x) & (x <= self.box[1])).all():
            return np.full(self.shape, np.nan)
        self.calls += 1
        result = self.function(x, *args)
        result = -np.asarray(result.toarray() if hasattr(result, "toarray") else result)
        return result.reshape(self.shape) if result.size == np.prod(self.shape) else result


class _Stopped(Exception):
    """The callback asked to stop."""


def _notifier(callback: Callable[..., Any] | None) -> Callable[[Point], None]:
    """Call ``callback`` by whichever of SciPy's two conventions its signature asks for."""
    from scipy.optimize import OptimizeResult

    if callback is None:
        return lambda point: None
    try:
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # Some built-ins have no signature.
        wants_result = False

    def notify(point: Point) -> None:
        try:
            if wants_result:
                callback(intermediate_result=OptimizeResult(x=point.x.copy(), fun=point.loss))
            else:
                callback(point.x.copy())
        except StopIteration:
            raise _Stopped from None

    return notify
