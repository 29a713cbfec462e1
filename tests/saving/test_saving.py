"""Saving and loading. Run this file to write the samples that version1/ lacks."""

import datetime
import inspect
import json
import pickle
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian.conditional import Conditioned, DenseGiven
from fastapprox.gaussian.decoupled import Decoupled
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.widened import WidenedScores
from fastapprox.glm.predicting.reading import RowReader
from fastapprox.inference.model import Predictor
from fastapprox.priors.matrices import WeightedSum
from fastapprox.saving.schema import RECORDS
from fastapprox.tabular.encoding import Encoding
from fastapprox.tabular.expressions import Expression, Python

SAMPLES = Path(__file__).with_name("version1")

# No random generator, whose stream might change: the samples' predictions are for these rows.
WIDE = np.sin(np.arange(1, 241).reshape(8, 30) ** 2)
TALL = WIDE.reshape(60, 4) + np.array([0, 0, 3, 0])
THIN = sparse.csr_array(TALL * (np.abs(TALL) > 0.6))
TWO, THREE = (TALL[:, 0] + TALL[::-1, 1] > 0) * 1, np.array(list("abcab") * 12)
FRAME = pd.DataFrame(TALL, columns=list("xzuv")).assign(
    y=np.where(TWO, "ja", "nö"), site=THREE, k=np.arange(60) % 4, shop=np.arange(60) % 7
)
NEW = FRAME.assign(shop=np.arange(60) % 9)
FORMULA = (
    "y ~ bs(x, df=4) + poly(z, 2) + scale(log(u)):C(site, contr.sum) + C(k, Treatment(2))"
    " + np.clip(v, 0, np.inf) + I(site.isin(['a']) & (x > 0)) + cr(v, df=3, constraints='center')"
    " + cc(u, df=3) + center(z):standardize(v)"
)
DAYS = np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)])


def implicit(model):
    return fa.laplace(model, covariance="implicit")


def density():
    bounds = [(0, None), (-1, 2), None]
    return fa.Density(lambda w: -w @ w, [1, 0, 0], bounds=bounds, names=["tau", "rho", "mu"])


# Each case: how to fit it, and rows to predict.
CASES = {
    "logistic_full": (lambda: fa.vi(fa.Logistic(TALL, TWO == 1)), TALL),
    "probit_diagonal": (lambda: fa.vi(fa.Probit(THIN, DAYS[TWO]), covariance="diagonal"), THIN),
    "poisson_flat": (lambda: fa.laplace(fa.Poisson(FRAME[["x"]], FRAME.k, prior=fa.Flat())), NEW),
    "logistic_subspace": (lambda: fa.ep(fa.Logistic(WIDE, THREE[:8].astype("S") == b"a")), -WIDE),
    "softmax_subspace": (
        lambda: fa.laplace(fa.Softmax(sparse.csr_array(WIDE), THREE[:8].astype("S"))),
        -WIDE,
    ),
    "softmax_implicit": (lambda: implicit(fa.Softmax(THIN[:, :2], THREE)), TALL[:, :2]),
    "logistic_updated": (
        lambda: implicit(fa.Logistic(TALL[:30, :1], TWO[:30], prior=earlier())),
        TALL[:, :1],
    ),
    "logistic_formula": (
        lambda: fa.laplace(fa.Logistic.from_formula(FORMULA, FRAME, random=["shop"])),
        NEW,
    ),
    "softmax_frame": (
        lambda: fa.vi(fa.Softmax(FRAME[["x", "y"]], THREE, intercept=False), tol=0.05),
        NEW,
    ),
    "logistic_times": (lambda: fa.ep(fa.Logistic(TALL, DAYS.astype("M8[s]")[TWO])), TALL),
    "network_laplace": (lambda: fa.laplace(fa.Network(FRAME[["x", "site"]], TWO, hidden=[2])), NEW),
    "network_vi": (
        lambda: fa.vi(fa.Network(TALL, TALL[:, 0], hidden=[2], task="regression")),
        TALL,
    ),
    "density": (lambda: fa.laplace(density()), None),
}


def earlier():
    return implicit(fa.Logistic(TALL[30:, :1], TWO[30:]))


