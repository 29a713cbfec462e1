"""A curve's predictions at new points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._types import Array
from fastapprox.density.curve.function import CurveFunction, read_x
from fastapprox.gaussian.distribution import Distribution
from fastapprox.gaussian.draws import central
from fastapprox.gaussian.gaussian import normal_quantile
from fastapprox.gaussian.student import Student
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.model import Predictor
from fastapprox.inference.noise import NORMAL

# The same draws serve every call and point, so a prediction does not depend on its company.
_DRAWS = 2000


@dataclass(frozen=True, eq=False)
class CurvePredictor(Predictor):
    """The function and its bounds.

    Attributes
    ----------
    linearised : bool
        Whether the curve is linearised in its parameters, as Gauss-Newton assumes, or sampled.
        Draws from a Gaussian that was fitted to the tangent would stray from a curved valley.
    f : callable or None
        None in a posterior that was read from a file.
    noise_sd : float or None
        If it was given, and is the same for all points.
    freedom, student
        As in `Predictor`.
    """

    model_name: ClassVar[str] = "Curve"
    noun: ClassVar[str] = "parameter"
    column_axis: ClassVar[int] = 0

    low: Array
    high: Array
    linearised: bool = False
    f: Callable[..., Any] | None = None
    noise_sd: float | None = None
    freedom: float | None = None
    student: Student | None = None

    @property
    def dispersion_name(self) -> str:
        """The hyperparameter that updates go on learning."""
        return "noise_sd"

    @np.errstate(all="ignore")
    def linear_predictor(
        self, q: Distribution, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the curve."""
        function = self._at(q, X, offset)
        if self.linearised:
            half = function.slopes(q.mean) @ q._square_root()
            return function(q.mean), np.linalg.norm(half, axis=1)
        curves = self._curves(q.sample(_DRAWS, seed=0), function)
        return curves.mean(axis=1), curves.std(axis=1)

    @np.errstate(all="ignore")
    def predict(self, q: Distribution, X: Any, offset: Any, groups: str) -> Array:
        """Posterior mean of the curve."""
        function = self._at(q, X, offset)
        if self.linearised:
            return function(q.mean)
        return self._curves(q.sample(_DRAWS, seed=0), function).mean(axis=1)

    @np.errstate(all="ignore")
    def predict_band(
        self, q: Distribution, X: Any, level: float, offset: Any, groups: str
    ) -> Array:
        """Credible interval of the curve."""
        if self.linearised:
            mean, sd = self.linear_predictor(q, X, offset, groups)
            return mean[:, None] + normal_quantile(level) * sd[:, None] * [-1, 1]
        return central(self._curves(q.sample(_DRAWS, seed=0), self._at(q, X, offset)), level)

    @np.errstate(all="ignore")
    def cases(self, q: Distribution, X: Any, offset: Any, groups: str) -> Cases:
        """Points ready to be evaluated at draws of the parameters."""
        function = self._at(q, X, offset)

        @np.errstate(all="ignore")
        def outputs(parameters: Parameters) -> Callable[[slice], Array]:
            if not self.linearised:
                return self._curves(parameters.theta.T, function).__getitem__
            curve = function(q.mean)
            slopes = function.slopes(q.mean)
            moves = parameters.theta - q.mean[:, None]
            return lambda rows: curve[rows, None] + slopes[rows] @ moves

        moments = partial(self.linear_predictor, q, X, offset, groups)
        return Cases(function.size, (), outputs, moments, np.asarray, NORMAL, self.noise_sd)

    def _at(self, q: Distribution, X: Any, offset: Any) -> CurveFunction:
        if offset is not None:
            raise ValueError("offset does not apply to a Curve. Leave it out.")
        if self.f is None:
            raise ValueError(
                "A saved file holds no code, so this posterior has lost its function. Call "
                "f(x, *post.mean), or f on each row of post.sample(size); or keep it by pickle."
            )
        return CurveFunction.checked(self.f, None, read_x(X), (self.low, self.high), q.mean)

    def _curves(self, draws: Array, function: CurveFunction) -> Array:
        """The curve at each row of ``draws``, as columns."""
        check_size(
            (function.size, len(draws)), "Sampling the curve", "Predict fewer points at a time."
        )
        curves = np.empty((len(draws), function.size))
        for curve, theta in zip(curves, draws, strict=True):
            curve[:] = function(theta := np.clip(theta, self.low, self.high))
            if not np.isfinite(curve).all():
                raise ValueError(
                    f"f is not finite at point {np.isfinite(curve).argmin()}, for the plausible "
                    f"parameters {theta}. Give the Curve bounds, or leave that point out."
                )
        return curves.T
