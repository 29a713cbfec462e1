"""The prior of a group's slopes takes its covariates' means and scales."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa


def term_of(formula, levels, prior):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "y": rng.normal(size=80),
            "time": 1.7e9 + 100 * rng.random(80),
            "dose": rng.integers(1, 3, 80),
            "arm": rng.choice(["a", "b", "c"], 80),
            "g": np.arange(80) % levels,
            "w": rng.random(80),
        }
    )
    model = fa.Linear.from_formula(formula, data, weights="w", group_prior=prior)
    return model._objective.terms.terms[-1], data


@pytest.mark.parametrize("prior", [None, fa.Flat()])
@pytest.mark.parametrize("levels", [3, 8])
def test_it_is_the_same_whether_or_not_they_are_fixed_effects_too(levels, prior):
    effects = "(time + dose + arm | g)"
    alone, data = term_of(f"y ~ {effects}", levels, prior)
    beside, _ = term_of(f"y ~ arm + dose + time + {effects}", levels, prior)
    for term in (alone, beside):
        inverse = term.covariance.inverse_basis
        assert_allclose(inverse, np.linalg.inv(term.covariance.basis), rtol=1e-12)
        means = np.average(data[["time", "dose"]], 0, data.w)
        assert_allclose(inverse[0, 1:3] / inverse[0, 0], means, rtol=1e-13)
    assert_allclose(alone.covariance.basis, beside.covariance.basis, rtol=1e-9)
    starts = [[each.start for each in term.hyperparameters] for term in (alone, beside)]
    assert_allclose(*starts, rtol=1e-9)


def test_a_slope_too_far_from_zero_is_not_taken_for_separation():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(10, size=600), "x": 1e8 + rng.normal(size=600)})
    data["y"] = rng.normal(size=10)[data.g] > rng.logistic(size=600)
    with pytest.raises(fa.FitError, match="a power or a random slope"):
        fa.laplace(fa.Logistic.from_formula("y ~ x + (x | g)", data, prior=fa.Flat()))
