"""A regression's likelihood: rows, responses, and the terms that join them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import TILED_COLUMNS, Block, DenseBlock
from fastapprox.design.curvature import Gram
from fastapprox.design.rows import CACHED, Pass, Rows, Sums
from fastapprox.kernels import link
from fastapprox.kernels.draws import FEWEST, add_losses
from fastapprox.kernels.families.base import Family
from fastapprox.kernels.families.softmax import softmax_terms
from fastapprox.kernels.link import NOTHING, NOWHERE
from fastapprox.kernels.runtime.jit import frozen


class Responses(NamedTuple):
    """Per-row values. ``y`` is a class, a count or a share of trials, and ``mass`` its weight."""

    y: PerRow
    mass: PerRow | None = None
    offset: PerRow | None = None


def _given(vector: Array | None) -> Array:
    return NOTHING if vector is None else vector


def weighted(values: Array, mass: Array | None) -> Array:
    """Values (last axis) times mass; a row of no mass gives 0 even if its value overflowed."""
    return values if mass is None else np.where(mass > 0, values, 0.0) * mass


class Terms(ABC):
    """What each row adds to the loss. It holds no data, so it is cheap to send to workers."""

    predictors: int = 1
    tau_shape: tuple[int, ...] = ()
    entries: int = CACHED  # in the best block for `at_point`

    @abstractmethod
    def at_point(
        self, block: Block, bias: Array, slopes: Array, gradient: Array, tau: bool, *data: Any
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and, if asked, each row's curvature."""

    @abstractmethod
    def at_draws(self, eta: Array, loss: Array, data: Responses) -> None:
        """Add each draw's loss, and overwrite ``eta`` (draws × predictors, n) with its slopes."""


