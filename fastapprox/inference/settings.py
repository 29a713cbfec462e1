"""What a method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import Form
from fastapprox.inference.model import Predictor
from fastapprox.priors.hyper import Hyper

AUTO_FULL = 10_000  # the largest dimension at which "auto" means a full covariance


@dataclass(frozen=True)
class Settings:
    """A method's checked arguments.

    Attributes
    ----------
    covariance : {"auto", "full", "diagonal", "implicit"}
    tol : float
        In posterior sds.
    max_iter : int or None
        None leaves the limit to the method.
    start : ndarray or None
        In the objective's coordinates.
    rng : numpy.random.Generator
    draws : int or None
        Draws for each Monte Carlo step.
    report : callable
        Called once an iteration with the estimated distance to the answer, in posterior sds. It
        counts ``n_iter``, moves the progress bar and feeds the convergence plot.
    """

    covariance: str
    tol: float
    max_iter: int | None
    start: Array | None
    rng: np.random.Generator
    draws: int | None = None
    report: Callable[[float], None] = field(default=lambda distance: None)


@dataclass(frozen=True)
class Fit:
    """A Gaussian in the objective's coordinates, and how the search for it went.

    Attributes
    ----------
    mean : ndarray
    form : Form
    log_evidence, log_evidence_se : float
    converged : bool
    notes : tuple of str
        Sentences for the summary. If the fit did not converge they join the warning.
    prior : object
        The prior as used, if the fit learned it.
    predictor : Predictor or None
        Replaces the model's, if the fit learned part of it.
    centring : Centring or None
        Replaces the objective's, if the fit ran in other coordinates.
    sites : object
        A regression's per-row state, from which a fit under a nearby prior can start.
    hyper : Hyper
        The posterior of what the fit learned besides the coefficients.
    """

    mean: Array
    form: Form
    log_evidence: float
    converged: bool
    log_evidence_se: float = 0.0
    notes: tuple[str, ...] = ()
    prior: object = None
    predictor: Predictor | None = None
    centring: Centring | None = None
    sites: Any = None
    hyper: Hyper = field(default_factory=Hyper)
