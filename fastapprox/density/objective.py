"""Minus a user's log density, with its derivatives given or found numerically."""

from collections.abc import Sequence

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.density.bounds import Bounds
from fastapprox.density.user_function import UserFunction
from fastapprox.inference.model import Objective
from fastapprox.optimize.differences import Differences

# Beyond this, a density with a gradient is probed along one direction instead of every axis.
_MAX_PROBED_AXES = 2000
# A bounded parameter needs this many floats to a scale, on the free scale, to be differenced.
_LEAST_RESOLUTION = 3e4


class DensityObjective(Objective):
    """Minus a user's log density on the free scale; infinite where it is undefined.

    Attributes
    ----------
    names : sequence of str
        For error messages.
    """

    def __init__(
        self,
        log_density: UserFunction,
        grad: UserFunction | None,
        hess: UserFunction | None,
        bounds: Bounds,
        start: Array,
    ) -> None:
        self._log_density = log_density
        self._grad = grad
        self._hess = hess
        self._bounds = bounds
        self._start = start
        self._bounded = bool(bounds.constrained_names())
        self.dim = len(start)
        self.names = bounds.free_names()
        value = log_density(bounds.constrain(start[None]))[0]
        if not np.isfinite(value):
            raise ValueError(
                f"The log density is {value} at start, where it must be finite. Choose another "
                "start, and give bounds for parameters with a limited range."
            )
        self._guess = np.ones(self.dim)
        self.differences = Differences(self._loss, None if grad is None else self._gradient)
        direction = self.scales(start) * _pattern(self.dim) / np.sqrt(self.dim)
        self.check_resolution(start)
        self.differences = self.differences.measured(start, direction)
        self._guess = self.scales(start)
        self._check_derivatives()

    def start(self) -> Array:
        """The user's start, on the free scale."""
        return self._start.copy()

    @np.errstate(all="ignore")
    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient."""
        losses = self._loss(draws)
        if self._bounded and np.isfinite(losses).all():
            self._refuse_infinite(draws)
        if not gradient:
            return losses, None
        if self._grad is not None:
            return losses, self._gradient(draws)
        typical = int(np.argsort(losses)[(len(losses) - 1) // 2])
        return losses, self.differences.at_draws(draws, losses, self.scales(draws[typical]))

    @np.errstate(all="ignore")
    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """The loss and its gradient at one point."""
        loss = self._value(theta)
        if not np.isfinite(loss):
            return loss, np.full(self.dim, np.nan)
        if self._grad is not None:
            return loss, self._gradient(theta[None])[0]
        differences = self.differences
        return loss, differences.central(theta, loss, differences.scales(theta, loss, self._guess))

    @np.errstate(all="ignore")
    def hessian(self, theta: Array) -> Array:
        """The Hessian."""
        if self._hess is None:
            return self.differences.hessian(theta, self._value(theta), self._guess)
        hessian = -self._hess(self._bounds.constrain(theta[None]))[0]
        if self._bounded:
            gradient = self.loss_and_gradient(theta)[1]
            hessian = self._bounds.pull_back_hessian(theta, hessian, gradient)
        return (hessian + hessian.T) / 2

    @np.errstate(all="ignore")
    def hessian_diagonal(self, theta: Array) -> Array:
        """The Hessian's diagonal."""
        differences = self.differences
        loss = self._value(theta)
        scales = differences.scales(theta, loss, self._guess)
        return differences.hessian_diagonal(theta, loss, scales)

    def hessian_times(self, theta: Array, vector: Array) -> Array:
        """The Hessian times a vector."""
        if self._hess is not None:
            return self.hessian(theta) @ vector
        return self._gradient_slope(theta, vector) if vector.any() else np.zeros(self.dim)

    @np.errstate(all="ignore")
    def scales(self, theta: Array) -> Array:
        """For each parameter, roughly the distance over which the loss bends by one nat."""
        loss = self._value(theta)
        if not np.isfinite(loss):
            return self._guess
        if self._grad is None or self.dim <= _MAX_PROBED_AXES:
            return self.differences.scales(theta, loss, self._guess)
        direction = self._guess * _pattern(self.dim) / np.sqrt(self.dim)
        line = self.differences.along(theta, direction[None])
        return self._guess * line.scales(np.zeros(1), loss, np.ones(1))

    @np.errstate(all="ignore")
    def check_resolution(self, theta: Array) -> None:
        """Refuse bounds so far from the posterior that their transform rounds it away."""
        if not self._bounded:
            return
        coarse = self.scales(theta) < _LEAST_RESOLUTION * np.spacing(np.abs(theta))
        if (rounded := coarse & self._bounds.are_distant(theta)).any():
            raise self._bounds.too_distant(int(rounded.argmax()))

    def _refuse_infinite(self, draws: Array) -> None:
        """For draws that have a density, although a parameter may have overflowed in them all."""
        if (infinite := np.isinf(self._bounds.constrain(draws.min(0)))).any():
            name = self._bounds.names[infinite.argmax()]
            raise FitError(
                f"The density does not fall as {name} grows without limit, so it has no finite "
                "integral. Give that parameter a proper prior, or bounds at both ends."
            )

    def _value(self, theta: Array) -> float:
        return float(self._loss(theta[None])[0])

    def _loss(self, draws: Array) -> Array:
        if self._bounded:
            values = self._log_density(self._bounds.constrain(draws))
            values += self._bounds.log_jacobian(draws)
        else:
            values = self._log_density(draws.copy())
        return np.where(np.isnan(values), np.inf, -values)

    def _gradient(self, draws: Array) -> Array:
        assert self._grad is not None
        if not self._bounded:
            return -self._grad(draws.copy())
        return -self._bounds.pull_back(draws, self._grad(self._bounds.constrain(draws)))

    def _gradient_slope(self, theta: Array, vector: Array) -> Array:
        """The Hessian times a vector, as a difference of gradients."""
        noise = self.differences.noise(self._value(theta))
        size = noise ** (1 / 4 if self._grad is None else 1 / 3)
        step = size / np.abs(vector / self.scales(theta)).max()
        up, down = (self.loss_and_gradient(theta + h * vector)[1] for h in (step, -step))
        return (up - down) / (2 * step)

    def _check_derivatives(self) -> None:
        """Compare the user's derivatives with differences."""
        if self._grad is None and self._hess is None:
            return
        # A little off the start, where symmetry often makes a wrong formula right.
        direction = self._guess * _pattern(self.dim)
        nearby = (self._start + size * direction for size in (0.1, -0.1, 1e-3, -1e-3, 0.0))
        theta = next(point for point in nearby if np.isfinite(self._value(point)))
        loss = self._value(theta)
        scales = self.scales(theta)
        differences = self.differences
        slack = max(1e-3, 30 * np.cbrt(differences.noise(loss)) ** 2)
        if self._grad is not None:
            given = self._gradient(theta[None])[0]
            x = theta
            names = self.names
            if self.dim > _MAX_PROBED_AXES:
                direction = scales * _pattern(self.dim) / np.sqrt(self.dim)
                differences = differences.along(theta, direction[None])
                given = given[None] @ direction
                x = np.zeros(1)
                scales = np.ones(1)
                names = ["a mix of all parameters"]
            found, rough = (differences.central(x, loss, k * scales) for k in (1, 4))
            _compare(self._grad.name, "slope along", names, given, found, rough, scales, slack)
        if self._hess is not None:
            direction = scales * _pattern(self.dim)
            given = self.hessian(theta) @ direction
            found = self._gradient_slope(theta, direction)
            what = "Hessian times a test vector, in the row of"
            _compare(self._hess.name, what, self.names, given, found, found, scales, 10 * slack)


def _pattern(dim: int) -> Array:
    """A fixed direction with no special relation to any model."""
    index = np.arange(dim)
    return np.where(np.sin(1.0 + index**2) > 0, 1.0, -1.0) * (1 + 0.4 * np.cos(index))


def _compare(
    argument: str,
    what: str,
    names: Sequence[str],
    given: Array,
    found: Array,
    rough: Array,
    scales: Array,
    slack: float,
) -> None:
    """Raise if a derivative is further from its estimate than a rougher estimate is."""
    allowed = slack * (np.abs(found) + 0.1 / scales) + 4 * np.abs(found - rough)
    for i in np.flatnonzero((np.abs(given - found) > allowed) | ~np.isfinite(given)).tolist():
        flipped = np.allclose(given, -found, rtol=0.01)
        raise ValueError(
            f"{argument} does not match the function near start: it makes the log density's "
            f"{what} {names[i]} equal {-given[i]:.6g}, but differences give "
            f"{-found[i]:.6g}. "
            + ("The sign seems to be wrong. " if flipped else "")
            + f"Correct {argument}, or leave it out to have it found numerically."
        )
