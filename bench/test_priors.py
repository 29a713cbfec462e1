"""`SpikeSlab` on wide data. A time counts only if the fit picks exactly the true columns."""

import numpy as np
import pytest

import fastapprox as fa
from bench import report


@pytest.mark.parametrize("family", ["Linear", "Logistic"])
def test_spike_slab(trial, family):
    rng, (n, d) = np.random.default_rng(0), (100, trial.size(10_000))
    X = rng.standard_normal((n, d))
    y = X[:, :3] @ [4.0, -4.0, 4.0] + rng.logistic(size=n)
    y = y if family == "Linear" else y > 0

    timing = trial.time(lambda: fa.ep(getattr(fa, family)(X, y, prior=fa.SpikeSlab(3))))
    assert timing.result.converged
    assert np.flatnonzero(timing.result.inclusion[1:] > 0.5).tolist() == [0, 1, 2]
    cells = {"Work": f"`{family}`, {n} × {d:,}", "Time": report.duration(timing.seconds)}
    trial.row("spike_slab", cells, seconds=timing.seconds)
