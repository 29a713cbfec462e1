"""What Laplace, VI and EP need of a covariance form. Each form is one subclass of `Solver`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.gaussian.form import Form
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.optimize.lbfgs import InverseHessian

MOST_STEPS = 500


@dataclass(frozen=True)
class Factorisation:
    """The covariance that some per-row curvatures give, and what tells how far to trust it.

    Attributes
    ----------
    form : Form
    inflation : float
        The sum over coefficients of Σᵢᵢ Pᵢᵢ, which bounds the growth of rounding errors.
    sound : bool
        False if the matrix was singular to working precision; ``form`` then only steers.
    curvature : float
        The rows' summed curvature, where known.
    log_det_error : float
        The most by which the log determinant misses that of the curvatures.
    """

    form: Form
    inflation: float = 0.0
    sound: bool = True
    curvature: float = 0.0
    log_det_error: float = 0.0

    @cached
    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self.form.variances()


def is_sound(objective: Regression, form: Form, inflation: float) -> bool:
    """Whether the largest variance inflation in this factor is short of a singular matrix's.

    Group effects whose prior is far wider than what their rows leave are nearly collinear with the
    intercept. That inflation is expected, and only costs digits.
    """
    # Sparse sums run over all rows in one line, and so round more.
    limit = 1e10 if objective.rows.sparse and not objective.proper else 1e12
    if inflation < limit or not objective.levels or objective.prior.sd is None:
        return inflation < limit
    levels = slice(-objective.levels, None)
    expected = float(np.max(form.precision_diagonal()[levels] * objective.prior.sd[levels] ** 2))
    return inflation < min(1e3 * expected, 1e14)


class Steering(InverseHessian):
    """A factor, and the L-BFGS corrections to it that later steps have shown."""

    def __init__(self, factor: Factorisation) -> None:
        super().__init__(factor.form.solve, factor.form.dim)
        self.factor = factor


class Search(NamedTuple):
    """How far to search.

    Attributes
    ----------
    tol : float
        In posterior sds.
    most : int
        Steps allowed.
    report : callable
        Gets each step's length in posterior sds.
    keep_tau : bool
        Whether the caller needs the rows' curvatures at the mode.
    close : bool
        Whether the start is likely to be the mode, so that the first pass should be the last.
    """

    tol: float
    most: int = MOST_STEPS
    report: Callable[[float], None] = lambda distance: None
    keep_tau: bool = False
    close: bool = False


@dataclass(frozen=True)
class Mode:
    """Where a search ended, and what last steered it. ``loss`` leaves out the constant."""

    theta: Array
    loss: float
    tau: PerRow | None
    steering: Steering | None
    converged: bool
    steps: int

    @property
    def factor(self) -> Factorisation | None:
        """The last factor, if the search had any."""
        return self.steering.factor if self.steering else None


class Warm(NamedTuple):
    """What a fit leaves for one under a nearby prior: a factor to steer by, and its sites.

    ``close`` is as for `Search`.
    """

    factor: Factorisation | None
    sites: Callable[[], PerRow] = lambda: None
    close: bool = False


class Solved(NamedTuple):
    """A method's fit, and what a fit nearby can start from."""

    fit: Fit
    warm: Warm


Method = Callable[[Regression, "Solver", Settings, Warm | None], Solved]


class Solver(ABC):
    """One covariance form, for the length of one fit.

    Attributes
    ----------
    exact : bool
        Whether the form is the inverse of the whole precision, with nothing estimated.
    correlated : bool
        Whether it has the coefficients' correlations.
    finest_tol : float
        Below this, sweeps would chase the error of the form's own estimates.
    """

    exact: ClassVar[bool] = True
    correlated: ClassVar[bool] = True
    finest_tol: ClassVar[float] = 0.0

    def run(
        self, method: Method, objective: Regression, settings: Settings, warm: Warm | None
    ) -> Solved:
        """Apply a method, in whatever coordinates suit the form."""
        return method(objective, self, settings, warm)

    @abstractmethod
    def mode(
        self, objective: Regression, theta: Array, search: Search, near: Factorisation | None = None
    ) -> tuple[Mode, Form]:
        """The mode, and the form of the curvature there. ``near`` suits a similar problem."""

    @abstractmethod
    def refine(
        self, objective: Regression, theta: Array, near: Factorisation | None, tol: float
    ) -> Mode:
        """The mode and the rows' curvatures, from a point nearby, with no new form."""

    @abstractmethod
    def invert(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> tuple[Form, Factorisation | None] | None:
        """The form for these curvatures, and a factor to steer by; None if it is singular."""

    def factors_slowly(self, objective: Regression) -> bool:
        """Whether many passes over the rows are worth spending to save one factorisation."""
        return False

    def newton_step(self, objective: Regression, fit: Fit, gradient: Array) -> Array:
        """The whole inverse Hessian at a fit's mode, times a vector."""
        return fit.form.solve(gradient)
