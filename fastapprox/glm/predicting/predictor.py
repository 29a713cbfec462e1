"""Predictions from a regression's posterior."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._later import on_use
from fastapprox._types import Array
from fastapprox.design.touched import Touched
from fastapprox.gaussian.distribution import Distribution
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.projection import project_mean
from fastapprox.gaussian.scores import Scored
from fastapprox.gaussian.student import Tails
from fastapprox.glm.building.constant_columns import NO_COLUMNS, ConstantColumns
from fastapprox.glm.building.groups import NewLevel
from fastapprox.glm.building.uninformed import ALL_INFORMED, Uninformed
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.glm.predicting.moments import paired_moments, row_moments, score_moments
from fastapprox.glm.predicting.new_rows import NewRows
from fastapprox.glm.predicting.population import Population, over_populations
from fastapprox.glm.predicting.reading import RowReader, refuse_dask
from fastapprox.glm.updating.drift import Drift
from fastapprox.glm.updating.first_prior import with_levels
from fastapprox.glm.updating.given_sds import GivenSds
from fastapprox.glm.updating.pooling import RowMoments
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.model import Predictor
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.inference.row_arguments import RowArguments
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.first import FirstPrior
from fastapprox.tabular.encoding import Encoding

_HELD = 2**22  # values in the covariances of the rows that are predicted at once


@immutable(eq=False)
class RegressionPredictor(RowReader):
    """What a regression needs to turn new rows into predictions.

    Attributes
    ----------
    family : Family
    width : int
        Columns of X.
    intercept : bool
    encoding : Encoding or None
    offset : str or None
        The column that held the offset.
    unnamed_offset : bool
        Whether the offset was given as numbers instead, which new rows do not bring along.
    unseen : tuple of NewLevel
        For each group term, the prior of a new level; empty if a plain Gaussian was the prior.
    constants : ConstantColumns
        The columns whose prior awaits a scale from a later batch.
    freedom : float or None
        The residual degrees of freedom, if the covariance is that at an estimated noise sd.
    student : Student, Satterthwaite or None
        The t for which the coefficients' distribution stands.
    arguments : RowArguments
    uninformed : Uninformed
    given_sds : GivenSds or None
        What an update needs to go on learning the group sds.
    moments : RowMoments or None
        Of all the rows so far, if a linear update pooled them.
    drift : Drift or None
        How far an update is from where the earlier rows entered its Gaussian.
    touched : Touched or None
        Where its columns are among the user's, if the model left out empty ones.
    weight : float
        The summed frequencies times trials of its chain's rows; zero in a file that does not say.
    typical_offset : float or None
        Those rows'; see `Family.typical_offset`. None in a file that does not say.
    """

    noun = "coefficient"
    linearised = True

    family: Family
    width: int
    intercept: bool
    encoding: Encoding | None
    offset: str | None
    unnamed_offset: bool
    unseen: on_use[tuple[NewLevel, ...]] = on_use()
    constants: ConstantColumns = NO_COLUMNS
    freedom: float | None = None
    student: Tails | None = None
    arguments: RowArguments = Predictor.arguments
    uninformed: Uninformed = ALL_INFORMED
    given_sds: on_use[GivenSds | None] = on_use(None)
    moments: RowMoments | None = None
    drift: Drift | None = None
    touched: Touched | None = None
    weight: float = 0.0
    typical_offset: float | None = None

    @property
    def model_name(self) -> str:  # type: ignore[override]
        """That of the model's class."""
        return self.family.name

    @property
    def ratio_name(self) -> str:  # type: ignore[override]
        """What the exponential of a coefficient is called."""
        return self.family.ratio_name

    @property
    def ratio_remarks(self) -> tuple[str, ...]:  # type: ignore[override]
        """What a reader of such exponentials should know."""
        return self.family.ratio_remarks

    @property
    def against_first(self) -> bool:  # type: ignore[override]
        """Whether each linear predictor compares a class with the first."""
        return bool(self.family.predictor_shape)

    @property
    def leading(self) -> int:
        """How many of one linear predictor's coefficients come before those of X's columns."""
        return int(self.intercept)

    @property
    def dispersion_name(self) -> str | None:
        """The hyperparameter that updates go on learning, if there is one."""
        return self.family.noise.parameter

    def first_gaussian(self, first: FirstPrior) -> Gaussian:
        """A first prior, with the group levels that have come since."""
        p = self.width + self.leading
        return with_levels(first, self.groups, self.unseen, p, self.predictors)

    def linear_predictor(
        self, q: Gaussian, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the linear predictor."""
        shape = *self.family.predictor_shape, 2

        def finish(mean: Array, variance: Array) -> Array:
            variance = variance if variance.ndim == 1 else variance.diagonal(0, 1, 2)
            return np.stack([mean, np.sqrt(variance)], -1).reshape(len(mean), *shape)

        both = self._apply(q, X, offset, groups, finish, shape)
        return both[..., 0], both[..., 1]

    def predict(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """Posterior predictive mean."""
        family = self.family
        return self._apply(q, X, offset, groups, family.predict, family.mean_shape, scores=True)

    def mutual_information(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """For a softmax, that of each row's class and the coefficients."""
        family: Any = self.family
        return self._apply(q, X, offset, groups, family.information, (), scores=True)

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any, groups: str) -> Array:
        """Credible interval of the response's mean."""
        band = partial(self.family.band, level=level)
        return self._apply(q, X, offset, groups, band, (*self.family.mean_shape, 2))

    def cases(self, q: Distribution, X: Any, offset: Any, groups: str) -> Cases:
        """Rows in memory, ready to be evaluated at draws."""
        refuse_dask(X)
        return self._cases(q, self._read(X, self._offset(X, offset), groups))

    def population_cases(
        self, q: Distribution, X: Any, offset: Any, averaged: Sequence[int]
    ) -> Cases:
        """As `cases`, with E[y] averaged over the populations of these group terms' levels."""
        refuse_dask(X)
        groups = "new" if len(averaged) == len(self.groups) else "fitted"
        new = self._read(X, self._offset(X, offset), groups, averaged)
        p = self.width + self.leading
        blocks = {term.label: block for term, block in group_blocks(self.groups, p)}
        labels = {self.groups[k].label for k in averaged}
        populations = []
        for rows in new.levels:
            if rows.term.label in labels:
                positions = [blocks[rows.term.label] + first for first in range(0, q.dim, p)]
                populations.append(Population(rows, np.vstack(positions)))
        others = tuple(rows for rows in new.levels if rows.term.label not in labels)
        cases = self._cases(q, new._replace(levels=others))
        return over_populations(cases, self.family, populations, not isinstance(q, Gaussian))

    def over_cases(
        self, compute: Callable[[Cases], Array], q: Distribution, X: Any, offset: Any, groups: str
    ) -> Any:
        """Values for each row, lazily if ``X`` is a Dask collection."""
        return self._over(lambda new: compute(self._cases(q, new)), X, offset, groups)

    def over_mean_cases(
        self, compute: Callable[[Cases], Array], q: Distribution, X: Any, offset: Any, groups: str
    ) -> Any:
        """Under a log link, a new level has the average covariance, as for a Gaussian posterior.

        The mean of exp(sd² / 2) is infinite, so over draws of the sd a few would carry it.
        """

        def cases(new: NewRows) -> Cases:
            is_log = isinstance(self.family, LogLink)
            return self._cases(q, new.averaged_under_log() if is_log else new)

        return self._over(lambda new: compute(cases(new)), X, offset, groups)

    def _cases(self, q: Any, new: NewRows) -> Cases:
        family = self.family

        def outputs(parameters: Parameters) -> Callable[[slice], Array]:
            if parameters.at_mean and not new.levels:
                at: Callable[[slice], Array] = partial(self._at_mean, q, new)
            else:
                at = new.at_draws(self.intercept, q._centring, family.predictors, parameters)
            return at if family.predictor_shape else lambda part: at(part)[:, 0]

        def moments() -> tuple[Array, Array]:
            mean, variance = self._moments(q, new)
            return mean, np.sqrt(variance)

        return Cases(
            new.rows.n,
            family.mean_shape,
            outputs,
            moments,
            family.means,
            family.noise,
            family.dispersion,
        )

    def _at_mean(self, q: Distribution, new: NewRows, part: slice) -> Array:
        """As `NewRows.at_draws` gives, with no trip through all columns for a few sparse rows."""
        new = new.take(part)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = project_mean(q, new.rows, self.intercept, self.predictors)
        return new.completed(mean, mean)[0].reshape(new.rows.n, self.predictors, 1)

    def _apply(
        self,
        q: Gaussian,
        X: Any,
        offset: Any,
        groups: str,
        finish: Callable[..., Array],
        shape: tuple[int, ...],
        scores: bool = False,
    ) -> Any:
        """``finish(mean, variance)`` of each row's linear predictor.

        With ``scores``, it takes the variances of all classes' scores where those are independent.
        """
        scores = scores and self.predictors > 1 and isinstance(q._form, Scored)
        step = max(1, _HELD // self.predictors ** (1 if scores else 2))
        sizes = self.intercept, self.predictors
        moments = partial(score_moments, q, *sizes) if scores else partial(self._moments, q)

        def compute(new: NewRows) -> Array:
            if 0 < new.rows.n <= step:
                return finish(*moments(new))
            out = np.empty((new.rows.n, *shape))
            with using_threads():
                in_bulk = None if scores else paired_moments(q, *sizes, len(out))
                for part in tiles(len(out), step=step):
                    out[part] = finish(*(in_bulk or moments)(new.take(part)))
            return out

        return self._over(compute, X, offset, groups)

    def _moments(self, q: Gaussian, new: NewRows) -> tuple[Array, Array]:
        return row_moments(q, new, self.intercept, self.predictors, bool(self.groups))
