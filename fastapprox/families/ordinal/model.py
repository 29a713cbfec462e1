"""Ordinal regression."""

from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from fastapprox._arguments import is_dask, listing
from fastapprox._types import Array
from fastapprox.design.inputs import per_row
from fastapprox.design.rows import Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.families.ordinal.design import GAP_ETA, Factors
from fastapprox.families.ordinal.family import OrdinalFamily
from fastapprox.families.ordinal.objective import (
    OrdinalRegression,
    marginal_cutpoints,
    ordering_constant,
    with_cutpoints,
)
from fastapprox.families.ordinal.predictor import OrdinalPredictor
from fastapprox.families.responses import read_classes
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.model import RegressionModel
from fastapprox.inference.names import Names
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import Flat, GroupPrior, Normal
from fastapprox.tabular.table import Table

_MOST_CLASSES = 256  # that are found from numbers


def _declared_order(y: Any) -> list[Any] | None:
    """The labels of an ordered categorical."""
    if isinstance(y, np.ndarray | list | tuple) or np.ndim(y) > 1:
        return None
    if is_dask(y):
        return list(y.dtype.categories) if getattr(y.dtype, "ordered", False) else None
    declared = Table(y.to_frame("y") if hasattr(y, "to_frame") else {"y": y}, "y").categories("y")
    return declared.labels if declared and declared.ordered else None


def _numeric_order(y: Any) -> Array | None:
    """None where reading the labels will say what is wrong with them."""
    found = np.asarray(np.unique(y)) if y.dtype.kind in "biuf" else None
    if found is not None and len(found) > _MOST_CLASSES:
        raise ValueError(
            f"y has {len(found):,} different values, like a measurement, and each would be a "
            "class. Merge them, use fa.Linear, or list them in classes= if they are meant."
        )
    return found if found is not None and len(found) > 1 and np.isfinite(found).all() else None


class Ordinal(RegressionModel):
    """Ordinal regression with proportional odds: P(y ≤ k) = σ(c_k - xᵀw).

    The cutpoints c come first among the coefficients, in place of the intercept. Each is named
    for the classes on its two sides, as ``low|mid``.

    Parameters
    ----------
    X, prior, weights, offset, group_prior
        As for `Logistic`. The model holds its own copy of ``X``, of up to twice the size, unless
        that is a Dask array.
    y : array_like of shape (n,)
        Labels.
    classes : sequence, optional
        All labels, from the lowest. By default, the order of an ordered categorical, or that of
        numbers; other labels need it.
    intercept : bool
        It must be True.
    intercept_prior : Normal or Flat, optional
        On each cutpoint, with each column of ``X`` at its mean, or at zero if most of it is zero.
        By default ``Normal(0, 10)``, or flat if ``prior`` is.
    """

    _family = OrdinalFamily

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        classes: Any = None,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        if not intercept:
            raise ValueError(
                "An ordinal model's cutpoints are its intercepts, so it cannot do without. Leave "
                "out intercept=False, or the formula's - 1."
            )
        if classes is None and getattr(prior, "classes", None) is None:
            classes = self._order or _declared_order(y)
        stated = Stated(prior, intercept_prior, group_prior)
        self._build(X, y, intercept, stated, classes, weights=weights, offset=offset)
        with using_threads():
            self._expand(prior if isinstance(prior, Gaussian) else None)

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        y = per_row(y, "y", rows)
        outcome = read_classes(y, rows, _numeric_order(y) if classes is None else classes, False)
        assert outcome.classes is not None
        if classes is None and outcome.classes.dtype.kind not in "biuf":
            raise ValueError(
                f"y has the labels {listing(outcome.classes)}, whose order is not declared. Pass "
                "classes= with them from the lowest, or make y an ordered categorical."
            )
        return outcome

    def _named(self, names: Names) -> Names:
        assert self._classes is not None
        return replace(
            names, cutpoints=tuple(f"{a}|{b}" for a, b in pairwise(self._classes.tolist()))
        )

    def _updated(
        self, q: Gaussian, names: Names, centring: Centring, columns: ColumnStatistics
    ) -> GaussianPrior:
        return super()._updated(q, self._named(names), _kept_centring(q, names.width), columns)

    def _expand(self, earlier: Gaussian | None) -> None:
        """Turn the model that `_build` made, which has one intercept, into that with cutpoints."""
        plain, names = self._objective, self._named(self._objective.names)  # type: ignore[arg-type]
        count, centre = len(names.cutpoints), plain.centring.centre
        observed = replace(plain.likelihood, rows=plain.rows.centred(False, None, None))
        weights = observed.rows.sum(
            lambda y, w: np.bincount(y.astype(np.intp), w, count + 1), *observed.data[:2]
        ).astype(float)
        gaps, terms = np.diff(marginal_cutpoints(weights)), with_cutpoints(plain.terms, count)
        centre = np.zeros(0) if centre is None else centre
        if earlier is None:
            self._refuse_empty(weights)
            # A column that is mostly zero stays so, in every storage.
            means = centre * (np.asarray(plain.density) > 0.5)
            centring = Centring(-means, None, count) if means.any() else Centring()
            prior = terms.at(terms.start)
        else:
            centring, prior = _kept_centring(earlier, len(centre)), plain.prior
            known = np.diff(prior.mean[:count])
            gaps = np.minimum(gaps, np.where(known > 0, known, np.inf))
            means = 0 * centre if centring.centre is None else -centring.centre

        factors = Factors(means, weights, gaps)
        rows, data = factors.expand(observed.rows, observed.data)
        constant = 0.0 if earlier or prior.flat[0] else ordering_constant(count)
        total = 2 * weights.sum() - weights[[0, -1]].sum()
        likelihood = Likelihood(
            rows, observed.family, data, total, np.array([0.5]), constant, data.weight
        )
        steepest = np.maximum(np.r_[1, GAP_ETA / gaps], np.r_[GAP_ETA / gaps, 1])
        extent = np.append(steepest, plain.extent[1:] + abs(centre - means))
        density = np.append((weights[1:] + weights[:-1]) / total, plain.density)  # type: ignore[arg-type]
        parts = likelihood, prior, extent, names, centring, density, terms, plain.levels
        self._objective = OrdinalRegression(*parts, factors=factors, observed=observed)
        own = {each.name: getattr(self._predictor, each.name) for each in fields(self._predictor)}
        self._predictor, self.dim = OrdinalPredictor(**own, cutpoints=count), len(names)

    def _refuse_empty(self, weights: Array) -> None:
        assert self._classes is not None
        if not weights.all():
            raise ValueError(
                f"No row has the classes {listing(self._classes[weights == 0])}, so nothing places "
                "their cutpoints. Pass classes= without them."
            )


def _kept_centring(q: Gaussian, width: int) -> Centring:
    """A chain of updates stays in its first coordinates; new levels are not centred."""
    own = q._centring
    if own.centre is None:
        return own
    return replace(own, centre=np.pad(own.centre, (0, max(width - len(own.centre), 0))))
