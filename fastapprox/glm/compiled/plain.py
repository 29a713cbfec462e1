"""A compiled fit under a prior that is known."""

import math

import numpy as np

from fastapprox._errors import FitError
from fastapprox._later import Later
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.glm.compiled.layout import design_of, terms_of
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.objective import Regression, log_integral
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.engine import entries, sweeps
from fastapprox.kernels.engine.design import Prior
from fastapprox.kernels.engine.evidence import Part, Result
from fastapprox.kernels.engine.laplace import MOST_STEPS, Plan, Sites
from fastapprox.kernels.engine.sweep_entry import by_sweeps

_MOST_SWEEPS = 60
_NO_LEVELS = np.empty((0, 0))
_FINER = 100  # than tol, for the mode: a step more costs next to nothing


def swept(
    part: Part, values: Array, near: Sites, tol: float, method: str, most: int | None = None
) -> tuple[Result, Array]:
    """The fit by VI or EP, and each sweep's distance from it."""
    distances = np.full(min(most or _MOST_SWEEPS, _MOST_SWEEPS), np.nan)
    kind = sweeps.method_named(method)
    return by_sweeps(part, values, near, tol, kind, distances), distances


def fit_plain(objective: Regression, structure: Structure, method: str, settings: Settings) -> Fit:
    """By the method of this name. All coefficients are the core's, in their own order."""
    plan = Plan(0, False, False, objective.likelihood.family.quadratic, False)
    design = design_of(objective, structure)
    known = objective.prior
    prior = Prior(_NO_LEVELS, known.precision.block(structure.order), known.mean.copy())
    link = objective.likelihood.pointwise.handle
    start = settings.start_or(objective.start).copy()
    is_laplace = method == "laplace"
    tol = settings.tol / _FINER if is_laplace else 0.01
    distances = np.empty(min((is_laplace and settings.max_iter) or MOST_STEPS, MOST_STEPS))
    sites, steps, loss, precision = entries.mode_alone(
        design, prior, link, plan, start, tol, distances
    )
    if not steps:
        raise FitError("The kernels found no mode.")
    distances = distances[:steps]

    if not is_laplace:
        part = Part(design, link, terms_of(objective, structure), plan)
        result, distances = swept(part, np.empty(0), sites, settings.tol, method, settings.max_iter)
        if not math.isfinite(result.sums.log_evidence):
            raise FitError("The kernels' sweeps did not settle.")
        sites = result.sites
        precision = entries.precision(entries.gram(design, sites.tau), prior).core
        loss = -result.sums.log_evidence - result.factor.log_det / 2
        distances = distances[~np.isnan(distances)]
    for distance in distances.tolist():
        settings.report(distance)
    form = Dense.from_precision(precision)
    loss += objective.likelihood.constant
    return Fit(sites.w, form, Later(log_integral, loss, form, known), True)
