"""Frames and formulas, from a model's constructor to its predictions."""

import io
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa

N = 500


@pytest.fixture(params=[pd.DataFrame, pl.from_pandas, pa.Table.from_pandas], ids=["pd", "pl", "pa"])
def convert(request):
    return request.param


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "flag": rng.random(N) < 0.4,
            "count": rng.integers(9, size=N),
            "x": rng.normal(size=N),
            "nullable": pd.array(rng.integers(5, size=N), dtype="Int64"),
            "size": pd.Categorical(rng.choice(["small", "big"], N)),
            "site": rng.choice(["a", "b", "c"], N),
            "shop": [f"s{number}" for number in rng.integers(25, size=N)],
            "exposure": rng.uniform(0.5, 2, N),
        }
    )
    eta = 0.7 * frame.x - frame.flag + (frame.site == "b") + frame.shop.str.len() - 2.5
    return frame.assign(
        y=(rng.logistic(size=N) < eta).astype(int),
        visits=rng.poisson(frame.exposure * np.exp(eta / 2)),
        grade=np.digitize(eta + rng.logistic(size=N), [-1, 1]),
    )


MIXED = ["flag", "count", "x", "nullable", "size", "site"]


def by_hand(frame):
    dummies = [frame["size"] == "small", frame.site == "b", frame.site == "c"]
    return np.column_stack([frame[MIXED[:4]].astype(float), *dummies])


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_a_mixed_frame_equals_dummies_made_by_hand(data, convert, method):
    post = method(fa.Logistic(convert(data[MIXED]), data.y.to_numpy()))
    expected = method(fa.Logistic(by_hand(data), data.y))
    assert list(post.names) == ["intercept", *MIXED[:4], "size[T.small]", "site[T.b]", "site[T.c]"]
    assert_allclose(post.mean, expected.mean, atol=1e-9)
    assert_allclose(post.predict(convert(data)), expected.predict(by_hand(data)), atol=1e-9)


def test_doubtful_columns_are_named(data, convert):
    with pytest.raises(TypeError, match="'x' of X holds numbers as text"):
        fa.Logistic(convert(data[MIXED].astype({"x": str})), data.y.to_numpy())
    with pytest.warns(UserWarning, match="'id' of X has 500 levels in 500 rows") as caught:
        fa.Logistic(convert(data[MIXED].assign(id=[f"r{i}" for i in range(N)])), data.y.to_numpy())
    assert caught[0].filename == __file__


def test_a_saved_index_draws_a_warning(data):
    shuffled = data[["y", "x"]].sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="'__index_level_0__' of X looks like a saved index"):
        fa.Logistic(pa.Table.from_pandas(shuffled[["x"]]), shuffled.y)
    with pytest.warns(UserWarning, match="'Unnamed: 0' of data looks like a saved index"):
        fa.Logistic.from_formula("y ~ .", pd.read_csv(io.StringIO(shuffled.to_csv())))


@pytest.mark.parametrize("series", [pd.Series, pl.from_pandas])
@pytest.mark.parametrize("name", ["x", "site", "size"])
def test_a_series_is_a_frame_of_one_column(data, series, name):
    post = fa.laplace(fa.Logistic(series(data[name]), data.y))
    expected = fa.laplace(fa.Logistic(data[[name]], data.y))
    assert post.names == expected.names
    assert_allclose(post.predict(series(data[name])), expected.predict(data))


def test_a_record_batch_is_a_frame(data):
    batch = pa.RecordBatch.from_pandas(data[MIXED])
    post = fa.laplace(fa.Logistic(batch, data.y))
    assert_allclose(post.predict(batch.select(MIXED[::-1])), post.predict(data))


@pytest.mark.parametrize(("argument", "values"), [("y", ["a", "b"]), ("weights", [1.0, 2.0])])
def test_a_null_in_an_arrow_dictionary_is_missing(argument, values):
    column = pa.chunked_array([pa.array([*values, None]).dictionary_encode()])
    with pytest.raises(ValueError, match=f"{argument} is (None|nan) at row 2"):
        fa.Logistic([1, 2, 3], **{"y": [0, 1, 0], argument: column})


def test_classes_that_look_alike_are_refused():
    with pytest.raises(ValueError, match=r"'Oslo', 'Oslo\.', 'Rome'"):
        fa.Softmax([1, 2, 3], ["Oslo", "Oslo.", "Rome"])


TERMS = "x * site + np.log(exposure) + I(x ** 2) + C(count, Treatment(3))"


