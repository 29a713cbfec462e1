"""The decorators that compile kernels, and a disk cache that is safe to trust."""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback

from fastapprox._types import Array

# Named flags: ``fastmath=True`` would also assume that no value is NaN or infinite.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}


@functools.cache
def _sources_digest() -> bytes:
    """Numba watches only a function's own file, and would miss a change in a callee."""
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


class _Files:
    """One checksummed file for each signature.

    Numba's own store numbers its files through a shared index, which two cold processes can mix up.
    """

    def __init__(self, stem: str) -> None:
        self._stem = stem

    def _path(self, key: tuple[Any, ...]) -> Path:
        variant = repr((key[:2], numba.config.BOUNDSCHECK)).encode()
        return Path(f"{self._stem}.{hashlib.sha256(variant).hexdigest()[:16]}.nbc")

    @staticmethod
    def _checksum(payload: bytes) -> bytes:
        return hashlib.sha256(_sources_digest() + payload).digest()

    def load(self, key: tuple[Any, ...]) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:32], content[32:]
        return pickle.loads(payload) if checksum == self._checksum(payload) else None

    def save(self, key: tuple[Any, ...], data: Any) -> None:
        payload = numba.core.serialize.dumps(data)
        draft = Path(f"{self._stem}.{uuid.uuid4().hex[:16]}.tmp")
        try:
            draft.write_bytes(self._checksum(payload) + payload)
            os.replace(draft, self._path(key))
        finally:
            draft.unlink(missing_ok=True)


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _Files(os.path.join(self.cache_path, self._impl.filename_base))

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only a later compilation
            super().save_overload(sig, data)


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled._cache = _Cache(function)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, release the GIL, and cache on disk."""
    return _cached(numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function), function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and inline it there."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(**options, **_OPTIONS)(function)


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a cached C function now; its ``address`` is valid while the result lives."""
    sig = (signature.args, signature.return_type)
    compiled = _cached(ccallback.CFunc(function, sig, {}, dict(_OPTIONS)), function)
    compiled.compile()
    return compiled


def frozen(array: Array) -> Array:
    """A read-only view, so that writable and read-only input share one compiled signature."""
    view = array.view()
    view.flags.writeable = False
    return view
