"""A user's function of one point, called at many points by the cheapest route it allows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastapprox._types import Array

# Fewer points than this do not repay compiling a loop.
_COMPILED_FROM = 32


class UserFunction:
    """``function(w, *args)``, with its result's shape checked once at ``start``."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        shape: tuple[int, ...],
        args: tuple[Any, ...],
        vectorized: bool,
        start: Array,
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        self.function = function
        self.shape = shape
        self.args = args
        self.vectorized = vectorized
        self.name = name
        # Never as many rows as columns, so that a sum over the wrong axis cannot pass.
        rows = (3 if len(start) == 2 else 2,) if vectorized else ()
        result = function(np.tile(start, (*rows, 1)), *args)
        if hasattr(result, "toarray") or hasattr(result, "matvec"):
            self.function = lambda *arguments: as_dense(function(*arguments))
            result = as_dense(result)
        try:
            array = np.asarray(result)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "fiu":
            raise TypeError(f"{name} must return real numbers, but at start it gave {result!r}.")
        expected: tuple[int, ...] = (*rows, *shape)
        if array.squeeze().shape != tuple(n for n in expected if n != 1):
            advice = "" if shape else " Sum over the observations."
            if vectorized:
                advice = f" With vectorized=True it got {expected[0]} points, as rows."
            raise ValueError(
                f"{name} must return {f'shape {expected}' if expected else 'one number'}, but at "
                f"start it gave shape {array.shape}.{advice}"
            )
        self._ndim = array.ndim
        self._jitted = bool(getattr(function, "nopython_signatures", None)) and array.ndim < 2

    def __call__(self, points: Array) -> Array:
        """The results for each row of ``points``, which may be overwritten; NaN where undefined."""
        function = self.function
        args = self.args
        shape = (len(points), *self.shape)
        try:
            if self.vectorized:
                results = function(points, *args)
            elif self._jitted and len(points) >= _COMPILED_FROM:
                results = np.empty((len(points), int(np.prod(self.shape))))
                _compiled_loop(self._ndim)(function, points, args, results)
            elif self._ndim:  # Copied one by one, as a function may reuse its output array.
                results = [np.array(function(w, *args)) for w in points]
            else:
                results = [function(w, *args) for w in points]
        except (ArithmeticError, ValueError) as error:
            if not is_numerical(error):
                raise
            if len(points) == 1:
                return np.full(shape, np.nan)
            return np.concatenate([self(w[None]) for w in points])
        return np.array(results, dtype=np.float64).reshape(shape)


def as_dense(result: Any) -> Any:
    """A sparse matrix or a `LinearOperator` as an array, and anything else as it is."""
    if hasattr(result, "matvec"):
        return np.column_stack([result.matvec(unit) for unit in np.eye(result.shape[1])])
    return result.toarray() if hasattr(result, "toarray") else result


def is_numerical(error: Exception) -> bool:
    """Whether NumPy would have returned NaN or infinity where this was raised."""
    domain = ("math domain error", "expected a positive input", "expected a nonnegative input")
    numerical = (ArithmeticError, np.linalg.LinAlgError)
    return isinstance(error, numerical) or str(error).startswith(domain)


@functools.cache
def _compiled_loop(ndim: int) -> Callable[..., None]:
    """A loop that Numba specialises to each function given, which no disk cache can hold."""
    import numba

    def scalars(function: Any, points: Array, args: tuple[Any, ...], out: Array) -> None:
        for k in range(len(points)):
            out[k, 0] = function(points[k], *args)

    def vectors(function: Any, points: Array, args: tuple[Any, ...], out: Array) -> None:
        for k in range(len(points)):
            result = function(points[k], *args)
            for i in range(out.shape[1]):
                out[k, i] = result[i]

    return numba.njit(vectors if ndim else scalars, nogil=True)