@pytest.mark.parametrize(
    ("model", "response", "family"),
    [
        (fa.Logistic, "y", smf.logit),
        (fa.Probit, "y", smf.probit),
        (fa.Poisson, "visits", smf.poisson),
        (fa.Softmax, "grade", smf.mnlogit),
    ],
)
def test_a_flat_formula_fit_is_statsmodels(data, convert, model, response, family):
    formula = f"{response} ~ {TERMS}"
    theirs = family(formula, data).fit(disp=False, tol=1e-12)
    post = fa.laplace(model.from_formula(formula, convert(data), prior=fa.Flat()), tol=1e-6)
    names = [name.replace("Intercept", "intercept") for name in theirs.params.index]
    ours = fa.Poisson.from_formula(f"visits ~ {TERMS}", data).names
    order = [list(ours).index(name) for name in names]
    assert len(order) == len(ours)
    for found, expected in [(post.mean, theirs.params), (post.sd, theirs.bse)]:
        assert_allclose(found.reshape(-1, len(order))[:, order].T.squeeze(), expected, atol=1e-5)


def test_weights_offset_and_trials_may_name_columns(data, convert):
    frame = data.assign(log_exposure=np.log(data.exposure), total=data.visits + 2)
    counts = {"offset": frame.log_exposure, "freq_weights": frame["count"]}
    theirs = smf.glm("visits ~ x + site", frame, family=sm.families.Poisson(), **counts).fit()
    options = {"offset": "log_exposure", "weights": "count", "prior": fa.Flat()}
    X = convert(frame[["site", "x", "log_exposure", "count"]])
    for model in (
        fa.Poisson.from_formula("visits ~ site + x", convert(frame), **options),
        fa.Poisson(X, frame.visits.to_numpy(), **options),
    ):
        post = fa.laplace(model, tol=1e-6)
        assert_allclose(post.mean, theirs.params, atol=1e-5)
        assert_allclose(post.sd, theirs.bse, atol=1e-5)
        eta = post.linear_predictor(convert(frame), offset="log_exposure")[0]
        assert_allclose(eta, np.log(theirs.fittedvalues), atol=1e-5)
    theirs = smf.glm("visits + I(total - visits) ~ x", frame, family=sm.families.Binomial()).fit()
    model = fa.Logistic.from_formula("visits ~ x", convert(frame), trials="total", prior=fa.Flat())
    assert_allclose(fa.laplace(model, tol=1e-6).mean, theirs.params, atol=1e-5)


@pytest.fixture(scope="module", params=["numbers", "frame", "formula", "softmax", "network"])
def post(request, data):
    return fa.laplace(
        {
            "numbers": lambda: fa.Probit(data[["x", "count"]], data.y),
            "frame": lambda: fa.Logistic(data[MIXED], data.y),
            "formula": lambda: fa.Poisson.from_formula("visits ~ scale(x)", data, random="shop"),
            "softmax": lambda: fa.Softmax.from_formula("grade ~ x + site", data, random="shop"),
            "network": lambda: fa.Network(data[["x", "site"]], data.y, hidden=(2,)),
        }[request.param]()
    )


def test_prediction_matches_by_name_and_keeps_its_shape(data, post, convert):
    expected, band = post.predict(data), post.predict_band(data)
    shuffled = data[data.columns[::-1]].assign(extra=np.nan)
    assert_allclose(post.predict(convert(shuffled)), expected)
    for rows in (slice(7, 8), slice(0)):
        new = convert(data[rows])
        assert post.predict(new).shape == expected[rows].shape
        assert post.predict_band(new).shape == band[rows].shape
        assert_allclose(post.predict(new), expected[rows], rtol=1e-6)
    with pytest.raises(ValueError, match="no column 'x'"):
        post.predict(convert(data.drop(columns="x")))
    with pytest.raises(ValueError, match="row 3, column 'x'"):
        post.predict(convert(data.assign(x=data.x.mask(data.index == 3))))


def test_a_numeric_frames_fit_also_predicts_from_arrays(data):
    X = data[["x", "count"]]
    post = fa.vi(fa.Logistic(X, data.y))
    for rows in (X.to_numpy(), sparse.csr_array(X.to_numpy())):
        assert_allclose(post.predict(rows), post.predict(X))
    with pytest.raises(ValueError, match="column"):
        post.predict(np.ones((2, 3)))
    with pytest.raises(TypeError, match="must be a data frame"):
        fa.vi(fa.Logistic(data[MIXED], data.y)).predict(by_hand(data))


@pytest.mark.parametrize("model", [fa.Logistic, partial(fa.Network, hidden=(2,))])
def test_an_arrays_fit_reads_a_frame_by_position_and_invents_no_dummies(data, convert, model):
    X = data[["x", "count"]]
    post = fa.laplace(model(X.to_numpy(), data.y))
    assert_allclose(post.predict(convert(X)), post.predict(X.to_numpy()))
    assert post.predict(convert(X[:0])).shape == (0,)
    with pytest.raises(TypeError, match="'size' of X must hold numbers"):
        post.predict(convert(data[["x", "size"]]))


