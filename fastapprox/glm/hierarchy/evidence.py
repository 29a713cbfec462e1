"""A method's log evidence plus the log hyperprior, as a function of the hyperparameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from fastapprox._later import Later
from fastapprox._types import Array, PerRow
from fastapprox.gaussian.conditional import NONE_HELD
from fastapprox.gaussian.form import units
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved
from fastapprox.inference.settings import Settings
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import Mode, Search, fit_tolerance, value_error
from fastapprox.kernels.hyper.peak import Rates, differences
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.hyperparameters import table_of

_MOST_ITERATIONS = 200


class Correction(Protocol):
    """A part of what a method's fit is known to lack, which a trial's gradient leaves out."""

    def log_correction(self) -> float:
        """Of the log evidence."""

    def gradient(self) -> Array:
        """The fit's covariance times this is that of the mean."""


# From an evidence and one of its trials to all such parts.
Corrector = Callable[["Evidence", Trial], Sequence[Correction]]


def held_effects(objective: Regression) -> Array:
    """What Laplace's method maximises over once the group effects are integrated out.

    Those are the fixed effects whose prior is known, column by column. Their joint mode with the
    group effects would be biased however many levels there are, since each has few rows.
    """
    if isinstance(objective.terms, CarriedPrior):
        return objective.fixed_effects
    if not objective.levels or objective.leading_prior.sd is None:
        return NONE_HELD
    known = [term.positions for term in objective.terms.terms if not term.hyperparameters]
    columns = np.concatenate([NONE_HELD, *known])
    columns.sort()
    columns = columns[: columns.searchsorted(objective.rows.p - objective.levels)]
    if objective.predictors == 1:
        return columns
    return (columns[:, None] + np.arange(0, objective.dim, objective.rows.p)).ravel()


