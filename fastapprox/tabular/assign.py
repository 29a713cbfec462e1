"""A user's frame with other values in one column."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.tabular.libraries import is_instance, pandas
from fastapprox.tabular.table import Table


def assigned(frame: Any, name: str, values: Array) -> Any:
    """A shallow copy of the same kind. Declared categories stay, if they include the values."""
    table = Table(frame, "X")
    declared = table.column(name).categories()
    column = values
    labelled = declared is not None and set(values.tolist()) <= set(declared.labels)
    if isinstance(frame, Mapping | list | tuple) or is_instance(frame, "pandas", "DataFrame"):
        whole = table.select(table.names)
        if declared and labelled:
            column = pandas().Categorical(values, declared.labels, declared.ordered)
        copy = whole.copy() if isinstance(whole, dict) else whole.copy(deep=False)
        copy[list(whole)[table.names.index(name)]] = column
        return copy
    narwhals = require("narwhals.stable.v2", "frames")
    wrapped = narwhals.from_native(table.select(table.names), eager_only=True)
    items = values.tolist() if values.dtype == np.object_ else values
    kind = wrapped.schema[name] if labelled and wrapped.schema[name] == narwhals.Enum else None
    series = narwhals.new_series(name, items, kind, backend=wrapped.implementation)
    return wrapped.with_columns(series).to_native()
