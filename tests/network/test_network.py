import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import fastapprox as fa

METHODS = [fa.laplace, fa.vi]
OUTPUTS = {"real": 1, "binary": 1, "three": 3, "five": 5}
NOISE = 0.7


class Small:
    """A network with a fixed prior, beside a plain implementation of it."""

    def __init__(self, kind, hidden=(3, 2), n=40):
        rng = np.random.default_rng(0)
        self.X = rng.normal([5, -1], [10, 0.1], size=(n, 2))
        signal = np.sin(self.X[:, 0] / 8) + 0.3 * rng.normal(size=n)
        self.kind, self.sizes = kind, (2, *hidden, OUTPUTS[kind])
        self.y, options = 3 * signal + 10, {"task": "regression", "noise_sd": NOISE}
        if kind != "real":
            self.y, options = signal.argsort().argsort() * max(2, OUTPUTS[kind]) // n, {}
        self.model = fa.Network(self.X, self.y, hidden=hidden, prior=fa.Normal(0, 0.8), **options)
        self.sd = np.array([1 if name[0] == "b" else 0.8 for name in self.model.names])

    def outputs(self, w):
        a, used = (self.X - self.X.mean(axis=0)) / self.X.std(axis=0), 0
        for inputs, units in zip(self.sizes, self.sizes[1:], strict=False):
            block = w[used : used + (1 + inputs) * units].reshape(-1, units)
            a, used = (np.tanh(a) if used else a) @ block[1:] + block[0], used + block.size
        return self.y.mean() + self.y.std() * a if self.kind == "real" else a

    def response(self, outputs):
        if self.kind in ("real", "binary"):
            return outputs[..., 0] if self.kind == "real" else expit(outputs[..., 0])
        return softmax(outputs, axis=-1)

    def loss(self, w):
        out = self.outputs(w)
        if self.kind == "real":
            rows = stats.norm.logpdf(self.y, out[:, 0], NOISE)
        else:
            out = np.hstack([0 * out, out]) if self.kind == "binary" else out
            rows = log_softmax(out, axis=1)[np.arange(len(out)), self.y]
        return -rows.sum() - stats.norm.logpdf(w, 0, self.sd).sum()

    def gauss_newton(self, w):
        J, p = differences(self.outputs, w), self.response(self.outputs(w))
        if p.ndim == 2:
            W = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
        else:
            W = (p * (1 - p) if self.kind == "binary" else 0 * p + NOISE**-2)[:, None, None]
        return np.einsum("ina,nab,jnb->ij", J, W, J) + np.diag(self.sd**-2)


def differences(function, w):
    return np.array([(function(w + h) - function(w - h)) / 2e-5 for h in 1e-5 * np.eye(len(w))])


@pytest.mark.parametrize("kind", OUTPUTS)
def test_loss_and_its_derivatives(kind):
    small = Small(kind)
    model = small.model
    w, v = np.random.default_rng(1).normal(size=(2, model.dim))
    assert model.loss(w) == pytest.approx(small.loss(w))
    np.testing.assert_allclose(model.loss_gradient(w), differences(small.loss, w), 1e-5, 1e-6)
    hessian = differences(model.loss_gradient, w)
    np.testing.assert_allclose(model.loss_hessian(w), hessian, 1e-5, 1e-5)
    np.testing.assert_allclose(model.loss_hessian_vector(w, v), hessian @ v, 1e-5, 1e-4)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_laplace_is_gauss_newton_at_a_mode_and_predicts_through_the_tangent(kind):
    small = Small(kind)
    post = fa.laplace(small.model)
    precision, gradient = small.gauss_newton(post.mean), differences(small.loss, post.mean)
    np.testing.assert_allclose(np.linalg.inv(post.cov), precision, 1e-5, 1e-6)
    assert gradient @ post.cov @ gradient < 1e-6
    evidence = -small.loss(post.mean) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    assert post.log_evidence == pytest.approx(evidence)

    offsets = post.sample(20_000, seed=0) - post.mean
    outputs = small.outputs(post.mean) + np.tensordot(
        offsets, differences(small.outputs, post.mean), 1
    )
    np.testing.assert_allclose(post.linear_predictor(small.X)[1], outputs.std(0).squeeze(), 0.03)
    responses = small.response(outputs)
    np.testing.assert_allclose(post.predict(small.X), responses.mean(axis=0), atol=0.02)
    band = np.moveaxis(np.quantile(responses, [0.25, 0.75], axis=0), 0, -1)
    np.testing.assert_allclose(post.predict_band(small.X, 0.5), band, atol=0.04)

    diagonal = fa.laplace(small.model, covariance="diagonal")
    np.testing.assert_allclose(diagonal.sd**-2, small.gauss_newton(diagonal.mean).diagonal(), 1e-5)


