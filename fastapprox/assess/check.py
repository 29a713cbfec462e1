"""How wrong an approximation is, and its correction by importance sampling."""

import math
from dataclasses import dataclass

import numpy as np

from fastapprox._arguments import as_count, as_fraction, as_rng, check_size
from fastapprox._layout import paragraphs
from fastapprox._types import Array, Seed
from fastapprox.assess.errors import Estimates, by_chains
from fastapprox.assess.importance import target_of
from fastapprox.assess.weights import Weighed, weigh
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Model, Objective
from fastapprox.kernels.runtime.threads import limit_blas, using_threads

# The most that a mean and an sd may be off, for each grade but the last.
_GRADES = {"Good": (0.1, 0.1), "Fair": (0.3, 0.2), "Poor": (math.inf, math.inf)}
_COSTLY = 2e8  # rows × coefficients × draws, beyond which draws are spent sparingly
_CHAIN_WORK = 4e9  # rows × coefficients × steps
_FEWEST_STEPS = 400
# A density of few parameters may hide a shelf that chains take long to find.
_FEW = 30
_LONG = 256
_SHORT = 24
_MANY_ROWS = 100  # for each coefficient
_DISAGREEMENT = 0.1  # between chains and corrected moments, that discredits the weights


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The result of `check`. Printing it gives a verdict.

    Attributes
    ----------
    mean_error, sd_error : float
        The worst coefficient's: in posterior sds, and as a fraction of the posterior sd. What noise
        could explain is taken off, and a mode that nothing visited is not counted, so they err low.
    khat : float
        Shape of the weights' tail. Above 0.7, no practical number of draws would do.
    ess : float
        Effective number of draws.
    reliable : bool
        Whether the corrected figures, which follow, can be used. In many dimensions they often
        cannot, although every mean and sd of the approximation is good.
    log_evidence, log_evidence_se : float
        The corrected evidence and its standard error. NaN under a flat prior.
    kl : float
        KL divergence from the approximation to the posterior: evidence minus ELBO.
    mean, sd : ndarray of shape (dim,)
        Corrected moments.
    """

    mean_error: float
    sd_error: float
    khat: float
    ess: float
    reliable: bool
    log_evidence: float
    log_evidence_se: float
    kl: float
    mean: Array
    sd: Array
    _draws: Array
    _weights: Array
    _verdict: tuple[str, ...]

    def __repr__(self) -> str:
        return paragraphs(self._verdict)

    def interval(self, level: float = 0.95) -> Array:
        """Corrected central intervals, which follow any skew.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (dim, 2)
        """
        ends = 0.5 + as_fraction(level, "level") * np.array([-0.5, 0.5])
        return np.quantile(self._draws, ends, 1, method="inverted_cdf", weights=self._weights).T

    def sample(self, size: int, seed: Seed = None) -> Array:
        """Corrected draws, resampled with replacement from those that were weighed.

        Parameters
        ----------
        size : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray of shape (size, dim)
        """
        size = as_count(size, "size", 0)
        check_size((size, len(self.mean)), "sample", "Draw fewer at a time.")
        return self._draws.T[as_rng(seed).choice(len(self._weights), size, p=self._weights)]


def _next_step(model: Model, q: Gaussian, grade: str, reliable: bool) -> str:
    method = getattr(q, "method", None)
    exact = "fa.mcmc(model, start=post)"
    if grade == "Good":
        return f"Next: use the fit. If tails matter, {exact} is exact."
    better = {"laplace": ("vi", "ep"), None: ("vi", "ep"), "vi": ("ep",)}.get(method, ())
    served = " or ".join(f"fa.{name}" for name in better if name in model._served)
    steps = [f"try {served}"] if served else []
    if q._form.independent and q.dim > 1:
        steps = ['try fa.vi with covariance="full", which sees correlations']
    steps = ["use this result's mean, sd and interval()"] * reliable + steps
    return f"Next: {''.join(step + '; or ' for step in steps)}get the exact answer from {exact}."


def _sizes(model: Model, q: Gaussian, found: Estimates, resolved: bool) -> tuple[str, str]:
    """The grade, and the sentences that give the errors."""
    errors = found.errors(q.mean, q.sd)
    names = model._lazy_names
    worst = errors.argmax(1)
    ceilings = found.ceilings(q)
    mean, sd = errors.max(1)
    grade = next((name for name, most in _GRADES.items() if (errors.max(1) <= most).all()), "Poor")
    side = "small" if q.sd[worst[1]] < found.sd[worst[1]] else "large"
    means = f"the worst mean, of {names[worst[0]]!r}, is off by {mean:.2f} sd"
    sds = f"the worst sd, of {names[worst[1]]!r}, is {sd:.0%} too {side}"
    text = means if mean >= 0.005 else "no mean is measurably off"
    text += f", and {sds}." if sd >= 0.005 else ", and no sd is measurably off."
    if not resolved:
        text += (
            " These are lower bounds: the chains that measured them were cut short, and allow "
            f"{ceilings[0]:.2f} sd and {ceilings[1]:.0%} or more."
        )
        if grade != "Poor" and not (ceilings <= _GRADES["Fair"]).all():
            grade = "Uncertain"
    return grade, f"{grade}: {text}"


def _correction(weighed: Weighed, reliable: bool, fixed: bool, grade: str) -> str:
    """What the importance weights show; ``fixed`` says that the model learns no hyperparameter."""
    effective = f"{weighed.ess:,.0f} of {weighed.weights.size:,} draws are effective"
    if reliable:
        aside = "" if weighed.light_tail else " The weights are nearly equal, so k-hat says little."
        figures = f"k-hat is {weighed.khat:.2f}, and {effective}."
        return f"The corrected figures can be used: {figures}{aside}"
    if not weighed.enough:
        cause = f"A few draws carry the weight: {effective}."
        if grade == "Good":
            cause += " In many dimensions that happens even to a good fit."
    elif not (weighed.light_tail or weighed.nearly_equal):
        cause = f"The weights have a heavy tail, with a k-hat of {weighed.khat:.2f}."
    elif fixed:
        cause = "The chains that measured those errors found mass that its draws missed."
    else:
        cause = "It holds the hyperparameters fixed, unlike the chains that measured those errors."
    if grade == "Good":
        return f"The fit needs no correction, and importance sampling gives none. {cause}"
    return f"Importance sampling cannot correct the fit. {cause}"


def _corrected_draws(
    q: Gaussian, weighed: Weighed, draws: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draws as columns, and their probabilities."""
    if weighed.weights.size >= draws or not weighed.nearly_equal:
        points = np.hstack([weighed.offsets, -weighed.offsets]) + q.mean[:, None]
        return points, weighed.weights.ravel() / weighed.weights.size
    # Few were weighed, since the posterior is all but Gaussian. Too few for quantiles.
    found = weighed.estimates
    points = found.mean + (q.sample(draws, rng) - q.mean) * (found.sd / q.sd)
    return points.T, np.full(draws, 1 / draws)


