"""Which factors of each term lose a column, so that the design has full rank, and how."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import require
from fastapprox.tabular.factors import Categorical, Factor, Numeric
from fastapprox.tabular.table import Table

_MOST_CONTRASTS = 4096  # levels; their matrix is dense, and saved as text
Key = TypeVar("Key", bound=Hashable)
Coded: TypeAlias = tuple[tuple[Key, bool], ...]  # each factor, and whether it loses a column


@lru_cache(maxsize=256)
def full_rank(terms: tuple[tuple[Key, ...], ...], sum_to_one: frozenset[Key]) -> list[Coded[Key]]:
    """The products to form, by patsy's rule, which gives formulaic's and statsmodels' columns.

    A factor whose columns sum to one is split into the constant and the rest. Each term keeps the
    pieces that no earlier term has, and joins them again where it can.
    """
    covered: set[frozenset[tuple[Key, bool]]] = set()
    coded = []
    for term in terms:
        choices = [[((f, True),), ()] if f in sum_to_one else [((f, False),)] for f in term]
        pieces = [sum(parts, ()) for parts in product(*choices)]
        coded += _joined([piece for piece in pieces if frozenset(piece) not in covered])
        covered.update(map(frozenset, pieces))
    return coded


def _joined(pieces: Sequence[Coded[Key]]) -> list[Coded[Key]]:
    """Apply ``a + a:(b less a column) = a:b`` until it no longer applies."""
    kept: list[Coded[Key]] = []
    for piece in sorted(pieces, key=len):
        for other in kept:
            extra = set(piece) - set(other)
            if len(piece) == len(other) + 1 and len(extra) == 1 and next(iter(extra))[1]:
                whole = tuple((f, less and (f, less) not in extra) for f, less in piece)
                kept = _joined([*(k for k in kept if k != other), whole])
                break
        else:
            kept.append(piece)
    return kept


def spans_constant(factor: Factor, table: Table) -> bool:
    """Whether its columns sum to one, as dummies do, and a whole basis of splines."""
    if isinstance(factor, Categorical):
        return True
    return factor.width > 1 and all(
        table.each(lambda part: np.allclose(factor.read(part).values.sum(1), 1, 0, 1e-9))
    )


def reduced(factor: Factor, contrasts: Any, table: Table) -> Factor:
    """The factor with one column fewer."""
    if isinstance(factor, Numeric):
        return _centred(factor, table)
    if contrasts is None:
        return Categorical(factor.name, factor.source, factor.levels, reference=0)
    module = require("formulaic.transforms.contrasts", "formula")
    levels = list(factor.levels)
    try:
        if isinstance(contrasts, type):
            contrasts = contrasts()
        elif not isinstance(contrasts, module.Contrasts):
            contrasts = module.CustomContrasts(contrasts)
        if isinstance(contrasts, module.TreatmentContrasts):
            dropped = contrasts.get_drop_field(levels, reduced_rank=False)
            return replace(factor, reference=levels.index(dropped))
        if len(levels) > _MOST_CONTRASTS:
            raise ValueError(
                f"{len(levels):,} levels need a matrix of {len(levels) ** 2 * 8e-9:,.1f} GB, and "
                f"the limit is {_MOST_CONTRASTS:,} levels. Use dummies, or a group term (1 | g)."
            )
        coding = contrasts.get_coding_matrix(levels, reduced_rank=True)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The contrasts in {factor.name!r} do not suit its levels, {listing(levels)}: {error}"
        ) from error
    spelling = contrasts.get_factor_format(levels, reduced_rank=True)
    columns = {
        spelling.format(name=factor.name, field=field): tuple(map(float, values))
        for field, values in coding.items()
    }
    return replace(factor, contrasts=columns)


def _centred(basis: Numeric, table: Table) -> Numeric:
    """The curves that sum to zero over the training rows, which is mgcv's constraint."""
    means = np.sum(table.each(lambda part: basis.read(part).values.sum(0)), 0) / table.total
    rotation = np.linalg.qr(means[:, None], mode="complete").Q[:, 1:]
    parts = tuple(map(str, range(1, basis.width)))
    return replace(basis, parts=parts, rotation=tuple(map(tuple, rotation.tolist())))
