"""The matrix-free form: P = prior + Zᵀ W Z is applied, never stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import ConvergenceWarning, warn
from fastapprox._types import Array
from fastapprox.design import variances
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.blend import Blend
from fastapprox.gaussian.conditional import NONE_HELD
from fastapprox.gaussian.form import Form, Precision, scaled, units
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run
from fastapprox.optimize import conjugate_gradients as krylov

BATCH = 8  # right-hand sides that fill one cache line for each coefficient
_SMALL = 2**15  # entries
_VARIANCE_ERROR = 1e-3  # relative, of a solve for one variance
_DRAW_ERROR = 0.02  # bound on a draw's squared error in all directions together, in sds


@dataclass(frozen=True, eq=False)
class Operator:
    """P, with solves and draws by conjugate gradients, which leave zeros at ``held``."""

    prior: Precision
    curvature: Curvature
    held: Array = field(default_factory=lambda: NONE_HELD)

    def times(self, V: Array) -> Array:
        """P V."""
        product = self.curvature.times(V)
        product += self.prior.times(V)
        return product

    @cached
    def diagonal(self) -> Array:
        """The diagonal of P."""
        return np.maximum(self.prior.precision_diagonal() + self.curvature.diagonal(), 1e-300)

    @cached
    def conditional_variances(self) -> Array:
        """One over that diagonal; zero for held coefficients, so that no step moves those."""
        inverse = 1 / self.diagonal
        inverse[self.held] = 0
        return inverse

    def guess(self, B: Array) -> Array:
        """G B, for a G near P⁻¹ that is cheap to apply. Here its diagonal is those variances."""
        return scaled(self.conditional_variances, B)

    @property
    def known_variances(self) -> Array:
        """The diagonal of 2 G - G P G, which is that of P⁻¹ less the variance of G's error."""
        return self.conditional_variances

    @property
    def guess_log_det(self) -> float:
        """Log det G, over the coefficients that are not held."""
        return float(np.log(np.delete(self.conditional_variances, self.held)).sum())

    @property
    def damping(self) -> Array:
        """Factors that turn G into the preconditioner.

        They make it proportional to the prior's variances, for all but as many coefficients as the
        rows could pin. Past the rows' rank P is the prior's precision. That is one cluster of
        eigenvalues, which scaling each coefficient by its own data would scatter.
        """
        rank = self.curvature.rows.n * self.curvature.predictors
        if self.prior.dim <= rank:
            return np.ones(self.prior.dim)
        shares = self.prior.precision_diagonal() / self.diagonal
        most = np.partition(shares, rank)[rank]
        if not most:  # the prior is flat on more than that
            return np.ones(self.prior.dim)
        return most / np.maximum(shares, most)

    def preconditioning(self) -> Callable[[Array], Array] | None:
        """The product with the damped G, unless that is diagonal."""
        return None

    @property
    def ceiling(self) -> Array:
        """Variances that P⁻¹ does not exceed, by which a solve bounds its error."""
        return self.prior.without_solves().variances()

    @property
    def width(self) -> int:
        """Columns to solve for at once: more where a product is so small that Python would rule."""
        return BATCH * max(1, _SMALL // (self.curvature.rows.work + self.prior.dim))

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        noise = self.curvature.noise(rng, k)
        noise += self.prior.noise(rng, k)
        return noise

    def owned(self) -> "Operator":
        """With its own copy of the rows."""
        rows = self.curvature.rows
        assert isinstance(rows, LocalRows)
        return Operator(self.prior, replace(self.curvature, rows=rows.owned()))

    def blended(self, prior: Precision, keep: float) -> "Operator":
        """Keep P + (1 - keep) prior."""
        curvature = replace(self.curvature, tau=frozen(keep * self.curvature.tau))
        return Operator(Blend(self.prior, prior, keep), curvature)

    def solve(
        self,
        B: Array,
        absolute: float = 0,
        relative: float = 0,
        rough: float = 0,
        most: float = np.inf,
    ) -> krylov.Solution:
        """P⁻¹ B; `krylov.conjugate_gradients` explains the limits."""
        diagonal = self.conditional_variances * self.damping
        limits = absolute, relative, rough, most
        return krylov.conjugate_gradients(
            self.times, diagonal, self.ceiling, B, *limits, self.preconditioning()
        )


@dataclass(frozen=True, eq=False)
class Estimates:
    """What a fixed set of posterior draws tells.

    Attributes
    ----------
    factor : ndarray of shape (dim, draws)
        The draws over the square root of their number, so that Σ ≈ factor factorᵀ.
    controlled : bool
        Whether row variances use a control variate. Older files predict without it.
    """

    factor: Array
    variances: Array
    sd_se: Array
    log_det: float
    log_det_se: float
    solved: bool
    controlled: bool = True


def draw_count(rows: Rows, predictors: int) -> int:
    """As many draws as a few seconds buy, within limits."""
    affordable = 4e8 / (predictors * (rows.work + 8 * rows.p))
    return BATCH * int(np.clip(affordable // (2 * BATCH) * 2, 2, 64))


def estimate(
    operator: Operator, seed: int, count: int | None = None, error: float = _DRAW_ERROR
) -> Estimates:
    """Draw x = P⁻¹ b with b ~ N(0, P), and read the variances and log det P off the solves."""
    known = operator.known_variances
    free = operator.conditional_variances > 0
    dim = len(free)
    count = count or draw_count(operator.curvature.rows, operator.curvature.predictors)
    factor = np.empty((dim, count))

    def solve(part: slice) -> tuple[bool, Array, list[tuple[Array, Array]]]:
        streams = (np.random.default_rng([seed, at]) for at in range(part.start, part.stop, BATCH))
        noise = np.hstack([operator.noise(rng, BATCH) for rng in streams])
        solution = operator.solve(noise, absolute=error)
        np.divide(solution.x, np.sqrt(count), out=factor[:, part])
        # The guess is a control variate: only its error's variance is left to the draws.
        missed = operator.guess(noise)
        missed -= solution.x
        spread = np.einsum("ij,ij->i", missed, missed)
        spectra = [krylov.spectrum(solution, j) for j in range(noise.shape[1])]
        return solution.solved, spread, spectra

    solved, spreads, spectra = zip(*run(solve, tiles(count, step=operator.width)), strict=True)
    moments = [pair for batch in spectra for pair in batch]
    spread = np.sum(spreads, axis=0) / count
    variance = known + spread
    damping = operator.damping[free]
    log_det, log_det_se = _log_det(moments, float(np.sum(damping - 1)))
    return Estimates(
        factor,
        variance,
        np.divide(spread, np.sqrt(2 * count * variance), out=np.zeros(dim), where=free),
        log_det - operator.guess_log_det - float(np.log(damping).sum()),
        log_det_se,
        all(solved),
    )


def _log_det(spectra: list[tuple[Array, Array]], trace: float) -> tuple[float, float]:
    """Log det A and its standard error, from probes b ~ N(0, A) and the ``trace`` of A - I.

    E[bᵀ A⁻¹ f(A) b] = tr f(A). Any multiple of A - I can be taken from log A, and its trace put
    back. The best is chosen over the pooled spectrum, which also gives a steadier standard error
    than the spread of a few probes would.
    """
    nodes, weights = map(np.concatenate, zip(*spectra, strict=True))
    density = weights / nodes / len(spectra)
    excess = nodes - 1
    slope = density @ (np.log(nodes) * excess) / max(density @ excess**2, 1e-300)
    rest = np.log(nodes) - slope * excess
    error = np.sqrt(2 * (density @ rest**2) / len(spectra))
    return float(density @ rest + slope * trace), float(error)


@dataclass(frozen=True, eq=False)
class Implicit(Form):
    """Solves are exact; sds, row variances and the determinant come from ``estimates``."""

    name = "implicit"
    remarks: ClassVar[tuple[str, ...]] = (
        "The sds are estimates, with standard errors in sd_se; marginal and contrast are exact.",
    )

    operator: Operator
    estimates: Estimates

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.operator.prior.dim

    @property
    def log_det(self) -> float:
        """An estimate of log det P."""
        return self.estimates.log_det

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return self.estimates.log_det_se

    def times(self, V: Array) -> Array:
        """P V."""
        return self.operator.times(V)

    def variances(self) -> Array:
        """An estimate of the diagonal of Σ."""
        return self.estimates.variances

    @property
    def solved(self) -> bool:
        """False if a solve behind the estimates gave up."""
        return self.estimates.solved

    @property
    def row_variance_error(self) -> float:
        """The relative standard error of `row_variances`, at most."""
        return math.sqrt(2 / self.estimates.factor.shape[1])

    def owned(self) -> "Implicit":
        """With its own copy of the rows."""
        return replace(self, operator=self.operator.owned())

    def with_exact_variances(self, positions: Array) -> "Implicit":
        """With those of a few coefficients from a solve each, in place of their estimates."""
        if not len(positions):
            return self
        diagonal = self.estimates.variances.copy()
        sd_se = self.estimates.sd_se.copy()
        solved = self._solve(units(self.dim, positions), 0, _VARIANCE_ERROR)
        diagonal[positions] = solved[positions].diagonal()
        sd_se[positions] = 0
        return replace(self, estimates=replace(self.estimates, variances=diagonal, sd_se=sd_se))

    def blended(self, prior: Precision, keep: float) -> tuple["Implicit", Precision]:
        """The form of keep P + (1 - keep) prior, with fresh estimates, and the prior."""
        operator = self.operator.blended(prior, keep)
        return Implicit(operator, estimate(operator, 0)), prior

    def entries(self, i: Array, j: Array) -> Array:
        """Estimates of Σ[i, j], for arrays of indices."""
        draws = self.estimates.factor
        return np.where(i == j, self.variances()[i], np.vecdot(draws[i], draws[j]))

    def sd_se(self) -> Array:
        """The standard error of each sd."""
        return self.estimates.sd_se.copy()

    def summed_variances(self, predictors: int) -> Array:
        """An estimate of the variance of each coefficient's sum over the linear predictors."""
        draws = self.estimates.factor.reshape(predictors, self.dim // predictors, -1)
        crossed = np.square(draws.sum(0)).sum(1) - np.einsum("aij,aij->i", draws, draws)
        return super().summed_variances(predictors) + crossed

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self.operator.diagonal

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self.operator.noise(rng, k)

    @property
    def _solver(self) -> Operator:
        """The operator, as it is best solved with."""
        return self.operator

    def _solve(self, B: Array, absolute: float, relative: float) -> Array:
        solver = self._solver
        columns = B.reshape(self.dim, -1)
        out = np.empty(columns.shape)

        def solve(part: slice) -> bool:
            solution = solver.solve(columns[:, part], absolute, relative)
            out[:, part] = solution.x
            return solution.solved

        if not all(run(solve, tiles(columns.shape[1], step=self.operator.width))):
            warn(
                "A matrix-free solve did not converge, so variances may be too small. Use a "
                'narrower prior, or covariance="full".',
                ConvergenceWarning,
            )
        return out.reshape(B.shape)

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return self._solve(V, 0, 1e-8)

    def solve_roughly(self, V: Array) -> Array:
        """Σ V to a few percent."""
        return self._solve(V, 0, 1e-2)

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        noise = np.empty((self.dim, k))
        for part in tiles(k, step=4 * BATCH):
            noise[:, part] = self.noise(rng, part.stop - part.start)
        return self._solve(noise, 1e-4, 0)

    @cached
    def _partners(self) -> Array:
        """D⁻¹ P x for each draw x, where D is P's diagonal. Their covariance with x is D⁻¹."""
        factor = self.estimates.factor
        parts = tiles(factor.shape[1], step=self.operator.width)
        products = np.hstack([self.times(np.ascontiguousarray(factor[:, at])) for at in parts])
        products *= self.operator.conditional_variances[:, None]
        return products

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """An estimate of zᵀ Σ z for each row, with no solve."""
        draws = self.estimates.factor
        if predictors > 1 or not self.estimates.controlled:
            return variances.by_factor(rows, draws, predictors)
        conditional = self.operator.conditional_variances
        return variances.by_paired_draws(rows, draws, self._partners, conditional)
