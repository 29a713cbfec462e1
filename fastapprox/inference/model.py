"""What every model offers: ``loss`` methods to users, an objective and a predictor to methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_vector, check_square_size, listing
from fastapprox._immutable import immutable
from fastapprox._later import Later, on_use, value_of
from fastapprox._types import Array
from fastapprox.design.touched import Touched
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.distribution import Distribution
from fastapprox.gaussian.draws import Draws
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.student import Tails
from fastapprox.inference.cases import Cases
from fastapprox.inference.pending import PendingRows
from fastapprox.inference.row_arguments import RowArguments
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Target, Whitened
from fastapprox.kernels.pairs import Pairs
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.first import First, FirstPrior
from fastapprox.priors.hyper import Hyper

_NO_HYPER = Hyper()


class Objective(ABC):
    """Minus the log of likelihood times prior, in the coordinates of ``centring``.

    Attributes
    ----------
    dim : int
        Number of parameters.
    centring : Centring
        Maps these coordinates to the user's, with unit Jacobian.
    proper : bool
        False if part of the prior is flat, which makes every evidence NaN.
    log_concave : bool
        Whether the posterior is known to be, given any hyperparameters, so that it has one mode and
        light tails.
    integrates : bool
        Whether the posterior averages over hyperparameters that this loss holds fixed.
    optimism : float
        What the log evidence gained when the prior was fitted to the data. Reports take it off.
    """

    dim: int
    centring: Centring = Centring()
    proper: bool = True
    log_concave: bool = False
    integrates: bool = False
    optimism: float = 0.0

    @abstractmethod
    def start(self) -> Array:
        """Where a search begins by default."""

    @abstractmethod
    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient, shaped like ``draws``."""

    @abstractmethod
    def hessian(self, theta: Array) -> Array:
        """The exact Hessian."""

    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """The loss and its gradient at one point."""
        loss, gradient = self.at_draws(theta[None], True)
        assert gradient is not None
        return float(loss[0]), gradient[0]

    def at_user_points(self, points: Array) -> Array:
        """The loss at each column of ``points``, which are on the user's scale."""
        return self.at_draws(np.ascontiguousarray(self.centring.from_user(points).T), False)[0]

    def hyper_given(self, draws: Array, rng: np.random.Generator) -> Hyper:
        """The hyperparameters that this loss integrates out, given draws (as rows) of the rest."""
        return _NO_HYPER

    def at_pairs(self, mean: Array, offsets: Array, gradient: bool) -> Pairs:
        """The loss at ``mean`` ± each column of ``offsets``, with zero gradients unless asked."""
        draws = np.ascontiguousarray(np.vstack([mean + offsets.T, mean - offsets.T]))
        losses, gradients = self.at_draws(draws, gradient)
        above, below = np.split(np.zeros(draws.shape) if gradients is None else gradients, 2)
        return Pairs(losses.reshape(2, -1), (above + below).mean(0) / 2, (above - below).T / 2)

    def hessian_times(self, theta: Array, vector: Array) -> Array:
        """The Hessian times a vector."""
        return self.hessian(theta) @ vector