def _as_if_concave(objective: Objective, fixed: bool) -> bool:
    """Whether it is log-concave, but for a dispersion that very many rows pin down."""
    if isinstance(objective, Regression) and objective.rows.n > _MANY_ROWS * objective.dim:
        return fixed or not objective.levels
    return fixed and objective.log_concave


def check(model: Model, post: Gaussian, *, draws: int = 4000, seed: Seed = 0) -> Check:
    """Measure the error of an approximation's means and sds, and correct them if that can be done.

    Draws from the approximation are weighed against the posterior. Unless that settles the matter,
    Markov chains started from it measure the errors, which they can in any dimension.

    Parameters
    ----------
    model : any model
    post : Posterior or Gaussian
    draws : int
        To weigh; at least 100. On large data fewer are used if those settle the matter.
    seed : int or numpy.random.Generator

    Returns
    -------
    Check
        Print it for a verdict in words.
    """
    objective = target_of(model, post, "post")
    model = model._whole()
    draws = as_count(draws, "draws", 100)
    check_size((draws, post.dim), "check", "Use fewer draws, or judge the fit by fa.loo.")
    rng = as_rng(seed)
    work = (model._n_obs or 1) * post.dim
    # The weights are those of fixed hyperparameters, and only a log-concave tail hides nothing.
    fixed = not model._integrates(post)
    concave = _as_if_concave(model._objective, fixed)
    with using_threads():
        limit_blas()
        weighed = weigh(objective, post, draws, work * draws > _COSTLY, rng)
        found = weighed.estimates
        resolved = True
        reliable = weighed.nearly_equal or (weighed.light_tail and weighed.enough)
        if not (
            reliable and concave and 2 * weighed.ess > weighed.weights.size and found.resolves(post)
        ):
            least = _SHORT if concave or post.dim > _FEW else _LONG
            most = np.clip(_CHAIN_WORK / work, _FEWEST_STEPS, 3000 if post.dim <= _FEW else 1000)
            target = model._target(post, rng, marginalise=False)
            found, resolved = by_chains(target, post, objective.centring, least, most, rng)
        mean, sd, margins = weighed.estimates
        both = found._replace(margins=np.hypot(found.margins, margins))
        reliable = bool(reliable and both.errors(mean, sd).max() <= _DISAGREEMENT)
        kept = _corrected_draws(post, weighed, draws, rng)

    grade, sizes = _sizes(model, post, found, resolved)
    verdict = [sizes, _correction(weighed, reliable, fixed, grade)]
    evidence = se = math.nan
    if objective.proper and fixed:
        evidence = weighed.log_mean
        se = math.hypot(weighed.log_mean_se, post._form.log_det_se / 2)
        verdict += [
            f"Log evidence {evidence:.3f} ± {se:.3f}; KL divergence {weighed.kl:.3g}."
        ] * reliable
    verdict += ["This check cannot see a mode that the fit missed."] * (not concave and fixed)
    verdict.append(_next_step(model, post, grade, reliable))
    errors = found.errors(post.mean, post.sd).max(1).tolist()
    figures = weighed.khat, weighed.ess, reliable, evidence, se, weighed.kl, mean, sd
    return Check(errors[0], errors[1], *figures, *kept, tuple(verdict))
