"""What a formula computes from columns, held as data and run by a small interpreter.

`Column`, `Constant` and `Call` can reach only the functions listed here, so they are safe to read
from a file. `Python` holds anything else, and is never saved.
"""

import importlib
from abc import abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from fastapprox._arguments import check_size, listing
from fastapprox._cached import cached
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.tabular.clocks import Clock
from fastapprox.tabular.column_data import Categories
from fastapprox.tabular.elementwise import ARITHMETIC, ELEMENTWISE, apply, floats, floats_if_exact
from fastapprox.tabular.gaps import Need, Needs
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table

# Formulaic's transforms that learn something from the training rows.
STATEFUL = frozenset({"center", "scale", "standardize", "poly", "bs", "cr", "cc"})
FUNCTIONS = ELEMENTWISE | STATEFUL
_MOST_BASIS = 64  # columns of a basis that are granted for any number of rows


@cache
def transforms() -> dict[str, Any]:
    """The names that every formula knows. Formulaic's own exp10 is the tenth power."""
    return {**require("formulaic.transforms", "formula").TRANSFORMS, "exp10": exp10}


def exp10(x: Any) -> Any:
    """Ten to the power ``x``."""
    return 10.0**x


class Expression:
    """A value for each row of a frame. It is no `ABC`, which would slow down `isinstance`."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @abstractmethod
    def evaluate(self, table: Table) -> Any:
        """An array with a row for each of the table's, or a dict of named columns."""

    @cached
    def needs(self) -> Needs:
        """The columns whose gaps make a row missing: ``NaN > 15`` must not pass for False."""
        return tuple(map(Need.of, dict.fromkeys(self.columns)))

    def categories(self, table: Table) -> Categories | None:
        """None unless the values are declared categorical."""
        return None


@dataclass(frozen=True)
class Column(Expression):
    """A column of the frame."""

    name: str

    @property
    def columns(self) -> tuple[str, ...]:
        """The column itself."""
        return (self.name,)

    def evaluate(self, table: Table) -> Any:
        """Read it."""
        return table.values(self.name)

    def categories(self, table: Table) -> Categories | None:
        """As the frame declares them."""
        return table.column(self.name).categories()


@dataclass(frozen=True)
class Constant(Expression):
    """A JSON value."""

    value: Any

    @property
    def columns(self) -> tuple[str, ...]:
        """None."""
        return ()

    def evaluate(self, table: Table) -> Any:
        """The value."""
        return self.value


