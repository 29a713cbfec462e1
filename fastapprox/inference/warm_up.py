"""Tuning the sampler from all its chains together, in windows that end once it mixes well."""

import math
from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.hamiltonian import SHORTEST_PATH, WIDEST_ANGLE, Tuning, transition
from fastapprox.inference.target import Points, Target

# Each window's iterations, and the most steps in a trajectory.
_WINDOWS = ((16, 8), (24, 16), (40, 32), (80, 64), (120, 128), (200, 128))
_ACCEPTANCE = 0.87
_MOST_BLOCKED = 0.4  # of trajectories
_MOST_DENSE = 256  # dimensions in which a dense mass matrix is learned
_GOOD_JUMP = 0.4  # an independent draw would give 1


class _Window:
    """Running sums over iterations, of what tunes the mass matrix and the path."""

    def __init__(self, points: Points, iterations: int) -> None:
        dim, chains = points.position.shape
        self._dense = dim <= min(_MOST_DENSE, iterations * chains / 3)
        self._origins = points.position.mean(1)[:, None], points.gradient.mean(1)[:, None]
        self._sums = np.zeros((2, dim))
        self._products = np.zeros((2, dim, dim) if self._dense else (2, dim))
        self._values_origin = points.values.mean(1)[:, None]
        self._last = points.values
        self._values = np.zeros((3, len(points.values)))
        self._count = 0

    def add(self, points: Points) -> None:
        for i, V in enumerate((points.position, points.gradient)):
            V = V - self._origins[i]
            self._sums[i] += V.sum(1)
            self._products[i] += V @ V.T if self._dense else np.einsum("ij,ij->i", V, V)
        values = points.values - self._values_origin
        jumps = points.values - self._last
        self._values += values.sum(1), *(np.einsum("ij,ij->i", V, V) for V in (values, jumps))
        self._last, self._count = points.values, self._count + len(points.loss)

    def jump(self) -> float:
        """One less the lag-one autocorrelation, of the quantity that moves slowest."""
        mean, square, jumps = self._values / self._count
        return float(np.nan_to_num(jumps / (2 * (square - mean**2))).min())

    def root(self) -> Array | None:
        """Of the inverse mass matrix that minimises the Fisher divergence; None if it overflows.

        It is the geometric mean of the draws' covariance and the inverse of their gradients', so
        it has no Monte Carlo noise where the posterior is Gaussian (Seyboldt and others, 2026).
        """
        means = self._sums / self._count
        products = self._products / self._count
        covariances = products - (means[:, :, None] * means[:, None] if self._dense else means**2)
        variances = covariances.diagonal(0, 1, 2) if self._dense else covariances
        scale = (variances[0] / variances[1]) ** 0.25
        if not np.isfinite(covariances).all():
            return None
        scale = np.where((scale > 0) & (scale < np.inf), scale, 1.0)
        if not self._dense:
            return scale
        draws, gradients = covariances * np.outer(scale, scale) ** [[[-1]], [[1]]]
        ridge = 1e-6 * np.diag(draws.diagonal() + gradients.diagonal() + 1e-100)
        half = np.linalg.cholesky(gradients + ridge)
        values, vectors = np.linalg.eigh(half.T @ (draws + ridge) @ half)
        return scale[:, None] * np.linalg.solve(half.T, vectors * np.abs(values) ** 0.25)


@np.errstate(all="ignore")
def warm_up(
    target: Target,
    points: Points,
    rng: np.random.Generator,
    most_steps: float,
    report: Callable[[], None],
) -> tuple[Points, Tuning]:
    """The chains and their tuning, after not much more than ``most_steps`` steps."""
    tuning = Tuning()
    spent = 0
    recent = np.ones(len(points.loss))
    for number, (iterations, longest) in enumerate(_WINDOWS):
        tuning = tuning._replace(most_steps=longest)
        angles = []
        rates = []
        walls = 0.0
        for i in range(iterations):
            if i == iterations // 4:  # the first iterations only settle
                window = _Window(points, iterations - i)
            points, acceptance, _, blocked, steps = transition(target, points, tuning, rng)
            report()
            walls += blocked.mean() / iterations
            acceptance = np.where(blocked, _ACCEPTANCE - 0.05, acceptance)  # not the step's fault
            # A chain that is stuck must shorten the step, however well the others do.
            rate = np.average(acceptance, weights=1 / (recent + 0.03))
            spent = spent + steps
            recent = 0.6 * recent + 0.4 * acceptance
            change = 3 * (rate - _ACCEPTANCE) / math.sqrt(4 + i)
            tuning = tuning._replace(angle=min(tuning.angle * math.exp(change), WIDEST_ANGLE))
            if i >= iterations // 4:
                window.add(points)
                angles.append(tuning.angle)
                rates.append(acceptance)
        tuning = tuning._replace(angle=float(np.median(angles)))
        jump = window.jump()
        slowest = np.mean(rates, 0).min()
        # The more steps a trajectory takes, the more there is to gain from a longer warm-up.
        settled = jump > _GOOD_JUMP and slowest > 0.4 and tuning.steps <= 3 * 2**number
        if (
            settled
            or number + 1 == len(_WINDOWS)
            or spent + 2 * iterations * tuning.steps > most_steps
        ):
            break
        if (root := window.root()) is not None:
            tuning = tuning._replace(root=root)
        if walls > _MOST_BLOCKED:
            tuning = tuning._replace(path=tuning.path / 2)
        elif number and walls < _MOST_BLOCKED / 2 and tuning.steps < longest:
            # Chains that diffuse move as the path's length, so their jump as its square.
            factor = np.clip(math.sqrt(1.3 * _GOOD_JUMP / max(jump, 1e-9)), 0.7, 2)
            tuning = tuning._replace(
                path=max(tuning.path * factor, min(tuning.path, SHORTEST_PATH))
            )
    return points, tuning
