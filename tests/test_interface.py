"""The public names and signatures, which programs rely on, and the direction of imports."""

import ast
import graphlib
import inspect
from pathlib import Path

import pytest

import fastapprox as fa
from fastapprox import kernels, plot, sklearn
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
    "runs",
    "methods",
    "sampling",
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
        "hyper": post.hyper,
        "sample": fa.mcmc(model, ess=100),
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


ROOT = Path(fa.__file__).parent
MODULES = {
    ".".join((name, *path.relative_to(folder).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for name, folder in {
        "fastapprox": ROOT,
        kernels.__name__: Path(kernels.__file__).parent,
    }.items()
    for path in folder.rglob("*.py")
}


def imports(path):
    """The library's modules that a file imports, inside functions and for annotations too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                candidates = f"{node.module}.{alias.name}", node.module
                yield from [name for name in candidates if name in MODULES][:1]


def layer(module):
    part = [*module.split("."), "the package"][1]
    part = "_" if part.startswith("_") else part
    return LAYERS.index(part) if part in LAYERS else len(LAYERS)


def test_no_imports_form_a_circle():
    assert len(MODULES) > 100 and "fastapprox.kernels.draws" in MODULES
    graphlib.TopologicalSorter(
        {name: set(imports(path)) for name, path in MODULES.items()}
    ).prepare()


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_one_way(folder):
    members = [name for name in MODULES if layer(name) == LAYERS.index(folder)]
    assert members
    upward = [(a, b) for a in members for b in imports(MODULES[a]) if layer(b) > layer(a)]
    assert upward == []
