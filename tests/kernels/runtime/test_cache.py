"""The compile cache under races, damage and a read-only disk."""

import shutil

import pytest

from tests.processes import FIT, copy_package, run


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
    return run(FIT + code, folder, NUMBA_CACHE_DIR=folder / "cache"), folder / "cache"


def test_joblib_workers_with_a_cold_cache(cold_workers, answer):
    results, cache = cold_workers
    for found, blas_as_before in results:
        assert found == answer
        assert blas_as_before
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {".nbc"}


def test_damaged_cache_files_are_replaced_and_sound_ones_are_used(cold_workers, answer, tmp_path):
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
    assert run(FIT + "print(json.dumps(fit()))", tmp_path, NUMBA_CACHE_DIR=cache) == answer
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
