"""A term whose hyperparameters θ are learned: its precision is Q(θ) = Σ wₖ(θ) Sₖ.

A subclass states the matrices, their weights and log det Q. All that a search or a sampler needs
follows here, through the derivatives of those few numbers.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.exchangeable import uncoupled
from fastapprox.gaussian.form import Precision
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.hyperparameters import Hyperparameter
from fastapprox.priors.matrices import Matrices
from fastapprox.priors.terms import Moments, PriorTerm

_STEP = 1e-30


class Weights(NamedTuple):
    """For each of some points: w, log det Q, and their derivatives.

    The shapes are (points, matrices) and (points,). The derivatives have a second axis for θ.
    """

    weights: Array
    log_det: Array
    weight_rates: Array
    log_det_rates: Array


@dataclass(frozen=True, eq=False)
class LearnedTerm(PriorTerm):
    """Its mean is zero. Its precision must be positive definite within the limits on θ."""

    hyperparameters: tuple[Hyperparameter, ...] = field()

    @property
    @abstractmethod
    def matrices(self) -> Matrices:
        """The Sₖ."""

    @abstractmethod
    def weights(self, values: Array) -> tuple[Array, Array]:
        """The wₖ (last axis) and log det Q.

        Unless `weights_at` is overridden, it must be analytic: ``values`` may then be complex.
        """

    @property
    def is_sampled(self) -> bool:
        """Whether its hyperparameters have priors. Without, a sampler holds them at their mode."""
        return all(each.prior is not None for each in self.hyperparameters)

    @cached
    def index(self) -> Array | slice:
        """Its positions; as a slice if they are a run, so that indexing makes no copy."""
        first = int(self.positions[0])
        is_run = (np.diff(self.positions) == 1).all()
        return slice(first, first + len(self.positions)) if is_run else self.positions

    def weights_at(self, points: Array) -> Weights:
        """For each row of ``points``.

        The derivatives are exact, by a complex step: Im f(θ + ih) / h has no cancellation.
        """
        weights, log_det = self.weights(points[:, None] + 1j * _STEP * np.eye(points.shape[1]))
        return Weights(
            weights[:, 0].real, log_det[:, 0].real, weights.imag / _STEP, log_det.imag / _STEP
        )

    def precision(self, values: Array) -> Precision | None:
        """Q."""
        return self.matrices.weighted(self.weights(values)[0])

    def penalty(self, coefficients: Array, weights: Array) -> tuple[Array, Array]:
        """For a sampler: ½ uᵀ Sₖ u, of shape (chains, matrices), and Q u.

        ``coefficients`` u are of shape (linear predictors, positions, chains).
        """
        predictors = len(coefficients)
        apart = coefficients if predictors == 1 else uncoupled(coefficients, predictors)
        products = self.matrices.times(apart.swapaxes(0, 1))
        forms = np.einsum("kimc,mic->kc", products, coefficients).T / 2
        return forms, np.einsum("kimc,kc->mic", products, np.ascontiguousarray(weights.T))

    def score(self, values: Array, moments: Moments) -> Score:
        """With D = ∂Q/∂θ and A = Q⁻¹ - Σ, the gradient is ½ tr(D A) - ½ mᵀ D m.

        Fisher's information ½ tr(Dₐ A Dᵦ A) would need all of A. But A is the expectation of m mᵀ,
        so ½ (Dₐ m)ᵀ A (Dᵦ m) stands for it: the average information of Gilmour, Thompson and Cullis
        (1995). Subclasses whose Q has small blocks have Fisher's own in closed form.
        """
        matrices = self.matrices
        count = moments.predictors
        found = self.weights_at(values[None])
        rates = found.weight_rates[0]
        at = self.positions + np.arange(0, len(moments.mean), len(moments.mean) // count)[:, None]

        covariances = moments.covariances(*(self.positions[each] for each in matrices.lower[:2]))
        informed = count * (found.log_det_rates[0] - rates @ matrices.traces(covariances)) / 2
        pulls = np.tensordot(rates, matrices.times(moments.mean[at].T), 1).T  # D m
        apart = uncoupled(pulls, count)
        gradient = informed - np.tensordot(moments.corrected[at], apart) / 2

        prior = matrices.weighted(found.weights[0])
        whole = np.zeros((len(moments.mean), len(values)))
        whole[at] = apart
        average = np.tensordot(apart, [prior.solve(each) for each in pulls], ([0, 1], [0, 1]))
        average -= whole.T @ moments.form.solve(whole)
        # A form that ignores correlations can make it indefinite.
        sizes, axes = np.linalg.eigh(average / 2)
        average = axes * np.maximum(sizes, 0) @ axes.T
        # It vanishes with m, but by Cauchy and Schwarz Fisher's is no less than this.
        information = np.maximum(average.diagonal(), 2 * informed**2 / at.size)
        coupling = average - np.diag(average.diagonal())
        return Score(gradient, information, np.ones(len(values)), abs(informed), coupling)