@pytest.mark.parametrize("kind", ["real", "binary", "three"])
def test_vi_maximises_the_elbo_and_predicts_by_sampling(kind):
    small = Small(kind, hidden=(3,))
    post = fa.vi(small.model)
    draws = post.sample(2000, seed=0)
    losses = np.array([small.loss(w) for w in draws])
    se = np.hypot(losses.std() / len(draws) ** 0.5, post.log_evidence_se)
    assert post.log_evidence == pytest.approx(post.entropy() - losses.mean(), abs=4 * se)
    found = fa.elbo(small.model, post, draws=20_000, gradient=True)
    assert found.value == pytest.approx(post.entropy() - losses.mean(), abs=4 * se)
    assert np.abs(found.grad_mean * post.sd).max() < 0.2
    by_sd = found.grad_scale if found.grad_scale.ndim == 1 else found.grad_scale.diagonal()
    assert np.abs(by_sd * post.sd).max() < 0.2
    responses = small.response(np.array([small.outputs(w) for w in draws]))
    np.testing.assert_allclose(post.predict(small.X), responses.mean(axis=0), atol=0.04)


def test_full_vi_betters_diagonal_vi():
    model = Small("real", hidden=(3,)).model
    full, diagonal = fa.vi(model, covariance="full"), fa.vi(model)
    assert (full.covariance, diagonal.covariance) == ("full", "diagonal")
    assert fa.elbo(model, full).value > fa.elbo(model, diagonal).value + 1


@pytest.mark.parametrize(
    "make",
    [
        lambda n, seed: make_moons(n, noise=0.2, random_state=seed),
        lambda n, seed: make_circles(n, noise=0.15, factor=0.5, random_state=seed),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_curved_classes_are_learned_as_well_as_by_a_tuned_mlp(make):
    (X, y), (X_new, y_new) = make(300, 0), make(2000, 1)
    options = {"activation": "tanh", "solver": "lbfgs", "max_iter": 300, "random_state": 0}
    peers = [MLPClassifier((32,), alpha=a, **options).fit(X, y) for a in (0.01, 0.1, 1)]
    for method in METHODS:
        p = method(fa.Network(X, y)).predict(X_new)
        assert np.mean((p > 0.5) == y_new) > max(m.score(X_new, y_new) for m in peers) - 0.015
        assert (
            log_loss(y_new, p) < min(log_loss(y_new, m.predict_proba(X_new)) for m in peers) + 0.06
        )


def test_diagonal_laplace_does_not_shrink_to_a_straight_line():
    X, y = make_moons(1300, noise=0.2, random_state=0)
    post = fa.laplace(fa.Network(X[:300], y[:300]), covariance="diagonal")
    assert np.mean((post.predict(X[300:]) > 0.5) == y[300:]) > 0.94
    x = np.linspace(-2, 2, 80)
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(0).normal(size=80)
    post = fa.laplace(fa.Network(x, y, task="regression"), covariance="diagonal")
    assert np.std(post.predict(x) - np.sin(2 * x)) < 0.06


@pytest.mark.parametrize("method", METHODS)
def test_digits(method):
    X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), random_state=0)
    p = method(fa.Network(X, y)).predict(X_new)
    assert np.mean(p.argmax(axis=1) == y_new) > 0.95
    # These classes separate, and by the evidence alone Laplace's prior widens until this is 0.9.
    assert log_loss(y_new, p) < 0.4


def test_the_laplace_band_widens_away_from_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 80)
    post = fa.laplace(fa.Network(x, np.sin(2 * x) + 0.1 * rng.normal(size=80), task="regression"))
    near = np.linspace(-1.8, 1.8, 20)
    assert np.abs(post.predict(near) - np.sin(2 * near)).max() < 0.12
    assert (
        np.diff(post.predict_band([-5.0, 5.0])).min() > 3 * np.diff(post.predict_band(near)).max()
    )
    assert post._predictor.noise * post._predictor.y_scale == pytest.approx(0.1, rel=0.2)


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
