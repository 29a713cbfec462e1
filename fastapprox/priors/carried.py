"""The earlier rows, as a prior for the coefficients w and for the group terms' hyperparameters θ.

Their loss L(w) is taken to be a quadratic: that of their posterior at some θ₀, less the prior's.
With the share k that forgetting has left them, their likelihood is exp(-t L(w)), where t = k. That
times the chain's first prior is a Gaussian in w, whose mass is their evidence as a function of θ.
So sds that the rows confound stay confounded, until later rows tell them apart.

Under `Linear` and `Gamma` a dispersion σ only scales the loss. If L was taken at σ₀, the rows have
the summed weight n, and c(σ) is what a row's loss leaves out, their log likelihood is

    -t L(w) - k n c(σ),   where t = k σ₀² / σ².

In a linear model the quadratic is exact. In any other, rows of the model replace a part of it
(`Sites`), or else the evidence takes a `Tilt`.
"""

import math
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import FitError
from fastapprox._immutable import immutable
from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import Entries, Pattern, find_pattern
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.coupled import coupled_entries
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.entries import (
    difference,
    entries_trace,
    joined,
    split_trace,
    symmetric_times,
)
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.sparse import Sparse
from fastapprox.gaussian.split import Split
from fastapprox.kernels import linalg
from fastapprox.kernels.hyper.scoring import Score, dispersion_information
from fastapprox.priors.prior import GaussianPrior, JointLoss, Prior
from fastapprox.priors.terms import Moments, PriorTerm
from fastapprox.priors.tilt import Tilt

_UNHINDERED = 2.0  # the factor by which a new σ may raise the rows' weight before the barrier
_LOST = (
    "The earlier rows' curvature is lost to rounding at a noise sd or group sd so far from theirs. "
    "Fit all the rows at once, or save the chain with keep_rows=True."
)


class Sites(NamedTuple):
    """Quadratics in some rows' linear predictors: their summed value, slopes and curvatures.

    The rows are one factor's levels, and ``position`` is that of one of its coefficients.
    """

    rows: LocalRows
    position: int
    loss: float
    slope: Array
    tau: Array

    @property
    def curvature(self) -> Curvature:
        """Their Hessian."""
        return Curvature(self.rows, self.tau)

    def entries(self) -> Entries:
        """Its lower triangle, before `Rows.shift` is subtracted."""
        from scipy import sparse

        Z = self.rows.block.matrix()
        if self.rows.intercept:
            Z = sparse.hstack([np.ones((self.rows.n, 1)), Z], format="csr")
        lower = sparse.tril(Z.T @ sparse.diags_array(self.tau) @ Z, format="coo")
        return Entries(lower.row.astype(np.int64), lower.col.astype(np.int64), lower.data)


@immutable(eq=False)
class _WithMass(GaussianPrior):
    """A Gaussian density times exp(``log_mass``), which a fit's evidence then includes."""

    log_mass: float = 0.0

    @cached
    def constant(self) -> float:
        """Minus its log at the mean."""
        return (len(self.mean) * LOG_2PI - self.precision.log_det) / 2 - self.log_mass


