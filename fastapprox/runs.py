"""Runs of one method, and the way from Laplace's to a better one where that is off."""

from typing import NamedTuple

from fastapprox._errors import FitError
from fastapprox._later import changed
from fastapprox.density.accuracy import DensityAccuracy
from fastapprox.density.curve.accuracy import CurveAccuracy
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.density.objective import DensityObjective
from fastapprox.glm.diagnosing.accuracy import RegressionAccuracy
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import Accuracy, MeanError
from fastapprox.inference.model import Fit, Model, Objective
from fastapprox.inference.progress import Progress
from fastapprox.inference.settings import Settings
from fastapprox.network.accuracy import NetworkAccuracy
from fastapprox.network.objective import NetworkObjective

# Errors of a mean, in posterior sds: the most that `fit` accepts, and at which `laplace` warns.
_ACCEPTED = 0.1
_ALARMING = 0.5
_CLEARLY_OFF = 0.12  # in a fit that is yet to be averaged over its hyperparameters


def accuracy_of(objective: Objective) -> Accuracy:
    """What judges the methods on this kind of model."""
    if isinstance(objective, Regression):
        return RegressionAccuracy(objective)
    if isinstance(objective, NetworkObjective):
        return NetworkAccuracy(objective)
    if isinstance(objective, CurveObjective):
        return CurveAccuracy(objective)
    return DensityAccuracy(objective)


class Run(NamedTuple):
    """One method's fit, of which the user has been told nothing yet."""

    method: str
    fit: Fit
    history: list[float]

    def warning(self, message: str) -> "Run":
        """With one more warning."""
        return self._replace(fit=changed(self.fit, warnings=(*self.fit.warnings, message)))


def run_method(model: Model, method: str, settings: Settings, show: bool | str) -> Run:
    """Apply the method of this name, with a progress bar if ``show`` asks for one."""
    progress = Progress(show, method)
    try:
        found = model._fit(method, changed(settings, report=progress))
    finally:
        progress.close()
    return Run(method, found, progress.history)


def checked_laplace(model: Model, settings: Settings, show: bool | str) -> Run:
    """Laplace's method, with a warning if it is far off."""
    run = run_method(model, "laplace", settings, show)
    if not run.fit.converged:
        return run
    accuracy = accuracy_of(model._objective)
    error = accuracy.laplace_error(run.fit, _ALARMING)
    if error.size <= _ALARMING:
        return run
    remedy = "Use fa.fit with a proper prior" if accuracy.asks_for_mode else "Use fa.fit"
    return run.warning(f"{_described(model, error)} {remedy}, or fa.mcmc.")


def _described(model: Model, error: MeanError) -> str:
    # The estimate is the first term of a series, and overshoots once it is large.
    size = f"about {error.size:.1f} sd" if error.size < 1 else "an sd or more"
    worst = "" if error.position is None else f", most of all in {_name(model, error.position)}"
    if error.centred:
        worst += " with the columns at their means"
    return f"Laplace's approximation is biased here: its means are off by {size}{worst}."


def _name(model: Model, position: int) -> str:
    return repr(model._lazy_names[position])


def direct_run(model: Model, method: str, settings: Settings, progress: bool | str) -> Run:
    """With no Laplace first. If EP does not settle, VI takes over where it serves the model."""
    run = run_method(model, method, settings, progress)
    is_stuck = method == "ep" and not (run.fit.converged or settings.max_iter)
    if is_stuck and run.fit.inclusion is None:
        return run_method(model, "vi", settings, progress)
    return run


def _is_superseded(objective: Objective, at_mode: Fit) -> bool:
    """Whether Laplace's error is too large, by more than an average could change it."""
    return accuracy_of(objective).laplace_error(at_mode, _ACCEPTED).size > _CLEARLY_OFF


def _better_run(
    model: Model, accuracy: Accuracy, laplace: Fit, settings: Settings, show: bool | str
) -> Run | None:
    """That of the first better method to succeed from Laplace's fit."""
    own = model._objective.centring
    settings = changed(
        settings,
        start=own.seen_from(laplace.centring or own).from_user(laplace.mean),
        start_form=None if laplace.hyper else laplace.form,
        sole_mode=None if accuracy.misleads_laplace else laplace.sole_mode,
    )
    for method in accuracy.better_methods(laplace):
        if laplace.form.name not in model._served.get(method, ()):
            continue
        try:
            run = run_method(model, method, settings, show)
        except FitError:
            continue
        # VI only ever improves on its start, but EP that has not settled may be anywhere.
        if method == "ep" and not run.fit.converged:
            continue
        skewed = accuracy.too_skewed(laplace, run.fit)
        if skewed is None:
            return run
        return run.warning(
            f"The posterior of {_name(model, skewed)} is too skewed for a Gaussian, so its sd and "
            "intervals may be poor. Use fa.mcmc."
        )
    return None


def accurate_run(model: Model, settings: Settings, show: bool | str) -> Run:
    """Laplace's fit if that will do, and else a better method's from there."""
    screens = accuracy_of(model._objective).averages_slowly
    for_laplace = changed(settings, is_superseded=_is_superseded) if screens else settings
    try:
        first = run_method(model, "laplace", for_laplace, show)
    except FitError:
        if not isinstance(model._objective, DensityObjective):
            raise
        return run_method(model, "vi", settings, show).warning(
            "This density has no smooth peak, as a funnel or a kink has none, so even its best "
            "Gaussian may be poor. Use fa.mcmc."
        )
    accuracy = accuracy_of(model._objective)  # now that the fit has settled the prior
    if first.fit.converged:
        error = accuracy.laplace_error(first.fit, _ACCEPTED)
        has_means = error.size <= _ACCEPTED and not accuracy.misleads_laplace
        if has_means and accuracy.keeps_widths(first.fit):
            return first
    elif settings.max_iter or not first.fit.hyper:
        return first  # but the integral over levels may fail by Laplace's method alone

    if better := _better_run(model, accuracy, first.fit, settings, show):
        return better
    if not first.fit.converged:
        return first
    if screens:  # so the first fit may lack its average
        first = run_method(model, "laplace", settings, show)
    return first.warning(
        "Laplace's approximation may be over 0.1 sd off here, and no better method succeeded with "
        "this covariance. Use fa.mcmc."
    )
