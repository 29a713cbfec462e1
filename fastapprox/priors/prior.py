"""A prior as a sum of terms, and the Gaussian that it is once its hyperparameters are given."""

from collections.abc import Callable, Iterator
from dataclasses import field, replace
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.design.blocks import NO_PLACES
from fastapprox.design.touched import Touched
from fastapprox.gaussian.block_diagonal import BlockDiagonal, Blocks
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.conditional import NONE_HELD
from fastapprox.gaussian.coupled import Coupled
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.factored import Factored, entries_of
from fastapprox.gaussian.form import LOG_2PI, Precision
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.recentred import Recentred
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.hyperparameters import Hyperparameter, joined_scores
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.spike_slab import Spiked
from fastapprox.priors.terms import Fixed, Moments, PriorTerm

# From columns of coefficients and of hyperparameters, to a loss for each and its gradients in both.
JointLoss = Callable[[Array, Array], tuple[Array, Array, Array]]


@immutable(eq=False)
class GaussianPrior:
    """A Gaussian in a model's own coordinates, flat where an sd is infinite.

    Attributes
    ----------
    mean : ndarray of shape (dim,)
    precision : Precision
    sd : ndarray or None
        One linear predictor's sds, unless it is an earlier posterior.
    independent : bool
        Whether those sds tell all.
    source : Gaussian or None
        The earlier posterior, in its own coordinates.
    blocks : tuple
        The positions and the precision of each block that its sds do not tell all of.
    held : ndarray
        The positions of the coefficients that are given. Solvers leave them where a search starts,
        and return the others' covariance given these, which has zeros for them.
    """

    mean: Array
    precision: Precision
    sd: Array | None = None
    independent: bool = False
    source: Gaussian | None = None
    blocks: Blocks = ()
    held: Array = field(default_factory=lambda: NONE_HELD)

    @classmethod
    def from_sds(cls, mean: Array, sd: Array) -> "GaussianPrior":
        """Independent, with the same ``sd`` for each linear predictor that ``mean`` covers."""
        predictors = len(mean) // len(sd)
        precision = Diagonal(sd) if predictors == 1 else Exchangeable(sd, predictors)
        return cls(mean, precision, sd, True)

    @classmethod
    def from_blocks(cls, mean: Array, sd: Array, blocks: Blocks) -> "GaussianPrior":
        """Independent, but for the coefficients in any ``blocks``."""
        if not blocks:
            return cls.from_sds(mean, sd)
        precision: Precision = BlockDiagonal.beside(blocks, sd)
        if (predictors := len(mean) // len(sd)) > 1:
            precision = Coupled(precision, predictors)
        return cls(mean, precision, sd, blocks=blocks)

    @classmethod
    def from_gaussian(cls, q: Gaussian, centring: Centring) -> "GaussianPrior":
        """A Gaussian as seen from ``centring``. Nothing else of a posterior is kept."""
        between = centring.seen_from(q._centring)
        source = Gaussian._of(q._theta, q._form, q._centring)
        precision = q._form if between.centre is None else Recentred(q._form, between)
        return cls(between.from_user(q._theta), precision, source=source)

    def replaced(self, positions: Array, mean: Array, sd: Array) -> "GaussianPrior":
        """With other means and sds for some coefficients that are independent of the rest."""
        assert self.sd is not None
        means = self.mean.copy()
        sds = self.sd.copy()
        means[positions] = mean
        sds[positions] = sd
        return GaussianPrior.from_blocks(means, sds, self.blocks)

    def holding(self, positions: Array) -> "GaussianPrior":
        """With these coefficients held. They must cover whole blocks, in every linear predictor."""
        return replace(self, held=positions)

    @cached
    def flat(self) -> Array:
        """Marks the coefficients that have no prior, and are not held."""
        if self.sd is None:
            return np.zeros(len(self.mean), bool)
        flat = self.sd == np.inf
        if len(self.mean) > len(flat):
            flat = np.tile(flat, len(self.mean) // len(flat))
        if len(self.held):
            flat[self.held] = False
        return flat

    @cached
    def constant(self) -> float:
        """Minus the log density at the mean."""
        proper = len(self.mean) - np.count_nonzero(self.flat)
        return float(proper * LOG_2PI - self.precision.log_det) / 2

    def penalty(self, theta: Array) -> tuple[Any, Array]:
        """Minus the log density, less `constant`, and its gradient: at a point, or at each row."""
        gap = theta - self.mean
        gradient = self.precision.times(gap.T).T
        return np.vecdot(gap, gradient) / 2, gradient


@immutable(eq=False)
class Prior:
    """Terms whose blocks cover one linear predictor's coefficients; further predictors share them.

    Arguments ``values`` have the terms' hyperparameters in order, on their last axis.
    ``defaults`` has the positions of the slopes whose prior the user left to the library, and
    ``autoscaled`` of those whose prior, default or stated, takes its column's scale. It is
    ``provisional`` if more rows would change it in a way that an update could not put right in the
    posterior: as when slopes take the scale of a variable that has yet to vary, or are shrunk since
    events are few. ``given_effects`` has, for each group effect whose sd is given, its position in
    every level. ``learning`` goes from 0, where the default slopes' scale is fixed, to 1, where it
    is free between its limits. If pilot fits adjusted the prior to the responses, ``freedom`` is by
    how much that flatters leave-one-out's sum, and ``optimism`` the log evidence.
    """

    terms: tuple[PriorTerm, ...]
    predictors: int = 1
    defaults: Array = field(default_factory=lambda: NO_PLACES)
    autoscaled: Array = field(default_factory=lambda: NO_PLACES)
    provisional: bool = False
    given_effects: tuple[Array, ...] = ()
    learning: float = 0.0
    freedom: float = 0.0
    optimism: float = 0.0

    @cached
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """What a fit is to learn."""
        return tuple([each for term in self.terms for each in term.hyperparameters])

    @cached
    def spiked(self) -> Spiked | None:
        """The term that is not Gaussian, if there is one. `at` has its mean and variance only."""
        for term in self.terms:
            if isinstance(term, Spiked):
                return term
        return None

    @property
    def independent(self) -> Fixed:
        """A regression's first term: the fixed effects that are independent, with known sds."""
        assert isinstance(self.terms[0], Fixed)
        return self.terms[0]

    @property
    def tied(self) -> FixedCorrelated | None:
        """The term of the default slopes that products or collinearity tie together, if any."""
        known = (term for term in self.terms if isinstance(term, FixedCorrelated))
        factored = (term for term in known if isinstance(term.block, Factored))
        return next((term for term in factored if term.positions[0] in self.defaults), None)

    def whitener(self, positions: Array, sd: Array) -> Array:
        """From these coefficients, which include any `tied` ones, to standard normal coordinates.

        ``sd`` has the sds of all the coefficients.
        """
        whitener = np.diag(1 / sd[positions])
        if tied := self.tied:
            assert isinstance(tied.block, Factored)
            places = np.flatnonzero(np.isin(positions, tied.positions))
            whitener[places, places] = 0
            rows, columns, values = entries_of(tied.block.whitener)
            whitener[places[rows], places[columns]] = values
        return whitener

    def partitions(self) -> list[PriorTerm]:
        """The learned group terms in which no row, and no prior, ties two levels together."""
        return [term for term in self.terms if term.is_group_term and term.level_covariance]

    def learned(self) -> Iterator[tuple[LearnedTerm, Array]]:
        """Each term that has hyperparameters, with their positions among all."""
        for term, own in self.split(np.arange(len(self.hyperparameters))):
            if isinstance(term, LearnedTerm):
                yield term, own

    def widened(self, touched: Touched) -> "Prior":
        """From that of these coefficients to that of all."""
        terms = tuple(term.taken(*touched.widened_subset(term.positions)) for term in self.terms)
        defaults = touched.widened_subset(self.defaults)[0]
        autoscaled = touched.widened_subset(self.autoscaled)[0]
        return replace(self, terms=terms, defaults=defaults, autoscaled=autoscaled)

    def refuse_spikes(self, use: str) -> None:
        """Raise, if the prior has no density."""
        if self.spiked:
            raise ValueError(
                f"fa.SpikeSlab has a point mass at zero, and so no density for {use}. Fit it with "
                "fa.ep, and assess that with fa.loo."
            )

    @property
    def start(self) -> Array:
        """The first guess at the hyperparameters."""
        return np.array([each.start for each in self.hyperparameters])

    def split(self, values: Array) -> Iterator[tuple[PriorTerm, Array]]:
        """Each term with its own values."""
        first = 0
        for term in self.terms:
            yield term, values[..., first : (first := first + len(term.hyperparameters))]

    def at(self, values: Array) -> GaussianPrior:
        """The prior given its hyperparameters."""
        mean, sd = np.empty((2, sum(len(term.positions) for term in self.terms)))
        parts = []
        for term, own in self.split(values):
            mean[term.positions] = term.means
            sd[term.positions] = term.sds(own)
            if precision := term.precision(own):
                parts.append((term.positions, precision))
        return GaussianPrior.from_blocks(np.concatenate([mean] * self.predictors), sd, tuple(parts))

    def at_start(self) -> GaussianPrior:
        """A regression's, at the first guesses."""
        if len(self.terms) == 1 and self.predictors == 1:
            return GaussianPrior.from_sds(self.independent.mean, self.independent.sd)
        return self.at(self.start)

    def score(self, values: Array, moments: Moments) -> Score:
        """The evidence's dependence on the hyperparameters."""
        return joined_scores(term.score(own, moments) for term, own in self.split(values))

    def apart_from_sampled(self, given: GaussianPrior) -> JointLoss:
        """Its loss without the terms that a sampler moves. ``given`` holds any other values."""
        sampled = [term for term, _ in self.learned() if term.is_sampled]
        if sampled:
            assert given.sd is not None
            sd = given.sd.copy()
            for term in sampled:
                sd[term.positions] = np.inf
            blocks = tuple(block for block in given.blocks if sd[block[0][0]] < np.inf)
            given = GaussianPrior.from_blocks(given.mean, sd, blocks)

        def loss(theta: Array, values: Array) -> tuple[Array, Array, Array]:
            penalties, pulls = given.penalty(theta.T)
            return penalties, pulls.T, np.zeros(values.shape)

        return loss

    def natural(self, values: Array) -> Array:
        """Hyperparameters on the scale that users see."""
        parts = (term.natural(own) for term, own in self.split(values) if own.size)
        return np.concatenate([values[..., :0], *parts], -1)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        parts = (term.unconstrained(own) for term, own in self.split(natural) if own.size)
        return np.concatenate([natural[..., :0], *parts], -1)