class Evidence(ABC):
    """The function of x that a search maximises, where each trial is one fit.

    x has the values of the ``held`` coefficients, and then the hyperparameters. Every trial's state
    has a ``scoring``.

    Attributes
    ----------
    objective : Regression
    method : {"laplace", "vi", "ep"}
        For a quadratic loss it is "laplace", since all three are exact.
    settings : Settings
    table : Table
        Of the hyperparameters. A search may lower the floors in it.
    has_hyperprior : bool
        Whether any of them has a prior that is not flat.
    has_flat : bool
        Whether any has a flat prior, and is not held by empirical Bayes.
    start : ndarray
        The hyperparameters of the first trial.
    search : Search
    constant : float or Later
        What every trial's value lacks.
    held : ndarray
        The positions of the coefficients that are profiled: maximised over, not integrated out.
    restricted : bool
        Whether the hyperparameters are nevertheless judged with those integrated out, as in REML.
        They are unless they are asked for by maximum likelihood: an average over a hyperprior and
        a reported evidence both integrate over all coefficients. The gradient in the held ones
        stays that of the unrestricted evidence, so the whole is then no one function's gradient.
    maximises_jointly : bool
        Whether the coefficients maximise one function together with the hyperparameters. Their
        standard errors then come from its whole Hessian, even under a flat prior.
    smooth : bool
        Whether the gradient is exact enough to be differenced.
    corrector : Corrector or None
        There is none until the mode is found, where its worth can be judged.
    """

    maximises_jointly = False
    smooth = True
    constant: float | Later[float] = 0.0

    def __init__(
        self, objective: Regression, method: str, settings: Settings, held: Array = NONE_HELD
    ) -> None:
        self.objective = objective
        self.method = method
        self.settings = settings
        hyperparameters = objective.hyperparameters
        self.table = table_of(hyperparameters)
        self.has_hyperprior = False
        self.has_flat = False
        for each in hyperparameters:
            self.has_hyperprior |= each.prior is not None
            self.has_flat |= each.prior is None and not each.empirical
        self.held = held
        most = settings.max_iter or _MOST_ITERATIONS
        by_sweeps = method != "laplace"
        self.start = self.table.start
        if settings.sole_mode is not None:
            self.start = settings.sole_mode.clip(self.table.low, self.table.high)
        probes = settings.sole_mode is None
        extent = objective.extent[held]
        self.search = Search(self.table, extent, settings.tol, most, by_sweeps, probes)
        self.corrector: Corrector | None = None
        by_likelihood = self.has_flat and not self.has_hyperprior
        self.restricted = len(held) > 0 and not by_likelihood
        self.maximises_jointly |= len(held) > 0

    def hyperparameters_in(self, x: Array) -> Array:
        """The part of x that follows the held coefficients."""
        return x[len(self.held) :]

    @abstractmethod
    def first(self) -> Trial:
        """The trial at `start`."""

    @abstractmethod
    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """See `ascent.Function`."""

    @abstractmethod
    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """See `ascent.Function`."""

    def report(self, distance: float) -> None:
        """See `ascent.Function`."""
        self.settings.report(distance)

    def fit_tolerance(self, near: Trial, accuracy: float) -> float:
        """How precise a fit must be, for this accuracy in the hyperparameters."""
        if self.is_noisy(near):  # draws set a limit of their own
            return self.settings.tol
        return fit_tolerance(near, accuracy)

    def value_error(self, accuracy: float) -> float:
        """How many nats a trial's value may be off, when it was asked for this accuracy."""
        return value_error(accuracy, self.settings.tol)

    def probe(self, x: Array, best: Trial) -> Trial:
        """See `second_mode.Probed`."""
        return self.evaluate(x, best, math.inf)

    def other_start(self, best: Trial) -> Trial:
        """The mode ``best``, or a higher trial where a second mode is to be expected."""
        return best

    @abstractmethod
    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """A trial of which only the fit, the value and the held coefficients' gradient are wanted.

        ``guess`` is at its mean. Unlike `evaluate`, it raises if there is no fit.
        """

    def hyper_gradient(self, trial: Trial) -> Array:
        """The gradient in the hyperparameters, of a trial that `fit_at` may have made."""
        return self.hyperparameters_in(trial.gradient)

    @abstractmethod
    def mean(self, trial: Trial) -> Array:
        """That of a trial's fit."""

    @abstractmethod
    def solved(self, trial: Trial) -> Solved:
        """A trial's fit, whose covariance is that of all coefficients, held or not."""

    def converged(self, trial: Trial) -> bool:
        """Whether a trial's fit did."""
        return self.solved(trial).fit.converged

    def inclusion(self, trial: Trial) -> Array | None:
        """As `Fit.inclusion`."""
        return self.solved(trial).fit.inclusion

    def correction(self, trial: Trial) -> float:
        """What a trial's value lacks."""
        return sum(each.log_correction() for each in self._corrections(trial))

    def mean_shift(self, trial: Trial) -> Array | float:
        """What its mean lacks."""
        gradients = [each.gradient() for each in self._corrections(trial)]
        return self.covariance_times(trial, np.sum(gradients, 0)) if gradients else 0.0

    def _corrections(self, trial: Trial) -> Sequence[Correction]:
        return self.corrector(self, trial) if self.corrector else ()

    def is_noisy(self, trial: Trial) -> bool:
        """Whether a trial's fit rests on random draws, or on points that stand for them."""
        return False

    def covariance_times(self, trial: Trial, vector: Array) -> Array:
        """The covariance of `solved` times a vector."""
        return self.solved(trial).fit.form.solve(vector)

    def covariance(self, trial: Trial, positions: Array) -> Array:
        """Its block at these positions."""
        return self.solved(trial).fit.form.solve(units(self.objective.dim, positions))[positions]

    def row_variances(self, trial: Trial) -> PerRow:
        """Those of the linear predictors, in a trial by VI or EP."""
        return self.solved(trial).fit.form.row_variances(self.objective.rows)

    def held_directions(self, trial: Trial) -> Array:
        """Rows that move the first few held coefficients by one sd each, as the others follow.

        The curvature is measured along these. In them the covariance of `solved` is the identity.
        """
        return np.empty((0, len(self.held)))

    def displaced(self, x: Array, best: Trial, accuracy: float) -> tuple[Trial, Trial]:
        """Trials at the mode and at ``x`` near it, of which only the differences are wanted."""
        return best, self.evaluate(x, best, accuracy)

    def rough_at(self, top: Trial) -> "tuple[Evidence, Trial] | None":
        """A far cheaper evidence with a steady bias, if there is one; and its trial at ``top``."""
        return None

    def rates(self, mode: Mode, directions: Array) -> Rates:
        """The derivatives at the mode along these rows."""
        unknown = np.empty((0, 0))
        return differences(self, mode, directions, unknown, unknown)
