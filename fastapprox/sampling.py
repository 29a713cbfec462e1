"""Markov chain Monte Carlo, as users call it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fastapprox._arguments import as_count, as_rng, check_size, lazy_rng
from fastapprox._errors import ConvergenceWarning, FitError, quiet, warn
from fastapprox._types import Array, Seed
from fastapprox.density.model import Density
from fastapprox.gaussian.chains import Chains
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.student import Student
from fastapprox.glm.diagnosing.doubts import crowded
from fastapprox.glm.diagnosing.overdispersion import overdispersion
from fastapprox.glm.hierarchy.hierarchical import TWO_MODES
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Model, as_model, check_pair
from fastapprox.inference.progress import Progress
from fastapprox.inference.record import SampleRecord
from fastapprox.inference.sampler import CHAINS, Run, sample
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Target
from fastapprox.kernels.runtime.threads import limit_blas, using_threads
from fastapprox.methods import build_posterior
from fastapprox.network.model import Network
from fastapprox.priors.hyper import Hyper
from fastapprox.results.sample import Sample

_MOST_WEIGHTS = 2000  # in a network; with more, chains would not mix in any useful time


def mcmc(
    model: Model,
    *,
    ess: int = 2000,
    max_draws: int | None = None,
    start: Gaussian | None = None,
    seed: Seed = 0,
    threads: int | None = None,
    progress: bool | str = "auto",
) -> Sample:
    """Draws from the exact posterior, by Hamiltonian Monte Carlo that an approximation whitens.

    Sixteen chains run until they agree, and each coefficient and hyperparameter has the effective
    sample size ``ess``. There is nothing to tune.

    Parameters
    ----------
    model : any model
        Hyperparameters that have a prior, as under `GroupPrior`, are sampled too. Those without,
        as under `LearnedNormal`, stay at their mode.
    ess : int
        The Monte Carlo error of a mean is its sd over the square root of this.
    max_draws : int, optional
        A limit on the draws of all chains together, at least 128. By default the limit is on the
        work, and chains that show no prospect of converging stop early.
    start : Posterior or Gaussian, optional
        An approximation to start from and to whiten by. By default one is fitted.
    seed : int or numpy.random.Generator
    threads, progress
        As for `laplace`.

    Returns
    -------
    Sample
        It answers what a `Posterior` does, and has ``ess``, ``rhat`` and ``divergences``.

    Raises
    ------
    FitError
        If a regression's posterior is improper: separation or collinearity under a flat prior.

    Warns
    -----
    ConvergenceWarning
        If the chains disagree, diverge or fall short of ``ess``.

    Examples
    --------
    >>> import fastapprox as fa
    >>> post = fa.mcmc(fa.Logistic([-2, -1, 1, 2], [0, 0, 1, 1]))
    >>> post.converged, bool(post.ess.min() >= 2000)
    (True, True)
    """
    model = as_model(model)._whole()
    ess = as_count(ess, "ess")
    rng = as_rng(seed)
    dim = model.dim
    max_draws = None if max_draws is None else as_count(max_draws, "max_draws", 8 * CHAINS)
    threads = None if threads is None else as_count(threads, "threads")
    kept = min(2 * ess, max_draws or 2 * ess)
    check_size((dim, kept), "fa.mcmc", "Ask for a smaller ess, or use fa.vi and fa.check.")
    if isinstance(model, Network) and dim > _MOST_WEIGHTS:
        raise ValueError(
            f"fa.mcmc serves a Network of at most {_MOST_WEIGHTS:,} weights, not {dim:,}. Use "
            "smaller layers, or fa.vi or fa.laplace."
        )
    if start is not None:
        check_pair(model, start, "start")
        start._check_density()
    report = Progress(progress, "mcmc")
    try:
        with using_threads(threads):
            limit_blas()  # products with so few columns are too thin for its threads
            q = _approximation(model, rng) if start is None else start
            target = model._target(q, rng, marginalise=True)
            run = sample(target, ess, max_draws, rng, report)
            return _result(model, q, target, run, report.history, rng)
    finally:
        report.close()


def _approximation(model: Model, rng: np.random.Generator) -> Gaussian:
    """A rough fit. The chains are judged by themselves, so it need not have converged."""
    method = model._rough_method
    try:
        with quiet():  # its warnings are of the approximation's faults
            fit = model._fit(method, Settings("auto", 0.05, None, None, lazy_rng(rng)))
    except FitError:
        if not isinstance(model, Density):
            raise
        # A proper density may well have no mode, as a centred hierarchical model has none.
        start = model._objective.start()
        return Gaussian(start, scale=model._objective.scales(start))
    return build_posterior(model, method, fit, [])


def _trouble(run: Run, names: Sequence[str]) -> str:
    """Why the draws cannot be trusted, and what may help."""
    worst = int(run.shortfalls.argmax())
    ess = run.diagnostics.ess[worst]
    rhat = run.diagnostics.rhat[worst]
    figures = (
        f"{names[worst]!r} has an effective sample size of {ess:,.0f} and an R-hat of {rhat:.3f}."
    )
    if run.divergences:
        return (
            f"{run.divergences:,} trajectories diverged, so the draws may have missed a narrow "
            f"region such as a funnel's neck; {figures} Write a hierarchical model in its "
            "non-centred form, or use narrower priors."
        )
    if rhat > 1.1 and run.draws.shape[2] >= 64:
        return (
            f"The chains disagree: {figures} The posterior may be improper, or have several modes "
            "or a funnel. Use proper or narrower priors, or reparameterise."
        )
    if rhat > 1.05:  # which no ess allows
        return f"{figures} Raise max_draws."
    return f"{figures} Raise max_draws, or ask for a smaller ess."


def _doubts_about_model(objective: Regression, hyper: Hyper, mean: Array) -> tuple[str, ...]:
    """What every method says of this model, however exactly it is fitted."""
    notes = hyper._notes if objective.hyperparameters else ()
    if TWO_MODES in hyper._notes:
        warn(TWO_MODES)
    if doubt := crowded(objective):
        warn(doubt)
        notes += (doubt,)
    return notes + overdispersion(objective, mean)


def _result(
    model: Model,
    q: Gaussian,
    target: Target,
    run: Run,
    history: list[float],
    rng: np.random.Generator,
) -> Sample:
    dim = model.dim
    ess, _, rhat = run.diagnostics
    chains = Chains(run.draws[:dim], ess[:dim], rhat[:dim], run.divergences)
    hyper = getattr(q, "hyper", Hyper())
    if names := target.hyper_names:
        hyper = hyper._with_draws(names, run.draws[dim:].reshape(len(names), -1))
    predictor, hyper, prior = model._after_sampling(q, chains, hyper, rng)
    if isinstance(q._student, Student):
        student = Student.of_draws(q._student.freedom)
        predictor = replace(cast(Any, predictor), student=student)
    notes = model._notes
    objective = model._objective
    if isinstance(objective, Regression):
        notes += _doubts_about_model(objective, hyper, chains.mean)
    if not run.converged:
        notes += (_trouble(run, [*model._lazy_names, *target.hyper_names]),)
        warn(f"fa.mcmc did not converge. {notes[-1]}", ConvergenceWarning)
    record = SampleRecord(
        distribution=chains,
        names=model._lazy_names,
        predictor=predictor,
        hyper=hyper,
        prior=prior,
        classes=model._classes,
        n_obs=model._n_obs,
        method="mcmc",
        covariance="full",
        log_evidence=math.nan,
        log_evidence_se=math.nan,
        converged=run.converged,
        n_iter=len(history),
        history=np.array(history),
        notes=notes,
    )
    return Sample._wrap(record)
