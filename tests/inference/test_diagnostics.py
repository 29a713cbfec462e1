import arviz
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from fastapprox.inference.diagnostics import diagnose


@pytest.mark.parametrize("length", [8, 50, 402])
@pytest.mark.parametrize("correlation", [-0.5, 0, 0.6, 0.98])
def test_they_match_arviz(correlation, length):
    rng = np.random.default_rng(length)
    draws = lfilter([1], [1, -correlation], rng.standard_normal((5, 4, length)))
    draws[1] = np.exp(3 * draws[1])
    draws[2, 0] += 2
    draws[3, 0] *= 3
    draws[4] = np.round(4 * draws[4])  # ties, as rejections make them
    found = diagnose(draws)
    assert_allclose(found.ess, [float(arviz.ess(each)) for each in draws], rtol=1e-9)
    # Rounding decides whether the two middle draws tie once they are folded.
    assert_allclose(found.rhat, [float(arviz.rhat(each)) for each in draws], atol=0.5 / length)
    folded = np.abs(draws[4] - np.median(draws[4]))
    assert found.spread_ess[4] == pytest.approx(float(arviz.ess(folded)))


def test_chains_that_never_move_have_not_converged():
    draws = np.zeros((2, 4, 20))
    draws[1] += np.arange(4)[:, None]
    found = diagnose(draws)
    assert (found.ess == 0).all() and (found.rhat == np.inf).all()
