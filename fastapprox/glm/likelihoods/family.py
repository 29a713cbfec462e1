"""What a regression's likelihood must supply. Each family is one file in ``families/``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Rows
from fastapprox.inference.noise import Noise
from fastapprox.kernels.link import NOTHING

FAMILIES: dict[str, type["Family"]] = {}  # by the name that saved files hold
# From a function of the offsets to its weighted mean over some rows.
OffsetAverage = Callable[[Callable[[Array], Array]], float]


class Responses(NamedTuple):
    """Per-row values, as kernels take them.

    ``y`` is a class, a number or a share of trials. If the family has further values for each row,
    ``y`` is a matrix that has them after that first column. A weight is a frequency times trials.
    """

    y: PerRow
    weight: PerRow | None = None
    offset: PerRow | None = None

    @property
    def arrays(self) -> tuple[Array, ...]:
        """With an empty array for what is absent, and ``y`` flat."""
        y, weight, offset = self
        return (
            y if y.ndim == 1 else y.ravel(),
            NOTHING if weight is None else weight,
            NOTHING if offset is None else offset,
        )


def offset_average(rows: Rows, data: Responses, total: float) -> OffsetAverage:
    """Over these rows, which have offsets and the summed weight ``total``."""

    def average(function: Callable[[Array], Array]) -> float:
        summed = rows.sum(lambda o, w: weighted(function(o), w).sum(), data.offset, data.weight)
        return float(summed) / total

    return average


def response_column(y: PerRow) -> PerRow:
    """The responses, without any further values for each row."""
    return y if y.ndim == 1 else y[:, 0]


class LeftOut(NamedTuple):
    """Per-row values for leave-one-out cross-validation.

    Attributes
    ----------
    without, within : ndarray
        Log predictive densities, less their constants.
    leverage : ndarray
        The share of the linear predictor's precision that the observation supplies.
    slope : ndarray of shape (n, predictors)
        The site's slope at the posterior mean.
    """

    without: Array
    within: Array
    leverage: Array
    slope: Array


def weighted(values: Array, weight: Array | None) -> Array:
    """Values (last axis) times weights; a row of no weight gives 0 even if its value overflowed."""
    return values if weight is None else np.where(weight > 0, values, 0.0) * weight


class Family(ABC):
    """What each row adds to the loss. It holds no data, so it is cheap to send to workers.

    A row's linear predictors have a ``mean`` and a ``variance`` of shapes (n,) and (n,); if there
    are m of them, (n, m) and (n, m, m).

    Attributes
    ----------
    name : str
        That of its model's class.
    prior_caps : tuple
        Limits on the default prior's sd of a scaled slope, and of the linear predictor.
    crowded : tuple
        The numbers of slopes between which the default prior comes to learn its scale. A common
        scale shrinks a lone large slope too far, so that should wait until a fixed one does worse.
        With classes it soon does, since chance nearly separates them and inflates every slope.
    ratio_name : str
        What the exponential of a coefficient is called.
    ratio_remarks : tuple of str
        What a reader of such exponentials should know.
    noise : Noise
        How y scatters around E[y].
    dispersion : float or None
        The value of the noise's parameter, for a fit that did not learn it.
    convex : bool
        Whether the loss is convex in the linear predictor. If not, a row's curvature may be
        negative, which only Laplace's method, with a full or diagonal form, allows for.
    quadratic : bool
        Whether the loss is quadratic in the linear predictor, so that Laplace's method is exact.
    averages_exactly : bool
        Whether the error of `on_average` is too small to count.
    predictors : int
        Linear predictors for each row.
    predictor_shape, mean_shape, tau_shape : tuple
        For one row: the linear predictors as users see them, E[y], and the curvature.
    block_entries : int
        In the best block for `at_point`.
    """

    name: ClassVar[str]
    prior_caps: ClassVar[tuple[float, float]] = 2.5, 10.0
    crowded: ClassVar[tuple[int, int]] = 10, 40
    ratio_name: ClassVar[str] = "exp(mean)"
    ratio_remarks: ClassVar[tuple[str, ...]] = ()
    noise: ClassVar[Noise]
    dispersion: float | None = None
    convex: ClassVar[bool] = True
    quadratic: ClassVar[bool] = False
    averages_exactly: ClassVar[bool] = True
    predictors: int = 1
    predictor_shape: tuple[int, ...] = ()
    mean_shape: tuple[int, ...] = ()
    tau_shape: tuple[int, ...] = ()
    block_entries: ClassVar[int] = CACHED

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES.setdefault(cls.name, cls)  # variants that predict alike share a name

    @property
    def loss_scale(self) -> float:
        """The factor that the noise's size puts on the loss of an average row."""
        return 1.0

    @classmethod
    def with_predictors(cls, predictors: int) -> "Family":
        """The family of this name that has so many linear predictors."""
        return cls()

    def prefixes(self, classes: Array | None) -> tuple[str, ...]:
        """For each linear predictor, what its coefficients' names begin with."""
        return ("",)

    def units(self, rows: Rows, data: Responses, share: Array, total: float) -> tuple[float, float]:
        """The linear predictor's typical value and spread, in which default priors are stated."""
        return 0.0, 1.0

    def spread(self, rows: Rows, data: Responses, total: float, about: float) -> float:
        """The responses' root mean square distance from a linear predictor that has their unit."""
        return 0.0

    def indispensable(self, y: Array) -> Array:
        """The positions of the rows that no sample may lack."""
        return np.arange(0)

    def log_jacobian(self, rows: Rows, data: Responses, theta: Array) -> float:
        """The log of a factor that integrals have, but that the search for a mode leaves out."""
        return 0.0

    @abstractmethod
    def tally(self, y: Array, weight: Array | None) -> Array:
        """The weighted sum of ``y``; with several linear predictors, each class's weight."""

    @abstractmethod
    def intercepts(self, rows: Rows, data: Responses, share: Array, total: float) -> Array:
        """Intercepts that roughly fit the responses, whose `tally` is ``share`` of ``total``."""

    @abstractmethod
    def at_point(
        self, block: Block, bias: Array, slopes: Array, data: Responses, gradient: Array, tau: bool
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and, if asked, each row's curvature."""

    @abstractmethod
    def on_average(
        self, block: Block, eta: Array, variance: Array, data: Responses, gradient: Array
    ) -> tuple[float, Array]:
        """As `at_point`, but expected over Gaussian linear predictors; see `site_variances`."""

    def typical_offset(self, average: OffsetAverage) -> float:
        """The one offset that best stands for those of many rows."""
        return average(np.asarray)

    def on_points(self, level: int, seed: int) -> "Family":
        """The family that averages on another set of points, four times as many at each level."""
        return self

    @abstractmethod
    def at_draws(
        self, block: Block, bias: Array, slopes: Array, data: Responses, loss: Array, gradient: Any
    ) -> None:
        """Add to each draw's ``loss``, and to its ``gradient`` unless that is None."""

    @abstractmethod
    def curvature_slope(self, mean: Array, variance: Array, data: Responses) -> Array:
        """The gradient in each row's linear predictors of tr(curvature × variance), (n, m)."""

    def means(self, eta: Array) -> Array:
        """E[y] at draws of the linear predictors, which are on the last axis."""
        return self.response(eta)

    @abstractmethod
    def response(self, eta: Array) -> Array:
        """The inverse of the link. Several linear predictors are on the second axis."""

    @abstractmethod
    def losses(self, eta: Array, y: Array) -> Array:
        """One trial's loss, less its constant, at linear predictors (n, m, draws): (n, draws)."""

    @abstractmethod
    def predict(self, mean: Array, variance: Array) -> Array:
        """E[y] over Gaussian linear predictors."""

    @abstractmethod
    def band(self, mean: Array, variance: Array, level: float) -> Array:
        """A central interval for E[y], on a last axis of 2."""

    @abstractmethod
    def left_out(
        self, method: str, mean: Array, variance: Array, y: Array, trials: Array, part: Array
    ) -> LeftOut:
        """Divide out each row's site, of which the posterior holds ``part``: 1, or its weight."""


def linear_predictor(block: Block, bias: Array, slopes: Array, offset: Array | None) -> Array:
    """For each row of a block: of shape (n,), or (n, m) if there are several."""
    eta = block.times(bias, slopes)
    return eta if len(bias) > 1 else eta[:, 0] if offset is None else eta[:, 0] + offset
