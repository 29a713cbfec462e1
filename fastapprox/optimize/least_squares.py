"""Nonlinear least squares by SciPy's searches, with a verdict that does not rest on theirs.

They stop when progress is slow, which it also is on a plateau, or with a poor Jacobian. Here a
point counts as a minimum only if an accurate Jacobian has full rank there, and the Gauss-Newton
step is short.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import lapack

from fastapprox._types import Array
from fastapprox.optimize.line_search import Box
from fastapprox.optimize.spectrum import representative

VectorFunction = Callable[[Array], Array]

_EPSILON = float(np.finfo(float).eps)
# Steps to try, as multiples of the usual one, from the nearest outward.
_FACTORS = [30.0**k for k in sorted(range(-7, 9), key=abs)]
# Singular values of a Jacobian with unit columns that are below this are error.
_SINGULAR = 1e-9
# How far to look for the other side of a kink, in root-mean-square residuals: about that many sds.
_KINK_RADIUS = 1e-5
_MOST_KINK_STEPS = 50


def jacobian(function: VectorFunction, x: Array, value: Array, box: Box) -> Array:
    """Derivatives, of shape (outputs, len(x)), by differences that stay inside the box.

    A step is too long if the function bends over it, and too short if rounding shows. Either way
    the second difference is large beside the first, so the step that makes it small serves.
    """
    columns = np.zeros((len(x), len(value)))
    rounding = 1e3 * _EPSILON * (value @ value) ** 0.5
    for j, (here, low, high) in enumerate(zip(*(part.tolist() for part in (x, *box)), strict=True)):
        least = np.inf
        for factor in _FACTORS:
            h = (here + factor * 6e-6 * (abs(here) or 1.0)) - here
            # Beside a limit, the three points lie to one side.
            shift = 1 if here - h < low else -1 if here + h > high else 0
            if not (h and low <= here + (shift - 1) * h and here + (shift + 1) * h <= high):
                continue
            below, middle, above = [
                function(_moved(x, j, here + k * h)) if k else value
                for k in (shift - 1, shift, shift + 1)
            ]
            first = above - below
            second = (above - middle) - (middle - below)
            error = 2 * (second.dot(second) ** 0.5 + rounding) / first.dot(first) ** 0.5
            if error < least:
                least = error
                columns[j] = (first - 2 * shift * second if shift else first) / (2 * h)
            if error < 1e-4:
                break
        if least > 1:
            columns[j] = 0  # Nothing but rounding or a jump was seen.
    return columns.T


def _shortest_combination(vectors: Array) -> Array:
    """The point nearest zero in the convex hull of these rows.

    Non-negative least squares for ``vectors.T @ w = 0`` and ``sum(w) = 1`` finds its weights.
    """
    from scipy.optimize import nnls

    size = np.abs(vectors).max() or 1.0
    system = np.vstack([vectors.T / size, np.ones(len(vectors))])
    weights = nnls(system, np.append(np.zeros(vectors.shape[1]), 1.0))[0]
    return weights @ vectors / weights.sum()


def _moved(x: Array, j: int, value: float) -> Array:
    x = x.copy()
    x[j] = value
    return x


@dataclass(frozen=True)
class Linearised:
    """Residuals near ``x``, by the singular value decomposition of their Jacobian.

    Attributes
    ----------
    root : ndarray
        Times its transpose, the inverse of ``J.T @ J``.
    level : ndarray or None
        A direction along which the residuals do not change, if there is one.
    held : ndarray
        Marks the coordinates that are pushed against a limit.
    step, length : ndarray and float
        The Gauss-Newton step of the others, and how much it would change the residuals.
    """

    x: Array
    residuals: Array
    slopes: Array
    root: Array
    level: Array | None
    held: Array
    step: Array
    length: float

    @classmethod
    def at(cls, x: Array, residuals: Array, slopes: Array, box: Box) -> "Linearised":
        """From the residuals and their Jacobian, which has at least as many rows as columns."""
        norms = np.sqrt(np.einsum("ij,ij->j", slopes, slopes))
        usable = (norms > 1e-150) & (norms < 1e150)
        norms = np.where(usable, norms, 1.0)
        unit = np.where(usable, slopes / norms, 0.0)
        left, values, right, _ = lapack.dgesvd(unit, full_matrices=False)
        null = values < _SINGULAR
        level = representative(right[null].T) / norms if null.any() else None
        root = right.T / np.where(null, np.inf, values) / norms[:, None]
        step = -root @ (residuals @ left)
        alone = x - (residuals @ unit) / norms  # Where each would go if the others stood still.
        held = (alone < box[0]) | (alone > box[1])
        if held.any():
            step = np.where(held, np.clip(alone, *box) - x, 0.0)
            rest = np.linalg.lstsq(unit[:, ~held], residuals + slopes @ step, _SINGULAR)[0]
            step[~held] = -rest / norms[~held]
        change = slopes @ step
        return cls(x, residuals, slopes, root, level, held, step, float(change @ change) ** 0.5)

    def free_root(self) -> Array:
        """``root`` given the held coordinates, which it leaves still."""
        basis = np.linalg.qr(self.root[self.held].T).Q
        return self.root - self.root @ basis @ basis.T

    @property
    def squares(self) -> float:
        """The sum of the squared residuals."""
        return float(self.residuals @ self.residuals)


@dataclass(frozen=True)
class LeastSquares:
    """A sum of squares to minimise inside a box.

    Attributes
    ----------
    residuals : callable
        NaN where it is undefined.
    slopes : callable
        Its Jacobian, accurately.
    cheap_slopes : bool
        Whether that costs less than forward differences.
    """

    residuals: VectorFunction
    slopes: VectorFunction
    cheap_slopes: bool
    box: Box

    def minimise(
        self, start: Array, max_iter: int, settled: Callable[[Linearised], bool]
    ) -> tuple[Linearised, bool]:
        """The lowest point found, and whether it has full rank and is ``settled``."""
        best = None
        for found in self._attempts(start, max_iter):
            # An earlier search that got clearly lower shows this to be a lesser minimum.
            if best is None or not found.squares > best.squares * (1 + 1e-6):
                best = found
                if settled(found) and found.level is None:
                    return found, True
        assert best is not None
        return best, False

    def _attempts(self, start: Array, max_iter: int) -> Iterator[Linearised]:
        """The ends of ever more costly searches."""
        yield (found := self._levenberg_marquardt(start, max_iter))
        yield from self._gauss_newton(found, max_iter)
        if found.level is None:
            yield (found := self._trust_region(found.x, max_iter, "jac"))
            yield from self._gauss_newton(found, max_iter)
            yield from self._along_kinks(found, max_iter)
        # A long first step can land on a plateau. These begin with shorter ones.
        for scale in (np.where(start, np.abs(start), 1.0), "jac"):
            yield (found := self._trust_region(start, max_iter, scale))
            yield from self._gauss_newton(found, max_iter)

    def _levenberg_marquardt(self, start: Array, max_iter: int) -> Linearised:
        from scipy.optimize import leastsq

        low, high = self.box
        outside: Any = None if not np.isfinite(self.box).any() else np.nan * self.residuals(start)

        def confined(x: Array) -> Any:
            """It knows no limits, but backs away from NaN."""
            return self.residuals(x) if ((low <= x) & (x <= high)).all() else outside.copy()

        slopes, calls = (self.slopes, 1) if self.cheap_slopes else (None, len(start) + 1)
        x = leastsq(
            self.residuals if outside is None else confined,
            start,
            Dfun=slopes,
            full_output=True,
            ftol=1e-9,
            xtol=1e-10,
            maxfev=min(max_iter * calls, 2**30),
        )[0]
        return self._linearised(x if ((low <= x) & (x <= high)).all() else start)

    def _trust_region(self, start: Array, max_iter: int, scale: Any) -> Linearised:
        from scipy.optimize import least_squares

        found = least_squares(
            self.residuals,
            start,
            self.slopes,
            self.box,
            ftol=1e-13,
            xtol=1e-15,
            gtol=None,
            x_scale=scale,
            max_nfev=max_iter,
        )
        return Linearised.at(found.x, found.fun, found.jac, self.box)

    def _gauss_newton(self, found: Linearised, max_iter: int) -> Iterator[Linearised]:
        """Full steps while they shrink, which finish where the sum is too coarse to show a gain."""
        for _ in range(min(max_iter - 1, 5)):
            new = self._linearised(np.clip(found.x + found.step, *self.box))
            if not new.length < found.length:
                return
            yield (found := new)

    def _along_kinks(self, found: Linearised, max_iter: int) -> Iterator[Linearised]:
        """Steps by gradient sampling, for a minimum on a kink, such as a broken stick's.

        There each side's gradient points across the kink, and none is zero. The shortest convex
        combination of them leads along it, and vanishes at the minimum.
        """
        radius = _KINK_RADIUS * (found.squares / len(found.residuals)) ** 0.5
        jacobians = [found.slopes]
        for _ in range(min(max_iter - 1, _MOST_KINK_STEPS)):
            root = found.free_root()
            gradients = np.array([found.residuals @ each @ root for each in jacobians])
            if found.level is not None or not np.isfinite(gradients).all():
                return
            step = np.where(found.held, found.step, -root @ _shortest_combination(gradients))
            length = float(np.linalg.norm(found.slopes @ step))
            found = replace(found, step=step, length=length)
            yield found
            if (lower := self._backtrack(found, radius)) is not None:
                found = self._linearised(lower)
                jacobians = [found.slopes]
            else:
                beyond = found.x + step * radius / max(length, radius)
                jacobians.append(self.slopes(np.clip(beyond, *self.box)))

    def _backtrack(self, found: Linearised, shortest: float) -> Array | None:
        """A point along its step that meets Armijo's condition, at least ``shortest`` away."""
        share = 1.0
        while share * found.length > shortest / 2:
            x = np.clip(found.x + share * found.step, *self.box)
            residuals = self.residuals(x)
            if residuals @ residuals < found.squares - 0.1 * share * found.length**2:
                return x
            share /= 2
        return None

    def _linearised(self, x: Array) -> Linearised:
        return Linearised.at(x, self.residuals(x), self.slopes(x), self.box)
