"""The compile cache under races, damage and a read-only disk."""

import shutil

import pytest

from tests.processes import FIT, copy_package, run

# In place of a fit, a link and three kernels that compile in a fraction of its time.
QUICK = """
from fastapprox.kernels import krylov, link
from fastapprox.kernels.families.logistic import logistic, logistic_derivatives
from fastapprox.kernels.runtime import threads

def work(_):
    terms, dots = np.empty((3, 2)), np.empty(2)
    family = link.Link(logistic, logistic_derivatives)
    link.pointwise(family.handle(), np.zeros(2), np.array([0.0, 1.0]), terms)
    krylov.column_dots(terms[1:], terms[1:], dots)
    krylov.add_outer(dots, np.ones(2), terms[1:])
    return terms[1:].tolist()

def fit():
    with using_threads(2):
        return threads.run(work, range(2))
"""
ANSWER = [[[0.8125, -0.1875], [0.5625, 0.5625]]] * 2  # slopes ±1/2 and curvatures 1/4, plus 5/16


@pytest.fixture(scope="module")
def cold_workers(tmp_path_factory):
    """What two joblib workers find while they race to fill one empty cache, and that cache."""
    folder = tmp_path_factory.mktemp("joblib")
    code = """
import joblib, time

def together(index):
    open(f"ready{index}", "w").close()
    while not os.path.exists(f"ready{1 - index}"):
        time.sleep(0.01)
    before = blas()
    return fit(), blas() == before

print(json.dumps(joblib.Parallel(2)(joblib.delayed(together)(index) for index in range(2))))
"""
    return run(FIT + QUICK + code, folder, NUMBA_CACHE_DIR=folder / "cache"), folder / "cache"


def test_joblib_workers_with_a_cold_cache(cold_workers):
    results, cache = cold_workers
    for found, blas_as_before in results:
        assert found == ANSWER
        assert blas_as_before
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {".nbc"}


def test_damaged_cache_files_are_replaced_and_sound_ones_are_used(cold_workers, tmp_path):
    cache = shutil.copytree(cold_workers[1], tmp_path / "cache")
    files = sorted(cache.rglob("*.nbc"), key=lambda path: path.stat().st_size)
    damages = [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes(100) + content[5100:],
    ]
    assert len(files) > len(damages)
    for path, damage in zip(files, damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    before = [path.read_bytes() for path in files]
    written = [path.stat().st_mtime_ns for path in files]
    assert run(FIT + QUICK + "print(json.dumps(fit()))", tmp_path, NUMBA_CACHE_DIR=cache) == ANSWER
    for i, path in enumerate(files):
        assert (path.read_bytes() != before[i]) == (i < len(damages))
        assert (path.stat().st_mtime_ns != written[i]) == (i < len(damages))


def test_four_threads_compile_and_fit_at_once_with_no_writable_cache(answer, tmp_path):
    # A file where each folder would go stops even root, whom permissions do not.
    package = copy_package(tmp_path)
    for module in package.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    (blocked := tmp_path / "file").touch()
    code = """
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(fit, range(16)))
print(json.dumps([results, fa.__file__, blas() == BLAS, threading.active_count()]))
"""
    folders = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], blocked / "inside")
    found = run(FIT + code, tmp_path, path=tmp_path, **folders)
    assert found == [[answer] * 16, str(package / "__init__.py"), True, 1]
    assert not list(tmp_path.rglob("*.nbc"))
