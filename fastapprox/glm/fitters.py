"""How a regression's prior is settled and fitted: in a first fit, and in each kind of update."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from fastapprox._arguments import lazy_rng
from fastapprox._cached import cached
from fastapprox._later import Later, changed, unread
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.groups import draws_by_name
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.engine import fit_regression
from fastapprox.glm.fitting.inflation import Inflation
from fastapprox.glm.fitting.pilots import Adjustment, Recipe, Stage
from fastapprox.glm.fitting.room import Room
from fastapprox.glm.fitting.tails import Tails
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.mean_field.route import fit_any_size
from fastapprox.glm.objective import Regression
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.chain import Link
from fastapprox.glm.updating.correction import Correction, is_correctable, is_worth_correcting
from fastapprox.glm.updating.drift import DefaultPrior, Drift, Step
from fastapprox.glm.updating.first_prior import as_first
from fastapprox.glm.updating.given_sds import given_sds
from fastapprox.glm.updating.learning import Learning
from fastapprox.glm.updating.pooling import Pooling
from fastapprox.glm.updating.relearning import Relearning, levels_at
from fastapprox.glm.updating.update import Update
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.first import First, FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior

_SHRUNK = (
    "The slopes share a learned sd, which shrinks them together. That suits prediction, but a "
    "weak slope's interval often misses, and confounders are adjusted for only in part.",
)


class Fitted(NamedTuple):
    """A fit, the objective of the model's own rows that it stands for, and the predictor."""

    fit: Fit
    objective: Regression
    predictor: RegressionPredictor


class Fitter:
    """Fits an objective as it stands.

    Attributes
    ----------
    objective : Regression
        Under the prior as far as it is settled.
    prior : object
        That prior as a result shows it, or a `Later` for it.
    first : FirstPrior, Gaussian or None
        The prior with which an earlier model began the chain of updates.
    earlier : Hyper
        What the chain has learned besides the coefficients.
    """

    first: First = None
    earlier = Hyper()

    def __init__(self, objective: Regression, prior: object) -> None:
        self.objective = objective
        self.prior = prior

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """Apply a method. ``predictor`` comes back with what the fit adds to it."""
        return Fitted(fit_any_size(self.objective, method, settings), self.objective, predictor)

    def settled(self) -> Regression:
        """The objective, for any use but a fit."""
        return self.objective

    def under(self, hyper: Hyper | None) -> Regression:
        """The objective, with the earlier rows' Gaussian as it is at these hyperparameters."""
        return self.settled()

    def to_sample(self, hyper: Hyper | None) -> Regression:
        """The objective for Markov chains that start from a fit with these hyperparameters."""
        return self.under(hyper)

    def after_sampling(
        self, drawn: Hyper, predictor: RegressionPredictor
    ) -> tuple[RegressionPredictor, Hyper]:
        """The predictor and hyperparameters that go with the chains' draws."""
        return predictor, drawn if self.objective.hyperparameters else self.earlier

    def first_prior(self, fit: Fit) -> First | Later[First]:
        """The prior to which forgetting takes this fit."""
        return self.first


def _adjustments(objective: Regression, link: Link) -> list[Adjustment]:
    """In their order. `Tails` widens a learned scale, and `Room` a fixed one."""
    widening = Tails.of(objective) or Room.of(objective, link.stated.default_intercept)
    return [each for each in (widening, Inflation.of(objective)) if each]


