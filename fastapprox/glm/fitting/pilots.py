"""Fits that settle a model's default prior. No user's setting bears on them.

Each `Adjustment` takes a `Stage` to the next. A stage carries a fit under its prior, so that no fit
is made twice: the user's may be the first pilot, and the last pilot may be the user's result.
"""

from typing import NamedTuple, Protocol

from fastapprox._arguments import lazy_rng
from fastapprox._types import Array
from fastapprox.glm.mean_field.route import fit_any_size
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings

_TOL = 1e-3


class Recipe(NamedTuple):
    """A method, and those of its `Settings` that decide its answer."""

    method: str
    covariance: str
    tol: float
    max_iter: int | None
    draws: int | None
    mean_field: bool
    integrates: bool

    @classmethod
    def of(cls, objective: Regression, method: str, settings: Settings) -> "Recipe":
        """For a fit to this objective."""
        return cls(
            method,
            settings.covariance,
            settings.tol,
            settings.max_iter,
            settings.draws,
            settings.mean_field,
            settings.integrates and objective.integrates,
        )


class Stage(NamedTuple):
    """The prior as far as it is settled.

    Attributes
    ----------
    objective : Regression
    fit : Fit or None
        A converged one under that prior.
    recipe : Recipe or None
        That of the fit.
    history : tuple of float
        The distances that a pilot's fit reported.
    notes : tuple of str
        On the prior, for the summary.
    """

    objective: Regression
    fit: Fit | None = None
    recipe: Recipe | None = None
    history: tuple[float, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def usual_fit(self) -> Fit | None:
        """The fit, unless the user has asked for a covariance that leaves something out."""
        return self.fit if self.recipe and self.recipe.covariance in ("auto", "full") else None


class Adjustment(Protocol):
    """A change to the default prior that the data may call for."""

    def applied(self, given: Stage) -> Stage:
        """Under the prior that these data need. The objective is the same one, if that will do."""


class Pilot(NamedTuple):
    """A method, whether a mean field may apply it, and whether it averages over hyperparameters."""

    method: str = "laplace"
    mean_field: bool = False
    integrates: bool = False

    def fitted(self, stage: Stage, start: Array | None = None) -> Stage:
        """The stage with this pilot's fit, which is None if it fails."""
        history: list[float] = []
        settings = Settings(
            "auto",
            _TOL,
            None,
            start,
            lazy_rng(0),
            report=history.append,
            mean_field=self.mean_field,
            integrates=self.integrates,
        )
        recipe = Recipe.of(stage.objective, self.method, settings)
        if stage.fit and stage.recipe == recipe:
            return stage
        try:
            fit = fit_any_size(stage.objective, self.method, settings)
        except ValueError:  # a FitError, or no form for "auto" where the user has named one
            return stage._replace(fit=None)
        converged = fit if fit.converged else None
        return Stage(stage.objective, converged, recipe, tuple(history), stage.notes)
