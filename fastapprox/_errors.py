"""The library's own exception and warning, and the import of optional dependencies."""

import importlib
import os
import sys
import warnings
from types import FrameType, ModuleType

_PACKAGE = os.path.dirname(__file__) + os.sep


class FitError(ValueError):
    """The model has no Gaussian approximation: separation, collinearity or a saddle point."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it met its tolerance."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the library the cause was found."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from fastapprox's '{extra}' extra. Install fastapprox[{extra}]: "
            f'in a clone, pip install ".[{extra}]".'
        ) from error
