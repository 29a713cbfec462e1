"""The libraries that make frames, none of which is imported before it is needed."""

import sys
from types import ModuleType

from fastapprox._errors import require


def pandas() -> ModuleType:
    """The pandas module, whose hashing and tests for missing values serve every kind of frame."""
    return sys.modules.get("pandas") or require("pandas", "frames")


def is_instance(X: object, library: str, *classes: str) -> bool:
    """A library that is not loaded cannot have made ``X``."""
    module = sys.modules.get(library)
    for name in classes:  # noqa: SIM110, since a generator would cost more than the test
        if isinstance(X, getattr(module, name, ())):
            return True
    return False
