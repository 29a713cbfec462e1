"""What the regression models share: from the user's arguments to an objective and a predictor."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from fastapprox._arguments import as_flag, lazy_rng
from fastapprox._types import PerRow
from fastapprox.design.inputs import Design, read_table, read_training
from fastapprox.design.rows import Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.draws import Draws
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.student import Student
from fastapprox.glm.building.chain import Link
from fastapprox.glm.building.columns import centring_for, checked_columns
from fastapprox.glm.building.constant_columns import ConstantColumns
from fastapprox.glm.building.groups import new_levels
from fastapprox.glm.building.prior import Stated, as_used, prior_terms, with_spikes
from fastapprox.glm.building.relearning import given_sds
from fastapprox.glm.building.responses import offset_source, read_batch
from fastapprox.glm.building.uninformed import ALL_INFORMED, Uninformed
from fastapprox.glm.building.update import (
    Update,
    check_can_update,
    check_same_coefficients,
    earlier_predictor,
    update_from,
)
from fastapprox.glm.fitters import FirstFit, Fitter, fitter_of_update
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.mcmc.joint import Joint
from fastapprox.glm.mcmc.targets import quickest_target, starts_by_ep
from fastapprox.glm.objective import Regression
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.inference.model import Fit, Model, Objective, Predictor
from fastapprox.inference.names import Names
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Target, Whitened
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.default_scale import is_default_alone
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.stated import Normal
from fastapprox.tabular.encoding import Encoding
from fastapprox.tabular.table import Table

ALL_FORMS = ("full", "diagonal", "implicit")
_PER_ROW = "weights", "offset", "trials", "noise_sd"  # the arguments that may name a column


class RegressionModel(Model):
    """A subclass names its family, and says how ``y`` is read."""

    _family: ClassVar[type[Family]]
    _served: ClassVar = {"laplace": ALL_FORMS, "vi": ALL_FORMS, "ep": ("full",)}
    _objective: Regression
    _link: Link
    _update: Update | None = None
    _predictor: RegressionPredictor
    _kept: PerRow | None = None  # the positions of the rows fitted, if some were dropped
    _encoding: Encoding | None = None  # set before __init__ by from_formula
    _order: list[Any] | None = None  # likewise: the labels of an ordered response

    @property
    def names(self) -> Sequence[str]:  # type: ignore[override]
        """The coefficients' names, intercept first."""
        return list(self._objective.names)

    @property
    def _lazy_names(self) -> Sequence[str]:
        return self._objective.names

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._n_obs:,} rows, dim={self.dim:,})"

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
        named = {key: value for key, value in given.items() if isinstance(value, str)}
        model = cls.__new__(cls)
        model._encoding = read.encoding.extended(read.frame) if earlier else read.encoding
        model._order = read.order
        arguments = {**options, **read.columns, **named, "intercept": read.intercept}
        model.__init__(read.frame, read.y, **arguments)  # type: ignore[misc]
        if missing == "drop":
            remembered = replace(model._predictor.arguments, drops_missing=True)
            model._predictor = replace(model._predictor, arguments=remembered)
        if read.dropped:
            model._kept = read.frame.per_row(Table.positions)
            model._notes = (f"{read.dropped:,} rows with missing values were dropped.",)
        return model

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

        ``vectors`` are the arguments that have a value for each row, such as ``weights``.
        """
        intercept = as_flag(intercept, "intercept")
        is_update = isinstance(stated.slopes, Gaussian)
        earlier = earlier_predictor(stated.slopes)
        encoding = self._encoding
        if earlier:
            self._continue_from(stated.slopes, vectors)
            encoding = encoding or earlier.encoding
            if classes is None and vectors.get("trials") is None:
                classes = stated.slopes.classes
        groups = encoding.random if encoding else ()
        levels = sum(term.width for term in groups)
        stated.check(intercept, bool(groups))

        with using_threads():
            design = read_training(X, y, vectors, encoding, intercept)
            trials = design.vectors.get("trials")
            outcome = self._read_outcome(design.y, design.rows, trials, classes)
            self._classes = outcome.classes
            predictors = 1 if outcome.classes is None else len(outcome.classes) - 1
            family = self._family.with_predictors(predictors)
            batch, has_offset = read_batch(design, outcome, family)
            self._n_obs = batch.rows.n
            names = Names(design.names, batch.rows.d, intercept, family.prefixes(outcome.classes))
            if is_update:
                check_same_coefficients(stated.slopes, self._named(names), outcome.classes)

            # Rows that the prior kept are fitted again, under the prior that they had.
            self._link = Link.of(batch, stated, groups, outcome.classes)
            batch = self._link.batch
            stated = self._link.stated
            if batch.rows is not design.rows:
                design = design._replace(rows=batch.rows)
                outcome = outcome._replace(y=batch.y, trials=batch.trials)
            data = batch.responses()

            columns = checked_columns(design, data.weight, intercept, is_update)
            uninformed = _uninformed(stated.slopes, design, data.weight, columns, intercept)
            centring, extent = centring_for(columns, intercept, levels, stated)
            rows = design.rows.centred(intercept, centring.centre, centring.far)

            total = float(columns.weight)
            likelihood = Likelihood.of(rows, family, data, outcome, batch.frequencies, total)
            likelihood = self._with_dispersion(likelihood, stated.slopes, design.vectors)
            is_gaussian = isinstance(stated.slopes, Gaussian)
            terms = Prior(()) if is_gaussian else prior_terms(stated, likelihood, columns, design)

        self._predictor = RegressionPredictor(
            likelihood.family,
            rows.d,
            intercept,
            design.encoding,
            *offset_source(vectors.get("offset"), has_offset, earlier),
            unseen=(),
            constants=ConstantColumns.among(columns, terms.autoscaled - int(intercept)),
            arguments=(earlier or Predictor).arguments.updated(vectors),
            uninformed=uninformed,
        )
        if is_gaussian:
            prior = self._updated(stated.slopes, self._named(names), centring, columns)
        else:
            prior = terms.at(terms.start)
            self._prior = as_used(prior, rows.d)
        if family.predictors > 1:
            extent = np.tile(extent, family.predictors)
        density = columns.nonzero / total
        self._objective = Regression(
            likelihood, prior, extent, names, centring, density, terms, levels
        )
        self.dim = len(extent)

    def _updated(
        self, q: Gaussian, names: Names, centring: Centring, columns: ColumnStatistics
    ) -> GaussianPrior:
        """Take over what an earlier posterior knows, and return it as the prior."""
        self._update = update_from(q, self._predictor, names, centring, columns)
        self._predictor = self._update.predictor
        return self._update.prior

    @cached_property
    def _fitter(self) -> Fitter:
        if self._update is None:
            return FirstFit(self._objective, self._prior, self._link)
        with_dispersion = partial(self._with_dispersion, prior=None, vectors={})
        return fitter_of_update(self._objective, self._update, with_dispersion)

    def _settle_prior(self) -> None:
        """Every use of the prior, but a fit, comes after this."""
        self._objective = self._fitter.settled()
        self._prior = self._fitter.prior

    def _fit(self, method: str, settings: Settings) -> Fit:
        fit, objective, predictor = self._fitter.fit(method, settings, self._predictor)
        self._settle_prior()
        fit = self._link.finished(objective, fit)
        if predictor.groups and isinstance(prior := fit.prior or self._prior, Normal):
            predictor = replace(predictor, unseen=new_levels(predictor.groups, prior, fit.hyper))
        if given := given_sds(objective, fit):
            predictor = replace(predictor, given_sds=given)
        if spiked := self._objective.terms.spiked:
            fit = replace(
                fit, prior=with_spikes(fit.prior or self._prior, spiked, predictor.leading)
            )
        if freedom := _residual_freedom(self._objective):
            # With group effects, a coefficient's degrees of freedom are not the residuals'.
            student = None if self._objective.levels else Student(freedom)
            predictor = replace(predictor, freedom=freedom, student=student)
        return replace(fit, predictor=predictor, hyper=self._fitter.earlier._updated(fit.hyper))

    def _first_prior(self, fit: Fit) -> FirstPrior | Gaussian | None:
        return self._fitter.first_prior(fit)

    @property
    def _rough_method(self) -> str:
        self._objective.terms.refuse_spikes("fa.mcmc")
        return "ep" if "ep" in self._served and starts_by_ep(self._objective) else "laplace"

    def _target(self, q: Gaussian, rng: np.random.Generator, marginalise: bool) -> Target:
        self._objective.terms.refuse_spikes("fa.mcmc or fa.check")
        self._settle_prior()
        hyper = getattr(q, "hyper", None)
        objective = self._fitter.to_sample(hyper)
        if objective.integrates:
            names = [each.name for each in objective.hyperparameters]
            if not hyper or hyper.names[-len(names) :] != names:
                raise ValueError(
                    "This model has hyperparameters, of which that Gaussian knows nothing. Pass a "
                    "fit to this model, such as fa.laplace(model)."
                )
            return Joint(objective, hyper, rng)
        fixed: Any = self._objective_of(q)
        return quickest_target(fixed, q) if marginalise else Whitened(fixed, q)

    def _after_sampling(
        self, q: Gaussian, draws: Draws, hyper: Hyper, rng: np.random.Generator
    ) -> tuple[Predictor, Hyper, object]:
        objective = self._objective
        prior = self._prior
        predictor, hyper = self._fitter.after_sampling(q, hyper, self._predictor)
        if objective.terms.hyperparameters and hyper:
            values = objective.central_values(hyper)
            prior = as_used(objective.prior_at(values), predictor.width) or prior
        if predictor.groups and isinstance(prior, Normal):
            predictor = replace(predictor, unseen=new_levels(predictor.groups, prior, hyper))
        return predictor, hyper, prior

    def _fixed_objective(self) -> Objective:
        self._objective.terms.refuse_spikes("a loss or an ELBO")
        if own := self._objective.likelihood.dispersion:
            raise ValueError(
                f"This model learns {own.name}, so it has no fixed loss. Build it with {own.name}= "
                "a number, such as a fit's post.hyper has."
            )
        if is_default_alone(self._objective.hyperparameters):
            return self._at_learned_scale
        if self._objective.hyperparameters:
            raise ValueError(
                "This model learns its prior, so it has no fixed loss. Fit it, then build it again "
                "with prior=post.prior."
            )
        self._settle_prior()
        return self._objective

    @cached_property
    def _at_learned_scale(self) -> Regression:
        """With the default prior's scale as `laplace` learns it, so that its mean is the mode."""
        with using_threads():
            fit = self._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))
        return self._objective_under(fit)

    def _objective_of(self, q: Gaussian) -> Objective:
        self._objective.terms.refuse_spikes("fa.check, fa.elbo or a plot of it")
        return self._objective_under(q)

    def _objective_under(self, q: Any) -> Regression:
        """With the hyperparameters that ``q`` found."""
        self._settle_prior()
        hyper = getattr(q, "hyper", None)
        found = getattr(q, "prior", None)
        objective = self._fitter.under(hyper)
        names = [each.name for each in objective.hyperparameters]
        if names and hyper and hyper.names[-len(names) :] == names:
            return objective.at(objective.central_values(hyper))
        d, sd = objective.width, objective.prior.sd
        if (
            names
            and not objective.likelihood.dispersion
            and isinstance(found, Normal)
            and np.shape(found.sd) == (d,)
        ):
            assert sd is not None
            leading = len(sd) - d
            sd = np.concatenate([sd[:leading], found.sd])
            blocks = tuple((positions + leading, block) for positions, block in found._blocks)
            prior = GaussianPrior.from_blocks(objective.prior.mean, sd, blocks)
            return replace(objective, prior=prior)
        fixed: Any = self._fixed_objective() if objective.hyperparameters else objective
        return fixed


def _residual_freedom(objective: Regression) -> float | None:
    """The degrees of freedom of a noise sd with a flat prior, at whose estimate a fit holds."""
    likelihood = objective.likelihood
    noise = likelihood.dispersion
    if not (noise and noise.prior is None and likelihood.family.quadratic):
        return None
    weight = likelihood.frequencies
    count = objective.rows.n if weight is None else objective.rows.sum(np.sum, weight)
    return max(float(count - len(objective.fixed_effects)), 1.0)


def _uninformed(
    prior: object, design: Design, weight: PerRow | None, columns: ColumnStatistics, intercept: bool
) -> Uninformed:
    """The slopes of which neither these rows nor those behind ``prior`` say anything."""
    if earlier := earlier_predictor(prior):
        return earlier.uninformed.after(design.rows, weight, columns)
    if isinstance(prior, Gaussian):  # one of the user's own may stand for any earlier data
        return ALL_INFORMED
    return Uninformed.find(design.rows, weight, columns, design.encoding, intercept)
