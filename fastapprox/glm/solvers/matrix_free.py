"""The diagonal and implicit solvers, which never store the precision."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fastapprox._types import Array, PerRow
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.implicit import Implicit, Operator, estimate
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers import newton_cg
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.solver import Factorisation, Mode, Search, Solver
from fastapprox.inference.model import Fit

_ALWAYS_FACTOR = 300  # with so few coefficients, a factor steers the search under any form


class MatrixFree(Solver):
    """Conjugate gradients find the mode, unless the problem is small or partly flat."""

    exact = False
    _tightening: ClassVar[float] = 1

    @abstractmethod
    def _form(self, operator: Operator) -> Form:
        """What stands for the inverse of this precision."""

    def mode(
        self, objective: Regression, theta: Array, search: Search, near: Factorisation | None = None
    ) -> tuple[Mode, Form]:
        """The mode, and the form of the curvature there. ``near`` suits a similar problem."""
        if objective.dim <= _ALWAYS_FACTOR or objective.flat_slopes:
            mode = DenseSolver().mode(objective, theta, search._replace(keep_tau=True), near)[0]
        else:
            search = search._replace(tol=search.tol / self._tightening)
            mode = newton_cg.find_mode(objective, theta, search)
        return mode, self._form(objective.operator(mode.tau))

    def refine(
        self, objective: Regression, theta: Array, near: Factorisation | None, tol: float
    ) -> Mode:
        """The mode and the rows' curvatures, from a point nearby, with no new form."""
        if near is None:
            return newton_cg.find_mode(objective, theta, Search(tol / self._tightening, 100))
        return DenseSolver().refine(objective, theta, near, tol / self._tightening)

    def invert(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> tuple[Form, Factorisation | None]:
        """The form for these curvatures; ``near`` goes on steering."""
        return self._form(objective.operator(tau)), near


class DiagonalSolver(MatrixFree):
    """One over the precision's diagonal."""

    correlated = False
    # Searches measure in the full posterior's sds, which can far exceed the diagonal ones.
    _tightening = 100

    def _form(self, operator: Operator) -> Form:
        return Diagonal(operator.diagonal**-0.5)

    def newton_step(self, objective: Regression, fit: Fit, gradient: Array) -> Array:
        """The whole inverse Hessian at a fit's mode, times a vector."""
        operator = objective.operator(objective.evaluate(fit.mean, keep_tau=True).tau)
        return operator.solve(gradient[:, None], relative=1e-8).x[:, 0]


@dataclass(frozen=True)
class ImplicitSolver(MatrixFree):
    """Exact solves, and estimates from draws that ``seed`` fixes for the whole fit."""

    seed: int
    finest_tol = 0.01

    def _form(self, operator: Operator) -> Form:
        return Implicit(operator, estimate(operator, self.seed))
