"""Files of format version 3, each with the values that it gave when it was written."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa
from tests.oracles import assert_close
from tests.saving.test_saving import FRAME, TWO

SAMPLES = Path(__file__).with_name("version3")
SORTED = FRAME.iloc[np.argsort(TWO, kind="stable")]
PRIORS = {
    "prior": {("x",): fa.LearnedNormal(), "z": fa.Normal(1, 0.5)},
    "intercept_prior": fa.Normal(0, 3),
    "group_prior": fa.GroupPrior(0.5),
}


def facts(post):
    """Those of its first coefficients that do not rest on random draws."""
    first = post.marginal(slice(8))
    values = {
        "mean": first.mean,
        "sd": first.sd,
        "evidence": post.log_evidence,
        "hyper": post.hyper.mean,
        "hyper_interval": post.hyper.interval() if post.hyper else [],
    }
    return {key: np.ravel(value).tolist() for key, value in values.items()}


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.npz")))
def test_each_file_keeps_its_meaning(name):
    found = facts(fa.load(SAMPLES / f"{name}.npz"))
    for key, values in json.loads((SAMPLES / f"{name}.json").read_text()).items():
        assert_allclose(found[key], values, rtol=1e-5, atol=1e-9, err_msg=key)


def test_kept_rows_are_fitted_again_under_their_priors():
    formula = "y ~ x + z + (1 | k)"
    first = fa.load(SAMPLES / "pending_rows.npz")
    post = fa.laplace(fa.Logistic.from_formula(formula, SORTED[12:], prior=first))
    assert_close(post, fa.laplace(fa.Logistic.from_formula(formula, SORTED, **PRIORS)), 0.02, None)


def test_kept_rows_may_follow_an_earlier_posterior():
    first = fa.load(SAMPLES / "pending_update.npz")
    post = fa.laplace(fa.Poisson(np.empty((50, 0)), np.full(50, 4), prior=first))
    # 50 rows of 2 came first, and then 50 of 0.
    assert np.exp(post.mean[0]) == pytest.approx(2, rel=1e-3)
    assert post.sd[0] == pytest.approx(300**-0.5, rel=1e-3)


def test_an_updated_network_predicts_as_it_did():
    post = fa.load(SAMPLES / "network_update.npz")
    assert_allclose(post.predict([-1.0, 3.0]), [-0.96273, 0.771483], atol=1e-5)


def test_group_sds_go_on_being_learned():
    first = fa.load(SAMPLES / "groups_given_sds.npz")
    batch = FRAME.assign(shop=FRAME.k + 10, k=FRAME.k**2)
    post = fa.laplace(fa.Poisson.from_formula("k ~ x + (1 | shop)", batch, prior=first))
    assert post.hyper.mean[0] > 2 * first.hyper.mean[0]
