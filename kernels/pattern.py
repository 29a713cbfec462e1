"""Passes between rows and a symmetric matrix that is held on a pattern.

``starts`` and ``rows`` list the pattern by column, as in `cholesky`, with its core from ``core``.
``places`` gives each column of X its position there. Positions past the pattern's own belong to the
border of dense columns, and a column that no row touched has -1.

``ranks`` spares the last columns a search for a row in the core. It has a word for each `WORD` such
rows, whose low half marks those present and whose high half is the slot of the first of them.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from fastapprox._types import Array
from fastapprox.kernels.cholesky import search
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    IndexPointer,
    Pointer,
    load,
    pointer,
    prefetch,
    store,
    total,
)

WORD = 32
_CACHED = 2**16  # values
_AHEAD = 16  # entries between asking for a column's cache lines and using them

# What `_slot` reads: ``starts``, ``rows``, and ``ranks`` shifted so that a column's number indexes
# it; then the first column that has ranks, the words for each such column, and ``core``.
_Lookup = tuple[IndexPointer, IndexPointer, IndexPointer, int, int, int]


@intrinsic
def _bits_set(typing: object, word: types.Type) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@helper
def _lookup(starts: Array, rows: Array, ranks: Array, core: int) -> _Lookup:
    first = starts.size - 1 - len(ranks)
    stride = ranks.shape[1]
    words = pointer(ranks, -first * stride)
    return pointer(starts, 0), pointer(rows, 0), words, first, stride, core


@helper
def _slot(lookup: _Lookup, i: Any, j: Any) -> int:
    """Where the entry for two different positions lies, or -1."""
    starts, rows, words, first, stride, core = lookup
    low = min(i, j)
    high = max(i, j)
    if low >= first and high >= core:
        word = words[low * stride + ((high - core) >> 5)]  # WORD is 2**5
        bit = 1 << ((high - core) & (WORD - 1))
        return (word >> WORD) + _bits_set(word & (bit - 1)) if word & bit else -1
    return search(rows, starts[low], starts[low + 1], high)


@kernel
def fill_ranks(starts: Array, rows: Array, core: int, ranks: Array) -> None:
    """Fill ``ranks``, which starts at zero."""
    for at in range(len(ranks)):
        j = starts.size - 1 - len(ranks) + at
        for slot in range(starts[j], starts[j + 1]):
            if rows[slot] >= core:
                word, bit = divmod(rows[slot] - core, WORD)
                if not ranks[at, word]:  # this is the word's first row
                    ranks[at, word] = slot << WORD
                ranks[at, word] |= 1 << bit


@helper
def _fetched(columns: Array, size: int) -> int:
    """The entries before this one should prefetch: none, if ``size`` values stay in cache."""
    return columns.size - 3 * _AHEAD if size > _CACHED else 0


@helper
def _fetch_line(
    index: IndexPointer, entry: int, places: IndexPointer, table: Pointer, width: int
) -> None:
    """Ask for later entries' lines of a table, in two stages, as one address needs the other."""
    prefetch(places, index[entry + 3 * _AHEAD])
    j = places[index[entry + 2 * _AHEAD]]
    prefetch(table, j * width)
    prefetch(table, j * width + width - 1)


@helper
def _fetch_column(
    index: IndexPointer, entry: int, places: IndexPointer, lookup: _Lookup, below: Pointer
) -> None:
    """Likewise for what `_slot` will read, and the values that it will lead to."""
    starts, _, words, _, stride, core = lookup
    if stride:
        j = places[index[entry + 2 * _AHEAD]]
        prefetch(words, j * stride)
        prefetch(starts, j)
        j = places[index[entry + _AHEAD]]
        prefetch(below, starts[max(min(j, core), 0)])


@helper
def _add_scaled(source: Pointer, count: int, factor: float, out: Pointer) -> None:
    store(out, 0, count, load(out, 0, count) + factor * load(source, 0, count))
    for c in range(LANES, count, LANES):  # apart, since a loop costs more than the usual one step
        store(out, c, count - c, load(out, c, count - c) + factor * load(source, c, count - c))


@kernel
def locate(
    starts: Array,
    rows: Array,
    ranks: Array,
    core: int,
    places: Array,
    border: int,
    i: Array,
    j: Array,
) -> Array:
    """Where each entry (i, j) lies in a matrix's values; -1 if off the pattern.

    The values are those below the diagonal; then for each column its diagonal entry and its
    ``border`` products with the dense columns; then the lower triangle of those with each other.
    """
    size = starts.size - 1
    out = np.empty(i.size, np.int64)
    corner = rows.size + size * (border + 1)
    for at in range(i.size):
        low = min(places[i[at]], places[j[at]])
        high = max(places[i[at]], places[j[at]])
        if low < 0:
            out[at] = -1
        elif low >= size:
            out[at] = corner + (high - size) * border + low - size
        elif high >= size:
            out[at] = rows.size + low * (border + 1) + 1 + high - size
        elif high == low:
            out[at] = rows.size + low * (border + 1)
        else:
            out[at] = _slot(_lookup(starts, rows, ranks, core), low, high)
    return out


