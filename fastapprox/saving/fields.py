"""The grammar of a saved header: how each kind of field is written, and checked as it is read.

Reading raises ValueError, KeyError or TypeError for whatever does not fit. Kernels trust the shapes
they are given, so nothing may reach them unchecked.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastapprox._types import Array

_LONG = 2**14  # entries
_MOST_LEVELS = 2**16  # whose codes take two bytes
_LONGEST = 2**26  # which bounds what a small file can make a reader allocate


class Unsavable(Exception):
    """The format has no place for ``args[0]``."""


@dataclass
class Store:
    """The arrays of one file, and the records that its header may hold."""

    records: Mapping[str, "Record"]
    arrays: dict[str, Array] = field(default_factory=dict)
    # By id, with the object to keep that id taken. A prior is held twice and stored once.
    written: dict[int, tuple[object, Any]] = field(default_factory=dict)
    # Long vectors by content. Rows that a form holds and that an update needs are stored once.
    names: dict[tuple[str, bytes], str] = field(default_factory=dict)

    def add(self, array: Array) -> str:
        """The name of a member that holds it."""
        name = f"a{len(self.arrays)}"
        if array.ndim == 1 and len(array) >= _LONG:
            digest = hashlib.sha256(np.ascontiguousarray(array).data).digest()
            name = self.names.setdefault((array.dtype.str, digest), name)
        self.arrays[name] = array
        return name


class Field(ABC):
    """One kind of value."""

    @abstractmethod
    def write(self, value: Any, store: Store) -> Any:
        """The JSON that stands for ``value``."""

    @abstractmethod
    def read(self, node: Any, store: Store) -> Any:
        """The value for which ``node`` stands."""

    def read_from(self, parent: dict[str, Any], key: str, store: Store) -> Any:
        """The value of a record's field."""
        return self.read(parent[key], store)


def _expect(node: Any, *kinds: type) -> Any:
    if type(node) not in kinds:
        raise TypeError(f"it has {node!r:.40} where a {kinds[0].__name__} belongs")
    return node


@dataclass(frozen=True)
class Plain(Field):
    """A string, an integer or a boolean; if there are ``choices``, one of them."""

    kind: type
    choices: tuple[str, ...] = ()

    def write(self, value: Any, store: Store) -> Any:
        """As Python's own type, not NumPy's."""
        return self.kind(value)

    def read(self, node: Any, store: Store) -> Any:
        """Itself."""
        if self.choices and node not in self.choices:
            raise ValueError(f"it has {node!r:.40} where one of {self.choices} belongs")
        return _expect(node, self.kind)


class Real(Field):
    """A float. JSON lacks "nan", "inf" and "-inf", so those are strings."""

    def write(self, value: Any, store: Store) -> Any:
        """With every digit."""
        return float(value) if math.isfinite(value) else str(float(value))

    def read(self, node: Any, store: Store) -> Any:
        """The float."""
        return float(_expect(node, float, int, str))


