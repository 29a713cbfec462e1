import io

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import fastapprox as fa
from fastapprox import plot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def every_figure_renders():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
    pyplot.close("all")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=401),
            "z": rng.normal(5, size=401),
            # Mathematics that matplotlib could not typeset.
            "band": rng.choice(["$1^^2$", "high", "low"], 401, p=[0.2, 0.2, 0.6]),
            "shop": rng.integers(80, size=401),
        }
    )
    return frame.assign(y=rng.logistic(size=401) < frame.x + rng.normal(size=80)[frame.shop])


@pytest.fixture(scope="module")
def post(data):
    return fa.laplace(fa.Logistic.from_formula("y ~ x + z + band", data, random=["shop"]))


def labels(texts):
    return [text.get_text() for text in texts]


def test_a_forest_plot_shows_the_summary(post):
    ax = plot.coefficients(post, level=0.8, exp=True, sort=True)
    table = post.summary(0.8, terms=["x", "z", "band"], exp=True).to_pandas()
    table = table.sort_values("ratio", ascending=False)
    assert labels(ax.get_yticklabels()) == list(table.index)
    ratio, rows = ax.lines[0].get_data()
    assert_allclose(ratio, table.ratio.iloc[rows.astype(int)])
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(ends, table[["lower", "upper"]].iloc[rows.astype(int)])
    assert ax.get_xscale() == "log" and ax.get_xlabel() == "odds ratio, with 80% interval"


def test_fits_side_by_side_are_matched_by_name(data, post):
    other = fa.vi(fa.Logistic(data[["z", "x"]], data.y))
    ax = plot.coefficients({"big": post, "small": other})
    names = labels(ax.get_yticklabels())
    assert [names[round(row)] for row in ax.lines[1].get_ydata()] == ["z", "x"]
    assert labels(ax.get_legend().get_texts()) == ["big", "small"]


def test_many_levels_are_sorted_and_unlabelled(post):
    ax = plot.coefficients(post, terms="shop")
    means, rows = ax.lines[0].get_data()
    assert not ax.get_yticklabels() and (np.diff(means[np.argsort(rows)]) <= 0).all()


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_curve_holds_the_other_columns_at_typical_values(data, post, convert):
    ax = plot.predictive(post, convert(data.assign(shop=3)), data.y, along="x", level=0.5)
    x, curve = ax.lines[0].get_data()
    rows = pd.DataFrame({"x": x, "z": data.z.median(), "band": "low", "shop": 3})
    assert (x[0], x[-1]) == (data.x.min(), data.x.max())
    assert_allclose(curve, post.predict(rows))
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(np.unique(band), np.unique(post.predict_band(rows, 0.5)))
    assert_array_equal(np.sort(ax.lines[2].get_xdata()), np.sort(data.x[data.y]))


def test_a_categorical_column_gets_a_point_for_each_level(data, post):
    rows = pd.DataFrame({"x": 0.0, "z": 5.0, "band": ["$1^^2$", "high", "low"], "shop": 3})
    ax = plot.predictive(post, rows[::-1])
    assert labels(ax.get_xticklabels()) == list(rows.band)
    assert_allclose(ax.lines[0].get_ydata(), post.predict(rows))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_a_curve_for_each_class(data, convert):
    X = np.c_[data.x, data.z, data.shop < 9]
    post = fa.laplace(fa.Softmax(X, data.band))
    ax = plot.predictive(post, convert(X), data.band, along=0)
    x = ax.lines[0].get_xdata()
    expected = post.predict(np.c_[x, np.full(len(x), data.z.median()), 0 * x])
    assert_allclose(np.transpose([line.get_ydata() for line in ax.lines[:3]]), expected, atol=1e-9)


def test_a_series_of_labels_is_swept_by_level(data):
    ax = plot.predictive(fa.laplace(fa.Logistic(data.band, data.y)), data.band)
    assert labels(ax.get_xticklabels()) == ["$1^^2$", "high", "low"]


