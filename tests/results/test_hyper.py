"""Hyperparameters: their figures, their table and their file. Run this to write the sample."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa
from fastapprox.priors.hyper import Hyper
from tests.oracles import simulate

SAMPLE = Path(__file__).parents[1] / "saving" / "version2" / "hyper.npz"
DRAWS = np.c_[np.linspace(0, 2, 201), np.full(201, 0.1)]


def fitted():
    post = fa.laplace(fa.Logistic(*simulate("Logistic", 50, 2)))
    hyper = Hyper(["sd(g)", "sd(slopes)"], [0.9, 0.1], DRAWS)
    return fa.Posterior._wrap(replace(post._record, hyper=hyper))


def test_figures_come_from_the_draws():
    hyper = fitted().hyper
    assert_allclose(hyper.mean, [1, 0.1])
    assert_allclose(hyper.sd, [DRAWS[:, 0].std(), 0])
    assert_allclose(hyper.interval(0.5), [[0.5, 1.5], [0.1, 0.1]])
    assert_array_equal(np.sort(hyper.sample(201, seed=0), axis=0), DRAWS)
    assert hyper.sample(500).shape == (500, 2)
    assert "sd(slopes)" in str(hyper) and "held at its mode" in str(hyper)


def test_it_is_empty_where_nothing_is_learned():
    post = fa.laplace(fa.Density(lambda w: -w @ w, [0.0]))
    hyper = post.hyper
    assert not hyper and hyper.names == [] and "Hyper" not in str(post)
    shapes = [
        a.shape for a in (hyper.mode, hyper.mean, hyper.sd, hyper.interval(), hyper.sample(3))
    ]
    assert shapes == [(0,), (0,), (0,), (0, 2), (3, 0)]


@pytest.mark.parametrize(("exp", "figures"), [(False, [1, 0.58, 0.5, 1.5]), (True, [1, 0.5, 1.5])])
def test_the_summary_shows_them_on_their_own_scale(exp, figures):
    (line,) = (x for x in str(fitted().summary(0.5, exp=exp)).splitlines() if x.startswith("sd(g)"))
    assert_allclose(list(map(float, line.split()[1:])), figures, atol=1e-3)


def test_they_are_saved(tmp_path):
    (post := fitted()).save(tmp_path / "post.npz")
    for copy in fa.load(tmp_path / "post.npz"), pickle.loads(pickle.dumps(post)), fa.load(SAMPLE):
        assert str(copy.hyper) == str(post.hyper)
        assert_allclose(copy.hyper.sample(5, seed=1), post.hyper.sample(5, seed=1))


if __name__ == "__main__":
    SAMPLE.parent.mkdir(exist_ok=True)
    fitted().save(SAMPLE)
