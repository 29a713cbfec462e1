"""The graph of columns that share a row, and an order of elimination that fills it little.

An edge is one int64, with one end in its high half and the other in its low half.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import pointer

HALF = 32
LOW_HALF = 2**HALF - 1
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio, which spreads any run of keys
# A column with more than this share of the rest as neighbours is cheaper to leave to BLAS.
DENSE_SHARE = 0.15


@helper
def _insert(table: Array, edge: int) -> int:
    """Put an edge in a hash set whose size is a power of two; 1 if it is new."""
    mask = table.size - 1
    mixed = edge * _GOLDEN
    at = (((mixed ^ (mixed >> HALF)) * _GOLDEN) >> HALF) & mask
    while table[np.uint64(at)] != edge:
        if table[np.uint64(at)] == 0:
            table[np.uint64(at)] = edge
            return 1
        at = (at + 1) & mask
    return 0


@kernel
def add_edges(edges: Array, table: Array) -> int:
    """Put the non-zero ``edges`` in a hash set that has room for them; count the new ones."""
    added = 0
    for edge in edges:
        if edge:
            added += _insert(table, edge)
    return added


@kernel
def add_row_edges(
    starts: Array, columns: Array, sample: int, table: Array, room: int
) -> tuple[int, int]:
    """Put the pairs of each CSR row in a hash set, the larger column in the high half.

    If ``sample`` is above 1, take all edges of one column in ``sample`` instead, with that column
    in the high half. Stops once ``room`` edges are new. Returns the rows finished and that count.
    """
    added = 0
    threshold = 2**HALF // sample
    for i in range(starts.size - 1):
        first = starts[i]
        last = starts[i + 1]
        for entry in range(first, last):
            j = np.int64(columns[entry])
            if sample > 1 and (((j + 1) * _GOLDEN) >> HALF) & LOW_HALF >= threshold:
                continue
            stop = last if sample > 1 else entry
            if added + stop - first > room:
                return i, added
            for other in range(first, stop):
                if other != entry:
                    added += _insert(table, (j << HALF) | columns[np.uint64(other)])
    return starts.size - 1, added


@kernel
def mark_columns(columns: Array, marks: Array) -> None:
    """``marks[columns] = True``, for which NumPy would first widen the indices."""
    for column in columns:
        marks[column] = True


@kernel
def mark_row_edges(starts: Array, columns: Array, marks: Array) -> None:
    """Set bit j % 64 of ``marks[j // 64, i]`` for the columns j ≤ i of each CSR row.

    It may also be set for a j that is just above i. A row's columns that share a word go together.
    """
    index = pointer(columns, 0)
    for row in range(starts.size - 1):
        entry = starts[row]
        last = starts[row + 1]
        while entry < last:
            first = entry
            word = index[first] >> 6
            bits = np.int64(0)
            while entry < last and index[entry] >> 6 == word:
                bits |= 1 << np.int64(index[entry] & 63)
                entry += 1
            line = pointer(marks, np.int64(word) * marks.shape[1])
            for other in range(first, last):
                line[index[other]] |= bits


@kernel
def adjacency(high: Array, low: Array, starts: Array, neighbours: Array) -> None:
    """Fill each node's run of ``neighbours``, which begins at its entry of ``starts``."""
    filled = starts.copy()
    for edge in range(high.size):
        i = high[edge]
        j = low[edge]
        neighbours[filled[i]] = j
        neighbours[filled[j]] = i
        filled[i] += 1
        filled[j] += 1


# What `minimum_degree` keeps for each node.
_KEY, _NEXT, _PREVIOUS, _LENGTH, _CLIQUES, _GONE, _ABSORBED = range(7)


@helper
def _link(nodes: Array, heads: Array, i: int, key: int) -> None:
    """Put node i at the head of the doubly linked list of the nodes with this key."""
    nodes[i, _KEY] = key
    nodes[i, _NEXT] = heads[key]
    nodes[i, _PREVIOUS] = -1
    if heads[key] >= 0:
        nodes[heads[key], _PREVIOUS] = i
    heads[key] = i


@helper
def _unlink(nodes: Array, heads: Array, i: int) -> None:
    after = nodes[i, _NEXT]
    before = nodes[i, _PREVIOUS]
    if after >= 0:
        nodes[after, _PREVIOUS] = before
    if before >= 0:
        nodes[before, _NEXT] = after
    else:
        heads[nodes[i, _KEY]] = after


@helper
def _grown(array: Array, size: int) -> Array:
    larger = np.empty(size, array.dtype)
    for i in range(array.size):
        larger[i] = array[i]
    return larger


@kernel
def minimum_degree(
    starts: Array,
    neighbours: Array,
    ahead: Array,
    most_core: int,
    most_work: float,
    most_entries: int,
) -> tuple[int, Array, Array, Array]:
    """Eliminate nodes of least degree until the rest is dense; ``neighbours`` is overwritten.

    This works on the quotient graph (George and Liu 1989): an eliminated node stands for the
    clique of its neighbours, which is also its column of the Cholesky factor. Nodes are queued by
    a lower bound on their degree, and counted only on reaching the front, so the busiest ones,
    which make other methods slow, are hardly ever visited. The nodes ``ahead`` go before all
    others, whatever their degree.

    Returns the number eliminated, those nodes, and the starts and members of their cliques. The
    number is -1 if leaving at most ``most_core`` nodes would take over ``most_work`` operations.
    """
    size = starts.size - 1
    nodes = np.zeros((size, 8), np.int32)
    heads = np.full(size + 1, -1, np.int32)
    seen = np.zeros(size, np.int64)
    for i in range(size - 1, -1, -1):
        nodes[i, _LENGTH] = starts[i + 1] - starts[i]
        nodes[i, _CLIQUES] = -1
        _link(nodes, heads, i, nodes[i, _LENGTH])
    order = np.empty(size, np.int32)
    edges = np.zeros(size + 1, np.int64)
    # Each membership also records its clique, and the same node's membership before it.
    members = np.empty(neighbours.size + size, np.int32)
    owners = np.empty_like(members)
    earlier = np.empty_like(members)
    done = 0
    least = 0
    visit = 0
    work = 0.0
    while done < size:
        while heads[least] < 0:
            least += 1
        queued = done >= ahead.size
        i = heads[least] if queued else ahead[done]
        used = edges[done]
        left = size - done
        if used + left > members.size:
            room = 2 * (used + left)
            members = _grown(members, room)
            owners = _grown(owners, room)
            earlier = _grown(earlier, room)

        # List i's neighbours in members[used:end]: those of its cliques, then of its own edges.
        _unlink(nodes, heads, i)
        visit += 1
        seen[i] = visit
        end = used
        at = nodes[i, _CLIQUES]
        nodes[i, _CLIQUES] = -1
        while at >= 0:
            clique = owners[at]
            following = earlier[at]
            if not nodes[order[clique], _ABSORBED]:
                earlier[at] = nodes[i, _CLIQUES]
                nodes[i, _CLIQUES] = at
                for entry in range(edges[clique], edges[clique + 1]):
                    j = np.uint32(members[np.uint64(entry)])
                    members[np.uint64(end)] = j
                    end += seen[j] != visit  # keeps j only if it is new, with no branch
                    seen[j] = visit
            at = following
        kept = starts[i]
        for entry in range(starts[i], starts[i] + nodes[i, _LENGTH]):
            k = neighbours[entry]
            if seen[k] != visit and not nodes[k, _GONE]:  # else a clique holds this edge for good
                members[end] = neighbours[kept] = k
                end += 1
                kept += 1
        nodes[i, _LENGTH] = kept - starts[i]

        degree = end - used
        if queued and degree > least + least // 8:  # a little slack saves most recounts
            _link(nodes, heads, i, degree)
            continue
        if degree > DENSE_SHARE * left and left <= most_core:
            break
        work += float(degree) ** 2
        # Degrees seldom fall, so this much is still to come.
        to_come = float(degree) ** 2 * (left - most_core) / 3
        if left > most_core and (work + to_come > most_work or end > most_entries):
            return -1, order, edges, members
        if end > most_entries:
            break

        # Eliminate i. Its new clique absorbs those that it was in.
        at = nodes[i, _CLIQUES]
        while at >= 0:
            nodes[order[owners[at]], _ABSORBED] = 1
            at = earlier[at]
        for entry in range(used, end):
            k = members[entry]
            owners[entry] = done
            earlier[entry] = nodes[k, _CLIQUES]
            nodes[k, _CLIQUES] = entry
            key = max(nodes[k, _KEY], degree) - 1
            _unlink(nodes, heads, k)
            _link(nodes, heads, k, key)
            least = min(least, key)
        nodes[i, _GONE] = 1
        order[done] = i
        edges[done + 1] = end
        done += 1
    return done, order, edges, members
