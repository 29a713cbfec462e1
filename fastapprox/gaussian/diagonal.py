"""The diagonal form."""

import numpy as np

from fastapprox._cached import cached
from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.design import variances
from fastapprox.design.pattern import Entries
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.form import Precision, Rooted, scaled


@immutable(eq=False)
class Diagonal(Rooted):
    """Independent coefficients. In a prior, an infinite sd means flat."""

    name = "diagonal"
    remarks = (
        'The sds are too small where columns or parameters correlate: covariance="diagonal" treats '
        "them as independent.",
    )
    independent = True

    sd: Array

    @property
    def scale(self) -> Array:
        """The sds."""
        return self.sd

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.sd)

    @cached
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        return -2 * float(np.log(self.sd[self.sd < np.inf]).sum())

    @cached
    def _precision(self) -> Array:
        return 1 / self.sd**2

    def times(self, V: Array) -> Array:
        """P V."""
        return scaled(self._precision, V)

    def block(self, positions: Array) -> Array:
        """These rows and columns of P."""
        size = len(positions)
        block = np.zeros(size * size)
        block[:: size + 1] = self.sd[positions] ** -2
        return block.reshape(size, size)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self.sd**2

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._precision

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], for arrays of indices."""
        return self.sd[i] ** 2 * (i == j)

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``."""
        out.flat[:: self.dim + 1] += self._precision

    def sparse(self) -> Entries:
        """P's diagonal."""
        own = np.arange(self.dim)
        return Entries(own, own, self._precision)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return rng.standard_normal((self.dim, k)) / self.sd[:, None]

    def blended(self, prior: Precision, keep: float) -> tuple["Diagonal", Precision]:
        """The form of keep P + (1 - keep) times the prior's diagonal, and that diagonal."""
        diagonal = np.maximum(prior.precision_diagonal(), 1e-300)
        sd = (keep * self._precision + (1 - keep) * diagonal) ** -0.5
        return Diagonal(sd), Diagonal(diagonal**-0.5)

    def color(self, E: Array) -> Array:
        """R E."""
        return scaled(self.sd, E)

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        return self.color(V)

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row."""
        return variances.by_diagonal(rows, self.variances(), predictors)