@cache
def fitted(case):
    return CASES[case][0]()


def facts(post, X):
    """Everything about a posterior that does not rest on random draws."""
    exact = {
        key: getattr(post, key) for key in ("method", "covariance", "converged", "n_iter", "n_obs")
    }
    exact["names"] = list(post.names)
    exact["classes"] = None if post.classes is None else list(map(repr, post.classes.tolist()))
    exact["prior"] = type(post.prior).__name__
    numbers = {
        "mean": post.mean,
        "sd": post.sd,
        "sum": post.contrast(np.ones(post.dim)).sd,
        "evidence": [post.log_evidence, post.log_evidence_se, post.logpdf(post.mean + post.sd)],
        "prior": np.r_[getattr(post.prior, "mean", 0), getattr(post.prior, "sd", 0)],
    }
    if X is None:
        numbers["constrained"] = post.constrain(post.mean)
    else:
        numbers["eta"], numbers["eta_sd"] = post.linear_predictor(X[:9])
        numbers["predictions"] = post.predict(X[:9])
    return {"exact": exact, "numbers": {k: np.ravel(v).tolist() for k, v in numbers.items()}}


def assert_same(found, expected, tolerance=1e-12, sampled=()):
    assert found["exact"] == expected["exact"]
    for key, values in expected["numbers"].items():
        slack = 0.1 if key in sampled else tolerance
        assert_allclose(found["numbers"][key], values, slack, slack / 2, err_msg=key)


def reloaded(post, folder):
    post.save(folder / "post.npz", keep_rows=True)
    return fa.load(folder / "post.npz")


@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_changes_nothing(case, tmp_path):
    post, X = fitted(case), CASES[case][1]
    for copy in (reloaded(reloaded(post, tmp_path), tmp_path), pickle.loads(pickle.dumps(post))):
        assert_same(facts(copy, X), facts(post, X))
        assert_allclose(copy.sample(3, seed=1), post.sample(3, seed=1), atol=1e-12)
        assert_array_equal(copy._record.history, post._record.history)
        assert_array_equal(copy.sd_se, post.sd_se)
        assert str(copy) == str(post)
        assert getattr(copy.classes, "dtype", None) == getattr(post.classes, "dtype", None)


@pytest.mark.parametrize("case", CASES)
def test_files_of_version_1_keep_their_meaning(case):
    post = fa.load(SAMPLES / f"{case}.npz")
    expected = json.loads((SAMPLES / f"{case}.json").read_text())
    # These are integrated by draws, which a later release is free to choose differently.
    sampled = ["predictions"] if case.startswith(("softmax", "network_vi")) else []
    sampled += ["eta", "eta_sd"] if case == "network_vi" else []
    assert_same(facts(post, CASES[case][1]), expected, 1e-6, sampled)


def header(path):
    with np.load(path, allow_pickle=False) as file:
        return file["header"].tobytes().decode()


def test_every_record_has_a_sample_and_is_documented():
    headers = "".join(map(header, SAMPLES.parent.glob("version*/*.npz")))
    assert set(re.findall(r'"type": "(\w+)"', headers)) == set(RECORDS)
    assert "fastapprox." not in headers.replace("fastapprox.posterior", "")
    page = (Path(__file__).parents[2] / "docs" / "saving.md").read_text().splitlines()
    for tag, record in RECORDS.items():
        (row,) = (line for line in page if line.startswith(f"| `{tag}` |"))
        assert re.findall(r"`(\w+)`", row.split("|")[2]) == list(record.fields)


def test_every_part_of_a_posterior_has_a_record():
    def concrete(kind):
        for child in kind.__subclasses__():
            yield from concrete(child)
            if not inspect.isabstract(child) and child.__module__.startswith("fastapprox."):
                yield child

    parts = {
        kind for base in (Precision, Predictor, Encoding, Expression) for kind in concrete(base)
    }
    within_a_search = {Decoupled, DenseGiven, Conditioned}
    saved_as_their_base = {WeightedSum, WidenedScores}
    only_a_base = {RowReader}
    unrecorded = {Python, *saved_as_their_base, *within_a_search, *only_a_base}
    assert parts - {record.kind for record in RECORDS.values()} == unrecorded


