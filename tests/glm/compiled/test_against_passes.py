"""The kernels' fits against those by passes over the rows, which share none of their algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa
from fastapprox.glm import engine
from fastapprox.glm.compiled import evidence, layout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(n, levels):
    rng = np.random.default_rng(n)
    data = pd.DataFrame({"g": rng.integers(levels, size=n), "h": rng.integers(6, size=n)})
    data["x"] = rng.normal(3, 1, n) * (rng.random(n) < 0.8)
    data["f"] = rng.choice(list("abc"), n)
    data["w"] = rng.choice([0, 0.5, 1, 3], n)
    data["o"] = rng.normal(0, 0.2, n)
    u = rng.normal(0, [0.7, 0.2], (levels, 2))[data.g]
    eta = (0.3 + u[:, 1]) * (data.x - 2) + u[:, 0] + rng.normal(0, 0.5, 6)[data.h] + data.o
    data["binary"] = eta + rng.logistic(size=n) > 0
    data["count"] = rng.poisson(np.exp(eta + 1) * rng.gamma(3, 1 / 3, n))
    data["amount"] = np.exp(eta) * rng.gamma(3, 1 / 3, n)
    return data.assign(real=eta + rng.normal(size=n), sd=rng.uniform(0.5, 2, n))


DATA = table(600, 90)
RESPONSES = {"Logistic": "binary", "NegativeBinomial": "count", "Gamma": "amount", "Linear": "real"}


def assert_same_both_ways(monkeypatch, method, model):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_fit_by_passes", None)
        compiled = method(model)
    monkeypatch.setattr(engine, "fit_compiled", lambda *_: None)
    passes = method(model)
    assert_allclose((compiled.mean - passes.mean) / passes.sd, 0, atol=3e-3)
    assert_allclose(compiled.sd, passes.sd, 3e-3)
    assert_allclose(compiled.hyper.interval(), passes.hyper.interval(), 0.02, 0.01)
    assert_allclose(compiled.log_evidence, passes.log_evidence, atol=0.01)
    return compiled, passes


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize(
    ("family", "terms"),
    [
        ("Logistic", "x + f"),
        ("Logistic", "0 + x + (1 | h) + (1 | g)"),
        ("NegativeBinomial", "x + f"),
        ("NegativeBinomial", "x + (1 | g)"),
        ("Gamma", "x + (1 | h)"),
        ("Linear", "x * f + (x | g) + (1 | h)"),
    ],
)
def test_default_priors(monkeypatch, method, family, terms):
    formula = f"{RESPONSES[family]} ~ {terms}"
    model = getattr(fa, family).from_formula(formula, DATA, weights="w", offset="o")
    assert_same_both_ways(monkeypatch, method, model)


@pytest.mark.parametrize("terms", ["x + f", "x + f + (x | g) + (x || h)"])
@pytest.mark.parametrize("family", RESPONSES)
def test_maximum_likelihood(monkeypatch, family, terms):
    formula = f"{RESPONSES[family]} ~ {terms}"
    model = getattr(fa, family).from_formula(formula, DATA, prior=fa.Flat())
    assert_same_both_ways(monkeypatch, fa.laplace, model)


def test_learned_slopes_beside_groups(monkeypatch):
    prior = {"f": fa.LearnedNormal(autoscale=True)}
    model = fa.Logistic.from_formula("binary ~ x + f + (1 | g)", DATA, prior=prior)
    assert_same_both_ways(monkeypatch, fa.laplace, model)


def test_a_known_sd_for_each_row(monkeypatch):
    model = fa.Linear.from_formula("real ~ x + (1 | g)", DATA, noise_sd="sd")
    assert_same_both_ways(monkeypatch, fa.laplace, model)


@pytest.mark.parametrize("family", ["Logistic", "NegativeBinomial"])
def test_rows_in_parts(monkeypatch, family):
    monkeypatch.setattr(layout, "_PART_ROWS", 150)
    options = {"prior": {"x": fa.Normal()}, "group_prior": fa.Flat(), "weights": "w", "offset": "o"}
    options |= {"shape": 3.0} if family == "NegativeBinomial" else {}
    model = getattr(fa, family).from_formula(
        f"{RESPONSES[family]} ~ x + f + (x | g)", DATA, **options
    )
    assert_same_both_ways(monkeypatch, fa.laplace, model)


@pytest.mark.parametrize("terms", ["x + f + (x | g)", "x + (1 | h)"])
@pytest.mark.parametrize("family", ["Logistic", "NegativeBinomial"])
def test_default_priors_in_parts(monkeypatch, family, terms):
    formula = f"{RESPONSES[family]} ~ {terms}"
    model = getattr(fa, family).from_formula(formula, DATA, weights="w", offset="o")
    whole = fa.laplace(model, tol=1e-5)
    monkeypatch.setattr(layout, "_PART_ROWS", 150)
    monkeypatch.setattr(engine, "_fit_by_passes", None)
    parts = fa.laplace(model, tol=1e-5)
    assert_allclose((parts.mean - whole.mean) / whole.sd, 0, atol=1e-4)
    assert_allclose(parts.sd, whole.sd, 1e-4)
    assert_allclose(parts.hyper.mode, whole.hyper.mode, atol=1e-4)
    assert_allclose(parts.log_evidence, whole.log_evidence, atol=1e-4)


@pytest.mark.parametrize("method", [fa.laplace, fa.ep])
def test_many_rows_with_no_fixed_effect(monkeypatch, method):
    monkeypatch.setattr(layout, "_PART_ROWS", 150)
    model = fa.Logistic.from_formula("binary ~ 0 + (1 | g)", DATA)
    assert_same_both_ways(monkeypatch, method, model)


@pytest.mark.parametrize("terms", ["x + f + (x | g)", "x + (1 | g) + (x || h)"])
@pytest.mark.parametrize("family", ["Logistic", "NegativeBinomial"])
def test_the_held_curvature_is_that_of_the_gradient(monkeypatch, family, terms):
    """Against central differences of whole fits."""
    checked = []

    def rates(self, mode, directions):
        found = analytic(self, mode, directions)
        best = mode.trial
        count = len(self.held)
        for k, step in enumerate(1e-3 * directions[:count]):
            up, down = (self.fit_at(best.x + s, best, None, 1e-9) for s in (step, -step))
            falls = directions[:count] @ (down.gradient - up.gradient) / 2e-3
            assert_allclose(found.hessian[k, :count], falls, atol=1e-4)
            assert_allclose(found.mean[k], (self.mean(up) - self.mean(down)) / 2e-3, atol=1e-5)
        checked.append(abs(found.hessian[:count, :count] - np.eye(count)).max())
        return found

    analytic = evidence.CompiledEvidence.rates
    monkeypatch.setattr(evidence.CompiledEvidence, "rates", rates)
    monkeypatch.setattr(evidence, "_MOST_IN_ONE_CALL", 0)
    monkeypatch.setattr(layout, "_PART_ROWS", 150)
    formula = f"{RESPONSES[family]} ~ {terms}"
    options = {"prior": fa.Flat(), "weights": "w", "offset": "o"}
    fa.laplace(getattr(fa, family).from_formula(formula, DATA, **options), tol=1e-5)
    assert checked[0] > 1e-3  # the determinant's part is far above the tolerance


def test_the_sparse_form_serves_as_any_other(monkeypatch, tmp_path):
    formula = "binary ~ x + f + (x | g) + (1 | h)"
    model = fa.Logistic.from_formula(formula, DATA, prior=fa.Normal(), group_prior=fa.Flat())
    compiled, passes = assert_same_both_ways(monkeypatch, fa.laplace, model)
    compiled.save(tmp_path / "post.npz")
    compiled = fa.load(tmp_path / "post.npz")
    new = table(200, 100)
    uses = [
        lambda post: post.linear_predictor(new),
        lambda post: post.forget(0.5).sd,
        lambda post: fa.laplace(fa.Logistic.from_formula(formula, new, prior=post)).sd,
    ]
    for use in uses:
        assert_allclose(use(compiled), use(passes.without_rows()), 0.01, 0.003)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_far_start_under_a_correlated_prior(monkeypatch, intercept):
    prior = fa.Gaussian(np.full(2 + intercept, 8.0), cov=np.eye(2 + intercept) + 0.5)
    X = DATA[["x", "o"]].to_numpy()
    model = fa.Logistic(X, DATA.binary.to_numpy(), prior=prior, intercept=intercept)
    assert_same_both_ways(monkeypatch, fa.laplace, model)


@pytest.mark.parametrize("terms", ["x + f", "x + f + (x | g)", "0 + x + (1 | h)"])
def test_least_squares_on_condensed_rows(monkeypatch, terms):
    """Some levels have fewer rows with weight than effects."""
    model = fa.Linear.from_formula(
        f"real ~ {terms}", DATA, weights="w", offset="o", prior=fa.Flat()
    )
    monkeypatch.setattr(layout, "_is_worth_condensing", lambda *_: False)
    whole = fa.laplace(model, tol=1e-6)
    monkeypatch.setattr(layout, "_is_worth_condensing", lambda *_: True)
    condensed = fa.laplace(model, tol=1e-6)
    assert_allclose((condensed.mean - whole.mean) / whole.sd, 0, atol=1e-5)
    assert_allclose(condensed.sd, whole.sd, 1e-5)
    assert_allclose(condensed.hyper.mode, whole.hyper.mode, 1e-5)


@pytest.mark.parametrize("prior", [None, fa.Flat()])
def test_the_search_is_the_same_compiled_and_in_python(monkeypatch, prior):
    model = fa.NegativeBinomial.from_formula("count ~ x + (x | g)", DATA, prior=prior)
    compiled = fa.laplace(model, tol=1e-5)
    monkeypatch.setattr(evidence, "_MOST_IN_ONE_CALL", 0)
    interpreted = fa.laplace(model, tol=1e-5)
    assert_allclose((compiled.mean - interpreted.mean) / compiled.sd, 0, atol=1e-4)
    assert_allclose(compiled.sd, interpreted.sd, 1e-4)
    assert_allclose(compiled.log_evidence, interpreted.log_evidence, atol=1e-4)
    assert compiled.n_iter > 2
