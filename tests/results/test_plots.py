import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastapprox as fa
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
        size = max((first.y - first.predicted).var() / first.y.mean(), 1)
        freedom = 2 * first.y.sum() / size + np.array([0, 2])
        expected = size * stats.chi2.ppf([0.05, 0.95], freedom) / 2 / len(first)
    assert_allclose(ax.collections[0].get_segments()[0][:, 1], expected)


def test_calibration_s_intervals_hold_for_rare_counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = rng.poisson(np.exp(1.5 * x - 4))
    ax = plot.calibration(fa.fit(fa.Poisson(x, y)), x, y)
    ends = np.array(ax.collections[0].get_segments())
    assert ax.lines[0].get_ydata()[0] == 0
    assert_allclose(ends[0, :, 1], [0, -np.log(0.025) / 200])
    assert ((ends[:, 0, 1] < ends[:, 0, 0]) & (ends[:, 0, 0] < ends[:, 1, 1])).sum() >= 9


def test_calibration_s_intervals_for_measurements_are_student_s():
    x = np.arange(8.0)
    y = np.array([0.3, 0.9, 2.6, 2.8, 4.4, 4.7, 6.5, 6.6])
    post = fa.fit(fa.Linear(x, y))
    ends = plot.calibration(post, x, y, bins=2).collections[0].get_segments()[0][:, 1]
    error = stats.sem((y - post.predict(x))[:4])
    assert_allclose(ends, stats.t.interval(0.95, 3, y[:4].mean(), error))


def test_responses_whose_index_differs_are_refused():
    post, data = fitted("poisson")[0], trial()
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        plot.predictive(post, data.sort_values("age"), data.visits, along="age")


@pytest.mark.parametrize("draw", [plot.effect, lambda *given: plot.predictive(*given[:2])])
@pytest.mark.parametrize("whole", [True, False])
def test_a_curve_shows_a_term_that_picks_out_one_value(draw, whole):
    rng = np.random.default_rng(0)
    hours = np.where(rng.random(1000) < 0.1, 40, rng.uniform(1, 70, 1000).round(0 if whole else 3))
    data = pd.DataFrame({"hours": hours, "y": 5 * (hours == 40) + rng.normal(size=1000)})
    post = fa.fit(fa.Linear.from_formula("y ~ hours + I(hours == 40)", data))
    x, y = draw(post, data, "hours").lines[0].get_data()
    assert_allclose(y, 5 * (x == 40), atol=0.3)
    assert 40 in x


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_curve_runs_along_dates_or_holds_them(zone):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"day": pd.date_range("2020", periods=700, tz=zone), "x": rng.random(700)})
    data["y"] = data.day.dt.month + data.x + rng.normal(size=700) / 10
    post = fa.fit(fa.Linear.from_formula("y ~ x + C(day.dt.month)", data))
    for ax in plot.predictive(post, data, data.y, along="day"), plot.effect(post, data, "day"):
        days, y = ax.lines[0].get_data()
        assert_allclose(y, pd.DatetimeIndex(days).month + 0.5, atol=0.1)
    x, y = plot.predictive(post, data, along="x").lines[0].get_data()
    assert np.ptp(y - x) < 0.1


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
