"""Dataclasses that the type checker keeps from changing.

``frozen=True`` does that at run time, and so sets each field by a call. That makes an instance
four times as slow to build, and a small fit builds over a hundred fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """In place of ``dataclass(frozen=True)``, for private classes. Subclasses must use it too."""
    return dataclass(eq=eq, unsafe_hash=eq, kw_only=kw_only)
