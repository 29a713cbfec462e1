"""Formulas as R's users type them work, or the error gives our spelling."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastapprox.tabular.formula import read_formula

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.integers(2, size=60),
        "x": RNG.uniform(1, 3, 60),
        "z": RNG.uniform(1, 3, 60),
        "x.max": RNG.uniform(3, 4, 60),
        "Sepal.Width": RNG.uniform(1, 3, 60),
        "k": RNG.integers(3, size=60),
        "g": RNG.choice(["p", "q", "a^b"], 60),
        "h": RNG.choice(["u", "v"], 60),
    }
)


def read(formula, data=DATA):
    return read_formula(formula, data, random=(), missing="raise", columns={})


def design(terms):
    return read(f"y ~ {terms}").encoding.transform(DATA, dense_rows=60).matrix


@pytest.mark.parametrize(
    ("in_r", "ours"),
    [
        ("factor(k)", "C(k)"),
        ("x + k - factor(k)", "x"),
        ("I(-2 * x^2 + 1)", "I(1 - 2 * x * x)"),
        ("I(g == 'a^b')", "g.isin(['a^b'])"),
        ("ifelse(x > 2, z, 0)", "np.where(x > 2, z, 0)"),
        ("pmax(x - 2, 0) + pmin(x, z)", "maximum(x - 2, 0) + minimum(x, z)"),
        ("poly(x, 2, raw=TRUE)", "poly(x, 2, raw=True)"),
        ("log(Sepal.Width) + Sepal.Width", "np.log(`Sepal.Width`) + `Sepal.Width`"),
        ("I(x.max - x) + Sepal.Width.fillna(0)", "I(`x.max` - x) + `Sepal.Width`"),
        ("x + ((1 | g) + (1 | h))", "x + (1 | g) + (1 | h)"),
    ],
)
def test_what_means_the_same_works(in_r, ours):
    assert_array_equal(design(in_r), design(ours))


@pytest.mark.parametrize(
    ("formula", "spelling"),
    [
        ("cbind(k, 3 - k) ~ x", 'k ~ x and pass trials="n"'),
        ("y ~ ns(x, df=3)", "cr(x, df=5)"),
        ("y ~ relevel(factor(g), ref='q')", 'C(f, Treatment("b"))'),
        ("y ~ as.factor(k)", "C(k)"),
        ("y ~ factor(k, levels=c(2, 1, 0))", "[1, 2]"),
        ("y ~ (x | g) + (z | g)", "(x + z | g)"),
        ("y ~ I(x > 1 & y)", "(x > 1) & (z < 2)"),
    ],
)
def test_the_error_gives_our_spelling(formula, spelling):
    with pytest.raises(ValueError, match=re.escape(spelling)):
        read(formula)


def test_a_formula_read_again_learns_from_its_new_data_and_caller():
    formula = "y ~ center(x) + ifelse(z, cut, 0)"
    cut = 5  # noqa: F841
    first = read_formula(formula, DATA, random=(), missing="raise", columns={})
    assert (first.encoding.transform(DATA).matrix[:, 1] == 5).all()

    def ifelse(z, cut, otherwise):
        return z + cut

    later = DATA.assign(x=DATA.x + 10, cut=1.0)
    second = read_formula(formula, later, random=(), missing="raise", columns={})
    matrix = second.encoding.transform(later).matrix
    assert matrix[:, 0].mean() == pytest.approx(0)
    assert_array_equal(matrix[:, 1], DATA.z + 1)