class FirstFit(Fitter):
    """Under a stated prior, or under the default one, which the data may adjust."""

    def __init__(
        self, objective: Regression, link: Link, columns: ColumnStatistics, is_settled: bool
    ) -> None:
        super().__init__(objective, Later(as_used, unread(objective, "prior"), objective.width))
        self._stated = link.stated
        self._columns = columns
        self._pending = [] if is_settled else _adjustments(objective, link)
        self._stage = Stage(objective)

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """Most fits show by themselves that the prior will do, and so need no pilot."""
        objective = self.objective
        fit = self._fit(method, settings)
        if self._pending:
            recipe = Recipe.of(objective, method, settings)
            self._settle(Stage(objective, fit if fit.converged else None, recipe))
        if self.objective is not objective:
            fit = self._fit(method, settings)
        if optimism := self.objective.optimism:
            fit = changed(fit, log_evidence=fit.log_evidence - optimism)
        if notes := self._stage.notes + (_SHRUNK if self.objective.terms.learning else ()):
            fit = changed(fit, notes=fit.notes + notes)
        return Fitted(fit, self.objective, predictor)

    def _fit(self, method: str, settings: Settings) -> Fit:
        """Under the prior as it stands. That may be the last pilot's fit."""
        stage = self._stage
        if not (stage.fit and stage.recipe == Recipe.of(self.objective, method, settings)):
            return fit_any_size(self.objective, method, settings)
        for distance in stage.history:
            settings.report(distance)
        return stage.fit

    def settled(self) -> Regression:
        """With the default prior adjusted, if the data need it."""
        if self._pending:
            with using_threads():
                self._settle(self._stage)
        return self.objective

    def _settle(self, stage: Stage) -> None:
        for adjustment in self._pending:
            stage = adjustment.applied(stage)
        self._pending = []
        if stage.objective is self.objective:
            self._stage = Stage(self.objective, notes=stage.notes)
            return
        self._stage = stage
        self.objective = stage.objective
        self.prior = as_used(stage.objective.prior, stage.objective.width)

    def first_prior(self, fit: Fit) -> First | Later[First]:
        """The model's own, with the sds that the fit learned."""
        groups = cast(RegressionPredictor, fit.predictor).groups
        return as_first(self.objective, unread(fit, "prior"), groups, self._stated, self._columns)


class PlainUpdate(Fitter):
    """An update whose prior is a Gaussian, in which the earlier rows keep their weight."""

    def __init__(self, objective: Regression, update: Update) -> None:
        super().__init__(objective, update.reported)
        self.first = update.first
        self.earlier = update.hyper
        self._update = update

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """Under that Gaussian."""
        return self._checked(super().fit(method, settings, predictor))

    def _checked(self, fitted: Fitted) -> Fitted:
        """With the chain's drift after this fit, and a warning if that is too far."""
        earlier = self._update.drift
        if earlier is None:
            return fitted
        step = self._step(fitted)
        return self._with_drift(fitted, step, step.added_to(earlier))

    def _step(self, fitted: Fitted) -> Step:
        return Step.of(fitted.objective, fitted.fit, fitted.predictor.leading)

    def _with_drift(self, fitted: Fitted, step: Step, drift: Drift) -> Fitted:
        fit, objective, predictor = fitted
        default_prior = None
        if isinstance(self.first, FirstPrior) and self.first.is_default:
            default_prior = DefaultPrior(self._first_prior(predictor), self.first.dummies)
        doubts = step.doubts(drift, predictor.weight, default_prior)
        fit = changed(fit, warnings=fit.warnings + doubts)
        drift = drift.mapped(objective.centring.gradient_to_user)
        return Fitted(fit, objective, changed(predictor, drift=drift))

    def _first_prior(self, predictor: RegressionPredictor) -> GaussianPrior:
        first = self.first
        assert first is not None
        if isinstance(first, FirstPrior):
            first = predictor.first_gaussian(first)
        return GaussianPrior.from_gaussian(first, self.objective.centring)


class CorrectedUpdate(PlainUpdate):
    """An update that takes the earlier rows' quadratic again, if the posterior moves far enough."""

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """The evidence is that under the earlier posterior as it was given."""
        given = self.objective
        earlier = self._update.drift
        assert earlier is not None
        plain = Fitted(fit_any_size(given, method, settings), given, predictor)
        step = Step.of(given, plain.fit, 1)

        def refit(objective: Regression, start: Array) -> Fit:
            return fit_any_size(objective, method, changed(settings, start=start, start_form=None))

        if is_worth_correcting(step, earlier):
            first = self._first_prior(predictor)
            correction = Correction(given, self._update, earlier, first, method)
            if corrected := correction.settled(step, refit):
                fit = changed(corrected.fit, log_evidence=unread(plain.fit, "log_evidence"))
                fitted = Fitted(fit, corrected.objective, predictor)
                return self._with_drift(fitted, corrected, correction.drift_after(corrected))
        return self._with_drift(plain, step, step.added_to(earlier))

    def settled(self) -> Regression:
        """With the quadratic where Laplace's method takes it, whatever was fitted before."""
        return self._at_mode

    @cached
    def _at_mode(self) -> Regression:
        settings = Settings("auto", 1e-3, None, None, lazy_rng(0))
        with using_threads():
            return self.fit("laplace", settings, self._update.predictor).objective


