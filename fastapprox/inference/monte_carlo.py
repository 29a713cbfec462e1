"""Monte Carlo variational inference, for any objective that has gradients.

With its draws held fixed, the reparameterised ELBO is an ordinary smooth function, which L-BFGS
maximises with no learning rate. That matters on funnels and ridges, where the ELBO is so flat in
one direction that stochastic gradient steps seem to have settled long before they have.

Each *stage* maximises the ELBO of a fresh and larger sample, from where the last one ended and with
its curvature. Every step uses the whole sample: where classes separate, rare draws give the ELBO
its shape, and a model of it from fewer draws sends steps far astray. Draws come in antithetic pairs
with exact second moments, so the noise is only as large as the target's departure from a Gaussian.

Monte Carlo error falls only as the root of the work, so ``tol`` is read more loosely here: a fit
has converged when the standard error of every mean (in sds) and of every sd (as a fraction) is
below ``20 * tol``, and the last two stages agree as well as such errors allow. While it has used
few draws it aims lower, since few draws may also have missed a rare region.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.inference.model import Fit, Objective
from fastapprox.inference.reparameterisation import FullRank, MeanField, Reparameterisation
from fastapprox.inference.settings import Settings
from fastapprox.kernels import linalg
from fastapprox.optimize.lbfgs import InverseHessian, descend
from fastapprox.optimize.line_search import Point

_ERROR_PER_TOL = 20.0
_MANY_PAIRS = 40_000
_MAX_ITER = 5000
# A fit gives up after this many times the pairs that unit noise would need.
_BUDGET = 2000
# A stage's draws come in at most this many batches, whose spread gives the error.
_BATCHES = 16
_STEPS_A_STAGE = 60
# A stage ends once a move reaches this far: beyond, its coordinates and draws say little.
_FURTHEST = 2.0
# Numbers in the draws that are evaluated together, and that are standardised together.
_CHUNK_SIZE = 2**20
_BLOCK_SIZE = 2**21
# A stage with more numbers than this draws them again at each step.
_KEPT_SIZE = 2**23


@np.errstate(all="ignore")
def monte_carlo_vi(objective: Objective, mean: Array, form: Form, settings: Settings) -> Fit:
    """Maximise the ELBO over Gaussians of the same kind as ``form``, starting from it.

    ``settings.draws`` is the least number of draws in a step; more are added as ``tol`` requires.
    """
    check_size((settings.draws or 1, objective.dim), "Each step of fa.vi", "Use fewer draws.")
    search = _Search(objective, mean, form, settings)
    target = _ERROR_PER_TOL * settings.tol
    search.travel()
    pairs = 4 * search.least_pairs
    error = np.inf
    while not search.exhausted():
        aim = target * np.clip(np.sqrt(search.pairs_spent / _MANY_PAIRS), 0.2, 1)
        if error <= aim:
            break
        if error < np.inf:
            pairs = int(pairs * np.clip(1.3 * (error / aim) ** 2, 2, 6))
        error = search.refine(pairs, target)

    log_evidence, se = search.elbo(target / 4)
    converged = bool(error <= target)
    note = f"Monte Carlo error of the means and sds: about {max(error, 1e-6):.1g} sd."
    if not converged:
        note = f"The Monte Carlo error was still above {target:.1g} sd."
    form = search.family.form(search.root)
    return Fit(search.mean, form, log_evidence, converged, se, (note,))


@dataclass(frozen=True)
class _Outcome:
    """How a descent ended: its move, the move that it had yet to make, and if it went too far.

    ``gradients`` has a row for each batch, at the last point evaluated.
    """

    move: Array
    remaining: Array
    cut_short: bool
    gradients: Array


class _Search:
    """The current member of the family, and the stages that improve it."""

    def __init__(self, objective: Objective, mean: Array, form: Form, settings: Settings) -> None:
        self.objective = objective
        self.settings = settings
        self.rng = settings.rng
        self.mean = mean
        self.dim = len(mean)
        self.family: Reparameterisation
        self.root = Dense.from_factor(form.square_root()).root if form.scale is None else form.scale
        self.family = (MeanField if form.independent else FullRank)(self.dim)
        self.least_pairs = max(self.family.least_pairs, ((settings.draws or 0) + 1) // 2)
        self.inverse = InverseHessian(self.family.precondition, self.family.size)
        self.stay, self.widest = np.zeros(self.family.size), 1e20 * np.abs(self.root).max()
        self.steps = self.pairs_spent = 0

    def exhausted(self) -> bool:
        """Whether the limit on steps or on draws is reached."""
        budget = _BUDGET / min(_ERROR_PER_TOL * self.settings.tol, 0.05) ** 2
        return self.steps >= (self.settings.max_iter or _MAX_ITER) or self.pairs_spent > budget

    def travel(self) -> None:
        """Get near the answer, on one small sample."""
        white = self._standardised(self.least_pairs, self.rng)
        self._narrow(white)
        self._learn_hessian()
        while not self.exhausted():
            outcome = self._descend(lambda _: white, 1, 1e-3, 10 * len(white))
            self._take(outcome.move)
            if not outcome.cut_short:
                return

    def refine(self, pairs: int, target: float) -> float:
        """Run a stage, and return the error that it leaves."""
        # Batches grow as well as multiply, since standardising a small one biases it.
        count = int(np.clip(2 * np.sqrt(pairs / self.least_pairs), 4, _BATCHES))
        count = max(count, pairs // max(self.least_pairs, _BLOCK_SIZE // self.dim))
        seed = int(self.rng.integers(2**63))

        def batch(index: int) -> Array:
            return self._standardised(pairs // count, np.random.default_rng([seed, index]))

        kept = pairs * self.dim <= _KEPT_SIZE
        outcome = self._descend(cache(batch) if kept else batch, count, target / 100, 0)
        gradients = outcome.gradients
        count = len(outcome.gradients)
        shares = (gradients - gradients.mean(axis=0)) / np.sqrt(count * (count - 1))
        se = np.sqrt(sum(self._change(self.inverse.times(share)) ** 2 for share in shares))
        moved, left = (np.abs(self._change(m)).max() for m in (outcome.move, outcome.remaining))
        if moved > 0.5 and self._levels_off(outcome.move):
            raise _improper()
        self._take(outcome.move)
        # The largest of many estimates overstates them. The last stage's error, which the move
        # undid, was about twice this one's.
        log_count = np.log(2 * self.dim)
        noise = max(se.max() / (1 + log_count / (count - 1)), np.sqrt(np.mean(se**2)))
        return float(max(noise, moved / np.sqrt(8 * log_count), left, outcome.cut_short))

    def elbo(self, aim: float) -> tuple[float, float]:
        """An unbiased estimate of the ELBO and its standard error, from fresh draws."""
        if not self.objective.proper:
            return np.nan, np.nan
        family = self.family
        values = np.empty(0)
        pairs = 64
        most = max(256, self.pairs_spent // 3)
        while pairs > 0:
            for part in self._chunks(pairs):
                white = self.rng.standard_normal((part.stop - part.start, self.dim))
                losses = self._at_pairs(self.mean, family.color(self.root, white), False)[0]
                if not np.isfinite(losses).all():
                    raise _not_finite()
                # The modelled quadratic has expectation dim / 2, as has the entropy's own.
                quadratic = 0.5 * np.einsum("ki,ki->k", white, family.hessian_times(white))
                values = np.append(values, quadratic - losses.reshape(2, -1).mean(axis=0))
            se = float(values.std(ddof=1) / np.sqrt(len(values)))
            pairs = min(3 * len(values), most - len(values)) if se > aim else 0
        constant = 0.5 * (self.dim * LOG_2PI - family.form(self.root).log_det)
        return float(values.mean() + constant), se

    def _descend(
        self, batch: Callable[[int], Array], count: int, tol: float, budget: int
    ) -> _Outcome:
        """Minimise the loss of ``count`` batches of draws. One batch alone may move any distance.

        The aim is ``tol``, which finds flat directions. Once ``budget`` pairs are spent, a
        rougher answer will do.
        """
        groups = min(count, _BATCHES)
        gradients = np.empty((groups, self.family.size))

        def extent(move: Array) -> float:
            shift = 0 if count == 1 else np.abs(move[: self.dim] / self.family.spread).max()
            return float(max(shift, np.abs(move[self.dim :]).max())) / _FURTHEST

        def loss(move: Array) -> tuple[float, Array]:
            if not extent(move) < 2:
                return np.inf, move
            total = 0.0
            sums = np.zeros_like(gradients)
            member = self._after(move)
            for index in range(count):
                value, gradient = self._loss(batch(index), move, *member)
                if value == np.inf:
                    return value, gradient
                total += value
                sums[index % groups] += gradient
            gradients[:] = sums / np.bincount(np.arange(count) % groups)[:, None]
            return total / count, sums.sum(axis=0) / count

        budget = self.pairs_spent + max(budget, 1000)
        point = Point.at(loss, self.stay)
        if not np.isfinite(point.loss):
            raise _not_finite()
        path = descend(loss, point, self.inverse)
        cut_short = False
        for step in range(_STEPS_A_STAGE + 1):
            remaining = self.inverse.times(point.gradient)
            distance = float(np.abs(remaining).max())
            if step or count > 1:
                self.steps += 1
                self.settings.report(distance)
            if distance < (tol if self.pairs_spent < budget else 25 * tol):
                break
            cut_short = extent(point.x) > 1 or step == _STEPS_A_STAGE or self.exhausted()
            if cut_short or (found := next(path, None)) is None:
                break
            point = found[0]
        return _Outcome(point.x, remaining, cut_short, gradients)

    def _loss(self, white: Array, move: Array, mean: Array, root: Array) -> tuple[float, Array]:
        """Minus the ELBO after ``move``, up to a constant, and its gradient, on these draws."""
        family = self.family
        stretch = move[self.dim :]
        total = 0.0
        by_mean = np.zeros(self.dim)
        by_root = np.zeros_like(root)
        for part in self._chunks(len(white)):
            losses, gradients = self._at_pairs(mean, family.color(root, white[part]), True)
            plus, minus = gradients.reshape(2, -1, self.dim)
            total += float(losses.sum())
            by_mean += gradients.sum(axis=0)
            by_root += family.moment(plus - minus, white[part])
        self.pairs_spent += len(white)
        count = 2 * len(white)
        penalty, by_stretch = family.penalty(stretch, white)
        by_stretch += family.by_stretch(self.root, stretch, by_root / count)
        gradient = np.concatenate([family.whiten(self.root, by_mean / count), by_stretch])
        finite = np.isfinite(total) and np.abs(gradient).max() < 1e100
        return total / count + penalty if finite else np.inf, gradient

    def _standardised(self, pairs: int, rng: np.random.Generator) -> Array:
        """Draws with unit second moments, and if there are enough, with no correlation."""
        white = rng.standard_normal((pairs, self.dim))
        if pairs < self.dim:
            return white / np.sqrt(np.einsum("ki,ki->i", white, white) / pairs)
        if pairs < 2 * self.dim:  # The Gram matrix may be too ill-conditioned to factor.
            basis, triangle = np.linalg.qr(white)
            return basis * np.copysign(np.sqrt(pairs), triangle.diagonal())
        return white @ linalg.inverse_cholesky(white.T @ white / pairs).T

    def _narrow(self, white: Array) -> None:
        """Shrink a start that is so wide that its draws overflow, or nearly so."""
        for _ in range(100):
            loss, gradient = self._loss(white, self.stay, self.mean, self.root)
            if loss < np.inf and gradient[self.dim : 2 * self.dim].mean() < 10:
                return
            self.root = self.root / 2
        raise _not_finite()

    def _after(self, move: Array) -> tuple[Array, Array]:
        shift = move[: self.dim]
        stretch = move[self.dim :]
        mean = self.mean + self.family.color(self.root, shift)
        return mean, self.family.stretched(self.root, stretch)

    def _change(self, move: Array) -> Array:
        """How far ``move`` takes the means, in posterior sds, and then the log sds."""
        family = self.family
        roots = self.root, family.stretched(self.root, move[self.dim :])
        old, new = (np.sqrt(family.form(root).variances()) for root in roots)
        shift = family.color(self.root, move[: self.dim]) / (old * family.spread)
        return np.concatenate([shift, np.log(new / old)])

    def _take(self, move: Array) -> None:
        far = np.abs(self._change(move)).max() > 0.5
        self.mean, self.root = self._after(move)
        sd = np.sqrt(self.family.form(self.root).variances())
        lost = far and (np.spacing(np.abs(self.mean)) > 0.1 * sd).any()
        if lost or not np.abs(self.root).max() < self.widest:
            raise _improper()
        if far:
            self.inverse.forget()
            self._learn_hessian()

    def _levels_off(self, move: Array) -> bool:
        """Whether the Gaussian would lose nothing by going on for ever the way ``move`` goes."""
        change = np.abs(self._change(move)[: self.dim])
        shift = self.family.color(self.root, move[: self.dim]) * (change > 0.3)
        offsets = self.family.color(self.root, self.rng.standard_normal((8, self.dim)))
        here, there = (self._at_pairs(self.mean + k * shift, offsets, False)[0] for k in (0, 1e15))
        return bool(shift.any() and there.mean() < here.mean() + 1)

    def _learn_hessian(self) -> None:
        """Refresh the diagonal family's model, from differences of gradients at fixed draws."""
        if not isinstance(self.family, MeanField) or self.dim == 1:
            return
        pairs = int(np.clip(512 // self.dim, 1, 32))
        step = 1e-3
        offsets = self.root * self.rng.standard_normal((pairs, self.dim))

        def gradient(shift: Array | float) -> Array:
            return self.root * self._at_pairs(self.mean + shift, offsets, True)[1].mean(axis=0)

        base = gradient(0.0)
        self.family.learn(lambda v: (gradient(step * self.root * v) - base) / step, self.rng)

    def _chunks(self, pairs: int) -> list[slice]:
        return linalg.tiles(pairs, step=int(np.clip(_CHUNK_SIZE // (2 * self.dim), 1, 1024)))

    def _at_pairs(self, mean: Array, offsets: Array, gradient: bool) -> tuple[Array, Array]:
        draws = np.concatenate([mean + offsets, mean - offsets])
        losses, gradients = self.objective.at_draws(draws, gradient)
        return losses, losses[:0] if gradients is None else gradients


def _improper() -> FitError:
    return FitError(
        "The Gaussian widens or moves without limit, so the density has no finite integral. "
        "Check its sign, and give every parameter a proper prior."
    )


def _not_finite() -> FitError:
    return FitError(
        "The log density or its gradient is not finite at some draws, and a Gaussian has mass "
        "everywhere. Give `bounds` for parameters with a limited range, and compute the density "
        "on the log scale so that it cannot overflow. If it is unbounded above, check its sign "
        "and give every parameter a proper prior."
    )
