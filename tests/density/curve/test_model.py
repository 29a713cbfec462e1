"""What a curve takes, refuses and saves."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds

import fastapprox as fa

X = np.arange(6.0)
Y = np.array([0.9, 3.2, 4.9, 7.1, 9.0, 10.8])


def line(x, a, b):
    return a + b * x


@pytest.mark.parametrize(
    ("f", "names"),
    [
        (lambda x, *p: p[0] + p[1] * x, ["p0", "p1"]),
        (lambda x, a, *rest: a + rest[0] * x, ["a", "rest0"]),
        (lambda x, a, b=1, power=1, *, unit=1: a + b * x**power, ["a", "b"]),
    ],
)
def test_names_come_from_the_signature(f, names):
    assert fa.laplace(fa.Curve(f, X, Y, [0, 0])).names == names
    assert fa.laplace(fa.Curve(f, X, Y, [0, 0], names=["u", "v"])).names == ["u", "v"]


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (line, list(range(6))),
        (line, pd.Series(X)),
        (lambda x, a, b: a * x[0] + b * x[1], (np.ones(6), X)),
        (lambda x, a, b: a + b * x["t"], pd.DataFrame({"t": X})),
        (lambda x, a, b: a + b * x["t"], {"t": X}),
    ],
)
def test_the_forms_of_x(f, x):
    post = fa.laplace(fa.Curve(f, x, pd.Series(Y), [0, 0]))
    np.testing.assert_allclose(post.predict(x), np.polyval(np.polyfit(X, Y, 1), X), rtol=1e-6)


def test_a_labelled_start_goes_by_name():
    model = fa.Curve(line, X, Y, pd.Series({"b": 2.0, "a": -1.0}), bounds=[None, (0, None)])
    assert fa.laplace(model).mean[1] == pytest.approx(np.polyfit(X, Y, 1)[0])


@pytest.mark.parametrize("prior", [None, {"b": fa.Normal(2, 1)}, fa.Gaussian([0, 0], scale=[5, 5])])
def test_a_file_keeps_all_but_the_function(prior, tmp_path):
    post = fa.laplace(fa.Curve(line, X, Y, [0, 0], prior=prior))
    post.save(tmp_path / "curve.npz")
    loaded = fa.load(tmp_path / "curve.npz")
    assert str(loaded) == str(post) and "noise_sd" in str(post)
    with pytest.raises(ValueError, match="holds no code"):
        loaded.predict(X)
    assert (fa.laplace(fa.Curve(line, X, Y, [0, 0], prior=loaded)).sd < post.sd).all()


def test_a_file_of_version_2_loads():
    post = fa.load(Path(__file__).parents[2] / "saving" / "version2" / "curve.npz")
    np.testing.assert_allclose(post.mean, np.polyfit(X, Y, 1)[::-1])
    assert (post.names, post.hyper.names) == (["a", "b"], ["noise_sd"])


def test_a_pickle_predicts():
    post = fa.laplace(fa.Curve(np.polynomial.polynomial.polyval, X, Y, [0.0]))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(post)).predict([1, 2]), [Y.mean()] * 2)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_prediction_where_the_curve_is_undefined_raises(method):
    post = method(fa.Curve(lambda x, a, b: a + b * np.log(x), X + 1, Y, [0, 0], noise_sd=1))
    assert post.predict([]).shape == (0,) and post.predict_band([]).shape == (0, 2)
    with pytest.raises(ValueError, match="nan at point 1"):
        post.predict([1, -1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"f": 3}, TypeError, "f must be a function"),
        ({"f": lambda x, a, b: (a + b * x)[:, None]}, ValueError, r"shape \(6, 1\)"),
        ({"f": lambda x, a, b: a / (b * x)}, ValueError, "inf at point 0"),
        ({"f": lambda x, a, b: a + 1j * x}, TypeError, "complex"),
        ({"start": [1]}, ValueError, "f takes 2 parameters"),
        ({"start": [1, 1, 1]}, ValueError, "f takes 2 parameters"),
        ({"x": X[:5]}, ValueError, "each of the 6 points"),
        ({"x": [0, 1, None, 3, 4, 5]}, ValueError, r"x\[2\] is nan"),
        ({"y": [0, 1, np.nan, 3, 4, 5]}, ValueError, "y is nan at position 2"),
        ({"x": pd.Series(X), "y": pd.Series(Y)[::-1]}, ValueError, "index"),
        ({"x": X[:2], "y": Y[:2]}, ValueError, "2 points cannot determine 2 parameters and"),
        ({"noise_sd": [1, 2]}, ValueError, r"noise_sd has shape \(2,\)"),
        ({"noise_sd": X}, ValueError, "noise_sd is 0.0 at row 0"),
        ({"bounds": (0, np.inf)}, ValueError, "Unlike curve_fit's"),
        ({"bounds": ([0, 0], [9, 5])}, ValueError, "Unlike curve_fit's"),
        ({"bounds": [(2, 3), None]}, ValueError, "a = 1, outside"),
        ({"jac": lambda x, a, b: np.array([x**0, x])}, ValueError, r"shape \(6, 2\)"),
        ({"jac": lambda x, a, b: np.array([x**0, -x]).T}, ValueError, "slope in b at point 5"),
        ({"prior": {"bb": fa.Normal()}}, ValueError, "Is 'b' meant"),
        ({"prior": fa.Normal(0, [1, 2, 3])}, ValueError, "one value for each"),
        ({"prior": fa.LearnedNormal()}, TypeError, "must be fa.Flat"),
        ({"prior": fa.Gaussian([0], scale=[1])}, ValueError, "not the curve's"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fa.Curve(**{"f": line, "x": X, "y": Y, "start": [1, 1], **options})


def test_new_points_may_come_as_a_column():
    post = fa.laplace(fa.Curve(line, X, Y, [0, 0]))
    np.testing.assert_array_equal(post.predict_band(X[:, None]), post.predict_band(X))


@pytest.mark.parametrize("bounds", [([0, 2], [3, 20]), [(0, 2), (3, 20)]])
def test_two_pairs_that_curve_fit_would_read_otherwise_are_refused(bounds):
    with pytest.raises(ValueError, match=r"For pairs.*Bounds\(\[0.0, 3.0\], \[2.0, 20.0\]\)"):
        fa.Curve(line, X, Y, [1, 5], bounds=bounds)
    post = fa.laplace(fa.Curve(line, X, Y, [1, 5], bounds=Bounds([0, 1], [3, 20])))
    assert post.mean == pytest.approx(np.polyfit(X, Y, 1)[::-1], 1e-4)


@pytest.mark.parametrize("bounds", [[(0, 9), (0, 9)], [(0, 2), (2, 9)], [(0, 2), (3, None)]])
def test_two_pairs_with_one_reading_are_taken(bounds):
    assert fa.Curve(line, X, Y, [1, 5], bounds=bounds).dim == 2
