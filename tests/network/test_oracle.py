import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_softmax, softmax

import fastapprox as fa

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
