"""Rows that each repeat a row of X, less some means, after a few columns of their own.

``owners`` has each one's row of X, or -1 for none. A row with an owner has -1 in its column of
``marks``, unless that is negative. One without has -scale there and scale in the next column, and
its scale is in ``scales`` at its mark.
"""

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, store


@kernel
def fill_dense(
    X: Array, means: Array, owners: Array, marks: Array, scales: Array, out: Array
) -> None:
    """``out`` has the own columns, if there are to be any, and then those of X."""
    d = X.shape[1]
    width = out.shape[1]
    own = width - d
    for i, owner in enumerate(owners):
        target = pointer(out, i * width)
        zeros = own if owner >= 0 else width
        for j in range(0, zeros, LANES):
            store(target, j, width - j, full(0.0))
        if owner >= 0:
            source = pointer(X, owner * d)
            for j in range(0, d, LANES):
                value = load(source, j, d - j) - load(pointer(means, 0), j, d - j)
                store(target, own + j, d - j, value)
        if not own or marks[i] < 0:
            continue
        if owner >= 0:
            target[marks[i]] = -1.0
        else:
            target[marks[i]] = -scales[marks[i]]
            target[marks[i] + 1] = scales[marks[i]]


@kernel
def fill_sparse(
    X: tuple[Array, Array, Array],
    means: tuple[Array, Array],
    owners: Array,
    marks: Array,
    scales: Array,
    out: tuple[Array, Array, Array],
) -> None:
    """Both matrices are CSR. ``means`` has the sorted columns that have one, and their values."""
    starts, columns, values = X
    shifted, shifts = means
    new_starts, new_columns, new_values = out
    own = len(scales) + 1
    at = 0
    for i, owner in enumerate(owners):
        new_starts[i] = at
        if owner < 0:
            new_columns[at] = marks[i]
            new_values[at] = -scales[marks[i]]
            new_columns[at + 1] = marks[i] + 1
            new_values[at + 1] = scales[marks[i]]
            at += 2
            continue
        if marks[i] >= 0:
            new_columns[at] = marks[i]
            new_values[at] = -1.0
            at += 1
        # Merge the row's sorted columns with those of the means.
        entry = starts[owner]
        end = starts[owner + 1]
        k = 0
        while entry < end or k < len(shifted):
            if k == len(shifted) or (entry < end and columns[entry] < shifted[k]):
                new_columns[at] = own + columns[entry]
                new_values[at] = values[entry]
                entry += 1
            else:
                new_columns[at] = own + shifted[k]
                new_values[at] = -shifts[k]
                if entry < end and columns[entry] == shifted[k]:
                    new_values[at] += values[entry]
                    entry += 1
                k += 1
            at += 1
    new_starts[len(owners)] = at
