"""The mode of a density of unknown shape and scale, and the curvature there.

Quasi-Newton steps do the travelling. Newton steps then confirm that both the position and the
Hessian have settled, which a small gradient alone does not show: a density that only levels off,
or whose top is flat, has a gradient that is ever smaller in units of its own widening sd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.density.objective import Opaque
from fastapprox.optimize.lbfgs import InverseHessian, descend
from fastapprox.optimize.line_search import Box, Point, line_search

_MAX_NEWTON_STEPS = 25
# Scales found at one point go stale, so the descent starts afresh this often.
_RESTART = 100
# Eigenvalues of the Hessian with unit diagonal that are below this are rounding error.
_SINGULAR = 1e-13


@dataclass
class ModeSearch:
    """One search. After `run`, whether it returned or raised, ``point`` is the best found.

    Attributes
    ----------
    on_step : callable
        Called after each step with the new point and the step's length in sds.
    box : (low, high) or None
        Limits on the search, outside which the loss must be infinite.
    gtol : float
        A further limit, on the largest entry of the gradient.
    """

    objective: Opaque
    start: Array
    tol: float
    max_iter: int | None
    on_step: Callable[[Point, float], None]
    box: Box | None = None
    gtol: float = np.inf
    steps: int = 0
    left_saddle: bool = False
    ran_away: bool = False
    point: Point = field(init=False)

    def __post_init__(self) -> None:
        # Further out, a curved ridge cannot be told from a flat one.
        self.tol = min(self.tol, 0.01)
        self.point = Point.at(self.objective.loss_and_gradient, self.start)
        if not np.isfinite(self.point.loss) or not np.isfinite(self.point.gradient).all():
            raise ValueError(
                "The log density or its gradient is not finite at start. Choose another start."
            )
        self._abyss = -1e15 * max(abs(self.point.loss), 1.0)
        self._first_scales = self.objective.scales(self.start)

    @property
    def exhausted(self) -> bool:
        """Whether the limit on steps is reached."""
        return self.steps >= (self.max_iter or 5000)

    @np.errstate(all="ignore")
    def approach(self, tol: float) -> bool:
        """Take quasi-Newton steps until they are shorter than ``tol`` sds, and say if they are."""
        function = self.objective.loss_and_gradient
        while not self.exhausted:
            precondition = partial(np.multiply, self.objective.scales(self.point.x) ** 2)
            inverse = InverseHessian(precondition, self.objective.dim)
            path = descend(function, self.point, inverse, self.box)
            for count, (point, length) in enumerate(path, 1):
                self._accept(point, length)
                if length < tol:
                    return True
                if self.exhausted or count >= max(_RESTART, 2 * self.objective.dim):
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
        previous: _Curvature | None = None
        for _ in range(_MAX_NEWTON_STEPS):
            curvature = self._curvature()
            pull = self.point.gradient @ curvature.root
            length = float(np.linalg.norm(pull))
            noise = self.objective.epsilon * abs(self.point.loss)
            # Rounding keeps a numerical Hessian from settling much beyond five digits.
            settled = curvature.near(previous, max(self.tol, 1e-5, min(noise**0.5, 0.02)))
            if curvature.definite and length < self.tol and settled:
                self._check_quadratic(curvature)
                return curvature.hessian, self._polish(curvature)
            if self.exhausted:
                return curvature.absolute(), False
            moved = self._newton_step(-curvature.root @ pull, length)
            if not curvature.definite and (length < self.tol or not moved):
                self._leave_saddle(curvature)
            elif length > 1 and moved:
                self.approach(self.tol)
            elif not moved and length >= self.tol:
                self._check_quadratic(curvature)
                return curvature.hessian, False
            unsettled, previous = curvature.most_changed(previous), curvature
        if length > 0.1:
            return self._curvature().absolute(), False
        raise self._flat(unsettled)

    def run_diagonal(self) -> tuple[Array, bool]:
        """As `run`, but in linear memory and for the Hessian's diagonal alone."""
        # Without the Hessian, the distance left is known only roughly: hence the margin.
        converged = self.approach(self.tol / 100)
        diagonal = self.objective.hessian_diagonal(self.point.x)
        usable = np.isfinite(diagonal) & (diagonal > 0)
        if converged and not usable.all():
            raise self._flat(np.where(usable, 0.0, self._first_scales))
        return np.where(usable, diagonal, self._first_scales**-2), converged

    def _accept(self, point: Point, length: float) -> None:
        travelled = (point.x - self.start) / self._first_scales
        if point.loss < self._abyss or np.abs(travelled).max() > 1e40:
            self.ran_away = True
            saddle = " from a saddle point, where the Hessian is not positive definite,"
            raise FitError(
                f"The log density is unbounded above: it keeps rising{saddle * self.left_saddle} "
                f"along {self._name(point.x - self.start)}, so it has no mode. Check its sign, "
                "and give every parameter a proper prior."
            )
        self.point = point
        self.steps += 1
        self.on_step(point, length)

    def _newton_step(self, step: Array, length: float) -> bool:
        function = self.objective.loss_and_gradient
        new: Point | None = Point.at(function, self.point.x + step)
        assert new is not None
        # So near the mode the loss may be too coarse to show a gain, and the gradient judges.
        finer = abs(new.gradient @ step) <= 0.5 * length**2
        if not (length < 0.1 and finer and new.loss < self.point.loss + 0.1):
            new = line_search(function, self.point, step, self.box)
        if new is not None:
            self._accept(new, length)
        return new is not None

    def _polish(self, curvature: "_Curvature") -> bool:
        """Reuse a settled Hessian until the gradient meets ``gtol``, and say if it does."""
        for _ in range(10):
            if np.abs(self.point.gradient).max() <= self.gtol:
                return True
            pull = self.point.gradient @ curvature.root
            length = float(np.linalg.norm(pull))
            if self.exhausted or not self._newton_step(-curvature.root @ pull, length):
                break
        return False

    def _leave_saddle(self, curvature: "_Curvature") -> None:
        """Step down along the direction of least curvature, or raise if it is level."""
        direction = curvature.scales * curvature.vectors[:, 0]
        direction *= np.sign(direction[np.argmax(np.abs(direction))])
        if curvature.values[0] < -1e-9:
            for size in (1.0, -1.0, 0.1, -0.1, 0.01, -0.01):
                step = size * direction / np.sqrt(-curvature.values[0])
                new = Point.at(self.objective.loss_and_gradient, self.point.x + step)
                if new.loss < self.point.loss - 0.01 * size**2:
                    self.left_saddle = True
                    self._accept(new, abs(size))
                    self.approach(self.tol)
                    return
        raise self._flat(direction)

    def _curvature(self) -> "_Curvature":
        hessian = self.objective.hessian(self.point.x)
        broken = ~np.isfinite(hessian.diagonal())
        if not broken.any():
            broken |= ~np.isfinite(hessian).all(axis=0)
        advice = "Give fa.Density bounds for it, to work on the log or logit scale."
        for i in np.flatnonzero(self.point.blocked(self.box) | broken).tolist():
            where = f"a bound of {self.objective.names[i]}, near {self.point.x[i]:.6g}"
            if self.point.blocked(self.box)[i]:
                raise FitError(f"The density is highest at {where}, so no Gaussian fits. {advice}")
            raise FitError(
                "The log density has no finite curvature where the search ended, along "
                f"{self._name(self.point.x - self.start)} from start. If it has no upper limit, "
                "as in the neck of a funnel, use fa.vi. Or it may be highest at "
                f"{where}. {advice}"
            )
        return _Curvature(hessian, self._first_scales)

    def _check_quadratic(self, curvature: "_Curvature") -> None:
        """Raise unless the loss, very near the mode, rises as the Hessian says."""
        x, loss = self.point.x, self.point.loss
        size = max(1e-3, 30 * np.sqrt(self.objective.epsilon * abs(loss)))
        offsets = size * curvature.root.T
        up, down = (self.objective.at_draws(x + o, False)[0] - loss for o in (offsets, -offsets))
        for i in np.flatnonzero(~(np.abs(np.log((up + down) / size**2)) < np.log(3))):
            raise self._flat(offsets[i])

    def _flat(self, direction: Array) -> FitError:
        return FitError(
            f"The Hessian is not positive definite, or not well defined, along "
            f"{self._name(direction)}: there the log density is flat, levels off without a "
            "maximum, or has a kink. Give these parameters a proper prior or remove a redundant "
            "one. If the density is proper, fa.vi needs no mode."
        )

    def _name(self, direction: Array) -> str:
        return name_direction(direction, self._first_scales, self.objective.names)


