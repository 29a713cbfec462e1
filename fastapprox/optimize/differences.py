"""Numerical derivatives whose steps come from the function, not from the size of its argument.

A parameter's *scale* is the distance over which the loss bends by about one.
Steps are fixed fractions of it, so no choice of units can spoil them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._types import Array

# Maps points, as rows, to their losses or to their gradients.
Batched = Callable[[Array], Array]

_CHUNK_SIZE = 2**18


@dataclass(frozen=True)
class Differences:
    """Derivatives of ``loss``, from ``gradient`` where there is one.

    Attributes
    ----------
    loss : callable
        Infinite where undefined.
    gradient : callable or None
    epsilon : float
        Relative rounding error of the loss.
    """

    loss: Batched
    gradient: Batched | None
    epsilon: float = float(np.finfo(float).eps)

    def noise(self, value: float) -> float:
        """The rounding error in a loss of this size."""
        return self.epsilon * max(abs(value), 1.0)

    def scales(self, x: Array, value: float, guess: Array) -> Array:
        """Each parameter's scale at ``x``, where the loss is ``value``."""
        aim = self._bend(value)
        floor = 16 * np.spacing(np.abs(x))
        steps = np.maximum(guess * np.sqrt(aim), floor)
        short = np.zeros_like(x)
        long = np.full_like(x, np.inf)
        todo = np.arange(len(x))
        for _ in range(40):
            h = steps[todo]
            # An uneven stencil, since an even one sees no bend at all in an odd function.
            up = _along(self.loss, x, todo, h) - value
            down = _along(self.loss, x, todo, -h / 2) - value
            rise = np.minimum(np.abs(up), np.abs(down))
            bend = np.maximum(np.abs(4 * up + 8 * down) / 3, aim * rise / max(abs(value), 1.0))
            # At the edge of the loss's domain, only the side that exists can speak.
            bend = np.where(np.isfinite(bend), bend, rise)
            short[todo] = np.where(bend < aim, h, short[todo])
            long[todo] = np.where(bend < aim, long[todo], h)
            new = h * np.clip(np.sqrt(aim / bend), 1e-3, 1e3)
            outside = (new <= short[todo]) | (new >= long[todo])
            new = np.maximum(np.where(outside, np.sqrt(short * long)[todo], new), floor[todo])
            keep = ((bend < aim / 10) | (bend > aim * 10)) & (np.abs(new / h - 1) > 0.1)
            todo = todo[keep]
            steps[todo] = new[keep]
            if not todo.size:
                break
        scales = steps / np.sqrt(aim)
        scales[todo] = guess[todo]  # The loss ignores these.
        return scales

    def central(self, x: Array, value: float, scales: Array) -> Array:
        """The gradient at one point, to about two thirds of the digits."""
        h = _exact(x, scales * np.cbrt(self.noise(value)))
        every = np.arange(len(x))
        up = (_along(self.loss, x, every, h) - value) / h
        down = (value - _along(self.loss, x, every, -h)) / h
        one_sided = np.where(np.isfinite(up), up, down)
        return np.where(np.isfinite(up + down), (up + down) / 2, one_sided)

    def at_draws(self, draws: Array, values: Array, scales: Array) -> Array:
        """The gradient at many points, to about half the digits, which Monte Carlo cannot see."""
        noise = self.noise(float(np.median(values)))
        forward = noise < 1e-10
        h = _exact(draws, scales * (30 * np.sqrt(noise) if forward else np.cbrt(min(noise, 1.0))))
        gradients = np.empty_like(draws)
        moved = draws.copy()
        for i in range(draws.shape[1]):
            moved[:, i] = draws[:, i] + h[:, i]
            up = self.loss(moved)
            moved[:, i] = draws[:, i] - h[:, i]
            rise = up - values if forward else (up - self.loss(moved)) / 2
            gradients[:, i] = rise / h[:, i]
            moved[:, i] = draws[:, i]
        return gradients

    def hessian(self, x: Array, value: float, guess: Array) -> Array:
        """The Hessian, accurate even along directions in which it is nearly singular."""
        scales = self.scales(x, value, guess)
        hessian = self._hessian(x, value, scales)
        if not np.isfinite(hessian).all():
            return hessian
        values, vectors = np.linalg.eigh(hessian * scales * scales[:, None])
        sizes = np.abs(values)
        if sizes.min() >= 1e-3 * sizes.max() or not hessian.diagonal().all():
            return hessian
        # Small eigenvalues drown in the errors of large ones, so measure along the eigenvectors.
        turned = self.along(x, vectors.T * scales)
        origin = np.zeros_like(x)
        guess = 1 / np.sqrt(np.maximum(sizes, 1e-12 * sizes.max()))
        inner = turned._hessian(origin, value, turned.scales(origin, value, guess))
        back = vectors.T / scales
        return back.T @ inner @ back if np.isfinite(inner).all() else hessian

    def hessian_diagonal(self, x: Array, value: float, scales: Array) -> Array:
        """The Hessian's diagonal."""
        h = _exact(x, scales * np.sqrt(self._bend(value)))
        near, far = (self.second(x, value, k * h) / (k * h) ** 2 for k in (1, 2))
        return (4 * near - far) / 3

    def second(self, x: Array, value: float, h: Array) -> Array:
        """The second difference along each axis, with these steps."""
        every = np.arange(len(x))
        return (_along(self.loss, x, every, h) - value) + (_along(self.loss, x, every, -h) - value)

    def measured(self, x: Array, direction: Array) -> "Differences":
        """The same, with the rounding error seen near ``x``. ``direction`` is a few scales long.

        The type of a result does not tell it: single precision, a solver's tolerance or
        cancellation may lie behind a float64.
        """
        loss = self.loss
        gradient = self.gradient
        noise = _scatter(loss, x, direction)
        if gradient is not None:
            noise = max(noise, _scatter(lambda points: gradient(points) @ direction, x, direction))
        epsilon = 4 * noise / max(abs(float(loss(x[None])[0])), 1.0)
        # Below this range the usual steps serve. Above it, the scatter is a jump or a corner.
        return replace(self, epsilon=epsilon) if 1e-12 < epsilon < 1e-3 else self

    def along(self, x: Array, basis: Array) -> "Differences":
        """The same for ``u`` in ``x + u @ basis``."""
        loss = self.loss
        gradient = self.gradient
        return Differences(
            lambda u: loss(x + u @ basis),
            None if gradient is None else lambda u: gradient(x + u @ basis) @ basis.T,
            self.epsilon,
        )

    def _bend(self, value: float) -> float:
        """A second difference that is small, yet far above the rounding error."""
        return max(2.5e-5, 3 * np.sqrt(self.noise(value)))

    def _hessian(self, x: Array, value: float, scales: Array) -> Array:
        if self.gradient is not None:
            h = _exact(x, scales * np.cbrt(self.noise(value)))
            every = np.arange(len(x))
            rows = _along(self.gradient, x, every, h) - _along(self.gradient, x, every, -h)
            rows /= 2 * h[:, None]
            return (rows + rows.T) / 2
        h = _exact(x, scales * np.sqrt(self._bend(value)))
        near, far = (self._second_differences(x, value, k * h) for k in (1, 2))
        return (4 * near - far) / 3  # Richardson's extrapolation

    def _second_differences(self, x: Array, value: float, h: Array) -> Array:
        single = self.second(x, value, h)
        table = np.diag(single)
        for i in range(1, len(x)):
            both = -single[i] - single[:i]
            for step in (h, -h):
                moved = x.copy()
                moved[i] += step[i]
                both += _along(self.loss, moved, np.arange(i), step[:i]) - value
            table[i, :i] = table[:i, i] = both / 2
        return table / h / h[:, None]


