"""Every term that a formula writes is in the model, or the formula says why not."""

import re
import warnings

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import orth

from fastapprox.tabular.formula import read_formula

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.integers(2, size=120),
        "age": RNG.uniform(1, 3, 120),
        "z": RNG.uniform(1, 3, 120),
        "g": RNG.choice(["p", "q", "r"], 120),
        "h": RNG.choice(["u", "v"], 120),
    }
)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def read(formula, data=DATA, random=(), **columns):
    return read_formula(formula, data, random=random, missing="raise", columns=columns)


def design(result, data=DATA):
    matrix = result.encoding.transform(data).matrix
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    return np.column_stack([np.ones((len(data), int(result.intercept))), matrix])


VARIABLES = st.sampled_from(["age", "z", "g", "h", "log(z)", "C(h)"])


def joined(parts):
    operators = st.sampled_from([" + ", " + ", ":", " * ", " / "])
    return st.one_of(
        st.tuples(parts, operators, parts).map("".join),
        st.tuples(parts, operators, parts).map(lambda each: f"({''.join(each)})"),
        st.tuples(parts, st.sampled_from(["**2", "^2", "**3"])).map(lambda p: f"({p[0]}){p[1]}"),
    )


TERMS = st.recursive(VARIABLES, joined, max_leaves=5)


@SEEDED
@given(st.sampled_from(["", "0 + ", "-1 + ", "1 + "]), TERMS, st.sampled_from(["", " - 1", "+0"]))
def test_the_columns_are_formulaics_unless_a_term_would_vanish(start, terms, end):
    text = start + terms + end
    try:
        result = read(f"y ~ {text}")
    except ValueError as error:
        assert "with itself" in str(error)
        return
    expected = formulaic.model_matrix(text, DATA).astype(float)
    assert ["Intercept"] * result.intercept + list(result.encoding.names) == list(expected.columns)
    assert_allclose(design(result), expected)


@pytest.mark.parametrize(
    ("terms", "in_r"),
    [
        ("age %in% g", "age:g"),
        ("g + h %in% g", "g + h:g"),
        ("(age + z) %in% g", "age:g + z:g"),
        ("age %in% (g + h)", "age:g:h"),
        ("age %in% g:h", "age:g:h"),
        ("z * age %in% g", "z + age:g + z:age:g"),
        ("z / age %in% g", "z + z:age:g"),
    ],
)
def test_in_has_the_terms_that_r_gives_it(terms, in_r):
    """The right-hand forms are from model.matrix in R."""
    assert read(f"y ~ {terms}").encoding == read(f"y ~ {in_r}").encoding


AGE, Z, P = DATA.age, DATA.z, 1.0 * (DATA.g == "p")
# What a person means by each spelling: a column that the design must span.
MEANT = {
    "age": AGE,
    "`age`": AGE,
    "Q('z')": Z,
    "g": P,
    "C(g)": P,
    "age:z": AGE * Z,
    "z * g": Z * P,
    "I(age**2)": AGE**2,
    "np.maximum(`age`, 2)": np.maximum(AGE, 2),
    "exp10(z)": 10**Z,
    "(age + z)**2": AGE * Z,
    **dict.fromkeys(["age**2", "age^2", "age:age", "age * age", "(age)**2"], AGE**2),
    **dict.fromkeys(["log(z)**2", "log(z):log( z )"], np.log(Z) ** 2),
    "z:age:z": AGE * Z**2,
    "(age:z)**2": (AGE * Z) ** 2,
    "z**0.5": Z**0.5,
    "z**-1": 1 / Z,
    "1/z": 1 / Z,
    "(z + 1)**2": Z**2,
    "z/z": Z / Z,
}


@SEEDED
@given(st.lists(st.sampled_from(list(MEANT)), min_size=1, max_size=3))
def test_every_term_written_is_in_the_model_or_raises(written):
    try:
        basis = orth(design(read("y ~ " + " + ".join(written))))
    except ValueError as error:
        assert "I(" in str(error)
        assert any(re.search(r"^[^I].*(\*\*|\^|/)|(age|z).*[:*].*\2", term) for term in written)
        return
    for term in written:
        assert_allclose(basis @ (basis.T @ MEANT[term]), MEANT[term], atol=1e-7)


@pytest.mark.parametrize("term", ["age**2", "age^2", "age:age", "age*age"])
def test_a_power_points_to_its_spelling(term):
    with pytest.raises(ValueError, match=r"write I\(age\*\*2\)"):
        read(f"y ~ age + {term}")


@pytest.mark.parametrize(
    ("terms", "labels"),
    [
        (". - g", ("age", "z", "h")),
        (". - C(g)", ("age", "z", "h")),
        ('. - Q("g")', ("age", "z", "h")),
        (". - (`g` + C(h, contr.sum))", ("age", "z")),
        ("age * C(g) - g:age", ("age", "C(g)")),
        (". - y - z - h + (1 | h)", ("age", "g")),
        (". * h - z - z:h - g - g:h", ("age", "h", "age:h")),
    ],
)
def test_a_subtraction_removes_its_term(terms, labels):
    with warnings.catch_warnings(action="error"):
        assert read(f"y ~ {terms}").encoding.labels == labels


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (". - agee", "no column 'agee'.*Is 'age' meant"),
        (". - log(agee)", "no column 'agee'"),
        (". - log(age)", "removes nothing, since the term is age"),
        ("log(age) - age", r"removes nothing, since the term is log\(age\)"),
        ("z + (age - 1)", "in brackets removes nothing"),
        ("age + z + (-age)", "in brackets removes nothing"),
        ("age z", "out of place"),
        ("age ~ z", "y ~ terms"),
        ("2 * age", r"I\(2 \* x\)"),
        ("log(age +)", "not valid Python"),
    ],
)
def test_a_subtraction_that_fails_and_other_slips_raise(terms, message):
    with pytest.raises(ValueError, match=message):
        read(f"y ~ {terms}")


def test_subtracting_what_was_never_added_draws_a_warning():
    with pytest.warns(UserWarning, match="- z removes nothing"):
        assert read("y ~ age - z").encoding.labels == ("age",)


@pytest.mark.parametrize("name", ["1", "0", ".", "a.b", "class", "a b", "log", "x:y", "it's", "Q"])
def test_a_dot_is_every_other_column_whatever_its_name(name):
    data = DATA[["y", "age", "z"]].rename(columns={"age": name})
    result = read("y ~ .", data)
    assert result.intercept and result.encoding.names == (name, "z")
    assert read(f"y ~ . - `{name}`", data).encoding.names == ("z",)
    for response in (f"I(`{name}` > 2)", f'I(Q("{name}") > 2)', f"{{np.maximum(`{name}`, 0) > 2}}"):
        result = read(f"{response} ~ .", data)
        assert result.encoding.names == ("y", "z") and (result.y == (DATA.age > 2)).all()
