"""The library's own exception and warning, and the import of optional dependencies."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType

import numpy as np

_PACKAGE = os.path.dirname(__file__) + os.sep
_QUIET = ContextVar("quiet", default=False)


class FitError(ValueError):
    """The model has no Gaussian approximation: separation, collinearity or a saddle point."""


class RowError(ValueError):
    """A bad value. Its arguments are what was found, the row's position or name, and a remedy."""

    def __str__(self) -> str:
        found, row, remedy = self.args
        return f"{found} at {row if isinstance(row, str) else f'row {row}'}. {remedy}"


class ConvergenceWarning(UserWarning):
    """A fit stopped before it met its tolerance."""


def caller() -> tuple[FrameType, int]:
    """The nearest frame outside the library, and how many calls up it is."""
    frame = sys._getframe()
    level = 0
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the library the cause was found."""
    if not _QUIET.get():
        warnings.warn(message, category, stacklevel=caller()[1])


@contextmanager
def quiet() -> Iterator[None]:
    """Silence `warn` and NumPy's floating-point warnings, in this thread alone.

    `warnings.catch_warnings` swaps the process's filters, and threads restore them out of order.
    """
    token = _QUIET.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _QUIET.reset(token)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from fastapprox's '{extra}' extra. Install fastapprox[{extra}]: "
            f'in a clone, pip install ".[{extra}]".'
        ) from error
