"""What a method is given."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.gaussian.form import Form

AUTO_FULL = 10_000  # the largest dimension at which "auto" means a full covariance


@immutable(eq=False)
class Settings:
    """A method's checked arguments.

    Attributes
    ----------
    covariance : {"auto", "full", "diagonal", "implicit", "kronecker"}
    tol : float
        In posterior sds.
    max_iter : int or None
        None leaves the limit to the method.
    start : ndarray or None
        In the objective's coordinates.
    generator : callable
        Gives `rng`. Most fits draw nothing, and seeding is a twentieth of a small one.
    draws : int or None
        Draws for each Monte Carlo step.
    report : callable
        Called once an iteration with the estimated distance to the answer, in posterior sds. It
        counts ``n_iter``, moves the progress bar and feeds the convergence plot.
    start_form : Form or None
        Laplace's covariance, if ``start`` is known to be the mode and nothing else is learned.
    sole_mode : ndarray or None
        As in `Fit`, from an earlier method. A search starts there, and looks for no other mode.
    mean_field : bool
        Whether `fit` has found that a mean field will do for the means.
    integrates : bool
        False for a pilot, to which the fit at the hyperparameters' mode is enough.
    is_superseded : callable or None
        Says from an objective and that fit whether another method is sure to follow, so that an
        average over the hyperparameters would be wasted.
    """

    covariance: str
    tol: float
    max_iter: int | None
    start: Array | None
    generator: Callable[[], np.random.Generator]
    draws: int | None = None
    report: Callable[[float], None] = field(default=lambda distance: None)
    start_form: Form | None = None
    sole_mode: Array | None = None
    mean_field: bool = False
    integrates: bool = True
    is_superseded: Callable[[Any, Any], bool] | None = None

    @property
    def rng(self) -> np.random.Generator:
        """The fit's one source of draws."""
        return self.generator()

    def start_or(self, default: Callable[[], Array]) -> Array:
        """The start that was given, or else the one that ``default`` computes."""
        return default() if self.start is None else self.start
