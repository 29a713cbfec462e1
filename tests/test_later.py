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


@pytest.mark.parametrize("rows", [60, 6000], ids=["copied", "shared"])
def test_later_changes_to_the_arguments_reach_nothing_in_a_result(rows):
    """As when a bootstrap fills one buffer again and again, and reads its fits afterwards."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    y = rng.poisson(np.exp(X[:, 0] + rng.normal(size=rows))).astype(float)
    weights = rng.integers(1, 3, rows).astype(float)
    prior = {"x0": fa.Normal(0, 0.1)}

    def fitted():
        return fa.laplace(fa.Poisson(X, y, weights=weights, prior=prior))

    def read(post):
        update = fa.laplace(fa.Poisson(np.eye(3), [1, 2, 3], prior=post))
        return str(post), post.log_evidence, update.mean.tolist()

    expected = read(fitted())
    assert "overdispersed" in expected[0]
    post = fitted()
    X[:] = y[:] = weights[:] = 1
    prior["x0"] = fa.Normal(5, 1)
    assert read(post) == expected


def test_a_result_lets_go_of_a_small_model_once_it_is_read_and_of_a_large_one_at_once():
    before = live_rows()
    small = fa.laplace(fa.Linear.from_formula("real ~ x", frame(0)))
    assert small.converged
    large = fa.laplace(fa.Linear.from_formula("real ~ x", pd.concat([frame(0)] * 30)))
    assert live_rows() <= before
    np.testing.assert_allclose(large.mean, small.mean, atol=0.01)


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
