"""Fields of a result that are computed only if someone reads them.

A small fit takes less time than it would to make all that a posterior can tell.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_REQUIRED: Any = object()


class Later(Generic[T_co]):
    """``function(*arguments)``, found on the first call. A pickle or a copy has the value alone.

    Until then it keeps the arguments alive, so in a result they must hold no training rows.
    """

    __slots__ = ("_recipe", "_value")
    _value: T_co

    def __init__(self, function: Callable[..., T_co], *arguments: Any) -> None:
        self._recipe: tuple[Callable[..., T_co], tuple[Any, ...]] | None = function, arguments

    def __call__(self) -> T_co:
        """The value. Arguments that are themselves `Later` are computed first."""
        if recipe := self._recipe:
            function, arguments = recipe
            self._value = function(*map(value_of, arguments))
            self._recipe = None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return value_of, (self(),)


def value_of(given: "T | Later[T]") -> T:
    """``given`` itself, unless it is yet to be computed."""
    return given() if isinstance(given, Later) else given


class on_use(Generic[T]):
    """A field of a dataclass that may be given as a `Later`, and reads as its value."""

    def __init__(self, default: T = _REQUIRED) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is not None:
            given = instance.__dict__[self._name]
            return given() if type(given) is Later else given
        if self._default is _REQUIRED:
            raise AttributeError(self._name)  # which tells `dataclass` that there is no default
        return self._default

    def __set__(self, instance: object, value: T | Later[T]) -> None:
        instance.__dict__[self._name] = value


def unread(record: object, field: str) -> Any:
    """A field as it was given, to pass on without computing it."""
    return record.__dict__[field]


def changed(record: T, **fields: Any) -> T:
    """As `dataclasses.replace`, which would compute every field, and takes ten times as long.

    The record must derive nothing from its fields.
    """
    copy = object.__new__(type(record))
    state = record.__dict__ | fields
    assert len(state) == len(record.__dict__), fields.keys()
    object.__setattr__(copy, "__dict__", state)
    return copy
