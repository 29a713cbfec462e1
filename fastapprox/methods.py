"""The three methods, as users call them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_count, as_fraction, lazy_rng
from fastapprox._errors import ConvergenceWarning, warn
from fastapprox._types import Seed
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Fit, Model, as_model
from fastapprox.inference.progress import Progress
from fastapprox.inference.record import FitRecord
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.posterior import Posterior

_FORMS = ("auto", "full", "diagonal", "implicit")


def laplace(
    model: Model,
    *,
    covariance: str = "auto",
    tol: float = 1e-3,
    max_iter: int | None = None,
    start: ArrayLike | None = None,
    seed: Seed = 0,
    threads: int | None = None,
    progress: bool | str = "auto",
) -> Posterior:
    """Laplace's approximation: the Gaussian at the posterior's mode, with the curvature there.

    Parameters
    ----------
    model : a regression, Density, Curve or Network
    covariance : {"auto", "full", "diagonal", "implicit"}
        For a regression, "auto" is full while rows or coefficients number at most 10,000, and
        else implicit. For other models it is full or diagonal, by their size.
    tol : float
        On return each mean is within ``tol`` posterior sds, and each sd within a fraction ``tol``,
        of the method's exact answer.
    max_iter : int, optional
    start : array_like of shape (dim,), optional
        Where the search begins.
    seed : int or numpy.random.Generator
        For the forms and methods that draw.
    threads : int, optional
        By default, all available cores, or ``NUMBA_NUM_THREADS``.
    progress : bool or "auto"
        "auto" shows a bar after two seconds in a terminal or notebook, if tqdm is installed.

    Returns
    -------
    Posterior

    Raises
    ------
    FitError
        If there is no Gaussian approximation: separation, collinearity or a saddle point.

    Warns
    -----
    ConvergenceWarning
        If the fit stops short of ``tol``.
    """
    return _fit("laplace", model, covariance, tol, max_iter, start, seed, threads, progress)


def vi(
    model: Model,
    *,
    covariance: str = "auto",
    tol: float = 1e-3,
    max_iter: int | None = None,
    start: ArrayLike | None = None,
    seed: Seed = 0,
    threads: int | None = None,
    progress: bool | str = "auto",
    draws: int | None = None,
) -> Posterior:
    """Variational inference: the Gaussian with the highest evidence lower bound (ELBO).

    Deterministic for regressions, and Monte Carlo for other models. With over two classes,
    `Softmax` averages at fixed points, and the summary states their error.

    Parameters
    ----------
    model, covariance, tol, max_iter, start, seed, threads, progress
        As for `laplace`.
    draws : int, optional
        Optimise a Monte Carlo ELBO, beginning with this many draws a step.

    Returns
    -------
    Posterior
    """
    draws = None if draws is None else as_count(draws, "draws")
    return _fit("vi", model, covariance, tol, max_iter, start, seed, threads, progress, draws)


def ep(
    model: Model,
    *,
    covariance: str = "auto",
    tol: float = 1e-3,
    max_iter: int | None = None,
    start: ArrayLike | None = None,
    seed: Seed = 0,
    threads: int | None = None,
    progress: bool | str = "auto",
) -> Posterior:
    """Expectation propagation, for every regression but `Softmax`, with a full covariance.

    A row of weight w counts as w identical sites.

    Parameters
    ----------
    model, covariance, tol, max_iter, start, seed, threads, progress
        As for `laplace`.

    Returns
    -------
    Posterior
    """
    return _fit("ep", model, covariance, tol, max_iter, start, seed, threads, progress)


def _check_pairing(model: Model, method: str, covariance: str) -> None:
    if not isinstance(covariance, str) or covariance not in _FORMS:
        raise ValueError(f"covariance must be one of {_FORMS}, not {covariance!r}.")
    name, served = type(model).__name__, model._served
    if method not in served:
        raise ValueError(f"fa.{method} does not serve {name}. Use fa.vi or fa.laplace.")
    if covariance not in ("auto", *served[method]):
        forms = " or ".join(f'covariance="{form}"' for form in served[method])
        others = "".join(f", or fa.{other}" for other in served if covariance in served[other])
        raise ValueError(f"fa.{method} has no {covariance} form for {name}. Use {forms}{others}.")


def _fit(
    method: str,
    model: Model,
    covariance: str,
    tol: float,
    max_iter: int | None,
    start: ArrayLike | None,
    seed: Seed,
    threads: int | None,
    show: bool | str,
    draws: int | None = None,
) -> Posterior:
    _check_pairing(as_model(model), method, covariance)
    threads = None if threads is None else as_count(threads, "threads")
    arguments: tuple[Any, ...] = (
        as_fraction(tol, "tol", 0.001),
        None if max_iter is None else as_count(max_iter, "max_iter"),
        None if start is None else model._point(start, "start"),
        lazy_rng(seed),
    )
    progress = Progress(show, method)
    settings = Settings(covariance, *arguments, draws, progress)  # type: ignore[call-arg]
    try:
        with using_threads(threads):
            fit = model._fit(method, settings)
    finally:
        progress.close()
    if not fit.converged:
        advice = "Raise max_iter or tol, or use a narrower prior."
        stopped = f"fa.{method} stopped at iteration {len(progress.history)}, not converged."
        warn(" ".join([stopped, *fit.notes, advice]), ConvergenceWarning)
    return build_posterior(model, method, fit, progress.history)


def build_posterior(model: Model, method: str, fit: Fit, history: list[float]) -> Posterior:
    """A fit as users see it; ``history`` has each iteration's distance to the answer."""
    objective, prior = model._objective, fit.prior or model._prior
    record = FitRecord(
        distribution=Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring),
        names=model._lazy_names,
        predictor=fit.predictor or model._predictor,
        hyper=fit.hyper,
        prior=prior,
        classes=model._classes,
        n_obs=model._n_obs,
        method=method,
        covariance=fit.form.name,
        log_evidence=float(fit.log_evidence) if objective.proper else math.nan,
        log_evidence_se=float(fit.log_evidence_se) if objective.proper else math.nan,
        converged=bool(fit.converged),
        n_iter=len(history),
        history=np.array(history),
        notes=(*model._notes, *fit.notes),
        inclusion=fit.inclusion,
        first_prior=model._first_prior(fit),
    )
    return Posterior._wrap(record)