@kernel
def add_panel(
    row_starts: Array,
    columns: Array,
    entries: Array,
    tau: Array,
    places: Array,
    X: Array,
    ones: bool,
    squares: bool,
    beside: int,
    panel: Array,
) -> None:
    """Add the sparse columns' products with the border, under weights τ.

    Those with the ``ones``, if any, and then ``X`` go to a row of ``panel`` from position
    ``beside``. With ``squares``, a column's product with itself goes to the start of that row.
    """
    size, width = panel.shape
    d = X.shape[1]
    first_dense = beside + 1 if ones else beside
    index = pointer(columns, 0)
    data = pointer(entries, 0)
    place = pointer(places, 0)
    bounds = pointer(row_starts, 0)
    weights = pointer(tau, 0)
    fetched = _fetched(columns, panel.size)
    for i in range(row_starts.size - 1):
        for entry in range(bounds[i], bounds[i + 1]):
            if entry < fetched:
                _fetch_line(index, entry, place, pointer(panel, 0), width)
            j = np.int64(place[index[entry]])
            if not 0 <= j < size:
                continue
            factor = weights[i] * data[entry]
            line = pointer(panel, j * width)
            if squares:
                line[0] += factor * data[entry]
            if ones:
                line[beside] += factor
            if d > 0:
                _add_scaled(pointer(X, i * d), d, factor, pointer(line, first_dense))


@kernel
def add_busy_pairs(
    row_starts: Array,
    columns: Array,
    entries: Array,
    tau: Array,
    places: Array,
    gap: int,
    spots: Array,
    table: Array,
    unfinished: Array,
) -> None:
    """Add each busy entry's products, under weights τ, with those from ``gap`` after it in its row.

    To find a product's slot takes several times as long as to add it. So those of the few busiest
    columns are summed in a dense ``table`` of shape (size, few). ``spots`` has each column's place
    among those few, or -1. ``unfinished`` gets a mark for each row that has other pairs.
    """
    size, few = table.shape
    index = pointer(columns, 0)
    data = pointer(entries, 0)
    place = pointer(places, 0)
    spot = pointer(spots, 0)
    bounds = pointer(row_starts, 0)
    for i in range(row_starts.size - 1):
        last = bounds[i + 1]
        is_unfinished = False
        # Two entries go together, which halves the loops and the look-ups.
        for entry in range(bounds[i], last - gap, 2):
            partner = min(entry + 1, last - gap - 1)
            first_spot: Any = np.int64(spot[index[entry]])
            second_spot: Any = np.int64(spot[index[partner]])
            is_unfinished |= bool(min(first_spot, second_spot) < 0)
            if max(first_spot, second_spot) < 0:
                continue
            first = tau[np.uint64(i)] * data[entry] if first_spot >= 0 else 0.0
            second = tau[np.uint64(i)] * data[partner] if second_spot >= 0 else 0.0
            first_column = pointer(table, max(first_spot, 0))
            second_column = pointer(table, max(second_spot, 0))

            other = entry + gap
            j = np.int64(place[index[other]])
            if np.uint64(j) < np.uint64(size):  # 0 <= j < size, in one comparison
                first_column[j * few] += first * data[other]
            other += 1
            while other < last:
                j = np.int64(place[index[other]])
                value = data[other]
                if np.uint64(j) < np.uint64(size):
                    first_column[j * few] += first * value
                    second_column[j * few] += second * value
                other += 1
        unfinished[np.uint64(i)] = is_unfinished


@kernel
def add_other_pairs(
    row_starts: Array,
    columns: Array,
    entries: Array,
    tau: Array,
    places: Array,
    gap: int,
    spots: Array,
    table: Array,
    unfinished: Array,
    others: Array,
    busy: Array,
    starts: Array,
    rows: Array,
    ranks: Array,
    core: int,
    below: Array,
) -> None:
    """Add to ``below`` the ``table`` of `add_busy_pairs`, and the products that it lacks.

    The later entry has its position in ``places`` and the earlier one in ``others``, which differ
    only between two linear predictors. ``busy`` lists the table's columns.
    """
    size, few = table.shape
    index = pointer(columns, 0)
    data = pointer(entries, 0)
    place = pointer(places, 0)
    second = pointer(others, 0)
    bounds = pointer(row_starts, 0)
    lookup = _lookup(starts, rows, ranks, core)
    out = pointer(below, 0)
    fetched = _fetched(columns, 2 * size)
    for i in range(row_starts.size - 1):
        if not unfinished[i]:
            continue
        last = bounds[i + 1]
        for entry in range(bounds[i], last):
            if entry < fetched:
                _fetch_column(index, entry, second, lookup, out)
            k = np.int64(second[index[entry]])
            if not 0 <= k < size or (few and spots[index[entry]] >= 0):
                continue
            factor = tau[i] * data[entry]
            for other in range(entry + gap, last):
                j = np.int64(place[index[other]])
                slot = _slot(lookup, j, k) if 0 <= j < size else -1
                if slot >= 0:
                    out[slot] += factor * data[other]

    if not few:
        return
    for line in range(size):
        for spot in range(few):
            k = np.int64(second[busy[spot]])
            slot = _slot(lookup, line, k) if table[line, spot] != 0 and 0 <= k < size else -1
            if slot >= 0:
                out[slot] += table[line, spot]


