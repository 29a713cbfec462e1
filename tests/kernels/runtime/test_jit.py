"""The compile cache holds the code that was imported, and nothing else."""

import shutil

import pytest

from tests.processes import copy_package, run

# A kernel and a family, whose answers come from a module that they reach only through another.
MODULES = {
    "constant": "VALUE = 1.0",
    "between": "from fastapprox.kernels.constant import VALUE",
    "apart": "",
    "toy": """
from fastapprox.kernels import between
from fastapprox.kernels.link import Link
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.simd import full

@kernel
def value():
    return between.VALUE

def terms(eta, y):
    return full(between.VALUE), eta, y

def derivatives(eta, y):
    return (eta,)

link = Link(terms, derivatives)
""",
}
IMPORT = "from fastapprox.kernels import apart, toy\n"
REPORT = """
import ctypes, json

space = (ctypes.c_double * 1024)()
function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 4)
function(int(toy.link.handle()[0]))(0, 1, *[space] * 4)
print(json.dumps([toy.value(), space[256], sum(toy.value.stats.cache_hits.values())]))
"""


@pytest.fixture
def site(tmp_path):
    package = copy_package(tmp_path / "site")
    (package / "__init__.py").write_text("")  # so that the kernels alone are imported
    for name, source in MODULES.items():
        (package / "kernels" / f"{name}.py").write_text(source)
    return package.parent


def test_an_upgrade_while_a_process_runs(site, tmp_path):
    kernels = site / "fastapprox" / "kernels"
    upgrade = f"open({str(kernels / 'constant.py')!r}, 'w').write('VALUE = 20.0')\n"
    assert run(IMPORT + upgrade + REPORT, tmp_path, path=site) == [1, 1, 0]
    assert run(IMPORT + REPORT, tmp_path, path=site) == [20, 20, 0]
    (kernels / "apart.py").write_text("UNRELATED = True")
    assert run(IMPORT + REPORT, tmp_path, path=site) == [20, 20, 1]


def test_an_upgrade_of_a_zip(site, tmp_path):
    def from_zip():
        archive = shutil.make_archive(tmp_path / "packed", "zip", site)
        folders = dict.fromkeys(["XDG_CACHE_HOME", "HOME"], tmp_path / "home")
        return run(IMPORT + REPORT, tmp_path, path=archive, **folders)[:2]

    assert from_zip() == [1, 1]
    (site / "fastapprox" / "kernels" / "constant.py").write_text("VALUE = 20.0")
    assert from_zip() == [20, 20]


def test_with_numba_switched_off_the_import_works_and_a_fit_says_why_it_cannot(tmp_path):
    code = """
import json
import fastapprox as fa
from fastapprox.kernels.families.logistic import logistic, logistic_derivatives
from fastapprox.kernels.link import Link

errors = []
X, y = [0.0, 1.0, 2.0], [0, 1, 0]
link = Link(logistic, logistic_derivatives)
for call in (lambda: fa.laplace(fa.Logistic(X, y)), link.handle):
    try:
        call()
    except RuntimeError as error:
        errors.append(str(error))
print(json.dumps(errors))
"""
    errors = run(code, tmp_path, NUMBA_DISABLE_JIT=1)
    assert len(errors) == 2 and all("NUMBA_DISABLE_JIT is set" in error for error in errors)
