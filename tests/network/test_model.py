import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_moons

import fastapprox as fa

METHODS = [fa.laplace, fa.vi]


@pytest.mark.parametrize("method", METHODS)
def test_a_learned_fit_can_be_assessed_saved_and_reused(method, tmp_path):
    X, y = make_moons(60, noise=0.2, random_state=0)
    frame, labels = pd.DataFrame(X, columns=["u", "v"]), np.array(["no", "yes"])[y]
    model = fa.Network(frame, labels, hidden=(4,))
    post = method(model)
    assert list(post.classes) == ["no", "yes"]
    np.testing.assert_array_equal(method(model).mean, post.mean)
    with pytest.raises(ValueError, match=r"prior=post\.prior"):
        model.loss(post.mean)

    fixed = fa.Network(frame, labels, hidden=(4,), prior=post.prior)
    assert fa.elbo(model, post).value == pytest.approx(fa.elbo(fixed, post).value)
    assert fa.check(model, post, draws=500).kl > 0

    post.save(tmp_path / "net.npz")
    for copy in (fa.load(tmp_path / "net.npz"), pickle.loads(pickle.dumps(post))):
        np.testing.assert_allclose(copy.predict(frame[["v", "u"]]), post.predict(frame))
    np.testing.assert_allclose(post.predict(frame[:1]), post.predict(frame)[:1])
    assert post.predict(frame[:0]).shape == (0,)

    zeros = labels == "no"
    updated = method(fa.Network(frame[zeros], labels[zeros], hidden=(4,), prior=post))
    assert list(updated.classes) == ["no", "yes"]
    assert updated.predict(frame[zeros]).mean() < post.predict(frame[zeros]).mean()


def test_units_and_storage_change_nothing():
    X, y = make_moons(60, noise=0.2, random_state=0)
    models = [
        fa.Network(form, y, hidden=(4,), prior=fa.Normal())
        for form in (X, sparse.csr_array(X), X * [1e6, 1] + [0, 1e4])
    ]
    w = np.random.default_rng(0).normal(size=models[0].dim)
    np.testing.assert_allclose([model.loss(w) for model in models], models[0].loss(w))


@pytest.mark.parametrize("method", METHODS)
def test_max_iter_warns(method):
    with pytest.warns(fa.ConvergenceWarning):
        post = method(fa.Network(*make_moons(60, random_state=0)), max_iter=1)
    assert not post.converged


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"task": "ranking"}, ValueError, "task must be"),
        ({"noise_sd": 1.0}, ValueError, "only to task"),
        ({"task": "regression", "noise_sd": 0}, ValueError, "positive"),
        ({"hidden": (0,)}, ValueError, "hidden"),
        ({"y": [0.5, 1.0, 2.0]}, ValueError, 'task="regression"'),
        ({"X": np.arange(600.0), "y": np.arange(600) // 3}, ValueError, "200 different.*task="),
        ({"y": [0, 1]}, ValueError, "y"),
        ({"y": [0, 1, np.nan], "task": "regression"}, ValueError, "y.*row 2"),
        ({"X": [[0.0], [np.inf], [1.0]]}, ValueError, "X.*row 1"),
        ({"prior": fa.Flat()}, TypeError, "proper prior"),
        ({"prior": fa.Normal(0, [1, 2])}, ValueError, "64 weights"),
        ({"prior": fa.Gaussian([0.0], scale=[1.0])}, ValueError, "1 parameters"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fa.Network(**{"X": [[0.0], [1.0], [2.0]], "y": [0, 1, 1], **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": (32_000, 32_000)}, "1,024,128,001 weights.*GB"),
        ({"hidden": 10**18}, "weights.*GB"),
        (
            {"X": np.zeros(200_000), "y": np.arange(200_000) // 80, "task": "classification"},
            '2,500 classes.*task="regression"',
        ),
    ],
)
def test_a_network_past_the_size_limit_is_refused_before_it_is_built(options, message):
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        fa.Network(**{"X": [0.0, 1.0, 2.0], "y": [0, 1, 1], **options})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e7


def test_draws_too_many_to_keep_give_the_same_prediction(monkeypatch):
    X, y = make_moons(300, noise=0.2, random_state=0)
    post = fa.vi(fa.Network(X, y, hidden=(4,)))
    kept = post.predict(X)
    monkeypatch.setattr("fastapprox.network.predictor._KEPT_SIZE", 0)
    np.testing.assert_array_equal(post.predict(X), kept)


def test_too_many_draws_are_refused():
    with pytest.raises(ValueError, match=r"GB.*fewer draws"):
        fa.vi(fa.Network([0.0, 1.0, 2.0], [0, 1, 1]), draws=10**9)


def test_a_labelled_prior_is_matched_by_name():
    sd = pd.Series({"W2[0,0]": 3.0, "W1[0,0]": 0.5})
    model = fa.Network([0.0, 1.0, 2.0], [0, 1, 1], hidden=(1,), prior=fa.Normal(0, sd))
    np.testing.assert_array_equal(fa.laplace(model).prior.sd, [0.5, 3.0])
