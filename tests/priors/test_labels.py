"""A prior whose values carry labels is matched to the columns by them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.standard_normal((200, 3)), columns=["a", "b", "c"])
y = rng.logistic(size=200) < X @ [1.0, -1.0, 0.5]
MEAN, SD = pd.Series([0.1, 0.2, 0.3], list("abc")), pd.Series([0.01, 1.0, 5.0], list("abc"))


def fit(prior, X=X):
    return fa.laplace(fa.Logistic(X, y, prior=prior))


@pytest.mark.parametrize("autoscale", [False, True])
def test_a_series_in_another_order_gives_the_same_fit(autoscale):
    plain = fit(fa.Normal(MEAN.to_numpy(), SD.to_numpy(), autoscale=autoscale))
    shuffled = fa.Normal(MEAN[["c", "a", "b"]], SD[::-1], autoscale=autoscale)
    for prior in (shuffled, pickle.loads(pickle.dumps(shuffled))):
        assert_array_equal(fit(prior).mean, plain.mean)


def test_groups_are_matched_by_their_index():
    groups = pd.Series(["u", "u", None], list("abc"))
    plain = fit(fa.LearnedNormal(groups=list(groups)))
    assert_array_equal(fit(fa.LearnedNormal(groups=groups[::-1])).prior.sd, plain.prior.sd)


def test_a_series_covers_the_fixed_effects_beside_group_effects():
    data = X.assign(y=y, g=np.arange(200) % 5)
    model = fa.Logistic.from_formula("y ~ c + a + b + (1 | g)", data, prior=fa.Normal(0, SD))
    post = fa.laplace(model)
    assert_allclose(post.prior.sd[:3], [5, 0.01, 1])
    assert post.hyper.names == ["sd(g)"]


def test_a_series_that_only_counts_goes_by_position():
    assert_array_equal(fit(fa.Normal(0, SD.reset_index(drop=True))).prior.sd, SD)


def test_labels_that_contradict_the_columns_are_refused():
    with pytest.raises(ValueError, match="sd has the labels 'z'"):
        fit(fa.Normal(0, SD.set_axis(["b", "a", "z"])))
    with pytest.raises(ValueError, match="some repeat"):
        fit(fa.Normal(0, SD.set_axis(["b", "a", "a"])))


def test_labels_that_an_array_cannot_match_go_by_position_with_a_warning():
    with pytest.warns(UserWarning, match="read by position"):
        assert_array_equal(fit(fa.Normal(0, SD), X.to_numpy()).prior.sd, SD)


def test_a_labelled_gaussian_in_another_order_is_refused():
    mean = pd.Series(0.0, ["intercept", "b", "a", "c"])
    with pytest.raises(ValueError, match="'b' against 'a'"):
        fit(fa.Gaussian(mean, cov=np.eye(4)))
