"""Monte Carlo variational inference, for any objective that has gradients.

Each step is a natural-gradient step on the ELBO, estimated from antithetic pairs of draws. The
even part of a pair's gradients moves the mean and the odd part, by Stein's identity, the
precision. What a Gaussian target would give is subtracted from both ("sticking the landing"), so
the noise is only as large as the target's departure from a Gaussian.

Steps are grouped in stages, whose iterates are averaged. A stage that moved further than its noise
explains is followed by a longer one, and any other by one with more draws.

Monte Carlo error falls only as the root of the work, so ``tol`` is read more loosely here: a fit
has converged when the standard error of every mean (in sds) and of every sd (as a fraction) is
below ``20 * tol``, the last two stages agree as well as such errors allow, and no drift remains.
While it has used few draws, it goes on to half that error.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.forms import Diagonal, Form, Full
from fastapprox.methods.families import DiagonalFamily, Family, FullFamily
from fastapprox.methods.fit import Fit, Settings
from fastapprox.models.base import Objective

_ERROR_PER_TOL = 20.0
_FEW_PAIRS = 8000
_MAX_ITER = 10_000
_MAX_RATE = 0.7
# A fit gives up after this many times the pairs that unit noise would need.
_BUDGET = 1000
# Draws are evaluated in chunks of at most this many numbers, which keeps memory linear.
_CHUNK_SIZE = 2**20
_MAX_RETREATS = 60


def monte_carlo_vi(objective: Objective, mean: Array, form: Form, settings: Settings) -> Fit:
    """Maximise the ELBO over Gaussians of the same kind as ``form``, starting from it.

    ``settings.draws`` is the size of the first steps; later steps pool as many draws as the
    tolerance needs.
    """
    search = _Search(objective, mean, form, settings)
    family, target = search.family, _ERROR_PER_TOL * settings.tol
    pairs = family.least_pairs if settings.draws is None else (settings.draws + 1) // 2
    least_pairs, horizon = pairs, 3.0
    last = _Stage(search.mean, search.root, np.zeros(1), complete=True)
    last_change = np.zeros(2 * len(mean))
    search.learn_hessian()
    while True:
        stage = search.run_stage(pairs, horizon)
        change = _change(family, last, stage)
        moved, last_moved, noise = _rms(change), _rms(last_change), _rms(stage.se)
        largest = float(np.abs(change).max())
        # Two stages differ by about two standard errors of the later, the worst of many by more.
        error = max(stage.se.max(), moved / 2, largest / np.sqrt(8 * np.log(2 * change.size)))
        unexplained = moved > max(2 * np.hypot(noise, _rms(last.se)), target / 20)
        # A slow mode moves little in a stage, but always the same way and at the same pace.
        drifting = unexplained and np.mean(change * last_change) > 0.7 * moved * last_moved > 0
        settled = not (drifting and moved > 0.7 * last_moved)
        converged = bool(stage.complete and settled and error <= target)
        aim = target / 2 if search.pairs_spent < _FEW_PAIRS else target
        if (converged and error <= aim) or search.exhausted():
            break
        if unexplained and noise < 0.1:
            horizon *= 2 if last_moved else 1  # The first stage is expected to move.
            if drifting and stage.se.max() < aim:
                pairs = max(pairs // 2, least_pairs)
        else:
            pairs = int(np.ceil(pairs * np.clip(1.2 * (error / aim) ** 2, 1.5, 4)))
        if moved > 0.1 or largest > 0.5:
            search.learn_hessian()
        last, last_change = stage, change

    log_evidence, se = search.elbo(stage, target / 4)
    note = f"Monte Carlo error of the means and sds: up to about {error:.1g} sd."
    if not converged:
        note = f"The Monte Carlo search had not settled to {target:.1g} sd ({_ERROR_PER_TOL:g} tol)."
    return Fit(stage.mean, family.form(stage.root), log_evidence, converged, se, (note,))


@dataclass(frozen=True)
class _Stage:
    """An average of iterates, with the standard errors of its means and log sds."""

    mean: Array
    root: Array
    se: Array
    complete: bool


@dataclass(frozen=True)
class _Estimate:
    """The loss's expected whitened gradient, and its expected Hessian less the identity."""

    gradient: Array
    excess: Array
    variance: Array  # Of the steps in the whitened means and log sds.