@dataclass(frozen=True)
class Call(Expression):
    """One of `FUNCTIONS`. The first evaluation, on the training rows, fills ``state``."""

    function: str
    arguments: tuple[Expression, ...]
    options: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"{self.function!r} is not a function that formulas can store")

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of its arguments."""
        return tuple(name for argument in self.arguments for name in argument.columns)

    @cached
    def needs(self) -> Needs:
        """Those of its arguments."""
        return tuple(dict.fromkeys(need for argument in self.arguments for need in argument.needs))

    def evaluate(self, table: Table) -> Any:
        """Apply the function."""
        result = self._compute(table)
        return floats_if_exact(result) if self.function in ARITHMETIC else result

    def _compute(self, table: Table) -> Any:
        """Integers stay integers between calls."""
        values = [
            argument._compute(table) if isinstance(argument, Call) else argument.evaluate(table)
            for argument in self.arguments
        ]
        if self.function in STATEFUL:
            averages = not self.state and self.function in ("center", "scale", "standardize")
            x = learnable(values[0], table) if averages else floats(values[0])
            return self._transform(x, values[1:])
        return apply(self.function, values, self.options.get("order"))

    def _transform(self, x: Any, arguments: list[Any]) -> Any:
        if "center" in self.state:  # center, scale or standardize, too simple to be worth a call
            shift = self.state["center"]
            scale = self.state["scale"]
            return (x - (0 if shift is None else shift)) / (1 if scale is None else scale)
        if not self.state and self.function in ("poly", "bs", "cr", "cc"):
            sizes = [*arguments[:1], self.options.get("df"), self.options.get("degree")]
            size = max((size for size in sizes if isinstance(size, int)), default=1)
            if size > _MOST_BASIS:
                check_size((max(len(x), size), size), "it", "Ask for fewer columns.")
        transform = transforms()[self.function]
        state = deepcopy(self.state)
        if state.get("constraints") is not None:  # the one entry that cannot stay a list
            state["constraints"] = np.array(state["constraints"])
        result = transform(x, *arguments, **self.options, _state=state)
        if not self.state:
            self.state.update(as_json(state))
        return result


@dataclass(frozen=True)
class Python(Expression):
    """Any other expression, which formulaic evaluates on pandas Series.

    Attributes
    ----------
    source : str
    variables : dict
        The column for which each of its variables stands.
    scope, modules : dict
        What its other names meant to the caller. Modules go by name, so that it pickles.
    indispensable : tuple of Need
        Its `needs`: not the columns whose gaps it fills or tests for.
    declared : dict
        The categories of its columns in training, which later frames may lack or order otherwise.
    clocks : dict
        Likewise of its other columns of times.
    state : dict
        What formulaic's transforms learned from the training rows.
    """

    source: str
    variables: dict[str, str]
    scope: dict[str, Any]
    modules: dict[str, str]
    indispensable: Needs
    declared: dict[str, Categories]
    clocks: dict[str, Clock]
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that its variables stand for."""
        return tuple(self.variables.values())

    @cached
    def needs(self) -> Needs:
        """Those whose gaps it does not deal with."""
        return self.indispensable

    def evaluate(self, table: Table) -> Any:
        """Run it."""
        result = self._run(table)
        return dict(result.items()) if isinstance(result, pandas().DataFrame) else result

    def categories(self, table: Table) -> Categories | None:
        """Those of a categorical result, such as ``pandas.cut`` or formulaic's ``hashed`` gives."""
        result = self._run(table)
        if hasattr(getattr(result, "dtype", None), "categories"):
            return Categories(list(result.dtype.categories), bool(result.dtype.ordered))
        metadata = getattr(result, "__formulaic_metadata__", None)
        return Categories([]) if metadata and metadata.kind.value == "categorical" else None

    def _run(self, table: Table) -> Any:
        names = {
            **transforms(),
            **{alias: importlib.import_module(name) for alias, name in self.modules.items()},
            **self.scope,
            **{variable: self._series(name, table) for variable, name in self.variables.items()},
        }
        evaluate = require("formulaic.utils.stateful_transforms", "formula").stateful_eval
        return evaluate(self.source, names, None, self.state, None)

    def _series(self, name: str, table: Table) -> Any:
        pd = pandas()
        series = table.series(name)
        if name in self.clocks:
            return self.clocks[name].applied(series)
        if name not in self.declared:
            small = series.dtype.kind in "iu" and series.dtype.itemsize < 8  # which would overflow
            return series.astype("Int64" if series.hasnans else np.int64) if small else series
        labels, ordered = self.declared[name]
        values = series.astype(object)
        new = values[values.notna() & ~values.isin(labels)].unique().tolist()
        if new and ordered:
            raise ValueError(f"{new[0]!r} is not among the ordered levels {listing(labels)}")
        return values.astype(pd.CategoricalDtype([*labels, *new], ordered))


def learnable(values: Any, table: Table) -> Array:
    """Floats for a transform to learn from. One that is not finite would spoil every row."""
    x = floats(values)
    if len(bad := np.argwhere(~np.isfinite(x))):
        place = table.row(bad[0, 0])
        raise ValueError(f"its argument is not finite in {place}. Correct or drop that row.")
    return x


def as_json(value: Any) -> Any:
    """A constant or a transform's state as JSON values; TypeError if it is something else."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        if value and all(isinstance(key, int) for key in value):  # poly's, by degree
            return [as_json(value[key]) for key in range(len(value))]
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r} is not a JSON value")
