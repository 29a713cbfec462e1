"""The sparse form, against NumPy's dense algebra on the same precision."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from fastapprox.design.blocks import read_block
from fastapprox.design.curvature import PatternGram
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.block_diagonal import BlockDiagonal
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.low_rank import principal_moves, updated, with_precision
from fastapprox.gaussian.recentred import Recentred
from fastapprox.gaussian.sparse import Sparse, pattern_of
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.tabular.matrix import MixedMatrix


def random_design(rng, n, d, each, dense=0, skew=2.0):
    """Rows of up to ``each`` entries, some empty, and columns of very unequal frequency."""
    rows = rng.integers(n, size=n * each)
    columns = (d * rng.random(len(rows)) ** skew).astype(int)
    X = sparse.coo_array((rng.normal(1, 1, len(rows)), (rows, columns)), (n, d)).toarray()
    full = np.sort(rng.choice(d, min(dense, d), replace=False))
    X[:, full] = rng.normal(2, 1, (n, len(full)))
    return X, full


def stored(X, full):
    rest = X.copy()
    rest[:, full] = 0
    mixed = MixedMatrix(np.ascontiguousarray(X[:, full]), full, sparse.csr_array(rest))
    return mixed if len(full) else mixed.sparse


def centring_of(X, intercept):
    return Centring(X.mean(0), abs(X.mean(0)) > 10 * X.std(0)) if intercept else Centring()


def as_rows(matrix, centring):
    intercept = centring.centre is not None
    return LocalRows(read_block(matrix)).centred(intercept, centring.centre, centring.far)


def design(X, centring):
    return X if centring.centre is None else np.c_[np.ones(len(X)), X - centring.centre]


def form_of(rows, tau, prior):
    return Sparse.from_curvature(pattern_of(rows, prior), rows, tau, prior)


def assert_is_form_of(form, P, rng):
    covariance, V = np.linalg.inv(P), rng.normal(size=(len(P), 11))
    sd, close = np.sqrt(covariance.diagonal()), {"rtol": 1e-8, "atol": 1e-8}
    assert_allclose(form.log_det, np.linalg.slogdet(P)[1], **close)
    assert_allclose(form.variances(), sd**2, rtol=1e-8)
    assert_allclose(form.precision_diagonal(), P.diagonal(), rtol=1e-8)
    for vectors in (V, V[:, 0]):
        assert_allclose(form.times(vectors), P @ vectors, **close)
        assert_allclose(form.solve(vectors), covariance @ vectors, **close)
    root = form.color(np.eye(len(P)))
    assert_allclose(root @ root.T, covariance, **close)
    assert_allclose(form.color_transpose(V), root.T @ V, **close)
    i, j = np.c_[np.nonzero(P), rng.integers(len(P), size=(2, 50))]
    assert_allclose(form.entries(i, j), covariance[i, j], **close)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(0, 2**30),
    st.integers(1, 150),
    st.integers(1, 120),
    st.integers(0, 5),
    st.sampled_from([0, 0, 1, 3, 9]),
    st.booleans(),
    st.booleans(),
)
def test_any_pattern(seed, n, d, each, dense, intercept, dense_row):
    rng = np.random.default_rng(seed)
    X, full = random_design(rng, n, d, each, dense)
    X[0, : d // 2] += dense_row
    centring, tau, sd = centring_of(X, intercept), rng.random(n), 0.3 + rng.random(d + intercept)
    rows, Z = as_rows(stored(X, full), centring), design(X, centring)
    form, P = form_of(rows, tau, Diagonal(sd)), Z.T * tau @ Z + np.diag(sd**-2)
    assert_is_form_of(form, P, rng)

    new, other = random_design(rng, 20, d, 4, 2)
    for plain, matrix in [(X, stored(X, full)), (new, new), (new, stored(new, other))]:
        Z = design(plain, centring)
        expected = np.einsum("ij,ji->i", Z, np.linalg.solve(P, Z.T))
        assert_allclose(form.row_variances(as_rows(matrix, centring)), expected, 1e-8, 1e-12)


@pytest.mark.parametrize("each", [2, 6])
def test_a_core_of_several_tiles_on_threads(each):
    rng = np.random.default_rng(each)
    X, full = random_design(rng, 12_000 // each, 900, each, 2, 1.2)
    centring, tau = centring_of(X, True), rng.random(len(X))
    rows, Z = as_rows(stored(X, full), centring), design(X, centring)
    P = Z.T * tau @ Z + np.eye(901)
    with using_threads(2):
        form = form_of(rows, tau, Diagonal(np.ones(901)))
        variances = pickle.loads(pickle.dumps(form)).row_variances(rows)
    assert form.pattern.core > 256 and form.pattern.eliminated > 20
    assert_allclose(form.variances(), np.linalg.inv(P).diagonal(), rtol=1e-9)
    assert_allclose(variances, np.einsum("ij,ji->i", Z, np.linalg.solve(P, Z.T)), rtol=1e-9)


@pytest.mark.parametrize("intercept_sd", [1e-7, 10, np.inf])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_timestamp_and_any_prior_on_the_intercept_keep_their_digits(intercept_sd, mixed):
    rng = np.random.default_rng(0)
    X, full = random_design(rng, 300, 40, 2, 1)
    X[:, full] += 1.7e9
    centring, tau, sd = centring_of(X, True), rng.random(300), np.r_[intercept_sd, np.ones(40)]
    form = form_of(as_rows(stored(X, full[: int(mixed)]), centring), tau, Diagonal(sd))
    Z = design(X, centring)
    P = Z.T * tau @ Z + np.diag(sd**-2)
    assert_allclose(form.variances(), np.linalg.inv(P).diagonal(), rtol=1e-7)
    assert_allclose(form.log_det, np.linalg.slogdet(P)[1], rtol=1e-11)


def test_rows_without_curvature_leave_the_prior():
    rng = np.random.default_rng(0)
    X, _ = random_design(rng, 50, 30, 2)
    form = form_of(
        as_rows(sparse.csr_array(X), centring_of(X, True)), np.zeros(50), Diagonal(np.full(31, 2.0))
    )
    assert_is_form_of(form, np.eye(31) / 4, rng)


@pytest.mark.parametrize("far", [0, 30])
def test_a_posterior_is_a_sparse_prior_under_another_centring(far):
    rng = np.random.default_rng(1)
    prior, P, earlier = Diagonal(np.ones(201)), np.eye(201), None
    for batch in range(3):
        X, _ = random_design(rng, 30, 200, 3)
        X[:, 5] = far + batch + rng.normal(size=30)
        centring, tau = centring_of(X, True), rng.random(30)
        if earlier is not None:
            between = centring.seen_from(earlier)
            shear = between.to_user(np.eye(201))
            prior, P = Recentred(prior, between), shear.T @ P @ shear
        Z, earlier = design(X, centring), centring
        prior, P = form_of(as_rows(sparse.csr_array(X), centring), tau, prior), P + Z.T * tau @ Z
        assert_is_form_of(prior, P, rng)
        assert prior.thin.shape[1] == 1 and len(prior.apart) > 40 and prior.pattern.core < 50


class Tridiagonal(Diagonal):
    def sparse(self):
        own = np.arange(self.dim)
        values = np.r_[self.sd**-2, np.full(self.dim - 1, 0.4)]
        return Entries(np.r_[own, own[1:]], np.r_[own, own[:-1]], values)


@pytest.mark.parametrize("intercept", [False, True])
def test_a_prior_that_ties_coefficients_together(intercept):
    rng = np.random.default_rng(2)
    X, full = random_design(rng, 40, 80, 1, 2)
    centring, tau = centring_of(X, intercept), rng.random(40)
    prior, Z = Tridiagonal(np.ones(80 + intercept)), design(X, centring)
    lower = np.eye(prior.dim) + 0.4 * np.eye(prior.dim, k=-1)
    form = form_of(as_rows(stored(X, full), centring), tau, prior)
    assert_is_form_of(form, Z.T * tau @ Z + lower + np.tril(lower, -1).T, rng)


def test_nested_factors_fill_nothing_and_crossed_ones_leave_the_smaller():
    rng = np.random.default_rng(3)
    pupils, raters = rng.integers(5000, size=60_000), rng.integers(300, size=60_000)

    def pattern(second):
        columns = np.c_[pupils, 5000 + second].ravel()
        X = sparse.csr_array((np.ones(120_000), columns, np.arange(60_001) * 2))
        return pattern_of(as_rows(X, Centring()), Diagonal(np.ones(X.shape[1])))

    nested, crossed = pattern(pupils // 20), pattern(raters)
    assert nested.core < 10 and len(nested.rows) < 5050
    assert 290 <= crossed.core <= 310


def test_a_pattern_over_budget_is_given_up():
    X = sparse.random_array(
        (40_000, 40_000), density=2e-4, format="csr", random_state=np.random.default_rng(0)
    )
    assert pattern_of(as_rows(X, Centring()), Diagonal(np.ones(40_000)), 1e10) is None


@pytest.mark.parametrize(("intercept", "dense"), [(False, 0), (True, 0), (False, 2), (True, 2)])
def test_several_linear_predictors(intercept, dense):
    rng = np.random.default_rng(4)
    prior, earlier = Exchangeable(0.5 + rng.random(60 + intercept), 3), None
    P = prior.times(np.eye(prior.dim))
    for _ in range(2):
        X, _ = random_design(rng, 40, 60, 2)
        X[:, :dense] = rng.normal(20, 1, (40, dense))
        centring, tau = centring_of(X, intercept), rng.random((40, 4))
        if earlier is not None and intercept:
            shear = centring.seen_from(earlier).to_user(np.eye(len(P)))
            prior, P = Recentred(prior, centring.seen_from(earlier)), shear.T @ P @ shear
        rows, Z, earlier = (
            as_rows(stored(X, np.arange(dense)), centring),
            design(X, centring),
            centring,
        )
        for z, c in zip(Z, tau, strict=True):
            P = P + np.kron((np.diag(c) - np.outer(c, c) / c.sum())[1:, 1:], np.outer(z, z))
        prior = form_of(rows, tau, prior)
        assert_is_form_of(prior, P, rng)
    blocks, (new, _) = np.linalg.inv(P).reshape(3, rows.p, 3, rows.p), random_design(rng, 9, 60, 3)
    expected = np.einsum("ni,aibj,nj->nab", design(new, centring), blocks, design(new, centring))
    assert_allclose(prior.row_variances(as_rows(new, centring), 3), expected, atol=1e-9)
    assert_allclose(prior.summed_variances(3), np.einsum("aibi->i", blocks))


@pytest.mark.parametrize("each", [2, 9])
@pytest.mark.parametrize("predictors", [1, 2])
def test_many_rows_of_any_length_with_some_busy_columns(predictors, each):
    rng = np.random.default_rng(each)
    X, _ = random_design(rng, 3000, 120, each, skew=3.0)
    rows = as_rows(sparse.csr_array(X), Centring())
    if predictors == 1:
        prior = Diagonal(np.ones(120))
        tau = rng.random(3000)
        W = tau[:, None, None]
    else:
        prior = Exchangeable(np.ones(120), 2)
        tau = rng.random((3000, 3))
        W = tau[:, None] * (np.eye(3) - tau[:, :, None] / tau.sum(1)[:, None, None])
        W = W[:, 1:, 1:]
    busy = PatternGram(pattern_of(rows, prior), False)._busy_columns(rows.block)[0]
    assert 0 < len(busy) < 120
    gram = np.block([[X.T * w @ X for w in line] for line in W.transpose(1, 2, 0)])
    identity = np.eye(len(gram))
    found = form_of(rows, tau, prior).times(identity)
    assert_allclose(found, prior.times(identity) + gram, atol=1e-9)


def test_a_prior_with_a_term_of_low_rank_and_new_coefficients_stays_sparse():
    rng = np.random.default_rng(5)
    X, _ = random_design(rng, 50, 40, 2)
    centring = centring_of(X, True)
    base = form_of(as_rows(sparse.csr_array(X), centring), rng.random(50), Diagonal(np.ones(41)))
    moves = principal_moves(base, np.arange(3))
    earlier = updated(base, moves, np.diag([0.8, -0.4, 2.0]))
    X = np.c_[random_design(rng, 30, 40, 2)[0], np.eye(5)[np.arange(30) % 5]]
    later = Centring(np.r_[X.mean(0)[:40], np.zeros(5)], np.zeros(45, bool))
    parts = (
        Recentred(earlier, Centring(later.centre[:40]).seen_from(centring)),
        Diagonal(np.ones(5)),
    )
    prior, tau = BlockDiagonal((np.arange(41), np.arange(41, 46)), parts), rng.random(30)

    rows, Z = as_rows(sparse.csr_array(X), later), design(X, later)
    pattern, split = pattern_of(rows, prior), prior.split(rows.shift)
    form = Sparse.from_gram(pattern, PatternGram(pattern, True).of(rows, tau), split, rows.shift)
    form = with_precision(
        form, Centring(rows.shift).gradient_from_user(split.outside), split.weights
    )
    P = prior.times(np.eye(46)) + Z.T * tau @ Z
    assert_allclose(form.solve(np.eye(46)), np.linalg.inv(P), atol=1e-9)
    assert_allclose(form.log_det, np.linalg.slogdet(P)[1])
    assert_allclose(form.row_variances(rows), np.einsum("ij,ji->i", Z, np.linalg.solve(P, Z.T)))


def test_long_rows_are_given_up_before_their_pairs_are_listed(monkeypatch):
    monkeypatch.setattr("fastapprox.design.pattern.find_graph", None)
    X = sparse.random_array(
        (200, 50_000), density=0.006, format="csr", random_state=np.random.default_rng(0)
    )
    assert pattern_of(as_rows(X, Centring()), Diagonal(np.ones(50_000)), 1e10) is None