class _Search:
    """The current member of the family, and the steps that improve it."""

    def __init__(self, objective: Objective, mean: Array, form: Form, settings: Settings) -> None:
        self.objective, self.settings, self.rng = objective, settings, settings.rng
        self.mean, self.dim = mean, len(mean)
        self.family: Family
        if isinstance(form, Full):
            self.family, self.root = FullFamily(self.dim, form.lower), form.root
        else:
            assert isinstance(form, Diagonal)
            self.family, self.root = DiagonalFamily(self.dim), np.sqrt(form.variances())
        self.rate, self.widest = 0.5, 1e20 * np.abs(self.root).max()
        self.steps = self.pairs_spent = self.retreats = 0
        self.direction: Array | None = None

    def exhausted(self) -> bool:
        """Whether the limit on steps or on draws is reached."""
        budget = _BUDGET / min(_ERROR_PER_TOL * self.settings.tol, 0.05) ** 2
        return self.steps >= (self.settings.max_iter or _MAX_ITER) or self.pairs_spent > budget

    def run_stage(self, pairs: int, horizon: float) -> _Stage:
        """Step until the rates add up to ``horizon``: that many e-folds on a Gaussian target."""
        mean, root = np.zeros_like(self.mean), np.zeros_like(self.root)
        variance = np.zeros(2 * self.dim)
        elapsed, steps = 0.0, 0
        while True:
            estimate = self._estimate(pairs)
            rate = self._step(estimate)
            elapsed, steps = elapsed + rate, steps + 1
            mean += rate * self.mean
            root += rate * self.root
            variance += rate**2 * estimate.variance
            # Steps that noise keeps short are better cured by more draws than waited out.
            stalled = steps >= 30 * horizon and _rms(np.sqrt(variance)) > 0.1 * elapsed
            if elapsed >= horizon or stalled or self.exhausted():
                se = np.sqrt(variance) / elapsed
                return _Stage(mean / elapsed, root / elapsed, se, elapsed >= horizon)

    def learn_hessian(self) -> None:
        """Refresh the diagonal family's model, from differences of gradients at fixed draws."""
        if not isinstance(self.family, DiagonalFamily) or self.dim == 1:
            return
        pairs = int(np.clip(512 // self.dim, 1, 32))
        offsets = self.root * self.rng.standard_normal((pairs, self.dim))
        step = 1e-3

        def gradient(shift: Array | float) -> Array:
            gradients = self._at_pairs(self.mean + shift, offsets, True)[1]
            return self.root * gradients.mean(axis=0)

        with np.errstate(all="ignore"):
            base = gradient(0.0)
            self.family.learn(lambda v: (gradient(step * self.root * v) - base) / step, self.rng)
        self.direction = None

    def elbo(self, stage: _Stage, aim: float) -> tuple[float, float]:
        """The ELBO and its standard error, from fresh draws."""
        family = self.family
        values = np.empty(0)
        pairs, most = 64, max(256, self.pairs_spent // 2)
        while pairs > 0:
            for white in self._chunks(pairs):
                losses = self._at_pairs(stage.mean, family.color(stage.root, white), False)[0]
                if not np.isfinite(losses).all():
                    raise _not_finite()
                # The modelled quadratic has expectation dim / 2, as has the entropy's own.
                quadratic = 0.5 * np.einsum("ki,ki->k", white, family.hessian_times(white))
                values = np.append(values, quadratic - losses.reshape(2, -1).mean(axis=0))
            se = float(values.std(ddof=1) / np.sqrt(len(values)))
            pairs = min(3 * len(values), most - len(values)) if se > aim else 0
        constant = 0.5 * (self.dim * np.log(2 * np.pi) - family.form(stage.root).log_det)
        if not self.objective.proper:
            return np.nan, np.nan
        return float(values.mean() + constant), se

    def _chunks(self, pairs: int) -> Iterator[Array]:
        size = int(np.clip(_CHUNK_SIZE // (2 * self.dim), 1, 1024))
        for done in range(0, pairs, size):
            yield self.rng.standard_normal((min(size, pairs - done), self.dim))

    def _at_pairs(self, mean: Array, offsets: Array, gradient: bool) -> tuple[Array, Array]:
        draws = np.concatenate([mean + offsets, mean - offsets])
        losses, gradients = self.objective.at_draws(draws, gradient)
        return losses, losses[:0] if gradients is None else gradients

    def _estimate(self, pairs: int) -> _Estimate:
        """Estimate a step, narrowing the Gaussian for as long as its draws overflow."""
        while True:
            with np.errstate(all="ignore"):
                estimate = self._try_estimate(pairs)
            if estimate is not None:
                return estimate
            self.retreats += 1
            if self.retreats > _MAX_RETREATS:
                raise _not_finite()
            self.root = self.root / 2

    def _try_estimate(self, pairs: int) -> _Estimate | None:
        family, root = self.family, self.root
        total, squares = np.zeros((2, self.dim)), np.zeros((2, self.dim))
        excess = np.zeros_like(root)
        for white in self._chunks(pairs):
            losses, gradients = self._at_pairs(self.mean, family.color(root, white), True)
            plus, minus = family.whiten(root, gradients).reshape(2, -1, self.dim)
            residuals = 0.5 * (plus - minus) - family.hessian_times(white)
            excess += family.moment(residuals, white)
            for i, part in enumerate((0.5 * (plus + minus), 0.5 * residuals * white)):
                total[i] += part.sum(axis=0)
                squares[i] += np.einsum("ki,ki->i", part, part)
            if not (np.isfinite(losses).all() and squares.max() < 1e200):
                return None
        self.pairs_spent += pairs
        if pairs > 1:  # One pair cannot tell noise from signal, and counts it all as noise.
            squares = np.maximum(squares - total**2 / pairs, 0) * pairs / (pairs - 1)
        return _Estimate(total[0] / pairs, excess / pairs, squares.ravel() / pairs**2)

    def _step(self, estimate: _Estimate) -> float:
        """Move, and return the rate used."""
        family, gradient, excess = self.family, estimate.gradient, estimate.excess
        newton = family.hessian_solve(gradient)
        length = np.sqrt(max(float(newton @ gradient), 1e-300))
        rate = min(self.rate, family.safe_rate(excess, self.rng))
        while True:
            try:
                root = family.rescale(self.root, rate * excess)
                break
            except np.linalg.LinAlgError:
                rate /= 2
        # The mean stays among the draws, since they say nothing of the loss beyond them.
        rate = min(rate, np.sqrt(self.dim) / length)
        self.mean = self.mean - family.color(self.root, family.restrain(rate * newton))
        self.root = root
        if not np.abs(root).max() < self.widest:
            raise FitError(
                "The Gaussian widens without limit, so the density has no finite integral. "
                "Give every parameter a proper prior."
            )

        # Successive directions have a cosine near minus half the rate times the curvature. The
        # new rate waits for the next step, since one that depended on this step's draws would
        # bias it.
        weight = np.sqrt(0.5 * self.dim / excess.size)
        direction = np.concatenate([gradient, weight * excess.ravel()])
        direction /= np.linalg.norm(direction) or 1.0
        if self.direction is not None:
            cosine = float(direction @ self.direction)
            self.rate = min(self.rate * np.exp(0.5 * (cosine + 0.35)), _MAX_RATE)
        self.direction = direction
        self.steps += 1
        self.settings.report(max(length / np.sqrt(self.dim), 0.5 * _rms(excess)))
        return float(rate)


def _change(family: Family, old: _Stage, new: _Stage) -> Array:
    """How far the means moved, in posterior sds, and then the log sds."""
    old_sd, new_sd = (np.sqrt(family.form(stage.root).variances()) for stage in (old, new))
    shift = (new.mean - old.mean) / (new_sd * family.spread)
    return np.concatenate([shift, np.log(new_sd / old_sd)])


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _not_finite() -> FitError:
    return FitError(
        "The log density or its gradient is not finite at some draws, and a Gaussian has mass "
        "everywhere. Give `bounds` for parameters with a limited range, and compute the density "
        "on the log scale so that it cannot overflow."
    )
