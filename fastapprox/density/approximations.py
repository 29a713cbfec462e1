"""Laplace's method and VI for a user's log density."""

from dataclasses import replace

import numpy as np

from fastapprox._arguments import check_square_size
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.density.mode import NEWTON_FOR_DIAGONAL, gaussian_at_mode
from fastapprox.density.objective import DensityObjective
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form
from fastapprox.inference.model import Fit
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import AUTO_FULL, Settings
from fastapprox.kernels.runtime.threads import limit_blas, thread_count
from fastapprox.optimize.minimum import Minimiser, NoMinimum, Unbounded


def laplace(objective: DensityObjective, settings: Settings) -> Fit:
    """The Gaussian at the mode, with the curvature there."""
    settings = with_covariance(settings, objective.dim, AUTO_FULL)
    start = settings.start_or(objective.start)
    search = Minimiser(
        objective, start, settings.tol, settings.max_iter, lambda _, step: settings.report(step)
    )
    return gaussian_at_mode(objective, search, settings.covariance)


def vi(objective: DensityObjective, settings: Settings) -> Fit:
    """The Gaussian with the highest ELBO."""
    settings = with_covariance(settings, objective.dim, AUTO_FULL)
    return monte_carlo_vi(objective, *_first_gaussian(objective, settings), settings)


def with_covariance(settings: Settings, dim: int, largest_full: int) -> Settings:
    """Settings with "auto" resolved, once the form is seen to fit in memory."""
    if thread_count() == 1:  # Otherwise the user's function may have a use for BLAS's threads.
        limit_blas()
    if settings.covariance == "auto":
        return replace(settings, covariance="full" if dim <= largest_full else "diagonal")
    if settings.covariance == "full":
        check_square_size(dim, 'covariance="full"', 'Use covariance="diagonal".')
    return settings


def _first_gaussian(objective: DensityObjective, settings: Settings) -> tuple[Array, Form]:
    """Where VI begins: Laplace's Gaussian, unless there is none or a plain guess does better."""
    start = settings.start_or(objective.start)
    full = settings.covariance == "full"

    def guess(mean: Array) -> tuple[Array, Dense | Diagonal]:
        scales = objective.scales(mean)
        return mean, Dense(np.diag(scales), True) if full else Diagonal(scales)

    candidates = [guess(start)]
    search = Minimiser(objective, start, 1e-2, 1000, lambda point, step: None)
    try:
        if isinstance(settings.start_form, Dense | Diagonal):
            candidates.insert(0, (start, settings.start_form))
        elif full or objective.dim <= NEWTON_FOR_DIAGONAL:
            fit = gaussian_at_mode(objective, search, settings.covariance)
            assert isinstance(fit.form, Dense | Diagonal)
            candidates.insert(0, (fit.mean, fit.form))
        elif search.approach(1e-2):
            candidates.insert(0, guess(search.point.x))
    except (FitError, NoMinimum) as error:
        # A funnel or a kink has no Laplace approximation, but has a best Gaussian.
        if not isinstance(error.__cause__ or error, Unbounded):
            candidates.append(guess(search.point.x))

    white = settings.rng.standard_normal((objective.dim, 8))
    white = np.hstack([white, -white])

    def rough_elbo(candidate: tuple[Array, Dense | Diagonal]) -> float:
        mean, form = candidate
        losses = objective.at_draws(mean + form.color(white).T, False)[0]
        # The median forgives a Gaussian that is well placed but, in one tail, too wide.
        return -float(np.median(losses)) - 0.5 * form.log_det

    return max(candidates, key=rough_elbo)