def _scatter(function: Batched, x: Array, direction: Array) -> float:
    """The sd of a function about a cubic, on the shortest stretch of a line where it varies."""
    # Uneven, so as not to keep time with the rounding; and to one side, in case x is on a kink.
    places = np.sqrt(np.arange(2.0, 14.0)) / 4
    for length in 10.0 ** np.arange(-5, 3):
        for side in (length, -length):
            values = function(x + side * places[:, None] * direction)
            if np.isfinite(values).all():
                break
        else:
            break
        if len(np.unique(values)) > len(places) / 2:
            values = values - values[0]
            cubic = np.polynomial.Polynomial.fit(places, values, 3)
            return float(np.linalg.norm(values - cubic(places)) / np.sqrt(len(places) - 4))
    return 0.0


def _exact(x: Array, steps: Array) -> Array:
    """Steps that adding to ``x`` does not round."""
    size = np.abs(x)
    return (size + np.maximum(steps, 4 * np.spacing(size))) - size


def _along(function: Batched, x: Array, axes: Array, steps: Array) -> Array:
    """The function at ``x`` moved along each of ``axes`` in turn."""
    results = []
    size = max(1, _CHUNK_SIZE // len(x))
    for start in range(0, len(axes), size):
        part = slice(start, start + size)
        points = np.tile(x, (len(axes[part]), 1))
        points[np.arange(len(points)), axes[part]] += steps[part]
        results.append(function(points))
    return np.concatenate(results)
