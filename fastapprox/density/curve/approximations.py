"""Laplace's method for a curve, which is least squares, and VI from there."""

import functools
import math
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack
from scipy.special import chdtri

from fastapprox._errors import FitError, warn
from fastapprox._types import Array
from fastapprox.density.bounds import Bounds
from fastapprox.density.curve.bending import MOST_PARAMETERS, mean_shift
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.density.curve.predictor import CurvePredictor
from fastapprox.density.mode import laplace_evidence, name_direction
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.student import Student
from fastapprox.inference.model import Fit, Objective
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import Settings
from fastapprox.optimize.least_squares import LeastSquares, Linearised
from fastapprox.priors.hyper import Hyper

_MAX_ITER = 1000
_MAX_ROUNDS = 50
_FLOAT32_TOL = 0.04  # in sds: differences of such an f give a Jacobian of about three digits
# In sds: a bound this near cuts off a part of the Gaussian that matters, or that VI could draw.
_NEAR = 2.0
_WITHIN_DRAWS = 10.0


@np.errstate(all="ignore")
def laplace(objective: CurveObjective, settings: Settings) -> Fit:
    """The Gaussian at the mode, with Gauss-Newton curvature."""
    found, noise, degrees, converged = _mode(objective, settings)
    form = _form(found.root, settings.covariance)
    loss = (found.squares + len(noise) * LOG_2PI) / 2 + np.log(noise).sum()
    evidence = laplace_evidence(loss + objective.prior.constant, form)
    notes = _notes_on_bounds(objective, found) if converged else []
    hyper = Hyper()
    predictor = CurvePredictor(
        *objective.function.box, True, objective.function.f, objective.common_noise
    )
    if objective.noise is None:
        # Laplace's method once more, in the log sd, whose curvature is twice the degrees. Those
        # are fewer if a larger sd would let the prior pull the mode its way.
        if len(objective.prior.rows):
            shares = objective.prior.rows @ found.root
            pull = found.residuals[len(noise) :] @ shares
            flexible = np.square(shares).sum() - np.square(shares @ shares.T).sum()
            degrees = max(degrees + flexible - 2 * pull @ pull, 1.0)
        evidence += math.log(math.pi / degrees) / 2 + objective.noise_prior.log_density(noise[0])
        hyper = Hyper(["noise_sd"], noise[:1], noise[0] * _sd_ratios(degrees))
        predictor = replace(predictor, freedom=degrees, student=Student(degrees))
    notes = notes if converged else ["Another start may help."]
    shift = None
    if objective.dim <= MOST_PARAMETERS:
        shift = functools.partial(mean_shift, objective, found, noise)
    return Fit(
        found.x,
        form,
        evidence,
        converged,
        notes=tuple(notes),
        predictor=predictor,
        hyper=hyper,
        mean_shift=shift,
    )


@np.errstate(all="ignore")
def vi(objective: CurveObjective, settings: Settings) -> Fit:
    """The Gaussian with the highest ELBO.

    Near a bound there is none, as a Gaussian has mass beyond it. There VI fits the parameter's
    log or logit, and the result has that fit's moments on the parameter's own scale.
    """
    found, _, degrees, _ = _mode(objective, replace(settings, max_iter=None, report=lambda _: None))
    sd = np.linalg.norm(found.root, axis=1)
    low, high = objective.function.box
    near = Bounds(
        np.where(found.x - low < _WITHIN_DRAWS * sd, low, -np.inf),
        np.where(high - found.x < _WITHIN_DRAWS * sd, high, np.inf),
        objective.names,
    )
    margin = np.minimum(sd / 2, (high - low) / 4)
    mean = near.free(np.clip(found.x, near.low + margin, near.high - margin))
    slopes = near.slopes(mean)
    bounded = np.isfinite(near.low) | np.isfinite(near.high)
    stretch = np.copysign(np.maximum(np.abs(slopes), sd * bounded), slopes)  # Sds of 1 at most.
    form = _form(found.root / stretch[:, None], settings.covariance)
    fit = monte_carlo_vi(_Freed(objective, near), mean, form, settings)
    offsets = fit.form.draw(settings.rng, 10_000).T
    draws = near.constrain(fit.mean + np.vstack([offsets, -offsets]))
    fit = replace(fit, hyper=objective.hyper_given(draws, settings.rng))
    if objective.noise is None:
        student = Student.of_vi(max(degrees, 1.0), objective.dim)
        predictor = CurvePredictor(low, high, f=objective.function.f, student=student)
        fit = replace(fit, predictor=predictor)
    if not near.constrained_names():
        return fit
    mean = draws.mean(axis=0)
    root = (draws - mean).T / np.sqrt(len(draws))
    form = Diagonal(draws.std(axis=0)) if fit.form.independent else Dense.from_factor(root)
    note = (
        f"A bound is near {', '.join(near.constrained_names().values())}. The means and sds allow "
        "for it, but an interval may cross it; those of fa.mcmc do not."
    )
    return replace(fit, mean=mean, form=form, notes=(*fit.notes, note))


class _Freed(Objective):
    """An objective of the logs or logits of its bounded parameters."""

    def __init__(self, objective: CurveObjective, bounds: Bounds) -> None:
        self.objective = objective
        self.bounds = bounds
        self.dim = objective.dim
        self.proper = objective.proper

    def start(self) -> Array:
        return self.bounds.free(self.objective.start())

    def hessian(self, theta: Array) -> Array:
        hessian = self.objective.hessian(self.bounds.constrain(theta))
        return self.bounds.pull_back_hessian(theta, hessian, self.loss_and_gradient(theta)[1])

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        losses, gradients = self.objective.at_draws(self.bounds.constrain(draws), gradient)
        gradients = None if gradients is None else -self.bounds.pull_back(draws, -gradients)
        return losses - self.bounds.log_jacobian(draws), gradients


