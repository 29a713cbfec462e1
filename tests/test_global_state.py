"""No call changes the process's warning filters, which threads would restore out of order."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastapprox as fa
from fastapprox._errors import quiet, warn


def test_the_filters_are_the_callers_inside_mcmc_and_a_formulas_own_code():
    seen = set()

    def halved(x):
        seen.add(id(warnings.filters))
        return x / 2

    fa.mcmc(fa.Density(lambda w: -halved(w @ w), [1.0]), ess=50)
    fa.Poisson.from_formula("y ~ halved(x)", {"y": [1, 2, 4], "x": [0.0, 1.0, 2.0]})
    assert seen == {id(warnings.filters)}


def test_one_quiet_thread_does_not_silence_another():
    with pytest.warns(UserWarning) as caught, quiet(), ThreadPoolExecutor(1) as pool:
        warn("mine")
        np.log(np.zeros(1))
        pool.submit(warn, "theirs").result()
    assert [str(each.message) for each in caught] == ["theirs"]
