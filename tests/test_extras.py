"""The core needs no optional dependency."""

import json

import numpy as np

import fastapprox as fa
from tests.processes import run

WITHOUT_EXTRAS = """
import json, sys, sysconfig
from importlib.machinery import PathFinder

installed = {"fastapprox", "llvmlite", "numba", "numpy", "scipy", "threadpoolctl"}
packages = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))

class OnlyInstalled(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        foreign = any(place.startswith(packages) for place in places)
        return None if foreign and name.partition(".")[0] not in installed else spec

sys.meta_path[sys.meta_path.index(PathFinder)] = OnlyInstalled

import numpy as np
from scipy import optimize, sparse
import fastapprox as fa

X = np.random.default_rng(0).standard_normal((80, 2))
y = np.where(X[:, 0] > X[::-1, 1], "yes", "no")
model = fa.Logistic(X, y)
fits = [method(model) for method in (fa.laplace, fa.vi, fa.ep)]
post = fits[0]
post.save("post.npz")
assert np.allclose(fa.load("post.npz").predict(sparse.csr_array(X)), post.predict(X))
table = fa.compare({"one": (model, post)})
shown = [post, table, fa.check(model, post), fa.loo(model, post), fa.elbo(model, post)]
assert all(map(repr, shown)) and post._repr_html_()
assert fa.vi(fa.Density(lambda w: -w @ w, [1.0])).converged
assert fa.laplace(fa.Network(X, y, hidden=(2,), prior=fa.Normal())).predict(X).shape == (80,)
assert optimize.minimize(lambda w: w @ w, [1.0], method=fa.scipy_laplace).success

errors = {}

def attempt(*sources):
    for source in sources:
        try:
            exec(source)
        except ImportError as error:
            errors[source] = str(error)

attempt(*json.load(open("bare.json")))
installed |= {"pandas", "dateutil", "six", "pytz", "tzdata"}
import pandas as pd
frame = pd.DataFrame({"x": X[:, 0], "y": y})
assert fa.laplace(fa.Logistic(frame[["x"]], frame.y)).names[1] == "x"
attempt("fa.Logistic.from_formula('y ~ x', frame)")
print(json.dumps([[fit.mean.tolist() for fit in fits], errors]))
"""


def test_the_core_needs_no_extra_and_each_extra_says_what_to_install(tmp_path):
    bare = {
        "post.summary().to_pandas()": "frames",
        "table.to_pandas()": "frames",
        "fa.Logistic({'x': y}, y)": "frames",
        "post.to_xarray()": "xarray",
        "fa.laplace(model, progress=True)": "progress",
        "import fastapprox.sklearn": "sklearn",
        "from fastapprox import plot; plot.coefficients(post)": "plot",
        "from fastapprox import plot; plot.convergence(post)": "plot",
        "fa.Logistic.from_formula('y ~ x', {'x': X[:, 0], 'y': y})": "formula",
    }
    (tmp_path / "bare.json").write_text(json.dumps(list(bare)))
    means, errors = run(WITHOUT_EXTRAS, tmp_path)
    X = np.random.default_rng(0).standard_normal((80, 2))
    model = fa.Logistic(X, X[:, 0] > X[::-1, 1])
    assert means == [method(model).mean.tolist() for method in (fa.laplace, fa.vi, fa.ep)]
    extras = {
        **bare,
        "fa.Logistic.from_formula('y ~ x', frame)": "formula",
    }
    for source, extra in extras.items():
        assert f"fastapprox[{extra}]" in errors[source], source
