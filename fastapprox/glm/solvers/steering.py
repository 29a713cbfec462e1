"""An approximate inverse Hessian that turns gradients into steps."""

from fastapprox._types import Array
from fastapprox.glm.objective import Iterate
from fastapprox.glm.solvers.dense import Factor

_MEMORY = 12


class Steering:
    """A factor, and the L-BFGS corrections to it that later steps have shown."""

    def __init__(self, factor: Factor) -> None:
        self.factor, self.age, self.scale = factor, 0, 1.0
        self.pairs: list[tuple[Array, Array, float]] = []

    def learn(self, old: Iterate, new: Iterate) -> None:
        """Take in how the gradient turned between two points."""
        moved, turned = new.theta - old.theta, new.gradient - old.gradient
        curvature, self.age = float(moved @ turned), self.age + 1
        white = self.factor.form.color_transpose(turned)
        if curvature > 1e-300 and (size := float(white @ white)) > 0:
            self.pairs = [*self.pairs[1 - _MEMORY :], (moved, turned, curvature)]
            self.scale = curvature / size

    def step(self, gradient: Array) -> Array:
        """The step that would cancel this gradient."""
        shares = []
        for moved, turned, curvature in reversed(self.pairs):
            shares.append(moved @ gradient / curvature)
            gradient = gradient - shares[-1] * turned
        step = self.scale * self.factor.form.solve(gradient)
        for moved, turned, curvature in self.pairs:
            step += (shares.pop() - turned @ step / curvature) * moved
        return -step
