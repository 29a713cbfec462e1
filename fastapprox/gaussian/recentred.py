"""A covariance as seen from other centred coordinates."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import Form, Precision, units
from fastapprox.gaussian.split import Split
from fastapprox.kernels import linalg


@dataclass(frozen=True, eq=False)
class Recentred(Precision):
    """A prior that is held in other coordinates, which ``centring.to_user`` maps to."""

    form: Form
    centring: Centring

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.form.dim

    @property
    def log_det(self) -> float:
        """Log det P, which a shear does not change."""
        return self.form.log_det

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return self.form.log_det_se

    def times(self, V: Array) -> Array:
        """P V."""
        return self.centring.gradient_from_user(self.form.times(self.centring.to_user(V)))

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return variances_in(self.form, Centring().seen_from(self.centring))

    def without_solves(self) -> "Recentred":
        """The form's, in these coordinates."""
        return replace(self, form=cast(Form, self.form.without_solves()))

    @cached
    def _diagonal(self) -> Array:
        assert self.centring.centre is not None
        shift = self.centring.centre
        k = self.centring.intercept_count
        intercepts = self.centring.intercepts(self.dim)
        columns = self.form.times(units(self.dim, intercepts).reshape(self.dim, -1, k).sum(2))
        diagonal = self.form.precision_diagonal().copy()
        for column, own in zip(columns.T, intercepts.reshape(-1, k), strict=True):
            slopes = slice(own[-1] + 1, own[-1] + 1 + len(shift))
            diagonal[slopes] += shift * (shift * column[own].sum() - 2 * column[slopes])
        return diagonal

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._diagonal

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held."""
        if axes is None:
            return super().class_precisions(predictors)
        return self.form.class_precisions(predictors, self.centring.to_user(axes))

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        shear = self.centring.gradient_from_user
        return shear(shear(self.form.pooled(predictors)).T)

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``."""
        own = np.zeros(out.shape)
        self.form.add_precision(own)
        out += self.centring.gradient_from_user(
            self.centring.gradient_from_user(linalg.mirror(own)).T
        )

    def split(self, *shifts: Array | None) -> Split | None:
        """P as sparse entries and a thin factor, in coordinates that ``shifts`` shear."""
        assert self.centring.centre is not None
        return self.form.split(*shifts, -self.centring.centre)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self.centring.gradient_from_user(self.form.noise(rng, k))


def variances_in(form: Form, centring: Centring) -> Array:
    """The diagonal of Σ after ``centring.to_user``."""
    diagonal = form.variances().copy()
    centre = centring.centre
    if centre is None:
        return diagonal
    if centring.intercept_count == 1:
        origin = np.empty(len(centre) + 1)  # minus the row whose columns are all zero, centred
        origin[0] = -1.0
        origin[1:] = centre
        diagonal[:: len(origin)] = form.variances_along(origin)
    else:
        intercepts = centring.intercepts(form.dim)
        root = form.root_of(centring.gradient_from_user(units(form.dim, intercepts)))
        diagonal[intercepts] = np.einsum("ij,ij->j", root, root)
    return diagonal