@kernel
def quadratic_forms(
    row_starts: Array,
    columns: Array,
    entries: Array,
    X: Array,
    dense_rows: Array,
    places: Array,
    starts: Array,
    rows: Array,
    ranks: Array,
    core: int,
    below: Array,
    table: Array,
    signs: Array,
    apart: Array,
    out: Array,
    missed: Array,
) -> int:
    """Fill ``out`` with zᵀ (A + T diag(signs) Tᵀ) z, where T is ``table``.

    A has ``below`` on the pattern and T's first column for a diagonal; a column with no place has
    the variance ``apart``. ``dense_rows`` are T's for the column of ones and for ``X``. Rows with a
    pair off the pattern lack A's part: they are listed in ``missed``, and their number returned.
    """
    size = starts.size - 1
    width = table.shape[1]
    d = X.shape[1]
    count = 0
    index = pointer(columns, 0)
    data = pointer(entries, 0)
    place = pointer(places, 0)
    lookup = _lookup(starts, rows, ranks, core)
    lines = pointer(table, 0)
    bounds = pointer(row_starts, 0)
    inverse = pointer(below, 0)
    beside = pointer(dense_rows, 0)
    fetched = _fetched(columns, table.size)
    for i in range(row_starts.size - 1):
        first = bounds[i]
        last = bounds[i + 1]
        dense = pointer(X, i * d)
        summed = 0.0
        rest = 0.0
        found = True
        for entry in range(first, last):
            if entry < fetched:
                _fetch_line(index, entry, place, lines, width)
                _fetch_column(index, entry, place, lookup, inverse)
            j = np.int64(place[index[entry]])
            if j < 0:
                rest += data[entry] ** 2 * pointer(apart, 0)[index[entry]]
            elif j < size and found:
                across = 0.0
                for other in range(first, entry):
                    k = np.int64(place[index[other]])
                    if 0 <= k < size:
                        slot = _slot(lookup, j, k)
                        if slot < 0:
                            found = False
                            break
                        across += data[other] * inverse[slot]
                summed += data[entry] * (2 * across + data[entry] * lines[j * width])
        for c in range(0, width, LANES):
            product = load(beside, c, width - c)
            for column in range(d):
                product += dense[column] * load(beside, (column + 1) * width + c, width - c)
            for entry in range(first, last):
                at = place[index[entry]] * width
                if at >= 0:
                    product += data[entry] * load(lines, at + c, width - c)
            rest += total(product * product * load(pointer(signs, 0), c, width - c))
        out[i] = rest + summed if found else rest
        if not found:
            missed[count] = i
            count += 1
    return count


@kernel
def add_times(starts: Array, rows: Array, below: Array, V: Array, out: Array) -> None:
    """Add to ``out`` the product of the entries off the diagonal with ``V`` (size, k)."""
    k = V.shape[1]
    given = pointer(V, 0)
    sums = pointer(out, 0)
    for j in range(starts.size - 1):
        if k == 1:  # masked stores would take several times as long
            column_sum = 0.0
            for slot in range(starts[j], starts[j + 1]):
                column_sum += below[slot] * given[rows[slot]]
                sums[rows[slot]] += below[slot] * given[j]
            sums[j] += column_sum
            continue
        for c in range(0, k, LANES):
            own = load(given, j * k + c, k - c)
            summed = load(sums, j * k + c, k - c)
            for slot in range(starts[j], starts[j + 1]):
                at = rows[slot] * k + c
                summed += below[slot] * load(given, at, k - c)
                store(sums, at, k - c, load(sums, at, k - c) + below[slot] * own)
            store(sums, j * k + c, k - c, summed)


@kernel
def add_entries(slots: Array, i: Array, j: Array, values: Array, out: Array, loose: Array) -> bool:
    """Add values at their ``slots``, or to ``loose`` on the diagonal; False if one fits neither."""
    for at in range(slots.size):
        if slots[at] >= 0:
            out[slots[at]] += values[at]
        elif i[at] == j[at]:
            loose[i[at]] += values[at]
        elif values[at] != 0:
            return False
    return True
