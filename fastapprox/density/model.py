"""A model given by any log density."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_vector
from fastapprox.density import approximations
from fastapprox.density.bounds import Bounds, read_bounds
from fastapprox.density.objective import DensityObjective
from fastapprox.density.user_function import UserFunction
from fastapprox.inference.model import Fit, Model
from fastapprox.inference.settings import Settings

# From start to its nearer bound. Beyond this, the search for a scale would not reach far enough.
_FARTHEST = 1e50


class Density(Model):
    """Any log density, normalised or not.

    Parameters
    ----------
    log_density : callable
        ``log_density(w, *args)``, with ``w`` of shape (dim,). The evidence of a fit estimates the
        log of its integral. A function compiled with ``numba.njit`` is looped over in compiled
        code.
    start : float or array_like of shape (dim,)
        Where the search begins, which selects the mode. On the scale of ``w``, inside ``bounds``.
    grad, hess : callable, optional
        Gradient and Hessian of ``log_density``, with the same arguments. They are checked once,
        near ``start``. Missing ones are found numerically.
    args : tuple
        Further arguments of all three functions.
    bounds : sequence of (low, high), optional
        One pair for each parameter, with None for an open end. A bounded parameter is replaced by
        its log or logit, and the Jacobian is included. The posterior, ``names`` and ``loss`` are
        on that scale; ``post.constrain(draws)`` maps back.
    names : sequence of str, optional
        Names of the parameters.
    vectorized : bool
        If true the functions get ``w`` of shape (draws, dim), and return one result a row.

    Examples
    --------
    >>> import numpy as np, fastapprox as fa
    >>> model = fa.Density(lambda w: 4 * np.log(w[0]) - w[0], 1.0, bounds=[(0, None)], names=["t"])
    >>> post = fa.laplace(model)
    >>> post.names[0], round(float(np.exp(post.mean[0])), 3)
    ('log(t)', 5.0)
    """

    _objective: DensityObjective
    # What error messages call the function and its derivatives.
    _arguments = ("log_density", "grad", "hess")

    def __init__(
        self,
        log_density: Callable[..., Any],
        start: ArrayLike,
        *,
        grad: Callable[..., Any] | None = None,
        hess: Callable[..., Any] | None = None,
        args: tuple[Any, ...] = (),
        bounds: Any = None,
        names: Sequence[str] | None = None,
        vectorized: bool = False,
    ) -> None:
        point = as_vector(np.atleast_1d(start), "start").copy()
        self.dim = len(point)
        if not self.dim:
            raise ValueError("start is empty. Give one value for each parameter.")
        limits = Bounds(*read_bounds(bounds, self.dim), read_names(names, self.dim))
        for i in np.flatnonzero((point <= limits.low) | (point >= limits.high)):
            raise ValueError(
                f"start has {limits.names[i]} = {point[i]:g}, which is not strictly inside its "
                f"bounds ({limits.low[i]:g}, {limits.high[i]:g}). Move it inside."
            )
        room = np.minimum(point - limits.low, limits.high - point)
        for i in np.flatnonzero(np.isfinite(room) & (room / _FARTHEST > 1 + np.abs(point))):
            raise limits.too_distant(int(i))
        args = args if isinstance(args, tuple) else (args,)

        def wrap(function: Any, ndim: int) -> UserFunction:
            name = self._arguments[ndim]
            shape = (self.dim,) * ndim
            return UserFunction(function, name, shape, args, bool(vectorized), point)

        with np.errstate(all="ignore"):
            objective = DensityObjective(
                wrap(log_density, 0),
                None if grad is None else wrap(grad, 1),
                None if hess is None else wrap(hess, 2),
                limits,
                limits.free(point),
            )
        self._objective = objective
        self._predictor = limits
        self.names = objective.names

    def _fit(self, method: str, settings: Settings) -> Fit:
        fit = approximations.vi if method == "vi" else approximations.laplace
        return fit(self._objective, settings)

    def __repr__(self) -> str:
        return f"Density(dim={self.dim})"


def read_names(names: Sequence[str] | None, dim: int) -> tuple[str, ...]:
    """One name for each parameter, all different."""
    if names is None:
        return tuple(f"w{i}" for i in range(dim))
    result = (names,) if isinstance(names, str) else tuple(str(name) for name in names)
    if len(result) != dim or len(set(result)) != dim:
        raise ValueError(
            f"names must hold {dim} different names, one for each value of start, but it has "
            f"{len(result)}, of which {len(set(result))} differ."
        )
    return result
