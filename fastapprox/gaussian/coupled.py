"""The softmax prior, for a linear predictor whose coefficients correlate."""

from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.exchangeable import coupling, mixed, uncoupled, uncoupling_root
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.split import Split


@dataclass(frozen=True, eq=False)
class Coupled(Precision):
    """Σ = coupling ⊗ Σ₁, where ``one`` is the precision for one linear predictor."""

    one: Precision
    predictors: int

    @cached
    def _inverse(self) -> Array:
        return np.linalg.inv(coupling(self.predictors))

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.predictors * self.one.dim

    @cached
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        proper = int(np.count_nonzero(self.one.variances() < np.inf))
        between = float(np.linalg.slogdet(self._inverse)[1])
        return self.predictors * self.one.log_det + proper * between

    def times(self, V: Array) -> Array:
        """P V."""
        side_by_side = V.reshape(self.predictors, self.one.dim, -1).swapaxes(0, 1)
        products = self.one.times(side_by_side.reshape(self.one.dim, -1))
        stacked = products.reshape(side_by_side.shape).swapaxes(0, 1).reshape(V.shape)
        return uncoupled(stacked, self.predictors)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return np.tile(self.one.variances(), self.predictors)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._inverse[0, 0] * np.tile(self.one.precision_diagonal(), self.predictors)

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held."""
        each = self._inverse[0, 0] * self.one.class_precisions(1, axes)[0]
        return np.tile(each, (predictors + 1, 1))

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        return predictors * self.one.pooled(1)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        apart = np.vstack([self.one.noise(rng, k) for _ in range(self.predictors)])
        return mixed(uncoupling_root(self.predictors), apart)

    def sparse(self) -> Entries | None:
        """P's lower triangle."""
        lower = self.one.sparse()
        return None if lower is None else coupled_entries(lower, self.one.dim, self.predictors)

    def split(self, *shifts: Array | None) -> Split | None:
        """From that of one linear predictor, whose last term must have no part in the intercept."""
        if (one := self.one.split()) is None:
            return None
        root = uncoupling_root(self.predictors)
        entries = coupled_entries(one.entries, self.one.dim, self.predictors)
        sheared = Split.plain(entries, np.kron(root, one.thin)).sheared(*shifts)
        weights = np.tile(one.weights, self.predictors)
        return sheared and sheared.plus(np.kron(root, one.outside), weights)


def coupled_entries(lower: Entries, size: int, predictors: int) -> Entries:
    """The lower triangle of coupling⁻¹ ⊗ P₁, from that of P₁, which has ``size`` rows."""
    inverse = np.linalg.inv(coupling(predictors))
    off = lower.i != lower.j
    upper = Entries(lower.j[off], lower.i[off], lower.values[off])
    parts = []
    for a, b in zip(*np.tril_indices(predictors), strict=True):
        # A block below the diagonal holds both triangles of P₁.
        for i, j, values in [lower] if a == b else [lower, upper]:
            parts.append((i + a * size, j + b * size, values * inverse[a, b]))
    return Entries(*map(np.concatenate, zip(*parts, strict=True)))
