"""Finds ``kernels`` in a source tree that has no symlink to it: an sdist, or a clone on Windows."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).parent

if not (_PACKAGE / "kernels").is_dir() and (_PACKAGE.parent / "kernels" / "simd.py").exists():
    sys.modules["fastapprox"].__path__.append(str(_PACKAGE.parent))
