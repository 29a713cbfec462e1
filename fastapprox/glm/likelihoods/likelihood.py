"""A regression's likelihood: rows, responses, and the family that joins them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastapprox._later import Later, changed, on_use
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import TILED_COLUMNS, Block
from fastapprox.design.curvature import Gram
from fastapprox.design.rows import CACHED, Pass, Rows, Sums
from fastapprox.gaussian.centring import Centring
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import (
    Family,
    Responses,
    linear_predictor,
    offset_average,
    weighted,
)
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.kernels.pairs import Pairs, at_pairs
from fastapprox.priors.dispersion import Dispersion


class Outcome(NamedTuple):
    """``constants(y, trials)`` is the part of each row's loss that is free of the coefficients."""

    y: PerRow
    classes: Array | None = None
    trials: PerRow | None = None
    constants: Callable[..., Array] | None = None


class Evaluation(NamedTuple):
    """The loss and its gradient; if asked, per-row curvature and the sums of a `Gram`."""

    loss: float
    gradient: Array
    tau: PerRow | None
    sums: Any


def _summed_constant(rows: Rows, outcome: Outcome, frequencies: PerRow | None) -> float:
    constants = outcome.constants
    if constants is None:
        return 0.0
    parts = outcome.y, outcome.trials, frequencies
    return rows.sum(lambda y, trials, weight: weighted(constants(y, trials), weight).sum(), *parts)


def _merged_constant(family: Dispersed, merged: Array) -> float:
    y, frequency = merged
    return float(family.constant_terms(y)[0] @ frequency)


