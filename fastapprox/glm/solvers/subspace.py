"""With more columns than rows: fit the n x n problem, and lift its answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._types import Array
from fastapprox.design import wide
from fastapprox.design.blocks import read_block
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.subspace import Basis, Subspace, choose_kept, span
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.solver import Method, Solved, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels import linalg
from fastapprox.priors.prior import GaussianPrior


def rows_spanned(objective: Regression) -> int | None:
    """How many rows the n x n form would hold; None if the prior or storage rules it out.

    A coefficient that correlates under the prior is kept as it is, and counts as a row.
    """
    prior = objective.prior
    source = prior.source
    rows = objective.rows
    if not rows.in_memory or not (source or prior.independent or prior.blocks):
        return None
    if source is None:
        return rows.n + sum(len(positions) for positions, _ in prior.blocks)
    if isinstance(source._form, Diagonal) and objective.predictors == 1:
        return rows.n
    return rows.n + source._form.basis.rows.n if isinstance(source._form, Subspace) else None


@dataclass(frozen=True)
class _Reduction:
    basis: Basis
    design: Array
    ridge: Array
    mean: Array  # the prior's
    centring: Centring
    prior: Callable[[Array], GaussianPrior]  # the small problem's, given its mean


def _enlarged(earlier: Subspace, size: int, predictors: int) -> Dense:
    """An earlier small problem's covariance, with the prior's for the rows that follow."""
    old = earlier.basis.size
    new = size - earlier.basis.size
    factor = np.zeros((predictors, size, predictors * size))
    factor[:, :old, : predictors * old] = earlier.inner.root.reshape(predictors, old, -1)
    fresh = np.kron(np.linalg.cholesky(coupling(predictors)), np.eye(new))
    factor[:, old:, predictors * old :] = fresh.reshape(predictors, new, -1)
    return Dense.from_factor(factor.reshape(predictors * size, -1))


def _reduce(objective: Regression, start: Array | None) -> _Reduction:
    prior = objective.prior
    rows = objective.rows
    m = objective.predictors
    assert isinstance(rows, LocalRows)
    mean = prior.mean
    centring = objective.centring
    sd = prior.sd
    form = None
    if prior.source is not None:  # It is diagonal, or nearly, only in its own coordinates.
        mean = prior.source._theta
        centring = prior.source._centring
        form = prior.source._form
        rows = rows.centred(rows.intercept, centring.centre, centring.far)
    if isinstance(form, Subspace):
        old = form.basis
        basis, design, ridge = span(wide.stacked(old.rows, rows), old.sd, old.kept)
        small = _enlarged(form, basis.size, m)
        return _Reduction(
            basis, design[old.rows.n :], ridge, mean, centring, lambda at: GaussianPrior(at, small)
        )
    sd = form.sd if isinstance(form, Diagonal) else sd
    assert sd is not None
    weight = objective.likelihood.data.weight
    extent = objective.extent[: rows.p].copy()
    if (shift := objective.centring.seen_from(centring).centre) is not None:
        extent[1:] += np.abs(shift)
    present = np.ones(rows.n) if weight is None else 1.0 * (weight > 0)
    # A held column has no variance to add to the span, and acts through the mean alone.
    spanning = sd.copy()
    spanning[prior.held % rows.p] = 0
    if start is not None and len(prior.held):
        mean = mean.copy()
        mean[prior.held] = start[prior.held]
    correlated = (positions for positions, _ in prior.blocks)
    kept = np.unique(np.concatenate([choose_kept(rows, spanning, extent, present), *correlated]))
    basis, design, ridge = span(rows, spanning, kept)
    sds = np.concatenate([sd[kept], np.ones(rows.n)])
    blocks = tuple((np.searchsorted(kept, positions), block) for positions, block in prior.blocks)
    held = np.flatnonzero(np.isin(kept, prior.held))
    held = (held[:, None] + basis.size * np.arange(m)).ravel()

    def small_prior(mean: Array) -> GaussianPrior:
        return GaussianPrior.from_blocks(mean, sds, blocks).holding(held)

    return _Reduction(basis, design, ridge, mean, centring, small_prior)


def _blur(reduction: _Reduction, small: Regression, fit: Fit) -> float:
    """The ridge's relative effect: it counts where it rivals what the data leave of a variance."""
    tau = small.evaluate(fit.mean, keep_tau=True).tau
    assert tau is not None
    if (bound := float(reduction.ridge.max() * np.max(tau))) < 1e-5:
        return bound
    assert isinstance(fit.form, Dense)
    basis = reduction.basis
    spread = fit.form.root[len(basis.kept) : basis.size].T @ basis.inverse
    informed = np.square(basis.inverse).sum(0) - np.square(spread).sum(0)
    return float(np.max(reduction.ridge * informed))


class SubspaceSolver(DenseSolver):
    """The dense solver, on the equivalent problem that has a coefficient for each row."""

    def run(
        self, method: Method, objective: Regression, settings: Settings, warm: Warm | None
    ) -> Solved:
        """Apply a method to the small problem, and lift its answer."""
        reduction = _reduce(objective, settings.start)
        m = objective.predictors
        basis = reduction.basis
        design = reduction.design

        def shrink(theta: Array) -> Array:
            """The small coefficients that give the same linear predictors."""
            if not theta.any():
                return np.zeros(m * basis.size)
            spanned = np.ones(len(basis.sd))
            spanned[basis.kept] = 0
            return basis.project(theta, spanned, m)[:, 0]

        centre = shrink(reduction.mean)
        rows = LocalRows(read_block(design))
        if objective.rows.intercept:  # which the kept coefficients begin with
            rows = LocalRows(read_block(np.ascontiguousarray(design[:, 1:])), True)
        own = [objective.names[j] for j in basis.kept] + ["the other columns"] * basis.rows.n
        extent = np.max([np.abs(design[part]).max(0) for part in linalg.tiles(len(design))], 0)
        small = Regression(
            replace(objective.likelihood, rows=rows),
            np.tile(extent, m),
            own * m,
            Centring(),
            reduction.prior(centre),
        )
        start = settings.start
        if start is not None:
            start = shrink(reduction.centring.seen_from(objective.centring).from_user(start))
        # The small problem's coordinates change with the prior, so no earlier factor suits it.
        warm = warm and warm._replace(factor=None)
        fit, warm = method(small, DenseSolver(), replace(settings, start=start), warm)
        inner = fit.form
        assert isinstance(inner, Dense)
        if _blur(reduction, small, fit) > settings.tol:
            note = (
                "Rounding in the n x n form exceeds tol, since some rows are vastly larger or "
                'heavier than others. Correct any outliers, or use covariance="implicit".'
            )
            fit = replace(fit, converged=False, notes=(*fit.notes, note))
        mean = reduction.mean + basis.lift(fit.mean - centre, basis.sd**2, m)[:, 0]
        form = Subspace(basis, inner)
        return Solved(replace(fit, mean=mean, form=form, centring=reduction.centring), warm)
