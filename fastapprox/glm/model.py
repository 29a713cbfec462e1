"""What the regression models share. `construction.py` has how they are built."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from fastapprox._arguments import lazy_rng
from fastapprox._cached import cached
from fastapprox._later import Later, changed, unread, value_of
from fastapprox._types import Array
from fastapprox.gaussian.draws import Draws
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.student import Student
from fastapprox.glm.building.groups import NewLevel, new_levels
from fastapprox.glm.building.prior import as_used, with_spikes
from fastapprox.glm.construction import Construction
from fastapprox.glm.diagnosing.freedom import satterthwaite
from fastapprox.glm.diagnosing.overdispersion import overdispersion_of
from fastapprox.glm.fitters import FirstFit, Fitter, fitter_of_update
from fastapprox.glm.hierarchy.on_grid import integrated_loss
from fastapprox.glm.mcmc.joint import Joint
from fastapprox.glm.mcmc.targets import quickest_target, starts_by_ep
from fastapprox.glm.objective import Regression
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.given_sds import given_sds
from fastapprox.inference.model import Fit, Objective, Predictor
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Target, Whitened
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.default_scale import is_default_alone
from fastapprox.priors.first import First
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import Normal
from fastapprox.tabular.groups import GroupTerm

ALL_FORMS = ("full", "diagonal", "implicit")


class RegressionModel(Construction):
    """A regression whose objective has been built: how it is fitted, sampled and assessed."""

    _served: ClassVar = {"laplace": ALL_FORMS, "vi": ALL_FORMS, "ep": ("full",)}

    @property
    def names(self) -> Sequence[str]:  # type: ignore[override]
        """The coefficients' names, intercept first."""
        return list(self._whole()._objective.names)

    @property
    def _lazy_names(self) -> Sequence[str]:
        return self._objective.names

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._n_obs:,} rows, dim={self.dim:,})"

    @cached
    def _fitter(self) -> Fitter:
        if self._update is None:
            is_settled = self._narrow_model is not None
            return FirstFit(self._objective, self._link, self._columns, is_settled)
        with_dispersion = partial(self._with_dispersion, prior=None, vectors={})
        return fitter_of_update(self._objective, self._update, with_dispersion)

    def _settle_prior(self) -> None:
        """Every use of the prior, but a fit, comes after this."""
        self._objective = self._fitter.settled()
        self._prior = self._fitter.prior

    def _fit(self, method: str, settings: Settings) -> Fit:
        fit, objective, predictor = self._fitter.fit(method, settings, self._predictor)
        self._objective = self._fitter.objective  # whose prior a first fit may have widened
        self._prior = self._fitter.prior
        fit = self._link.checked(objective, fit)
        if earlier := self._fitter.earlier:
            fit = changed(fit, hyper=earlier._updated(fit.hyper))
        return changed(fit, objective=objective, predictor=predictor)

    @property
    def _is_light(self) -> bool:
        return self._link.batch.rows.is_light

    def _completed(self, fit: Fit) -> Fit:
        objective = cast(Regression, fit.objective)
        predictor = cast(RegressionPredictor, fit.predictor)
        given = unread(predictor, "given_sds")
        if predictor.groups and not given:  # while the evidence is still that of all the rows
            given = given_sds(objective, fit)
        fit = self._link.finished(objective, fit)
        prior = Later(_learned_or, unread(fit, "prior"), self._prior)
        learned: dict[str, Any] = {}
        if groups := predictor.groups:
            learned["unseen"] = Later(_unseen, groups, prior, fit.hyper, predictor.unseen)
            learned["given_sds"] = given
        if spiked := self._objective.terms.spiked:
            prior = Later(with_spikes, prior, spiked, predictor.leading)
        if freedom := _residual_freedom(self._objective):
            learned["freedom"] = freedom
            # With group effects, a coefficient's degrees of freedom are not the residuals'.
            levels = self._objective.levels
            learned["student"] = satterthwaite(objective, fit) if levels else Student(freedom)
        if learned:
            predictor = changed(predictor, **learned)
        notes = fit.notes + overdispersion_of(objective, fit)
        return changed(fit, prior=prior, predictor=predictor, notes=notes)

    def _first_prior(self, fit: Fit) -> First | Later[First]:
        return self._fitter.first_prior(fit)

    @property
    def _rough_method(self) -> str:
        self._objective.terms.refuse_spikes("fa.mcmc")
        return "ep" if "ep" in self._served and starts_by_ep(self._objective) else "laplace"

    def _integrates(self, q: Gaussian) -> bool:
        return self._fitter.to_sample(getattr(q, "hyper", None)).integrates

    def _target(self, q: Gaussian, rng: np.random.Generator, marginalise: bool) -> Target:
        self._objective.terms.refuse_spikes("fa.mcmc or fa.check")
        self._settle_prior()
        hyper = getattr(q, "hyper", None)
        objective = self._fitter.to_sample(hyper)
        if objective.integrates:
            if not (hyper and objective.is_learned_in(hyper)):
                raise ValueError(
                    "This model has hyperparameters, of which that Gaussian knows nothing. Pass a "
                    "fit to this model, such as fa.laplace(model)."
                )
            return Joint(objective, hyper, rng)
        fixed: Any = self._objective_of(q)
        return quickest_target(fixed, q) if marginalise else Whitened(fixed, q)

    def _marginal_loss(self, q: Gaussian, points: Array) -> Array:
        self._objective.terms.refuse_spikes("a plot of it")
        self._settle_prior()
        hyper = getattr(q, "hyper", None)
        objective = self._fitter.to_sample(hyper)
        if hyper and objective.integrates and objective.is_learned_in(hyper):
            return integrated_loss(objective, hyper, points)
        return super()._marginal_loss(q, points)

    def _after_sampling(
        self, q: Gaussian, draws: Draws, hyper: Hyper, rng: np.random.Generator
    ) -> tuple[Predictor, Hyper, object]:
        objective = self._objective
        prior = value_of(self._prior)
        predictor, hyper = self._fitter.after_sampling(hyper, self._predictor)
        if objective.terms.hyperparameters and hyper:
            values = objective.central_values(hyper)
            prior = as_used(objective.prior_at(values), predictor.width) or prior
        if groups := predictor.groups:
            predictor = replace(predictor, unseen=_unseen(groups, prior, hyper, predictor.unseen))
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

    @cached
    def _at_learned_scale(self) -> Regression:
        """With the default prior's scale as `laplace` learns it, so that its mean is the mode."""
        model = self._narrow_model or self
        with using_threads():
            fit = model._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))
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
        if hyper and objective.is_learned_in(hyper):
            return objective.at(objective.central_values(hyper))
        d = objective.width
        sd = objective.prior.sd
        if (
            objective.hyperparameters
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


def _learned_or(learned: object, stated: object) -> object:
    return learned or stated


def _unseen(
    groups: Sequence[GroupTerm], prior: object, hyper: Hyper, carried: tuple[NewLevel, ...]
) -> tuple[NewLevel, ...]:
    """The prior of new levels, which an update under a Gaussian has carried along."""
    return new_levels(groups, prior, hyper) if isinstance(prior, Normal) else carried


def _residual_freedom(objective: Regression) -> float | None:
    """The degrees of freedom of a noise sd with a flat prior, at whose estimate a fit holds."""
    likelihood = objective.likelihood
    noise = likelihood.dispersion
    if not (noise and noise.prior is None and likelihood.family.quadratic):
        return None
    return max(likelihood.count_observations() - (objective.dim - objective.levels), 1.0)
