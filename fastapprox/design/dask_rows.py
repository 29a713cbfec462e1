"""Rows in a Dask array. A pass is one serial task for each block, and a tree of sums.

Each pass is written as one layer of tasks: through `dask.delayed`, building the graph would take
longer than the kernels do.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from fastapprox._arguments import is_sparse
from fastapprox._types import Array, PerRow
from fastapprox.design import dask_arrays
from fastapprox.design.blocks import Block, read_block
from fastapprox.design.dask_arrays import new_name
from fastapprox.design.local import LocalRows, first_non_finite
from fastapprox.design.rows import Pass, Rows, Sums
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads

_FAN_IN = 8
_WITNESSES = 16  # rows of each block that show whether it has changed since the first pass


@dataclass(frozen=True)
class _Job:
    """What the tasks of a pass share. The graph holds it once, so it goes to a worker once."""

    run: Callable[..., Any]  # takes the block, its first row, its length and its vectors
    width: int
    centre: Array | None
    far: Array | None


def _run(job: _Job, start: int, size: int, chunks: Sequence[Any], *vectors: Any) -> Any:
    block = dask_arrays.read_chunks(chunks, start, (size, job.width)) if chunks else None
    if block and job.centre is not None and job.far is not None:
        block = block.centred(job.centre, job.far)[0]
    parts = [v if v is None else frozen(np.ascontiguousarray(v)) for v in vectors]
    with using_threads(1):  # Dask's threads are the parallelism
        return job.run(block, start, size, *parts)


def _witness(block: Block, start: int, size: int) -> Array:
    """A random mixture of a few rows, and the size of its terms."""
    rng = np.random.default_rng(start)
    rows = block.ready(rng.integers(size, size=_WITNESSES)).matrix()
    shares = rng.random(_WITNESSES)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array([shares @ rows, shares @ abs(rows)])


def _scan(work: Pass, block: Any, start: int, size: int, *vectors: Any) -> Any:
    out = None if work.per_row is None else np.empty((size, *work.per_row))
    total = work.over(block, 0, size, vectors, out)
    sums = Sums([total, _witness(block, start, size) if block else 0.0])
    return sums if out is None else (sums, out)


def _add(first: Any, *others: Any) -> Any:
    total = copy.deepcopy(first)  # a task must not change its inputs: it may be run again
    with np.errstate(over="ignore", invalid="ignore"):  # as within a kernel: callers check
        for other in others:
            total += other
    return total


class Layer:
    """The tasks of one pass, on top of the collections that they read."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.tasks: dict[Any, Any] = {}
        self._name = new_name("pass")
        self._sources = sources

    def add(self, what: str, function: Callable[..., Any], calls: Any) -> list[TaskRef]:
        """A task for each tuple of arguments in ``calls``."""
        name = new_name(what)
        new = {(name, i): Task((name, i), function, *call) for i, call in enumerate(calls)}
        self.tasks.update(new)
        return [TaskRef(key) for key in new]

    def sum(self, terms: list[TaskRef], add: Callable[..., Any] = _add) -> TaskRef:
        """Their total, in an order that no scheduling changes."""
        while len(terms) > 1:
            groups = [terms[i : i + _FAN_IN] for i in range(0, len(terms), _FAN_IN)]
            terms = self.add("sum", add, groups)
        return terms[0]

    def array(
        self,
        results: list[TaskRef],
        sizes: tuple[int, ...],
        shape: tuple[int, ...],
        dtype: Any = float,
    ) -> Any:
        """The array whose chunks are these results' last items, with ``shape`` for each row."""
        name = new_name("rows")
        rest = (0,) * len(shape)
        layer: dict[Any, Task] = {
            (name, i, *rest): Task((name, i, *rest), operator.getitem, result, -1)
            for i, result in enumerate(results)
        }
        graph = HighLevelGraph.from_collections(name, layer, [self.value(results[0])])
        return da.Array(graph, name, (sizes, *zip(shape)), meta=np.empty((0, *rest), dtype))

    def gather(self, results: list[TaskRef]) -> list[Any]:
        """Compute these results, and bring them here."""
        (listed,) = self.add("gather", list, [(List(*results),)])
        return self.value(listed).compute(optimize_graph=False)

    def value(self, result: TaskRef) -> Any:
        """One task's result."""
        graph = HighLevelGraph.from_collections(self._name, self.tasks, self._sources)
        return Delayed(result.key, graph, layer=self._name)


