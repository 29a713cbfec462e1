"""Fits that settle a model's default prior. No user's setting bears on them."""

from typing import NamedTuple, Protocol

from fastapprox._arguments import lazy_rng
from fastapprox._types import Array
from fastapprox.glm.mean_field.route import fit_any_size
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings

_TOL = 1e-3


class Adjustment(Protocol):
    """A change to the default prior that the data may call for."""

    def after(self, fit: Fit, method: str, settings: Settings) -> "Adjustment | None":
        """What is left to do, now that the user has made this fit under the prior as it stands."""

    def settled(self) -> tuple[Regression, tuple[str, ...]]:
        """The objective under the prior that these data need, and any notes for the summary."""


class Pilot(NamedTuple):
    """A method, and whether a mean field may apply it."""

    method: str = "laplace"
    mean_field: bool = False

    def fit(self, objective: Regression, start: Array | None = None) -> Fit | None:
        """At the hyperparameters' mode; None if it fails."""
        settings = Settings(
            "auto", _TOL, None, start, lazy_rng(0), mean_field=self.mean_field, integrates=False
        )
        try:
            fit = fit_any_size(objective, self.method, settings)
        except ValueError:  # a FitError, or no form for "auto" where the user has named one
            return None
        return fit if fit.converged else None

    def is_like(self, method: str, settings: Settings) -> bool:
        """Whether a user's converged fit has the pilot's answer at the hyperparameters' mode."""
        is_plain = settings.covariance == "auto" and not settings.draws and settings.tol <= _TOL
        return is_plain and self == (method, settings.mean_field)