@dataclass(frozen=True)
class Pointwise(Terms):
    """One linear predictor."""

    family: Family
    entries = 16 * CACHED  # the kernel keeps its own rows in cache

    def at_point(
        self, block: Block, bias: Array, slopes: Array, gradient: Array, tau: bool, *data: Any
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and, if asked, each row's curvature."""
        y, mass, offset = data
        curvature = np.empty(len(y)) if tau else NOWHERE
        point = bias[0], frozen(slopes[:, 0]), self.family.link.address
        loss = block.loss_gradient(
            *point, y, _given(mass), _given(offset), gradient[:, 0], curvature
        )
        return loss, curvature

    def at_draws(self, eta: Array, loss: Array, data: Responses) -> None:
        """Add each draw's loss, and overwrite ``eta`` (draws, n) with its slopes."""
        address = self.family.link.address
        link.at_draws(address, eta, data.y, _given(data.mass), _given(data.offset), loss)


class Smoothed(Pointwise):
    """The expected loss when each row's predictor has a variance, given after its responses."""

    entries = 2 * CACHED

    def at_point(
        self, block: Block, bias: Array, slopes: Array, gradient: Array, tau: bool, *data: Any
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and each row's curvature."""
        y, mass, offset, variance = data
        eta = predictor(block, bias, slopes, offset)
        with np.errstate(over="ignore", invalid="ignore"):
            loss, slope, curvature = weighted(self.family.expected(eta, variance, y), mass)
            block.add_transposed(slope[:, None], gradient)
            return float(loss.sum()), curvature


def predictor(block: Block, bias: Array, slopes: Array, offset: Array | None) -> Array:
    """One linear predictor for each row of a block."""
    eta = block.times(bias, slopes)[:, 0]
    return eta if offset is None else eta + offset


class Multinomial(Terms):
    """A linear predictor for each class after the first."""

    def __init__(self, classes: int) -> None:
        self.predictors, self.tau_shape = classes - 1, (classes,)

    def at_point(
        self, block: Block, bias: Array, slopes: Array, gradient: Array, tau: bool, *data: Any
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and each row's weighted probabilities."""
        loss, responses = np.zeros(1), Responses(*data)
        shares = block.through(bias, slopes, lambda e: self.at_draws(e, loss, responses), gradient)
        return float(loss[0]), shares.T

    def at_draws(self, eta: Array, loss: Array, data: Responses) -> Any:
        """Add each draw's loss, and overwrite ``eta`` (draws × predictors, n) with its slopes."""
        n = len(data.y)
        mass = frozen(np.ones(n)) if data.mass is None else data.mass
        shares = np.empty((self.predictors + 1, n))
        softmax_terms(eta.reshape(-1, self.predictors, n), data.y, mass, loss, shares)
        return shares


class Evaluation(NamedTuple):
    """The loss and its gradient; if asked, per-row curvature and the Hessian's lower triangle.

    ``mass`` comes with the Hessian: the rows' summed curvature.
    """

    loss: float
    gradient: Array
    tau: PerRow | None
    hessian: Array | None
    mass: float


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Minus the log likelihood, less ``constant``.

    Attributes
    ----------
    rows : Rows
    terms : Terms
    data : Responses
    total : float
        The rows' summed mass.
    share : ndarray
        The weighted mean of ``y``; with more than two classes, each one's share.
    frequencies, trials : per-row values or None
        The two factors of a row's mass.
    constants : callable or None
        From ``y`` and ``trials``, the part of one observation's loss that ``constant`` sums.
    variances : tuple
        For `Smoothed` terms, the rows' variances.
    """

    rows: Rows
    terms: Terms
    data: Responses
    total: float
    share: Array
    constant: float = 0.0
    frequencies: PerRow | None = None
    trials: PerRow | None = None
    constants: Callable[..., Array] | None = None
    variances: tuple[PerRow, ...] = ()

    @property
    def family(self) -> Family:
        """The family of a likelihood with one linear predictor."""
        assert isinstance(self.terms, Pointwise)
        return self.terms.family

    def smoothed(self, variances: PerRow) -> "Likelihood":
        """The expectation over linear predictors that have these variances."""
        return replace(self, terms=Smoothed(self.family), variances=(variances,))

    def evaluate(self, theta: Array, keep_tau: bool = False, dtype: Any = None) -> Evaluation:
        """One pass. With a ``dtype`` to multiply in, it builds the Hessian too."""
        rows, terms, m = self.rows, self.terms, self.terms.predictors
        bias, slopes = rows.inward(theta, m)
        shape, gram = (rows.d + 1, m), dtype and Gram(rows.d, m, dtype)
        wanted = keep_tau or bool(gram)

        def step(total: Sums, block: Block, *data: Any) -> Array:
            loss, tau = terms.at_point(block, bias, slopes, total[1], wanted, *data)
            total[0] += loss
            if gram and loss < np.inf:
                gram.add(total[2], block, tau)
            return tau

        def zero() -> Sums:
            return Sums([0.0, np.zeros(shape), gram.zero() if gram else 0.0])

        plain = {"entries": terms.entries, "cost": m, "total_size": shape[0] * m}
        sizing = gram.sizing(rows) if gram else plain
        work = Pass(step, zero, terms.tau_shape if keep_tau else None, **sizing)
        (loss, gradient, sums), tau = rows.scan(work, *self.data, *self.variances)
        mass = float(sums[0, 0, 0]) if gram else 0.0
        hessian = gram.matrix(sums, rows) if gram else None
        return Evaluation(loss, rows.outward(gradient, m)[:, 0], tau, hessian, mass)

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws`` and, if asked, its gradient there."""
        rows, terms, count = self.rows, self.terms, len(draws)
        bias, slopes = rows.inward(draws.reshape(-1, rows.p).T)
        shape = rows.d + 1, len(bias)
        tiled = count >= FEWEST and rows.d <= TILED_COLUMNS and not rows.sparse
        family = self.family if tiled and isinstance(terms, Pointwise) else None

        def step(total: Sums, block: Block, *data: Any) -> None:
            part, out = Responses(*data), total[1] if gradient else None
            if family and isinstance(block, DenseBlock):
                given = family.link.address, part.y, _given(part.mass), _given(part.offset)
                add_losses(block.X, block.centre, bias, slopes, given, total[0], out)
            else:
                block.through(bias, slopes, lambda eta: terms.at_draws(eta, total[0], part), out)

        work = Pass(
            step,
            lambda: Sums([np.zeros(count), np.zeros(shape) if gradient else 0.0]),
            cost=1 + len(bias) / 4,
            total_size=gradient * shape[0] * shape[1],
            # Smaller blocks lose more to the GIL than they gain from the cache.
            entries=terms.entries if family else 2 * CACHED,
            least_rows=128,
            extra=len(bias),
        )
        loss, sums = rows.scan(work, *self.data)[0]
        return loss, rows.outward(sums).T.reshape(draws.shape) if gradient else None

    def intercepts(self) -> Array:
        """Intercepts that fit the responses roughly, with no slopes."""
        if isinstance(self.terms, Multinomial):
            logs = np.log(self.share + 0.5 / self.total)
            return logs[1:] - logs[0]
        family, (_, mass, offset) = self.family, self.data
        level = family.predictor_for(float(self.share[0]), self.total)
        if offset is None:
            return np.array([level])
        # Whether an offset's mean, its largest value or neither matters depends on the family.
        mean = self.rows.sum(lambda o, w: weighted(o, w).sum(), offset, mass) / self.total
        levels = level - np.array([0, mean, self.rows.max(lambda o: o, offset)])

        def losses(y: Array, mass: Array | None, offset: Array) -> Array:
            return np.array([weighted(family.terms(offset + a, y)[0], mass).sum() for a in levels])

        with np.errstate(over="ignore", invalid="ignore"):
            return levels[[np.nan_to_num(self.rows.sum(losses, *self.data), nan=np.inf).argmin()]]
