"""A posterior's details are computed on first use, from nothing that holds the rows."""

import copy
import gc
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fastapprox as fa
from fastapprox._later import Later, changed, on_use
from fastapprox.design.rows import Rows


@dataclass(frozen=True)
class Record:
    name: str
    costly: on_use = on_use(None)


def test_a_field_is_computed_once_and_only_if_it_is_read():
    calls = []

    def double(value):
        calls.append(value)
        return 2 * value

    first = Record("a", Later(double, Later(double, 1)))
    second = changed(first, name="b")
    assert calls == []
    assert (second.name, second.costly, first.costly) == ("b", 4, 4)
    assert calls == [1, 2]


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda record: pickle.loads(pickle.dumps(record))]
)
def test_a_copy_has_the_value(copied):
    assert vars(copied(Record("a", Later(lambda: 3)))) == {"name": "a", "costly": 3}


def frame(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=300), "g": rng.integers(20, size=300)})
    eta = data.x / 2 + np.sin(data.g)
    return data.assign(real=eta + rng.normal(size=300), count=rng.poisson(np.exp(eta)))


def live_rows():
    gc.collect()
    return sum(issubclass(type(each), Rows) for each in gc.get_objects())


def test_no_unread_field_keeps_the_rows_alive():
    cases = [
        (fa.Poisson, "count ~ x", None),
        (fa.Poisson, "count ~ x + (1 | g)", None),
        (fa.Linear, "real ~ x", None),
        (fa.Linear, "real ~ x + (x | g)", fa.Flat()),
    ]
    before = live_rows()
    posteriors = []
    for family, formula, prior in cases:
        first = fa.laplace(family.from_formula(formula, frame(0), prior=prior)).without_rows()
        update = fa.laplace(family.from_formula(formula, frame(1), prior=first)).without_rows()
        posteriors += [first, update]
    assert live_rows() <= before
    assert all(np.isfinite(post.hyper.mean).all() for post in posteriors)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize(
    ("family", "formula"),
    [(fa.Poisson, "count ~ x"), (fa.Poisson, "count ~ x + (1 | g)"), (fa.Linear, "real ~ x")],
)
def test_a_fit_frees_its_rows_without_the_garbage_collector(method, family, formula):
    method(family.from_formula(formula, frame(0)))  # compiling leaves garbage of its own
    before = live_rows()
    gc.disable()
    try:
        method(family.from_formula(formula, frame(1)))
        after = sum(issubclass(type(each), Rows) for each in gc.get_objects())
    finally:
        gc.enable()
    assert after <= before
