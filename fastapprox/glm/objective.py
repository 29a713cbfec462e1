"""A regression's likelihood and prior together, in centred coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._later import Later, on_use, unread, value_of
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.curvature import Curvature, Gram
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.implicit import Operator
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.model import Objective
from fastapprox.kernels import linalg
from fastapprox.kernels.pairs import Pairs
from fastapprox.optimize.line_search import Point
from fastapprox.priors.dispersion import Dispersion, integrable
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, central_values, table_of
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.terms import PriorTerm


def log_integral(loss: float, form: Form, prior: GaussianPrior) -> float:
    """`Regression.log_integral` without the rows, for a loss with the likelihood's constant."""
    return (len(prior.mean) * LOG_2PI - form.log_det) / 2 - loss - prior.constant


def _natural(terms: tuple[PriorTerm, ...], dispersion: Dispersion | None, values: Array) -> Array:
    last = [dispersion.natural(values[..., -1:])] if dispersion else []
    return np.concatenate([Prior(terms).natural(values), *last], -1)


@dataclass(frozen=True)
class Iterate(Point):
    """A point of a search, with the rest of its `Evaluation`. ``loss`` has no constants."""

    tau: PerRow | None
    gram: Gram | None
    sums: Any


@dataclass(eq=False)
class Regression(Objective):
    """An objective whose Hessian is the prior's precision plus Zᵀ W Z.

    Attributes
    ----------
    likelihood : Likelihood
    extent : ndarray of shape (dim,)
        The largest value in each coefficient's column of Z.
    names : sequence of str
        For error messages.
    prior : GaussianPrior
        At the present values of any hyperparameters.
    density : ndarray of shape (d,) or None
        The share of rows in which each column of X is not zero.
    terms : Prior
        What ``prior`` is made of, unless that is an earlier posterior. The first term holds the
        fixed effects whose prior is known.
    levels : int
        How many of one linear predictor's last coefficients are group effects.
    rows, predictors
        The likelihood's design, and its linear predictors for each row.
    """

    likelihood: Likelihood
    extent: Array
    names: Sequence[str]
    centring: Centring = field()  # or it would inherit a default
    prior: on_use[GaussianPrior] = on_use()
    density: Array | None = None
    terms: Prior = field(default_factory=lambda: Prior(()))
    levels: int = 0
    rows: Rows = field(init=False)
    predictors: int = field(init=False)
    log_concave = True  # given the hyperparameters

    def __post_init__(self) -> None:
        self.rows = self.likelihood.rows
        self.predictors = self.likelihood.family.predictors
        self.dim = len(self.extent)

    @cached
    def integrates(self) -> bool:
        """Whether the posterior averages over some hyperparameter."""
        return any(map(integrable, self.hyperparameters))

    @property
    def optimism(self) -> float:  # type: ignore[override]
        """That of the prior."""
        return self.terms.optimism

    @cached
    def proper(self) -> bool:
        """Whether no coefficient has a flat prior."""
        return not np.count_nonzero(self.leading_prior.flat)

    @cached
    def leading_prior(self) -> GaussianPrior:
        """``prior``; or if that is yet to be made, only its part before the group effects."""
        prior = unread(self, "prior")
        if isinstance(prior, Later) and self.levels and self.predictors == 1:
            fixed = [term for term in self.terms.terms if not term.is_group_term]
            if sum([len(term.positions) for term in fixed]) == self.dim - self.levels > 0:
                return Prior(tuple(fixed)).at_start()
        return value_of(prior)

    @property
    def width(self) -> int:
        """Columns of the user's X."""
        return self.observations.rows.d

    @property
    def observations(self) -> Likelihood:
        """The likelihood whose rows are the user's."""
        return self.likelihood

    def losses_of(self, points: Array) -> Callable[[Block, Array, Array | None], Array]:
        """From a block of `observations`, its y and offset, to a trial's loss at each point."""
        family = self.likelihood.family
        m = self.predictors
        bias, slopes = self.rows.inward(self.centring.from_user(points), m)

        def losses(block: Block, y: Array, offset: Array | None) -> Array:
            eta = block.times(bias, slopes).reshape(len(y), m, -1)
            return family.losses(eta if offset is None else eta + offset[:, None, None], y)

        return losses

    @cached
    def flat_slopes(self) -> bool:
        """Whether any coefficient but the intercepts has a flat prior."""
        return bool(
            np.count_nonzero(self.leading_prior.flat) > self.predictors * self.rows.intercept
        )

    @property
    def fixed_effects(self) -> Array:
        """The positions of the coefficients that are not group effects, column by column."""
        p = self.rows.p
        return (np.arange(p - self.levels)[:, None] + np.arange(0, self.dim, p)).ravel()

    @cached
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """What a fit is to learn besides the coefficients: the prior's, then any dispersion."""
        dispersion = self.likelihood.dispersion
        return (*self.terms.hyperparameters, *([dispersion] if dispersion else []))

    def at(self, values: Array) -> "Regression":
        """The objective given its hyperparameters."""
        of = self.likelihood
        return replace(
            self, prior=self.prior_at(values), likelihood=of.at(values[-1]) if of.dispersion else of
        )

    def under(self, terms: Prior) -> "Regression":
        """The objective with this prior, whose hyperparameters are the same."""
        return replace(self, prior=Later(terms.at_start), terms=terms)

    def prior_at(self, values: Array) -> GaussianPrior:
        """The prior alone, given the hyperparameters."""
        return self.terms.at(values) if self.terms.hyperparameters else self.prior

    @property
    def natural(self) -> Callable[[Array], Array]:
        """From hyperparameters (last axis) to the scale that users see. It keeps no rows alive."""
        return partial(_natural, self.terms.terms, self.likelihood.dispersion)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        dispersion = self.likelihood.dispersion
        last = [dispersion.unconstrained(natural[..., -1:])] if dispersion else []
        return np.concatenate([self.terms.unconstrained(natural), *last], -1)

    def is_learned_in(self, hyper: Hyper) -> bool:
        """Whether it has hyperparameters, and they are the last of these."""
        names = [each.name for each in self.hyperparameters]
        return bool(names) and hyper.names[-len(names) :] == names

    def unconstrained_draws(self, hyper: Hyper) -> Array:
        """As rows, those of this objective's hyperparameters: the last of any that a chain has."""
        return self.unconstrained(hyper._draws._points[-len(self.hyperparameters) :].T)

    def central_values(self, hyper: Hyper) -> Array:
        """One set of unconstrained values to stand for a posterior of them."""
        return central_values(table_of(self.hyperparameters), self.unconstrained_draws(hyper))

    @cached
    def constant(self) -> float:
        """What `evaluate` leaves out of the loss, so that it does not swamp small changes."""
        return self.likelihood.constant + self.prior.constant

    def log_integral(self, loss: float, form: Form) -> float:
        """The log integral of a Gaussian bump of this form, whose least loss is ``loss``."""
        return log_integral(loss + self.likelihood.constant, form, self.prior)

    def averaged(self, variances: PerRow) -> "Regression":
        """The expectation over linear predictors that have these variances."""
        return replace(self, likelihood=replace(self.likelihood, variances=variances))

    def _with_intercepts(self, theta: Array) -> Array:
        if self.rows.intercept:
            of = self.likelihood
            theta[:: self.rows.p] = of.family.intercepts(of.rows, of.data, of.share, of.total)
        return theta

    def baseline(self) -> Array:
        """No slopes, and intercepts that fit the responses."""
        return self._with_intercepts(np.zeros(self.dim))

    def start(self) -> Array:
        """The prior's mean; but only an earlier posterior knows better intercepts than the data."""
        prior = self.leading_prior
        theta = np.zeros(self.dim)
        theta[: len(prior.mean)] = prior.mean
        return theta if prior.sd is None else self._with_intercepts(theta)

    def is_good_start(self, theta: Array) -> bool:
        """Whether it is no worse than `start`. From a poor one, Newton's method crawls."""
        return self.evaluate(theta).loss <= self.evaluate(self.start()).loss

    def terms_at(self, theta: Array, keep_tau: bool, gram: Gram | None) -> tuple[Any, ...]:
        """The fields of an `Iterate` after its position, from one pass over the rows."""
        loss, gradient, tau, sums = self.likelihood.evaluate(theta, keep_tau, gram)
        penalty, pull = self.prior.penalty(theta)
        return loss + float(penalty), gradient + pull, tau, gram, sums

    def evaluate(self, theta: Array, keep_tau: bool = False, gram: Gram | None = None) -> Iterate:
        """One pass over the rows, which can carry the work of a Gram matrix along."""
        return Iterate(theta, *self.terms_at(theta, keep_tau, gram))

    def operator(self, tau: PerRow) -> Operator:
        """The precision that these per-row curvatures give."""
        return Operator(self.prior.precision, Curvature(self.rows, tau), self.prior.held)

    def precision(self, tau: PerRow, dtype: Any = np.float64) -> Array:
        """The lower triangle of that precision, multiplied out in ``dtype``."""
        lower = Curvature(self.rows, tau).matrix(dtype)
        self.prior.precision.add_precision(lower)
        return lower

    def precision_at(self, point: Iterate) -> Array:
        """The same from the sums that a pass carried along, which it overwrites."""
        assert point.gram is not None
        lower = point.gram.matrix(point.sums, self.rows)
        self.prior.precision.add_precision(lower)
        return lower

    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """The loss and its gradient at one point."""
        point = self.evaluate(theta)
        return point.loss + self.constant, point.gradient

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient, shaped like ``draws``."""
        loss, gradients = self.likelihood.at_draws(draws, gradient)
        penalties, pulls = self.prior.penalty(draws)
        return loss + penalties + self.constant, None if gradients is None else gradients + pulls

    def at_pairs(self, mean: Array, offsets: Array, gradient: bool) -> Pairs:
        """The loss at ``mean`` ± each column of ``offsets``, with zero gradients unless asked."""
        if (found := self.likelihood.at_pairs(mean, offsets, gradient)) is None:
            return super().at_pairs(mean, offsets, gradient)
        penalty, pull = self.prior.penalty(mean)
        pulls = self.prior.precision.times(offsets)
        even = np.einsum("ij,ij->j", offsets, pulls) / 2
        odd = pull @ offsets
        losses = found.losses + (even + np.array([odd, -odd])) + (penalty + self.constant)
        return Pairs(
            losses, found.mean_gradient + gradient * pull, found.odd_gradients + gradient * pulls
        )

    def hessian(self, theta: Array) -> Array:
        """The exact Hessian."""
        gram = Gram(self.rows.d, self.predictors)
        return linalg.mirror(self.precision_at(self.evaluate(theta, gram=gram)))

    def hessian_times(self, theta: Array, vector: Array) -> Array:
        """The Hessian times a vector, in two passes."""
        return self.operator(self.evaluate(theta, keep_tau=True).tau).times(vector)
