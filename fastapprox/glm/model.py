"""What the regression models share: from the user's arguments to an objective and a predictor."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from fastapprox._arguments import as_flag, listing
from fastapprox._errors import warn
from fastapprox._types import Array, PerRow
from fastapprox.design.inputs import Design, per_row_numbers, read_training, refuse_non_finite
from fastapprox.design.rows import Rows
from fastapprox.design.statistics import ColumnStatistics, column_statistics
from fastapprox.families.responses import Outcome
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.likelihood import Likelihood, Multinomial, Pointwise, Responses, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.predictor import FAMILIES, RegressionPredictor
from fastapprox.glm.prior import Prior, as_used, independent_prior
from fastapprox.inference.model import Model, Objective
from fastapprox.inference.names import INTERCEPT, Names
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.stated import Flat, LearnedNormal, Normal
from fastapprox.tabular.encoding import Encoding

AnyPrior = Normal | Flat | LearnedNormal | Gaussian | None
ALL_FORMS = ("full", "diagonal", "implicit")
_FAR = 10  # a mean this many sds from zero is subtracted before any product is taken


class RegressionModel(Model):
    """A family fills in its name and how ``y`` is read."""

    _family: ClassVar[str]
    _caps: ClassVar[tuple[float, float]] = 2.5, 10.0
    _served: ClassVar = {"laplace": ALL_FORMS, "vi": ALL_FORMS, "ep": ("full",)}
    _objective: Regression
    _encoding: Encoding | None = None  # set before __init__ by from_formula

    @property
    def names(self) -> Sequence[str]:  # type: ignore[override]
        """The coefficients' names, intercept first."""
        return list(self._objective.names)

    @property
    def _lazy_names(self) -> Sequence[str]:
        return self._objective.names

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._n_obs:,} rows, dim={self.dim:,})"

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        random: str | Iterable[str] = (),
        missing: str = "raise",
        **options: Any,
    ) -> Self:
        """Build the model from a formula and a data frame.

        Parameters
        ----------
        formula : str
            Such as ``"y ~ x + C(site)"``; ``- 1`` removes the intercept.
        data : pandas, polars or Arrow centring
        random : sequence of str
            ColumnStatistics whose levels each get an effect, with a learned sd.
        missing : {"raise", "drop"}
            What to do with rows that lack a value that the model needs.
        **options
            The constructor's. ``weights``, ``offset`` and ``trials`` may name columns.

        Returns
        -------
        A model of this class.
        """
        from fastapprox.tabular.formula import read_formula

        given: dict[str, Any] = {
            key: options[key] for key in ("weights", "offset", "trials") if key in options
        }
        earlier = _earlier(options.get("prior"))
        encoding = earlier.encoding if earlier else None
        read = read_formula(
            formula, data, random=random, missing=missing, columns=given, encoding=encoding
        )
        if options.get("intercept", read.intercept) != read.intercept:
            raise ValueError("intercept contradicts the formula. To have none, end it with - 1.")
        named = {key: value for key, value in given.items() if isinstance(value, str)}
        model = cls.__new__(cls)
        model._encoding = read.encoding
        arguments = {**options, **read.columns, **named, "intercept": read.intercept}
        model.__init__(read.frame, read.y, **arguments)  # type: ignore[misc]
        if read.dropped:
            model._notes = (f"{read.dropped:,} rows with missing values were dropped.",)
        return model

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        raise NotImplementedError

    def _build(
        self,
        X: Any,
        y: Any,
        prior: AnyPrior,
        intercept: bool,
        intercept_prior: Normal | Flat | None,
        classes: Any = None,
        **vectors: Any,
    ) -> None:
        intercept, earlier = as_flag(intercept, "intercept"), _earlier(prior)
        if intercept_prior is not None and (isinstance(prior, Gaussian) or not intercept):
            reason = "a Gaussian prior covers the intercept" if intercept else "there is none"
            raise ValueError(f"intercept_prior has nothing to apply to: {reason}. Leave it out.")
        if classes is None and earlier and vectors.get("trials") is None:
            classes = getattr(prior, "classes", None)
        if earlier and earlier.offset is not None and vectors.get("offset", 0) is None:
            raise ValueError(
                f"prior was fitted with offset={earlier.offset!r}. Pass that again, or offset=0."
            )
        encoding = self._encoding or (earlier.encoding if earlier else None)
        design = read_training(X, y, vectors, encoding, intercept)
        rows, given = design.rows, design.vectors
        with using_threads():
            outcome = self._read_outcome(y, rows, given.get("trials"), classes)
            weights = _numbers(given, "weights", rows)
            mass = outcome.trials if weights is None else weights
            if weights is not None and outcome.trials is not None:
                mass = rows.place(weights * outcome.trials)
            data = Responses(outcome.y, mass, _numbers(given, "offset", rows, signed=True))
            columns = _columns(design, mass, intercept, isinstance(prior, Gaussian))
            centring = Centring()
            if intercept and rows.d:
                centring = Centring(columns.mean, np.abs(columns.mean) > _FAR * columns.sd)
            rows = rows.centred(intercept, centring.centre, centring.far)
            likelihood = self._likelihood(rows, data, outcome, weights, float(columns.weight))

        m, self._classes = likelihood.terms.predictors, outcome.classes
        names = Names(design.names, rows.d, intercept, self._blocks())
        random = design.encoding.groups if design.encoding else None
        if isinstance(prior, Gaussian):
            _check_same_coefficients(prior, names, self._classes)
            gaussian, learning = Prior.from_gaussian(prior, centring), None
        else:
            gaussian, learning = independent_prior(
                prior, intercept_prior, intercept, columns, random, self._caps, m
            )
        reach = np.maximum(-columns.low, columns.high)
        reach = np.concatenate([[1.0], columns.radius]) if intercept else reach
        reach = np.tile(reach, m) if m > 1 else reach
        density = columns.nonzero / columns.weight
        self._objective = Regression(
            likelihood, gaussian, reach, names, centring, learning, density
        )
        self.dim, self._n_obs, self._prior = len(reach), rows.n, as_used(gaussian, rows.d)
        offset = vectors["offset"] if isinstance(vectors.get("offset"), str) else None
        unseen = earlier.unseen if earlier else {}
        self._predictor = RegressionPredictor(
            self._family, rows.d, intercept, m, design.encoding, offset, unseen
        )

    def _blocks(self) -> tuple[str, ...]:
        return ("",)

    def _likelihood(
        self, rows: Rows, data: Responses, outcome: Outcome, weights: PerRow, total: float
    ) -> Likelihood:
        count = 2 if outcome.classes is None else len(outcome.classes)
        terms = Pointwise(FAMILIES[self._family]) if count == 2 else Multinomial(count)

        def tally(y: Array, mass: Array | None) -> Array:
            if count > 2:
                return np.bincount(y.astype(np.intp), mass, count)
            return np.array([y.sum() if mass is None else y @ mass])

        share = rows.sum(tally, data.y, data.mass) / total
        likelihood = Likelihood(rows, terms, data, total, share, frequencies=weights)
        if (constants := outcome.constants) is None:
            return likelihood
        parts = data.y, outcome.trials, weights
        constant = rows.sum(lambda y, t, w: weighted(constants(y, t), w).sum(), *parts)
        return replace(likelihood, constant=constant, trials=outcome.trials, constants=constants)

    def _fixed_objective(self) -> Objective:
        if self._objective.learning is not None:
            raise ValueError(
                "This model learns its prior, so it has no fixed loss. Fit it, then build it again "
                "with prior=post.prior."
            )
        return self._objective

    def _objective_of(self, q: Gaussian) -> Objective:
        objective, found = self._objective, getattr(q, "prior", None)
        d, sd = objective.rows.d, objective.prior.sd
        if objective.learning and isinstance(found, Normal) and np.shape(found.sd) == (d,):
            assert sd is not None
            sd = np.concatenate([sd[: len(sd) - d], found.sd])
            prior = Prior.independent(objective.prior.mean, sd)
            return replace(objective, prior=prior, learning=None)
        return self._fixed_objective()


