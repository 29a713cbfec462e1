"""The Gaussian at a density's mode, or the reason in a statistician's words why there is none."""

from collections.abc import Sequence

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.density.objective import DensityObjective
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.inference.model import Fit
from fastapprox.optimize import minimum
from fastapprox.optimize.minimum import Minimiser, NoMinimum

# The largest dim at which a diagonal fit may still form the Hessian to find its mode.
NEWTON_FOR_DIAGONAL = 500
_MOST_NAMED = 5
# A search that stalls has converged if rounding explains the rest, and that is small, in sds.
_MARGIN = 3
_MOST_ROUNDING = 0.1
_GIVE_BOUNDS = "Give fa.Density bounds for it, to work on the log or logit scale."


def laplace_evidence(loss: float, form: Form) -> float:
    """The log integral of the Gaussian that has this loss at its peak."""
    return float(0.5 * (form.dim * LOG_2PI - form.log_det) - loss)


def gaussian_at_mode(objective: DensityObjective, search: Minimiser, covariance: str) -> Fit:
    """Run a search of ``objective``, and fit the Gaussian where it ends."""
    form: Form
    try:
        if covariance == "full":
            hessian, converged = search.run()
            form = Dense.from_precision(hessian)
        elif objective.dim <= NEWTON_FOR_DIAGONAL:
            hessian, converged = search.run()
            form = Diagonal(hessian.diagonal() ** -0.5)
        else:
            diagonal, converged = search.run_diagonal()
            form = Diagonal(diagonal**-0.5)
    except NoMinimum as failure:
        objective.check_resolution(search.point.x)
        raise FitError(_explain(failure, search, objective.names)) from failure
    point = search.point
    objective.check_resolution(point.x)
    notes = []
    if search.left_saddle:
        notes.append("The search passed a saddle point, so there may be other modes: vary start.")
    remedy = None
    if search.stalled_at is not None:
        converged = search.stalled_at < min(_MARGIN * search.resolution, _MOST_ROUNDING)
        notes.append(f"No step gains any more, about {search.stalled_at:.1g} sd from the mode.")
        remedy = "Compute the log density in float64 and without noise, and check any grad."
    evidence = laplace_evidence(point.loss, form)
    return Fit(point.x, form, evidence, converged, notes=tuple(notes), remedy=remedy)


def _explain(failure: NoMinimum, search: Minimiser, names: Sequence[str]) -> str:
    def bound(axes: Array) -> str:
        return f"a bound of {names[axes[0]]}, near {search.point.x[axes[0]]:.6g}"

    match failure:
        case minimum.Unbounded(direction):
            saddle = " from a saddle point, where the Hessian is not positive definite,"
            return (
                "The log density is unbounded above: it keeps rising"
                f"{saddle * search.left_saddle} along "
                f"{name_direction(direction, search.first_scales, names)}, so it has no mode. "
                "Check its sign, and give every parameter a proper prior."
            )
        case minimum.OnBoundary(axes):
            return f"The density is highest at {bound(axes)}, so no Gaussian fits. {_GIVE_BOUNDS}"
        case minimum.NotFinite(axes):
            return (
                f"The log density has no finite curvature along {_name_axes(axes, names)} where "
                "the search ended. If it has no upper limit, as in the neck of a funnel, use "
                f"fa.vi. Or it may be highest at {bound(axes)}. {_GIVE_BOUNDS}"
            )
        case minimum.NotQuadratic(axes):
            where = _name_axes(axes, names)
        case minimum.Singular(direction):
            where = name_direction(direction, search.first_scales, names)
    return (
        f"The Hessian is not positive definite, or not well defined, along {where}: there the log "
        "density is flat, levels off without a maximum, or has a kink. Give these parameters a "
        "proper prior or remove a redundant one. If the density is proper, fa.vi needs no mode."
    )


def _name_axes(axes: Array, names: Sequence[str]) -> str:
    return " and ".join(names[i] for i in axes[:_MOST_NAMED]) + " and more" * (
        len(axes) > _MOST_NAMED
    )


def name_direction(direction: Array, scales: Array, names: Sequence[str]) -> str:
    """A direction as a short sum such as ``a - 0.5 b``, of the parameters that move most."""
    sizes = np.nan_to_num(np.abs(direction / scales))
    sizes = np.round(sizes / sizes.max() * 9.7)  # So coarse that near ties go to the first.
    moving = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    first, *rest = np.sort(moving[:_MOST_NAMED])
    text = names[first]
    for i in rest:
        weight = direction[i] / direction[first]
        size = f"{abs(weight):.2g} "
        text += f" {'-' if weight < 0 else '+'} {size * (size != '1 ')}{names[i]}"
    return text + " + ..." * (len(moving) > _MOST_NAMED)
