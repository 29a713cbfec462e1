import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fastapprox import plot
from tests.results.fits import fitted, trial


@pytest.mark.parametrize(("kind", "y"), [("groups", "ill"), ("mcmc", "ill"), ("poisson", "visits")])
def test_calibration_shows_each_bin_s_means(kind, y):
    post, data = fitted(kind)[0], trial()
    ax = plot.calibration(post, data, data[y], bins=5, level=0.9)
    both = pd.DataFrame({"predicted": post.predict(data), "y": data[y]})
    bins = both.groupby(pd.qcut(both.predicted, 5), observed=True)
    assert_allclose(ax.lines[0].get_xydata(), bins.mean())
    first = next(iter(bins))[1]
    if y == "ill":
        expected = stats.binomtest(first.y.sum(), len(first)).proportion_ci(0.9)
    else:
        expected = stats.norm.interval(0.9, first.y.mean(), stats.sem(first.y - first.predicted))
    assert_allclose(ax.collections[0].get_segments()[0][:, 1], expected)


def test_calibration_has_a_line_for_each_class_and_one_bin_for_equal_rows():
    post, data = fitted("softmax")[0], trial()
    ax = plot.calibration(post, data.assign(age=50), data.grade, groups="zero")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["bad", "fair", "good"]
    assert_allclose(ax.lines[1].get_ydata(), [(data.grade == "fair").mean()])
    with pytest.raises(ValueError, match="but the classes are"):
        plot.calibration(post, data, data.drug)
    with pytest.raises(ValueError, match="600 rows and y has 3"):
        plot.calibration(post, data, [1, 2, 3])


@pytest.mark.parametrize("kind", ["groups", "mcmc", "softmax", "gamma", "network weight"])
def test_an_effect_plot_shows_the_average_prediction(kind):
    post, X = fitted(kind)
    x, y = plot.effect(post, X, "age").lines[0].get_data()
    assert_allclose(x[[0, -1]], [X.age.min(), X.age.max()])
    assert_allclose(y[5], np.ravel(post.predict(X.assign(age=x[5])).mean(0))[0], atol=0.003)


def test_an_effect_plot_of_a_factor():
    post, X = fitted("groups")
    ax = plot.effect(post, X, "drug")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["high", "low", "none"]
    y = ax.lines[0].get_ydata()
    assert_allclose(y[1:] - y[0], post.effect(X, "drug").mean)
    with pytest.raises(TypeError, match="post must be a fit"):
        plot.effect(X, X, "drug")


def test_the_other_plots_take_a_sampler_s_draws():
    post, X = fitted("mcmc")
    segments = plot.coefficients(post).collections[0].get_segments()
    assert_allclose(np.array(segments)[..., 0], post.interval()[1:4])
    assert len(plot.predictive(post, X, along="drug").lines[0].get_xdata()) == 3