def test_numpy_alone_reads_the_coefficients():
    path = SAMPLES / "logistic_full.npz"
    saved, arrays, post = json.loads(header(path))["posterior"], np.load(path), fa.load(path)
    theta, root = arrays[saved["mean"]], arrays[saved["form"]["root"]]
    shear = np.eye(len(theta))
    shear[0, 1:] = -arrays[saved["centring"]["centre"]]
    assert_allclose(shear @ theta, post.mean)
    assert_allclose(shear @ root @ root.T @ shear.T, post.cov)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("form", ["full", "diagonal", "implicit", "wide"])
def test_a_timestamp_keeps_its_digits(storage, form, tmp_path):
    near = np.round(WIDE * 1024) / 1024 if form == "wide" else np.round(TALL * 1024) / 1024
    far, y = near + 1.7e9 * (np.arange(near.shape[1]) == 0), TWO[: len(near)]
    options = {"covariance": form.replace("wide", "full"), "tol": 1e-6}
    post = reloaded(fa.laplace(fa.Logistic(storage(far), y), **options), tmp_path)
    centred = fa.laplace(fa.Logistic(storage(near), y), **options)
    assert_allclose(post.marginal(1).sd, centred.marginal(1).sd, rtol=1e-4)
    found, expected = post.linear_predictor(storage(far)), centred.linear_predictor(storage(near))
    assert_allclose(found, expected, atol=1e-3)
    later = fa.laplace(fa.Logistic(storage(far), y, prior=post))
    expected = fa.laplace(fa.Logistic(storage(near), y, prior=centred))
    assert_allclose(later.predict(far), expected.predict(near), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, ">f8", np.int8, bool])
def test_large_rows_of_any_dtype_are_saved(dtype, tmp_path):
    X = np.asfortranarray(np.random.default_rng(0).integers(2, size=(12, 12_000)).astype(dtype))
    np.save(tmp_path / "X.npy", X)
    post = fa.laplace(fa.Logistic(np.load(tmp_path / "X.npy", mmap_mode="r"), np.arange(12) % 2))
    assert_allclose(reloaded(post, tmp_path).sd, post.sd)


def test_rows_are_saved_only_where_the_form_needs_them(tmp_path):
    X, y = np.tile(TALL, (300, 1)), np.tile(TWO, 300)
    first = implicit(fa.Logistic(X, y))
    second = implicit(fa.Logistic(TALL, TWO, prior=first))
    for post, most in [(fa.vi(fa.Logistic(X, y)), 10_000), (second, 1.5 * X.nbytes)]:
        post.save(tmp_path / "post.npz")
        assert (tmp_path / "post.npz").stat().st_size < most


def test_a_loaded_posterior_serves_as_a_prior_and_in_checks():
    loaded = fa.load(SAMPLES / "logistic_full.npz")
    model = fa.Logistic(TALL, TWO == 1)
    assert fa.elbo(model, loaded).value == pytest.approx(loaded.log_evidence, abs=0.1)
    assert (fa.vi(fa.Logistic(TALL, TWO == 1, prior=loaded)).sd < loaded.sd).all()


def test_what_is_not_data_makes_save_raise_and_still_pickles(tmp_path):
    post = fa.laplace(fa.Logistic.from_formula("y ~ site.str.upper()", FRAME))
    with pytest.raises(ValueError, match=r"site\.str\.upper\(\).*column"):
        post.save(tmp_path / "post.npz")
    assert_array_equal(pickle.loads(pickle.dumps(post)).predict(NEW), post.predict(NEW))
    post = fa.laplace(fa.Logistic(TALL, pd.cut(FRAME.k, 2)))
    with pytest.raises(ValueError, match=r"Interval.*text"):
        post.save(tmp_path / "post.npz")
    assert not list(tmp_path.iterdir())


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    for case, (_, X) in CASES.items():
        if not (SAMPLES / f"{case}.npz").exists():
            fitted(case).save(SAMPLES / f"{case}.npz")
            (SAMPLES / f"{case}.json").write_text(json.dumps(facts(fitted(case), X)) + "\n")
