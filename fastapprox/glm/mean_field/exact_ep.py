"""The test of a mean field's EP by one sweep with an exact factor, and the sweeps that mend it.

The field's row variances suppose that rows are alike in size. Far outliers, huge counts and nearly
separated levels are not, and can leave its means several sds off.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.gaussian.form import Form
from fastapprox.glm.fitting.ep import settled, sweep_with
from fastapprox.glm.likelihoods.family import linear_predictor
from fastapprox.glm.mean_field import costs
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Factorisation, Solver
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings

# The first sweep's step, in sds, is as a rule three to six times the field's error. This much of it
# stands, and this much where the exact sweeps would take over five seconds.
_ACCEPTED = 0.25
_ALARMING = 1.0


def _measured_from(objective: Regression, mean: Array, sites: PerRow) -> PerRow:
    """A field's sites, whose slopes are those at a linear predictor of zero."""
    bias, slopes = objective.rows.inward(mean)

    def step(_: Sums, block: Block, sites: Array, offset: Any) -> Array:
        tau = sites[:, 0]
        eta = linear_predictor(block, bias, slopes, offset)
        return np.stack([tau, sites[:, 1] + tau * eta], 1)

    return objective.rows.scan(Pass(step, per_row=(2,)), sites, objective.likelihood.data.offset)[1]


def mended(
    objective: Regression,
    solver: Solver,
    mean: Array,
    sites: PerRow,
    inverse: tuple[Form, Factorisation | None],
    settings: Settings,
) -> Fit | None:
    """Exact EP from a field's sites and their ``inverse``; None if the field's ``mean`` will do.

    None too if the sweeps do not settle, as they may then be anywhere.
    """
    first = sweep_with(objective, mean, _measured_from(objective, mean, sites), *inverse)
    if not np.isfinite(first.log_evidence):
        return None
    assert first.pull is not None
    step = first.form.distance(first.mean - mean - first.form.solve(first.pull))
    if step <= (_ALARMING if costs.is_slow(objective, "ep", costs.LONG) else _ACCEPTED):
        return None
    fit = settled(objective, solver, mean, first, settings).fit
    return fit if fit.converged else None
