"""A local minimum of a function of unknown shape and scale, and the Hessian there.

Quasi-Newton steps do the travelling. Newton steps then confirm that both the position and the
Hessian have settled, which a small gradient alone does not show: a function that only levels off,
or whose bottom is flat, has a gradient that is ever smaller in the norm of its own Hessian.
Lengths are in that norm, in which a step of 1 from the minimum raises the loss by a half.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.optimize.differences import Differences
from fastapprox.optimize.lbfgs import InverseHessian, descend
from fastapprox.optimize.line_search import Box, Point, line_search
from fastapprox.optimize.spectrum import Spectrum

_MAX_STEPS = 5000
_MAX_NEWTON_STEPS = 25
# Scales found at one point go stale, so the descent starts afresh this often.
_RESTART = 100
# A scale has collapsed if it has shrunk by this factor, and spans no more than so many floats.
_COLLAPSE = 1e-6
_FEWEST_FLOATS = 1e6
_LONG_PROBE = 0.25
_LEAST_RISE = 0.1  # over that length, as a share of what the Hessian says
_ROUGH = 0.1  # a share by which no smooth loss departs from its Hessian at the shortest length


class Smooth(Protocol):
    """A loss with two derivatives. It is infinite where it is undefined."""

    @property
    def differences(self) -> Differences:
        """The loss at many points, and its rounding error."""

    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """The loss and its gradient at one point."""

    def hessian(self, theta: Array) -> Array:
        """The Hessian."""

    def hessian_diagonal(self, theta: Array) -> Array:
        """The Hessian's diagonal, in linear memory."""

    def scales(self, theta: Array) -> Array:
        """For each coordinate, roughly the distance over which the loss bends by one."""


class NoMinimum(Exception):
    """The search found no point with a zero gradient and a positive definite Hessian."""


@dataclass
class Unbounded(NoMinimum):
    """The loss falls without limit along ``direction``."""

    direction: Array


@dataclass
class Singular(NoMinimum):
    """The loss is level along ``direction``, or tends to be."""

    direction: Array


@dataclass
class NotQuadratic(NoMinimum):
    """The second derivative along each of ``axes`` is zero, or depends on the step."""

    axes: Array


@dataclass
class NotFinite(NoMinimum):
    """The loss is undefined beside the last point, or bends without limit, along ``axes``."""

    axes: Array


@dataclass
class OnBoundary(NoMinimum):
    """The loss is lowest on a face of the box, across each of ``axes``."""

    axes: Array