@dataclass(eq=False)
class Likelihood:
    """Minus the log likelihood, less ``constant``.

    Attributes
    ----------
    rows : Rows
    family : Family
    data : Responses
    total : float
        The rows' summed weight.
    share : ndarray
        The family's tally of ``y``, over ``total``.
    frequencies, trials : per-row values or None
        The two factors of a row's weight.
    constants : callable or None
        From ``y`` and ``trials``, the part of one observation's loss that ``constant`` sums.
    variances : per-row values or None
        If given, the loss is the expected one, over linear predictors with these variances.
    location, unit : float
        The family's `units`.
    merged : ndarray or None
        For a family with a dispersion, its `Dispersed.merged` responses.
    dispersion : Dispersion or None
        If it is to be learned.
    """

    rows: Rows
    family: Family
    data: Responses
    total: float
    share: Array
    constant: on_use[float] = on_use(0.0)
    frequencies: PerRow | None = None
    trials: PerRow | None = None
    constants: Callable[..., Array] | None = None
    variances: PerRow | None = None
    location: float = 0.0
    unit: float = 1.0
    merged: Array | None = None
    dispersion: Dispersion | None = None

    @classmethod
    def of(
        cls,
        rows: Rows,
        family: Family,
        data: Responses,
        outcome: Outcome,
        frequencies: PerRow | None,
        total: float,
    ) -> "Likelihood":
        """With the sums that it needs of the responses."""
        share = rows.sum(family.tally, data.y, data.weight) / total
        location, unit = family.units(rows, data, share, total)
        return cls(
            rows,
            family,
            data,
            total,
            share,
            Later(_summed_constant, rows, outcome, frequencies),
            frequencies,
            outcome.trials,
            outcome.constants,
            location=location,
            unit=unit,
        )

    def centred(self, centring: Centring) -> "Likelihood":
        """With its rows in these coordinates."""
        rows = self.rows
        return changed(self, rows=rows.centred(rows.intercept, centring.centre, centring.far))

    def with_family(self, family: Dispersed, learned: Dispersion | None = None) -> "Likelihood":
        """With the same family at another value of its dispersion, which may be ``learned``."""
        merged = self.merged
        if merged is None:
            merged, *others = self.rows.each(family.merged, self.data.y, self.frequencies)
            if others:
                merged = family.merged(*np.hstack([merged, *others]))
        return changed(
            self,
            family=family,
            constant=Later(_merged_constant, family, merged),
            constants=family.constants,
            merged=merged,
            dispersion=learned or self.dispersion,
        )

    def reweighted(self, frequencies: Array) -> "Likelihood":
        """With other frequencies for rows in memory, in the same `units`."""
        weight = frequencies if self.trials is None else frequencies * self.trials
        outcome = Outcome(self.data.y, None, self.trials, self.constants)
        other = changed(
            self,
            data=self.data._replace(weight=weight),
            frequencies=frequencies,
            total=float(weight.sum()),
            constant=Later(_summed_constant, self.rows, outcome, frequencies),
            merged=None,
        )
        return other if self.merged is None else other.with_family(self.dispersed)

    @property
    def events(self) -> float:
        """Those in all the rows, as `Noise.events` counts them."""
        return self.total * self.family.noise.events(self.share)

    def count_observations(self) -> float:
        """The rows, each as often as its frequency says; its trials do not count."""
        frequencies = self.frequencies
        return float(self.rows.n if frequencies is None else self.rows.sum(np.sum, frequencies))

    def at(self, value: float) -> "Likelihood":
        """For this value of the hyperparameter ``dispersion``. Nothing changes below its floor."""
        assert self.dispersion is not None
        return self.with_family(self.dispersed.at(max(float(value), self.dispersion.low)))

    def constant_at(self, value: float) -> Array:
        """``constant`` at this value of the dispersion, and its first two derivatives."""
        assert self.merged is not None
        y, frequency = self.merged
        return self.dispersed.at(value).constant_terms(y) @ frequency

    def typical_offset(self) -> float:
        """See `Family.typical_offset`."""
        if self.data.offset is None:
            return 0.0
        return self.family.typical_offset(offset_average(self.rows, self.data, self.total))

    def row_weights(self) -> PerRow:
        """Each row's weight, which is 1 if none were given."""
        if self.data.weight is not None:
            return self.data.weight
        return self.rows.map(lambda y: np.ones(len(y)), (), self.data.y)

    def precisions(self) -> PerRow:
        """Each row's weighted curvature, for a quadratic loss."""
        family = self.pointwise

        def curvatures(y: Array, weight: Array | None) -> Array:
            return weighted(family.terms(np.zeros(len(y)), y)[2], weight)

        return self.rows.place(self.rows.map(curvatures, (), self.data.y, self.data.weight))

    @property
    def dispersed(self) -> Dispersed:
        """The family, where it is known to have a dispersion."""
        assert isinstance(self.family, Dispersed)
        return self.family

    @property
    def pointwise(self) -> Pointwise:
        """The family, where it is known to have one linear predictor."""
        assert isinstance(self.family, Pointwise)
        return self.family

    def evaluate(
        self, theta: Array, keep_tau: bool = False, gram: Gram | None = None
    ) -> Evaluation:
        """One pass, which can carry the work of a Gram matrix along."""
        rows = self.rows
        family = self.family
        m = self.family.predictors
        bias, slopes = rows.inward(theta, m)
        shape = (rows.d + 1, m)
        wanted = keep_tau or bool(gram)
        on_average = None if self.variances is None else family.on_average

        def step(total: Sums, block: Block, variance: Any, *vectors: Any) -> Array:
            data = Responses(*vectors)
            if on_average:
                eta = linear_predictor(block, bias, slopes, data.offset)
                loss, tau = on_average(block, eta, variance, data, total[1])
            else:
                loss, tau = family.at_point(block, bias, slopes, data, total[1], wanted)
            total[0] += loss
            if gram and loss < np.inf:
                gram.add(total[2], block, tau)
            return tau

        def zero() -> Sums:
            return Sums([0.0, np.zeros(shape), gram.zero() if gram else 0.0])

        entries = 2 * CACHED if on_average else family.block_entries
        cost = m if family.averages_exactly or not on_average else m * (1 + 200 / (rows.d + 1))
        plain = {"entries": entries, "cost": cost, "total_size": shape[0] * m}
        sizing = gram.sizing(rows) if gram else plain
        tau_shape = family.tau_shape if self.variances is None else self.variances.shape[1:]
        work = Pass(step, zero, tau_shape if keep_tau else None, **sizing)
        (loss, gradient, sums), tau = rows.scan(work, self.variances, *self.data)
        return Evaluation(loss, rows.outward(gradient, m)[:, 0], tau, sums)

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws`` and, if asked, its gradient there."""
        rows = self.rows
        family = self.family
        bias, slopes = rows.inward(draws.reshape(-1, rows.p).T)
        shape = rows.d + 1, len(bias)

        def step(total: Sums, block: Block, *data: Any) -> None:
            out = total[1] if gradient else None
            family.at_draws(block, bias, slopes, Responses(*data), total[0], out)

        tiled = rows.d <= TILED_COLUMNS and not rows.sparse
        work = Pass(
            step,
            lambda: Sums([np.zeros(len(draws)), np.zeros(shape) if gradient else 0.0]),
            cost=1 + len(bias) / 4,
            total_size=gradient * shape[0] * shape[1],
            # Smaller blocks lose more to the GIL than they gain from the cache.
            entries=max(2 * CACHED, family.block_entries * tiled),
            least_rows=128,
            extra=len(bias),
        )
        loss, sums = rows.scan(work, *self.data)[0]
        return loss, rows.outward(sums).T.reshape(draws.shape) if gradient else None

    def at_pairs(self, mean: Array, offsets: Array, gradient: bool) -> Pairs | None:
        """The loss at ``mean`` ± each offset, if the kernel for pairs serves these rows."""
        rows = self.rows
        family = self.family
        if rows.sparse or rows.d > TILED_COLUMNS or not isinstance(family, Pointwise):
            return None
        points = np.vstack(rows.inward(np.column_stack([mean, offsets])))
        pairs = offsets.shape[1]

        size = len(points)

        def step(total: Sums, block: Any, *data: Any) -> None:
            terms: Any = family.integrand, *Responses(*data).arrays
            given = block.X, block.centre, points[:, 0], points[:, 1:]
            total += at_pairs(*given, terms, gradient, single=rows.entries > CACHED)

        work = Pass(
            step,
            lambda: Sums(np.zeros(shape) for shape in ((2, pairs), (size,), (size, pairs))),
            cost=1 + pairs / 8,
            entries=family.block_entries,
            extra=pairs // 4,
        )
        losses, pull, pulls = rows.scan(work, *self.data)[0]
        return Pairs(losses, rows.outward(pull[:, None])[:, 0], rows.outward(pulls))

    def log_jacobian(self, theta: Array) -> float:
        """What Laplace's method must add to its log integral over all the coefficients."""
        return self.family.log_jacobian(self.rows, self.data, theta)

    def log_det_gradient(self, theta: Array, variances: PerRow) -> Array:
        """The gradient in ``theta`` of ½ log det P, whose inverse gives the rows' ``variances``."""
        rows = self.rows
        family = self.family
        m = self.family.predictors
        bias, slopes = rows.inward(theta, m)
        shape = (rows.d + 1, m)

        def step(total: Array, block: Block, variance: Array, *vectors: Any) -> None:
            data = Responses(*vectors)
            eta = linear_predictor(block, bias, slopes, data.offset)
            block.add_transposed(family.curvature_slope(eta, variance, data), total)

        work = Pass(
            step, lambda: np.zeros(shape), cost=3, total_size=shape[0] * m, entries=4 * CACHED
        )
        return rows.outward(rows.scan(work, variances, *self.data)[0], m)[:, 0] / 2
