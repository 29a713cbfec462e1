"""Invariances on random problems. FASTAPPROX_EXAMPLES sets how many; then they are not seeded."""

import os
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import fastapprox as fa
from tests.oracles import assert_close, simulate

EXAMPLES = os.environ.get("FASTAPPROX_EXAMPLES")
quickly = settings(
    max_examples=int(EXAMPLES or 40), derandomize=not EXAMPLES, deadline=None, database=None
)


@dataclass(repr=False)
class Problem:
    family: str
    method: str
    covariance: str
    X: np.ndarray
    y: np.ndarray
    options: dict
    rng: np.random.Generator

    def model(self):
        classes = {"classes": [0, 1, 2]} if self.family == "Softmax" else {}
        return getattr(fa, self.family)(self.X, self.y, **self.options, **classes)

    def fit(self, **options):
        return getattr(fa, self.method)(self.model(), covariance=self.covariance, **options)


@st.composite
def problems(draw, families=("Logistic", "Probit", "Poisson", "Softmax")):
    family, seed = draw(st.sampled_from(families)), draw(st.integers(0, 2**20))
    method = "laplace" if family == "Softmax" else draw(st.sampled_from(["laplace", "vi", "ep"]))
    covariance = "full" if method == "ep" else draw(st.sampled_from(["full", "diagonal"]))
    n, d = draw(st.sampled_from([5, 17, 60, 300, 20_000])), draw(st.integers(1, 40))
    correlation, signal = draw(st.sampled_from([0, 0.5, 0.99])), draw(st.sampled_from([0, 1, 4]))
    X, y = simulate(family, n, d, seed, correlation, signal)
    sd = draw(st.sampled_from([None, 0.1, 1, 5]))
    options = {"prior": sd and fa.Normal(0, sd, autoscale=True)}
    return Problem(family, method, covariance, X, y, options, np.random.default_rng(seed))


def assert_equivalent(post, other):
    assert np.isfinite(post.log_evidence)  # two NaNs would count as equal
    assert_close(post, other, 2e-3, 0.002 * post.dim)


@quickly
@given(problems())
def test_converged_is_true_against_a_tight_refit(problem):
    post = problem.fit()
    assert post.converged
    assert_close(post, problem.fit(tol=1e-5), 1.01e-3, None)


@quickly
@given(problems())
def test_row_order_storage_and_threads(problem):
    order = problem.rng.permutation(len(problem.y))
    other = replace(problem, X=sparse.csc_array(problem.X[order]), y=problem.y[order])
    assert_equivalent(problem.fit(threads=1), other.fit(threads=3))


@quickly
@given(problems())
def test_column_shifts_and_scales(problem):
    d = problem.X.shape[1]
    scale, shift = 10 ** problem.rng.uniform(-5, 5, d), problem.rng.normal(0, 1e3, d)
    post, moved = problem.fit(), replace(problem, X=(problem.X + shift) * scale).fit()
    back = np.diag(np.r_[1, scale])
    back[0, 1:] = shift * scale
    assert_close(moved.contrast(np.kron(np.eye(post.dim // (d + 1)), back)), post, 2e-3, None)
    assert abs(moved.log_evidence - post.log_evidence) < 0.002 * post.dim


@quickly
@given(problems(["Logistic", "Probit"]))
def test_flipping_labels_flips_the_mean(problem):
    post, flipped = problem.fit(), replace(problem, y=1 - problem.y).fit()
    assert_close(flipped.contrast(-np.eye(post.dim)), post, 2e-3, None)


@quickly
@given(problems())
def test_weights_are_repeats(problem):
    weights = problem.rng.integers(0, 4, len(problem.y)) + (np.arange(len(problem.y)) < 2)
    weighted = replace(problem, options={**problem.options, "weights": weights})
    repeated = replace(problem, X=problem.X.repeat(weights, 0), y=problem.y.repeat(weights))
    assert_equivalent(weighted.fit(), repeated.fit())


@quickly
@given(problems(["Logistic", "Probit", "Poisson"]))
def test_vi_has_a_higher_elbo_than_laplace(problem):
    model = problem.model()
    laplace, vi = (method(model, covariance=problem.covariance) for method in (fa.laplace, fa.vi))
    lower = fa.elbo(model, laplace, draws=300)
    assert vi.log_evidence >= lower.value - 5 * lower.se - 1e-3
