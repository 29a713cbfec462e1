"""From a regression's arguments to its objective and its predictor."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_flag, as_vector
from fastapprox._cached import cached
from fastapprox._errors import RowError
from fastapprox._later import Later, changed
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import Design, read_table, read_training
from fastapprox.design.rows import Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.design.touched import Touched
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.columns import centring_for, check_coefficients, checked_columns
from fastapprox.glm.building.constant_columns import NO_COLUMNS, ConstantColumns
from fastapprox.glm.building.narrowing import as_fitted, narrowed
from fastapprox.glm.building.prior import Stated, prior_terms
from fastapprox.glm.building.responses import (
    offset_source,
    read_batch,
    refuse_relative_weights,
    weights_note,
)
from fastapprox.glm.building.uninformed import ALL_INFORMED, Uninformed
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.objective import Regression
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.chain import Link
from fastapprox.glm.updating.update import (
    Update,
    check_can_update,
    check_same_coefficients,
    earlier_predictor,
    update_from,
)
from fastapprox.inference.model import Model, Predictor
from fastapprox.inference.names import Names
from fastapprox.inference.row_arguments import RowArguments
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.tabular.formula_data import FormulaData
from fastapprox.tabular.table import Table

_PER_ROW = "weights", "offset", "trials", "noise_sd"  # the arguments that may name a column


class Construction(Model):
    """The half of a regression model that reads the data. `RegressionModel` adds the fitting.

    A subclass names its family, says how ``y`` is read, and calls `_build` from its constructor.
    """

    _family: ClassVar[type[Family]]
    _objective: Regression
    _predictor: RegressionPredictor
    _link: Link
    _update: Update | None = None
    _kept: PerRow | None = None  # the positions of the rows fitted, if some were dropped
    _order: list[Any] | None = None  # the labels of a formula's ordered response
    _narrow_model: Model | None = None  # the one whose empty columns this one has
    _unnarrowed: tuple[Any, tuple[Any, ...]]  # a blank model, and its arguments with all columns

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        random: str | Iterable[str] = (),
        missing: str = "raise",
        **options: Any,
    ) -> Self:
        """Build the model from a formula and a data frame.

        Parameters
        ----------
        formula : str
            Such as ``"y ~ x + C(site) + (1 + x | clinic)"``; ``- 1`` removes the intercept.
        data : pandas, polars, Arrow or Dask data frame
        random : sequence of str
            Columns whose levels each get an effect, with a learned sd.
        missing : {"raise", "drop"}
            What to do with rows that lack a value that the model needs.
        **options
            The constructor's. ``weights``, ``offset`` and ``trials`` may name columns.

        Returns
        -------
        A model of this class.
        """
        from fastapprox.tabular.formula import columns_in, read_formula

        given: dict[str, Any] = {key: options[key] for key in _PER_ROW if key in options}
        earlier = earlier_predictor(options.get("prior"))
        encoding = earlier.encoding if earlier else None
        data = read_table(data, partial(columns_in, formula, random, given), given)
        read = read_formula(
            formula, data, random=random, missing=missing, columns=given, encoding=encoding
        )
        if options.get("intercept", read.intercept) != read.intercept:
            raise ValueError("intercept contradicts the formula. To have none, end it with - 1.")
        options["intercept"] = read.intercept
        if earlier:
            read = read._replace(encoding=read.encoding.extended(read.frame))
        for argument, value in given.items():
            if not isinstance(value, str):  # a column's name is kept, for new rows
                options[argument] = read.columns[argument]
        try:
            return cls(read, read.y, **options)  # type: ignore[call-arg]
        except RowError as error:  # which counts only the rows that were kept
            found, row, remedy = error.args
            raise RowError(found, read.frame.among_all(row), remedy) from None

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        raise NotImplementedError

    def _with_dispersion(self, likelihood: Likelihood, prior: Any, vectors: Any) -> Likelihood:
        """The likelihood with its dispersion given or to be learned, if it has one."""
        return likelihood

    def _named(self, names: Names) -> Names:
        """The coefficients' names, from those that they have with one intercept a predictor."""
        return names

    def _continue_from(self, posterior: Any, vectors: dict[str, Any]) -> None:
        """Check the arguments of an update against those of the earlier regression."""
        check_can_update(posterior, self._family.name, vectors)

    def _build(
        self, X: Any, y: Any, intercept: bool, stated: Stated, classes: Any = None, **vectors: Any
    ) -> None:
        """Read the data, and make the objective and the predictor.

        ``X`` is the user's, or what `from_formula` has read. ``vectors`` are the arguments that
        have a value for each row, such as ``weights``; None stands for one that was not given.
        """
        intercept = as_flag(intercept, "intercept")
        earlier = earlier_predictor(as_fitted(stated.slopes))
        encoding = earlier.encoding if earlier else None
        arguments = (earlier or Predictor).arguments
        if isinstance(X, FormulaData):
            self._note_formula(X)
            if X.drops_missing:
                arguments = replace(arguments, drops_missing=True)
            encoding = X.encoding
            X = X.frame
        if earlier:
            self._continue_from(as_fitted(stated.slopes), vectors)
            if classes is None and vectors.get("trials") is None:
                classes = stated.slopes.classes
        stated.check(intercept, bool(encoding and encoding.random))
        given = {name: value for name, value in vectors.items() if value is not None}

        with using_threads():
            design = read_training(X, y, given, encoding, intercept)
            trials = design.vectors.get("trials")
            outcome = self._read_outcome(design.y, design.rows, trials, classes)
            if design.offset is not None and "offset" not in vectors:
                raise ValueError(f"{self._family.name} has no offset. Take it out of the formula.")
            narrow = narrowed(design, outcome.y, stated)
            if narrow is None:
                self._assemble(design, outcome, intercept, stated, given, arguments)
                return
            self._unnarrowed = copy(self), (design, outcome, intercept, stated, given, arguments)
            self._assemble(narrow.design, outcome, intercept, narrow.stated, given, arguments)
            self._predictor = changed(self._predictor, touched=narrow.touched)
            self.dim = self._predictor.predictors * (design.rows.d + self._predictor.leading)

    def _whole(self) -> Self:
        return self if self._predictor.touched is None else self._with_all_columns

    @cached
    def _with_all_columns(self) -> Self:
        """Under the prior that the narrow model settles on, which depends on its width."""
        blank, arguments = self._unnarrowed
        whole = copy(blank)
        with using_threads():
            whole._assemble(*arguments)
        whole._narrow_model = self
        self._settle_prior()
        if self._update is None:
            whole._objective = whole._objective.under(self._objective.terms.widened(self._touched))
        return whole

    @property
    def _touched(self) -> Touched:
        """One linear predictor's coefficients, if the model left out empty columns."""
        assert self._predictor.touched is not None
        return self._predictor.touched.after(self._predictor.leading)

    def _settle_prior(self) -> None:
        raise NotImplementedError

    def _point(self, w: ArrayLike, name: str = "w") -> Array:
        if self._predictor.touched is None:
            return super()._point(w, name)
        point = self._touched.narrowed(as_vector(w, name, self.dim))
        point[self._touched.spare :: len(self._touched.columns)] = 0  # where a search would end
        return self._objective.centring.from_user(point)

    def _note_formula(self, read: FormulaData) -> None:
        self._order = read.order
        if read.dropped:
            self._kept = read.frame.per_row(Table.positions)
            self._notes = (f"{read.dropped:,} rows with missing values were dropped.",)

    def _assemble(
        self,
        design: Design,
        outcome: Outcome,
        intercept: bool,
        stated: Stated,
        given: dict[str, Any],
        arguments: RowArguments,
    ) -> None:
        """From rows and responses that have been read. ``given`` has the user's own vectors."""
        is_update = isinstance(stated.slopes, Gaussian)
        earlier = earlier_predictor(stated.slopes)
        encoding = design.encoding
        classes = self._classes = outcome.classes
        family = self._family.with_predictors(1 if classes is None else len(classes) - 1)
        batch, has_offset = read_batch(design, outcome)
        self._n_obs = batch.rows.n
        self._notes += weights_note(batch)
        if family.predictors > 1:
            check_coefficients(family.predictors * batch.rows.d)
        names = Names(design.names, batch.rows.d, intercept, family.prefixes(classes))
        if is_update:
            check_same_coefficients(stated.slopes, self._named(names), classes)

        # Rows that the prior kept are fitted again, under the prior that they had.
        self._link = Link.of(batch, stated, design.groups, classes)
        batch = self._link.batch
        stated = self._link.stated
        if batch.rows is not design.rows:
            design = design._replace(rows=batch.rows)
            outcome = outcome._replace(y=batch.y, trials=batch.trials)
        data = batch.responses()

        levels = design.levels
        columns = self._columns = checked_columns(design, data.weight, intercept, is_update)
        centring, extent = centring_for(columns, intercept, levels, stated)
        rows = design.rows.centred(intercept, centring.centre, centring.far)
        likelihood = Likelihood.of(rows, family, data, outcome, batch.frequencies, columns.weight)
        likelihood = self._with_dispersion(likelihood, stated.slopes, design.vectors)

        constants = NO_COLUMNS
        uninformed = ALL_INFORMED  # a Gaussian of the user's own may stand for any earlier data
        is_gaussian = is_update and isinstance(stated.slopes, Gaussian)
        if is_gaussian:
            terms = Prior(())
            if before := earlier_predictor(stated.slopes):
                uninformed = before.uninformed.after(design.rows, data.weight, columns)
        else:
            if stated.slopes is None and not is_update:
                refuse_relative_weights(likelihood)
            terms = prior_terms(stated, likelihood, columns, design, levels)
            constants = ConstantColumns.among(columns, terms.autoscaled, int(intercept))
            uninformed = Uninformed.find(design.rows, data.weight, columns, encoding, intercept)
        self._predictor = RegressionPredictor(
            likelihood.family,
            rows.d,
            intercept,
            encoding,
            *offset_source(given.get("offset"), has_offset, earlier),
            unseen=(),
            constants=constants,
            arguments=arguments.updated(given) if given else arguments,
            uninformed=uninformed,
            weight=likelihood.total,
            typical_offset=likelihood.typical_offset(),
        )

        prior: GaussianPrior | Later[GaussianPrior] = Later(terms.at_start)
        if is_gaussian:
            prior = self._updated(stated.slopes, self._named(names), centring, columns, likelihood)
        if family.predictors > 1:
            extent = np.tile(extent, family.predictors)
        density = columns.nonzero / columns.weight
        self._objective = Regression(
            likelihood, extent, names, centring, prior, density, terms, levels
        )
        self.dim = len(extent)

    def _updated(
        self,
        q: Gaussian,
        names: Names,
        centring: Centring,
        columns: ColumnStatistics,
        likelihood: Likelihood,
    ) -> GaussianPrior:
        """Take over what an earlier posterior knows, and return it as the prior."""
        self._update = update_from(q, self._predictor, names, centring, columns, likelihood)
        self._predictor = self._update.predictor
        return self._update.prior
