"""The decorators that compile kernels, and a disk cache that is safe to trust."""

import ast
import contextlib
import functools
import gc
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numba
from numba.core import caching, ccallback
from numba.extending import register_jitable

from fastapprox._types import Array
from fastapprox.kernels.runtime.routines import KernelCompiler

F = TypeVar("F", bound=Callable[..., Any])

# Named flags: ``fastmath=True`` would also assume that no value is NaN or infinite.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}


def _imported_kernels(source: bytes) -> set[str]:
    """The kernel modules that this source imports."""
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}", *(f"{node.module}.{name.name}" for name in node.names)}
        elif isinstance(node, ast.Import):
            names |= {name.name for name in node.names}
    return {name for name in names & sys.modules.keys() if name.startswith("fastapprox.kernels.")}


@functools.cache
def sources_digest(module: str) -> bytes:
    """A digest of a module and of the kernel modules under it. Take it while that is imported.

    Numba watches only the date of a function's own file. It would miss a change in a callee, and
    would file old code under the new date if the package were upgraded while a process ran.
    """
    try:
        loaded: Any = sys.modules[module]
        source = loaded.__loader__.get_data(loaded.__file__)  # from a zip too
        imported = sorted(_imported_kernels(source) - {module})
    except (AttributeError, OSError, SyntaxError, ValueError):  # no source: match no other process
        return uuid.uuid4().bytes
    parts = [numba.__version__.encode(), source, *map(sources_digest, imported)]
    return hashlib.sha256(b"".join(parts)).digest()


class _Files:
    """One checksummed file for each signature.

    Numba's own store numbers its files through a shared index, which two cold processes can mix up.
    """

    def __init__(self, stem: str, digest: bytes) -> None:
        self._stem = stem
        self._digest = digest

    def _path(self, key: tuple[Any, ...]) -> Path:
        variant = repr((key[:2], numba.config.BOUNDSCHECK)).encode()
        return Path(f"{self._stem}.{hashlib.sha256(variant).hexdigest()[:16]}.nbc")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._digest + payload).digest()

    def load(self, key: tuple[Any, ...]) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum = content[:32]
        payload = content[32:]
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
    def __init__(self, function: Callable[..., Any], digest: bytes) -> None:
        super().__init__(function)
        stem = os.path.join(self.cache_path, self._impl.filename_base)
        self._cache_file: Any = _Files(stem, digest)

    def save_overload(self, sig: Any, data: Any) -> None:
        # A full disk costs only a later compilation. So does a Ctrl-C that lands in LLVM's
        # callback, after which Numba has no object code to save.
        with contextlib.suppress(OSError, RuntimeError):
            super().save_overload(sig, data)


def _cached(compiled: Any, function: Callable[..., Any], digest: bytes) -> Any:
    # If no folder is writable, or the source is gone, compile in each process.
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = _Cache(function, digest)
    return compiled


def _refuse_to_interpret(*_: Any) -> NoReturn:
    raise RuntimeError(
        "NUMBA_DISABLE_JIT is set, but fastapprox's kernels use vector instructions and run only "
        "when compiled. Unset it; to step through a jitted function of your own, call its py_func."
    )


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, whose searches of the whole heap are a tenth of compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, release the GIL, and cache on disk."""
    if numba.config.DISABLE_JIT:
        return _refuse_to_interpret
    options = {"nogil": True, "no_cfunc_wrapper": True, "pipeline_class": KernelCompiler}
    compiled = numba.njit(**options, **_OPTIONS)(function)
    compiled.compile = _without_collecting()(compiled.compile)
    return _cached(compiled, function, sources_digest(function.__module__))


def portable(function: F) -> F:
    """Leave a function as Python for Python's callers, and compile it for kernels that call it."""
    return register_jitable(**_OPTIONS)(function)


def callback(function: Callable[..., Any], signature: Any, digest: bytes) -> Any:
    """Compile a cached C function now; its ``address`` is valid while the result lives."""
    if numba.config.DISABLE_JIT:
        _refuse_to_interpret()
    sig = (signature.args, signature.return_type)
    compiled = _cached(ccallback.CFunc(function, sig, {}, dict(_OPTIONS)), function, digest)
    compiled.compile()
    return compiled


def frozen(array: Array) -> Array:
    """A read-only view, so that writable and read-only input share one compiled signature."""
    view = array.view()
    view.setflags(write=False)
    return view
