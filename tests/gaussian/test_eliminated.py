"""The form of a compiled fit with many levels, against the dense inverse of its precision."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa
from fastapprox.gaussian.eliminated import Eliminated
from fastapprox.kernels.engine.factor import Blocks
from tests.gaussian.test_sparse import assert_is_form_of


def random_form(rng, effects, levels, fixed, others, shifted):
    """The model's order is the fixed effects, the leading factor by level, and another factor."""
    dim = fixed + effects * levels + others
    leading = fixed + np.arange(effects * levels).reshape(levels, effects).T
    core = np.r_[dim - others : dim, :fixed]
    Z = np.zeros((5 * dim, dim))
    Z[:, core] = rng.normal(size=(len(Z), len(core)))
    for row in Z:
        row[leading[:, rng.integers(levels)]] = rng.normal(size=effects)
    P = Z.T @ Z + np.eye(dim)
    within = P[leading[:, None], leading]
    panel = np.concatenate([within, P[core[:, None, None], leading]]).copy()
    shift = np.r_[rng.normal(size=fixed - 1), np.zeros(dim - fixed)] if shifted else None
    blocks = Blocks(panel, np.tril(P[np.ix_(core, core)]))
    return Eliminated(blocks, np.r_[leading.ravel(), core], shift), P


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("sizes", [(1, 9, 1, 0), (2, 13, 4, 0), (3, 5, 2, 6)])
def test_it_is_the_inverse_of_its_blocks(sizes, shifted):
    rng = np.random.default_rng(0)
    form, P = random_form(rng, *sizes, shifted)
    assert_is_form_of(form, P, rng)
    row = rng.normal(size=len(P))
    assert_allclose(form.variances_along(row), [row @ np.linalg.solve(P, row)])


def test_a_fit_keeps_its_bits_through_a_file_and_a_pickle(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(200, size=1500), "year": rng.normal(2000, 5, 1500)})
    data["y"] = rng.poisson(np.exp(rng.normal(0, 0.5, 200)[data.g]))
    post = fa.fit(fa.Poisson.from_formula("y ~ year + (1 | g)", data))
    assert isinstance(post._form.base, Eliminated)
    post.save(tmp_path / "fit.npz")
    for copy in (fa.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(post))):
        assert_array_equal(copy.sd, post.sd)
        assert_array_equal(copy.predict(data), post.predict(data))
    assert_allclose(post.sd, np.sqrt(post.cov.diagonal()), rtol=1e-9)
