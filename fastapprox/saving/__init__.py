"""Saving a posterior as data, and loading it."""

import os

from fastapprox.inference.record import FitRecord
from fastapprox.saving import archive
from fastapprox.saving.fields import Store, Unsavable
from fastapprox.saving.schema import POSTERIOR, RECORDS
from fastapprox.tabular.expressions import Python

__all__ = ["read_record", "write_record"]


def write_record(record: FitRecord, path: str | os.PathLike[str]) -> None:
    """Write ``record`` to exactly this path, whole or not at all."""
    path = _as_path(path)
    store = Store(RECORDS)
    try:
        content = POSTERIOR.write(record, store)
    except Unsavable as error:
        part = error.args[0]
        if isinstance(part, Python):
            raise ValueError(
                f"Cannot save the formula's {part.source!r}: it is Python code, and a saved file "
                "holds only data. Compute it as a column and fit again, or use pickle."
            ) from None
        raise ValueError(
            f"Cannot save {part!r:.80}, of type {type(part).__name__}. A saved label must be text, "
            "a number or a date: convert the labels and fit again, or use pickle."
        ) from None
    archive.write(path, content, store.arrays)


def read_record(path: str | os.PathLike[str]) -> FitRecord:
    """What `write_record` wrote, in this release or any earlier one."""
    path = _as_path(path)
    content, arrays = archive.read(path)
    try:
        return POSTERIOR.read(content, Store(RECORDS, arrays))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error


def _as_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a pathlib.Path, not {type(path).__name__}.")
    return os.fsdecode(path)
