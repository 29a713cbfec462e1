"""The three methods, and `fit`, which chooses among them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_count, as_fraction, lazy_rng
from fastapprox._errors import ConvergenceWarning, warn
from fastapprox._later import Later, changed, unread
from fastapprox._types import Seed
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Fit, Model, as_model
from fastapprox.inference.record import FitRecord
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.posterior import Posterior
from fastapprox.results.wide_posterior import posterior_of
from fastapprox.runs import Run, accuracy_of, accurate_run, checked_laplace, direct_run, run_method

_FORMS = ("auto", "full", "diagonal", "implicit", "kronecker")


def fit(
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
    """The posterior, by the cheapest method whose means should be within 0.1 sd of the exact ones.

    It fits Laplace's approximation and estimates that fit's error. If the error is too large, `ep`
    or `vi` goes on from there. Under a flat prior it is `laplace`: maximum likelihood. With many
    classes or wide data, where those would be slow, it is mean-field `vi` from the start.

    Parameters
    ----------
    model, covariance, tol, max_iter, start, seed, threads, progress
        As for `laplace`.

    Returns
    -------
    Posterior
        Its ``method`` says which was used.

    Warns
    -----
    UserWarning
        If the posterior is too skewed for any Gaussian, so that `mcmc` is needed.
    """
    accuracy = accuracy_of(as_model(model)._objective)
    method = accuracy.first_method(covariance)
    if method not in model._served:  # as a softmax of two classes has no EP
        method = "vi"
    settings = _settings(model, method, covariance, tol, max_iter, start, seed)
    with using_threads(_thread_count(threads)):
        if method != "laplace":
            run = direct_run(model, method, changed(settings, mean_field=True), progress)
        elif accuracy.asks_for_mode:
            run = checked_laplace(model, settings, progress)
        else:
            run = accurate_run(model, settings, progress)
        return _reported(model, run)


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
    covariance : {"auto", "full", "diagonal", "implicit", "kronecker"}
        For a regression, "auto" is full unless that would be slow. It is then Kronecker, for
        `Softmax` on a dense ``X``, or implicit. For other models it is full or diagonal, by size.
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
    UserWarning
        If it estimates that the mode is over half an sd from the posterior mean.
    """
    settings = _settings(model, "laplace", covariance, tol, max_iter, start, seed)
    with using_threads(_thread_count(threads)):
        return _reported(model, checked_laplace(model, settings, progress))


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
    settings = _settings(model, "vi", covariance, tol, max_iter, start, seed, draws)
    with using_threads(_thread_count(threads)):
        return _reported(model, run_method(model, "vi", settings, progress))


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
    settings = _settings(model, "ep", covariance, tol, max_iter, start, seed)
    with using_threads(_thread_count(threads)):
        return _reported(model, run_method(model, "ep", settings, progress))


def _check_pairing(model: Model, method: str, covariance: str) -> None:
    if not isinstance(covariance, str) or covariance not in _FORMS:
        raise ValueError(f"covariance must be one of {_FORMS}, not {covariance!r}.")
    name = type(model).__name__
    served = model._served
    if method not in served:
        raise ValueError(f"fa.{method} does not serve {name}. Use fa.vi or fa.laplace.")
    if covariance not in ("auto", *served[method]):
        forms = " or ".join(f'covariance="{form}"' for form in served[method])
        others = "".join(f", or fa.{other}" for other in served if covariance in served[other])
        raise ValueError(f"fa.{method} has no {covariance} form for {name}. Use {forms}{others}.")


def _settings(
    model: Model,
    method: str,
    covariance: str,
    tol: float,
    max_iter: int | None,
    start: ArrayLike | None,
    seed: Seed,
    draws: int | None = None,
) -> Settings:
    _check_pairing(as_model(model), method, covariance)
    return Settings(
        covariance,
        as_fraction(tol, "tol", 0.001),
        None if max_iter is None else as_count(max_iter, "max_iter"),
        None if start is None else model._point(start, "start"),
        lazy_rng(seed),
        draws,
    )


def _thread_count(threads: int | None) -> int | None:
    return None if threads is None else as_count(threads, "threads")


def _reported(model: Model, run: Run) -> Posterior:
    """Give the run's warnings, and its result."""
    for message in run.fit.warnings:
        warn(message)
    if not run.fit.converged:
        advice = run.fit.remedy or "Raise max_iter or tol, or use a narrower prior."
        stopped = f"fa.{run.method} stopped at iteration {len(run.history)}, not converged."
        warn(" ".join([stopped, *run.fit.notes, advice]), ConvergenceWarning)
    return build_posterior(model, run.method, run.fit, run.history)


def build_posterior(model: Model, method: str, fit: Fit, history: list[float]) -> Posterior:
    """A fit as users see it; ``history`` has each iteration's distance to the answer."""
    gaussian = Gaussian._of(fit.mean, fit.form, fit.centring or model._objective.centring)
    record = Later(_record, model, method, fit, history, gaussian)
    # Most of a record serves updates and files, and it would add a sixth to a small fit's time.
    return Posterior._around(gaussian, record) if model._is_light else posterior_of(record())


def _record(
    model: Model, method: str, fit: Fit, history: list[float], gaussian: Gaussian
) -> FitRecord:
    objective = model._objective
    fit = model._completed(fit)
    return FitRecord(
        distribution=gaussian,
        names=model._lazy_names,
        predictor=fit.predictor or model._predictor,
        hyper=fit.hyper,
        prior=unread(fit, "prior") or model._prior,
        classes=model._classes,
        n_obs=model._n_obs,
        method=method,
        covariance=fit.form.name,
        log_evidence=unread(fit, "log_evidence") if objective.proper else math.nan,
        log_evidence_se=float(fit.log_evidence_se) if objective.proper else math.nan,
        converged=bool(fit.converged),
        n_iter=len(history),
        history=np.array(history),
        notes=(*model._notes, *fit.notes, *fit.warnings),
        inclusion=fit.inclusion,
        first_prior=model._first_prior(fit),
        pending=fit.pending,
    )
