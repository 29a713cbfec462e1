"""Ordinal regression."""

from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.design.inputs import per_row
from fastapprox.design.rows import Rows
from fastapprox.families.ordinal.cutpoint_prior import (
    concentration_for,
    log_normaliser,
    with_cutpoints,
)
from fastapprox.families.ordinal.design import Factors
from fastapprox.families.ordinal.family import OrdinalFamily
from fastapprox.families.ordinal.objective import (
    OrdinalRegression,
    marginal_cutpoints,
)
from fastapprox.families.ordinal.predictor import OrdinalPredictor
from fastapprox.families.responses import read_classes
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.glm.model import RegressionModel
from fastapprox.inference.names import Names
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import Flat, GroupPrior, Normal
from fastapprox.tabular.formula_data import FormulaData
from fastapprox.tabular.labels import declared_order

_MOST_CLASSES = 256  # that are found from numbers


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
        As for `Logistic`.
    y : array_like of shape (n,)
        Labels.
    classes : sequence, optional
        All labels, from the lowest. By default, the order of an ordered categorical, or that of
        numbers; other labels need it. It may list classes that only later batches will have.
    intercept : bool
        It must be True.
    intercept_prior : Normal or Flat, optional
        On each cutpoint, with each column of ``X`` at its mean, or at zero if most of it is zero.
        By default ``Normal(0, 10)``, or flat if ``prior`` is. With over five classes the default is
        wider, and any prior is multiplied by a factor that stops the gaps inflating the slopes.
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
        # Whether the user listed the classes, here or at the start of a chain.
        self._is_listed = classes is not None or getattr(prior, "classes", None) is not None
        if not self._is_listed:
            classes = X.order if isinstance(X, FormulaData) else declared_order(y)
        stated = Stated(prior, intercept_prior, group_prior)
        self._build(X, y, intercept, stated, classes, weights=weights, offset=offset)

    def loss(self, w: ArrayLike) -> float:
        """Minus the log of likelihood times prior at ``w``, constants included.

        With over five classes it leaves out the prior's factor for the gaps, as a mode does.
        """
        return self.loss_and_gradient(w)[0]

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

    def _updated(self, q: Gaussian, names: Names, centring: Centring, *batch: Any) -> GaussianPrior:
        return super()._updated(q, names, _kept_centring(q, names.width), *batch)

    def _assemble(self, *arguments: Any) -> None:
        super()._assemble(*arguments)
        self._expand(self._link.stated)

    def _expand(self, stated: Stated) -> None:
        """Turn a model with one intercept into that with cutpoints."""
        plain = self._objective
        names = self._named(plain.names)  # type: ignore[arg-type]
        count = len(names.cutpoints)
        centre = np.zeros(0) if plain.centring.centre is None else plain.centring.centre
        density = np.asarray(plain.density)
        observed = replace(plain.likelihood, rows=plain.rows.centred(False, None, None))
        weights = observed.rows.sum(
            lambda y, w: np.bincount(y.astype(np.intp), w, count + 1), *observed.data[:2]
        ).astype(float)
        gaps = np.diff(marginal_cutpoints(weights))

        constant = 0.0
        if isinstance(stated.slopes, Gaussian):  # which holds the gaps' prior already
            concentration = 1.0
            terms = plain.terms
            prior = plain.prior
            centring = _kept_centring(stated.slopes, len(centre))
            known = np.diff(prior.mean[:count])
            gaps = np.minimum(gaps, np.where(known > 0, known, np.inf))
        else:
            if not (self._is_listed and plain.proper):
                self._refuse_empty(weights)
            # An empty gap has its mode at zero. With one row's factor the mode is that of its log.
            weights[1:-1][weights[1:-1] == 0] = 1
            concentration = concentration_for(count)
            widening = concentration**-0.5 if stated.default_intercept else 1.0
            terms = with_cutpoints(plain.terms, count, widening)
            prior = terms.at(terms.start)
            if prior.sd is not None and not prior.flat[0]:
                constant = log_normaliser(count, float(prior.sd[0]), concentration)
            # A column that is mostly zero stays so, in every storage.
            shift = -centre * (density > 0.5)
            centring = Centring(shift, None, count) if shift.any() else Centring()
        means = 0 * centre if centring.centre is None else -centring.centre

        factors = Factors(means, weights, gaps, concentration)
        likelihood = factors.likelihood(observed, constant)
        # An extent bounds the relative change in a row's curvature, and a gap's is about 1 / gap².
        steepest = np.maximum(np.r_[1, 2 / gaps], np.r_[2 / gaps, 1])
        self._objective = OrdinalRegression(
            likelihood,
            np.append(steepest, plain.extent[1:] + abs(centre - means)),
            names,
            centring,
            prior,
            np.append((weights[1:] + weights[:-1]) / likelihood.total, density),
            terms,
            plain.levels,
            factors=factors,
            observed=observed,
        )
        own = {each.name: getattr(self._predictor, each.name) for each in fields(self._predictor)}
        self._predictor = OrdinalPredictor(**own, cutpoints=count)
        self.dim = len(names)

    def _refuse_empty(self, weights: Array) -> None:
        assert self._classes is not None
        if not weights.all():
            raise ValueError(
                f"No row has the classes {listing(self._classes[weights == 0])}, so nothing places "
                "their cutpoints. Pass classes= without them; or if later batches will have them, "
                "list them all in classes=, under a prior that is not flat."
            )


def _kept_centring(q: Gaussian, width: int) -> Centring:
    """A chain of updates stays in its first coordinates; new levels are not centred."""
    own = q._centring
    if own.centre is None:
        return own
    return replace(own, centre=np.pad(own.centre, (0, max(width - len(own.centre), 0))))