def _form(root: Array, covariance: str) -> Form:
    if covariance == "diagonal":
        return Diagonal(1 / np.linalg.norm(np.linalg.inv(root), axis=0))
    return Dense(np.triu(lapack.dgerqf(root)[0]), False)


def _mode(objective: CurveObjective, settings: Settings) -> tuple[Linearised, Array, float, bool]:
    """The mode, each point's noise sd, the noise's degrees of freedom, and if all converged.

    A learned variance is the sum of squares over the degrees of freedom that the parameters leave,
    which maximises the evidence. Under a prior it moves the mode, so the two take turns.
    """
    prior = objective.prior
    n = len(objective.y)
    theta = settings.start_or(objective.start)
    theta = theta.clip(*objective.function.box)
    if settings.start is not None and not np.isfinite(objective.function(theta)).all():
        raise ValueError("f is not finite at start. Choose another start.")
    # At first the data outweigh the prior: too much noise would explain them away for good.
    guess = 1e-4 * (np.ptp(objective.y) or 1.0)
    if earlier := objective.noise_prior.degrees:
        guess = math.sqrt(objective.noise_prior.squares / earlier)
    noise = np.full(n, guess) if objective.noise is None else objective.noise
    for _ in range(_MAX_ROUNDS):
        found, converged = _least_squares(objective, noise, theta, settings)
        if found.level is not None:
            raise _undetermined(objective, found)
        degrees = n - objective.dim + float(np.square(prior.rows @ found.root).sum())
        degrees += objective.noise_prior.degrees
        if objective.noise is not None:
            return found, noise, degrees, converged
        ratio = _noise_ratio(objective, found, noise, degrees)
        if not len(prior.rows):  # The noise only scales the problem.
            residuals = found.residuals / ratio
            slopes = found.slopes / ratio
            scaled = replace(found, root=found.root * ratio, residuals=residuals, slopes=slopes)
            return scaled, noise * ratio, degrees, converged
        if abs(math.log(ratio)) < settings.tol / 10 or not converged:
            return found, noise, degrees, converged
        theta = found.x
        noise = noise * ratio
    return found, noise / ratio, degrees, False


def _noise_ratio(
    objective: CurveObjective, found: Linearised, noise: Array, degrees: float
) -> float:
    """The sd that the residuals show, in units of the one assumed."""
    misfit = found.residuals[: len(noise)]
    least = objective.rounding / noise
    earlier = objective.noise_prior.squares / noise[0] ** 2
    return math.sqrt(max(misfit @ misfit + earlier, least @ least) / max(degrees, 1e-3))


def _least_squares(
    objective: CurveObjective, noise: Array, start: Array, settings: Settings
) -> tuple[Linearised, bool]:
    function = objective.function
    y = objective.y
    prior = objective.prior
    rounding = 4 * float(np.linalg.norm(objective.rounding / noise))
    tol = max(settings.tol, _FLOAT32_TOL) if function.is_float32 else settings.tol

    def residuals(theta: Array) -> Array:
        misfit = (function(theta) - y) / noise
        return np.concatenate([misfit, prior.residuals(theta)]) if len(prior.rows) else misfit

    def slopes(theta: Array) -> Array:
        return np.concatenate([function.slopes(theta) / noise[:, None], prior.rows])

    def settled(found: Linearised) -> bool:
        sd = 1.0
        if objective.noise is None:
            degrees = len(y) - objective.dim + objective.noise_prior.degrees
            sd = _noise_ratio(objective, found, noise, max(degrees, 1))
        settings.report(found.length / sd)
        # Where residuals are large, a Gauss-Newton step covers only a part of the way.
        return found.length < max(tol * sd / 4, rounding)

    problem = LeastSquares(residuals, slopes, function.jac is not None, function.box)
    return problem.minimise(start, settings.max_iter or _MAX_ITER, settled)


def _undetermined(objective: CurveObjective, found: Linearised) -> FitError:
    assert found.level is not None
    norms = np.linalg.norm(found.slopes, axis=0)
    scales = 1 / np.where(norms > 1e-150, norms, 1.0)
    where = ", ".join(f"{n} = {v:.4g}" for n, v in zip(objective.names, found.x, strict=True))
    return FitError(
        f"The curve does not change along {name_direction(found.level, scales, objective.names)} "
        f"where the search ended, at {where}. If that is far from the data, choose a better start. "
        "Otherwise remove a redundant parameter, or give it a prior."
    )


def _notes_on_bounds(objective: CurveObjective, found: Linearised) -> list[str]:
    if not objective.function.is_bounded:
        return []
    low, high = objective.function.box
    room = np.minimum(found.x - low, high - found.x) / np.linalg.norm(found.root, axis=1)
    notes = []
    for i in np.flatnonzero(room < _NEAR):
        place = "on" if found.held[i] else f"{room[i]:.2g} sd from"
        notes.append(
            f"{objective.names[i]} is {place} a bound, which the sds, intervals and bands ignore. "
            "fa.mcmc allows for it."
        )
        if found.held[i]:
            warn(notes[-1])
    return notes


@functools.lru_cache(maxsize=64)
def _sd_ratios(degrees: float) -> Array:
    """Evenly spaced quantiles of an sd over its estimate, as a column."""
    return np.sqrt(degrees / chdtri(degrees, (np.arange(1000)[:, None] + 0.5) / 1000))