class _Curvature:
    """A Hessian, scaled to a unit diagonal and decomposed; ``root`` whitens it, but for signs."""

    def __init__(self, hessian: Array, fallback_scales: Array) -> None:
        diagonal = np.abs(hessian.diagonal())
        self.hessian = hessian
        self.scales = np.where(diagonal > 1e-290, 1 / np.sqrt(diagonal), fallback_scales)
        self.values, self.vectors = np.linalg.eigh(hessian * self.scales * self.scales[:, None])
        floor = _SINGULAR * max(self.values[-1], 1.0)
        self.definite = bool(self.values[0] > floor)
        self._sizes = np.where(np.abs(self.values) > floor, np.abs(self.values), 1.0)
        self.root = self.scales[:, None] * self.vectors / np.sqrt(self._sizes)

    def absolute(self) -> Array:
        half = self.vectors * np.sqrt(self._sizes) / self.scales[:, None]
        return half @ half.T

    def near(self, other: "_Curvature | None", tol: float) -> bool:
        return other is not None and bool(np.abs(self._change(other)).max() < tol)

    def most_changed(self, other: "_Curvature | None") -> Array:
        return self.root[:, 0 if other is None else np.argmax(np.abs(self._change(other)))]

    def _change(self, other: "_Curvature") -> Array:
        """The relative change in curvature along each eigenvector."""
        return np.einsum("ij,ij->j", self.root, (other.hessian - self.hessian) @ self.root)


def name_direction(direction: Array, scales: Array, names: Sequence[str]) -> str:
    """A direction as a short sum such as ``a - 0.5 b``, of the parameters that move most."""
    sizes = np.nan_to_num(np.abs(direction / scales))
    order = np.argsort(-sizes, kind="stable")
    moving = order[sizes[order] >= 0.05 * sizes.max()]
    first, *rest = np.sort(moving[:5])
    text = names[first]
    for i in rest:
        weight = direction[i] / direction[first]
        size = f"{abs(weight):.2g} "
        text += f" {'-' if weight < 0 else '+'} {size * (size != '1 ')}{names[i]}"
    return text + " + ..." * (len(moving) > 5)
