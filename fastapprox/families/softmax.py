"""Multinomial logistic regression."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.curvature import weigh
from fastapprox.design.rows import Rows
from fastapprox.families import class_probabilities
from fastapprox.families.logistic import LogisticFamily
from fastapprox.families.responses import read_classes
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.family import Family, LeftOut, Responses
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.model import ALL_FORMS, RegressionModel
from fastapprox.inference.noise import CLASSES
from fastapprox.kernels.families.softmax import softmax_terms
from fastapprox.kernels.families.softmax_average import softmax_average, tile
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.stated import Flat, GroupPrior, Normal

_MANY_CLASSES = 256  # with fewer, a probability for each is no larger than an ordinary X


class _Classes(Family):
    """What users see of a softmax, however many classes it has."""

    ratio_name = "odds ratio"

    def __init__(self, predictors: int) -> None:
        self.predictors = predictors
        self.predictor_shape = (predictors,)
        self.mean_shape = (predictors + 1,)

    @classmethod
    def with_predictors(cls, predictors: int) -> Family:
        """Two classes take the faster logistic kernels."""
        return Multinomial(predictors) if predictors > 1 else _TwoClasses(predictors)

    def prefixes(self, classes: Array | None) -> tuple[str, ...]:
        """The classes after the first."""
        assert classes is not None
        return tuple(f"{label}:" for label in classes[1:].tolist())

    def information(self, mean: Array, variance: Array) -> Array:
        """The mutual information of each row's class and its linear predictors."""
        if mean.ndim == 1:
            return class_probabilities.information(mean[:, None], variance[:, None, None])
        return class_probabilities.information(mean, variance)

    def losses(self, eta: Array, y: Array) -> Array:
        """Minus the log probability of the observed class, at draws of the linear predictors."""
        from scipy.special import log_softmax

        logs = log_softmax(np.insert(eta, 0, 0, axis=1), axis=1)
        return -logs[np.arange(len(y)), y.astype(np.intp)]


class _TwoClasses(_Classes, LogisticFamily):
    """The logistic likelihood, with a probability for each class."""

    name = "Softmax"
    noise = CLASSES

    def means(self, eta: Array) -> Array:
        """Each class's probability."""
        return np.concatenate([self.response(-eta), self.response(eta)], 1)

    def predict(self, mean: Array, variance: Array) -> Array:
        """Each class's expected probability."""
        return np.stack([self.predictive(side, variance) for side in (-mean, mean)], -1)

    def band(self, mean: Array, variance: Array, level: float) -> Array:
        """A central interval for each class's probability."""
        return np.stack([Pointwise.band(self, side, variance, level) for side in (-mean, mean)], 1)


