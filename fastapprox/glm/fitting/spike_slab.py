"""EP under a spike-and-slab prior, whose coefficients have sites as the rows do.

Given those sites the prior is Gaussian, so a sweep is the usual one followed by their update, and
both kinds of site are mixed together. Rows whose loss is quadratic need none. A solver's
coordinates may depend on the prior, and so each sweep enters them afresh.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array, PerRow
from fastapprox.design.rows import Rows
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.fitting.ep import ep, moved, sweep_from
from fastapprox.glm.fitting.sweeps import Sweep, iterate
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Factorisation, Method, Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.priors.prior import Prior
from fastapprox.priors.spike_slab import Spiked


class _Sites(NamedTuple):
    """Values for the coefficients that have sites, and for the rows if they have any."""

    coefficients: Array
    rows: PerRow | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.coefficients.shape


@dataclass(frozen=True)
class _Stacked:
    """What `iterate` asks of `Rows`, with a unit row added for each coefficient's site."""

    rows: Rows

    @property
    def n(self) -> int:
        return self.rows.n

    def map(self, compute: Callable[..., Array], shape: tuple[int, ...], *vectors: Any) -> _Sites:
        own, of_rows = zip(*vectors, strict=True)
        mapped = None if of_rows[0] is None else self.rows.map(compute, shape, *of_rows)
        return _Sites(compute(*own), mapped)

    def sum(self, compute: Callable[..., Any], *vectors: Any) -> Any:
        own, of_rows = zip(*vectors, strict=True)
        return compute(*own) + (0 if of_rows[0] is None else self.rows.sum(compute, *of_rows))

    def max(self, compute: Callable[..., Array], *vectors: Any) -> Array:
        own, of_rows = zip(*vectors, strict=True)
        largest = 0 if of_rows[0] is None else self.rows.max(compute, *of_rows)
        return np.maximum(compute(*own).max(-1), largest)


@dataclass(frozen=True)
class _LastSites:
    """As `Warm.sites`, it gives the rows' sites from a reference that is ``move`` further."""

    rows: Rows
    sites: _Sites
    move: Array

    def __call__(self) -> PerRow:
        return None if self.sites.rows is None else moved(self.rows, self.sites.rows, self.move)


def _one_sweep(objective: Regression, solver: Solver, settings: Settings, warm: Any) -> Solved:
    """One of EP's sweeps as a method. It leaves the rows' proposed sites and their variances."""
    assert settings.start is not None
    sweep = sweep_from(objective, solver, settings.start, warm.sites(), warm.factor, settings.tol)
    if sweep is None or not np.isfinite(sweep.log_evidence):
        raise failures.overflow()
    fit = Fit(sweep.mean, sweep.form, sweep.log_evidence, True)
    return Solved(fit, Warm(sweep.factor, lambda: (sweep.proposal, sweep.variances)))


@dataclass(frozen=True)
class _Sweeper:
    """``method`` serves a Gaussian prior. The rows' sites are measured from ``settings.start``."""

    method: Method
    objective: Regression
    spiked: Spiked
    solver: Solver
    settings: Settings

    def run(self, method: Method, sites: Array, warm: Warm | None, tol: float) -> Solved:
        """Apply a method, with these sites standing for the spike and slab."""
        precision, slope = sites.T
        at = self.spiked.positions
        prior = self.objective.prior.replaced(at, -slope / precision, precision**-0.5)
        given = replace(self.objective, prior=prior, terms=Prior(()))
        quiet = replace(self.settings, tol=tol, max_iter=None, report=lambda _: None)
        return self.solver.run(method, given, quiet, warm)

    def sweep(self, sites: _Sites, near: Factorisation | None) -> Sweep:
        """Raises `FitError` if the sites are too far off to give a Gaussian."""
        rows = self.objective.rows
        at = self.spiked.positions
        own = sites.coefficients
        method = self.method if sites.rows is None else _one_sweep
        fit, warm = self.run(method, own, Warm(near, lambda: sites.rows), self.settings.tol)
        proposal = None
        row_variances = None
        pull = np.zeros(len(fit.mean))
        with np.errstate(all="ignore"):
            if sites.rows is not None:
                proposal, row_variances = warm.sites()
                change = rows.map(np.subtract, (2,), proposal, sites.rows)
                slopes = moved(rows, change, fit.mean - self.settings.start)[:, 1:]
                pull = rows.transposed_times(slopes)[:, 0]
            new = self.spiked.matched(own, fit.mean[at], variances := fit.form.variances()[at])
            precision, slope = (new.sites - own).T
            pull[at] += slope + precision * fit.mean[at]
        if not np.isfinite(pull.sum() + new.log_evidence):
            raise failures.overflow()
        return Sweep(
            sites,
            _Sites(new.sites, proposal),
            _Sites(variances, row_variances),
            fit.mean,
            fit.form,
            warm.factor,
            fit.log_evidence + new.log_evidence,
            pull,
            fit.converged,
        )

    def attempt(self, sites: _Sites, last: Sweep | Warm) -> Sweep | None:
        """A sweep that may have to be taken back."""
        with suppress(FitError):
            return self.sweep(sites, last.factor)
        return None

    def begun(self, warm: Warm | None) -> tuple["_Sweeper", Sweep]:
        """The first sweep: from an earlier fit's sites, else from the prior's mean and variance."""
        if warm and isinstance(left := warm.sites, _LastSites) and self.settings.start is not None:
            again = _Sites(left.sites.coefficients, left())
            if first := self.attempt(again, warm):
                return self, first
        sites = _Sites(self.spiked.first_sites, None)
        sweeper = self
        if self.method is ep:
            fit, warm = self.run(ep, sites.coefficients, None, 0.1)
            sweeper = replace(self, settings=replace(self.settings, start=fit.mean))
            sites = sites._replace(rows=warm.sites())
        return sweeper, sweeper.sweep(sites, None)


def solve(
    method: Method, objective: Regression, solver: Solver, settings: Settings, warm: Warm | None
) -> Solved:
    """Apply a method: as it is under a Gaussian prior, and under spikes within EP's sweeps."""
    if not (spiked := objective.terms.spiked):
        return solver.run(method, objective, settings, warm)
    sweeper, first = _Sweeper(method, objective, spiked, solver, settings).begun(warm)
    stacked: Any = _Stacked(objective.rows)
    last, fit = iterate(stacked, sweeper.attempt, first, settings, log_concave=False)
    inclusion = np.ones(objective.dim)
    at = spiked.positions
    marginals = fit.mean[at], last.variances.coefficients
    inclusion[at] = spiked.matched(last.sites.coefficients, *marginals).inclusion
    reference = fit.mean if sweeper.settings.start is None else sweeper.settings.start
    left = _LastSites(objective.rows, last.sites, fit.mean - reference)
    return Solved(replace(fit, inclusion=inclusion), Warm(last.factor, left))