class DaskRows(Rows):
    """Runs on the active `distributed.Client`, or else on Dask's default scheduler."""

    in_memory = False

    def __init__(self, X: Any) -> None:
        # Optimising drops the futures of a persisted array, without which a cluster frees it.
        self._X = self._original = X
        sizes = X.chunks[0]
        self._blocks = [i for i, size in enumerate(sizes) if size]
        self._sizes = tuple(int(sizes[i]) for i in self._blocks)
        self._centring: tuple[Array | None, Array | None] = None, None
        self._first_witness: Array | None = None
        self.n, self.d = map(int, X.shape)
        # The first pass corrects these two: an array's metadata may not tell its blocks' type.
        self.entries = self.n * self.d
        self.sparse = False

    @classmethod
    def read(cls, X: Any) -> "DaskRows":
        """Rows over a Dask array or numeric Dask data frame."""
        rows = cls(dask_arrays.as_dask_matrix(X))
        (rows._X,) = dask.optimize(rows._original)  # once, and not in every pass
        return rows

    @property
    def declares_sparse(self) -> bool:
        """By the array's metadata."""
        return is_sparse(self._original._meta)

    def _each_block(
        self, run: Callable[..., Any], vectors: Sequence[Any], reads: bool = True
    ) -> tuple[Layer, list[TaskRef]]:
        """Tasks that call ``run(block, first_row, size, *vectors)``."""
        X = self._X
        job = new_name("job")
        layer = Layer([v for v in (X if reads else None, *vectors) if v is not None])
        layer.tasks[job] = DataNode(job, _Job(run, self.d, *self._centring))
        columns = range(X.numblocks[1] * reads)
        starts = dask_arrays.starts_of(self._sizes)
        calls = [
            (
                TaskRef(job),
                starts[i],
                self._sizes[i],
                List(*[TaskRef((X.name, block, j)) for j in columns]),
                *[v if v is None else TaskRef((v.name, i, *[0] * (v.ndim - 1))) for v in vectors],
            )
            for i, block in enumerate(self._blocks)
        ]
        return layer, layer.add("block", _run, calls)

    def scan(self, work: Pass, *vectors: PerRow | None) -> tuple[Any, PerRow]:
        """Make one pass. Only the total comes back; per-row values stay on the workers."""
        layer, results = self._each_block(functools.partial(_scan, work), vectors, work.reads)
        if work.per_row is None:
            lazy = layer.value(layer.sum(results))
            kept = None
        else:
            summed = layer.sum(layer.add("total", operator.getitem, [(r, 0) for r in results]))
            kept = layer.array(results, self._sizes, work.per_row)
            lazy, kept = dask.persist(layer.value(summed), kept, optimize_graph=False)
        total, witness = lazy.compute(optimize_graph=False)
        if work.reads:
            self._check_unchanged(witness)
        return total, kept

    def _check_unchanged(self, witness: Array) -> None:
        """Rows are paired with ``y`` by position, so a block that is made anew must not differ."""
        first = self._first_witness = (
            witness if self._first_witness is None else self._first_witness
        )
        with np.errstate(invalid="ignore"):
            if (abs(witness[0] - first[0]) > 1e-6 * first[1]).any():
                raise ValueError(
                    "X's rows differ from one pass to the next, as they do after a random step or "
                    "a change to the files, so they no longer match y. Persist the whole table, or "
                    "write it to Parquet, and take X and y from that."
                )

    def centred(self, intercept: bool, centre: Array | None, far: Array | None) -> "DaskRows":
        """The design with or without an intercept; ``far`` marks means that dwarf the spread."""
        rows = copy.copy(self)
        rows.intercept = intercept
        rows.shift = None
        rows._centring = (centre, far)
        if self.sparse and centre is not None and far is not None:
            # Dense blocks among sparse ones must leave the same remainder as those do.
            rows.shift = np.where(far, 0.0, centre)
            rows._centring = centre - rows.shift, far
            if far.any():  # whose stored values now differ
                rows._first_witness = None
        return rows

    def adopt(self, value: Any) -> PerRow:
        """A Dask collection as an array, persisted, since checks read it several times."""
        return dask_arrays.as_dask_vector(value)

    def filled(self, value: Any) -> PerRow:
        """A scalar for every row, which no one machine need hold."""
        return da.full(self.n, value, chunks=(self._sizes or (0,),))

    def place(self, vector: PerRow) -> PerRow:
        """A vector as float64, persisted in the chunks of ``X``."""
        return dask_arrays.in_chunks(vector, self._sizes).persist()

    def on_sample(self, pick: Callable[..., Any], use: Callable[..., Any], *vectors: Any) -> Any:
        """Gather the rows that ``pick`` chooses on one worker, and run ``use`` there."""
        centre, far = self._centring
        intercept = self.intercept
        shift = self.shift

        def choose(block: Block, start: int, _: int, *parts: Any) -> tuple[Any, ...]:
            chosen, factors = pick(start, *parts)
            picked = [part if part is None else part[chosen] for part in parts]
            return block.ready(chosen).matrix(), factors, *picked

        def gather(*samples: tuple[Any, ...]) -> Any:
            matrices, *parts = zip(*samples, strict=True)
            block = read_block(dask_arrays.joined(matrices, 0))
            if centre is not None and far is not None:
                block = block.centred(centre, far)[0]
            whole = [v[0] if v[0] is None else frozen(np.concatenate(v)) for v in parts]
            return use(LocalRows(block, intercept, shift), *whole)

        layer, samples = self.centred(False, None, None)._each_block(choose, vectors)
        return layer.value(*layer.add("sample", gather, [samples])).compute(optimize_graph=False)

    def rebuilt(
        self,
        build: Callable[..., Any],
        count: Callable[..., int],
        width: int,
        reads: bool,
        *vectors: Any,
    ) -> Any:
        """The lazy array of the rows that ``build`` makes from each block."""
        layer, counts = self._each_block(
            lambda _, first, __, *v: [count(first, *v)], vectors, False
        )
        sizes = layer.value(layer.sum(counts)).compute(optimize_graph=False)
        # The result may outlive these rows, so its own graph must hold any futures.
        unoptimised = copy.copy(self)
        unoptimised._X = self._original
        layer, parts = unoptimised._each_block(
            lambda own, first, _, *v: [build(own, first, *v)], vectors, reads
        )
        return layer.array(parts, tuple(sizes), (width,))

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row in the whole data, column and value of the first NaN or infinity."""
        layer, found = self.centred(False, None, None)._each_block(
            lambda block, start, _: first_non_finite(block, start), ()
        )
        (first,) = layer.add("first", lambda *places: next(filter(None, places), None), [found])
        return layer.value(first).compute(optimize_graph=False)


def map_rows(compute: Callable[..., Array], shape: tuple[int, ...], X: Any, offset: Any) -> Any:
    """The lazy array of ``compute(block, offset, first_row)``, with ``shape`` for each row."""
    rows = DaskRows(X)
    # Empty blocks too, so that the result lines up with X's partitions.
    rows._blocks = list(range(X.numblocks[0]))
    rows._sizes = X.chunks[0]
    offset = None if offset is None else dask_arrays.in_chunks(offset, rows._sizes)
    layer, results = rows._each_block(
        lambda block, start, _, part: [compute(block.matrix(), part, start)], [offset]
    )
    return layer.array(results, rows._sizes, shape)