@immutable(eq=False, kw_only=True)
class CarriedPrior(Prior):
    """Its ``terms`` are the learned group terms. In ``values``, any dispersion follows theirs.

    Attributes
    ----------
    posterior, prior : GaussianPrior
        The earlier rows', at one value of the hyperparameters, and with any new levels.
    log_evidence : float
        Theirs at that value.
    known : GaussianPrior
        ``prior``, but flat in the learned terms.
    flat_count : int
        How many coefficients are flat in ``prior``.
    log_noise : float or None
        Log σ₀; None unless the rows are to be weighed by a learned σ.
    row_constant : callable or None
        Then c and its two derivatives, at a log σ.
    weight, kept : float
        n and k.
    rows : Rows
        The model's, on whose pattern a sparse precision is held.
    centring : Centring
        The model's, in which all of these are.
    tilt : Tilt or None
        What the quadratic's log evidence lacks, before any forgetting.
    replaced : Sites or None
        At the posterior's mean, a part of the quadratic that L leaves to rows of the model.
    deficit : float
        How far L can fall below zero.
    log_divisor : float
        Of the earlier rows' likelihood.
    """

    posterior: GaussianPrior
    prior: GaussianPrior
    log_evidence: float
    known: GaussianPrior
    flat_count: int
    log_noise: float | None = None
    row_constant: Callable[[float], Array] | None = None
    weight: float
    kept: float = 1.0
    rows: Rows
    centring: Centring
    tilt: Tilt | None = None
    replaced: Sites | None = None
    deficit: float = 0.0
    log_divisor: float = 0.0
    _last: dict[bytes, GaussianPrior] = field(default_factory=dict, init=False)

    def at(self, values: Array) -> GaussianPrior:
        """The prior times the likelihood. A trial asks twice, and each takes a factorisation."""
        key = values.tobytes()
        if key not in self._last:
            self._last.clear()
            try:
                self._last[key] = self._product(values)
            except np.linalg.LinAlgError:
                raise FitError(_LOST) from None
        return self._last[key]

    def score(self, values: Array, moments: Moments) -> Score:
        """That of all the rows, which are more than the batch has."""
        score = super().score(values, replace(moments, rows=len(moments.mean)))
        of_tilt = self._free_of_coefficients(values)[1][: len(score.gradient)]
        return score._replace(gradient=score.gradient - of_tilt)

    def earlier_gradient(self, values: Array) -> Array:
        """That of the earlier rows' log evidence in θ, and in any log σ that weighs them."""
        q = self.at(values).source
        assert q is not None
        moments = Moments(q._theta, q._form, q._theta, self.predictors, q.dim)
        gradient = self.score(values, moments).gradient
        if self.log_noise is None:
            return gradient
        no_batch = Score(*np.zeros((4, 1)))
        return np.append(gradient, self.noise_score(values, moments, no_batch).gradient)

    def varied(self, **fields: Any) -> Self:
        """With another k, tilt, deficit or divisor, on which none of its matrices depends."""
        return changed(self, **fields, _last={})

    def partitions(self) -> list[PriorTerm]:
        """A row that stands for one factor's level lies in many levels of any other."""
        terms = super().partitions()
        if not self.replaced:
            return terms
        return [term for term in terms if self.replaced.position in term.positions]

    def log_mass(self, values: Array) -> float:
        """The earlier rows' log evidence, given the hyperparameters."""
        return cast(_WithMass, self.at(values)).log_mass

    def limited(self, position: int, high: float) -> Self:
        """With this upper limit for one of its hyperparameters."""
        every = list(self.hyperparameters)
        every[position] = replace(every[position], high=high)
        terms = [
            replace(term, hyperparameters=tuple(every[k] for k in own))
            for term, own in self.learned()
        ]
        return replace(self, terms=tuple(terms))

    def noise_score(self, values: Array, moments: Moments, batch: Score) -> Score:
        """That of log σ, from the batch's: the earlier rows add 2 t E[L] - k n c′ to the slope."""
        form = moments.form
        loss, slope = self.loss_at(moments.mean)
        loss -= float(slope @ (moments.mean - moments.corrected)) / 2
        # The prior, the batch and the earlier rows share tr(P Σ), which is the dimension.
        leverage = form.dim - self._prior_trace(values, form) - batch.informed
        weight = self.kept * self.weight
        gradient = batch.gradient + 2 * self._factor(values) * loss + leverage
        gradient -= self._free_of_coefficients(values)[1][-1]
        expected = batch.information + 2 * np.maximum(weight - leverage, 0)
        information = np.array([dispersion_information(expected.item(), gradient.item())])
        return Score(gradient, information, batch.sds_per_unit, batch.informed + leverage)

    def apart_from_sampled(self, given: GaussianPrior) -> JointLoss:
        """The earlier rows' loss and the known prior's, since all its terms are sampled."""

        def loss(theta: Array, values: Array) -> tuple[Array, Array, Array]:
            penalties, pulls = self.known.penalty(theta.T)
            losses, slopes = self.loss_at(theta.T)
            factors = np.array([self._factor(each) for each in values.T])
            offsets, rates = zip(*map(self._free_of_coefficients, values.T), strict=True)
            by_values = np.transpose(rates)
            if self.log_noise is not None:
                by_values[-1] -= 2 * factors * losses
            return penalties + factors * losses + offsets, pulls.T + factors * slopes.T, by_values

        return loss

    def loss_at(self, w: Array) -> tuple[Any, Array]:
        """L and its gradient: at a point, or at each row."""
        move = w - self.posterior.mean
        bend = self.hessian_times(move.T).T
        loss, slope = self._loss
        return loss + np.vecdot(slope + bend / 2, move), slope + bend

    def hessian_times(self, vector: Array) -> Array:
        """That of L."""
        product = self.posterior.precision.times(vector) - self.prior.precision.times(vector)
        if self.replaced:
            product -= self.replaced.curvature.times(vector)
        return product

    def informed(self, values: Array) -> float:
        """How many coefficients the earlier rows decide there: the trace of t H Σ."""
        q = self.at(values).source
        assert q is not None
        return q.dim - self._prior_trace(values, q._form)

    def _prior_trace(self, values: Array, form: Form) -> float:
        of_groups = entries_trace(self._group_entries(values), form)
        return split_trace(self._known_split, form) + of_groups

    def hessian_rows(self, positions: Array) -> Any:
        """Some of the Hessian of L, as a SciPy array, before `Rows.shift` is subtracted."""
        from scipy import sparse

        if self._sparse is None:
            lower = self._dense[0]
            part = linalg.mirror(lower.copy())[positions]
            if self.rows.shift is not None:
                part[:, 1:] += np.outer(part[:, 0], self.rows.shift)
            return sparse.csr_array(part)
        i, j, values = self._sparse[1]
        half = sparse.csr_array((np.where(i == j, values / 2, values), (i, j)), (self.rows.p,) * 2)
        return (half + half.T)[positions]

    def _barrier(self, log_noise: float) -> tuple[float, float]:
        """A loss that keeps the evidence bounded as σ vanishes, and its derivative in log σ."""
        assert self.log_noise is not None
        growth = max(math.exp(2 * (self.log_noise - log_noise)) / _UNHINDERED, 1.0)
        size = self.kept * self.deficit * _UNHINDERED
        return size * (growth - 1) ** 2 / growth, -2 * size * (growth - 1 / growth)

    def _free_of_coefficients(self, values: Array) -> tuple[float, Array]:
        """The earlier rows' loss less t L(w), and its gradient in ``values``."""
        loss = self.log_divisor
        gradient = np.zeros(len(values))
        if self.tilt is not None:
            loss -= self.kept * self.tilt.value(values)
            gradient[: len(self.tilt.mode)] -= self.kept * self.tilt.gradient(values)
        if self.log_noise is not None:
            of_noise = self.kept * self._noise_constant(values[-1])[:2] + self._barrier(values[-1])
            loss += of_noise[0]
            gradient[-1] += of_noise[1]
        return loss, gradient

    def _factor(self, values: Array) -> float:
        """The factor t on the earlier rows' loss."""
        if self.log_noise is None:
            return self.kept
        return self.kept * math.exp(2 * (self.log_noise - values[-1]))

    def _noise_constant(self, log_noise: float) -> Array:
        """The part of the rows' loss that σ does not scale, n c(σ), and its two derivatives."""
        assert self.row_constant is not None
        return self.weight * self.row_constant(log_noise)

    @cached
    def _loss(self) -> tuple[float, Array]:
        """L and its gradient at the posterior's mean, by Bayes's rule."""
        penalty, pull = self.prior.penalty(self.posterior.mean)
        log_prior = self.flat_count * LOG_2PI / 2 - self.prior.constant - float(penalty)
        loss = log_prior + self.posterior.constant - self.log_evidence
        if self.log_noise is not None:
            loss -= self._noise_constant(self.log_noise)[0]
        if sites := self.replaced:
            of_sites = sites.rows.transposed_times(sites.slope[:, None])[:, 0]
            return loss - sites.loss, -pull - of_sites
        return loss, -pull

    def _product(self, values: Array) -> GaussianPrior:
        factor = self._factor(values)
        entries = self._group_entries(values)
        form = self._form(factor, entries)
        start = self.posterior.mean
        loss, slope = self._loss
        penalty, pull = self.known.penalty(start)
        shrinkage = symmetric_times(entries, start)
        gradient = factor * slope + pull + shrinkage
        step = form.solve(gradient)

        least = factor * loss + float(penalty + start @ shrinkage / 2 - gradient @ step / 2)
        least += self._free_of_coefficients(values)[0]
        log_det = self.known.precision.log_det + self._group_log_det(values)
        log_mass = (log_det - form.log_det + self.flat_count * LOG_2PI) / 2 - least
        q = Gaussian._of(start - step, form, self.centring)
        return _WithMass(q._theta, form, source=q, log_mass=log_mass)

    def _group_entries(self, values: Array) -> Entries:
        """The lower triangle of the learned terms' precision."""
        firsts = self.rows.p * np.arange(self.predictors)[:, None]
        parts = []
        for term, own in self.learned():
            at = (firsts + term.positions).ravel()
            lower = term.matrices.entries(term.weights(values[own])[0])
            lower = coupled_entries(lower, len(term.positions), self.predictors)
            parts.append(Entries(at[lower.i], at[lower.j], lower.values))
        return joined(*parts)

    def _group_log_det(self, values: Array) -> float:
        """The log of its determinant."""
        count = self.predictors
        coupling = Exchangeable(np.ones(1), count).log_det if count > 1 else 0.0
        return sum(
            count * float(term.weights(values[own])[1]) + coupling * len(term.positions)
            for term, own in self.learned()
        )

    def _form(self, factor: float, groups: Entries) -> Form:
        """That of t times the Hessian of L, plus the prior's precision."""
        if self._sparse is None:
            hessian, known = self._dense
            lower = factor * hessian + known
            lower[groups.i, groups.j] += groups.values
            return Dense.from_precision(lower)
        pattern, entries, split = self._sparse
        entries = entries._replace(values=factor * entries.values)
        split = split._replace(entries=joined(entries, split.entries, groups))
        return Sparse.from_gram(pattern, np.zeros(pattern.length), split, self.rows.shift)

    @cached
    def _dense(self) -> tuple[Array, Array]:
        """The lower triangles of the Hessian of L, and of the known prior's precision."""
        posterior, prior, known = np.zeros((3, self.known.precision.dim, self.known.precision.dim))
        self.posterior.precision.add_precision(posterior)
        self.prior.precision.add_precision(prior)
        self.known.precision.add_precision(known)
        if self.replaced:
            prior += np.tril(self.replaced.curvature.matrix())
        return posterior - prior, known

    @cached
    def _sparse(self) -> tuple[Pattern, Entries, Split] | None:
        """The same two on a pattern, unless they are dense."""
        if not self.rows.sparse:
            return None
        posterior = self.posterior.precision.split(self.rows.shift)
        prior = self.prior.precision.split(self.rows.shift)
        known = self.known.precision.split(self.rows.shift)
        if posterior is None or prior is None or known is None:
            return None
        hessian = difference(posterior, prior)
        if self.replaced:
            hessian = joined(hessian, self.replaced._replace(tau=-self.replaced.tau).entries())
        every = joined(hessian, known.entries, self._group_entries(self.start))
        pattern = find_pattern(self.rows, every, np.asarray(known.thin.any(1)), np.inf)
        return None if pattern is None else (pattern, hessian, known)

    @cached
    def _known_split(self) -> Split:
        """In centred coordinates, where a posterior's covariance is."""
        split = self.known.precision.split()
        assert split is not None
        return split
