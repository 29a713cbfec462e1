import tracemalloc

import numpy as np
import pytest

import fastapprox as fa
from tests.oracles import Oracle, assert_close, simulate


def mapped(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


STORES = {
    "float64": mapped,
    "float32": lambda path, X: mapped(path, X.astype(np.float32)),
    "int8": lambda path, X: mapped(path, X.astype(np.int8)),
    "big-endian": lambda path, X: mapped(path, X.astype(">f8")),
    "Fortran": lambda path, X: mapped(path, np.asfortranarray(X)),
    "some columns": lambda path, X: mapped(path, np.column_stack([X[:, 0], X]))[:, 1:],
    "every other row": lambda path, X: mapped(path, np.repeat(X, 2, 0))[::2],
    "a plain view": lambda path, X: np.asarray(mapped(path, X)),
}


@pytest.fixture(scope="module")
def large():
    X, y = simulate("Logistic", 40_000, 100)
    X = np.rint(4 * X)  # which every store holds exactly
    return X, y, fa.laplace(fa.Logistic(X, y))


def peak_of(call):
    """NumPy reports its arrays to tracemalloc, and a map's pages are not among them."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("store", STORES)
def test_any_layout_is_read_without_a_copy(large, store, tmp_path):
    X, y, expected = large
    file = STORES[store](tmp_path / "X.npy", X)

    def fit():
        post = fa.laplace(fa.Logistic(file, y), threads=2)
        return post, post.predict(file)

    fit()  # may compile, which allocates
    (post, predicted), peak = peak_of(fit)
    assert_close(post, expected, 2e-3)
    np.testing.assert_allclose(predicted, post.predict(X), 1e-9)
    assert peak < X.nbytes / 2


@pytest.mark.parametrize(
    "call",
    [
        lambda model, _: fa.vi(model, threads=2),
        lambda model, _: fa.ep(model, threads=2),
        lambda model, _: fa.vi(model, covariance="diagonal", threads=2),
        lambda model, post: fa.elbo(model, post, draws=50, gradient=True),
        lambda model, post: fa.loo(model, post),
    ],
    ids=["vi", "ep", "diagonal", "elbo", "loo"],
)
def test_no_method_copies_the_file(large, call, tmp_path):
    X, y, post = large
    model = fa.Logistic(mapped(tmp_path / "X.npy", X), y)
    call(model, post)
    assert peak_of(lambda: call(model, post))[1] < X.nbytes / 2


@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
def test_mapped_vectors_give_the_exact_posterior(method, tmp_path):
    X, y = simulate("Poisson", 300, 3)
    offset = np.sin(np.arange(300))
    files = [mapped(tmp_path / f"{i}.npy", array) for i, array in enumerate((X, y, offset))]
    post = getattr(fa, method)(fa.Poisson(*files[:2], offset=files[2], prior=fa.Normal()))
    assert_close(post, getattr(Oracle("Poisson", X, y, offset=offset), method)())


def test_a_file_whose_header_leaves_the_values_unaligned(large, tmp_path):
    X, y, expected = large
    (tmp_path / "X.bin").write_bytes(b"abc" + X.tobytes())
    file = np.memmap(tmp_path / "X.bin", np.float64, "r", offset=3, shape=X.shape)
    assert_close(fa.laplace(fa.Logistic(file, y)), expected, 2e-3)


def test_a_nan_is_reported_by_its_row_in_the_file(large, tmp_path):
    X, y = large[0].copy(), large[1]
    X[31_234, 56] = np.nan
    with pytest.raises(ValueError, match="X is NaN at row 31234, column 56"):
        fa.Logistic(mapped(tmp_path / "X.npy", X), y)