class PooledUpdate(PlainUpdate):
    """A linear update that weighs the earlier rows again, as it learns the noise sd."""

    def __init__(self, objective: Regression, update: Update, pooling: Pooling) -> None:
        super().__init__(objective, update)
        self._pooling = pooling

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """To the moments of all the rows."""
        if not _is_full(settings):
            return super().fit(method, settings, predictor)
        objective, fit = self._pooling.fitted(method, settings)
        return Fitted(fit, objective, replace(predictor, moments=self._pooling.moments))

    def under(self, hyper: Hyper | None) -> Regression:
        """With the earlier rows weighed by this noise sd."""
        if hyper and hyper.names[-1] == "noise_sd":
            return self._pooling.given(hyper.mean[-1])
        return self.objective

    def to_sample(self, hyper: Hyper | None) -> Regression:
        """All the rows, under the first prior."""
        return self._pooling.whole

    def first_prior(self, fit: Fit) -> First | Later[First]:
        """That of all the rows, if the fit pooled them."""
        if cast(RegressionPredictor, fit.predictor).moments:
            return self._pooling.first_prior
        return self.first


class RelearningUpdate(PlainUpdate):
    """An update that goes on learning the group sds. In ``objective`` they are held."""

    def __init__(self, objective: Regression, update: Update, relearning: Relearning) -> None:
        super().__init__(objective, update)
        self._relearning = relearning

    @cached
    def _learning(self) -> Learning:
        return self._relearning.learning(self.objective)

    def fit(self, method: str, settings: Settings, predictor: RegressionPredictor) -> Fitted:
        """With the group sds free."""
        if not _is_full(settings):
            return super().fit(method, settings, predictor)
        whole = self._learning.whole
        fit = fit_regression(whole, method, settings)
        unseen = levels_at(predictor.groups, predictor.unseen, draws_by_name(fit.hyper))
        predictor = changed(predictor, unseen=unseen, given_sds=given_sds(whole, fit))
        log_evidence = fit.log_evidence - self._earlier_log_evidence
        warnings = fit.warnings + self._relearning.doubts(whole)
        fit = changed(fit, log_evidence=log_evidence, warnings=warnings)
        quadratic = self._learning.quadratic
        fitted = self._checked(Fitted(fit, quadratic, predictor))
        # The batch's own likelihood has a dispersion's last posterior, to judge a contradiction by.
        return fitted._replace(objective=replace(quadratic, likelihood=self.objective.likelihood))

    def _step(self, fitted: Fitted) -> Step:
        if fitted.objective is self.objective:  # the sds were held
            return super()._step(fitted)
        return self._learning.step(fitted.fit, fitted.predictor.leading)

    @cached
    def _earlier_log_evidence(self) -> float:
        """The mass of the prior, which has the earlier rows' likelihood as a factor."""
        known = self._relearning.log_evidence(self._learning.whole)
        if known is not None:
            return known
        settings = Settings("auto", 1e-3, None, None, lazy_rng(0))
        return fit_regression(self._learning.earlier(), "laplace", settings).log_evidence

    def under(self, hyper: Hyper | None) -> Regression:
        """With the group sds free, if a fit has said where they are."""
        if hyper and self._learning.whole.is_learned_in(hyper):
            return self._learning.given_earlier(hyper)
        return self.objective

    def after_sampling(
        self, drawn: Hyper, predictor: RegressionPredictor
    ) -> tuple[RegressionPredictor, Hyper]:
        """With the prior that the drawn sds give a new level."""
        hyper = self.earlier._updated(drawn)
        unseen = levels_at(predictor.groups, predictor.unseen, draws_by_name(hyper))
        return replace(predictor, unseen=unseen), hyper


def _is_full(settings: Settings) -> bool:
    return settings.covariance in ("auto", "full") and not settings.draws


def fitter_of_update(
    objective: Regression, update: Update, with_dispersion: Callable[[Likelihood], Likelihood]
) -> Fitter:
    """``with_dispersion`` gives a likelihood the dispersion that a first fit would learn."""
    if update.moments and update.first and objective.likelihood.dispersion:
        columns = update.predictor.encoding, update.predictor.constants
        pooling = Pooling(
            objective, update.moments, update.first, with_dispersion, *columns, update.kept < 1
        )
        return PooledUpdate(objective, update, pooling)
    if update.relearning:
        return RelearningUpdate(objective, update, update.relearning)
    if update.drift and update.first and is_correctable(objective):
        return CorrectedUpdate(objective, update)
    return PlainUpdate(objective, update)
