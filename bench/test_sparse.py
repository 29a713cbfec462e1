"""Exact posteriors of many levels, words and hashed features."""

from functools import partial

import numpy as np
import pytest
from scipy import linalg, sparse
from sklearn.linear_model import LogisticRegression

import fastapprox as fa
from bench import harness, problems
from bench.test_laplace import compare


def fit(problem, method="laplace"):
    def run():
        post = getattr(fa, method)(problem.model())
        assert post.covariance == "full" and post.converged
        return post.sd

    return run


def flights(trial):
    return problems.flights(trial.size(327_346), 4_186)


def words(trial):
    """Shaped like Pang and Lee's film reviews: 16 words a row, the commonest in most rows."""
    return problems.power_law(trial.size(10_662), trial.size(9_999), per_row=16)


@pytest.mark.full
def test_words_against_the_fastest_peer(trial):
    compare(trial, words(trial), "words (sparse)")


def test_words_against_a_dense_cholesky(trial):
    problem = words(trial)
    size = problem.X.shape[1] + 1
    matrix = np.asfortranarray(np.eye(size) + 0.5)
    floor = harness.measure(partial(linalg.cholesky, matrix, check_finite=False))
    what = f"Laplace on words, {problem.shape}, over one dense Cholesky of {size:,}"
    trial.ratio(what, trial.time(fit(problem)), floor, at_most=1, table="sparse")


@pytest.mark.parametrize(
    ("make", "method", "bound"),
    [(flights, "vi", 4), (flights, "ep", 4), (words, "vi", 4), (words, "ep", None)],
)
def test_sweeps_against_laplace(trial, make, method, bound):
    problem = make(trial)
    what = f"`{method}` on {make.__name__}, {problem.shape}, over Laplace"
    times = trial.time(fit(problem, method)), harness.measure(fit(problem))
    trial.ratio(what, *times, at_most=bound, table="sparse")


@pytest.mark.full
def test_one_factor_against_the_fastest_peer(trial):
    compare(trial, problems.one_factor(5_000), "one factor (sparse)")


@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
def test_growth_in_levels(trial, method):
    levels = trial.size(100_000, 2_000)
    small, large = problems.one_factor(levels), problems.one_factor(10 * levels)
    what = (
        f"`{method}` on one factor of {10 * levels:,} levels, over a tenth of the levels and rows"
    )
    times = trial.time(fit(large, method)), harness.measure(fit(small, method))
    trial.ratio(what, *times, at_most=15, table="sparse")


def test_no_cliff(trial):
    below, above = problems.one_factor(9_900), problems.one_factor(10_100)
    times = trial.time(fit(below)), harness.measure(fit(above))
    trial.ratio("Laplace on 9,900 levels, over 10,100", *times, at_most=1.5, table="sparse")


@pytest.mark.filterwarnings("ignore:Each update")
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_chain_of_updates(trial, covariance, tmp_path):
    batches, problem = trial.size(12, 4), problems.power_law(10_800, 2**18, per_row=16)

    def update(post, batch):
        rows = slice(900 * batch, 900 * (batch + 1))
        model = fa.Logistic(problem.X[rows], problem.y[rows], prior=post or fa.Normal(0, 1))
        return fa.laplace(model, covariance=covariance)

    posts = [None]
    for batch in range(batches - 1):
        posts = [*posts[:2], update(posts[-1], batch)]
    last = trial.time(lambda: update(posts[-1], batches - 1))
    second = harness.measure(lambda: update(posts[1], 1))
    last.result.save(tmp_path / "post.npz")
    what = f"Update {batches} of 900 rows on 2¹⁸ hashed columns, {covariance}"
    bound = 1.5 if covariance == "diagonal" else None
    trial.ratio(f"{what}, over the second", last, second, at_most=bound, table="sparse")
    size = (tmp_path / "post.npz").stat().st_size / 1e6
    trial.limit(f"{what}: the saved file", size, unit=" MB", table="sparse")


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_predict_one_sparse_row(trial, covariance):
    problem = problems.power_law(901, trial.size(2**22), per_row=16)
    seen, row = (
        problems.Problem(problem.X[:900], problem.y[:900]),
        sparse.csr_array(problem.X[900:]),
    )
    post = fa.laplace(seen.model(), covariance=covariance)
    ours, peer = trial.time(lambda: post.predict(row)), ""
    if trial.peers:
        model = LogisticRegression().fit(seen.X, seen.y)
        seconds = harness.measure(lambda: model.predict_proba(row)).seconds
        peer = f"scikit-learn: {seconds * 1e6:.0f} µs"
    what = f"`predict` for one new row of {row.shape[1]:,} sparse columns, {covariance}"
    trial.limit(what, ours.seconds * 1e6, peer, unit=" µs", at_most=300, table="sparse")