def _earlier(prior: object) -> RegressionPredictor | None:
    predictor = getattr(prior, "_predictor", None)
    return predictor if isinstance(predictor, RegressionPredictor) else None


def _numbers(given: dict[str, Any], name: str, rows: Rows, signed: bool = False) -> PerRow:
    value = given.get(name)
    return None if value is None else rows.place(per_row_numbers(value, name, rows, signed))


def _columns(
    design: Design, mass: PerRow | None, intercept: bool, update: bool
) -> ColumnStatistics:
    """The column statistics, once the columns have passed their checks."""
    rows, names = design.rows, Names(design.names, design.rows.d, intercept)
    if not rows.d and not intercept:
        raise ValueError("X has no columns and there is no intercept, so there is nothing to fit.")
    if intercept and INTERCEPT in (design.names or ()):
        raise ValueError(f"X has a column named {INTERCEPT!r}. Drop it, or pass intercept=False.")
    columns = column_statistics(rows, mass)
    if not columns.weight > 0:
        raise ValueError("Every row has zero weight or zero trials. A model needs at least one.")
    span = columns.high - columns.low
    usable = (columns.squares < 1e280) & (np.abs(columns.mean) < 1e140)
    if not (usable := usable & ((span > 1e-140) | (span == 0))).all():
        refuse_non_finite(rows, design.names)
        name = names.column(int(usable.argmin()))
        raise ValueError(f"X's column {name!r} is too large or too small to square. Rescale it.")
    # In one batch of an update, a column may well be constant.
    if intercept and not update and (constant := (span == 0) & (columns.mean != 0)).any():
        which = listing([names.column(j) for j in np.flatnonzero(constant).tolist()])
        warn(f"X has constant columns beside the intercept: {which}. Drop them, or the intercept.")
    return columns


def _check_same_coefficients(prior: Gaussian, names: Names, classes: Array | None) -> None:
    if prior.dim != len(names):
        raise ValueError(
            f"prior has {prior.dim} coefficients, but the model has {len(names)}. A Gaussian prior "
            "covers all of them, intercept first."
        )
    prior._check_density()
    theirs = getattr(prior, "_names", names)
    if theirs != names and (pairs := [p for p in zip(theirs, names, strict=True) if p[0] != p[1]]):
        raise ValueError(
            f"The names in prior do not match the model's: {pairs[0][0]!r} against "
            f"{pairs[0][1]!r}. Give the same columns, or pass fa.Gaussian(post.mean, "
            "scale=post.scale) to match by position."
        )
    known = getattr(prior, "classes", None)
    if known is not None and classes is not None and known.tolist() != classes.tolist():
        raise ValueError(
            f"classes are {listing(classes)}, but those of prior are {listing(known)}. Leave "
            "classes out."
        )