def test_an_offset_column_is_held_like_the_others(data):
    post = fa.laplace(fa.Poisson.from_formula("shop ~ x", data, offset="z"))
    for offset, held in [(None, data.z.median()), (0.0, 0.0)]:
        x, curve = plot.predictive(post, data, along="x", offset=offset).lines[0].get_data()
        assert_allclose(curve, post.predict(x, offset=held))


def test_convergence_has_a_point_for_each_iteration(data):
    model = fa.Logistic(data.x, data.y)
    posts = [fa.laplace(model), fa.vi(model), fa.vi(model, tol=1e-6)]
    given = pyplot.subplots()[1]
    assert plot.convergence(posts, ax=given) is given
    assert [len(line.get_xdata()) for line in given.lines] == [post.n_iter for post in posts]
    assert labels(given.get_legend().get_texts()) == ["Laplace", "VI", "VI (3)"]


def test_the_exact_density_is_normalised_even_if_the_approximation_is_narrow():
    model = fa.Density(lambda w: 7 + stats.logistic.logpdf(w[:, 0], 2), 0.0, vectorized=True)
    ax = plot.density(model, fa.Gaussian([2.0], scale=[0.7]))
    x, height = ax.collections[0].get_paths()[0].vertices.T
    assert_allclose(height[height > 0], stats.logistic.pdf(x[height > 0], 2), rtol=2e-3)
    x, curve = ax.lines[0].get_data()
    assert_allclose(curve, stats.norm.pdf(x, 2, 0.7))


def test_contours_hold_their_mass():
    truth = stats.multivariate_normal([1, -2], [[1, 1.2], [1.2, 4]])
    model = fa.Density(truth.logpdf, [0, 0], vectorized=True)
    ax = plot.density(model, {"fit": fa.laplace(model)})

    def mass(points):
        return 1 - truth.pdf(points) / truth.pdf(truth.mean)

    assert_allclose(mass(ax.lines[0].get_xydata()), 0.5, atol=2e-3)
    assert_allclose(mass(ax.lines[1].get_xydata()), 0.95, atol=2e-3)
    assert_allclose(mass(ax.collections[0].get_paths()[1].vertices), 0.5, atol=0.01)


def test_a_regression_is_drawn_on_the_scale_of_its_columns(data):
    model = fa.Logistic(data.z, data.y)
    post = fa.ep(model)
    inner = plot.density(model, post).collections[0].get_paths()[1].vertices
    assert_allclose(post.logpdf(post.mean) - post.logpdf(inner), np.log(2), atol=0.1)


def test_the_exact_density_of_a_mean_is_student_s():
    y = np.array([21.0, 21.0, 22.8, 21.4, 18.7])
    model = fa.Linear.from_formula("y ~ 1", {"y": y}, prior=fa.Flat(), intercept_prior=fa.Flat())
    x, height = plot.density(model, fa.fit(model)).collections[0].get_paths()[0].vertices.T
    exact = stats.t(4, y.mean(), stats.sem(y))
    assert_allclose(height[height > 0], exact.pdf(x[height > 0]), rtol=0.02)


def test_the_exact_contours_follow_a_thin_ridge():
    rng = np.random.default_rng(0)
    year = np.arange(1860, 1960)
    model = fa.Poisson(year, rng.poisson(3, 100))
    post = fa.fit(model)
    inner = plot.density(model, post).collections[0].get_paths()[1].vertices
    assert_allclose(post.logpdf(post.mean) - post.logpdf(inner), np.log(2), atol=0.1)


def test_mistakes(data, post):
    with pytest.raises(ValueError, match=r"4 columns of X vary\. Pass along="):
        plot.predictive(post, data)
    with pytest.raises(ValueError, match="along is 'y'"):
        plot.predictive(post, data, along="y")
    with pytest.raises(ValueError, match="y has 'high'"):
        plot.predictive(post, data, ["high"] * len(data), along="x")
    model = fa.Logistic(data[["x", "z"]], data.y)
    with pytest.raises(TypeError, match="must be a Posterior"):
        plot.coefficients(model)
    with pytest.raises(ValueError, match="one or two parameters"):
        plot.density(model, post)