def test_an_unseen_random_level_comes_from_its_prior(data, convert):
    post = fa.vi(fa.Logistic.from_formula("y ~ x + site", data, random=["shop"]))
    new = pd.DataFrame({"x": [2.0], "site": "a", "shop": "new"})
    mean, sd = post.linear_predictor(convert(new))
    fixed = post.contrast({"intercept": 1, "x": 2})
    assert post.prior.sd[-1] > 0.1
    assert_allclose([mean, sd], [fixed.mean, np.hypot(fixed.sd, post.prior.sd[-1])])
    with pytest.raises(ValueError, match=r"level 'z'.*knows only 'a', 'b', 'c'"):
        post.predict(convert(new.assign(site="z")))


def test_the_remedy_for_a_level_that_the_first_batch_lacks_works(data):
    batches = data[data.site != "c"], data[data.site == "c"]

    def chain(formula):
        first = fa.fit(fa.Logistic.from_formula(formula, batches[0]))
        return fa.fit(fa.Logistic.from_formula(formula, batches[1], prior=first))

    with pytest.raises(ValueError, match=r"first fit's formula, as C\(f, levels="):
        chain("y ~ x + site")
    one = fa.fit(fa.Logistic.from_formula("y ~ x + site", data))
    assert_allclose(chain("y ~ x + C(site, levels=['a', 'b', 'c'])").mean, one.mean, atol=1e-2)


def test_a_contrast_may_name_levels_alone(data):
    post = fa.laplace(fa.Logistic.from_formula("y ~ x + site", data, random=["shop"]))
    short = post.contrast([{"b": 1, "c": -1}, {"s3": 1}])
    whole = post.contrast([{"site[T.b]": 1, "site[T.c]": -1}, {"shop[s3]": 1}])
    assert_allclose([short.mean, short.sd], [whole.mean, whole.sd])
    with pytest.raises(ValueError, match="reference level has none"):
        post.contrast({"a": 1, "b": -1})
    with pytest.raises(ValueError, match=r"could mean 'site\[T.b\]', 'x:site\[T.b\]'"):
        fa.laplace(fa.Logistic.from_formula("y ~ x * site", data)).contrast({"b": 1})


def test_dropping_rows_equals_leaving_them_out(data, convert):
    gaps = data.assign(x=data.x.mask(data.index < 9), site=data.site.mask(data.index == 20))
    with pytest.warns(UserWarning, match="Dropped 10 of 500"):
        post = fa.vi(fa.Logistic.from_formula("y ~ x + site", convert(gaps), missing="drop"))
    assert post.n_obs == 490
    assert_allclose(post.mean, fa.vi(fa.Logistic.from_formula("y ~ x + site", gaps.dropna())).mean)


@pytest.mark.usefixtures("as_many_rows")
def test_a_later_batch_may_lack_levels(data, convert):
    first = fa.vi(fa.Logistic.from_formula("y ~ scale(x) + site", data[:400]))
    later = data[400:].query("site == 'c'")
    post = fa.vi(fa.Logistic.from_formula("y ~ scale(x) + site", convert(later), prior=first))
    x = (later.x - data.x[:400].mean()) / data.x[:400].std()
    plain = fa.Gaussian(first.mean, cov=first.cov)
    expected = fa.vi(fa.Logistic(np.c_[x, 0 * x, 0 * x + 1], later.y, prior=plain))
    assert list(post.names) == list(first.names)
    assert_allclose((post.mean - expected.mean) / post.sd, 0, atol=2e-3)


def test_random_factors_leave_the_default_prior_of_other_columns_alone(data):
    plain, mixed = (
        fa.laplace(fa.Poisson.from_formula("visits ~ x + site", data, random=random)).prior.sd[:3]
        for random in ([], ["shop"])
    )
    assert_allclose(mixed, plain)


def test_an_update_does_not_silently_lose_a_named_offset(data):
    data = data.assign(exposure=np.linspace(0, 1, N))
    first = fa.vi(fa.Poisson.from_formula("visits ~ x", data[:400], offset="exposure"))
    update = partial(fa.Poisson.from_formula, "visits ~ x", data[400:], prior=first)
    with pytest.raises(ValueError, match="fitted with offset='exposure'"):
        update()
    assert fa.vi(update(offset="exposure")).mean[0] < fa.vi(update(offset=0)).mean[0]


@pytest.mark.parametrize("assess", [fa.elbo, fa.check, fa.loo])
def test_assessing_a_posterior_of_other_columns_is_refused(data, assess):
    X = data[["x"]].assign(square=data.x**2)
    with pytest.raises(ValueError, match="has the columns 'x', 'square'"):
        assess(fa.Logistic(X[["square", "x"]], data.y), fa.vi(fa.Logistic(X, data.y)))
