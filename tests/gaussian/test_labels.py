"""Labelled arguments are matched by label, or refused."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa
from tests.oracles import simulate


@pytest.fixture(scope="module")
def model():
    X, y = simulate("Logistic", 80, 2)
    return fa.Logistic(pd.DataFrame(X, columns=["a", "b"]), y)


@pytest.fixture(scope="module")
def post(model):
    return fa.laplace(model)


def test_contrasts(post):
    expected = post.contrast([[0, 1, -2], [0, 0, 3]])
    frame = pd.DataFrame({"b": [-2, 3], "a": [1, 0]})
    assert_allclose(post.contrast(frame).cov, expected.cov)
    assert_allclose(post.contrast(frame.iloc[0]).mean, expected.mean[0])
    assert_allclose(post.marginal(["a", "b"]).contrast(frame).cov, expected.cov)
    assert_allclose(post.contrast(pd.Series([0, 1, -2])).mean, expected.mean[0])


@pytest.mark.parametrize("labels", [["b", "a", "const"], [2, 0, 1], ["a", "a", "b"], ["a", "c"]])
def test_labels_that_contradict_the_positions_are_refused(post, labels):
    with pytest.raises(ValueError, match="label"):
        post.contrast(pd.Series(1.0, labels))


def test_other_labels_in_the_same_order_warn(post):
    with pytest.warns(UserWarning, match="by position.*const"):
        found = post.contrast(pd.Series([1, 2, 3], ["const", "a", "b"]))
    assert_allclose(found.mean, post.mean @ [1, 2, 3])


def test_a_gaussians_arguments(model, post):
    order = ["b", "intercept", "a"]
    mean, cov = pd.Series(post.mean, post.names), pd.DataFrame(post.cov, post.names, post.names)
    assert_allclose(fa.Gaussian(mean, cov=cov.loc[order, order[::-1]]).cov, post.cov)
    assert_allclose(fa.Gaussian(post.mean, cov=cov.loc[order]).cov, post.cov)
    assert_allclose(fa.Gaussian(mean, scale=pd.Series(post.sd, post.names)[order]).sd, post.sd)
    assert post.logpdf(mean[order]) == pytest.approx(post.logpdf(post.mean))
    with pytest.raises(ValueError, match="no entry for 'a'"):
        post.logpdf(mean[order[:2]])
    with pytest.raises(ValueError, match="but the model has"):
        fa.elbo(model, fa.Gaussian(mean[order], cov=cov))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, post, n: fa.elbo(model, post, draws=n),
        lambda model, post, n: fa.check(model, post, draws=n),
        lambda model, post, n: fa.vi(model, draws=n),
        lambda model, post, n: post.sample(n),
        lambda model, post, n: post.to_xarray(n),
    ],
)
def test_a_billion_draws_are_refused_at_once(model, post, call):
    with pytest.raises(ValueError, match=r"1,000,000,000.*GB"):
        call(model, post, 10**9)
