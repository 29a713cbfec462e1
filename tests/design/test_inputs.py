"""Arrays, sparse matrices and labels as users have them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.tabular.labels import encode_labels
from tests.oracles import assert_same, simulate

X, Y = simulate("Logistic", 60, 3)


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


LAYOUTS = {
    "int8": lambda X: X.astype(np.int8),
    "uint64": lambda X: X.astype(np.uint64),
    "bool": lambda X: X > 0,
    "float16": lambda X: X.astype(np.float16),
    "float32": lambda X: X.astype(np.float32),
    "long double": lambda X: X.astype(np.longdouble),
    "Fortran": np.asfortranarray,
    "Fortran float32": lambda X: np.asfortranarray(X, np.float32),
    "strided": lambda X: X.repeat(2, 0).repeat(2, 1)[::2, ::2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "big-endian": lambda X: X.astype(">f8"),
    "unmasked": np.ma.masked_array,
    "list": lambda X: X.tolist(),
}


@pytest.mark.filterwarnings("ignore:X has constant")
@pytest.mark.parametrize("shape", [(60, 3), (16_000, 11), (12, 15_000)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_and_layout(layout, shape):
    X, y = simulate("Logistic", *shape)
    X = 1.0 * (X > 0)
    given, expected = LAYOUTS[layout](X), fa.vi(fa.Logistic(X, y))
    post = fa.vi(fa.Logistic(given, y))
    assert_same(post, expected)
    np.testing.assert_allclose(post.predict(given), expected.predict(X), atol=1e-3)
    assert np.array_equal(given, X)


def untidy(X, index):
    """Entries in falling column order, each split in two, with explicit zeros among them."""
    n, d = X.shape
    values, columns = np.tile(X[:, ::-1] / 2, 2).ravel(), np.tile(np.arange(d)[::-1], 2 * n)
    matrix = sparse.csr_array((values, columns, np.arange(n + 1) * 2 * d), (n, d))
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    return matrix


@pytest.mark.parametrize("shape", [(60, 8), (12, 40)])
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr", "matrix"])
def test_any_sparse_format(kind, index, shape):
    X, y = simulate("Logistic", *shape)
    X *= X > 0.5
    X[3], X[:, 2] = 0, 0
    given = (
        sparse.csr_matrix(untidy(X, index)) if kind == "matrix" else untidy(X, index).asformat(kind)
    )
    arrays = [getattr(given, name, None) for name in ("data", "indices", "indptr", "coords")]
    before = pickle.dumps(arrays)
    for method in fa.laplace, fa.ep:
        post, expected = method(fa.Logistic(given, y)), method(fa.Logistic(X, y))
        assert_same(post, expected)
        np.testing.assert_allclose(expected.predict(given), post.predict(X), atol=1e-3)
    assert pickle.dumps(arrays) == before


LABELS = {
    "bool": Y > 0,
    "float": 1.0 * Y,
    "signs": 2 * Y - 1,
    "1 and 2": Y + 1,
    "words": np.array(["no", "yes"])[Y],
    "column": Y[:, None],
    "series": pd.Series(Y),
    "categorical": pd.Series(np.array(["no", "yes"])[Y], dtype="category"),
    "list": Y.tolist(),
}


@pytest.mark.parametrize("kind", LABELS)
def test_any_two_labels_give_one_fit(kind):
    post = fa.laplace(fa.Logistic(X, LABELS[kind]))
    assert np.array_equal(post.mean, fa.laplace(fa.Logistic(X, Y)).mean)
    assert post.classes.tolist() == sorted(set(np.ravel(LABELS[kind]).tolist()))


def test_a_lone_label_must_say_which_it_is():
    assert fa.laplace(fa.Logistic(X, 0 * Y)).mean[0] < -3
    assert fa.laplace(fa.Logistic(X, Y >= 0)).mean[0] > 3
    assert fa.laplace(fa.Logistic(X, ["a"] * 60, classes=["b", "a"])).mean[0] > 3
    with pytest.raises(ValueError, match="classes"):
        fa.Logistic(X, ["a"] * 60)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2], r"0, 1, 2.*Softmax"),
        (["Yes", "yes", "no"], r"'Yes'.*'yes'"),
        (["Yes", "yes"], r"'Yes'.*'yes'"),
        ([0.2, 0.5, 1.0], r"0\.2.*trials"),
    ],
)
def test_unusable_labels_are_listed(labels, message):
    with pytest.raises(ValueError, match=message):
        fa.Logistic(X, np.resize(labels, 60))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, np.ma.masked])
@pytest.mark.parametrize("argument", ["X", "y", "weights", "offset", "trials"])
def test_a_bad_value_is_located(argument, bad):
    arguments = {"X": X, "y": Y, argument: {"X": X, "y": Y}.get(argument, np.ones(60))}
    values = arguments[argument] = np.ma.masked_array(arguments[argument] * 1.0)
    values[(41, 2)[: values.ndim]] = bad
    with pytest.raises(
        ValueError, match=f"^{argument} .*row 41" + ", column 2" * (argument == "X")
    ):
        fa.Logistic(**arguments)


@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, sparse.csc_array])
def test_a_nan_is_found_in_large_data_even_in_a_row_of_no_weight(store):
    X, y = simulate("Logistic", 100_000, 5)
    X[77_777, 3] = np.nan
    for weights in None, np.arange(len(y)) != 77_777:
        with pytest.raises(ValueError, match="X is NaN at row 77777, column 3"):
            fa.Logistic(store(X), y, weights=weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[1:]}, "60 rows but y has 59"),
        ({"weights": np.ones(3)}, "weights has 3"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X * 1j}, "complex"),
        ({"X": X[:, :, None]}, "shape"),
        ({"y": [None, *Y[1:]]}, "y .*row 0"),
        ({"X": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, "indexes"),
        ({"weights": -np.ones(60)}, "weights is -1.0 at row 0"),
        ({"weights": np.zeros(60)}, "zero weight"),
        ({"y": Y * 3, "trials": 2}, "exceeds trials"),
        ({"prior": fa.Normal(0, [1, 1])}, "3 columns"),
        ({"prior": fa.Flat}, "parentheses"),
    ],
)
def test_errors_say_which(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fa.Logistic(**{"X": X, "y": Y, **arguments})


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float32, "U2", "S2", object, "M8[D]"])
def test_many_classes_are_coded_in_the_order_given(dtype):
    rng = np.random.default_rng(0)
    classes = rng.permutation(30).astype(dtype)
    codes = rng.integers(1, 30, size=200)
    found, named = encode_labels(classes[codes], classes, binary=False)
    assert found.tolist() == codes.tolist()
    assert named.tolist() == classes.tolist()
