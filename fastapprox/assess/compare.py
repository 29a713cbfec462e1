"""A table of models of the same responses."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import require
from fastapprox._layout import Layout
from fastapprox._types import PerRow
from fastapprox.assess.loo import Loo, loo, own_rows, regression_of, total_and_error
from fastapprox.glm.diagnosing.laplace_error import laplace_error
from fastapprox.glm.likelihoods.family import response_column
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit, Model
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.result import Result

_MOST_ERROR = 0.2  # in sds, of a fit by Laplace's method that is set beside another method's
_HIGHEST_LOG_DENSITY = math.log(0.8)  # that of a normal with an sd of a half
_UNLIKE_PRIORS = (
    "evidence_diff is nan, since the default prior narrows as these models gain columns. The "
    "evidence would reward that even for columns of noise, and elpd may too. Give them all one "
    "stated prior, such as fa.LearnedNormal(autoscale=True)."
)


class _Line(NamedTuple):
    log_evidence: float
    evidence_diff: float
    elpd: float
    se: float
    elpd_diff: float
    se_diff: float
    p_loo: float
    reliable: bool


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`: it prints as a table, and shows as HTML in a notebook."""

    _lines: dict[Any, _Line]
    _has_like_priors: bool

    def _layout(self) -> Layout:
        rows = [
            [str(name), *(f"{value:.1f}" for value in line[:-1]), "yes" if line.reliable else "no"]
            for name, line in self._lines.items()
        ]
        below = [
            "Higher is better. A gap in elpd of under twice its se_diff shows little. The evidence "
            "depends on the priors far more than elpd does, and is nan under a flat one."
        ]
        if not self._has_like_priors:
            below.append(_UNLIKE_PRIORS)
        return Layout(["model", *_Line._fields], rows, below=below)

    def __repr__(self) -> str:
        return self._layout().text()

    def _repr_html_(self) -> str:
        return self._layout().html()

    def to_pandas(self) -> Any:
        """The table, unrounded, with the best elpd first.

        Returns
        -------
        pandas.DataFrame
            Indexed by name. ``evidence_diff`` and ``elpd_diff`` are from the best model's, and
            ``se_diff`` is the standard error of ``elpd_diff``, paired by row.
        """
        pandas = require("pandas", "frames")
        return pandas.DataFrame(list(self._lines.values()), index=list(self._lines))


class _Responses(NamedTuple):
    """Those of the rows that a model was given."""

    y: PerRow
    frequencies: PerRow | None
    trials: PerRow | None
    classes: list[Any]

    @classmethod
    def of(cls, model: Model, objective: Regression) -> "_Responses":
        observed = objective.observations
        vectors = response_column(observed.data.y), observed.frequencies, observed.trials
        y, frequencies, trials = (own_rows(model, vector) for vector in vectors)
        return cls(
            y, frequencies, trials, [] if model._classes is None else model._classes.tolist()
        )

    def matches(self, other: "_Responses") -> bool:
        """Whether they are the same, though their classes may be in another order."""
        if self.classes != other.classes and set(self.classes) == set(other.classes):
            places = map(self.classes.index, other.classes)
            other = other._replace(y=sum(at * (other.y == k) for k, at in enumerate(places)))
        ours, theirs = ([1.0 if v is None else v for v in each[:3]] for each in (self, other))
        pairs = zip(ours, theirs, strict=True)
        return len(self.y) == len(other.y) and all(np.all(a == b) for a, b in pairs)


def _is_poor_laplace(model: Any, post: Any) -> bool:
    if post.method != "laplace":
        return False
    fit = Fit(post._theta, post._form, math.nan, True, centring=post._centring, hyper=post.hyper)
    with using_threads():
        return laplace_error(model._whole()._objective, fit, _MOST_ERROR).size > _MOST_ERROR


def _have_like_priors(objectives: Iterable[Regression]) -> bool:
    """Whether the default prior's scale is fixed wherever it serves, or else free everywhere."""
    learning = [each.terms.learning for each in objectives if len(each.terms.defaults)]
    return len(learning) < 2 or set(learning) in ({0}, {1})


def _refuse_unlike_units(objectives: Mapping[Any, Regression], results: Mapping[Any, Loo]) -> None:
    """Raise if densities are set beside probabilities, and cannot stand for them.

    A normal density's values at the whole numbers sum to about 1 only if its sd is over a half.
    """
    continuous = [
        name
        for name, objective in objectives.items()
        if objective.likelihood.family.noise.is_continuous
    ]
    peaked = [name for name in continuous if results[name].pointwise.max() > _HIGHEST_LOG_DENSITY]
    if peaked and len(continuous) < len(objectives):
        raise ValueError(
            f"In {listing(peaked)} y has a density, and in other models a probability. Where the "
            "noise is so small beside the step between whole numbers, the two cannot be compared. "
            "Compare the squared errors of their predictions on held-out rows."
        )


def compare(models: Mapping[Any, tuple[Model, Result]]) -> Comparison:
    """Rank regressions by evidence and by leave-one-out cross-validation.

    Parameters
    ----------
    models : dict
        From a name to ``(model, posterior)``. All must share their responses.

    Returns
    -------
    Comparison
        A printable table, with ``to_pandas()``.
    """
    pairs = models.values() if isinstance(models, Mapping) else ()
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError('models must be a dict such as {"name": (model, posterior), ...}.')
    objectives = {name: regression_of(*pair) for name, pair in models.items()}
    data = {name: _Responses.of(model, objectives[name]) for name, (model, _) in models.items()}
    first = next(iter(data))
    if other := [name for name in data if not data[first].matches(data[name])]:
        raise ValueError(
            f"{listing(other)} and {first!r} have different y, classes, weights or trials, so they "
            "cannot be compared. Fit all to the same rows, in the same order."
        )
    kept = {name: getattr(model, "_kept", None) for name, (model, _) in models.items()}
    some = [(name, rows) for name, rows in kept.items() if rows is not None]
    if other := [name for name, rows in some if (rows != some[0][1]).any()]:
        raise ValueError(
            f'missing="drop" left {listing(other)} and {some[0][0]!r} with different rows, so they '
            "cannot be compared. Drop the rows that any of them lacks, and fit all again."
        )
    if len(methods := {post.method for _, post in pairs}) > 1:
        for name, (model, post) in models.items():
            if _is_poor_laplace(model, post):
                raise ValueError(
                    f"The fits mix the methods {listing(sorted(methods))}, and Laplace's error in "
                    f"{name!r} is large enough to mislead. Use fa.fit, or one method for all."
                )
    results = {name: loo(*pair) for name, pair in models.items()}
    _refuse_unlike_units(objectives, results)
    ranked = sorted(results, key=lambda name: -results[name].elpd)
    are_like = _have_like_priors(objectives.values())
    most = np.fmax.reduce([post.log_evidence for _, post in pairs]) if are_like else math.nan
    lines = {}
    for name in ranked:
        result = results[name]
        evidence = models[name][1].log_evidence
        gaps = result.pointwise - results[ranked[0]].pointwise
        paired = total_and_error(gaps, data[name].frequencies)
        figures = evidence, evidence - most, result.elpd, result.se, *paired, result.p_loo
        lines[name] = _Line(*figures, result.reliable)
    return Comparison(lines, are_like)
