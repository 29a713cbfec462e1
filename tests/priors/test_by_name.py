"""A dictionary of priors is the same as the vectors that it stands for."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa

rng = np.random.default_rng(1)
N = 400
DATA = pd.DataFrame(
    {
        "age": rng.normal(50, 10, N),
        "dose": rng.lognormal(size=N),
        "ward": rng.choice(list("abcd"), N),
        "clinic": rng.integers(8, size=N),
    }
)
DATA["y"] = rng.logistic(size=N) < 0.05 * (DATA.age - 50) + (DATA.ward == "b") + np.sin(DATA.clinic)
FORMULA = "y ~ age + log(dose) + ward"


def fit(prior, formula=FORMULA, method=fa.laplace, **options):
    return method(fa.Logistic.from_formula(formula, DATA, prior=prior, **options))


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_named_columns_take_their_prior_and_the_rest_keep_the_default(method):
    post = fit({"age": fa.Normal(0.1, 0.05), "ward": fa.Normal(0, 1)}, method=method)
    sd = np.array([0.05, fit(None).prior.sd[1], 1, 1, 1])
    plain = fit(fa.Normal([0.1, 0, 0, 0, 0], sd), method=method)
    assert_array_equal(post.prior.sd, sd)
    assert_array_equal(post.mean, plain.mean)
    assert post.log_evidence == plain.log_evidence


@pytest.mark.parametrize("name", ["age", "dose", "log(dose)", "ward", "ward[T.c]"])
def test_a_name_finds_what_the_summary_finds(name):
    post = fit({name: fa.Normal(0, 0.123)})
    found = [n for n, sd in zip(post.names[1:], post.prior.sd, strict=True) if sd == 0.123]
    assert found == list(post.summary(terms=name).to_pandas().index)


def test_a_term_takes_a_vector_or_a_series_and_a_tuple_keeps_its_order():
    sd = pd.Series([3.0, 1.0, 2.0], ["ward[T.d]", "ward[T.b]", "ward[T.c]"])
    post = fit({"ward": fa.Normal([4, 5, 6], sd), ("dose", "age"): fa.Normal(0, [7, 8])})
    assert_array_equal(post.prior.sd, [8, 7, 1, 2, 3])
    assert_array_equal(post.prior.mean, [0, 0, 4, 5, 6])


def test_autoscale_applies_to_its_own_columns():
    post = fit({"age": fa.Normal(1, 2, autoscale=True)})
    assert_allclose([post.prior.mean[0], post.prior.sd[0]], np.array([1, 2]) / DATA.age.std(ddof=0))


def test_flat_on_every_name_is_maximum_likelihood():
    post = fit(dict.fromkeys(["intercept", "age", "dose", "ward"], fa.Flat()))
    assert_array_equal(post.mean, fit(fa.Flat()).mean)
    assert np.isnan(fit({"age": fa.Flat()}).log_evidence)


def test_each_learned_entry_has_an_sd_of_its_own():
    post = fit({"ward": fa.LearnedNormal(), "age": fa.LearnedNormal()})
    plain = fit(fa.LearnedNormal(groups=["age", None, "ward", "ward", "ward"]))
    assert post.hyper.names == ["sd(ward)", "sd(age)"]
    assert_allclose(post.hyper.mode, plain.hyper.mode[::-1], rtol=1e-2)
    assert_allclose(post.sd, plain.sd, rtol=1e-2)


def test_a_group_term_learns_its_sd_unless_it_is_named():
    formula = "y ~ age + (1 | clinic) + (1 | ward)"
    post = fit({"age": fa.Normal(0, 0.01), "ward": fa.Normal(0, 0.3)}, formula)
    assert post.hyper.names == ["sd(clinic)"]
    assert_array_equal(post.prior.sd[[0, -4, -1]], [0.01, 0.3, 0.3])
    with pytest.raises(ValueError, match=r"only some effects of \(1 \| ward\)"):
        fit({"ward[a]": fa.Normal(0, 1)}, formula)


def test_arrays_and_softmax_take_names_too():
    X = DATA[["age", "dose"]].to_numpy()
    post = fa.laplace(fa.Softmax(X, DATA.ward, prior={"x1": fa.Normal(0, 1e-4)}))
    assert_allclose(post.sd[2::3], 1e-4, rtol=1e-3)
    assert (post.sd[1::3] > 1e-2).all()


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        ({"agee": fa.Flat()}, ValueError, "prior has 'agee'.*Is 'age' meant"),
        ({"ward": fa.Flat(), "ward[T.b]": fa.Flat()}, ValueError, r"'ward\[T.b\]' twice"),
        ({("age", "age"): fa.Flat()}, ValueError, "'age' twice"),
        ({"ward": fa.Normal(0, [1, 2])}, ValueError, "2 values of sd, but that name has 3"),
        ({"age": fa.Flat}, TypeError, "Add the parentheses"),
        ({"age": (0, 1)}, TypeError, r"prior\['age'\] must be one of fa.Normal"),
        ({"intercept": fa.LearnedNormal()}, TypeError, "fa.Normal or fa.Flat"),
        ({0: fa.Flat()}, TypeError, "keys must be names"),
    ],
)
def test_a_wrong_entry_is_refused(prior, error, message):
    with pytest.raises(error, match=message):
        fit(prior)


def test_the_intercept_has_one_prior():
    prior = fa.Normal(1, 0.1)
    assert_array_equal(fit({"intercept": prior}).mean, fit(None, intercept_prior=prior).mean)
    with pytest.raises(ValueError, match="intercept_prior is given too"):
        fit({"intercept": prior}, intercept_prior=prior)


def test_a_term_is_found_whatever_its_spaces():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=50), "y": rng.normal(size=50)}
    prior = {"poly(x,2)": fa.Normal(0, 0.5)}
    post = fa.fit(fa.Linear.from_formula("y ~ poly(x,2)", data, prior=prior))
    assert post.prior.sd.tolist() == [0.5, 0.5]
    assert str(post.summary(terms="poly(x,2)")) == str(post.summary(terms="poly(x, 2)"))
