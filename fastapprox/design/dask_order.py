"""Keeps the parts of a row together where Dask promises no order of rows.

After a merge, sort, group-by or shuffle, the order within a partition follows the timing of tasks,
and the partitions themselves depend on which columns are asked for. So two collections that come
from one such table agree row by row only if one computation makes both.
"""

import re
from typing import Any

import dask
import numpy as np

from fastapprox._arguments import is_dask
from fastapprox._errors import warn

# Steps of Dask's disk, peer-to-peer, task and broadcast shuffles. A persisted table has none left.
_STEP = re.compile(r"shuffle-partition|(shuffle|join)-transfer|(split|inter)-\S*(shuffle|join)-")
_RESULT = re.compile(r"(\w*shuffle|hashjoinp2p|broadcastjoin)-[0-9a-f]+")


def shuffles(value: Any) -> frozenset[str]:
    """The names of the shuffles that computing this value would run."""
    if not is_dask(value):
        return frozenset()
    names = {str(key[0] if isinstance(key, tuple) else key) for key in value.__dask_graph__()}
    steps = frozenset(filter(_STEP.search, names))
    # Results are named by what they hold; some steps get a new name each time.
    return steps and (frozenset(filter(_RESULT.fullmatch, names)) or steps)


def warn_of_lost_order(X: Any) -> None:
    """For an ``X`` whose predictions are to be set beside it."""
    if shuffles(X):
        warn(
            "X comes from a Dask merge, sort or shuffle, which may order its rows anew each time, "
            "so the predictions may not line up with it. Persist X first, or use "
            "X.map_partitions(lambda part: part.assign(p=post.predict(part)))."
        )


def is_per_row(value: Any) -> bool:
    """Whether it is a collection of values, in memory or in Dask, and no single one."""
    if is_dask(value):
        return np.ndim(getattr(value, "_meta", ())) > 0 and hasattr(type(value), "npartitions")
    return value is not None and not np.isscalar(value) and getattr(value, "ndim", 1) > 0


def _persisted(collections: list[Any]) -> list[Any]:
    """From one unoptimised graph: the optimiser may give each collection a shuffle of its own."""
    pieces = [
        each.to_delayed(optimize_graph=False) if hasattr(each, "to_dask_array") else each
        for each in collections
    ]
    kept = list(dask.persist(*pieces, optimize_graph=False))
    for i, original in enumerate(collections):
        if isinstance(kept[i], list):
            rebuild, state = original.__dask_postpersist__()
            kept[i] = rebuild({part.key: part.dask[part.key] for part in kept[i]}, *state)
    return kept


def in_step(arguments: dict[str, Any]) -> dict[str, Any]:
    """These arguments, with those that come from one shuffle computed together and kept."""
    sources = {name: shuffles(value) for name, value in arguments.items() if is_per_row(value)}
    shuffled = [name for name, found in sources.items() if found]
    if not shuffled or len(sources) == 1:
        return arguments
    if apart := [name for name in sources if sources[name] != sources[shuffled[0]]]:
        raise ValueError(
            f"{shuffled[0]} comes from a Dask merge, sort or shuffle, which may order its rows "
            f"anew each time, and {apart[0]} does not come from the same computation. Their rows "
            "may not correspond. Persist the whole table, or write it to Parquet, and take both "
            "from that."
        )
    kept = _persisted([arguments[name] for name in shuffled])
    return arguments | dict(zip(shuffled, kept, strict=True))
