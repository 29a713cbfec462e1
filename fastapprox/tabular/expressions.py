"""What a formula computes from columns, held as data and run by a small interpreter.

`Column`, `Constant` and `Call` can reach only the functions listed here, so they are safe to read
from a file. `Python` holds anything else, and is never saved.
"""

import importlib
from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastapprox._errors import require
from fastapprox.tabular.readers import Categories, pandas
from fastapprox.tabular.table import Table, tidy

# NumPy functions that treat each row alone.
ARITHMETIC = frozenset(
    {"add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "negative"}
    | {"abs", "sign", "square", "sqrt", "cbrt", "floor", "ceil", "minimum", "maximum", "clip"}
    | {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p"}
    | {"sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh"}
    | {"logical_and", "logical_or", "logical_not"}
)
COMPARISONS = frozenset(
    {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isin"}
)
# Formulaic's transforms that learn something from the training rows.
STATEFUL = frozenset({"center", "scale", "standardize", "poly", "bs", "cr", "cc"})
FUNCTIONS = ARITHMETIC | COMPARISONS | STATEFUL | {"where"}


class Expression(ABC):
    """A value for each row of a frame."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @abstractmethod
    def evaluate(self, table: Table) -> Any:
        """An array with a row for each of the table's, or a dict of named columns."""

    @property
    def complete_columns(self) -> tuple[str, ...]:
        """The columns whose gaps make a row missing: ``NaN > 15`` must not pass for False."""
        return self.columns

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
        return table.categories(self.name)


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

    def evaluate(self, table: Table) -> Any:
        """Apply the function."""
        values = [argument.evaluate(table) for argument in self.arguments]
        if self.function in STATEFUL:
            return self._transform(_floats(values[0]), values[1:])
        function = getattr(np, self.function)
        if len(values) > getattr(function, "nin", 3):  # NumPy would write into the next one
            raise TypeError(f"{self.function} was given too many arguments")
        if self.function.startswith("logical_") and not all(
            np.isin(v, (0, 1)).all() for v in values
        ):
            raise TypeError("&, | and ~ join conditions, each in its own brackets")
        if self.function in ARITHMETIC:
            # In floats, since small integers overflow and booleans add up to True.
            values = [None if value is None else _floats(value) for value in values]
        elif self.function in COMPARISONS and len({_is_text(value) for value in values}) > 1:
            raise TypeError("it compares text with numbers or dates")
        return function(*values)

    def _transform(self, x: Any, arguments: list[Any]) -> Any:
        transform = require("formulaic.transforms", "formula").TRANSFORMS[self.function]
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
    fills_gaps : bool
        Whether it deals with missing values itself, as ``x.fillna(0)`` does.
    state : dict
        What formulaic's transforms learned from the training rows.
    """

    source: str
    variables: dict[str, str]
    scope: dict[str, Any]
    modules: dict[str, str]
    fills_gaps: bool
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that its variables stand for."""
        return tuple(self.variables.values())

    @property
    def complete_columns(self) -> tuple[str, ...]:
        """All of them, unless it fills gaps."""
        return () if self.fills_gaps else self.columns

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
            **require("formulaic.transforms", "formula").TRANSFORMS,
            **{alias: importlib.import_module(name) for alias, name in self.modules.items()},
            **self.scope,
            **{variable: table.series(name) for variable, name in self.variables.items()},
        }
        evaluate = require("formulaic.utils.stateful_transforms", "formula").stateful_eval
        return evaluate(self.source, names, None, self.state, None)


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


def _is_text(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "OU"


def _floats(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind == "O":
        array = tidy(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it needs numbers, and was given {array.ravel()[:1].tolist()}")
    return array.astype(np.float64, copy=False)
