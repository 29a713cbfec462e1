"""The default prior of a linear model whose rows are known only by their moments."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import Design
from fastapprox.design.local import LocalRows
from fastapprox.design.statistics import column_statistics
from fastapprox.glm.building.columns import centring_for
from fastapprox.glm.building.constant_columns import ConstantColumns
from fastapprox.glm.building.prior import Stated, prior_terms
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.updating.first_prior import first_reach
from fastapprox.priors.first import FirstPrior
from fastapprox.tabular.encoding import Encoding

_DEFAULTS = Stated(None, None, None)


def default_from_moments(
    X: Array, likelihood: Likelihood, encoding: Encoding | None, constants: ConstantColumns
) -> FirstPrior | None:
    """From a few weighted rows with those moments. None if it would have a scale to learn.

    A column's scale is then its sd, even if it is a rare dummy.
    """
    X = X.copy()
    X[:, constants.positions] = constants.values  # whose rounding would pass for a tiny scale
    rows = LocalRows(read_block(X))
    columns = column_statistics(rows, likelihood.data.weight)
    design = Design(rows, encoding, {}, likelihood.data.y)
    terms = prior_terms(_DEFAULTS, likelihood, columns, design, 0)
    if terms.hyperparameters:
        return None
    prior = terms.at_start()
    assert prior.sd is not None
    centring = centring_for(columns, likelihood.rows.intercept, 0, _DEFAULTS)[0]
    unit = likelihood.unit
    reach = first_reach(np.ones(len(prior.sd), bool), True, unit, columns, columns.table.shape[1])
    return FirstPrior(prior.mean, prior.sd, centring, (), prior.blocks, unit, reach)
