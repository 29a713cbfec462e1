"""A Bayesian multilayer perceptron."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any, cast

import numpy as np

from fastapprox._arguments import as_count, check_size, listing
from fastapprox._types import Array
from fastapprox.density.approximations import with_covariance
from fastapprox.design.inputs import as_rows, check_indexes, per_row, per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Fit, Model, Objective
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import limit_blas
from fastapprox.network.laplace import gauss_newton_laplace
from fastapprox.network.objective import NetworkObjective
from fastapprox.network.outrun import refuse_outrun
from fastapprox.network.perceptron import Perceptron
from fastapprox.network.predictor import NetworkPredictor, dense_rows
from fastapprox.network.vi import minibatch_vi
from fastapprox.priors.first import FirstPrior, first_of
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.shared import SharedScales
from fastapprox.priors.stated import LearnedNormal, Normal
from fastapprox.priors.terms import Fixed
from fastapprox.tabular.labels import as_labels, declared_order, encode_labels

# Arrays as long as the parameters that a fit holds at once, counting their names as ten.
_VECTORS = 40
_AUTO_FULL = 4_000  # lower than for other models, since the curvature is factored many times
_WIDEST_SD = 5.0
_SHAPING_ROWS = 150  # chosen by the held-out rows of chains that began with 10 or 30
_RESHAPING_RATIO = 2  # of a batch's rows to all earlier ones
_MOST_NUMBERED_CLASSES = 20  # that are taken for classes without a word from the user
_NUMBERS = 'To predict a number, pass task="regression".'


class Network(Model):
    """A tanh perceptron with a Gaussian prior, on standardised inputs and targets.

    Parameters run layer by layer, biases first: ``b1[j]``, then ``W1[i,j]`` from input ``i`` to
    unit ``j``. Two classes have one output, and more have one each.

    Parameters
    ----------
    X : array_like, sparse matrix or data frame of shape (n, d)
        A dense copy is kept.
    y : array_like of shape (n,)
        Labels, or for a regression numbers.
    hidden : sequence of int
        Units in each hidden layer.
    task : {"classification", "regression"}, optional
        By default classification, but it must be given if ``y`` has over 20 different numbers.
    prior : Normal, LearnedNormal or Gaussian, optional
        By default each layer's weight sd is learned. A `Normal` fixes the prior of the weights,
        with scalars or one value a weight. Either way biases are N(0, 1). A `Gaussian` covers all
        parameters; a network's posterior also supplies its classes and standardisation.
    noise_sd : float, optional
        The sd of a regression's noise, in the units of ``y``. By default it is learned.
        Learned sds are in ``post.hyper``.
    classes : array_like, optional
        Every label, in order, for a chain of updates whose first rows may lack one.

    Notes
    -----
    `laplace` uses Gauss-Newton curvature and predicts through the network linearised at the mode.
    It calibrates a learned noise sd, and under the default prior the logits' sds, on left-out rows.
    `vi` fits independent weights on minibatches, and predicts by sampling. Both find one of many
    modes, which ``seed`` selects. ``loss`` raises while any sd is still to be learned.
    """

    _objective: NetworkObjective

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        hidden: Sequence[int] = (32,),
        task: str | None = None,
        prior: Normal | LearnedNormal | Gaussian | None = None,
        noise_sd: float | None = None,
        classes: Any = None,
    ) -> None:
        regression = _is_regression(task, noise_sd, classes)
        units = [as_count(size, "hidden") for size in np.atleast_1d(hidden).tolist()]
        earlier = getattr(prior, "_predictor", None)
        earlier = earlier if isinstance(earlier, NetworkPredictor) else None
        rows, encoding = dense_rows(X, None if earlier is None else earlier.encoding)
        if not rows.size:
            raise ValueError(f"X has shape {rows.shape}, but needs at least one row and column.")
        check_indexes(X=X, y=y)
        classes = _chain_classes(classes, getattr(prior, "classes", None))
        targets, self._classes = _read_targets(y, as_rows(rows), task, classes)

        sizes = (rows.shape[1], *units, targets.shape[1])
        dim = sum((1 + inputs) * outputs for inputs, outputs in pairwise(sizes))
        check_size((_VECTORS, dim), f"Fitting a Network of {dim:,} weights", "Use fewer units.")
        self._tangent = {} if earlier is None else _tangent_to_keep(prior, len(rows))
        if earlier is None:
            predictor = NetworkPredictor(sizes, regression, encoding, *_center_and_scale(rows))
            if regression:
                center, scale = _center_and_scale(targets)
                predictor = replace(predictor, y_center=center.item(), y_scale=scale.item())
        elif (tuple(earlier.sizes), earlier.regression) == (sizes, regression):
            predictor = replace(earlier, linearised=False, coverage=None, anchor=None, seen_rows=0)
        else:
            raise ValueError(
                f"prior is the posterior of a network with layers {tuple(earlier.sizes)}, and "
                f"this one has {sizes}. Give the same columns, hidden and task."
            )

        if regression and noise_sd is None and earlier is not None:
            learned = "noise_sd" in cast(Any, prior).hyper.names
            if earlier.noise and not learned:
                noise_sd = earlier.noise * earlier.y_scale
        noise = 1.0 if not regression else noise_sd and noise_sd / predictor.y_scale
        terms, self._prior = _read_prior(prior, predictor.net)
        if isinstance(terms, Prior) and not regression:
            predictor = replace(predictor, shrinkage=1.0)
        inputs = predictor.standardise(rows)
        targets = (targets - predictor.y_center) / predictor.y_scale
        if self._tangent.get("anchor") is not None:
            refuse_outrun(inputs[:, 1:], "X")
            refuse_outrun(targets, "y")
        objective = NetworkObjective(predictor, inputs, targets, terms, noise, np.empty(0))
        start = np.array([each.start for each in objective.hyperparameters])
        self._objective = replace(objective, values=start)
        self._predictor = predictor
        self._n_obs = len(rows)
        self.dim = predictor.net.dim
        self.names = predictor.net.names()
        self._sizes = sizes
        self._first = first_of(prior) if isinstance(prior, Gaussian) else None

    def _fit(self, method: str, settings: Settings) -> Fit:
        limit_blas()
        if method == "vi":
            return minibatch_vi(self._objective, with_covariance(settings, self.dim, 0))
        settings = with_covariance(settings, self.dim, _AUTO_FULL)
        predictor = replace(self._objective.predictor, **self._tangent)
        return gauss_newton_laplace(replace(self._objective, predictor=predictor), settings)

    def _first_prior(self, fit: Fit) -> FirstPrior | Gaussian | None:
        prior = self._objective.prior
        if prior.sd is None:
            return self._first
        sd = prior.sd.copy()
        if isinstance(fit.prior, Normal):
            sd[np.r_[self._objective.net.weight_spans()]] = fit.prior.sd
        return FirstPrior(prior.mean, sd)

    def __repr__(self) -> str:
        return f"Network({self._n_obs} rows, layers {self._sizes}, dim={self.dim})"

    def _fixed_objective(self) -> Objective:
        if self._objective.hyperparameters:
            raise ValueError(
                "This network learns its sds, so it has no fixed loss. Fit it, then build it again "
                "with prior=post.prior and, for a regression, the noise_sd in post.hyper."
            )
        return self._objective

    def _objective_of(self, q: Gaussian) -> Objective:
        found = getattr(q, "_predictor", None)
        objective = self._objective
        if isinstance(found, NetworkPredictor) and found.weight_sds is not None:
            assert found.noise is not None
            if len(objective.layer_scales) in (0, len(found.weight_sds)):
                return objective.at(objective.unconstrained(found.weight_sds, found.noise))
        return self._fixed_objective()


def _tangent_to_keep(posterior: Any, n_rows: int) -> dict[str, Any]:
    """The predictor's fields that keep an update by Laplace's method in the linearised network.

    Laplace's Gaussian is a posterior for the linearised network alone. Along the many directions
    that it leaves free, the real network changes its fit to the earlier rows. That is worth risking
    only to shape better hidden units: while those rows are few, or if a batch far outnumbers them.
    """
    seen_rows = posterior._record.kept * posterior._predictor.seen_rows
    is_shaped = seen_rows >= max(_SHAPING_ROWS, n_rows / _RESHAPING_RATIO)
    return {"anchor": posterior._predictor.anchor if is_shaped else None, "seen_rows": seen_rows}


def _is_regression(task: str | None, noise_sd: Any, classes: Any) -> bool:
    if task not in (None, "classification", "regression"):
        raise ValueError(f'task must be "classification" or "regression", not {task!r}.')
    if noise_sd is not None:
        if task != "regression":
            raise ValueError('noise_sd applies only to task="regression". Leave it out.')
        if not (isinstance(noise_sd, Real) and 0 < float(noise_sd) < np.inf):
            raise ValueError(f"noise_sd must be a positive number or None, not {noise_sd!r}.")
    if classes is not None and task == "regression":
        raise ValueError('classes does not apply to task="regression". Leave it out.')
    return task == "regression"


def _chain_classes(given: Any, earlier: Array | None) -> Any:
    if given is None:
        return earlier
    if earlier is not None and as_labels(given, "classes").tolist() != earlier.tolist():
        raise ValueError(f"The classes of prior are {listing(earlier)}. Leave classes out.")
    return given


def _read_targets(y: Any, rows: Rows, task: str | None, classes: Any) -> tuple[Array, Array | None]:
    """A column for each output, and the classes."""
    if task == "regression":
        return per_row_numbers(y, "y", rows, signed=True)[:, None], None
    order = declared_order(y)
    y = per_row(y, "y", rows)
    if classes is None and y.dtype.kind == "f" and (fractions := y[np.isfinite(y)] % 1).any():
        raise ValueError(
            f"y has fractions, such as {y[np.isfinite(y)][fractions.argmax()]:g}. "
            f"{_NUMBERS} If these are labels, convert them to text."
        )
    is_undeclared = task is None and classes is None and y.dtype.kind in "iuf"
    if is_undeclared and (count := len(np.unique(y))) > _MOST_NUMBERED_CLASSES:
        raise ValueError(
            f"y has {count:,} different numbers, like a count or a measurement. {_NUMBERS} If "
            'they are labels, pass task="classification".'
        )
    codes, classes = encode_labels(y, classes, False, order)
    check_size((len(y), len(classes)), f"A Network of {len(classes):,} classes", _NUMBERS)
    columns = np.arange(1, 2) if len(classes) == 2 else np.arange(len(classes))
    return (np.asarray(codes)[:, None] == columns).astype(np.float64), classes


def _center_and_scale(columns: Array) -> tuple[Array, Array]:
    return columns.mean(axis=0), np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1.0)


def _read_prior(prior: Any, net: Perceptron) -> tuple[Prior | GaussianPrior, object]:
    """The prior on all parameters, and what to report as used: None if it is to be learned."""
    if isinstance(prior, Gaussian):
        if len(prior.mean) != net.dim:
            raise ValueError(f"prior has {len(prior.mean)} parameters, and the network {net.dim}.")
        # Only the Gaussian is kept, without the frame or rows that a posterior may carry.
        used = Gaussian(prior.mean, scale=prior.scale)
        return GaussianPrior(used.mean, used._form, independent=used._form.independent), used

    if prior is None or (isinstance(prior, LearnedNormal) and prior.groups is None):
        return _learned_prior(net), None
    if not isinstance(prior, Normal):
        raise TypeError(
            "prior must be None, fa.LearnedNormal() without groups, fa.Normal or a Gaussian: a "
            f"network needs a proper prior, and learns one sd a layer. It is {prior!r}."
        )
    mean = np.zeros(net.dim)
    sd = np.ones(net.dim)
    weights = np.r_[net.weight_spans()]
    if not {np.size(prior.mean), np.size(prior.sd)} <= {1, len(weights)}:
        raise ValueError(
            f"prior needs scalars, or one value for each of the network's {len(weights)} weights "
            "(biases are left out)."
        )

    def names() -> list[str]:
        return [name for name in net.names() if name.startswith("W")]

    mean[weights] = prior._ordered("mean", names)
    sd[weights] = prior._ordered("sd", names)
    return GaussianPrior.from_sds(mean, sd), Normal(mean[weights], sd[weights])


def _learned_prior(net: Perceptron) -> Prior:
    """Standard normal biases, and an sd to learn for each layer's weights."""
    spans = net.weight_spans()
    scales = []
    for layer, inputs in enumerate(net.sizes[:-1], 1):
        low = -math.log(inputs) / 2
        # They begin wide: from a narrow start, units switch off for good.
        start = low + math.log(2) if layer < len(spans) else 0.0
        scales.append(Scale(f"sd(W{layer})", start, low, math.log(_WIDEST_SD), empirical=True))
    weights = np.r_[spans]
    layers = np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans])
    biases = np.delete(np.arange(net.dim), weights)
    standard = Fixed(biases, np.zeros(len(biases)), np.ones(len(biases)))
    return Prior((standard, SharedScales(weights, tuple(scales), layers)))
