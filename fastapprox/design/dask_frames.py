"""A Dask data frame as a table, whose partitions are read where they lie."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.dataframe.dispatch import concat
from dask.task_spec import DataNode, Task, TaskRef

from fastapprox._types import Array, PerRow
from fastapprox.design import dask_arrays, dask_order
from fastapprox.design.dask_rows import Layer
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.tabular.encoding import Encoded, Encoding
from fastapprox.tabular.table import Table

_Rows = tuple[Any, Array]  # a pandas frame, and where its rows stand in the whole


class DaskTable(Table):
    """Holds no rows until it is `thinned`.

    Parameters
    ----------
    frame : dask.dataframe.DataFrame
    argument : str
    used : iterable of str
        The only columns to be read.
    vectors : dict
        Numbers for each row, in memory or in Dask.
    """

    in_memory = False

    def __init__(
        self, frame: Any, argument: str, used: Iterable[str], vectors: Mapping[str, Any]
    ) -> None:
        schema = frame._meta.copy()
        used = set(used)
        super().__init__(schema, argument)
        narrow = frame[[label for label in frame.columns if str(label) in used]]
        narrow, *values = dask_order.in_step({argument: narrow, **vectors}).values()
        if shuffled := dask_order.shuffles(narrow):
            narrow = narrow.persist()  # or y and the design would each get an order of their own
        self._persisted = bool(shuffled) or not all(map(_computes, (frame, narrow)))
        self._original = narrow  # whose futures keep it on a cluster
        self._parts = narrow.to_delayed()
        self._keep: Callable[[Table], Array] | None = None

        layer = Layer(self._parts[:1])
        shapes = layer.add("shape", _shape, [(TaskRef(part.key),) for part in self._parts])
        self._lengths, empty = zip(*layer.gather(shapes), strict=True)
        self._sizes = self._lengths
        # Categories that Dask does not know are joined as computing the whole frame would.
        for label, column in concat(list(empty)).items():
            schema[label] = column.reset_index(drop=True).set_axis(schema.index)
        self._hold(schema, None)
        self.vectors = dict(zip(vectors, map(self._placed, vectors, values), strict=True))

    @property
    def total(self) -> int:
        """The number of rows in all partitions."""
        return sum(self._sizes)

    def each(self, report: Callable[[Table], Any]) -> list[Any]:
        """What each partition that has rows reports."""
        layer, results = self._each_partition(report)
        return [found for (found,) in layer.gather(self._with_rows(results))]

    def where(self, keep: Callable[[Table], Array]) -> "DaskTable":
        """The rows that ``keep`` marks, which it does anew whenever they are read."""
        table = copy.copy(self)
        counts = iter(self.each(lambda part: int(keep(part).sum())))
        table._keep = keep
        table._sizes = tuple(size and next(counts) for size in self._sizes)
        return table

    def thinned(self, telling: Callable[[Table], Array]) -> "DaskTable":
        """The workers join and thin the rows in a tree, so that each level arrives once."""
        layer, results = self._each_partition(partial(_thin, telling))
        join = partial(_join, telling, self.argument)
        [(rows,)] = layer.gather([layer.sum(self._with_rows(results), join)])
        table = copy.copy(self)
        table._hold(*rows)
        return table

    def per_row(self, compute: Callable[[Table], Array]) -> PerRow:
        """A lazy array of the type that the rows held here give."""
        here = Table(self, self.argument)
        here.vectors = {name: np.zeros(len(self)) for name in self.vectors}
        example = compute(here)
        dtype = example.dtype
        return self.array(lambda part: compute(part).astype(dtype), example.shape[1:], dtype)

    def array(
        self, compute: Callable[[Table], Any], shape: tuple[int, ...], dtype: Any = np.float64
    ) -> Any:
        """A lazy array with a chunk for each partition, and ``shape`` for each row."""
        layer, results = self._each_partition(compute, np.empty((0, *shape), dtype))
        return layer.array(results, self._sizes, shape, dtype)

    def encoded(self, encoding: Encoding) -> Encoded:
        """The design, persisted if the frame is; every group level must be in ``encoding``."""
        _, unseen, offset = encoding.encode(self)
        matrix = self.array(lambda part: encoding.encode(part).matrix, (len(encoding.names),))
        if offset is not None:
            offset = self.array(lambda part: encoding.encode(part).offset, ())
        return Encoded(matrix.persist() if self._persisted else matrix, unseen, offset)

    def _hold(self, frame: Any, positions: Array | None) -> None:
        vectors = self.vectors
        super().__init__(frame, self.argument, positions)
        self.vectors = vectors

    def _placed(self, name: str, value: Any) -> Any:
        vector = dask_arrays.as_numbers(value, name)
        if vector.shape != (self.total,):
            raise ValueError(
                f"{name} has {vector.size:,} values, but {self.argument} has {self.total:,} rows."
            )
        return dask_arrays.in_chunks(vector, self._lengths)

    def _with_rows(self, results: Sequence[TaskRef]) -> list[TaskRef]:
        return [result for result, size in zip(results, self._sizes, strict=True) if size]

    def _each_partition(
        self, compute: Callable[[Table], Any], empty: Any = None
    ) -> tuple[Layer, list[TaskRef]]:
        """Tasks that give ``[compute(partition)]``, or ``[empty]`` for one without rows."""
        layer = Layer([self._parts[0], *self.vectors.values()])
        job = dask_arrays.new_name("job")
        read = partial(_read, compute, empty, self._keep, self.argument, tuple(self.vectors))
        layer.tasks[job] = DataNode(job, read)
        places = zip(self._parts, dask_arrays.starts_of(self._lengths), self._lengths, strict=True)
        calls = [
            (
                TaskRef(job),
                TaskRef(part.key),
                start,
                length,
                *[TaskRef((vector.name, i)) for vector in self.vectors.values()],
            )
            for i, (part, start, length) in enumerate(places)
        ]
        return layer, layer.add("partition", operator.call, calls)


def _computes(frame: Any) -> bool:
    """Whether it has work left to do, unlike one that is persisted."""
    return any(isinstance(task, Task) for task in frame.__dask_graph__().values())


def _shape(part: Any) -> tuple[int, Any]:
    return len(part), part.iloc[:0].copy()


def _read(
    compute: Callable[[Table], Any],
    empty: Any,
    keep: Callable[[Table], Array] | None,
    argument: str,
    names: Sequence[str],
    part: Any,
    start: int,
    length: int,
    *vectors: Array,
) -> list[Any]:
    if len(part) != length:
        raise ValueError(
            f"{argument}'s partition from row {start} had {length} rows, and now has {len(part)}. "
            f"If it changes from one computation to the next, persist {argument}."
        )
    table = Table(part, argument, np.arange(start, start + length))
    table.vectors = dict(zip(names, vectors, strict=True))
    table = table.where(keep) if keep and length else table
    with using_threads(1):  # Dask's threads are the parallelism
        return [compute(table) if len(table) else empty]


def _thin(telling: Callable[[Table], Array], table: Table) -> _Rows:
    thin = table.take(np.unique(telling(table)))
    return thin.select(thin.names), thin.positions()


def _join(telling: Callable[[Table], Array], argument: str, *results: list[_Rows]) -> list[_Rows]:
    frames, positions = zip(*(rows for (rows,) in results), strict=True)
    return [_thin(telling, Table(concat(list(frames)), argument, np.concatenate(positions)))]
