"""What the general methods need of an objective, beyond what every objective offers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.inference.model import Objective, Predictor
from fastapprox.network.perceptron import Normals


@dataclass(frozen=True, eq=False)
class WeightPrior:
    """A Gaussian prior on a network's parameters."""

    mean: Array
    form: Form

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of the precision."""
        return self.form.precision_diagonal()

    def loss_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """Minus the log density at each row of ``theta``, and its gradient."""
        offset = theta - self.mean
        gradient = self.form.times(offset.T).T
        constant = len(self.mean) * LOG_2PI - self.form.log_det
        return 0.5 * ((offset * gradient).sum(axis=-1) + constant), gradient


class Layered(Objective):
    """A sum over rows plus a Gaussian prior, some of whose sds the method is to learn.

    Attributes
    ----------
    n_rows : int
    prior : WeightPrior
    learned : tuple of slice
        Each is a set of parameters with mean 0 and one sd to learn.
    noise : float
        The sd of the observations; 1 where they have none.
    learns_noise : bool
    """

    n_rows: int
    prior: WeightPrior
    learned: tuple[slice, ...]
    noise: float
    learns_noise: bool

    @property
    def sds(self) -> Array:
        """The present value of each learned sd."""
        return self.prior.precisions[[span.start for span in self.learned]] ** -0.5

    @abstractmethod
    def with_sds(self, sds: Sequence[float] | Array, noise: float) -> "Layered":
        """A copy with these learned sds, raised to their floors. A known noise stays as it is."""

    @abstractmethod
    def random_start(self, rng: np.random.Generator) -> Array:
        """Weights that break the symmetry between units."""

    @abstractmethod
    def gauss_newton(self, theta: Array, diagonal: bool) -> Array:
        """The lower triangle of the likelihood's Gauss-Newton matrix, or its diagonal."""

    @abstractmethod
    def spill(self, theta: Array, form: Form) -> float:
        """The training log loss of the linearised predictions, less that of ``theta`` alone."""

    @abstractmethod
    def squared_error(self, theta: Array) -> float:
        """The sum of a regression's squared residuals."""

    @abstractmethod
    def expected_loss(
        self, mean: Array, variance: Array, rows: Array, normal: Normals
    ) -> tuple[float, float]:
        """Unbiased estimates of minus the log likelihood of ``rows``, and their squared error.

        The weights are independent Gaussians, drawn afresh for each row.
        """

    @abstractmethod
    def expected_gradients(
        self, mean: Array, variance: Array, rows: Array, normal: Normals
    ) -> tuple[Array, Array, float]:
        """That loss's gradients in ``mean`` and ``variance``, and the squared error, in float32."""

    @abstractmethod
    def outcome(self, linearised: bool) -> tuple[object, Predictor, tuple[str, ...]]:
        """The prior as used, the predictor, and notes on what was learned."""
