"""A source tree works without its symlink."""

import pytest

from tests.processes import copy_package, run


@pytest.mark.parametrize("link", [None, "../kernels"], ids=["sdist", "clone on Windows"])
def test_the_kernels_are_found_beside_the_package(tmp_path, link):
    inside = copy_package(tmp_path) / "kernels"
    inside.rename(tmp_path / "kernels")
    if link:
        inside.write_text(link)
    code = "import json, fastapprox; print(json.dumps(fastapprox.kernels.simd.__file__))"
    assert run(code, tmp_path, path=tmp_path) == str(tmp_path / "kernels" / "simd.py")
