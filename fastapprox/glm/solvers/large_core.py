"""Sparse solvers for a search whose every factor would be costly, since the dense core is large."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from fastapprox._cached import cached
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.decoupled import Decoupled
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.sparse import Sparse
from fastapprox.gaussian.split import Split
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Factorisation, Mode, Search, Steering
from fastapprox.glm.solvers.sparse import SparseSolver


class DecoupledSolver(SparseSolver):
    """Exact modes, with the `Decoupled` form."""

    def refresh_cost(self, objective: Regression) -> float:
        """A new factor costs less than a solve with it."""
        return 1.0

    def _form(self, sums: Array, prior: Split, shift: Array | None, held: Array) -> Sparse:
        return Decoupled.from_gram(self.pattern, sums, prior, shift, held)


@dataclass(frozen=True)
class SparingSolver(SparseSolver):
    """Exact, with one factor of the core for each mode, whether or not coefficients are held."""

    _last: list[Sparse] = field(default_factory=list)

    @cached
    def decoupled(self) -> DecoupledSolver:
        """What finds its modes."""
        return DecoupledSolver(self.pattern)

    def mode(
        self, objective: Regression, theta: Array, search: Search, near: Factorisation | None = None
    ) -> tuple[Mode, Form]:
        """The mode, and the form of the curvature there."""
        with suppress(FitError):
            mode = self.decoupled.mode(objective, theta, search)[0]
            point = objective.evaluate(mode.theta, keep_tau=True)
            factor = self.factor(objective, point.tau, None, search.tol)
            if mode.converged and factor and factor.sound:
                theta = mode.theta
                # Conjugate gradients can overlook a weakly determined direction.
                if point.gradient @ factor.form.solve(point.gradient) <= search.tol**2:
                    return replace(mode, tau=point.tau, steering=Steering(factor)), factor.form
        return super().mode(objective, theta, search)

    def _form(self, sums: Array, prior: Split, shift: Array | None, held: Array) -> Sparse:
        form = super()._form(sums, prior, shift, held)
        if self._last:
            form.borrow_factor(self._last[0])
        self._last[:] = [form]
        return form
