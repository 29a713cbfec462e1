"""The public names and signatures, which programs rely on, and the direction of imports."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import fastapprox as fa
from fastapprox import plot, sklearn
from tests.oracles import simulate

PINNED = Path(__file__).with_name("interface.txt")
LAYERS = [
    "_",
    "kernels",
    "tabular",
    "design",
    "optimize",
    "gaussian",
    "priors",
    "inference",
    "glm",
    "families",
    "density",
    "network",
    "saving",
    "results",
    "methods",
    "assess",
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public():
    """Each public name, with the object that it names."""
    model = fa.Logistic(*simulate("Logistic", 50, 2))
    post = fa.laplace(model)
    owners = {f"fa.{name}": getattr(fa, name) for name in fa.__all__}
    owners |= {f"plot.{name}": getattr(plot, name) for name in plot.__all__}
    owners |= {f"sklearn.{name}": getattr(sklearn, name) for name in sklearn.__all__}
    yield from owners.items()
    results = {
        "model": model,
        "gaussian": post.marginal([0]),
        "post": post,
        "summary": post.summary(),
        "elbo": fa.elbo(model, post),
        "check": fa.check(model, post),
        "loo": fa.loo(model, post),
        "comparison": fa.compare({"one": (model, post)}),
    }
    for label, result in results.items():
        for name in dir(result):
            if not name.startswith("_"):
                yield f"{label}.{name}", getattr(result, name)


def described():
    for name, value in public():
        is_error = isinstance(value, type) and issubclass(value, Exception)
        yield name + (signature(value) if callable(value) and not is_error else "")


def test_names_and_signatures_are_pinned():
    """Lines may be added to interface.txt, and gain optional arguments. None may be taken away."""
    assert list(described()) == PINNED.read_text("utf-8").splitlines()


def test_every_public_callable_has_a_docstring():
    assert [name for name, value in public() if callable(value) and not value.__doc__] == []


def layer(module):
    part = [*module.split("."), "__init__"][1]
    part = "_" if re.fullmatch("_errors|_types|_tables", part) else part
    return LAYERS.index(part) if part in LAYERS else len(LAYERS)


@pytest.mark.parametrize("folder", LAYERS[1:])
def test_imports_point_one_way(folder):
    root = Path(fa.__file__).parent
    paths = [*(root / folder).rglob("*.py"), *root.glob(f"{folder}.py")]
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text("utf-8"))
        # A posterior's methods reach the edges on use.
        for node in tree.body if folder == "posterior" else ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastapprox"):
                assert layer(node.module) <= LAYERS.index(folder), (path, node.module)