class Predictor:
    """The part of a model that its posterior keeps: no training data and no prior.

    Subclasses are frozen dataclasses whose fields are arrays, JSON values or other such
    dataclasses, so that they can be pickled and saved.
    """

    freedom: float | None = None  # the residual ones, if the covariance is at an estimated noise sd
    student: Tails | None = None  # the t for which the coefficients' distribution stands
    arguments: RowArguments = RowArguments()
    touched: Touched | None = None  # the user's columns that it reads, if not all
    linearised: bool  # whether its outputs are taken as linear in the parameters

    # How a summary speaks of the model, of its parameters, and of their exponentials.
    model_name: ClassVar[str] = "Density"
    noun: ClassVar[str] = "parameter"
    ratio_name: ClassVar[str] = "exp(mean)"
    ratio_remarks: ClassVar[tuple[str, ...]] = ()
    against_first: ClassVar[bool] = False
    column_axis: ClassVar[int] = 1  # along which an array X has its columns

    def linear_predictor(
        self, q: Gaussian, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the model's output before its link."""
        raise self._no_rows()

    def predict(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """Posterior predictive mean."""
        raise self._no_rows()

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any, groups: str) -> Array:
        """Credible interval of the response's mean."""
        raise self._no_rows()

    def cases(self, q: Distribution, X: Any, offset: Any, groups: str) -> Cases:
        """Rows in memory, ready to be evaluated at draws."""
        raise self._no_rows()

    def over_cases(
        self, compute: Callable[[Cases], Array], q: Distribution, X: Any, offset: Any, groups: str
    ) -> Any:
        """Values for each row, lazily if the model reads ``X`` so."""
        return compute(self.cases(q, X, offset, groups))

    def over_mean_cases(
        self, compute: Callable[[Cases], Array], q: Distribution, X: Any, offset: Any, groups: str
    ) -> Any:
        """The same, where only the average of E[y] over the draws is wanted."""
        return self.over_cases(compute, q, X, offset, groups)

    def design(self, X: Any, groups: str) -> Any:
        """The matrix that takes the coefficients to the linear predictors."""
        raise TypeError(
            f"A {self.model_name} is not linear in its parameters, so it has no design matrix. Use "
            "predict_draws for functions of its predictions."
        )

    @property
    def dispersion_name(self) -> str | None:
        """The hyperparameter that updates go on learning, if there is one."""
        return None

    def first_gaussian(self, first: FirstPrior) -> Gaussian:
        """A first prior on all the parameters; its form may be only a `Precision`."""
        return Gaussian._of(first.mean, Diagonal(first.sd), first.centring)

    def constrain(self, draws: Array) -> Array:
        """Map parameters (last axis) from the Gaussian's scale to the model's own."""
        return draws

    def constrained_names(self) -> dict[int, str]:
        """Position and plain name of each parameter that ``constrain`` changes."""
        return {}

    def _no_rows(self) -> TypeError:
        return TypeError(
            "A Density has no rows to predict. Push post.sample(size) through your own model."
        )


class Conditional(NamedTuple):
    """The Gaussian of the coefficients given these unconstrained values of the hyperparameters.

    ``log_density`` is the log evidence given them plus their log prior, where a search found it.
    """

    values: Array
    mean: Array
    form: Form
    log_density: float | Later[float] = np.nan


@immutable(eq=False)
class Fit:
    """A Gaussian in the objective's coordinates, and how the search for it went.

    Attributes
    ----------
    mean : ndarray
    form : Form
    log_evidence, log_evidence_se : float
    converged : bool
    notes : tuple of str
        Sentences for the summary. If the fit did not converge they join the warning.
    prior : object
        The prior as used, if the fit learned it.
    predictor : Predictor or None
        Replaces the model's, if the fit learned part of it.
    objective : Objective or None
        That of the model's own rows, for which a regression's fit stands.
    centring : Centring or None
        Replaces the objective's, if the fit ran in other coordinates.
    hyper : Hyper
        The posterior of what the fit learned besides the coefficients.
    hyper_covariance : ndarray or None
        The inverse of their information, on their unconstrained scales.
    sole_mode : ndarray or None
        Their mode on those scales, if all have priors and nothing suggests another mode.
    level_skew : ndarray or None
        How far the group effects' modes are from their means, to leading order and with the fixed
        effects given, if Laplace's integral over them found that.
    mean_shift : callable or None
        Gives the mean less this mode, to leading order, by differences over so many sds.
    conditional : Conditional or None
        For central values of the hyperparameters, before any averaging over them.
    carried : Conditional or None
        The one from which an update is to divide the prior, leaving a quadratic for the rows.
    inclusion : ndarray or None
        Each coefficient's probability of not being zero, if the prior lets any be.
    warnings : tuple of str
        Sentences for the summary that are also warned of, once the fit is known to be the last.
    contradicts_prior : bool
        Whether the rows conflict with a Gaussian prior by more than chance.
    pending : PendingRows or None
        The rows for which the Gaussian cannot stand in an update.
    remedy : str or None
        What to do if it did not converge, where more iterations would not help.
    """

    mean: Array
    form: Form
    log_evidence: on_use[float] = on_use()
    converged: bool = True
    log_evidence_se: float = 0.0
    notes: on_use[tuple[str, ...]] = on_use(())
    prior: on_use[object] = on_use(None)
    predictor: Predictor | None = None
    objective: Objective | None = None
    centring: Centring | None = None
    hyper: on_use[Hyper] = on_use(_NO_HYPER)
    hyper_covariance: on_use[Array | None] = on_use(None)
    sole_mode: Array | None = None
    inclusion: Array | None = None
    conditional: Conditional | None = None
    carried: Conditional | None = None
    level_skew: Array | None = None
    mean_shift: Callable[[float], Array] | None = None
    warnings: tuple[str, ...] = ()
    contradicts_prior: bool = False
    pending: PendingRows | None = None
    remedy: str | None = None


class Model(ABC):
    """Data and a prior. Fitting never changes a model.

    Attributes
    ----------
    dim : int
        Number of parameters.
    names : sequence of str
        Their names.
    """

    dim: int
    names: Sequence[str]
    _objective: Objective
    _predictor: Predictor
    _n_obs: int | None = None
    _classes: Array | None = None
    _prior: object = None
    _first: FirstPrior | Gaussian | None = None
    _notes: tuple[str, ...] = ()
    # The covariance forms that each method offers.
    _served: ClassVar[dict[str, tuple[str, ...]]] = {
        "laplace": ("full", "diagonal"),
        "vi": ("full", "diagonal"),
    }

    @property
    def _lazy_names(self) -> Sequence[str]:
        return tuple(self.names)

    @abstractmethod
    def _fit(self, method: str, settings: Settings) -> Fit:
        """Apply one of the methods that it serves."""

    @property
    def _is_light(self) -> bool:
        """Whether a result may keep it alive: it is small, and shares no array with the user."""
        return False

    def _completed(self, fit: Fit) -> Fit:
        """With all that a result needs besides the Gaussian and the warnings."""
        return fit

    def _first_prior(self, fit: Fit) -> First | Later[First]:
        """The prior that began the chain of updates which ends in this fit."""
        return self._first

    def _whole(self) -> Self:
        """Itself; or if it left out empty columns, a model of them all, for any use but a fit."""
        return self

    def _fixed_objective(self) -> Objective:
        """The objective, for uses that cannot learn a prior."""
        return self._objective

    def _objective_of(self, q: Gaussian) -> Objective:
        """The objective that ``q`` approximates: a learned prior takes the values ``q`` found."""
        return self._fixed_objective()

    def _marginal_loss(self, q: Gaussian, points: Array) -> Array:
        """At each column of ``points``, minus the log of the posterior that ``q`` approximates."""
        return self._objective_of(q).at_user_points(points)

    @property
    def _rough_method(self) -> str:
        """The method that gives a sampler its start."""
        return "laplace"

    def _integrates(self, q: Gaussian) -> bool:
        """Whether the posterior that ``q`` approximates averages over some hyperparameter."""
        return self._objective.integrates

    def _target(self, q: Gaussian, rng: np.random.Generator, marginalise: bool) -> Target:
        """The posterior for a sampler, which if ``marginalise`` may have fewer coordinates."""
        return Whitened(self._objective_of(q), q)

    def _after_sampling(
        self, q: Gaussian, draws: Draws, hyper: Hyper, rng: np.random.Generator
    ) -> tuple[Predictor, Hyper, object]:
        """The predictor, hyperparameters and prior that go with draws started from ``q``."""
        hyper = self._objective.hyper_given(draws._points.T, rng) or hyper
        return self._predictor, hyper, getattr(q, "prior", value_of(self._prior))

    def _point(self, w: ArrayLike, name: str = "w") -> Array:
        return self._objective.centring.from_user(as_vector(w, name, self.dim))

    def loss_and_gradient(self, w: ArrayLike) -> tuple[float, Array]:
        """Minus the log of likelihood times prior, constants included, and its gradient.

        Parameters
        ----------
        w : array_like of shape (dim,)
            The parameters.

        Returns
        -------
        loss : float
        gradient : ndarray of shape (dim,)
        """
        model = self._whole()
        objective = model._fixed_objective()
        with using_threads():
            loss, gradient = objective.loss_and_gradient(model._point(w))
        return loss, objective.centring.gradient_to_user(gradient)

    def loss(self, w: ArrayLike) -> float:
        """Minus the log of likelihood times prior at ``w``, constants included."""
        model = self._whole()
        objective = model._fixed_objective()
        with using_threads():
            return float(objective.at_draws(model._point(w)[None], False)[0][0])

    def loss_gradient(self, w: ArrayLike) -> Array:
        """Gradient of `loss` at ``w``, of shape (dim,)."""
        return self.loss_and_gradient(w)[1]

    def loss_hessian(self, w: ArrayLike) -> Array:
        """Hessian of `loss` at ``w``, of shape (dim, dim)."""
        check_square_size(self.dim, "loss_hessian", "Use loss_hessian_vector.")
        model = self._whole()
        objective = model._fixed_objective()
        with using_threads():
            hessian = objective.hessian(model._point(w))
        to_user = objective.centring.gradient_to_user
        return to_user(to_user(hessian).T)

    def loss_hessian_vector(self, w: ArrayLike, v: ArrayLike) -> Array:
        """Hessian of `loss` at ``w`` times ``v``, without forming the Hessian."""
        model = self._whole()
        objective = model._fixed_objective()
        with using_threads():
            product = objective.hessian_times(model._point(w), model._point(v, "v"))
        return objective.centring.gradient_to_user(product)


def as_model(model: object) -> Model:
    """Refuse anything but a model."""
    if not isinstance(model, Model):
        raise TypeError(
            "model must be a model, such as fa.Logistic(X, y) or fa.Density(log_density, start), "
            f"not a {type(model).__name__}."
        )
    return model


def check_pair(model: Model, q: Distribution, name: str, kind: type = Gaussian) -> None:
    """Refuse a distribution that cannot be of this model's parameters."""
    as_model(model)
    if not isinstance(q, kind):
        raise TypeError(
            f"{name} must be a fa.Gaussian, or a posterior from fa.laplace, fa.vi or fa.ep, not a "
            f"{type(q).__name__}."
        )
    if q.dim != model.dim:
        raise ValueError(
            f"{name} has {q.dim:,} entries, but the model has {model.dim:,} parameters. Pass the "
            "model that it was fitted to."
        )
    ours, theirs = (getattr(each, "columns", None) for each in (model._lazy_names, q._labels))
    if isinstance(q._labels, tuple) and set(q._labels) == set(model._lazy_names):
        ours = tuple(model._lazy_names)
        theirs = q._labels
    if ours and theirs and ours != theirs:
        raise ValueError(
            f"{name} has the columns {listing(theirs)}, but the model has {listing(ours)}. Pass "
            "the model that it was fitted to."
        )
