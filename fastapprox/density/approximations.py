"""Laplace's method and VI for models other than regressions."""

from dataclasses import replace

import numpy as np

from fastapprox._arguments import check_square_size
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.density.curve import approximations as curve
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.density.mode import NEWTON_FOR_DIAGONAL, gaussian_at_mode
from fastapprox.density.objective import DensityObjective
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form
from fastapprox.inference.model import Fit, Objective
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import AUTO_FULL, Settings
from fastapprox.kernels.runtime.threads import limit_blas, thread_count
from fastapprox.network.laplace import gauss_newton_laplace
from fastapprox.network.protocols import Layered
from fastapprox.network.vi import minibatch_vi
from fastapprox.optimize.minimum import Minimiser, Unbounded

_AUTO_FULL_LAYERED = 4_000  # lower, since a network's curvature is factored many times


def laplace(objective: Objective, settings: Settings) -> Fit:
    """The Gaussian at the mode, with the curvature there."""
    if isinstance(objective, CurveObjective):
        return curve.laplace(objective, settings)
    if isinstance(objective, Layered):
        limit_blas()
        settings = _resolve(settings, objective.dim, _AUTO_FULL_LAYERED)
        return gauss_newton_laplace(objective, settings)
    assert isinstance(objective, DensityObjective)
    settings = _resolve(settings, objective.dim, AUTO_FULL)
    start = objective.start() if settings.start is None else settings.start
    search = Minimiser(
        objective, start, settings.tol, settings.max_iter, lambda _, step: settings.report(step)
    )
    return gaussian_at_mode(objective, search, settings.covariance)


def vi(objective: Objective, settings: Settings) -> Fit:
    """The Gaussian with the highest ELBO."""
    if isinstance(objective, CurveObjective):
        return curve.vi(objective, settings)
    if isinstance(objective, Layered):
        limit_blas()
        return minibatch_vi(objective, _resolve(settings, objective.dim, 0))
    assert isinstance(objective, DensityObjective)
    settings = _resolve(settings, objective.dim, AUTO_FULL)
    return monte_carlo_vi(objective, *_first_gaussian(objective, settings), settings)


def _resolve(settings: Settings, dim: int, largest_full: int) -> Settings:
    if thread_count() == 1:  # Otherwise the user's function may have a use for BLAS's threads.
        limit_blas()
    if settings.covariance == "auto":
        return replace(settings, covariance="full" if dim <= largest_full else "diagonal")
    if settings.covariance == "full":
        check_square_size(dim, 'covariance="full"', 'Use covariance="diagonal".')
    return settings


def _first_gaussian(objective: DensityObjective, settings: Settings) -> tuple[Array, Form]:
    """Where VI begins: Laplace's Gaussian, unless there is none or a plain guess does better."""
    start = objective.start() if settings.start is None else settings.start
    full = settings.covariance == "full"

    def guess(mean: Array) -> tuple[Array, Dense | Diagonal]:
        scales = objective.scales(mean)
        return mean, Dense(np.diag(scales), True) if full else Diagonal(scales)

    candidates = [guess(start)]
    search = Minimiser(objective, start, 1e-2, 1000, lambda point, step: None)
    try:
        if full or objective.dim <= NEWTON_FOR_DIAGONAL:
            fit = gaussian_at_mode(objective, search, settings.covariance)
            assert isinstance(fit.form, Dense | Diagonal)
            candidates.insert(0, (fit.mean, fit.form))
        elif search.approach(1e-2):
            candidates.insert(0, guess(search.point.x))
    except (FitError, Unbounded) as error:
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
