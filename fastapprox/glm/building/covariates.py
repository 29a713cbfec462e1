"""What a group term's effects multiply: the covariates' means, scales and centring."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics, product_statistics
from fastapprox.glm.building.default_prior.products import (
    centred_products,
    needs_centring,
    spread_of,
)
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.groups import INTERCEPT, GroupTerm
from fastapprox.tabular.products import product_width

_identity = cache(np.eye)  # which is only read


class Covariates(NamedTuple):
    """Of one group term, with an entry for each effect.

    Attributes
    ----------
    means, steps : list of float
        The intercept's are 0 and 1. A constant's step is 1 too.
    intercept : int or None
        Its position.
    products : Entries or None
        As in `centred_products`, if products or dummies take up a part of the means.
    centred_steps : list of float
        The steps of the columns once their variables are centred.
    """

    means: list[float]
    steps: list[float]
    intercept: int | None
    products: Entries | None
    centred_steps: list[float]

    @property
    def sizes(self) -> list[float]:
        """The typical size of each, about zero."""
        return list(map(math.hypot, self.means, self.steps))

    @property
    def centred_sizes(self) -> list[float]:
        """The same, after such centring as the term allows."""
        if self.intercept is not None:
            return self.centred_steps
        centred = () if self.products is None else self.products.j.tolist()
        return [self.centred_steps[k] if k in centred else s for k, s in enumerate(self.sizes)]

    def bases(self, sizes: list[float]) -> tuple[Array, Array]:
        """From the effects of the centred covariates over these sizes to the user's, and back."""
        # The centred covariates have the effects (I + N) u, where N lowers a covariate's degree.
        q = len(sizes)
        shear = np.zeros((q, q))
        if self.intercept is not None:
            shear[self.intercept] = self.means
        identity = _identity(q)
        basis = identity - shear
        if self.products is not None:
            shear[self.products.i, self.products.j] = self.products.values
            for _ in range(q):  # the series I - N + N² - ... ends
                basis = identity - shear @ basis
        scales = np.array(sizes)
        return basis / scales, scales[:, None] * (identity + shear)


def _fixed_columns(term: GroupTerm, encoding: TermEncoding) -> list[int] | None:
    """The column of X that each effect but the intercept multiplies, if X has them all."""
    found: list[int] = []
    for product in filter(None, term.products):
        if product not in encoding.terms:
            return None
        before = encoding.terms[: encoding.terms.index(product)]
        start = sum(map(product_width, before))
        found += range(start, start + product_width(product))
    return found


def _summed_over_levels(term: GroupTerm, first: int, likelihood: Likelihood) -> ColumnStatistics:
    """Those of what each effect multiplies, by a pass over the term's columns from ``first``."""
    rows = likelihood.rows
    q = len(term.effects)
    picks = np.zeros((rows.d, q))
    for effect in range(q):
        picks[first + effect : first + term.width : q, effect] = 1
    return product_statistics(rows, likelihood.data.weight, picks)  # levels are never centred


def covariates_of(
    term: GroupTerm,
    encoding: TermEncoding,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    first: int,
) -> Covariates:
    """``columns`` are those of all of X, in which the term's own begin at ``first``."""
    q = len(term.effects)
    intercept = term.effects.index(INTERCEPT) if INTERCEPT in term.effects else None
    slopes = [k for k in range(q) if k != intercept]
    places = _fixed_columns(term, encoding)
    if places is None:
        columns = _summed_over_levels(term, first, likelihood)
        places = slopes
    means = [0.0] * q
    steps = [1.0] * q
    for k, j in zip(slopes, places, strict=True):
        means[k] = columns.mean.item(j)
        steps[k] = columns.scale.item(j)

    products = tuple(filter(None, term.products))
    if not (term.correlated and needs_centring(products, intercept is not None)):
        return Covariates(means, steps, intercept, None, steps)
    own = columns.take(np.array(places))
    spread, entries, _ = centred_products(products, intercept is not None, own, spread_of(own))
    at = np.array(slopes)
    centred_steps = np.ones(q)
    centred_steps[at] = spread.scale
    if entries is not None:
        entries = Entries(at[entries.i], at[entries.j], entries.values)
    return Covariates(means, steps, intercept, entries, centred_steps.tolist())
