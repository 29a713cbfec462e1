"""Predictions from a regression's posterior."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastapprox._arguments import check_size, is_dask, is_sparse
from fastapprox._immutable import immutable
from fastapprox._later import on_use
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import (
    check_indexes,
    is_encoded_lazily,
    map_partitions,
    per_row_numbers,
    read_design,
    read_lazily,
    refuse_non_finite,
)
from fastapprox.design.local import LocalRows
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
from fastapprox.glm.predicting.moments import FEW, paired_moments, row_moments, score_moments
from fastapprox.glm.predicting.new_rows import NewLevels, NewRows
from fastapprox.glm.predicting.population import Population, over_populations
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
from fastapprox.tabular import columns as frames
from fastapprox.tabular.encoding import Encoded, Encoding
from fastapprox.tabular.groups import GroupTerm

_NARROW = 256  # columns up to which a few rows of dummies are quicker dense
_HELD = 2**22  # values in the covariances of the rows that are predicted at once
_WIDE = 1000  # columns beyond which a formula's design is given as a sparse matrix


@immutable(eq=False)
class RegressionPredictor(Predictor):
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
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.family.predictors

    @property
    def leading(self) -> int:
        """How many of one linear predictor's coefficients come before those of X's columns."""
        return int(self.intercept)

    @property
    def columns(self) -> Sequence[str] | None:
        """The names of X's columns, if they have any."""
        return self.encoding.names if self.encoding else None

    @property
    def groups(self) -> tuple[GroupTerm, ...]:
        """The group terms."""
        return self.encoding.random if self.encoding else ()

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

    def check_offset_omitted(self) -> None:
        """For a later batch that was given no offset."""
        if self.offset is not None:
            raise ValueError(
                f"prior was fitted with offset={self.offset!r}. Pass that again, or offset=0."
            )
        self._refuse_lost_offset()

    def _refuse_lost_offset(self) -> None:
        if self.unnamed_offset:
            raise ValueError(
                "The model was fitted with an offset, but these rows have none. Pass theirs as "
                "offset=, or offset=0 to mean none."
            )

    def cases(self, q: Distribution, X: Any, offset: Any, groups: str) -> Cases:
        """Rows in memory, ready to be evaluated at draws."""
        _refuse_dask(X)
        return self._cases(q, self._read(X, self._offset(X, offset), groups))

    def population_cases(
        self, q: Distribution, X: Any, offset: Any, averaged: Sequence[int]
    ) -> Cases:
        """As `cases`, with E[y] averaged over the populations of these group terms' levels."""
        _refuse_dask(X)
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

    def design(self, X: Any, groups: str) -> Any:
        """The matrix that takes the coefficients to the linear predictors."""
        from scipy import sparse

        _refuse_dask(X)
        matrix = self._matrix(X, groups).matrix
        m = self.predictors
        refuse_non_finite(LocalRows(read_block(matrix)), self.columns)
        n = matrix.shape[0]
        p = self.width + self.intercept
        ones = np.ones((n, int(self.intercept)))
        several = bool(self.family.predictor_shape)
        dense = isinstance(matrix, np.ndarray)
        if not several and (
            is_sparse(X) or (p > _WIDE and self.encoding and self.encoding.needs_frame)
        ):
            parts = [sparse.csr_array(part) for part in (ones, matrix if dense else matrix.tocsr())]
            return sparse.hstack(parts, format="csr", dtype=np.float64)
        check_size((n, m * m * p), "design", "Pass fewer rows at a time.")
        whole = np.hstack([ones, matrix if dense else matrix.toarray()])
        return (
            (np.eye(m)[:, :, None] * whole[:, None, None]).reshape(n, m, m * p)
            if several
            else whole
        )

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

    def _over(self, compute: Callable[[NewRows], Array], X: Any, offset: Any, groups: str) -> Any:
        offset = self._offset(X, offset)
        if not is_dask(X):
            return compute(self._read(X, offset, groups))
        if self.encoding and is_encoded_lazily(X, self.encoding):
            return map_partitions(
                lambda part, own: compute(self._read(part, own, groups)), X, self.encoding, offset
            )
        matrix, offset = read_lazily(X, self.encoding, offset)
        self._check_width(matrix.shape, X.ndim)
        from fastapprox.design.dask_rows import map_rows

        def task(block: Any, offset: Array | None, first: int) -> Array:
            with using_threads(1):
                return compute(
                    NewRows(LocalRows(read_block(block)), offset, (), self.columns, first)
                )

        return map_rows(task, task(np.empty((0, self.width)), None, 0).shape[1:], matrix, offset)

    def _matrix(self, X: Any, groups: str) -> Encoded:
        few = FEW // (1 + self.width) if self.width < _NARROW and self.predictors == 1 else 0
        encoded = read_design(X, self.encoding, groups, few)
        self._check_width(encoded.matrix.shape, np.ndim(X) if type(X) is np.ndarray else 2)
        return encoded

    def _read(self, X: Any, offset: Any, groups: str, averaged: Sequence[int] = ()) -> NewRows:
        """In the ``averaged`` terms, every row is also listed as having a new level."""
        matrix, unseen, total = self._matrix(X, groups)
        rows = LocalRows(read_block(matrix))
        levels = []
        if offset is not None and rows.n:
            given = per_row_numbers(offset, "offset", rows, signed=True)
            if total is not None and not (self.offset or self.unnamed_offset):
                _refuse_as_replacement(given, total)
            total = given if total is None else total + given
        terms = itertools.zip_longest(self.groups, unseen, self.unseen)
        for k, (term, found, prior) in enumerate(terms):
            if found.new_codes is not None or (k in averaged and rows.n):
                if prior is None:
                    raise ValueError(
                        f"X has a new level of {term.name!r}, for which no prior is known."
                    )
                codes = found.codes
                new = np.ones(rows.n, bool) if k in averaged else codes >= 0
                levels.append(NewLevels(term, prior, codes, found.values * new[:, None]))
        return NewRows(rows, total, tuple(levels), self.columns)

    def _offset(self, X: Any, offset: Any) -> Any:
        if offset is None and self.offset is None:
            self._refuse_lost_offset()
            return None
        if self.family.predictor_shape:
            raise ValueError(f"{self.family.name} has no offset. Leave it out.")
        offset = self.offset if offset is None else offset
        if not isinstance(offset, str):
            check_indexes(X=X, offset=offset)
            return offset
        if is_dask(X) and offset in getattr(X, "columns", ()):
            return X[offset]
        if not frames.is_frame(X):
            raise ValueError(f"The offset is the column {offset!r}, which X lacks. Pass offset=.")
        return frames.column(X, offset, "offset")

    def _check_width(self, shape: tuple[int, ...], ndim: int) -> None:
        if shape[1] != self.width:
            hint = " A 1-D X is one column; for one row, pass X[None, :]." if ndim == 1 else ""
            raise ValueError(f"X has {shape[1]} columns, but the model has {self.width}.{hint}")

    def _moments(self, q: Gaussian, new: NewRows) -> tuple[Array, Array]:
        return row_moments(q, new, self.intercept, self.predictors, bool(self.groups))


def _refuse_as_replacement(given: Array, of_formula: Array) -> None:
    """An offset of zero, or a copy of the formula's, can only be meant to take its place."""
    if of_formula.any() and (not given.any() or np.allclose(given, of_formula)):
        raise ValueError(
            "offset= is added to the formula's offset(...), and does not replace it. Leave it out, "
            "and change that term's column in X: for rates, set the exposure to 1."
        )


def _refuse_dask(X: Any) -> None:
    if is_dask(X):
        raise TypeError("X is a Dask collection. Pass X.compute(), or a sample of its rows.")