class Multinomial(_Classes):
    """A linear predictor for each class after the first; τ is a row's weighted probabilities."""

    name = "Softmax"
    noise = CLASSES
    averages_exactly = False

    def __init__(self, predictors: int, level: int = 0, seed: int = 0) -> None:
        super().__init__(predictors)
        self.tau_shape = self.mean_shape
        self._level = level
        self._seed = seed

    def on_points(self, level: int, seed: int) -> Family:
        """The family that averages on another set of points, four times as many at each level."""
        return Multinomial(self.predictors, level, seed)

    def tally(self, y: Array, weight: Array | None) -> Array:
        """Each class's weight."""
        return np.bincount(y.astype(np.intp), weight, self.predictors + 1)

    def intercepts(self, rows: Rows, data: Responses, share: Array, total: float) -> Array:
        """Log odds against the first class, with half an observation added to each."""
        logs = np.log(share + 0.5 / total)
        return logs[1:] - logs[0]

    def _terms(self, data: Responses, loss: Array, eta: Array) -> Array:
        """Add each draw's loss, overwrite ``eta`` with its slopes, and return the last τ."""
        n = len(data.y)
        weight = frozen(np.ones(n)) if data.weight is None else data.weight
        shares = np.empty((self.predictors + 1, n))
        softmax_terms(eta.reshape(-1, self.predictors, n), data.y, weight, loss, shares)
        return shares.T

    def at_point(
        self, block: Block, bias: Array, slopes: Array, data: Responses, gradient: Array, tau: bool
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and each row's τ."""
        loss = np.zeros(1)
        shares = block.through(bias, slopes, partial(self._terms, data, loss), gradient)
        return float(loss[0]), shares

    def on_average(
        self, block: Block, eta: Array, variance: Array, data: Responses, gradient: Array
    ) -> tuple[float, Array]:
        """As `at_point`, but expected; ``variance`` and the curvature are for pairs of classes."""
        m = self.predictors
        rules = class_probabilities.rules(m, self._level, self._seed)
        weight = np.ones(len(eta)) if data.weight is None else data.weight
        given = (frozen(np.ascontiguousarray(part)) for part in (eta, variance, data.y, weight))
        slopes = np.zeros(eta.shape)
        tau = np.zeros(variance.shape)
        loss = softmax_average(*given, rules, (slopes, tau, np.empty((m, m)), tile(m)))
        block.add_transposed(slopes, gradient)
        return loss, tau

    def at_draws(
        self, block: Block, bias: Array, slopes: Array, data: Responses, loss: Array, gradient: Any
    ) -> None:
        """Add to each draw's ``loss``, and to its ``gradient`` unless that is None."""
        block.through(bias, slopes, partial(self._terms, data, loss), gradient)

    def curvature_slope(self, mean: Array, variance: Array, data: Responses) -> Array:
        """The gradient in each row's linear predictors of tr(curvature × variance)."""
        tau = self._terms(data, np.zeros(1), mean.T.copy())
        shares = tau[:, 1:] / np.maximum(tau.sum(1, keepdims=True), 1e-300)
        return weigh(
            tau, variance.diagonal(0, 1, 2) - 2 * np.einsum("iab,ib->ia", variance, shares)
        )

    def response(self, eta: Array) -> Array:
        """Each class's probability."""
        logits = np.concatenate([np.zeros_like(eta[:, :1]), eta], axis=1)
        return class_probabilities.softmax(logits)

    def predict(self, mean: Array, variance: Array) -> Array:
        """Each class's expected probability."""
        return class_probabilities.expected(mean, variance)

    def band(self, mean: Array, variance: Array, level: float) -> Array:
        """A central interval for each class's probability."""
        return class_probabilities.band(mean, variance, level)

    def left_out(
        self, method: str, mean: Array, variance: Array, y: Array, trials: Array, part: Array
    ) -> LeftOut:
        """Divide out each row's site, which is a matrix."""
        m = mean.shape[1]
        observed = (np.arange(len(y)), y.astype(np.intp))
        products = class_probabilities.products(mean, variance * (method != "laplace"))
        shares = products.sum(2)
        tau = (shares[:, 1:, None] * np.eye(m) - products[:, 1:, 1:]) * part[:, None, None]
        shares[observed] -= 1
        slope = shares[:, 1:] * part[:, None]
        values, vectors = np.linalg.eigh(variance)
        root = vectors * np.sqrt(np.maximum(values, 0))[:, None]
        leverages, axes = np.linalg.eigh(root.mT @ tau @ root)
        root = root @ axes / np.sqrt(np.maximum(1 - leverages, 1e-8))[:, None]
        spread = root @ root.mT
        moved = mean + (spread @ slope[..., None])[..., 0]
        without, within = (
            np.log(np.maximum(class_probabilities.expected(*moments)[observed], 1e-300))
            for moments in ((moved, spread), (mean, variance))
        )
        return LeftOut(without, within, leverages[:, -1], slope)


class Softmax(RegressionModel):
    """Multinomial logistic regression.

    Each class after the first has a block of coefficients, as contrasts with the first. A prior
    of mean zero treats all classes alike, so renaming them changes no prediction of a full fit.

    Parameters
    ----------
    X, prior, intercept, intercept_prior, weights, group_prior
        As for `Logistic`.
    y : array_like of shape (n,)
        Labels.
    classes : sequence, optional
        All labels, in order. By default, those that occur, sorted.
    """

    _family = Multinomial
    _served: ClassVar = {
        "laplace": (*ALL_FORMS, "kronecker"),
        "vi": ("full", "diagonal", "kronecker"),
    }

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        classes: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        self._build(
            X, y, intercept, Stated(prior, intercept_prior, group_prior), classes, weights=weights
        )

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        outcome = read_classes(y, rows, classes, binary=False, order=self._order)
        assert outcome.classes is not None
        if rows.in_memory and (count := len(outcome.classes)) > _MANY_CLASSES:
            remedy = "If y is an id, it cannot be the response; else merge the rare classes."
            check_size((rows.n, count), f"The probabilities of y's {count:,} classes", remedy)
        return outcome