class Minimiser:
    """One search. After `run`, whether it returned or raised, ``point`` is the best found.

    Parameters
    ----------
    on_step : callable
        Called after each step with the new point and the step's length.
    box : (low, high) or None
        Limits on the search, outside which the loss must be infinite.
    gtol : float
        A further limit, on the largest entry of the gradient.

    Attributes
    ----------
    stalled_at : float or None
        The length of the Newton step, if the search ended because that gained nothing.
    """

    def __init__(
        self,
        function: Smooth,
        start: Array,
        tol: float,
        max_iter: int | None,
        on_step: Callable[[Point, float], None],
        box: Box | None = None,
        gtol: float = np.inf,
    ) -> None:
        self.function = function
        self.start = start
        self.on_step = on_step
        self.tol = min(tol, 0.01)  # Further out, a curved valley cannot be told from a level one.
        self.max_iter = _MAX_STEPS if max_iter is None else max_iter
        self.box = box
        self.gtol = gtol
        self.steps = 0
        self.left_saddle = False
        self.stalled_at: float | None = None
        self.point = Point.at(function.loss_and_gradient, start)
        if not np.isfinite(self.point.loss) or not np.isfinite(self.point.gradient).all():
            raise ValueError(
                "The function or its gradient is not finite at start. Choose another start."
            )
        self.first_scales = function.scales(start)
        self._abyss = -1e15 * max(abs(self.point.loss), 1.0)

    @property
    def exhausted(self) -> bool:
        """Whether the limit on steps is reached."""
        return self.steps >= self.max_iter

    @np.errstate(all="ignore")
    def approach(self, tol: float) -> bool:
        """Take quasi-Newton steps until they are shorter than ``tol``, and say if they are."""
        function = self.function
        dim = len(self.start)
        while not self.exhausted:
            scales = function.scales(self.point.x)
            inverse = InverseHessian(partial(np.multiply, scales**2), dim)
            path = descend(function.loss_and_gradient, self.point, inverse, self.box)
            for count, (point, length) in enumerate(path, 1):
                self._accept(point, length)
                if length < tol:
                    return True
                if self.exhausted or count >= max(_RESTART, 2 * dim):
                    self._check_collapse()
                    break
            else:
                return True
        return False

    @np.errstate(all="ignore")
    def run(self) -> tuple[Array, bool]:
        """A positive definite Hessian at ``point``, and whether the search converged.

        If it stopped short where the Hessian is indefinite, the eigenvalues' signs are dropped.
        """
        self.approach(self.tol)
        current = None
        for _ in range(_MAX_NEWTON_STEPS):
            previous = current
            current = self._spectrum()
            step, length = current.newton_step(self.point.gradient)
            # Rounding keeps a numerical Hessian from settling much beyond five digits.
            settled = current.near(previous, max(self.tol, 1e-5, min(self._noise**0.5, 0.02)))
            if current.definite and length < self.tol and settled:
                self._check_quadratic(current)
                return current.hessian, self._polish(current)
            if self.exhausted:
                return current.absolute(), False
            moved = self._take(step, length)
            if not current.definite and (length < self.tol or not moved):
                self._leave_saddle(current)
            elif length > 1 and moved:
                self.approach(self.tol)
            elif not moved and length >= self.tol:
                self._check_quadratic(current)
                self.stalled_at = length
                return current.hessian, False
        if length > 0.1:
            return self._spectrum().absolute(), False
        assert current is not None and previous is not None
        raise self._diagnosis(current.most_changed(previous))

    def run_diagonal(self) -> tuple[Array, bool]:
        """As `run`, but in linear memory and for the Hessian's diagonal alone."""
        # Without the Hessian, the distance left is known only roughly: hence the margin.
        converged = self.approach(self.tol / 100)
        diagonal = self.function.hessian_diagonal(self.point.x)
        usable = np.isfinite(diagonal) & (diagonal > 0)
        if converged and not usable.all():
            raise NotQuadratic(np.flatnonzero(~usable))
        return np.where(usable, diagonal, self.first_scales**-2), converged

    @property
    def _noise(self) -> float:
        return self.function.differences.noise(self.point.loss)

    @property
    def resolution(self) -> float:
        """The length of step that rounding alone may give, through a numerical gradient.

        A central difference over noise^(1/3) errs by noise^(2/3) in each coordinate.
        """
        return self._noise ** (2 / 3) * len(self.start) ** 0.5

    @property
    def _probe(self) -> float:
        """A length that is very short, yet over which the loss bends by more than its noise."""
        return max(1e-3, 30 * self._noise**0.5)

    def _accept(self, point: Point, length: float) -> None:
        travelled = point.x - self.start
        if point.loss < self._abyss or np.abs(travelled / self.first_scales).max() > 1e40:
            raise Unbounded(travelled)
        self.point = point
        self.steps += 1
        self.on_step(point, length)

    def _check_collapse(self) -> None:
        """Raise in the neck of a funnel, where the descent would crawl on by rounding errors."""
        scales = self.function.scales(self.point.x)
        has_shrunk = scales < _COLLAPSE * self.first_scales
        collapsed = has_shrunk & (scales < _FEWEST_FLOATS * np.spacing(np.abs(self.point.x)))
        if collapsed.any():
            raise NotFinite(np.flatnonzero(collapsed))

    def _take(self, step: Array, length: float) -> bool:
        """Take a Newton step, or as much of it as gains, and say if any did."""
        function = self.function.loss_and_gradient
        whole = Point.at(function, self.point.x + step)
        # So near the minimum the loss may be too coarse to show a gain, and the gradient judges.
        finer = abs(whole.gradient @ step) <= 0.5 * length**2
        trusted = length < 0.1 and finer and whole.loss < self.point.loss + 0.1
        new = whole if trusted else line_search(function, self.point, step, self.box)
        if new is not None:
            self._accept(new, length)
        return new is not None

    def _polish(self, spectrum: Spectrum) -> bool:
        """Reuse a settled Hessian until the gradient meets ``gtol``, and say if it does."""
        for _ in range(10):
            if np.abs(self.point.gradient).max() <= self.gtol:
                return True
            if self.exhausted or not self._take(*spectrum.newton_step(self.point.gradient)):
                break
        return False

    def _leave_saddle(self, spectrum: Spectrum) -> None:
        """Step down along the direction of least curvature, or raise if it is level."""
        direction = spectrum.least_curved()
        if spectrum.values[0] < -1e-9:
            for size in (1.0, -1.0, 0.1, -0.1, 0.01, -0.01):
                step = size * direction / np.sqrt(-spectrum.values[0])
                new = Point.at(self.function.loss_and_gradient, self.point.x + step)
                if new.loss < self.point.loss - 0.01 * size**2:
                    self.left_saddle = True
                    self._accept(new, abs(size))
                    self.approach(self.tol)
                    return
        raise self._diagnosis(direction)

    def _spectrum(self) -> Spectrum:
        if (blocked := self.point.blocked(self.box)).any():
            raise OnBoundary(np.flatnonzero(blocked))
        hessian = self.function.hessian(self.point.x)
        for finite in (np.isfinite(hessian.diagonal()), np.isfinite(hessian).all(axis=0)):
            if not finite.all():
                raise NotFinite(np.flatnonzero(~finite))
        return Spectrum.of(hessian, self.first_scales)

    def _check_quadratic(self, spectrum: Spectrum) -> None:
        """Raise unless the loss, very near the minimum, rises as the Hessian says."""
        x = self.point.x
        size = self._probe
        line = self.function.differences.along(x, spectrum.root.T)
        rises = line.second(np.zeros_like(x), self.point.loss, np.full_like(x, size))
        if (wrong := _unlike(rises, size**2)).any():
            raise self._diagnosis(spectrum.within(wrong))
        # A Hessian from the loss alone takes steps about as long as that, so a kink may pass.
        if line.gradient is None:
            sds = abs(spectrum.hessian.diagonal()) ** -0.5
            near, far = (
                self.function.differences.second(x, self.point.loss, k * sds) / k**2
                for k in (size, _LONG_PROBE)
            )
            # Among many small kinks the curvature is another at every length of step.
            is_rough = np.minimum(abs(near - 1), abs(far - 1)) > _ROUGH
            if (wrong := is_rough | (far < _LEAST_RISE)).any():
                raise NotQuadratic(np.flatnonzero(wrong))

    def _diagnosis(self, direction: Array) -> NoMinimum:
        """Blame the axes that are not quadratic by themselves, if any, and else ``direction``.

        At a kink a numerical Hessian is an artefact of its steps, and so are its eigenvectors.
        """
        x = self.point.x
        second = self.function.differences.second
        steps = self._probe * self.function.scales(x)
        near, far = (second(x, self.point.loss, k * steps) / k**2 for k in (1, 30))
        axes = np.flatnonzero(_unlike(near, far))
        return NotQuadratic(axes) if axes.size else Singular(direction)


def _unlike(a: Array, b: Array | float) -> Array:
    """Where two values are not within a factor of three."""
    return ~(np.abs(np.log(a / b)) < np.log(3))
