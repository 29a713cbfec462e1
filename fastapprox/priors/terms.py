"""The terms of a prior. Each is a Gaussian on one block of coefficients, given its hyperparameters.

By Fisher's identity, the evidence's gradient in a hyperparameter is the posterior mean of the log
prior's. So a term needs only the first two moments of its own block to give its `Score`.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.exchangeable import uncoupled, uncoupling_root
from fastapprox.gaussian.form import Form, Precision
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.hyperparameters import Hyperparameter, joined_scores
from fastapprox.priors.level_covariance import LevelCovariance


@dataclass(frozen=True, eq=False)
class Moments:
    """A posterior's moments, as the terms see them: in one linear predictor's coefficients.

    Attributes
    ----------
    mean : ndarray
    form : Form
    corrected : ndarray
        What stands for one of the two means in a second moment. For VI and EP it is the mean.
        Laplace's evidence also has a determinant, with a gradient g in the mode. A change dQ in
        the prior's precision moves the mode m by -Σ dQ m, and so the evidence's gradient is
        -½ mᵀ dQ (m - 2 Σ g), besides the traces. That last factor is the corrected mean.
    predictors, rows : int
    """

    mean: Array
    form: Form
    corrected: Array
    predictors: int
    rows: int

    @cached
    def squares(self) -> Array:
        """Each coefficient's squared mean, averaged over the uncoupled linear predictors."""
        m = self.predictors
        return (self.corrected * uncoupled(self.mean, m)).reshape(m, -1).sum(0) / m

    @cached
    def variances(self) -> Array:
        """Each coefficient's variance, averaged likewise."""
        m = self.predictors
        variances = self.form.variances()
        if m == 1:
            return variances
        return 2 * (variances.reshape(m, -1).sum(0) - self.form.summed_variances(m) / (m + 1)) / m

    def means(self, at: Array) -> Array:
        """These coefficients' means, as rows that `mean_squares` takes after any linear map."""
        m = self.predictors
        return np.append(self.corrected, uncoupled(self.mean, m)).reshape(2 * m, -1)[:, at].T

    def mean_squares(self, means: Array) -> Array:
        """As `squares`, for each row of ``means``."""
        return np.vecdot(*np.hsplit(means, 2)) / self.predictors

    def covariance_times(self, at: Array, V: Array) -> Array:
        """These coefficients' covariance, averaged likewise, times V."""
        m = self.predictors
        whole = np.zeros((len(self.mean) // m, V.shape[1]))
        whole[at] = V
        root = uncoupling_root(m)
        solved = self.form.solve(np.kron(root, whole)).reshape(m, len(whole), m, -1)
        return np.einsum("ak,apkr->pr", root, solved)[at] / m

    def covariances(self, i: Array, j: Array) -> Array:
        """Those between the coefficients at ``i`` and at ``j``, averaged likewise."""
        m = self.predictors
        firsts = np.arange(0, len(self.mean), len(self.mean) // m)[:, None]
        rows, columns = np.broadcast_arrays((firsts + i)[:, None], firsts + j)
        entries = self.form.entries(rows.ravel(), columns.ravel()).reshape(rows.shape)
        return uncoupled(entries, m).trace() / m


@dataclass(frozen=True, eq=False)
class PriorTerm:
    """A Gaussian on the coefficients at ``positions``, with ``values`` for its hyperparameters."""

    positions: Array
    hyperparameters: tuple[Hyperparameter, ...] = field(default=(), init=False)

    @property
    def means(self) -> Array | float:
        """Its coefficients' means."""
        return 0.0

    @property
    def level_covariance(self) -> LevelCovariance | None:
        """If its coefficients are level after level of effects, the covariance that each has.

        The sampler and the compiled fit ask for it.
        """
        return None

    @property
    def is_group_term(self) -> bool:
        """Whether its levels are those of a factor, so that each row belongs to one."""
        return False

    @property
    def is_mixed(self) -> bool:
        """Whether it learns the sds of combinations of coefficients, which no mean field tells."""
        return False

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds; infinite where it is flat. A term has these or a `precision`."""
        precision = self.precision(values)
        assert precision is not None
        return np.sqrt(precision.variances())

    def precision(self, values: Array) -> Precision | None:
        """Its precision; None if its coefficients are independent."""
        return None

    def taken(self, positions: Array, own: Array) -> "PriorTerm":
        """With its coefficients ``own`` at ``positions``. Only independent ones may be repeated."""
        return replace(self, positions=positions)

    def score(self, values: Array, moments: Moments) -> Score:
        """The evidence's dependence on its hyperparameters."""
        return joined_scores(())

    def natural(self, values: Array) -> Array:
        """Hyperparameters (last axis) on the scale that users see."""
        return np.exp(values)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        return np.log(natural)


@dataclass(frozen=True, eq=False)
class Fixed(PriorTerm):
    """Independent coefficients with known means and sds."""

    mean: Array
    sd: Array

    @property
    def means(self) -> Array:
        """Its coefficients' means."""
        return self.mean

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds; infinite where it is flat."""
        return self.sd

    def taken(self, positions: Array, own: Array) -> "Fixed":
        """With its coefficients ``own`` at ``positions``."""
        return Fixed(positions, self.mean[own], self.sd[own])
