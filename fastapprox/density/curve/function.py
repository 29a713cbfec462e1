"""A user's ``f(x, *params)``, and its Jacobian."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._arguments import FILL_OR_DROP, as_real
from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.density.user_function import is_numerical
from fastapprox.optimize.least_squares import jacobian
from fastapprox.optimize.line_search import Box


def read_x(x: Any) -> Any:
    """Numbers and arrays as a finite float64 copy. Frames and other objects are ``f``'s to read."""
    if hasattr(x, "columns") or not (isinstance(x, list | tuple | int | float) or np.ndim(x)):
        return np.array([x], float) if isinstance(x, np.ndarray | np.number) else x
    values = np.array(as_real(x, "x"), np.float64, ndmin=1)
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"x{place} is {values[*place]}. {FILL_OR_DROP}")
    return values


def parameter_names(f: Callable[..., Any], dim: int) -> list[str]:
    """The names of the ``dim`` arguments after the first; ``*p`` gives p0, p1 and so on."""
    try:
        arguments = list(inspect.signature(f).parameters.values())
    except ValueError:  # Some built-ins have no signature.
        return [f"p{i}" for i in range(dim)]
    named = [a for a in arguments if a.kind < a.VAR_POSITIONAL][1:]
    rest = [a.name for a in arguments if a.kind == a.VAR_POSITIONAL]
    names = [a.name for a in named]
    if dim < sum(a.default is a.empty for a in named) or (dim > len(named) and not rest):
        raise ValueError(
            f"start has {dim} values, but f takes {len(named)} parameters after x: "
            f"{', '.join(names)}. Write it as f(x, a, b, ...), and give a start for each."
        )
    return names[:dim] + [f"{rest[0]}{i}" for i in range(dim - len(named))]


@dataclass(frozen=True, eq=False)
class CurveFunction:
    """``f`` at ``size`` fixed points ``x``, as a function of its parameters inside ``box``."""

    f: Callable[..., Any]
    jac: Callable[..., Any] | None
    x: Any
    size: int
    box: Box
    is_float32: bool = False

    @classmethod
    def checked(
        cls, f: Any, jac: Any, x: Any, box: Box, theta: Array, size: int | None = None
    ) -> "CurveFunction":
        """After seeing that at ``theta`` it gives one finite number for each point."""
        values = as_real(f(x, *theta), "The result of f")
        if size is None and values.shape[1:] == (1,) and values.shape == np.shape(x):
            return cls.checked(f, jac, np.asarray(x)[:, 0], box, theta)  # New points, as a column.
        if size is None:
            size = len(values) if values.ndim else np.shape(x)[-1]
        if values.shape not in ((), (size,)):
            raise ValueError(
                f"f must return one value for each of the {size} points, but gave shape "
                f"{values.shape}. Give x and y one length, and several predictors as rows of x."
            )
        if not np.isfinite(values).all():
            at = int(np.isfinite(values).argmin())
            raise ValueError(
                f"f is {values.flat[at]} at point {at}, with the parameters {theta}. Keep x and "
                "start where it is finite."
            )
        return cls(f, jac, x, size, box, values.dtype == np.float32)

    @cached
    def is_bounded(self) -> bool:
        """Whether any parameter has a bound."""
        return bool(np.isfinite(self.box).any())

    def __call__(self, theta: Array) -> Array:
        """Its values, in a new array; NaN where it is undefined."""
        values = np.empty(self.size)
        try:
            values[...] = self.f(self.x, *theta)
        except (ArithmeticError, ValueError) as error:
            if not is_numerical(error):
                raise
            values[...] = np.nan
        return values

    def slopes(self, theta: Array) -> Array:
        """The Jacobian, of shape (size, parameters)."""
        if self.jac is not None:
            given = np.array(self.jac(self.x, *theta), np.float64)
            if np.isfinite(given).all():  # A formula may fail where its limit exists: 0 * log(0).
                return given
        return jacobian(self, theta, self(theta), self.box)

    def at_draws(self, draws: Array) -> Array:
        """Its values for each row."""
        values = np.empty((len(draws), self.size))
        f = self.f
        x = self.x
        try:  # Without a call of `self` for each, which would double the cost of a small curve.
            for k, theta in enumerate(zip(*draws.T, strict=True)):
                values[k] = f(x, *theta)
        except (ArithmeticError, ValueError):
            return np.array([self(theta) for theta in draws])
        return values

    def pull_back(self, draws: Array, values: Array, slopes: Array) -> Array:
        """Gradients in each row's parameters, from those in its values.

        Several draws show the parameters' scales, and then forward differences serve. Their error
        is far below what Monte Carlo can see.
        """
        steps = 1e-6 * np.ptp(draws, axis=0)
        if self.jac is not None or not (steps > 1e3 * np.spacing(np.abs(draws[0]))).all():
            return np.array([row @ self.slopes(w) for row, w in zip(slopes, draws, strict=True)])
        gradients = np.empty(draws.shape)
        for j, (step, high) in enumerate(zip(steps, self.box[1], strict=True)):
            moved = draws.copy()
            moved[:, j] += np.where(draws[:, j] + step <= high, step, -step)
            change = np.vecdot(slopes, self.at_draws(moved) - values)
            gradients[:, j] = change / (moved[:, j] - draws[:, j])
        return gradients

    def check_jac(self, theta: Array, names: tuple[str, ...]) -> None:
        """Compare ``jac`` with differences."""
        given = self.slopes(theta)
        found = jacobian(self, theta, self(theta), self.box)
        if given.shape != found.shape:
            raise ValueError(
                f"jac must return shape {found.shape}, with a column for each parameter, but gave "
                f"{given.shape}."
            )
        error, size = (np.linalg.norm(part, axis=0) for part in (given - found, found))
        # Differences that saw nothing prove nothing.
        for j in np.flatnonzero((error > 0.01 * size) & (size > 0)):
            at = int(np.abs(given - found)[:, j].argmax())
            raise ValueError(
                f"jac does not match f at start: its slope in {names[j]} at point {at} is "
                f"{given[at, j]:.6g}, but differences give {found[at, j]:.6g}. Correct jac, or "
                "leave it out to have it found numerically."
            )
