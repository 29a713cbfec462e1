"""A search that a rough evidence steers ends where the exact one does, with few factors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa
from fastapprox.design.pattern import _eliminate
from fastapprox.gaussian.cholesky import Cholesky
from fastapprox.gaussian.decoupled import Decoupled
from fastapprox.glm import engine
from fastapprox.glm.hierarchy import steered
from fastapprox.kernels.ordering import HALF

pytestmark = pytest.mark.filterwarnings("ignore:.*(is biased|too skewed)")

LEVELS = 250
CROSSED = "~ x + trait + (1 | g) + (1 | h)"
SLOPES = "~ x + (x | g) + (x | h)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    n = 12 * LEVELS
    g, h = rng.integers(LEVELS, size=(2, n))
    first, second, trait = rng.standard_normal((3, LEVELS))
    table = pd.DataFrame({"g": g, "h": h, "x": rng.standard_normal(n), "trait": trait[h]})
    eta = 0.5 * table.x + first[g] + 0.8 * second[h]
    table = table.assign(
        school=h % 6,
        ill=eta + rng.logistic(size=n) > 1,
        grade=np.digitize(eta + rng.logistic(size=n), [-1, 1]),
        count=rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, n)),
        y=eta + rng.standard_normal(n),
        precise=30 * eta + rng.standard_normal(n),
        nested=eta + rng.standard_normal(6)[h % 6] + rng.logistic(size=n) > 0,
    )
    slopes = rng.standard_normal(LEVELS)[g] + 0.5 * second[h] + rng.standard_normal(LEVELS)[h]
    return table.assign(sloped=eta + 0.7 * slopes * table.x + rng.standard_normal(n))


@pytest.fixture
def fit(monkeypatch):
    """Gives the posterior and its exact factors, with or without steering, whatever its size."""
    factors = []
    factor = Cholesky.of.__func__

    def counted(cls, *arguments):
        factors.append(cls)
        return factor(cls, *arguments)

    monkeypatch.setattr(Cholesky, "of", classmethod(counted))
    monkeypatch.setattr(engine, "fit_compiled", lambda *_: None)

    def run(model, steer, method=fa.laplace, **settings):
        monkeypatch.setattr(steered, "_pays", lambda *_: steer)
        factors.clear()
        return method(model, **settings), len(factors)

    return run


def assert_within(tol, post, exact):
    assert post.converged
    assert_allclose((post.mean - exact.mean) / exact.sd, 0, atol=tol)
    assert_allclose(post.sd, exact.sd, rtol=tol)
    assert_allclose(post.hyper.mode, exact.hyper.mode, rtol=tol)


@pytest.mark.parametrize(
    ("family", "formula", "flat"),
    [
        (fa.Logistic, "ill" + CROSSED, True),
        (fa.Logistic, "ill" + CROSSED, False),
        (fa.Linear, "y" + CROSSED, True),
        (fa.Linear, "precise" + CROSSED, True),
        (fa.Linear, "sloped" + SLOPES, True),
        (fa.Logistic, "I(sloped > 0) ~ x + (x || g) + (x || h)", True),
        (fa.NegativeBinomial, "count" + CROSSED, True),
        (fa.Ordinal, "grade" + CROSSED, True),
        (fa.Logistic, "nested" + CROSSED + " + (1 | school)", True),
    ],
)
def test_the_answer_is_the_exact_searchs(data, fit, family, formula, flat):
    model = family.from_formula(formula, data, **({"prior": fa.Flat()} if flat else {}))
    exact, usual = fit(model, False)
    post, factors = fit(model, True)
    assert 0 < factors < usual
    assert_within(1e-3, post, exact)


@pytest.mark.parametrize(
    ("method", "family", "formula"),
    [
        (fa.fit, fa.Logistic, "ill" + CROSSED),
        (fa.vi, fa.Logistic, "ill" + CROSSED),
        (fa.ep, fa.NegativeBinomial, "count" + CROSSED),
        (fa.ep, fa.Ordinal, "grade" + CROSSED),
    ],
)
def test_so_it_is_by_sweeps(data, fit, method, family, formula):
    model = family.from_formula(formula, data)
    exact, usual = fit(model, False, method)
    post, factors = fit(model, True, method)
    assert 0 < factors < 0.7 * usual
    assert_within(1e-3, post, exact)
    assert_allclose(post.hyper.sd, exact.hyper.sd, rtol=0.01)
    assert post.log_evidence == pytest.approx(exact.log_evidence, abs=0.02)


def test_rough_fits_train_the_emulator(data, fit):
    model = fa.Logistic.from_formula("I(sloped > 0)" + SLOPES, data)
    exact, usual = fit(model, False, fa.ep)
    post, factors = fit(model, True, fa.ep)
    assert factors < usual / 2
    assert_within(0.02, post, exact)
    assert_allclose((post.hyper.mean - exact.hyper.mean) / exact.hyper.sd, 0, atol=0.03)
    assert post.log_evidence == pytest.approx(exact.log_evidence, abs=0.03)


def test_two_factors_do_where_the_bias_is_within_tol(data, fit):
    model = fa.Logistic.from_formula("ill" + CROSSED, data, prior=fa.Flat())
    post, factors = fit(model, True, tol=5e-3)
    assert 0 < factors <= 2
    assert_within(5e-3, post, fit(model, False)[0])


@pytest.mark.parametrize(
    ("column", "cause"), [("2 * x", "collinear"), ("1.0 * (ill & (x > 1))", "separation")]
)
def test_a_failure_keeps_its_cause(data, fit, column, cause):
    table = data.assign(trait=data.eval(column))
    with pytest.raises(fa.FitError, match=cause):
        fit(fa.Logistic.from_formula("ill" + CROSSED, table, prior=fa.Flat()), True)


@pytest.mark.parametrize("formula", ["ill" + CROSSED, "I(sloped > 0)" + SLOPES])
def test_the_rough_form_solves_exactly_and_agrees_with_its_determinant(data, fit, formula):
    model = fa.Logistic.from_formula(formula, data, prior=fa.Flat())
    exact = fit(model, True)[0]._form.base
    pattern = exact.pattern

    def rough(values):
        return Decoupled(pattern, values, exact.thin, exact.apart, exact.shift)

    rng = np.random.default_rng(0)
    V = rng.standard_normal((exact.dim, 2))
    precision = exact.times(np.eye(exact.dim))
    assert_allclose(rough(exact.values).solve(V), np.linalg.solve(precision, V), atol=1e-3)

    change = np.zeros(pattern.length)
    diagonal = pattern.parts(change)[1][:, 0]
    diagonal[:] = rng.random(pattern.size)
    up, down = (rough(exact.values + step * change).log_det for step in (1e-4, -1e-4))
    variances = rough(exact.values).variances()[pattern.order[: pattern.size]]
    assert_allclose((up - down) / 2e-4, variances @ diagonal, rtol=1e-6)

    change = np.zeros(pattern.length)
    change[: len(pattern.rows)] = rng.standard_normal(len(pattern.rows))
    up, down = (rough(exact.values + step * change).log_det for step in (1e-5, -1e-5))
    i, j, values = pattern.entries(change)
    assert_allclose((up - down) / 2e-5, 2 * rough(exact.values).entries(i, j) @ values, rtol=1e-4)


def test_the_core_of_two_crossed_factors_is_no_larger_than_one():
    g, h = np.random.default_rng(0).integers(1000, size=(2, 13_000))
    _, eliminated, _, _ = _eliminate(2000, np.unique(g << HALF | h + 1000), 2000, np.inf)
    assert eliminated >= 1000