@dataclass(frozen=True)
class Numbers(Field):
    """An array, for which the header holds a member's name. A dtype of None keeps its own.

    A long vector that is mostly one value, as for hashed columns, is held by its other entries.
    One with few distinct values, as for counts of words, is held by those and their codes.
    """

    ndim: tuple[int, ...]
    dtype: type | None = np.float64

    def write(self, value: Any, store: Store) -> Any:
        """Add it to the store, without a copy."""
        array = np.asarray(value, self.dtype)
        if not (array.ndim == 1 and _LONG <= len(array) <= _LONGEST and self.dtype):
            return store.add(array)
        usual = np.sort(array[:: len(array) // 101])[50]
        positions = np.flatnonzero(array != usual)
        if len(positions) * (4 + array.itemsize) < array.nbytes / 2:
            return {
                "length": len(array),
                "usual": REAL.write(usual, store),
                "positions": store.add(positions.astype(np.int32)),
                "values": self.write(array[positions], store),
            }
        levels = np.unique(array)
        if array.itemsize > 2 and len(levels) <= min(_MOST_LEVELS, len(array) / 4):
            codes = np.searchsorted(levels, array).astype(np.min_scalar_type(len(levels) - 1))
            return {"levels": store.add(levels), "codes": store.add(codes)}
        return store.add(array)

    def _filled(self, node: dict[str, Any], store: Store) -> Array:
        length = _expect(node["length"], int)
        positions = Numbers((1,), np.int32).read(node["positions"], store)
        values = Numbers((1,), self.dtype).read(node["values"], store)
        inside = bool(((positions >= 0) & (positions < length)).all())
        if not (length <= _LONGEST and inside and len(values) == len(positions)):
            raise ValueError("the parts of a long vector do not fit together")
        array = np.full(length, REAL.read(node["usual"], store), values.dtype)
        array[positions] = values
        return array

    def _decoded(self, node: dict[str, Any], store: Store) -> Array:
        levels = store.arrays[_expect(node["levels"], str)]
        codes = store.arrays[_expect(node["codes"], str)]
        if levels.ndim != 1 or codes.dtype.kind != "u" or codes.max(initial=0) >= len(levels):
            raise ValueError("the parts of a long vector do not fit together")
        return levels[codes]

    def read(self, node: Any, store: Store) -> Any:
        """The member, in this machine's byte order."""
        if not isinstance(node, dict):
            array = store.arrays[_expect(node, str)]
        elif "codes" in node:
            array = self._decoded(node, store)
        else:
            array = self._filled(node, store)
        if array.ndim not in self.ndim:
            raise ValueError(f"its array {node} has {array.ndim} axes, not {self.ndim[0]}")
        return (
            array if self.dtype is None else array.astype(self.dtype, casting="equiv", copy=False)
        )


@dataclass(frozen=True)
class Maybe(Field):
    """A value or None."""

    item: Field

    def write(self, value: Any, store: Store) -> Any:
        """None as null."""
        return None if value is None else self.item.write(value, store)

    def read(self, node: Any, store: Store) -> Any:
        """Null as None."""
        return None if node is None else self.item.read(node, store)


@dataclass(frozen=True)
class Added(Field):
    """A field that a record gained after version 1, and what its absence means."""

    item: Field
    default: Any = None

    def write(self, value: Any, store: Store) -> Any:
        """As the item does."""
        return self.item.write(value, store)

    def read(self, node: Any, store: Store) -> Any:
        """As the item does."""
        return self.item.read(node, store)

    def read_from(self, parent: dict[str, Any], key: str, store: Store) -> Any:
        """The default, if the file is older than the field."""
        return self.read(parent[key], store) if key in parent else self.default


@dataclass(frozen=True)
class Many(Field):
    """A sequence of one kind."""

    item: Field

    def write(self, value: Any, store: Store) -> Any:
        """A list."""
        return [self.item.write(item, store) for item in value]

    def read(self, node: Any, store: Store) -> Any:
        """A tuple."""
        return tuple(self.item.read(item, store) for item in _expect(node, list))


@dataclass(frozen=True)
class Keyed(Field):
    """An ordered mapping from strings to values of one kind."""

    item: Field

    def write(self, value: Any, store: Store) -> Any:
        """An object."""
        return {key: self.item.write(item, store) for key, item in value.items()}

    def read(self, node: Any, store: Store) -> Any:
        """A dict."""
        return {key: self.item.read(item, store) for key, item in _expect(node, dict).items()}


class OneOf(Field):
    """A record with one of these tags."""

    def __init__(self, *tags: str) -> None:
        self.tags = tags

    def write(self, value: Any, store: Store) -> Any:
        """An object with the tag under "type"."""
        if id(value) not in store.written:
            tag = next((t for t in self.tags if isinstance(value, store.records[t].kind)), None)
            if tag is None:
                raise Unsavable(value)
            record = store.records[tag]
            parts = record.split(value)
            node = {key: kind.write(parts[key], store) for key, kind in record.fields.items()}
            store.written[id(value)] = value, {"type": tag, **node}
        return store.written[id(value)][1]

    def read(self, node: Any, store: Store) -> Any:
        """What the tag's record builds from the fields."""
        tag = Plain(str, self.tags).read(_expect(node, dict)["type"], store)
        record = store.records[tag]
        value = record.build(
            **{k: kind.read_from(node, k, store) for k, kind in record.fields.items()}
        )
        if not record.sound(value):
            raise ValueError(f"the parts of its {tag!r} do not fit together")
        return value


class Literal(OneOf):
    """A label or a formula's constant: a JSON value, or a record for what JSON cannot say."""

    def write(self, value: Any, store: Store) -> Any:
        """Itself where possible."""
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is list:
            return [self.write(item, store) for item in value]
        if isinstance(value, str | int | None) or (type(value) is float and math.isfinite(value)):
            return value
        return super().write(value, store)

    def read(self, node: Any, store: Store) -> Any:
        """The value."""
        if isinstance(node, list):
            return [self.read(item, store) for item in node]
        return super().read(node, store) if isinstance(node, dict) else node


@dataclass(frozen=True)
class Record:
    """How one kind of object is stored.

    Attributes
    ----------
    kind : type
        The class that plays this part today. Its name is not stored.
    fields : dict
        The stored names, which never change.
    join, parts : callable, optional
        From the fields to the object and back, where they are not its arguments and attributes.
    sound : callable
        Whether the parts of an object that was read agree.
    """

    kind: type
    fields: Mapping[str, Field]
    join: Callable[..., Any] | None = None
    parts: Callable[[Any], Mapping[str, Any]] | None = None
    sound: Callable[[Any], Any] = lambda value: True

    def split(self, value: Any) -> Mapping[str, Any]:
        """Each field's value."""
        given = self.parts(value) if self.parts else {}
        return {key: given[key] if key in given else getattr(value, key) for key in self.fields}

    def build(self, **fields: Any) -> Any:
        """The object."""
        return (self.join or self.kind)(**fields)


TEXT = Plain(str)
INTEGER = Plain(int)
FLAG = Plain(bool)
REAL = Real()
TEXTS = Many(TEXT)
VECTOR = Numbers((1,))
MATRIX = Numbers((2,))
